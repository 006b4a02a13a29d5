"""Ops on JAX arrays, eagerly and under `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opwright as ow

X, Y = np.random.default_rng(0).standard_normal((2, 5, 12), np.float32)
BOTH = pytest.mark.parametrize("mode", [lambda function: function, jax.jit], ids=["eager", "jit"])
GAIN = 2


@ow.op("n -> ()")
def folded(x, k: int):
    sums = ow.zeros(k)
    for i in range(len(x)):
        sums[i % k] += x[i]
    return ow.max(sums)


@BOTH
def test_results_are_those_of_numpy_arrays(device, mode):
    def several(x, y):
        return (
            programs.layer_norm(x, y[0]),
            *programs.quantize_int4(x.T.T),
            *programs.top_k(x, 2),
            programs.add_one(x[:0]),
        )

    for found, wanted in zip(mode(several)(jnp.array(X), jnp.array(Y)), several(X, Y), strict=True):
        assert found.devices() == {jax.devices(device)[0]}
        assert (found.dtype, found.shape) == (jax.dtypes.canonicalize_dtype(wanted.dtype), wanted.shape)
        assert_allclose(found, wanted, atol=1e-5)


def test_the_program_has_no_python_callback(device):
    text = jax.jit(jax.grad(lambda x: programs.add_one(programs.add_one(x) ** 2).sum())).lower(X).as_text()
    assert text.count("custom_call @opwright") == 3
    assert "callback" not in text


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e4m3fn, jnp.complex64, jnp.int8, jnp.float64])
def test_dtypes_and_weak_numbers(device, dtype):
    with jax.enable_x64(dtype is jnp.float64):
        x = (4 * X).astype(dtype)
        found = jax.jit(programs.scale_mul)(x, 3)
    wanted = programs.scale_mul(x, 3)
    assert found.dtype == wanted.dtype
    assert_allclose(np.asarray(found).astype(complex), wanted.astype(complex), rtol=1e-6)


def test_64_bit_results_follow_the_x64_switch(device):
    values = jnp.array([0, 2, 2], jnp.int32)
    assert programs.histogram(values, 3).dtype == jnp.int32
    with jax.enable_x64(True):
        counts = programs.histogram(values, 3)
    assert (counts.dtype, counts.tolist()) == (jnp.int64, [1, 0, 2])

    @ow.op(out_dtype="dtype")
    def square(x, dtype: ow.Const[object]):
        return x * x

    assert_allclose(jax.grad(lambda x: square(x, jnp.float64).sum())(X), 2 * X, rtol=1e-6)


def test_a_new_scalar_compiles_nothing_and_keeps_64_bits(device, caplog):
    @ow.op
    def shift(x, big: int, offset: float):
        return x + (big >> 40) + (offset - 1e9)

    x = jnp.zeros(3)
    shift(x, 0, 0.0)
    with jax.log_compiles():
        assert shift(x, 3 << 40, 1e9 + 0.25).tolist() == [3.25] * 3
    assert not caplog.records


def test_traced_scalars(device):
    def total(b, a):
        return programs.scale_mul(X, Y, b, a).sum()

    assert_allclose(jax.jit(total)(0.5, 3), (X * Y * 3 + 0.5).sum(), rtol=1e-4)
    assert jax.vmap(jax.grad(total), (0, None))(jnp.arange(2.0), 3).tolist() == [X.size] * 2
    assert_array_equal(jax.jit(programs.mandelbrot)(X, Y, 9), programs.mandelbrot(X, Y, 9))


@BOTH
def test_refs_are_mutated(device, mode):
    def step(p, m, v, count):
        programs.adamw(p, p[...], m, v, count, 0.1)

    wanted = [X.copy(), Y.copy(), Y * Y]
    refs = [jax.new_ref(jnp.array(each)) for each in wanted]
    mode(step)(*refs, 2)
    programs.adamw(wanted[0], X, *wanted[1:], 2, 0.1)
    assert_allclose([each[...] for each in refs], wanted, atol=1e-5)


def test_an_extern_op_mutates_a_ref(device):
    @ow.extern(mutates="x", arrays="numpy")
    def double(x):
        x *= 2

    x = jnp.array(X)
    double(ref := jax.new_ref(x))
    assert_array_equal([x, ref[...]], [X, 2 * X])


def test_sizes_that_depend_on_the_data(device):
    x = jnp.array(X[0])
    assert_array_equal(programs.keep_positive(x), X[0][X[0] > 0])
    assert_array_equal(jax.grad(lambda x: programs.keep_positive(x).sum())(x), X[0] > 0)
    for transform, argument in ((jax.jit, x), (jax.vmap, X)):
        with pytest.raises(RuntimeError, match="keep_positive has an output whose size depends on the data"):
            transform(programs.keep_positive)(argument)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: programs.rms_norm(x, x[:, 0]), ValueError, "rms_norm: the axis `d` of weight has size 5"),
        (lambda x: programs.top_k(x, x.argmax()), TypeError, "top_k: k is used as a size.*static_argnames"),
        (lambda x: programs.softmax(x, x), TypeError, r"scale is declared as float, but .* float32\[5,12\]"),
        (lambda x: programs.scale_mul(x, [1]), TypeError, "y is a tensor parameter, but got a list"),
        (lambda x: programs.add_one(jax.random.key(0)), TypeError, "x has the dtype key"),
        (lambda x: programs.scale_mul(x, np.int64(2**40)), ValueError, "y has values that do not fit in int32"),
        (lambda x: folded(x[0], x.argmax()), ow.CompileError, "(?s)folded: .*JAX traces k.*static_argnames"),
        (lambda x: programs.add_one(x, x), TypeError, "add_one: too many"),
        (lambda x: programs.adamw(x, x, x, x, 1, 0.1), ValueError, "adamw: p is mutated.*jax.new_ref"),
        (lambda x: programs.adamw(*[jax.new_ref(x)] * 4, 1, 0.1), ValueError, "adamw: .*one ref"),
        (lambda x: programs.add_one.reference(x), TypeError, "add_one: x is traced"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        jax.jit(function)(X)


def test_a_jax_array_is_never_written():
    x = jnp.ones(3)
    with pytest.raises(ValueError, match=r"p is mutated.*jax\.new_ref"):
        programs.adamw(x, x + 1, x + 2, x + 3, 1, 0.1)


def test_failed_checks(device):
    good, bad = jnp.array([0, 1]), jnp.array([0, 7])
    with pytest.raises(IndexError, match=r"(?s)^histogram: .*counts\[values\[i\]\] \+= 1"):
        programs.histogram(bad, 2)
        ow.synchronize()
    count = jax.jit(lambda values: programs.histogram(values, 2))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="IndexError: histogram: "):
        count(bad).block_until_ready()
        count(good).block_until_ready()  # where a GPU reports it
    assert count(good).tolist() == [1, 1]


def test_subnormal_numbers_survive_xla_s_threads(device):
    tiny = np.full(3, 1e-40, np.float32)
    assert_array_equal(jax.jit(lambda x: programs.scale_mul(x, 1, 0.0))(tiny), 2 * tiny)


def test_a_trace_keeps_the_op_as_it_was(monkeypatch):
    @ow.op
    def gain(x):
        return GAIN * x

    x = jnp.ones(2)
    pull_back = jax.vjp(gain, x)[1]
    monkeypatch.setitem(globals(), "GAIN", 3)
    assert (gain(x)[0], jax.jit(gain)(x)[0], pull_back(x)[0][0]) == (3, 3, 2)


def test_a_random_key_is_refused_by_its_dtype():
    with pytest.raises(TypeError, match="add_one: x has the dtype key"):
        programs.add_one(jax.random.key(0))


def test_an_old_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 4, 30))
    with pytest.raises(ImportError, match="pip install --upgrade jax"):
        programs.add_one(jnp.ones(2))


def test_ops_in_a_cuda_graph_see_new_values(device):
    def chain(x):
        for _ in range(6):
            x = programs.add_one(x) * 2
        return x

    options = {"xla_gpu_graph_min_graph_size": 1} if device == "cuda" else None
    compiled = jax.jit(chain, compiler_options=options)
    for start in range(4):
        assert compiled(jnp.full(3, start, jnp.int32)).tolist() == [64 * start + 126] * 3


@pytest.mark.parametrize("width", [3, 64])
def test_slices_that_xla_may_pass_without_a_copy(device, width):
    def rows(x):
        return programs.add_one(x[1]), jax.lax.map(programs.add_one, x), x.at[1].set(programs.add_one(x[2]))

    x = np.arange(3 * width, dtype=np.float32).reshape(3, width)
    for found, wanted in zip(jax.jit(rows)(x), (x[1] + 1, x + 1, [x[0], x[2] + 1, x[2]]), strict=True):
        assert_array_equal(found, wanted)
