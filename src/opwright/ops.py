"""The standard ops of graphs. Besides these, it has each elementwise function of the op language, such as `exp`."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from opwright import dtypes, standard
from opwright.call.op import Op
from opwright.graph import sizes, tracing, values
from opwright.graph.nodes import TensorType
from opwright.graph.sizes import Dim, Size
from opwright.graph.values import Value, as_shape, call, value_of, view
from opwright.graph.values import matmul as matmul
from opwright.language.builtin import BUILTINS, Elementwise

Axes = int | Sequence[int] | None
Pair = int | Sequence[int]


def custom(
    name: str,
    values: Sequence[Any],
    out_types: Sequence[TensorType] | None = None,
    parameters: Mapping[str, Any] | None = None,
) -> list[Value]:
    """The outputs of an op in `custom_extensions`. `values` are its tensors, and `parameters` the rest."""
    if (find := tracing.finder.get(None)) is None:
        raise RuntimeError("ow.ops.custom works only inside the forward of a Graph")
    if not isinstance(values, list | tuple):
        raise TypeError(f"{name}: values is a list, with an entry for each tensor parameter")
    if not isinstance(out_types, Sequence | None):
        raise TypeError(f"{name}: out_types is a list, with an ow.TensorType for each output")
    op, given = find(name), dict(parameters or {})
    names = [each.name for each in op.definition.tensors]
    if len(values) > len(names) or given.keys() & names[: len(values)]:
        raise TypeError(f"{name} takes the tensors ({', '.join(names)}) once each, but got {len(values)} values")
    given |= zip(names, values, strict=False)
    declared = op.definition.python_signature.parameters.values()
    first = [given.pop(each.name) for each in declared if each.kind is each.POSITIONAL_ONLY and each.name in given]
    returned = call(op, *first, **given)
    results = list(returned) if isinstance(returned, tuple) else [returned]
    found = [TensorType(each.dtype, each.shape) for each in results]
    if out_types is not None and not (len(out_types) == len(found) and builtins.all(map(_fits, found, out_types))):
        raise ValueError(f"{name}: out_types is {list(out_types)}, but the op gives {found}")
    return results


def _fits(found: TensorType, claimed: TensorType) -> bool:
    """Any name will do for a size that depends on the data."""
    if not isinstance(claimed, TensorType) or (found.dtype, len(found.shape)) != (claimed.dtype, len(claimed.shape)):
        return False
    pairs = zip(found.shape, claimed.shape, strict=True)
    return builtins.all(a == b or (str(a)[0] == "_" and isinstance(b, Dim)) for a, b in pairs)


def constant(array: Any) -> Value:
    """An array as a value. A NumPy array is copied. Other arrays are shared, and must not change afterwards."""
    return value_of(array)


def arange(stop: Size, dtype: Any = dtypes.int64) -> Value:
    """The numbers from 0 below `stop`."""
    return _one(standard.arange, stop, TensorType(dtype, ()).dtype)


def full(shape: Sequence[Size], value: Any, dtype: Any) -> Value:
    """A number or a size, repeated."""
    return broadcast_to(cast(value, dtype), shape)


# Elementwise


def _one(op: Op, *args: Any) -> Value:
    result: Value = call(op, *args)
    return result


def cast(x: Any, dtype: Any) -> Value:
    """Converts as `ow.float16(x)` does in an op."""
    dtype = TensorType(dtype, ()).dtype
    return values.cast(x, dtype) if isinstance(x, Value) else _one(standard.cast, x, dtype)


def where(condition: Any, x: Any, y: Any) -> Value:
    """`x` where the condition holds, and `y` elsewhere."""
    return _one(standard.where, condition, x, y)


def clip(x: Any, min: Any = None, max: Any = None) -> Value:
    """`x`, raised to `min` and then lowered to `max`."""
    for bound, name in ((min, "maximum"), (max, "minimum")):
        x = x if bound is None else call(standard.apply_binary, x, bound, BUILTINS[name])
    return value_of(x)


def relu(x: Any) -> Value:
    """`maximum(x, 0)`."""
    return _one(standard.relu, x)


def silu(x: Any) -> Value:
    """`x * sigmoid(x)`."""
    return _one(standard.silu, x)


def gelu(x: Any, approximate: Literal["none", "tanh"] = "none") -> Value:
    """`x` times the normal distribution function of `x`."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'gelu: approximate is "none" or "tanh", not {approximate!r}')
    return _one(standard.gelu, x, approximate == "tanh")


def _elementwise(function: Elementwise) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if len(operands) != function.arity:
            raise TypeError(f"{function.name} takes {function.arity} operand(s), not {len(operands)}")
        if function.name in ("minimum", "maximum") and builtins.all(map(sizes.is_size, operands)):
            return sizes.combine(function.name, *map(sizes.as_size, operands))
        return call(standard.apply_unary if function.arity == 1 else standard.apply_binary, *operands, function)

    apply.__name__, apply.__qualname__, apply.__doc__ = function.name, function.name, function.__doc__
    return apply


# Views


def reshape(x: Any, shape: Sequence[Size]) -> Value:
    """The same elements in row-major order. One size may be -1."""
    return value_of(x).reshape(shape)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Value:
    """The axes in this order, or else reversed."""
    x = value_of(x)
    return x.T if axes is None else view("transpose", x, tuple([_axis(x, each) for each in axes]))


def broadcast_to(x: Any, shape: Sequence[Size]) -> Value:
    """Repeats `x` along its axes of size 1, and along new leading axes."""
    return view("broadcast", value_of(x), as_shape(shape))


def _axis(x: Value, axis: int) -> int:
    if not -x.ndim <= operator.index(axis) < x.ndim:
        raise ValueError(f"a value of the shape {x.shape} has no axis {axis}")
    return operator.index(axis) % x.ndim


# Along axes


def _along(op: Op, axis: int, tensors: Sequence[Any], *rest: Any) -> Value:
    """Applies an op that works along the last axis to another one."""
    first, *others = given = list(map(value_of, tensors))
    if builtins.any(each.ndim != first.ndim for each in others):
        raise ValueError(f"{op.definition.name}: the shapes {[each.shape for each in given]} differ in length")
    order = list(range(first.ndim))
    order.append(order.pop(_axis(first, axis)))
    result = call(op, *[transpose(each, order) for each in given], *rest)
    return transpose(result, [order.index(each) for each in range(first.ndim)])


def _reduction(name: str) -> Callable[..., Value]:
    def reduce(x: Any, axis: Axes = None, keepdims: bool = False) -> Value:
        x = value_of(x)
        given = range(x.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        axes = sorted([_axis(x, each) for each in given])
        kept = [each for each in range(x.ndim) if each not in axes]
        if len(set(axes)) < len(axes):
            raise ValueError(f"{name}: the axes {axis} repeat")
        shape = [*[x.shape[each] for each in kept], sizes.product([x.shape[each] for each in axes])]
        result = _one(standard.apply_reduction, reshape(transpose(x, kept + axes), shape), BUILTINS[name])
        return result.reshape([1 if at in axes else size for at, size in enumerate(x.shape)]) if keepdims else result

    reduce.__name__, reduce.__qualname__, reduce.__doc__ = name, name, BUILTINS[name].__doc__
    return reduce


_REDUCTIONS = ("sum", "mean", "prod", "max", "min", "argmax", "argmin", "any", "all", "logsumexp")
sum, mean, prod, max, min, argmax, argmin, any, all, logsumexp = map(_reduction, _REDUCTIONS)


def cumsum(x: Any, axis: int) -> Value:
    """The running sums."""
    return _along(standard.cumsum, axis, [x])


def softmax(x: Any, axis: int = -1) -> Value:
    """`exp(x) / sum(exp(x))`, without overflow."""
    return _along(standard.softmax, axis, [x])


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    """Gives the last axis a mean of 0 and a variance of 1, and then scales and shifts it."""
    return _one(standard.layer_norm, x, weight, bias, eps)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Value:
    """Gives the last axis a mean square of 1, and then scales it."""
    return _one(standard.rms_norm, x, weight, eps)


def concatenate(values: Sequence[Any], axis: int = 0) -> Value:
    """Joins values along an axis that they have."""
    parts = list(map(value_of, values))
    if not parts:
        raise ValueError("concatenate needs at least one value")
    axis, half = _axis(parts[0], axis), len(parts) // 2
    if len({(each.ndim, each.shape[:axis], each.shape[axis + 1 :]) for each in parts}) > 1:
        raise ValueError(f"concatenate: the shapes {[each.shape for each in parts]} may differ only in axis {axis}")
    if not half:
        return parts[0]
    halves = concatenate(parts[:half], axis), concatenate(parts[half:], axis)
    return _one(standard.concatenate(parts[0].ndim - axis - 1), *halves)


def gather(x: Any, indices: Any, axis: int = 0) -> Value:
    """The slices of `x` at these positions, like `np.take`."""
    x, indices = value_of(x), _indices(indices)
    axis, count = _axis(x, axis), indices.ndim
    table = transpose(x, [axis, *range(axis), *range(axis + 1, x.ndim)])
    result = _one(standard.gather(x.ndim - 1), table, indices)
    return transpose(result, [*range(count, count + axis), *range(count), *range(count + axis, result.ndim)])


def gather_along(x: Any, indices: Any, axis: int = -1) -> Value:
    """The elements of each line of `x` at its own positions, like `np.take_along_axis`."""
    return _along(standard.gather_along, axis, [x, _indices(indices)])


def scatter_along(x: Any, indices: Any, updates: Any, axis: int = -1, add: bool = False) -> Value:
    """A copy of `x` after `np.put_along_axis`. With `add`, the updates are added and repeated positions all count."""
    return _along(standard.scatter_along, axis, [x, _indices(indices), updates], bool(add))


def _indices(indices: Any) -> Value:
    if not (found := value_of(indices)).dtype.is_integer:
        raise TypeError(f"indices must be integers, not {found.dtype}")
    return found


def max_pool2d(x: Any, kernel: Pair, stride: Pair | None = None, padding: Pair = 0) -> Value:
    """The greatest element of each window over the last two axes. `stride` defaults to `kernel`."""
    return _pool(x, kernel, stride, padding, average=False)


def avg_pool2d(x: Any, kernel: Pair, stride: Pair | None = None, padding: Pair = 0) -> Value:
    """The mean of each window over the last two axes. Padding counts as zeros."""
    return _pool(x, kernel, stride, padding, average=True)


def _pool(x: Any, kernel: Pair, stride: Pair | None, padding: Pair, average: bool) -> Value:
    given = kernel, kernel if stride is None else stride, padding
    pairs = [[*map(operator.index, each if isinstance(each, Sequence) else (each, each))] for each in given]
    if {*map(len, pairs)} != {2} or not builtins.all(
        k > 0 < s and 0 <= 2 * p <= k for k, s, p in zip(*pairs, strict=True)
    ):
        raise ValueError(f"a pool needs a positive kernel and stride, and at most half a kernel of padding: {given}")
    return _one(standard.pool2d, x, *pairs[0], *pairs[1], *pairs[2], average)


_ELEMENTWISE = {name: each for name, each in BUILTINS.items() if isinstance(each, Elementwise)}
del _ELEMENTWISE["stop_gradient"]
globals().update({name: _elementwise(each) for name, each in _ELEMENTWISE.items()})

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
else:
    __all__ = [  # noqa: PLE0604
        *("custom", "constant", "arange", "full", "cast", "where", "clip", "relu", "silu", "gelu", "matmul"),
        *("reshape", "transpose", "broadcast_to", "concatenate", "gather", "gather_along", "scatter_along"),
        *("cumsum", "softmax", "layer_norm", "rms_norm", "max_pool2d", "avg_pool2d"),
        *_REDUCTIONS,
        *_ELEMENTWISE,
    ]
