"""Our dtypes, sizes and ports as those of `tensorrt.plugin`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import tensorrt as trt
import tensorrt.plugin as trtp

from opwright import dtypes
from opwright.dtypes import DType
from opwright.hosts.tensorrt.calls import DTYPES, Call, Port
from opwright.ir.expr import Const, Expr, postorder

THEIRS = {dtypes.named(ours): getattr(trt, theirs) for ours, theirs in DTYPES.items()}


def our_dtype(op: str, theirs: Any) -> DType:
    for ours, each in THEIRS.items():
        if each == theirs:
            return ours
    raise ValueError(f"{op}: ops have no dtype like TensorRT's {theirs}")


def _not(a: Any) -> Any:
    return a == 0


def _divided(a: Any, b: Any) -> Any:
    """As in the kernels, a divisor of 0 gives 0."""
    return a // (b + _not(b)) * _not(_not(b))


# A truth value is 0 or 1. TensorRT's sizes have no reflected operators, and no other comparisons than `==` and `<`.
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "minimum": trtp.min, "maximum": trtp.max, "floordiv": _divided, "eq": operator.eq, "lt": operator.lt,
    "mod": lambda a, b: (a - _divided(a, b) * b) * _not(_not(b)), "le": lambda a, b: _not(b < a),
    "nonnegative": lambda a: _not(a < 0), "select": lambda test, a, b: test * a + _not(test) * b,
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "abs": lambda a: trtp.max(a, a * -1),
}  # fmt: skip
_ON_TRUTHS: dict[str, Callable[..., Any]] = {"and": trtp.min, "or": trtp.max, "not": _not, "cast": lambda a: a}


class Sizes:
    """Translates a call's sizes. Without descriptors it gives placeholders, which tells whether it can."""

    def __init__(self, call: Call, inputs: Sequence[Any] = ()) -> None:
        self.call = call
        self.constant = trtp.ShapeExpr if inputs else lambda _: trtp.ShapeExpr()
        self.done: dict[Expr, Any] = {axis: trtp.ShapeExpr() for axis in call.dynamic}
        for port, desc in zip(call.inputs, inputs, strict=False):
            self.done |= {axis: desc.shape_expr[at] for at, axis in enumerate(port.shape) if axis in self.done}

    def __getitem__(self, size: Expr) -> Any:
        for each in postorder([size], self.done):
            self.done[each] = self.translated(each, [self.done[arg] for arg in each.args])
        return self.done[size]

    def translated(self, expr: Expr, args: Sequence[Any]) -> Any:
        last = expr.args[-1] if expr.args else expr
        if expr.dtype in (dtypes.int64, dtypes.bool_):
            if isinstance(expr, Const):
                return self.constant(int(expr.value))
            if expr.op == "poly":
                terms = [[self.done[a] for a in atoms] + [self.constant(scale)] for atoms, scale in expr.attr]
                return functools.reduce(operator.add, [functools.reduce(operator.mul, term) for term in terms])
            if expr.op in ("shl", "shr") and 0 <= last.lo == last.hi < 63:
                return args[0] * (1 << last.lo) if expr.op == "shl" else args[0] // (1 << last.lo)
            if expr.op == "floordiv" and last.lo > 0:
                return args[0] // args[1]
            if rule := _ON_INTEGERS.get(expr.op) or (last.dtype is dtypes.bool_ and _ON_TRUTHS.get(expr.op)):
                return rule(*args)
        problem = f"{self.call.name}: TensorRT cannot compute a size that needs `{expr}` of a dynamic axis"
        raise ValueError(f"{problem}; its sizes have only + - * // %, min, max and comparisons")

    def described(self, ports: Sequence[Port]) -> tuple[Any, ...]:
        counts = {}
        for port in ports:
            for axis, count in port.counts.items():
                bound = self[port.shape[axis]]
                counts[count] = trtp.size_tensor(trtp.cdiv(bound, 2), bound)
                counts[count].dtype = trt.int64

        def descriptor(port: Port) -> Any:
            shape = [
                counts[port.counts[at]].expr() if at in port.counts else self[n] for at, n in enumerate(port.shape)
            ]
            return trtp.from_shape_expr(tuple(shape), THEIRS[port.dtype])

        return tuple(counts[port] if port in counts else descriptor(port) for port in ports)
