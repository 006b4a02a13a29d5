"""The registered operator, and torch.compile, torch.export and the other tracers."""

import collections
import copy
import enum
import functools
import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import programs
import pytest
import torch
import torch._dynamo.testing
from torch.autograd import forward_ad, grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import opwright as ow
from opwright.call.fingerprint import fingerprint

FACTOR = 2


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def with_gradients(function, *args):
    results = function(*args)
    outputs = [each for each in (results if isinstance(results, tuple) else [results]) if each.requires_grad]
    inputs = [each for each in args if torch.is_tensor(each) and each.requires_grad]
    return results, grad(sum(each.sin().sum() for each in outputs), inputs)


def trainable(*shape):
    return torch.randn(shape, requires_grad=True)


@ow.op("... d -> ... d", name="odd name!")
def everything(
    x,
    /,
    property: float = math.inf,
    größe: int = 3,
    *,
    flip: ow.Const[bool] = False,
    mode: ow.Const[str] = 'a"b',
    taps: ow.Const[tuple[int, ...]] = (0, 1),
    dtype: ow.Const[torch.dtype] = ow.float16,
    then: ow.Const = ow.tanh,
):
    y = ow.minimum(x, property) * größe + len(mode) + x[taps[-1]]
    return then(dtype(-y if flip else y))


def test_schemas_and_tags():
    def schema(op):
        return "(" + str(op.torch_op._schema).partition("(")[2]

    assert schema(programs.top_k) == "(Tensor x, SymInt k) -> (Tensor, Tensor)"
    assert schema(programs.layer_norm).startswith("(Tensor x, Tensor weight, Tensor? bias=None, float eps=1")
    written = [each.name for each in programs.adamw.torch_op._schema.arguments if each.is_write]
    assert (written, programs.adamw.torch_op._schema.returns) == (["p", "m", "v"], [])
    assert schema(ow.op(lambda x: divmod(x, 2))) == "(Tensor x) -> (Tensor, Tensor)"
    assert torch.Tag.pt2_compliant_tag in programs.top_k.torch_op.tags
    unsafe = {torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
    assert unsafe <= set(programs.nms.torch_op.tags) and not unsafe & set(programs.top_k.torch_op.tags)


def test_the_operator_takes_every_kind_of_parameter():
    x = torch.randn(2, 3) / 9 - 1
    assert everything.torch_op.name().startswith("opwright::odd_name_")
    assert_close(everything.torch_op(x, math.inf), everything(x))
    options = {"flip": True, "mode": "", "taps": (2,), "dtype": torch.float64}
    assert_close(everything.torch_op(x, 0.5, 2, **options), everything(x, 0.5, 2, **options))


def test_an_op_without_tensors_gives_tensors_as_an_operator(device):
    @ow.op("-> n")
    def squares(n: int):
        return ow.arange(n) ** 2

    assert_close(squares.torch_op(4, torch.device(device)), torch.arange(4) ** 2)
    assert squares.torch_op(4, torch.device("meta")).shape == (4,)
    assert torch.Tag.cudagraph_unsafe in squares.torch_op.tags


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (programs.layer_norm, lambda: (trainable(6, 3).T, trainable(6))),
        (programs.keep_positive, lambda: (trainable(9),)),
        (programs.adamw, lambda: (*[torch.rand(5) for _ in range(4)], 1, 0.1)),
    ],
)
def test_opcheck(device, op, args):
    assert set(torch.library.opcheck(op.torch_op, args()).values()) == {"SUCCESS"}


def test_opcheck_of_an_integer_output_before_a_float_one():
    """Only its comparison of gradients cannot take these, and the next test makes that one."""
    x = trainable(3, 8)
    others = "test_schema", "test_autograd_registration", "test_faketensor"
    torch.library.opcheck(programs.quantize_int4.torch_op, (x,), test_utils=others)
    assert set(torch.library.opcheck(programs.quantize_int4.torch_op, (x.detach(),)).values()) == {"SUCCESS"}


def test_sizes_stay_symbolic():
    def model(x, cos):
        packed, scale = programs.quantize_int4(programs.rope(x, cos, cos))
        return packed, scale, programs.top_k(x, x.shape[0])[0], programs.keep_positive(x[0]).exp()

    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    fast = compiled(model, dynamic=True, backend=graphs)
    for rows, half in [(3, 5), (4, 11)]:
        args = trainable(rows, 2 * half), trainable(half)
        assert_close(with_gradients(fast, *args), with_gradients(model, *args))
    assert graphs.frame_count == 1


def test_an_exported_float_or_bool_follows_a_dynamic_size(tmp_path):
    @ow.op
    def scaled(x, scale: float, flip: bool):
        return x * (-scale if flip else scale)

    class Model(torch.nn.Module):
        def forward(self, x):
            return scaled(x, 1 / x.shape[0], x.shape[0] > 4)

    program = torch.export.export(Model(), (torch.ones(3),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    x = trainable(8)
    assert_close(
        with_gradients(torch.export.load(tmp_path / "model.pt2").module(), x), with_gradients(lambda x: x / -8, x)
    )


def test_inductor(device):
    def step(x, weight, m, v):
        y = programs.rms_norm(x.T * 2, weight)
        with torch.no_grad():
            programs.adamw(m[0], y[0], m[1], v, 1, 0.1)
        return y + 1

    fast = compiled(step, backend="inductor", mode="reduce-overhead", dynamic=True)
    for rows in (3, 3, 3, 5):  # a CUDA graph is recorded in the second run
        args, state = (trainable(8, rows), trainable(8)), [torch.rand(2, 8), torch.rand(8)]
        copies = copy.deepcopy(state)
        assert_close(with_gradients(fast, *args, *state), with_gradients(step, *args, *copies))
        assert_close(state, copies)


class Mode(enum.Enum):
    UP = 1


Pair = collections.namedtuple("Pair", "first second")


def halved(x):
    return x / 2


@ow.op
def constant(x, c: ow.Const):
    if isinstance(c, tuple):
        return x * c[0] + c[1]
    return x + 1 if c is Mode.UP else c(x)


@pytest.mark.parametrize("value", [ow.exp, halved, programs.add_one, ow.bfloat16, Mode.UP, (2, 0.5), Pair(2, 3)])
def test_any_constant_can_be_traced(value):
    x = trainable(3)
    want = with_gradients(lambda x: constant(x, value), x)
    assert_close(with_gradients(compiled(lambda x, c: constant(x, c), dynamic=True), x, value), want)
    assert_close(make_fx(lambda x: constant(x, value), tracing_mode="symbolic")(x)(x), want[0])


def times(factor):
    return lambda x: x * factor


@pytest.mark.parametrize("make", [times, lambda k: lambda x, k=k: x * k, lambda k: functools.partial(np.multiply, k)])
def test_functions_of_one_code_are_different_constants(make):
    passed = compiled(lambda x, c: constant(x, c), fullgraph=make is times)
    inline = compiled(lambda x, k: constant(x, lambda v: v * k), fullgraph=False)
    assert [(passed(torch.ones(1), make(k)).item(), inline(torch.ones(1), k).item()) for k in (2, 3)] == [
        (2, 2),
        (3, 3),
    ]


def test_constants_that_agree_at_first_may_part():
    owners = [SimpleNamespace(factor=2), SimpleNamespace(factor=2)]
    functions = list(map(lambda owner: lambda x: x * owner.factor, owners))
    for owners[0].factor in (2, 5):
        assert [torch.vmap(constant)(torch.ones(1), c=each).item() for each in functions] == [owners[0].factor, 2]


def tangent_of_softmax(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(programs.softmax(forward_ad.make_dual(x, x * x))).tangent


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_graph_keeps_tangents(backend):
    x = torch.randn(2, 3)
    assert_close(compiled(tangent_of_softmax, backend=backend)(x), tangent_of_softmax(x))


def test_the_ways_into_a_compiled_graph():
    x = trainable(2, 3)
    functions = [
        lambda x: programs.scale_mul(x, 3, a=x.shape[0]),
        lambda x: programs.scale_mul(y=x, x=2.5, b=1),
        lambda x: everything(x / 9, 0.5, taps=(x.shape[0],), dtype=torch.float32),
        lambda x: programs.softmax.torch_op(x),
        lambda x: torch.func.jvp(programs.softmax, (x,), (x * x,))[1],
        torch.vmap(torch.func.grad(lambda row: programs.rms_norm(row, row).sin().sum())),
        programs.softmax,
    ]
    for function in functions:
        assert_close(with_gradients(compiled(function, dynamic=True), x), with_gradients(function, x))


def test_compiled_code_runs_other_arrays_between_graphs_and_names_bad_calls():
    table = ow.Tensor.from_numpy(np.ones(3, np.float32))
    assert compiled(lambda x: programs.scale_mul(x * 2, table, b=0), fullgraph=False)(torch.ones(3)).tolist() == [4] * 3
    with pytest.raises(TypeError, match="top_k: k is declared as int"):
        compiled(lambda x: programs.top_k(x, 0.5), fullgraph=False)(torch.ones(3))
    with pytest.raises(RuntimeError, match="rms_norm: the axis `d` of weight has size 2"):
        compiled(lambda x: programs.rms_norm(x, x[1:]))(torch.ones(3))


def scaling(factor):
    return ow.op(lambda x: x * factor, name="scaling")


def test_ops_of_one_name_do_not_collide_and_new_definitions_are_seen():
    apply, x = compiled(lambda op, x: op(x)), trainable(1)
    ops = [scaling(2), scaling(3), scaling(3)]
    assert len({op.torch_op for op in ops}) == 3
    assert [grad(apply(op, x), x)[0].item() for op in ops] == [2, 3, 3]
    ops[2].register_backward(lambda grads, outputs, x: grads[0] * 7)
    assert [grad(apply(op, x), x)[0].item() for op in ops] == [2, 3, 7]


def test_a_changed_global_never_gives_the_old_result(monkeypatch):
    op, x = ow.op(lambda x: x * FACTOR), torch.ones(1, dtype=torch.int32)
    fast = compiled(lambda x: op(x))
    assert fast(x).item() == 2
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert [fast(x).item() for _ in range(2)] == [3, 3]
    monkeypatch.setitem(globals(), "FACTOR", 0.5)
    with pytest.raises(RuntimeError, match="changed its output dtypes"):
        fast(x)
    assert fast(x).item() == 0.5


def scaled(x):
    return x * FACTOR


def test_a_compiled_graph_follows_what_a_constant_reads(monkeypatch):
    op, x = ow.op(constant.definition.function), trainable(1)
    op.register_backward(lambda grads, outputs, x, c: c(grads[0]))
    fast = compiled(lambda x: op(x, scaled))
    for factor in (2, 3):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        assert grad(fast(x), x)[0].item() == factor


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_compiled_backward_refuses_a_global_that_changed_after_its_forward(monkeypatch, is_constant):
    op, x = ow.op(scaled), trainable(1)
    fast = compiled(lambda x: constant(x, scaled) if is_constant else op(x))
    fast(x)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert grad(fast(x), x)[0].item() == 3
    out = fast(x)
    monkeypatch.setitem(globals(), "FACTOR", 4)
    with pytest.raises(RuntimeError, match="changed between the call and its derivative"):
        grad(out, x)


class Reversal:
    def __init__(self):
        self.factor, self.calls, self.example = 1, 0, torch.ones(1)

    def backward(self, grads, outputs, x):
        self.calls += 1
        return grads[0].reshape(self.example.shape) * self.factor


@pytest.mark.parametrize("place", ["global", "dict", "self"])
def test_a_compiled_backward_follows_what_it_reads_and_not_what_it_writes(monkeypatch, place):
    op, x, owner, settings = ow.op(lambda x: x), trainable(1), Reversal(), {}
    backwards = {"global": lambda g, o, x: g[0] * FACTOR, "dict": lambda g, o, x: g[0] * settings["factor"]}
    op.register_backward(backwards.get(place, owner.backward))
    graphs = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    fast = compiled(lambda x: op(x), backend=graphs)
    for factor in (3, 3, 4):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        owner.factor = settings["factor"] = factor
        assert grad(fast(x), x)[0].item() == factor
    assert graphs.frame_count == 2


def test_a_compiled_backward_may_write_through_a_helper():
    op, x, calls = ow.op(halved), trainable(1), []
    op.register_backward(lambda grads, outputs, x: list.append(calls, 1) or grads[0])
    fast = compiled(lambda x: op(x))
    assert [grad(fast(x), x)[0].item() for _ in range(2)] == [1, 1] and len(calls) == 1


def test_the_fingerprint_sees_into_a_backwards_classes_and_ignores_a_kernels_cache():
    def digest(factor):
        class Gradient(torch.autograd.Function):
            forward = staticmethod(lambda ctx, g: g * factor)

        op = ow.op(halved)
        op.register_backward(lambda grads, outputs, x: Gradient.apply(grads[0]))
        return fingerprint(op).digest

    assert digest(2) == digest(2) != digest(3)
    plans = {}
    planned = ow.extern(lambda x: x * plans.setdefault(x.shape, 2))
    before = fingerprint(planned).digest
    assert planned(np.ones(1)) == 2 and fingerprint(planned).digest == before


def test_a_backward_that_the_fingerprint_cannot_see_into_is_not_cached():
    for factor in (2, 3):
        torch._dynamo.reset()
        x = trainable(1)
        OPAQUE.clear()
        OPAQUE.add(factor)
        assert grad(compiled(lambda x: opaque(x), backend="inductor")(x), x)[0].item() == factor


OPAQUE, opaque = set(), ow.op(lambda x: x, name="opaque")
opaque.register_backward(lambda grads, outputs, x: grads[0] * max(OPAQUE))


def test_compiled_autograd():
    written, x = ow.op(halved), trainable(2, 3)
    written.register_backward(straight_through)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        programs.softmax(written(x)).sin().sum().backward()
    assert_close(x.grad, 2 * grad((x / 2).softmax(-1).sin().sum(), x)[0])


def test_the_fingerprint_follows_meaning_and_not_layout():
    def first(x):
        """Its text."""
        return halved(x) + (FACTOR)

    def second(x: np.ndarray):
        return halved(x) + FACTOR  # a comment

    def digest(function, **options):
        return fingerprint(ow.op(function, name="same", **options)).digest

    others = [digest(lambda x: halved(x) - FACTOR), digest(first, out_dtype=ow.int8), digest(first, autocast="region")]
    assert digest(first) == digest(second) not in others


def test_older_tracers():
    x = torch.randn(2, 3)
    with pytest.warns(DeprecationWarning, match="jit"):
        scripted = torch.jit.trace(lambda x: programs.softmax(x) * x, torch.ones(2, 3))
    assert_close([scripted(x), torch.fx.symbolic_trace(lambda x: programs.softmax(x) * x)(x)], [x.softmax(-1) * x] * 2)
    assert_close(torch.fx.symbolic_trace(lambda x: programs.top_k(x, x.shape[0]))(x), programs.top_k(x, 2))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 4))
        self.norm, self.act = programs.rms_norm, ow.op(halved)

    def forward(self, x):
        return self.act(programs.scale_mul(self.norm(x, self.weight), 3))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    shapes = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(Block(), (torch.randn(5, 4),), dynamic_shapes=shapes, strict=strict)
    for program in (exported, exported.run_decompositions()):
        assert [node.target for node in program.graph.nodes].count(programs.rms_norm.torch_op) == 1
        for x in (trainable(1, 4), trainable(9, 4)):
            assert_close(with_gradients(program.module(), x), with_gradients(Block(), x))


def test_a_saved_program_loads_in_a_process_that_only_imports_the_ops(script):
    """The sample was saved by the first release, so it also pins fingerprints, operator names and recipes."""
    source = f"""
        import stored_ops
        import torch
        program = torch.export.load({str(Path(__file__).parents[1] / "samples" / "exported-1.pt2")!r})
        x = torch.randn(3, 4)
        torch.testing.assert_close(program.module()(x), stored_ops.model(x))
        print(hasattr(torch.ops.opwright, "norm_0123456789ab"))
    """
    assert script(source) == "False"


def test_modules_are_copied_and_pickled_with_their_ops():
    block, x = Block(), trainable(2, 4)
    block.act.register_backward(straight_through)
    block.norm.torch_op  # noqa: B018
    for other in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert other.norm is block.norm
        assert_close(with_gradients(other, x), with_gradients(block, x))


def straight_through(grads, outputs, x):
    return grads[0]


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore")
def test_data_loader_workers(start):
    rows = torch.randn(2, 300_000)
    want = programs.softmax(rows)  # the parent's threads exist by now
    loader = torch.utils.data.DataLoader(
        rows, None, num_workers=1, collate_fn=programs.softmax, multiprocessing_context=start, timeout=120
    )
    assert_close(torch.stack(list(loader)), want)


def test_a_cuda_graph_captures_the_backward_but_no_data_dependent_size(gpu):
    x, weight = (torch.randn(shape, device="cuda", requires_grad=True) for shape in [(64, 512), (512,)])
    graphed = torch.cuda.make_graphed_callables(lambda x, w: programs.rms_norm(x, w), (x, weight))
    x = torch.randn_like(x, requires_grad=True)
    assert_close(with_gradients(graphed, x, weight), with_gradients(programs.rms_norm, x, weight), atol=1e-4, rtol=1e-4)
    row = x[0].detach()
    with pytest.raises(RuntimeError, match="cannot capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        programs.keep_positive(row)
