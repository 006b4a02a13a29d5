"""A graph as plain data. Nodes come only from `make`, which checks them and finds their types."""

from __future__ import annotations

import functools
import itertools
import keyword
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from opwright.call.arrays import MAX_RANK
from opwright.call.op import Op
from opwright.call.recipe import result_types
from opwright.dtypes import DType
from opwright.frontend import Argument, ConstArgument, Lowered, NumberArgument, TensorArgument
from opwright.graph import sizes
from opwright.graph.sizes import Condition, Dim, Shape, Size
from opwright.ir.expr import MAX_SIZE
from opwright.language import binding, signature
from opwright.language.promotion import as_dtype

Kind = Literal["input", "constant", "call", "product", "transpose", "reshape", "broadcast", "slice"]
VIEWS = ("transpose", "reshape", "broadcast", "slice")
TENSOR: Any = type("TENSOR", (), {})  # in a call's arguments, the next input of the node

_serials = itertools.count()


@dataclass(frozen=True, init=False)
class TensorType:
    """A dtype and a shape. A name in the shape is a dynamic size, and equal names are equal sizes."""

    __module__ = "opwright"

    dtype: DType
    shape: Shape

    def __init__(self, dtype: object, shape: Iterable[int | str | Dim]) -> None:
        if (known := as_dtype(dtype)) is None:
            raise TypeError(f"expected a dtype such as ow.float32, not {dtype!r}")
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise TypeError(f'a shape is a list of sizes and names, such as ["rows", 10], not {shape!r}')
        object.__setattr__(self, "dtype", known)
        object.__setattr__(self, "shape", tuple(map(_declared, itertools.islice(shape, MAX_RANK + 1))))
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"a tensor has at most {MAX_RANK} axes")

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _declared(size: object) -> Size:
    if isinstance(size, Dim):
        return size
    if isinstance(size, str):
        if not (size.isascii() and size.isidentifier()) or size[0] == "_" or keyword.iskeyword(size):
            raise ValueError(f"the name of a size is ASCII letters, digits and _, a letter first, no keyword: {size!r}")
        return sizes.named(size)
    if not isinstance(size, numbers.Integral):
        raise TypeError(f"a size is an integer or a name, not {size!r}")
    if not 0 <= int(size) <= MAX_SIZE:
        raise ValueError(f"a size lies between 0 and 2**48, unlike {size}")
    return int(size)


class Input(NamedTuple):
    name: str
    type: TensorType


class Call(NamedTuple):
    op: Op
    arguments: tuple[Any, ...]  # for each parameter: TENSOR, None, a number, a Dim or a constant
    counts: tuple[str, ...] = ()  # the names of the sizes that depend on the data


class Edge(NamedTuple):
    """One result of a node."""

    node: Node
    position: int = 0

    @property
    def dtype(self) -> DType:
        return self.node.types[self.position].dtype

    @property
    def shape(self) -> Shape:
        return self.node.types[self.position].shape

    def source(self) -> tuple[Edge, list[Node]]:
        """What it is a view of, and the views that lead from there to it."""
        views = []
        while self.node.kind in VIEWS:
            views.append(self.node)
            self = self.node.inputs[0]  # noqa: PLW0642
        return self, views[::-1]


@dataclass(eq=False, repr=False)
class Node:
    """`detail` is an Input, a Tensor, a Call, None, the axes, the shape, or a slice's (axis, start, count, step)."""

    kind: Kind
    inputs: tuple[Edge, ...]
    detail: Any
    types: tuple[TensorType, ...] = ()
    conditions: list[Condition] = field(default_factory=list)  # what it needs of the sizes
    lowered: Lowered | None = None
    serial: int = field(default_factory=_serials.__next__)

    @property
    def outputs(self) -> list[Edge]:
        return [Edge(self, position) for position in range(len(self.types))]

    @property
    def label(self) -> str:
        if self.kind != "call":
            return "matmul" if self.kind == "product" else self.kind
        definition = self.detail.op.definition
        if definition.name.startswith("apply_") and definition.parameters[-1].name == "function":
            return str(getattr(self.detail.arguments[-1], "__name__", definition.name))
        return str(definition.name)

    @property
    def is_custom(self) -> bool:
        """Whether it calls an op that is not part of opwright."""
        return self.kind == "call" and not str(self.detail.op.__module__).startswith("opwright.")


@dataclass(frozen=True, eq=False)
class Trace:
    name: str
    inputs: tuple[Node, ...]
    outputs: tuple[Edge, ...]

    def __post_init__(self) -> None:
        known = {str(size) for node in self.inputs for size in node.types[0].shape}
        for node in self.nodes:
            if node.kind == "input" and node not in self.inputs:
                raise ValueError(f"{self.name} uses the input {node.detail.name} of another graph")
            used = sizes.names([size for each in node.types for size in each.shape])
            used |= sizes.names([side for each in node.conditions for side in each])
            if node.kind == "call":
                used |= sizes.names(node.detail.arguments)
                known.update(node.detail.counts)
            if unknown := used - known:
                raise ValueError(f"{self.name}: nothing gives the size {min(unknown)}, which {node.label} uses")

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The inputs, and then all that the outputs need, in the order in which it was made."""
        found, pending = set(self.inputs), [each.node for each in self.outputs]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += [each.node for each in node.inputs]
        return [*self.inputs, *sorted(found.difference(self.inputs), key=lambda node: node.serial)]


class _Symbolic(binding.Integers):
    types = (int, Dim)

    def __init__(self, node: Node) -> None:
        self.node = node

    def holds(self, condition: Any) -> bool:
        if isinstance(condition, Condition):
            self.node.conditions.append(condition)
            return True
        return bool(condition)

    def evaluate(self, size: signature.Size, named: Mapping[str, Any]) -> Any:
        return sizes.from_tree(size.tree, named.__getitem__)


def make(kind: Kind, inputs: Sequence[Edge], detail: Any = None) -> Node:
    node = Node(kind, tuple(inputs), detail)
    if kind != "call" and len(inputs) != {"input": 0, "constant": 0, "product": 2}.get(kind, 1):
        raise ValueError(f"a {kind} cannot have {len(inputs)} inputs")
    if kind == "input":
        node.types = (detail.type,)
    elif kind == "constant":
        node.types = (TensorType(detail.dtype, detail.shape),)
    elif kind == "call":
        try:
            node.types = _results(node)
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError):  # the user wrote `add`, and not `apply_binary`
                error.args = (str(error).replace(f"{detail.op.definition.name}:", f"{node.label}:", 1),)
            raise
    else:
        node.types = (TensorType(inputs[0].dtype, _product_shape(node) if kind == "product" else _view_shape(node)),)
    return node


def broadcast_shape(a: Shape, b: Shape, holds: Any = bool) -> Shape | None:
    pairs = list(itertools.zip_longest(reversed(a), reversed(b), fillvalue=1))[::-1]
    fits = all(x == 1 or y == 1 or holds(x == y) for x, y in pairs)
    return tuple([y if x == 1 else x for x, y in pairs]) if fits else None


def _product_shape(node: Node) -> Shape:
    (a, b), holds = node.inputs, _Symbolic(node).holds
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2], holds)
    if a.dtype is not b.dtype or min(len(a.shape), len(b.shape)) < 2:
        raise TypeError("a product takes two matrices, or stacks of them, of one dtype")
    if batch is None or not holds(a.shape[-1] == b.shape[-2]):
        raise ValueError(f"matmul: cannot multiply the shapes {a.shape} and {b.shape}")
    return (*batch, a.shape[-2], b.shape[-1])


def _view_shape(node: Node) -> Shape:
    old, detail, holds = node.inputs[0].shape, node.detail, _Symbolic(node).holds
    if node.kind == "transpose":
        if sorted(detail) != list(range(len(old))):
            raise ValueError(f"transpose: {detail} is not an order of the axes of {old}")
        return tuple([old[axis] for axis in detail])
    if node.kind == "slice":
        axis, start, count, step = detail
        if not (0 <= axis < len(old) and isinstance(step, int) and 0 < abs(step) <= MAX_SIZE):
            raise ValueError(f"slice: {old} has no axis {axis}, or {step} is not a step")
        low, high = (start, start + (count - 1) * step)[:: 1 if step > 0 else -1]
        # An empty slice is in range if the step after its last element would be.
        if not (count == 0 or (holds(count >= 0) and holds(low >= 0) and holds(high + 1 <= old[axis]))):
            raise ValueError(f"slice: {count} element(s) from {start} on are out of range for axis {axis} of {old}")
        return (*old[:axis], count, *old[axis + 1 :])
    new = TensorType(node.inputs[0].dtype, detail).shape
    if node.kind == "reshape":
        fits = holds(sizes.product(old) == sizes.product(new))
    elif node.kind == "broadcast":
        fits = len(old) <= len(new) and all(a == 1 or holds(a == b) for a, b in zip(old[::-1], new[::-1], strict=False))
    else:
        raise ValueError(f"there is no kind of node called {node.kind!r}")
    if not (fits and new == tuple(detail) and all(holds(size >= 0) for size in new)):
        raise ValueError(f"cannot {node.kind} the shape {old} to {new}")
    return new


def _results(node: Node) -> tuple[TensorType, ...]:
    op, given, counts = node.detail
    definition = op.definition
    if definition.mutates:
        problem = f"{definition.name} mutates {', '.join(definition.mutates)}, but the values of a graph never change"
        raise TypeError(f"{problem}; use an op that returns the new value")
    if sum(each is TENSOR for each in given) != len(node.inputs):
        raise ValueError(f"{definition.name}: the call does not use its {len(node.inputs)} inputs")
    stand_ins = definition.bound([1 if isinstance(each, Dim) else each for each in given])
    arguments = binding.bind(definition, stand_ins.args, stand_ins.kwargs)
    edges, classes, shapes = iter(node.inputs), list[Argument](), dict[str, Any]()
    for parameter, original in zip(definition.parameters, given, strict=True):
        name, value = parameter.name, arguments[parameter.name]
        if parameter.kind == "const" and not (value is TENSOR or isinstance(original, Dim)):
            classes.append(ConstArgument(value))
        elif parameter.kind == "tensor" and value is TENSOR:
            edge = next(edges)
            shapes[name] = edge.shape
            batch = edge.shape[: max(len(edge.shape) - len(parameter.axes), 0)]
            classes.append(TensorArgument(edge.dtype, tuple([bool(size == 1) for size in batch])))
        elif parameter.kind != "const" and (value is None or binding.is_number(value)):
            kinds = [kind for kind in (bool, int, float, complex) if isinstance(value, kind)]
            classes.append(NumberArgument(kinds[0]) if kinds else None)
            shapes |= {name: ()} if kinds and parameter.entry else {}
            arguments[name] = original if isinstance(original, Dim) else value
        else:
            raise TypeError(f"{definition.name}: {name} cannot be {original!r}")
    found = binding.check_shapes(definition, arguments, shapes, _Symbolic(node))
    node.lowered = lowered = op._lowered(classes)[0]
    dtypes = result_types(lowered)
    results = [[*found.batch, *core] for core in found.outputs or [()] * len(dtypes)]
    stem = re.sub("[^A-Za-z0-9_]", "", definition.name)[:20]
    counts = counts or tuple([f"_{stem}_{next(_serials)}" for _ in lowered.counts])
    for (position, axis), name in zip(lowered.counts, counts, strict=True):
        if not (name[:1] == "_" and name.isidentifier()):
            raise ValueError(f"{definition.name}: {name!r} cannot name a size that depends on the data")
        results[position][axis] = sizes.named(name)
    node.detail = Call(op, tuple(arguments.values()), counts)
    return tuple(map(TensorType, dtypes, results))
