"""The Torch-TensorRT converter of each operator of a registered op."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Sequence
from typing import Any

import tensorrt as trt
import torch
from torch_tensorrt.dynamo.conversion import dynamo_tensorrt_converter
from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor

from opwright import dtypes
from opwright.call.op import Op, packed
from opwright.call.recipe import Meta
from opwright.errors import CompileError
from opwright.hosts.tensorrt.descriptors import THEIRS
from opwright.hosts.tensorrt.plugin import Plugin
from opwright.hosts.torch.operators import REGISTRARS, Operator, family_of
from opwright.hosts.torch.state import OURS
from opwright.ir.expr import MAX_SIZE
from opwright.ir.plan import SizeClass

_log = logging.getLogger("opwright.tensorrt")
_plugins: dict[Op, Plugin] = {}
_FLAGS = inspect.signature(dynamo_tensorrt_converter).parameters  # older releases have fewer


def register(plugin: Plugin) -> None:
    op = plugin._op
    if _plugins.get(op) is not plugin:
        family = family_of(op)
        family.operator()
        _plugins[op] = plugin
        for operator in list(family.operators.values()):
            _register(operator)


def _register(operator: Operator) -> None:
    """An op gets more operators as it is called in new ways, or as its globals change."""
    if plugin := _plugins.get(operator.op):
        signature = operator.op.definition.signature
        flags = {
            "supports_dynamic_shapes": True,
            "requires_output_allocator": bool(signature and signature.is_data_dependent),
            "requires_pytorch_plugin": plugin._calls_back,
        }
        dynamo_tensorrt_converter(
            operator.overload,
            capability_validator=functools.partial(_accepts, plugin, operator),
            **{name: value for name, value in flags.items() if name in _FLAGS},
        )(functools.partial(_convert, plugin, operator))


def _size(size: Any) -> int | SizeClass | None:
    if isinstance(size, int):
        return size
    most = size.node.shape_env.bound_sympy(size.node.expr).upper
    return SizeClass(0, int(most)) if most < MAX_SIZE else None  # from 0, since PyTorch's ranges leave out 0 and 1


def _arguments(operator: Operator, node: Any) -> dict[str, Any]:
    recipe, tensors, numbers = operator.read(node.args)
    if recipe.steps:
        raise ValueError("a derivative or a vmap of an op has no plugin")
    if node.kwargs or any(isinstance(each, torch.fx.Node) for each in numbers):
        raise ValueError("a plugin's scalars are fixed when the engine is built, so they cannot be symbolic")
    values = [each.meta.get("val") for each in tensors]
    if not all(isinstance(each, torch.Tensor) for each in values):
        raise ValueError("the graph does not record the shapes of its arguments")
    metas = [Meta(OURS[each.dtype], tuple(map(_size, each.shape))) for each in values]
    if any(meta.dtype is dtypes.uint8 for meta in metas):
        raise ValueError("Torch-TensorRT keeps no uint8 tensor inside an engine")
    return recipe.arguments(metas, numbers)


def _accepts(plugin: Plugin, operator: Operator, node: Any, settings: object = None) -> bool:
    if _plugins[operator.op] is not plugin:  # the op has been given a kernel since, and registered again
        return False
    try:
        layers = plugin._prepare(_arguments(operator, node))[1]
        if any(layer.aliases for layer in layers) and "requires_aliased_plugin_io" not in _FLAGS:
            raise ValueError("its layers share a workspace, which needs Torch-TensorRT 2.15")
    except (CompileError, ValueError) as error:
        _log.warning("%s stays in PyTorch: %s", node.name, error)
        return False
    return True


def _convert(
    plugin: Plugin, operator: Operator, context: Any, target: object, args: Sequence[Any], kwargs: object, name: str
) -> Any:
    arguments, tensors = _arguments(operator, context.current_node), []
    metas = [each for each in arguments.values() if isinstance(each, Meta)]
    for at, (meta, value) in enumerate(zip(metas, operator.read(args).tensors, strict=True)):
        kept = trt.int8 if meta.dtype is dtypes.int8 else None
        tensor = get_trt_tensor(context, value, f"{name}_input{at}", target_quantized_type=kept)
        if tensor.dtype != THEIRS[meta.dtype]:  # other converters may have widened or narrowed an integer
            tensor = context.net.add_cast(tensor, THEIRS[meta.dtype]).get_output(0)
        if not meta.shape and len(tensor.shape):  # or have given a 0-d tensor an axis
            layer = context.net.add_shuffle(tensor)
            layer.reshape_dims = ()
            tensor = layer.get_output(0)
        tensors.append(tensor)
    results, aliases = plugin._add(context.net, arguments, tensors, name)
    if aliases:
        context.requires_aliased_plugin_io = True
    return packed(results)


REGISTRARS.append(_register)
