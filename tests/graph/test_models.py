"""What a model fuses, the memory that it takes, and how it treats its inputs."""

import functools
import gc
import io
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import programs
import pytest
import torch
import torch.nn.functional as F
from graph import random_graphs

import opwright as ow
from opwright import ops
from opwright import runtime as rt
from opwright.call import using_target
from opwright.graph import program
from opwright.runtime.device import simulator


def load(forward, *shapes, device=None, dtype=ow.float32, **options):
    graph = ow.Graph("net", forward, [ow.TensorType(dtype, shape) for shape in shapes])
    return ow.InferenceSession([device or ow.CPU()], **options).load(graph)


def run(model, *arrays):
    return [each.to_numpy() for each in model.execute(*[ow.Tensor.from_numpy(a).to(model.device) for a in arrays])]


def launches(model):
    return [line[6:] for line in str(model).splitlines()[1:-1]]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(seed, device):
    random_graphs.check(seed + 100 * (device is not ow.CPU()), device)


def test_a_transformer_is_its_products_and_a_few_kernels():
    joint, up, bias = normal(32, 96) / 6, normal(32, 64) / 6, normal(96)

    def layer(x, mask, library, transpose, norm, softmax):
        batch, length, _ = x.shape
        heads = (x @ library(joint) + library(bias)).reshape(batch, length, 3, 4, 8)
        q, k, v = (transpose(heads[:, :, at], (0, 2, 1, 3)) for at in range(3))
        mixed = softmax(q @ transpose(k, (0, 1, 3, 2)) * 0.3 + mask[:, None, None], -1) @ v
        x = norm(transpose(mixed, (0, 2, 1, 3)).reshape(x.shape) @ library(joint[:, :32]) + library(bias[:32]) + x)
        hidden = (x.reshape(-1, 32) @ library(up) + library(bias[:64])).reshape(batch, length, 64)
        return norm(programs.swiglu(hidden, 2.0) @ library(up.T) + x)

    def stack(x, mask, *functions):
        for _ in range(3):
            x = layer(x, mask, *functions)
        return x

    before = sum(ow.cache_info())
    model = load(
        lambda *v: stack(*v, ops.constant, ops.transpose, ops.layer_norm, ops.softmax), ["b", "s", 32], ["b", "s"]
    )
    x, mask = torch.tensor(normal(2, 40, 32)), torch.tensor(normal(2, 40))
    with rt.profile() as profile:
        (result,) = model.execute(x, mask)
    assert sum(ow.cache_info()) - before == 4  # each layer has the same kernels
    eager = stack(x, mask, torch.tensor, torch.permute, lambda x: F.layer_norm(x, [32]), torch.softmax)
    torch.testing.assert_close(result, eager, rtol=1e-4, atol=1e-4)
    assert launches(model) == 3 * [
        *("matmul, add", "matmul", "multiply, add, softmax", "matmul"),
        *("matmul", "add, add, layer_norm", "matmul", "add, swiglu", "matmul", "add, layer_norm"),
    ]
    assert model.kernel_count == sum(event.kind == "launch" for event in profile.events) == 30
    alive = (
        5 * x.nbytes + 2 * 4 * 40 * 40 * 4
    )  # in the second product of attention: x, q, k, v, its result and the scores
    assert model._program.latest[0].arena + result.nbytes == alive + 256


def test_intermediates_use_a_result_until_it_is_written():
    x, square, wide = normal(8, 16), normal(16, 16), normal(16, 64)

    def forward(x, tanh=ops.tanh):
        return tanh(x @ square @ square @ square @ wide / 256)

    model = load(forward, [8, 16])
    np.testing.assert_allclose(model.execute(x)[0], forward(x, np.tanh), atol=1e-4)
    assert model._program.latest[0].arena == x.nbytes + 256  # only what the last product reads


def by_hand(x):
    centred = x - ops.mean(x, -1, True)
    return centred * ops.rsqrt(ops.mean(centred**2, -1, True) + 1e-5)


def rotated(x):
    x = ops.rms_norm(x)
    return x * 2 + ops.concatenate([-x[..., 32:], x[..., :32]], -1)


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (by_hand, 1),
        (rotated, 1),
        (lambda x: functools.reduce(lambda x, _: ops.rms_norm(x), range(9), x), 2),
        (lambda x: [y := x + 1, programs.rms_norm(y, normal(64))], 1),
        (lambda x: ops.exp(x).T + 1, 1),
        (lambda x: ops.softmax(x).T + 1, 2),
        (lambda x: x + ops.exp(x[0, 0]), 2),
        (lambda x: [ops.softmax(x), ops.softmax(x) + 1, ops.softmax(x.T)][:2], 1),
        (lambda x: x * ops.softmax(ops.constant(normal(64, 64)) @ normal(64)), 1),
    ],
)
def test_what_fuses(forward, count, device):
    model = load(forward, ["b", "s", 64], device=device)
    assert model.kernel_count == count, str(model)


def test_a_short_batch_axis_stays_parallel():
    def groups(heads):
        (launch,) = load(ops.softmax, [heads, 4096], device=simulator())._program.latest[0].submission._parts
        return launch.groups

    assert 2 * groups(8) == groups(16)


@pytest.mark.parametrize(
    ("last", "overwrites"),
    [
        (lambda y: [y * 2], True),
        (lambda y: [programs.softmax(y)], True),
        (lambda y: [y + programs.add_one(y)[:, ::-1]], False),
        (lambda y: [y + y[:, ::-1]], False),
        (lambda y: [y + y[::-1]], False),
        (lambda y: [programs.rope(y, normal(20), normal(20))], False),
        (lambda y: [programs.causal_conv1d(y, normal(3))], False),
        (lambda y: [(y * 2) @ y], False),
    ],
)
def test_a_kernel_overwrites_its_input_only_if_it_has_read_it(last, overwrites):
    x = normal(40, 40)
    model = load(lambda x: last(x @ x), x.shape)
    np.testing.assert_allclose(run(model, x)[0], last(x @ x)[0], 1e-4, 1e-4)
    assert any(each.in_place for each in model._program.fused.values()) == overwrites


@pytest.mark.parametrize("changes", [False, True])
def test_a_costly_value_is_kept_between_passes_only_while_its_row_is_unchanged(changes):
    @ow.op("... d ->", mutates="x")
    def normalise(x, changes: ow.Const[bool]):
        total = ow.sum(ow.exp(x))
        if changes:
            x[3] = 0
        x[...] = ow.exp(x) / total

    x, expected = normal(4, 100), normal(4, 100)
    normalise(x, changes)
    normalise.reference(expected, changes)
    np.testing.assert_allclose(x, expected, 1e-5)


def test_equal_values_are_computed_once_and_unequal_ones_are_not():
    model = load(lambda x: ops.exp(x) + ops.exp(x) + 1 / (x * 0.0) - 1 / (x * -0.0), [1])
    assert launches(model)[0].count("exp") == 1 and run(model, np.float32([1]))[0] == np.inf


def test_folding_does_not_blow_up_a_constant():
    column = normal(1000, 1)
    model = load(lambda x: x + ops.exp(column) * column.T, [1000, 1000])
    assert launches(model) == ["multiply, add"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fusion_keeps_the_rounding_of_narrow_floats(dtype, device):
    x = torch.tensor(normal(50)).to(dtype)
    model = load(lambda x: (x + 100) * 3 - 300, ["n"], device=device, dtype=dtype)
    (result,) = model.execute(ow.Tensor.from_dlpack(x).to(device))
    assert torch.equal(torch.from_dlpack(result.to(ow.CPU())), (x + 100) * 3 - 300)


def test_every_output_is_fresh_and_contiguous():
    weight, x = normal(3), normal(3, 2)
    model = load(lambda x: [x, x.T, y := x + 1, y, y.reshape(-1), weight], ["n", 2])
    weight_then, weight[:] = weight.copy(), 0
    first, second = model.execute(x), model.execute(x)
    arrays = [x, *first, *second]
    assert not any(np.shares_memory(a, b) for at, a in enumerate(arrays) for b in arrays[:at])
    assert all(each.flags.c_contiguous and each.flags.writeable for each in first)
    np.testing.assert_equal(first, [x, x.T, x + 1, x + 1, x.ravel() + 1, weight_then])


def test_pytorch_owns_its_results():
    (result,) = load(lambda x: (x + 1).reshape(-1, 2), ["n", 4]).execute(torch.zeros(3, 4))
    assert result.shape == (6, 2) and result.resize_(100)[:12].tolist() == [1] * 12


def test_inputs_of_each_kind_are_read_in_place():
    model, x = load(lambda x, y: x + y, ["n", 500], ["n", 500]), normal(500, 1000).T[::2]
    shifted = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    for given in [(x[::-1], shifted), (torch.from_numpy(x), x[::-1]), (x, ow.Tensor.from_numpy(x))]:
        with rt.profile() as profile:
            (result,) = model.execute(*given)
        assert type(result) is max(map(type, given), key=[np.ndarray, ow.Tensor, torch.Tensor].index)
        assert [event.kind for event in profile.events if event.kind != "allocate"] == ["launch"]
        np.testing.assert_array_equal(np.asarray(result), np.asarray(given[0]) + np.asarray(given[1]))
    np.testing.assert_array_equal(load(lambda x: x @ x, x.shape).execute(shifted)[0], shifted)


@pytest.mark.parametrize(
    ("inputs", "error", "words"),
    [
        ([normal(3, 2)], TypeError, r"takes 2 input\(s\) \(x, y\), not 1"),
        ([normal(3, 2), [1.0]], TypeError, r"input 1 \(y\) must be an array, not a list"),
        ([normal(3, 2), np.zeros(3)], ValueError, r"input 1 \(y\) is float64\[3\], but must be float32\[n\]"),
        ([normal(3, 2), np.array(["a"])], TypeError, r"input 1 \(y\) has the dtype"),
        ([normal(3, 3), normal(3)], ValueError, r"input 0 \(x\) has the shape \(3, 3\), but must be float32\[n, 2\]"),
        ([normal(3, 2), normal(4)], ValueError, r"input 1 \(y\) .* n is 3 in input 0"),
        ([normal(3, 2), ow.Tensor.from_numpy(normal(3)).to(rt.memory_device("far"))], ValueError, r"\(y\) is on .*far"),
        ([normal(9, 2), normal(9)], ValueError, "slice needs n <= 8, but n is 9"),
    ],
)
def test_a_wrong_input_is_named(inputs, error, words):
    model = load(lambda x, y: x.T + y + ops.constant(normal(8))[: y.shape[0]], ["n", 2], ["n"])
    with pytest.raises(error, match=words):
        model.execute(*inputs)


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_inputs_like_the_last_ones_are_not_mistaken_for_them(kind):
    model, memory = load(lambda x, y: x - y, [4, 4], [4, 4]), normal(40)
    first, second = memory[:16].reshape(4, 4), memory[16:32].reshape(4, 4)
    for x in (first, first, second, second.T, second[:1].repeat(4, 0), first, memory[1:17].reshape(4, 4)):
        memory += 1
        np.testing.assert_array_equal(model.execute(kind(x), kind(second))[0], x - second)
    for wrong in (first.view(np.int32), first[:, :3], first[0], first[None]):
        with pytest.raises(ValueError, match="input 0"):
            model.execute(kind(wrong), kind(second))


def test_lazy_sparse_and_freed_tensors_after_a_plain_one():
    model, x = load(lambda x: x + 1, [4]), torch.ones(4)
    for given in (x, x._neg_view(), torch._efficientzerotensor(4), x):
        assert torch.equal(model.execute(given)[0], given + 1)
    with pytest.raises(TypeError, match=r"input 0 .* layout"):
        model.execute(x.to_sparse())
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"input 0 .* freed"):
        model.execute(x)


def test_sizes_too_large_are_refused():
    model = load(lambda x: ops.softmax(x[:, None] + x) @ x, ["n"])
    with pytest.raises(ValueError, match=r"2\*\*48"):
        model.execute(np.broadcast_to(np.float32(1), 2**25))


def test_a_kernel_s_error_names_its_op_and_the_model_goes_on(device):
    table = np.float32([4, -1, 9])
    model = load(lambda at: programs.newton_sqrt(ops.gather(table, at)), ["n"], device=device, dtype=ow.int64)
    with pytest.raises(IndexError, match="in gather"):
        run(model, np.int64([0, 3]))
    with pytest.raises(AssertionError, match=r"(?s)in newton_sqrt.*assert x >= 0"):
        run(model, np.int64([0, 1]))
    np.testing.assert_allclose(run(model, np.int64([0, -1]))[0], [2, 3], 1e-5)


def test_threads_get_their_own_results_and_errors(device):
    table = normal(9, 16)
    model = load(lambda at: ops.sum(ops.gather(table, at) @ table.T, 0), ["n"], device=device, dtype=ow.int64)

    def work(number):
        at = np.arange(20 + number % 7) * number % 9
        if number % 5 == 0 and device.kind != "cuda":  # a GPU's error goes to whoever waits next
            with pytest.raises(IndexError):
                run(model, at + 9)
        np.testing.assert_allclose(run(model, at)[0], (table[at] @ table.T).sum(0), 1e-4, 1e-3)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(60)))


def test_opaque_ops_split_the_graph_and_give_sizes(device):
    def forward(x):
        kept = programs.keep_positive(random_graphs.flipped(x[::2] * 2))
        return kept + programs.keep_positive(x[::2])[::-1], ops.arange(kept.shape[0]), x + 1

    model = load(forward, ["n"], device=device)
    for x in (np.float32([1, 0, -2, 0, 3]), np.float32([-1, 0, -2, 0, -3]), np.float32([1, 0, 2, 0, 3])):
        kept = x[::2][x[::2] > 0][::-1]
        np.testing.assert_equal(run(model, x), [kept * 3, np.arange(len(kept)), x + 1])
    assert sum("on its own" in line for line in launches(model)) == 3
    with pytest.raises(ValueError, match=r"add needs n == _keep_positive_\d+, but"):
        run(load(lambda x: programs.keep_positive(x) + x, ["n"], device=device), np.float32([1, 0]))


def test_a_registered_kernel_replaces_the_body():
    doubled = ow.op(lambda x: x * 2)
    doubled.register_kernel("cpu")(lambda x: x * 3)
    assert run(load(lambda x: doubled(x + 1), [1]), np.float32([1]))[0] == 6


def test_pytorch_s_deterministic_mode_gets_repeatable_sums():
    at, x = torch.randint(2000, (2000,)), torch.randn(2000)
    with using_target("simulator"):
        model = load(lambda x: ops.scatter_along(x, at, x * 2, add=True), x.shape)
    torch.use_deterministic_algorithms(True)
    try:
        (result,) = model.execute(x)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(result, x.index_add(0, at, x * 2))
    assert [each.plan.repeatable for each in model._program.compiler._executables.values()] == [False, True]


def test_custom_ops_come_from_the_session():
    def forward(x):
        return ops.custom("scale_mul", [x, normal(1)], [ow.TensorType(ow.float32, ["n"])], {"b": 5.0})

    model = load(forward, ["n"], custom_extensions=[programs.scale_mul])
    np.testing.assert_allclose(run(model, normal(3))[0], normal(3) * normal(1) * 2 + 5, 1e-6)
    with pytest.raises(ValueError, match=r"no custom op 'scale_mul'.*add_one"):
        load(forward, ["n"], custom_extensions=[programs.add_one])
    with pytest.raises(ValueError, match=r"out_types is \[float32\[n\]\], but the op gives \[float32\[m\]\]"):
        load(forward, ["m"], custom_extensions=[programs.scale_mul])


def test_a_model_keeps_neither_inputs_nor_outputs():
    model, x = load(lambda x: ops.softmax(x) @ x.T, ["n", 8]), normal(4, 8)
    references = [weakref.ref(x), *[weakref.ref(model.execute(ow.Tensor.from_numpy(x))[0]) for _ in range(3)]]
    del x
    gc.collect()
    assert [each() for each in references] == [None] * 4


def test_a_long_compilation_shows_progress_on_a_terminal(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(program, "PATIENCE", -1)
    load(lambda x: x + 1, [1])
    assert "Compiling net" in terminal.getvalue()
