"""The values that a graph's `forward` computes with, and what happens when an op is called on one."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from opwright import dtypes, standard
from opwright.call import arrays
from opwright.call.op import Op, packed
from opwright.dtypes import DType
from opwright.graph import sizes
from opwright.graph.nodes import TENSOR, Call, Edge, Kind, make
from opwright.graph.sizes import Dim, Shape, Size, as_size
from opwright.language import binding
from opwright.language import functions as ow
from opwright.runtime.tensor import Tensor


def _binary(function: Any, swapped: bool = False) -> Callable[[Value, Any], Any]:
    def method(self: Value, other: Any) -> Any:
        if not (isinstance(other, Value | Dim) or binding.is_number(other) or arrays.host_of(other)):
            return NotImplemented
        return call(standard.apply_binary, *((other, self) if swapped else (self, other)), function)

    return method


class Value:
    """A tensor in a graph that is being built. It has a type but no elements."""

    __array_ufunc__ = None  # so that NumPy leaves `array + value` to this class
    _hint = "; on a graph's values, use the functions of ow.ops"  # ends the errors of the op language's own

    def __init__(self, edge: Edge) -> None:
        self._edge = edge

    @property
    def dtype(self) -> DType:
        return self._edge.dtype

    @property
    def shape(self) -> Shape:
        return self._edge.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Value:
        return view("transpose", self, tuple(range(self.ndim))[::-1])

    def reshape(self, *shape: Any) -> Value:
        """One size may be -1."""
        new = list(as_shape(shape[0] if len(shape) == 1 else shape))
        if -1 in new:
            if new.count(-1) > 1 or 0 in new:
                raise ValueError(f"reshape: the other sizes of {tuple(new)} do not tell what -1 is")
            new[new.index(-1)] = sizes.product(self.shape) // -sizes.product(new)
        return view("reshape", self, tuple(new))

    def __repr__(self) -> str:
        return f"<graph value {self.dtype}{list(self.shape)}>"

    def __bool__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a graph value has no elements until its model runs; compute with ops and ow.ops instead")

    __array__ = __float__ = __int__ = __iter__ = __bool__

    def __len__(self) -> NoReturn:
        raise TypeError("a graph value has no len(), since its size may be dynamic; use shape[0]")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("a graph value never changes; make a new one with ow.ops.where, scatter_along or concatenate")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(f"a graph value has no attribute {name!r}{self._hint}")

    def __getitem__(self, key: Any) -> Value:
        """NumPy's basic indexing. A slice clamps only if its axis and its bounds are fixed."""
        items = list(key) if isinstance(key, tuple) else [key]
        ellipses = [at for at, item in enumerate(items) if item is ...]
        spare = self.ndim - sum(item is not None and item is not ... for item in items)
        if spare < 0 or len(ellipses) > 1:
            raise IndexError(f"too many indices for a value of the shape {self.shape}")
        at = ellipses[0] if ellipses else len(items)
        items[at : at + 1] = [slice(None)] * spare
        result, axes, shape = self, iter(enumerate(self.shape)), list[Size]()
        for item in items:
            if item is None:
                shape.append(1)
                continue
            axis, size = next(axes)
            if isinstance(item, slice):
                start, count, step = _slice(item, size)
                shape.append(count)
            else:
                start, count, step = _position(item, size), 1, 1
                if isinstance(start, int) and isinstance(size, int) and not 0 <= start < size:
                    raise IndexError(f"the index {item} is out of range for axis {axis} of {self.shape}")
            if (start, count, step) != (0, size, 1):
                result = view("slice", result, (axis, start, count, step))
        return view("reshape", result, tuple(shape))

    # fmt: off
    def __matmul__(self, other: Any) -> Value: return matmul(self, other)
    def __rmatmul__(self, other: Any) -> Value: return matmul(other, self)
    def __neg__(self) -> Any: return call(standard.apply_unary, self, ow.negative)
    def __abs__(self) -> Any: return call(standard.apply_unary, self, ow.abs)
    def __invert__(self) -> Any: return call(standard.apply_unary, self, ow.invert)
    def __pos__(self) -> Value: return self
    # fmt: on

    def __pow__(self, other: Any) -> Any:
        if type(other) in (int, float) and other == 2 and self.dtype.is_float:
            return self * self
        return _binary(ow.power)(self, other)

    __add__, __radd__ = _binary(ow.add), _binary(ow.add, True)
    __sub__, __rsub__ = _binary(ow.subtract), _binary(ow.subtract, True)
    __mul__, __rmul__ = _binary(ow.multiply), _binary(ow.multiply, True)
    __truediv__, __rtruediv__ = _binary(ow.divide), _binary(ow.divide, True)
    __floordiv__, __rfloordiv__ = _binary(ow.floor_divide), _binary(ow.floor_divide, True)
    __mod__, __rmod__, __rpow__ = _binary(ow.remainder), _binary(ow.remainder, True), _binary(ow.power, True)
    __and__, __rand__ = _binary(ow.bitwise_and), _binary(ow.bitwise_and, True)
    __or__, __ror__ = _binary(ow.bitwise_or), _binary(ow.bitwise_or, True)
    __xor__, __rxor__ = _binary(ow.bitwise_xor), _binary(ow.bitwise_xor, True)
    __lshift__, __rlshift__ = _binary(ow.left_shift), _binary(ow.left_shift, True)
    __rshift__, __rrshift__ = _binary(ow.right_shift), _binary(ow.right_shift, True)
    __lt__, __le__, __gt__, __ge__ = map(_binary, (ow.less, ow.less_equal, ow.greater, ow.greater_equal))
    __eq__, __ne__ = _binary(ow.equal), _binary(ow.not_equal)
    __hash__ = object.__hash__


def as_shape(shape: Any) -> Shape:
    return tuple(map(as_size, shape if isinstance(shape, Sequence) else [shape]))


def _position(index: Any, size: Size) -> Size:
    if isinstance(index, Value | bool | np.bool_ | list) or getattr(index, "shape", None):
        raise TypeError("a graph value takes integers, slices, None and ... as indices; use ow.ops.gather for arrays")
    index = as_size(index)
    is_negative = index < 0 if isinstance(index, int) else max(index.terms.values()) < 0
    return size + index if is_negative else as_size(index)


def _slice(item: slice, size: Size) -> tuple[Size, Size, int]:
    if isinstance(size, int) and not sizes.names((item.start, item.stop)):
        taken = range(size)[item]
        return (taken.start, len(taken), taken.step) if len(taken) > 1 else (max(taken.start, 0), len(taken), 1)
    if (step := 1 if item.step is None else operator.index(item.step)) == 0:
        raise ValueError("the step of a slice cannot be zero")
    first, end = (0, size) if step > 0 else (size - 1, -1)
    start = first if item.start is None else _position(item.start, size)
    stop = end if item.stop is None else _position(item.stop, size)
    return start, ((stop - start) * (1 if step > 0 else -1) + abs(step) - 1) // abs(step), step


def value_of(array: Any) -> Value:
    """A value itself, or an array as a constant. NumPy's are copied, since programs often reuse them."""
    if isinstance(array, Value):
        return array
    if (host := arrays.host_of(array)) is None:
        found = (
            f"the size {array}, of which ow.ops.cast makes a value" if isinstance(array, Dim) else reprlib.repr(array)
        )
        raise TypeError(f"expected a graph value or an array, not {found}")
    try:
        array = host.accept(array, False)
    except (TypeError, ValueError) as error:
        raise TypeError(f"a constant {error}") from None
    tensor = Tensor.from_numpy(np.array(array, order="C")) if host is arrays.NUMPY else host.to_tensor(array)
    return Value(Edge(make("constant", (), tensor)))


def view(kind: Kind, x: Value, detail: tuple[Any, ...]) -> Value:
    if detail == (tuple(range(x.ndim)) if kind == "transpose" else x.shape) and kind != "slice":
        return x
    return Value(Edge(make(kind, [x._edge], detail)))


def call(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    definition = op.definition
    try:
        given = definition.python_signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{definition.name}: {error}") from None
    arguments, edges = [], []
    for parameter in definition.parameters:
        value = given.get(parameter.name, parameter.default)
        if isinstance(value, Value) and parameter.kind != "tensor":
            raise TypeError(f"{definition.name}: {parameter.name} is not a tensor, so it cannot be a graph value")
        if isinstance(value, Value) or (parameter.kind == "tensor" and arrays.host_of(value)):
            edges.append(value_of(value)._edge)
            value = TENSOR
        arguments.append(value)
    return packed(list(map(Value, make("call", edges, Call(op, tuple(arguments))).outputs)))


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype is dtype else call(standard.cast, x, dtype)


def matmul(x: Any, y: Any) -> Value:
    """`x @ y`, by NumPy's rules."""
    x, y = value_of(x), value_of(y)
    if not (x.ndim and y.ndim):
        raise ValueError(f"matmul: cannot multiply the shapes {x.shape} and {y.shape}")
    dtype = dtypes.promote(x.dtype, y.dtype)
    a, b = cast(x[None] if x.ndim == 1 else x, dtype), cast(y[:, None] if y.ndim == 1 else y, dtype)
    result = Value(Edge(make("product", (a._edge, b._edge))))
    *batch, m, n = result.shape
    return view("reshape", result, (*batch, *[m] * (x.ndim > 1), *[n] * (y.ndim > 1)))


class _Tracer(arrays.Host):
    def intercepts(self, op: Op, values: Sequence[Any]) -> bool:
        return any(isinstance(each, Value | Dim) for each in values)

    def intercept(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return call(op, *args, **kwargs)


arrays.FRAMEWORKS["opwright.graph"] = _Tracer()
