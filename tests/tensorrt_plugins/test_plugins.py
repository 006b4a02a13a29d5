"""Plugins against NVIDIA's `plugin` package, with their kernels launched as TensorRT would launch them."""

import contextlib
import ctypes
import importlib.util
import operator
import sys
from types import SimpleNamespace

import numpy as np
import programs
import pytest
import torch
from checks import assert_close, assert_equal, bfloat16, normal
from tensorrt_plugins import cases

import opwright as ow
from opwright.call import targets, using_target
from opwright.runtime.device import host
from opwright.tensorrt import register

if importlib.util.find_spec("tensorrt") or not importlib.util.find_spec("tensorrt_lean_bindings"):
    pytest.skip("needs TensorRT's lean bindings, in place of the full ones", allow_module_level=True)

from tensorrt_plugins import builder


@pytest.fixture(autouse=True)
def trtp(monkeypatch):
    for name, module in builder.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    return importlib.import_module("tensorrt.plugin")


@pytest.fixture(params=["simulator", "cuda"])
def target(request):
    with using_target(request.param):
        yield targets.runner_of(host(), request.param)


def built(op, args, axes=(), **options):
    network, axes = builder.Network(), iter(axes)

    def declared(array):
        dynamic = next(axes, ())
        shape = [-1 if axis in dynamic else size for axis, size in enumerate(array.shape)]
        return network.add_input("", builder.DTYPES[array.dtype.name], shape)

    results = register(op).add(network, *[declared(a) if isinstance(a, np.ndarray) else a for a in args], **options)
    for each in results if isinstance(results, tuple) else [results]:
        network.mark_output(each)
    return network.engine


def eager(op, *args):
    with using_target("cpu"):
        return op(*args)


def test_every_program_is_covered():
    ops = {name for name, op in vars(programs).items() if isinstance(op, type(programs.add_one))}
    assert ops - cases.calls(5).keys() == {"adamw"}


@pytest.mark.parametrize("name", cases.calls(5))
def test_one_engine_serves_every_size(target, name):
    engine = built(*cases.calls(5)[name])
    for n in (1, 37):
        op, args, _ = cases.calls(n)[name]
        assert_close(engine.run(target, *cases.arrays(args)), eager(op, *args))


@pytest.mark.parametrize(
    ("name", "n", "least_layers", "has_workspace"),
    [("scale_mul", 64, 1, False), ("norm", 37, 2, False), ("cross_entropy", 37, 3, True), ("histogram", 150, 5, True)],
)
def test_fixed_sizes(target, name, n, least_layers, has_workspace):
    op, args, _ = cases.calls(n)[name]
    engine = built(op, args)
    assert_close(engine.run(target, *cases.arrays(args)), eager(op, *args))
    assert len(engine.steps) >= least_layers
    assert any(max(step.aliased) >= 0 for step in engine.steps) == has_workspace
    assert not any(step.extras for step in engine.steps)


def test_empty_tensors(target):
    for name in ("scale_mul", "histogram", "keep_positive"):
        op, args, axes = cases.calls(0)[name]
        assert_equal(built(op, args, axes).run(target, *cases.arrays(args)), eager(op, *args))
    assert_equal(built(programs.add_one, [normal(0)]).run(target, normal(0)), normal(0))


def test_bounds_shape_the_kernels_and_are_checked(target, capfd):
    x = normal(300_000)
    engine = built(cases.norm, [x], [[0]], max_shapes={"x": (len(x),)})
    assert len(engine.steps) > len(built(cases.norm, [x], [[0]]).steps)
    for part in (x, x[:3], x[:0]):
        assert_close(engine.run(target, part), eager(cases.norm, part))
    assert np.isnan(engine.run(target, normal(len(x) + 1)))
    assert "sizes that the engine was built for" in capfd.readouterr().out


def test_the_ptx_has_tensorrts_parameters():
    op, args, axes = cases.calls(5)["cross_entropy"]
    with using_target("sm_90"):
        steps = built(op, args, axes).steps
    for step in steps:
        name, ptx = step.kernel
        declared = ptx.decode().split(f".entry {name}(")[1].split(")")[0].split(",")
        widths = [64] * len(step.inputs) + [32] * len(step.extras) + [64] * len(step.outputs)
        assert [int(each.split()[1][2:]) for each in declared] == widths


def test_the_registered_plugin_takes_scalars_as_attributes(target, trtp):
    name, several = register(programs.scale_mul).name, register(programs.histogram).name
    definition = getattr(trtp.op.opwright, name)
    assert (definition.input_tensor_names, definition.input_attrs) == (["x", "y"], {"b": float, "a": int})
    assert register(programs.scale_mul) is register(programs.scale_mul)
    network, x, y = builder.Network(), normal(5, 64), normal(64)
    inputs = [network.add_input("", builder.DTYPES["float32"], shape) for shape in [(-1, 64), (64,)]]
    network.mark_output(network.add_plugin(definition(*inputs, b=0.25, a=3), aot=True).get_output(0))
    assert_close(network.engine.run(target, x, y), x * y * 3 + 0.25)
    values = network.add_input("", builder.DTYPES["int64"], (-1,))
    with pytest.raises(ValueError, match=r"layers here; use register\(op\).add"):
        network.add_plugin(getattr(trtp.op.opwright, several)(values, bins=3), aot=True)


@pytest.mark.parametrize(
    ("name", "bad", "mark", "message"),
    [
        ("cross_entropy", [normal(2, 40), np.array([3, 1 << 40])], np.nan, "IndexError in cross_entropy"),
        ("cross_entropy", [normal(900, 40), np.array([3])], np.nan, "shapes do not fit"),
        ("scale_mul", [normal(900, 64), normal(2, 1)], np.nan, "shapes do not fit"),
        ("histogram", [np.array([1, 7])], -(2**63), "IndexError in histogram"),
        ("newton_sqrt", [-abs(normal(2, 40))], np.nan, "AssertionError in newton_sqrt"),
    ],
)
def test_a_failure_marks_every_result_and_is_printed_once(target, capfd, name, bad, mark, message):
    result = built(*cases.calls(5)[name]).run(target, *bad)
    assert result.size
    np.testing.assert_array_equal(result, np.full_like(result, mark))
    assert capfd.readouterr().out.count(message) == 1


def test_names_stay_text(target, capfd):
    op = ow.op(name='%s%n"\\ @KERNEL é')(lambda outputs, outputs_: outputs + outputs_)
    engine = built(op, [normal(3), normal(3)], [[0], [0]])
    assert np.isnan(engine.run(target, normal(3), normal(2))).all()
    assert f"ValueError in {op.__name__}: the shapes" in capfd.readouterr().out


@pytest.mark.parametrize(("fault", "message"), [({"keeps_aliases": False}, "ALIASED"), ({"shift": 8}, "aligned")])
def test_memory_that_is_not_as_promised(target, capfd, fault, message):
    op, args, axes = cases.calls(5)["keep_positive" if "shift" in fault else "histogram"]
    result = built(op, args, axes).run(target, *cases.arrays(args), **fault)
    assert result.tolist() == ([] if "shift" in fault else [-(2**63)] * 7)
    assert message in capfd.readouterr().out


@ow.extern(arrays="torch")
def written(x, y=None, stream: float = 0.2, twice: bool = False, mode: ow.Const[str] = "add"):
    return (x if y is None else getattr(torch, mode)(x, y)) * (1 + twice) + stream


@ow.extern("r n -> r (<= n), r", arrays="torch")
def written_columns(x):
    return x[:, x[0] > 0], x.sum(1)


@pytest.fixture
def callbacks(target, monkeypatch):
    from opwright.hosts.tensorrt import callback

    if target.kind != "cuda":
        on_host = np.ctypeslib.as_array
        monkeypatch.setattr(callback, "within", contextlib.nullcontext)
        monkeypatch.setattr(
            callback, "memory", lambda at, n: torch.from_numpy(on_host((ctypes.c_uint8 * n).from_address(at)))
        )
    return target


def test_an_extern_op_calls_back(callbacks):
    x, y = normal(5, 8), normal(8)
    assert_close(built(written, [x, y, 0.5, True, "mul"], [[0]]).run(callbacks, x[:3], y), x[:3] * y * 2 + 0.5)
    assert_close(built(written, [x.astype(bfloat16)], stream=1).run(callbacks, x.astype(bfloat16)), x + 1, bfloat16)
    assert_close(built(written_columns, [x], [[1]]).run(callbacks, x), (x[:, x[0] > 0], x.sum(1)))
    with pytest.raises(ValueError, match="cannot broadcast"):
        built(written, [x, x], [[0], [0]]).run(callbacks, x[:1], x)


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (programs.adamw, "mutates p, m, v"),
        (ow.op("-> 3")(lambda: ow.zeros(3)), "no tensor parameter"),
        (ow.op("a b c d e f g h i -> ()")(lambda x: ow.sum(x)), "x has 9 axes"),
        (ow.op(out_dtype=ow.float64)(lambda x: x), "output 0 is float64"),
    ],
)
def test_refusals_at_registration(op, reason):
    with pytest.raises(ValueError, match=reason):
        register(op)


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        (ow.op("n -> (2 ** n)")(lambda x: ow.zeros(1 << len(x))), [normal(3)], "cannot compute a size"),
        (ow.op(lambda x: x * 1j), [normal(3)], "output 0 is complex64"),
        (programs.rms_norm, [normal(2, 3), normal(4)], "has size 4"),
        (written, [normal(3), 2.0], "needs a tensor"),
    ],
)
def test_refusals_of_a_call(op, args, reason):
    with using_target("sm_90"), pytest.raises(ValueError, match=reason):
        built(op, args, [[0]])


def converted(function, *examples, dynamic_shapes):
    """Interprets an exported graph as Torch-TensorRT does. Gives None if a node would stay in PyTorch."""
    program = torch.export.export(cases.module(function), examples, dynamic_shapes=(dynamic_shapes,))
    context, values = SimpleNamespace(net=builder.Network(), requires_aliased_plugin_io=False, used=[]), {}
    for node in program.module().graph.nodes:
        args = torch.fx.node.map_arg(node.args, values.get)
        if node.op == "placeholder":
            shape = [size if isinstance(size, int) else -1 for size in node.meta["val"].shape]
            values[node] = context.net.add_input("", builder.DTYPES["float32"], shape)
        elif node.op == "get_attr":
            values[node] = getattr(node.graph.owning_module, node.target)
        elif node.op == "output":
            context.net.engine.outputs += [each.number for each in args[0]]
        elif node.target is operator.getitem:
            values[node] = node.target(*args)
        elif getattr(node.target, "namespace", "") == "opwright":
            support = next(
                (each for each in builder.CONVERTERS[node.target] if each.capability_validator(node, None)), None
            )
            if not support:
                return None
            context.current_node, context.used = node, [*context.used, support]
            values[node] = support.convert(context, node.target, args, node.kwargs, node.name)
    return context


def test_the_converter(callbacks):
    for op in (programs.scale_mul, programs.top_k, programs.keep_positive, written):
        register(op)
    weight = torch.from_numpy(normal(40))

    def model(x, y):
        scaled = programs.scale_mul(programs.scale_mul(x, weight, b=0.5), 3.0)
        return *programs.top_k(written(scaled), 2), programs.keep_positive(y)

    x, y = torch.from_numpy(normal(9, 40)), torch.from_numpy(normal(30))
    context = converted(
        model, x[:4], y, dynamic_shapes=({0: torch.export.Dim("n", max=16)}, {0: torch.export.Dim.AUTO})
    )
    for args in [(x, y), (x[:1], y[:7])]:
        want = tuple(each.numpy() for each in eager(model, *args))
        assert_close(context.net.engine.run(callbacks, *[each.numpy() for each in args]), want)
    assert context.requires_aliased_plugin_io and all(each.supports_dynamic_shapes for each in context.used)
    assert [each.requires_pytorch_plugin for each in context.used] == [False, False, True, False, False]
    assert [each.requires_output_allocator for each in context.used] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("function", "dtype", "reason"),
    [
        (lambda x: programs.scale_mul(x, x), torch.float64, "x is float64"),
        (lambda x: programs.scale_mul(x, x, a=x.shape[0]), torch.float32, "cannot be symbolic"),
    ],
)
def test_a_call_that_cannot_convert_stays_in_pytorch(caplog, function, dtype, reason):
    register(programs.scale_mul)
    assert converted(function, torch.ones(4, dtype=dtype), dynamic_shapes=({0: torch.export.Dim.AUTO},)) is None
    assert reason in caplog.text
