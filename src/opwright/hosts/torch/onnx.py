"""Lets `torch.onnx.export` write an op as one node. It is imported along with the exporter.

The exporter's table of translations is made before it traces, and an operator is registered only when it is traced.
So this adds to the table once the graph is final. An entry from the user's own table stays.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.onnx._internal.exporter import _fx_passes

from opwright.call.fingerprint import fingerprint
from opwright.call.op import listed
from opwright.export.variants import constant_text, identifier
from opwright.hosts.onnxruntime import DOMAIN, EXACT, FINGERPRINT, refusal
from opwright.hosts.torch import state
from opwright.hosts.torch.operators import Operator, find_operator

_decompose = _fx_passes.decompose_with_registry


def _decompose_and_register(program: Any, registry: Any) -> Any:
    program = _decompose(program, registry)
    graphs = [each.graph for each in program.graph_module.modules() if isinstance(each, torch.fx.GraphModule)]
    for node in [node for graph in graphs for node in graph.nodes]:
        is_wrapped = "auto_functionalized" in str(node.target)  # as every operator that mutates is
        operator = find_operator(node.args[0] if is_wrapped else node.target)
        known = operator and registry.get_decomps(operator.overload)
        if operator and not (known and known[0].onnx_function.__module__ != __name__):
            if reason := _refusal(operator, node):
                raise ValueError(reason)
            if not known:
                registry.register_op(operator.overload, _translator(operator))
    return program


def _refusal(operator: Operator, node: torch.fx.Node) -> str | None:
    definition = operator.op.definition
    values = [value for each in (node, *node.all_input_nodes) for value in listed(each.meta.get("val"))]
    if reason := refusal(definition, [state.OURS.get(v.dtype) for v in values if isinstance(v, torch.Tensor)]):
        return reason
    recipe = operator.read(node.args).recipe
    if recipe.steps:
        return f"a derivative or a vmap of {definition.name} has no ONNX node"
    pairs = zip(definition.parameters, recipe.forms, strict=True)
    if any(each.kind == "tensor" and form in ("bool", "complex") for each, form in pairs):
        return f"{definition.name} gets a bool or a complex number for a tensor; pass a 0-d tensor"
    return None


def _translator(operator: Operator) -> Callable[..., Any]:
    return lambda *args: _translate(operator, args)


def _translate(operator: Operator, args: Sequence[Any]) -> Any:
    from onnxscript import ir
    from torch.onnx._internal.exporter import _core  # which is still being imported when this module is

    recipe, tensors, numbers = operator.read(args)
    definition, arguments = operator.op.definition, recipe.arguments(tensors, numbers)
    given = {each.name for each in recipe.given}
    scalars = [each for each in definition.parameters if each.kind not in ("tensor", "const")]
    inputs = [arguments[each.name] if each.name in given else None for each in definition.tensors]
    attributes = [ir.AttrString(FINGERPRINT, fingerprint(operator.op).digest)]
    for each in (*scalars, *definition.tensors):
        value = None if each.name in given else arguments[each.name]
        inputs.append(value if isinstance(value, ir.Value) else None)
        if isinstance(value, int) and each.kind != "float":
            attributes.append(ir.AttrInt64(each.name, int(value)))
        elif isinstance(value, int | float):
            with np.errstate(over="ignore"):
                attributes.append(ir.AttrFloat32(each.name, rounded := float(np.float32(value))))
            if rounded != value:
                attributes.append(ir.AttrInt64(each.name + EXACT, struct.unpack("q", struct.pack("d", value))[0]))
    constants = [each.name for each in definition.parameters if each.kind == "const"]
    attributes += [ir.AttrString(name, constant_text(arguments[name])) for name in constants]
    while inputs and inputs[-1] is None:
        inputs.pop()
    name = identifier(definition.name)
    node = ir.Node(DOMAIN + name, name, inputs, attributes, num_outputs=operator.count, version=1)
    recorder: Any = _core.current_tracer
    recorder.nodes.append(node)
    return node.outputs[0] if operator.count == 1 else list(node.outputs)


_fx_passes.decompose_with_registry = _decompose_and_register  # type: ignore[assignment]
