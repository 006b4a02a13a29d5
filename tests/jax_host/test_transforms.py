"""JAX's transforms of ops, against the same transforms of `jax.numpy`."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from numpy.testing import assert_allclose

import opwright as ow

X, Y = np.random.default_rng(0).standard_normal((2, 3, 9), np.float32)
W = Y[0]


def rms_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def loss(f):
    return lambda x, w: jnp.sin(f(x, w)).sum()


def scanned(f):
    return lambda x, w: jax.lax.scan(lambda carry, _: (f(carry, w), None), x, length=2)[0]


def tangent(f):
    return lambda x, w: jax.jvp(f, (x, w), (jnp.cos(x), jnp.cos(w)))[1]


def pulled_back(f):
    return lambda seed: jax.vjp(f, X, W)[1](seed)


REVERSE = {
    "grad": lambda f: jax.grad(loss(f), (0, 1))(X, W),
    "grad of checkpoint of scan": lambda f: jax.grad(loss(jax.checkpoint(scanned(f))), (0, 1))(X, W),
    "vmap of grad": lambda f: jax.vmap(jax.grad(loss(f), (0, 1)), (0, None))(X, W),
    "grad of vmap of jit": lambda f: jax.grad(loss(jax.vmap(jax.jit(f), (None, 1))), (0, 1))(X, Y.T),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(loss(f), (1))), 1)(X, W),
}
FORWARD = {
    "jvp": lambda f: tangent(f)(X, W),
    "hessian": lambda f: jax.hessian(loss(f), 1)(X, W),
    "jvp of jvp": lambda f: tangent(tangent(f))(X, W),
    "grad of jvp": lambda f: jax.grad(loss(tangent(f)), 1)(X, W),
    "transposed vjp": lambda f: jax.linear_transpose(pulled_back(f), X)((Y, W)),
}


def agree(transform, ours, theirs):
    for found, wanted in zip(*[jax.tree.leaves(transform(f)) for f in (ours, theirs)], strict=True):
        assert found.dtype == wanted.dtype
        assert_allclose(found.astype(complex), wanted.astype(complex), rtol=1e-3, atol=1e-4)


def jitted(transform):
    return lambda f: jax.jit(lambda: transform(f))()


@pytest.mark.parametrize("name", REVERSE | FORWARD)
def test_compositions(device, name):
    agree(jitted((REVERSE | FORWARD)[name]), lambda x, w: programs.rms_norm(jnp.asarray(x), w), rms_norm)


def test_eager_transforms(device):
    agree(REVERSE["vmap of grad"], programs.rms_norm, rms_norm)


def test_integer_inputs_have_no_tangent(device):
    def cross_entropy(logits, target):
        return jax.nn.logsumexp(logits) - logits[target]

    def both(f):
        grad, none = jax.grad(f, (0, 1), allow_int=True)(W, jnp.int32(4))
        assert none.dtype == jax.dtypes.float0
        return grad, jax.jvp(f, (W, jnp.int32(4)), (W, np.zeros((), jax.dtypes.float0)))

    agree(jitted(both), programs.cross_entropy, cross_entropy)


@pytest.mark.parametrize("is_written", [False, True])
def test_complex_gradients_follow_jax(device, is_written):
    product = ow.op(lambda z, w: z * w)
    if is_written:
        product.register_backward(lambda grads, outputs, z, w: (grads[0] * w.conj(), grads[0] * z.conj()))
    z = jnp.array(X + 1j * Y)
    agree(jitted(lambda f: jax.vjp(f, z, z[0] + 1j)[1](z * z)), product, jnp.multiply)


def extern_norm():
    @ow.extern("... d, d -> ... d", arrays="numpy")
    def norm(x, weight, eps: float = 1e-6):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight

    norm.register_backward(lambda grads, outputs, x, weight, eps: jax.vjp(rms_norm, x, weight)[1](grads[0]))
    return norm


@pytest.mark.parametrize("name", [*REVERSE, "hessian"])
def test_an_extern_op_with_written_derivatives(device, name):
    norm = extern_norm()
    if name in FORWARD:
        norm.register_tangent(lambda tangents, outputs, x, weight, eps: jax.jvp(rms_norm, (x, weight), tangents)[1])
    agree(jitted((REVERSE | FORWARD)[name]), norm, rms_norm)


def test_an_extern_op_eagerly_and_with_a_traced_scalar(device):
    norm, wanted = extern_norm(), programs.rms_norm(X, W, 0.5)
    assert_allclose(norm(jnp.array(X), jnp.array(W), 0.5), wanted, atol=1e-5)
    assert_allclose(jax.jit(norm)(X, W, 0.5), wanted, atol=1e-5)


def test_a_written_backward_replaces_the_derived_one():
    @ow.op
    def clipped(x, limit: float):
        return x

    clipped.register_backward(lambda grads, outputs, x, limit: jnp.clip(grads[0], -limit, limit))
    assert jax.jit(jax.grad(lambda x, limit: 5 * clipped(x, limit)))(1.0, 2.0) == 2
    with pytest.raises(NotImplementedError, match="clipped has a written backward"):
        jax.jvp(lambda x: clipped(x, 1.0), (1.0,), (1.0,))
    with pytest.raises(NotImplementedError, match="does not cover the scalar limit"):
        jax.grad(clipped, 1)(1.0, 2.0)
    clipped.register_backward(lambda grads, outputs, x, limit: grads[0][:2])
    with pytest.raises(ValueError, match=r"returned the shape \(2,\) for x"):
        jax.grad(lambda x: clipped(x, 1.0).sum())(W)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arrays(kind):
    mesh = jax.make_mesh((3,), ("d",), (kind,), devices=jax.devices("cpu")[1:])
    with jax.set_mesh(mesh):
        x, w = jax.device_put(X, jax.P(None, "d")), jax.device_put(W, jax.P("d"))
        assert_allclose(programs.rms_norm(x, w), rms_norm(X, W), atol=1e-5)
        rows, whole = jax.device_put(X, jax.P("d")), jax.device_put(W, jax.P())
        for function, operands in (
            (lambda f: f, (x, w)),
            (lambda f: jax.vmap(f, (0, None)), (rows, whole)),
            (lambda f: jax.shard_map(f, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")), (rows, whole)),
        ):
            agree(lambda f: jax.jit(jax.grad(loss(function(f)), (0, 1)))(*operands), programs.rms_norm, rms_norm)  # noqa: B023


def test_results_stay_on_their_host_device():
    x = jax.device_put(X, third := jax.devices("cpu")[2])
    assert programs.rms_norm(x, W).devices() == extern_norm()(x, W).devices() == {third}


def test_a_shard_that_fails_leaves_no_other_waiting():
    with jax.set_mesh(jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2])):
        total = jax.shard_map(lambda v: jax.lax.psum(programs.histogram(v, 2), "d"), out_specs=jax.P())
        jax.jit(total)(jax.device_put(np.int32([0, 1, 1, 7]), jax.P("d"))).block_until_ready()
    with pytest.raises(IndexError, match="histogram"):
        ow.synchronize()
