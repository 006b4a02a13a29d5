"""Turns ATen nodes into graph values, or finds why it cannot."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from opwright import dtypes, ops
from opwright.errors import CompileError
from opwright.graph.nodes import TensorType
from opwright.graph.tracing import Graph
from opwright.graph.values import Value
from opwright.hosts.torch.backend import nodes
from opwright.hosts.torch.backend.converters import BUILT_IN, Result, need
from opwright.hosts.torch.backend.registry import CONVERTERS
from opwright.hosts.torch.operators import find_operator
from opwright.hosts.torch.state import OURS

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": ops.maximum,
    "Min": ops.minimum,
}
_ORDINARY = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


def symbols_of(body: Iterable[Node]) -> list[Any]:
    """Those in the shapes and arguments of the nodes."""
    found = set[Any]()
    for each in {each for node in body for each in (node, *node.all_input_nodes)}:
        for leaf in tree_leaves(nodes.value(each)):
            for size in leaf.shape if isinstance(leaf, torch.Tensor) else [leaf]:
                found |= size.node.expr.free_symbols if isinstance(size, nodes.SYMBOLIC) else set()
    return sorted(found, key=str)


def graph_of(symbols: Sequence[Any], inputs: Sequence[Node], body: Sequence[Node], finish: Callable[..., Any]) -> Any:
    """Its last input is empty, and has an axis for each symbol. It is left out if tensors alone will do."""

    def declared(size: Any, spare: str) -> int | str:
        expression = size if isinstance(size, int) else size.node.expr
        if isinstance(expression, int) or expression.is_Integer:
            return int(expression)
        return str(expression) if expression.is_Symbol else spare

    def forward(*given: Any) -> Any:
        translation = Translation(dict(zip(symbols, given[-1].shape, strict=False)) if symbols else {})
        for node, value in zip(inputs, given, strict=False):
            shape = translation.shape(nodes.value(node))
            cuts = [slice(None if size == own else size) for size, own in zip(shape, value.shape, strict=True)]
            translation.values[node] = value if shape == tuple(value.shape) else value[tuple(cuts)]
        for node in body:
            translation.values[node] = translation.convert(node)
        return finish(translation.values)

    types = [
        TensorType(OURS[fake.dtype], [declared(size, f"in{at}_{axis}") for axis, size in enumerate(fake.shape)])
        for at, fake in enumerate(map(nodes.value, inputs))
    ]
    return Graph(
        "torch", forward, types + [TensorType(dtypes.uint8, [*map(str, symbols), 0])] * bool(symbols or not inputs)
    )


class Translation:
    def __init__(self, sizes: dict[Any, Any]) -> None:
        self.sizes = sizes
        self.values: dict[Node, Any] = {}

    def size(self, expression: Any) -> Any:
        if expression.is_Integer or expression.is_Symbol:
            return self.sizes[expression] if expression.is_Symbol else int(expression)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return functools.reduce(operator.mul, [self.size(expression.base)] * int(expression.exp))
        need(type(expression).__name__ in _ARITHMETIC, f"engines cannot compute the number {expression}")
        return functools.reduce(_ARITHMETIC[type(expression).__name__], map(self.size, expression.args))

    def number(self, value: Any) -> Any:
        return self.size(value.node.expr) if isinstance(value, nodes.SYMBOLIC) else value

    def shape(self, fake: Any) -> tuple[Any, ...]:
        return tuple(map(self.number, fake.shape))

    def convert(self, node: Node) -> Any:
        args: Any
        args, kwargs = map_arg(
            (node.args, node.kwargs),
            lambda each: self.values[each] if each in self.values else self.number(nodes.value(each)),
        )
        if nodes.is_item(node):
            return args[0][args[1]]
        fakes = tree_leaves(nodes.value(node))
        wanted = [Result(OURS[each.dtype], self.shape(each)) if torch.is_tensor(each) else None for each in fakes]
        converter, own = CONVERTERS.get(node.target), find_operator(node.target)
        if converter:
            made = converter(*args, **kwargs)
        elif own:
            recipe, tensors, numbers = own.read(args)
            need(not recipe.steps, "it is a derivative or a vmap of the op, which runs as kernels of its own")
            made = own.op(**recipe.arguments(tensors, numbers))
        else:
            made = BUILT_IN[str(node.target)](wanted[0], *args, **kwargs)
        results = list(made) if isinstance(made, tuple | list) else [made]
        is_single = isinstance(nodes.value(node), torch.Tensor)
        for at in [0] if is_single else [user.args[1] for user in node.users]:
            assert isinstance(at, int)
            result, want = results[at] if at < len(results) else None, wanted[at]
            need(isinstance(result, Value) and want, f"its result {at} is used, and the converter gives no graph value")
            assert result is not None and want
            if not (converter or own) and result.dtype != want.dtype:
                result = results[at] = ops.cast(result, want.dtype)
            found = Result(result.dtype, tuple(result.shape))
            need(found == want, f"its converter gives {found}, where PyTorch has {want}")
        return results[0] if is_single else results


class Judge:
    """Converts each kind of node on its own once, so that a refusal costs only that node."""

    def __init__(self, sources: nodes.Sources) -> None:
        self.sources = sources
        self.verdicts: dict[Any, str] = {}

    def objection(self, node: Node) -> str:
        """Why PyTorch must run the node, or nothing."""
        is_added = node.target in CONVERTERS or find_operator(node.target)
        if not (is_added or str(node.target) in BUILT_IN):
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                return "it draws from PyTorch's random generator"
            return "it mutates an argument" if "auto_functionalized" in nodes.name(node) else "it has no converter"
        used = [user.args[1] for user in node.users if nodes.is_item(user)]
        key = node.target, _text(nodes.value(node)), str(map_arg((node.args, node.kwargs), _node_text)), *used
        if key not in self.verdicts:
            try:
                self.attempt(node, OURS if is_added else _ORDINARY)
                self.verdicts[key] = ""
            except (NotImplementedError, CompileError, TypeError, ValueError, IndexError) as error:
                self.verdicts[key] = str(error).partition("\n")[0] or "its converter declined it"
        return self.verdicts[key]

    def attempt(self, node: Node, allowed: Iterable[torch.dtype]) -> None:
        inputs = [each for each in node.all_input_nodes if nodes.tensors(each)]
        results = nodes.tensors(node)
        need(results, "it returns no tensor")
        symbols = symbols_of([node])
        need(all(each in self.sources for each in symbols), "it takes a number that varies and is not a size")
        is_new = any(nodes.whole(self.sources[each][0]) is node for each in symbols)
        need(not is_new, "the size of its result depends on the data")
        used = [nodes.value(user) for user in node.users if nodes.is_item(user) and nodes.tensors(user)]
        for each in [*map(nodes.value, inputs), results[0], *used]:
            need(each.device == results[0].device, "its tensors are on several devices")
            need(each.device.type == "cpu" or (each.is_cuda and torch.version.cuda), f"it runs on {each.device}")
            need(each.dtype in allowed, f"it has a tensor of {each.dtype}")
            need(each.layout is torch.strided and not each.is_nested, "it has a tensor that is not dense")
            need(not (each.is_conj() or each.is_neg()), "it has a lazily conjugated or negated tensor")
        is_dense = nodes.is_view(node) or all(nodes.memory_order(each) is not None for each in (results[0], *used))
        need(is_dense, "its result has gaps in memory")
        graph_of(symbols, inputs, [node], lambda values: [v for v in tree_leaves(values[node]) if v is not None])


def _node_text(node: Node) -> str:
    return _text(nodes.value(node))


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        layout = value.stride() if value.layout is torch.strided else value.layout
        return f"{value.dtype} {value.device} {value.shape} {layout} {value.is_conj()} {value.is_neg()}"
    return str(list(map(_text, value)) if isinstance(value, tuple | list) else value)
