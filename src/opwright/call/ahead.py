"""Plans for a range of sizes, made before any array exists and with no device present.

    found = ahead(rms_norm, {"x": Meta(float32, (None, 4096)), "weight": Meta(float32, (4096,)), "eps": 1e-5})
    plan = found.plan(targets.named("sm_90"))

A tensor is a `Meta`. Each size is a number, a `SizeClass`, or None for any value from 0 up. What is known makes the
code faster; the schedule suits the top of a range. A batch axis broadcasts only where its size is the number 1: open
sizes that line up must be equal at run time. Other arguments are as in a call. Only the types of scalars count.

Inputs are contiguous and aligned to 16 bytes on a GPU, unless `strided`. Nothing in the plan's kernels checks sizes.
`found.entry(plan)` does, and a host that launches the kernels itself must do so.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opwright import codegen
from opwright.call import entry
from opwright.call.executable import compiling
from opwright.call.op import Op
from opwright.call.recipe import Meta
from opwright.call.specialise import VECTOR_BYTES, caller_shape
from opwright.frontend import Argument, ConstArgument, Lowered, NumberArgument, TensorArgument
from opwright.ir.expr import MAX_SIZE, TRUE, Buffer, Expr, all_of, apply, const, equal
from opwright.ir.nodes import Function
from opwright.ir.plan import Layout, Plan, SizeClass, Specialisation, Stride, Target
from opwright.language import binding
from opwright.language.signature import Size, Tree
from opwright.schedule.specialise import SMALL, with_size_classes

ANY_SIZE = SizeClass(0, MAX_SIZE)


@dataclass(frozen=True)
class Ahead:
    lowered: Lowered
    sizes: tuple[SizeClass, ...]  # for each of `function.sizes`
    strided: bool = False  # inputs may have any strides, and need only the alignment of an element
    is_defined: Expr = TRUE  # whether the signature's arithmetic has a result; the IR's always has one

    @property
    def function(self) -> Function:
        return self.lowered.function

    def specialisation(self, target: Target) -> Specialisation:
        def layout(buffer: Buffer) -> Layout:
            kind: Stride = "free" if self.strided else "dense"
            kinds: list[Stride] = [kind] * len(caller_shape(buffer)) + ["dense"] * buffer.complex
            return Layout(tuple(kinds), VECTOR_BYTES if target.is_gpu and not self.strided else buffer.dtype.itemsize)

        layouts = tuple(map(layout, self.function.inputs))
        with compiling(self.function.name):
            bounded = with_size_classes(self.function, Specialisation(self.sizes, layouts, False))[0]
        rooms = [math.prod(max(size.hi, 1) for size in each.shape) for each in bounded.inputs + bounded.outputs]
        return Specialisation(self.sizes, layouts, not self.strided and max(rooms, default=0) <= SMALL)

    def plan(self, target: Target) -> Plan:
        with compiling(self.function.name):
            return codegen.compile_plan(self.function, self.specialisation(target), target)

    def entry(self, plan: Plan) -> str:
        """The LLVM IR of a host entry that accepts every call that the plan is right for."""
        with compiling(self.function.name):
            specialisation = self.specialisation(plan.target)
            return entry.source(self.function, specialisation, plan, exact=False, needs=self.is_defined)


def ahead(op: Op, arguments: Mapping[str, Any], *, strided: bool = False, shapes_only: bool = False) -> Ahead:
    """With `shapes_only` it takes an extern op too, whose function has its outputs and no body."""
    definition = op.definition
    if definition.extern and not shapes_only:
        raise ValueError(f"{definition.name} is an extern op, so its kernel is Python code")
    bound = definition.bound([arguments.get(each.name, each.default) for each in definition.parameters])
    values = binding.bind(definition, bound.args, bound.kwargs)
    tensors = {each.name: values[each.name] for each in definition.tensors if values[each.name] is not None}
    shapes: dict[str, Any] = {
        name: [size if isinstance(size, int) else _OPEN for size in value.shape] if isinstance(value, Meta) else ()
        for name, value in tensors.items()
    }
    whole = binding.check_shapes(definition, values, shapes, _WithOpen()).batch
    classes: list[Argument] = []
    for each in definition.parameters:
        value = values[each.name]
        if each.kind == "const":
            classes.append(ConstArgument(value))
        elif isinstance(value, Meta):
            ones = tuple([size == 1 for size in value.shape[: len(value.shape) - len(each.axes)]])
            if each.mutated and ones != tuple(map(_WithOpen().is_one, whole)):
                raise ValueError(f"{definition.name}: {each.name} is mutated, so its batch axes cannot broadcast")
            classes.append(TensorArgument(value.dtype, ones))
        else:
            classes.append(None if value is None else NumberArgument(type(value)))
    lowered = op._lowered(classes)[0]
    function, known = lowered.function, dict[Expr, SizeClass]()
    metas = [each for each in tensors.values() if isinstance(each, Meta)]
    for buffer, meta in zip(function.inputs, metas, strict=True):
        for axis, size in zip(caller_shape(buffer), meta.shape, strict=True):
            new, old = SizeClass(size, size) if isinstance(size, int) else size or ANY_SIZE, known.get(axis, ANY_SIZE)
            divisor = math.lcm(new.divisor, old.divisor)
            least, most = max(new.least, old.least), min(new.most, old.most)
            known[axis] = SizeClass(least + -least % divisor, most - most % divisor, divisor)
            if known[axis].least > known[axis].most:
                raise ValueError(f"{definition.name}: no size of {buffer.name} is in both {new} and {old}")
    with compiling(definition.name):
        return Ahead(
            lowered, tuple([known[size] for size in function.sizes]), strided, _is_defined(op, function, values)
        )


def _is_defined(op: Op, function: Function, values: Mapping[str, Any]) -> Expr:
    given = [each for each in op.definition.tensors if isinstance(values[each.name], Meta)]
    named: dict[str, Expr] = {name: const(values[name]) for name in op.definition.size_parameters}
    named |= {var.name: var for var in function.scalars if var.name in named}
    for each, buffer in zip(given, function.inputs, strict=True):
        pairs = zip(reversed(each.axes), reversed(caller_shape(buffer)), strict=False)
        named |= {axis.name: size for axis, size in pairs if axis.name}

    def holds(tree: Tree) -> Expr:
        if not isinstance(tree, tuple):
            return TRUE
        result, left, right = (Size("", each).to_expr(named) for each in (tree, *tree[1:]))
        own = ~equal(right, 0) if tree[0] in ("floordiv", "mod") else right >= 0 if tree[0] in ("shl", "shr") else TRUE
        if tree[0] == "shl":
            own &= equal(apply("shr", result, right), left)
        return own & holds(tree[1]) & holds(tree[2])

    entries = [*[each.axes for each in given], *[each.axes for each in op.definition.outputs]]
    return all_of(holds(size.tree) for axes in entries for size in axes)


class _Open:  # noqa: PLW1641
    """Passes every comparison of the shape check."""

    def __eq__(self, other: object) -> bool:
        return True

    __ge__ = __eq__

    def __repr__(self) -> str:
        return "None"


_OPEN = _Open()


class _WithOpen(binding.Integers):
    def is_one(self, size: Any) -> bool:
        return size is not _OPEN and size == 1

    def evaluate(self, size: Size, named: Mapping[str, Any]) -> Any:
        return _OPEN if any(named[name] is _OPEN for name in size.names) else size.evaluate(named)
