"""A stand-in for TensorRT's builder and for Torch-TensorRT's registry, around NVIDIA's real `plugin` package.

The lean bindings have that package and the native plugin registry, but none of the builder's classes.
"""

import importlib.machinery
from types import ModuleType, SimpleNamespace

import numpy as np
import tensorrt_lean_bindings as lean
from tensorrt_plugins.engine import RULES, Dim, Engine, Step

NAMES = {
    getattr(lean, name): name for name in ("float32", "float16", "bfloat16", "int8", "int32", "int64", "uint8", "bool")
}
NAMES[lean.fp8] = "float8_e4m3fn"
DTYPES = {name: dtype for dtype, name in NAMES.items()}
CONVERTERS = {}


class Expressions:
    """An `IExprBuilder`."""

    def constant(self, value):
        return Dim("constant", value)

    def operation(self, operation, a, b):
        if a.is_constant() and b.is_constant():
            return self.constant(int(RULES[operation.name](a.parts[0], b.parts[0])))
        return Dim(operation.name, a, b)

    def declare_size_tensor(self, index, optimum, bound):
        return Dim("size", index, bound)


class ITensor(SimpleNamespace):
    pass


class Desc(SimpleNamespace):
    pass


class DynamicDesc(SimpleNamespace):
    pass


class Extras(dict):
    pass


class Network:
    """An `INetworkDefinition` that builds each layer as it is added, by the calls that TensorRT makes on a plugin."""

    def __init__(self):
        self.engine, self.plugins = Engine(), []

    def tensor(self, dtype, dims):
        self.engine.tensors.append((NAMES[dtype], dims))
        shape = tuple(dim.parts[0] if dim.is_constant() else -1 for dim in dims)
        return ITensor(number=len(self.engine.tensors) - 1, dtype=dtype, shape=shape, dims=dims)

    def add_input(self, name, dtype, shape):
        tensor = self.tensor(dtype, [Dim("axis") if size < 0 else Dim("constant", size) for size in shape])
        self.engine.inputs.append(tensor.number)
        return tensor

    def add_constant(self, array):
        tensor = self.tensor(DTYPES[array.dtype.name], [Dim("constant", size) for size in array.shape])
        self.engine.constants[tensor.number] = array
        return tensor

    def mark_output(self, tensor):
        self.engine.outputs.append(tensor.number)

    def add_plugin(self, request, aot):
        form = lean.QuickPluginCreationRequest.STRICT_AOT if aot else lean.QuickPluginCreationRequest.STRICT_JIT
        inputs, _, plugin = request(form)
        types = plugin.get_output_data_types([each.dtype for each in inputs], [len(each.shape) for each in inputs])
        shapes = plugin.get_output_shapes([each.dims for each in inputs], [], Expressions())
        assert plugin.get_num_outputs() == len(types)
        outputs = [self.tensor(dtype, dims) for dtype, dims in zip(types, shapes, strict=True)]
        aliased = [plugin.get_aliased_input(at) for at in range(len(outputs))]
        assert max(aliased) < 0 or len(outputs) == 1
        step = Step([each.number for each in inputs], [each.number for each in outputs], aliased)
        descs = [Desc(dims=each.shape, type=each.dtype, format="linear", scale=1.0) for each in inputs + outputs]
        if aot:
            grid, extras = SimpleNamespace(), Extras()
            plugin.set_tactic(0)
            dynamic = [DynamicDesc(desc=each) for each in descs]
            plugin.get_launch_params([each.dims for each in inputs], dynamic, len(inputs), grid, extras, Expressions())
            step.kernel = plugin.get_kernel(descs[: len(inputs)], descs[len(inputs) :])
            order = "grid_x", "grid_y", "grid_z", "block_x", "block_y", "block_z", "shared_mem"
            step.launch = [getattr(grid, name).expr for name in order]
            step.extras = [extras[at].expr for at in range(extras.nbSymExprs)]
        else:
            step.callback = self.reloaded(plugin, descs, len(inputs))
        self.engine.steps.append(step)
        self.plugins.append(plugin)
        return SimpleNamespace(get_output=outputs.__getitem__)

    def reloaded(self, built, descs, count):
        """An engine keeps only the name and the fields of a plugin that calls back."""
        name, namespace = built.plugin_name, built.plugin_namespace
        creator = lean.get_plugin_registry().get_creator(name, "1", namespace)
        plugin = creator.create_plugin(name, namespace, built.get_fields_to_serialize(), lean.TensorRTPhase.RUNTIME)

        def enqueue(shapes, inputs, outputs):
            now = [Desc(**vars(desc) | {"dims": shape}) for desc, shape in zip(descs, shapes, strict=True)]
            plugin.enqueue(now[:count], now[count:], inputs, outputs, shapes[:count], shapes[count:], 0)

        return enqueue


def dynamo_tensorrt_converter(
    key,
    *,
    capability_validator=None,
    supports_dynamic_shapes=False,
    requires_output_allocator=False,
    requires_aliased_plugin_io=False,
    requires_pytorch_plugin=False,
):
    options = dict(locals())
    return lambda convert: CONVERTERS.setdefault(key, []).append(SimpleNamespace(convert=convert, **options))


def get_trt_tensor(ctx, input_val, name, dtype=None, min_rank=1, target_quantized_type=None):
    return input_val if isinstance(input_val, ITensor) else ctx.net.add_constant(np.asarray(input_val))


def module(name, **members):
    made = ModuleType(name)
    vars(made).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    return {name: made}


_MISSING = {"ITensor": ITensor, "TensorFormat": SimpleNamespace(LINEAR="linear"), "IDimensionExpr": Dim}
_MISSING |= {"PluginTensorDesc": Desc, "DynamicPluginTensorDesc": DynamicDesc, "ISymExpr": type("ISymExpr", (), {})}
_MISSING |= {"DimsExprs": lambda rank: [None] * rank, "__path__": lean.__path__}
MODULES = module("tensorrt", **{name: value for name, value in vars(lean).items() if name[0] != "_"} | _MISSING)
MODULES |= module("torch_tensorrt")
MODULES |= module("torch_tensorrt.dynamo.conversion", dynamo_tensorrt_converter=dynamo_tensorrt_converter)
MODULES |= module("torch_tensorrt.dynamo.conversion.converter_utils", get_trt_tensor=get_trt_tensor)
