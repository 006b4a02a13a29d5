"""A compiled module means what the module does, and says what it left to PyTorch."""

import copy
import gc
import weakref

import programs
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.testing import assert_close

import opwright as ow
from opwright.torch import compile, register_converter, register_decomposition


def opaque(name):
    operator = torch.library.custom_op(
        f"backend::{name}", lambda x: x * 3, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    return operator, lambda x: operator(x.sin() * 2).cos()


def outcome(compiled):
    return compiled.report.engines, compiled.report.fallback_ops


def test_an_unknown_operator_falls_back(device):
    (_, function), x = opaque("unknown"), torch.randn(5)
    compiled = compile(function, [x])
    assert outcome(compiled) == (2, ["backend.unknown.default"])
    assert "1 x backend.unknown.default: it has no converter" in str(compiled.report)
    assert_close(compiled(x), function(x))
    compiled = compile(function, [x], min_block_size=2)
    assert outcome(compiled) == (1, ["backend.unknown.default", "aten.cos.default"])
    assert "min_block_size is 2" in str(compiled.report)
    assert_close(compiled(x), function(x))
    with pytest.raises(ow.CompileError, match=r"backend\.unknown\.default: it has no converter"):
        compile(function, [x], require_full_compilation=True)


@pytest.mark.parametrize("register", [register_decomposition, register_converter])
def test_a_registered_operator_joins_the_engine(register, device):
    (operator, function), x = opaque(register.__name__), torch.randn(5)
    register(operator)(lambda x: x + x + x)
    compiled = compile(function, [x], require_full_compilation=True)
    assert outcome(compiled) == (1, [])
    assert_close(compiled(x), function(x))


def test_a_converter_that_declines_or_errs_is_not_used():
    operator, function = opaque("declined")

    @register_converter(operator)
    def convert(x):
        if x.ndim > 1:
            raise NotImplementedError("only vectors")
        return x[1:]

    for x, reason in [
        (torch.randn(2, 2), "only vectors"),
        (torch.randn(5), "float32[4], where PyTorch has float32[5]"),
    ]:
        compiled = compile(function, [x])
        assert reason in str(compiled.report)
        assert_close(compiled(x), function(x))


@pytest.mark.parametrize(("name", "wrong"), [("short", lambda x: x[:1] * 3), ("wide", lambda x: x.double() * 3)])
def test_a_decomposition_of_another_type_is_refused(name, wrong):
    operator, function = opaque(name)
    register_decomposition(operator)(wrong)
    with pytest.raises(ow.CompileError, match=r"decomposition of backend.* where PyTorch has torch.float32\[5\]"):
        compile(function, [torch.ones(5)])


def test_our_ops_fuse_with_their_neighbours(device, monkeypatch):
    def function(x, y, weight):
        return programs.rms_norm(programs.scale_mul(x, x + y, b=0.5), weight) * 2

    models, load = [], ow.InferenceSession.load
    monkeypatch.setattr(ow.InferenceSession, "load", lambda *args: models.append(load(*args)) or models[-1])
    inputs = [*torch.randn(2, 5, 64), torch.randn(64)]
    assert_close(compile(function, inputs)(*inputs), function(*inputs))
    assert [model.kernel_count for model in models] == [1]


def test_the_backend_is_found_by_name_and_takes_options(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, activation="gelu").eval()
    compiled = torch.compile(layer, backend="opwright", dynamic=True, options={"require_full_compilation": True})
    with torch.no_grad():
        for length in (9, 12):
            x, padding = torch.randn(2, length, 16), torch.arange(length) > torch.tensor([[4], [99]])
            assert_close(compiled(x, src_key_padding_mask=padding), layer(x, src_key_padding_mask=padding))


def test_sizes_and_layouts_may_change(device):
    model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Flatten(0, 1)).eval()
    compiled = compile(model, [torch.randn(3, 5, 6)], {"input": {0: Dim("batch"), 1: Dim("length")}})
    report = compiled.report
    with torch.no_grad():
        assert_close(compiled(x := torch.randn(7, 2, 6)), model(x))
        assert compiled.report is report
        with torch._dynamo.config.patch(recompile_limit=2):
            for x in (torch.randn(0, 5, 6), torch.randn(1, 5, 6), torch.randn(6, 5, 8).transpose(0, 2)[1::2]):
                assert_close(compiled(x), model(x))
                assert outcome(compiled)[1] == []


def test_weights_are_never_stale(device):
    model, x = nn.Linear(8, 8).eval(), torch.randn(3, 8)
    compiled, optimiser = compile(model, [x]), torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    twin, original = copy.deepcopy(compiled), model(x)
    changes = [
        lambda: (model(x).sum().backward(), optimiser.step()),
        lambda: model.load_state_dict(nn.Linear(8, 8).state_dict()),
        lambda: model.load_state_dict(nn.Linear(8, 8).state_dict(), assign=True),
        lambda: model.weight.data.mul_(2),  # which no version counter sees
        lambda: setattr(model.weight, "data", torch.randn(8, 8)),
    ]
    for change in changes:
        change()
        with torch.no_grad():
            assert_close(compiled(x), model(x))
    assert_close(twin(x), original)


def test_an_op_is_never_stale():
    factor, x = 2, torch.ones(3)
    scale = ow.op(lambda x: x * factor)
    compiled = compile(lambda x: scale(x) + 1, [x], require_full_compilation=True)
    assert compiled(x).tolist() == [3, 3, 3]
    factor = 5
    assert compiled(x).tolist() == [6, 6, 6]


def test_weights_are_freed_with_the_compiled_module():
    model = nn.Linear(2, 2).eval()
    weight, compiled = weakref.ref(model.weight), compile(model, [torch.ones(2)])
    del model, compiled
    gc.collect()
    assert weight() is None


def test_gradients_are_right(device):
    linear, weight = nn.Linear(8, 8), torch.randn(8, requires_grad=True)

    def function(x):
        return programs.rms_norm(linear(x).tanh(), weight).t() * 2

    x = torch.randn(3, 8, requires_grad=True)
    compiled, leaves = compile(function, [x]), [x, weight, *linear.parameters()]
    got, want = (torch.autograd.grad(each(x).mul_(3).sin().sum(), leaves) for each in (compiled, function))
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert compiled.report.engines > 1 and "derivative" in str(compiled.report)


def test_a_backward_can_be_repeated_and_batched():
    x = torch.randn(3, requires_grad=True)
    y, slope = compile(lambda x: (x * 2).sin(), [x], [{0: Dim.AUTO}])(x), 2 * (2 * x).cos()
    assert_close(torch.autograd.grad(y.sum(), x, retain_graph=True)[0], slope)
    assert_close(torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)[0], slope.diag())


def test_tangents_are_not_dropped():
    x = torch.randn(5)
    compiled = compile(lambda x: x.sin(), [x])
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent, x * x.cos())


def test_results_have_the_strides_and_aliases_of_eager(device):
    def function(x):
        y = x + 1
        return x[1], y, y[:, 1:].mT, y.clone(), y.clone(), x.clone(), y.sum(0).expand(2, -1, -1), y.diagonal() * 2

    def aliases(tensors):
        places = [each.untyped_storage().data_ptr() for each in tensors]
        return [places.index(each) for each in places]

    x = torch.randn(3, 4, 5).permute(2, 0, 1)
    got, want = compile(function, [x])(x), function(x)
    assert_close(got, want, check_stride=True)
    assert aliases([x, *got]) == aliases([x, *want])


def test_mutation_and_random_numbers_follow_eager_and_compiling_has_no_effect(device):
    def run(wrap):
        torch.manual_seed(1)
        model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh(), nn.Dropout())
        x = torch.randn(6, 4)
        with torch.no_grad():
            return wrap(model, [x])(x), x, model.state_dict(), torch.rand(3)

    assert_close(run(compile), run(lambda model, _: model))


@pytest.mark.parametrize("traced", [lambda x: (x[:4], x[4:].clone()), lambda x: (x[:4], x[1:5])])
def test_inputs_may_overlap_otherwise_than_when_they_were_traced(traced):
    def function(a, b):
        return a.mul_(2) + b

    compiled = compile(function, traced(torch.ones(8)))
    for cut in (traced, lambda x: (x[:4], x[:4]), lambda x: (x[2:6], x[:4]), lambda x: (x[:4], x[4:].clone())):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        assert_close((compiled(*cut(ours)), ours), (function(*cut(theirs)), theirs))


def test_a_size_takes_the_dtype_of_the_tensor_that_it_meets():
    def function(n, x):
        return n < len(n) * 40, x == len(n) * 51 + 2

    inputs = torch.zeros(5, dtype=torch.int8), torch.full((2,), 256.0, dtype=torch.bfloat16)
    assert_close(compile(function, inputs, [{0: Dim.AUTO}, None])(*inputs), function(*inputs))


def test_an_op_that_mutates_still_does(device):
    @ow.op(mutates="total")
    def accumulate(total, x):
        total += x

    total, x = torch.ones(4), torch.randn(4)
    assert_close(compile(lambda total, x: (accumulate(total, x * 2), total + 1)[1], [total, x])(total, x), x * 2 + 2)
    assert_close(total, x * 2 + 1)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_engine_runs_on_the_current_stream(device):
    x = torch.zeros(1 << 20)
    compiled = compile(lambda x: x + 1, [x])
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        assert compiled(x.fill_(2)).eq(3).all()


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: compile(torch.sin, x), TypeError, "list of arguments"),
        (lambda x: compile(torch.sin, [x], min_block_size=0), ValueError, "at least 1"),
        (lambda x: compile(torch.sin, [x], [{2: Dim.AUTO}]), ValueError, "axis 2"),
        (lambda x: compile(torch.sin, [x], [None, None]), ValueError, "each input"),
        (lambda x: compile(nn.ReLU(), [x], {"y": None}), ValueError, "'y'"),
        (lambda x: torch.compile(lambda: -x, backend="opwright", options={"a": 1})(), RuntimeError, "no option 'a'"),
        (lambda x: torch.compile(lambda: +x * 2, backend="opwright", mode="max-autotune")(), RuntimeError, "no modes"),
        (lambda x: register_decomposition(torch.ops.aten.matmul.default), ValueError, "apart"),
        (lambda x: register_converter(torch.sin), TypeError, "expected an operator"),
        (lambda x: register_converter(torch.ops.aten.add), ValueError, "one overload"),
        (lambda x: register_converter(torch.ops.aten.linear.default), ValueError, "apart"),
        (lambda x: register_decomposition(torch.ops.aten.sin_.default), ValueError, "mutates"),
    ],
)
def test_bad_arguments_are_named(call, error, text):
    with pytest.raises(error, match=text):
        call(torch.ones(3))


def test_lazy_views_after_plain_tensors(device):
    x = torch.randn(4, requires_grad=True)
    compiled = torch.compile(lambda x, y: x * y.exp(), backend="opwright")
    for y in (torch.rand(4), torch.rand(4)._neg_view()):
        for gradient in (torch.rand(4), torch.rand(4), torch.rand(4)._neg_view()):
            assert_close(result := compiled(x, y), x * y.exp())
            assert_close(torch.autograd.grad(result, x, gradient)[0], gradient * y.exp())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_an_engine_refuses_cuda_graph_capture():
    x = torch.randn(8, device="cuda")
    compiled = compile(lambda x: x.sin() + 1, [x])
    compiled(x)
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        compiled(x)
    assert_close(compiled(x), x.sin() + 1)
