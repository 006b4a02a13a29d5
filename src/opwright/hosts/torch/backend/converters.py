"""ATen operators as graph ops. A converter gets the type of the first result, and then the operator's arguments.

Its results are cast to PyTorch's dtypes afterwards, and their shapes are checked.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opwright import dtypes, ops
from opwright.hosts.torch.backend import bodies
from opwright.hosts.torch.state import OURS, THEIRS

Value = Any  # of a graph; or, where ATen allows it, a number or a size
Converter = Callable[..., Any]

BUILT_IN: dict[str, Converter] = {}


class Result(NamedTuple):
    dtype: Any
    shape: tuple[Any, ...]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def need(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def converts(names: str) -> Callable[[Converter], Converter]:
    """Names without a namespace are ATen's, and those without an overload mean the default one."""

    def register(converter: Converter) -> Converter:
        for name in names.split():
            namespace, _, name = name.rpartition("::")
            BUILT_IN[f"{namespace or 'aten'}.{name}" + ".default" * ("." not in name)] = converter
        return converter

    return register


def completed(given: Sequence[Any], *defaults: Any) -> list[Any]:
    return [*given, *defaults[len(given) :]]


def _is_tensor(x: Value) -> bool:
    return hasattr(x, "ndim")


def _as(x: Value, dtype: Any) -> Value:
    """Numbers stay weak."""
    if _is_tensor(x):
        return x if x.dtype == dtype else ops.cast(x, dtype)
    need(not isinstance(x, complex), "it has a complex number")
    if not isinstance(x, int | float):  # a size, which wraps in a narrow integer
        return x if dtype.is_float or dtype == dtypes.int64 else ops.cast(x, dtype)
    if dtype.is_integer:
        limits = torch.iinfo(THEIRS[dtype])
        need(limits.min <= x <= limits.max, f"the number {x} does not fit {dtype}")
    return float(x) if dtype.is_float else int(x) if dtype.is_integer else bool(x)


def _wide(x: Value) -> Value:
    return _as(x, dtypes.float32) if x.dtype.is_float and x.dtype.itemsize < 4 else x


def _filled(shape: Sequence[Any], value: Value, dtype: Any) -> Value:
    return (
        ops.broadcast_to(_as(value, dtype), shape) if _is_tensor(value) else ops.full(shape, _as(value, dtype), dtype)
    )


def _cut(x: Value, axis: int, start: Any, count: Any, step: int = 1) -> Value:
    if count == 0:
        start, step = 0, 1
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, start + (count - 1) * step + 1, step),)]


def _move(x: Value, source: int, target: int) -> Value:
    axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    axes.insert(target % x.ndim, source % x.ndim)
    return ops.transpose(x, axes)


# Elementwise


def _elementwise(names: str, function: Converter, *, on_bools: bool = False) -> None:
    @converts(names)
    def convert(out: Result, *operands: Value, **options: Any) -> Value:
        dtype = dtypes.uint8 if out.dtype == dtypes.bool_ and not on_bools else out.dtype
        return function(*[each if each is None else _as(each, dtype) for each in operands], **options)


def _scaled(x: Value, factor: Any) -> Value:
    return x if factor == 1 else x * factor


def _divisor(x: Value, y: Value) -> Value:
    if (x if _is_tensor(x) else y).dtype.is_float:
        return y
    need(_is_tensor(y) or (isinstance(y, int) and y), "its divisor may be 0")
    return bodies.nonzero(y) if _is_tensor(y) else y


def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return x / y
    y = _divisor(x, y)
    if rounding_mode == "floor":
        return x // y
    return ops.trunc(x / y) if x.dtype.is_float else (x - ops.fmod(x, y)) // y


def _power(x: Value, y: Value) -> Value:
    if isinstance(y, int | float) and y in (1, 2, 3):
        return functools.reduce(operator.mul, [x] * int(y))
    need((x if _is_tensor(x) else y).dtype.is_float, "it is a power of integers")
    roots = {0.5: ops.sqrt, -0.5: ops.rsqrt}
    return roots[y](x) if isinstance(y, float) and y in roots else ops.power(x, y)


def _rounding(function: Converter) -> Converter:
    return lambda x: function(x) if x.dtype.is_float else x


def _comparison(function: Converter, out: Result, x: Value, y: Value) -> Value:
    def stand_in(each: Value) -> Any:
        if _is_tensor(each):
            return torch.empty((1,) * min(each.ndim, 1), dtype=THEIRS[each.dtype], device="meta")
        return each if isinstance(each, int | float) else 0

    dtype = OURS[torch.result_type(stand_in(x), stand_in(y))]
    if dtype.is_float and isinstance(y, int | float):
        with np.errstate(over="ignore"):
            y = float(np.array(float(y)).astype(dtypes.to_numpy(dtype)))
    elif dtype.is_float:
        y = ops.cast(y, dtype)  # a size is rounded too
    return function(_as(x, dtype), _as(y, dtype))


def _plain(function: Converter) -> Converter:
    return lambda out, *args, **kwargs: function(*args, **kwargs)


def _register_tables() -> None:
    same = "abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid erf sin cos tan sinh cosh tanh hypot"
    for name in f"{same} relu silu gelu maximum minimum fmax fmin".split():
        _elementwise(name, getattr(ops, name))
    for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"):
        _elementwise(f"a{name}", getattr(ops, f"arc{name}"))
    for name, function in {"floor": ops.floor, "ceil": ops.ceil, "trunc": ops.trunc, "round": ops.rint}.items():
        _elementwise(name, _rounding(function))
    binary: dict[str, Any] = {
        "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
        "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
        "mul": operator.mul,
        "div": _divide,
        "remainder": lambda x, y: ops.remainder(x, _divisor(x, y)),
        "fmod": lambda x, y: ops.fmod(x, _divisor(x, y)),
        "copysign": ops.copysign,
    }
    for name, function in binary.items():
        _elementwise(f"{name}.Tensor {name}.Scalar", function)
    for name in ("and", "or", "xor"):
        _elementwise(f"bitwise_{name}.Tensor bitwise_{name}.Scalar", getattr(ops, f"bitwise_{name}"), on_bools=True)
        _elementwise(f"logical_{name}", getattr(ops, f"logical_{name}"), on_bools=True)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        converts(f"{name}.Tensor {name}.Scalar")(functools.partial(_comparison, getattr(operator, name)))
    for name in ("isnan", "isinf", "logical_not"):
        converts(name)(_plain(getattr(ops, name)))
    _elementwise("bitwise_not", ops.invert, on_bools=True)
    _elementwise("neg", operator.neg)
    _elementwise("sign", lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype))  # 0 for NaN
    _elementwise("div.Tensor_mode div.Scalar_mode", _divide)
    _elementwise("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", _power)
    _elementwise("clamp clamp.Tensor", ops.clip)
    reductions = {"sum sum.dim_IntList": ops.sum, "mean mean.dim": ops.mean, "prod prod.dim_int": ops.prod}
    reductions |= {"amax max": ops.max, "amin min": ops.min, "any any.dim any.dims": ops.any}
    for names, function in reductions.items():
        converts(names)(functools.partial(_reduction, function))
    for name in ("max", "min"):
        place = functools.partial(_position, getattr(ops, f"arg{name}"))
        converts(f"arg{name}")(place)
        converts(f"{name}.dim")(functools.partial(_both, functools.partial(_reduction, getattr(ops, name)), place))


@converts("where.self")
def _where(out: Result, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(_as(condition, dtypes.bool_), _as(x, out.dtype), _as(y, out.dtype))


@converts("clone alias detach lift_fresh_copy _to_copy prims::convert_element_type")
def _copy(out: Result, x: Value, *_: Any, pin_memory: bool = False, **layout: Any) -> Value:
    need(not pin_memory, "it pins memory")
    wraps = x.dtype.is_float and out.dtype.is_integer  # where a cast of ours would clamp
    return _as(_as(x, dtypes.int64) if wraps else x, out.dtype)


@converts("copy")
def _overwrite(out: Result, _: Value, source: Value, non_blocking: bool = False) -> Value:
    return ops.broadcast_to(_copy(out, source), out.shape)


# New arrays


@converts("full full_like scalar_tensor fill.Scalar fill.Tensor")
def _full(out: Result, *args: Value, pin_memory: bool = False, **layout: Any) -> Value:
    need(not pin_memory, "it pins memory")
    return _filled(out.shape, args[-1], out.dtype)


@converts("arange arange.start arange.start_step")
def _arange(out: Result, *bounds: Any, pin_memory: bool = False, **layout: Any) -> Value:
    need(not pin_memory, "it pins memory")
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    is_float = isinstance(start, float) or isinstance(step, float)
    need(out.dtype.is_float or not is_float, "it counts integers in float steps")
    steps = _scaled(ops.arange(out.shape[0], dtypes.float64 if is_float else dtypes.int64), step)
    return steps if start == 0 else steps + start


# Views and indexing

converts("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims")(lambda out, x, *_: ops.reshape(x, out.shape))
converts("expand")(lambda out, x, size, implicit=False: ops.broadcast_to(x, out.shape))
converts("permute")(lambda out, x, axes: ops.transpose(x, [axis % x.ndim for axis in axes]))


def _start(size: Any, start: Any) -> Any:
    """Counted from the end if it is negative, and clamped to the axis."""
    if start is None or start == 0:
        return 0
    return ops.minimum(ops.maximum(start - size * ops.maximum(ops.minimum(start, 0), -1), 0), size)


@converts("slice.Tensor")
def _slice(out: Result, x: Value, axis: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    need(isinstance(step, int), "its step varies")
    if out.shape[axis] == x.shape[axis]:
        return x
    return _cut(x, axis, _start(x.shape[axis], start), out.shape[axis], step)


@converts("select.int")
def _select(out: Result, x: Value, axis: int, index: Any) -> Value:
    return ops.reshape(_cut(x, axis, _start(x.shape[axis], index), 1), out.shape)


@converts("split_with_sizes")
def _split(out: Result, x: Value, sizes: Sequence[Any], axis: int = 0) -> Value:
    return [_cut(x, axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


@converts("flip")
def _flip(out: Result, x: Value, axes: Sequence[int]) -> Value:
    return x[tuple(slice(None, None, -1 if {at, at - x.ndim} & set(axes) else 1) for at in range(x.ndim))]


@converts("cat")
def _cat(out: Result, values: Sequence[Value], axis: int = 0) -> Value:
    kept = [_as(each, out.dtype) for each in values if 0 not in each.shape]
    return ops.concatenate(kept, axis) if kept else _filled(out.shape, 0, out.dtype)


@converts("slice_scatter")
def _replace(
    out: Result, x: Value, new: Value, axis: int = 0, start: Any = None, _: Any = None, step: Any = 1
) -> Value:
    need(step == 1, "it writes with a step")
    size, first = x.shape[axis], _start(x.shape[axis], start)
    end = first + new.shape[axis]
    return _cat(out, [_cut(x, axis, 0, first), new, _cut(x, axis, end, size - end)], axis)


@converts("constant_pad_nd")
def _pad(out: Result, x: Value, pads: Sequence[Any], value: Any = 0) -> Value:
    if 0 in x.shape:
        return _filled(out.shape, value, x.dtype)
    for at in range(len(pads) // 2):
        axis, ends = x.ndim - 1 - at, pads[2 * at : 2 * at + 2]
        shapes = [(*x.shape[:axis], ops.maximum(size, 0), *x.shape[axis + 1 :]) for size in ends]
        x = _cat(out, [_filled(shapes[0], value, x.dtype), x, _filled(shapes[1], value, x.dtype)], axis)
        x = _cut(x, axis, ops.maximum(-ends[0], 0), out.shape[axis])  # negative padding crops
    return x


@converts("embedding")
def _embedding(out: Result, table: Value, indices: Value, *for_gradient: Any) -> Value:
    return ops.gather(table, bodies.from_start(indices, table.shape[0]), 0)


@converts("index_select")
def _index_select(out: Result, x: Value, axis: int, indices: Value) -> Value:
    need(x.ndim, "it indexes a scalar")
    return ops.gather(x, bodies.from_start(ops.reshape(indices, [out.shape[axis]]), x.shape[axis]), axis)


@converts("gather")
def _gather(out: Result, x: Value, axis: int, indices: Value, sparse_grad: bool = False) -> Value:
    need(x.ndim and x.ndim == indices.ndim, "it indexes a scalar")
    for at, size in enumerate(indices.shape):
        x = x if at == axis % x.ndim or size == x.shape[at] else _cut(x, at, 0, size)
    return ops.gather_along(x, bodies.from_start(indices, x.shape[axis]), axis)


@converts("index.Tensor")
def _index(out: Result, x: Value, indices: Sequence[Value]) -> Value:
    axes = [axis for axis, each in enumerate(indices) if each is not None]
    need(all(indices[axis].dtype in (dtypes.int32, dtypes.int64) for axis in axes), "it indexes with a mask")
    flat = bodies.wrapped(indices[axes[0]], x.shape[axes[0]])
    for axis in axes[1:]:
        flat = flat * x.shape[axis] + bodies.wrapped(indices[axis], x.shape[axis])
    others = [axis for axis in range(x.ndim) if axis not in axes]
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # indices that are apart put their axes first
    shape = [x.shape[axis] for axis in others]
    shape.insert(at, math.prod(x.shape[axis] for axis in axes))
    return ops.gather(ops.reshape(ops.transpose(x, others[:at] + axes + others[at:]), shape), flat, at)


# Reductions and norms


def _reduction(function: Converter, out: Result, x: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Value:
    need(function is not ops.any or dim != [], "it reduces no axis")
    axes = (dim,) if isinstance(dim, int) else tuple(dim or range(x.ndim))
    x = _as(x, dtypes.bool_ if function is ops.any else out.dtype)
    return function(x, tuple(axis % x.ndim for axis in axes), keepdim) if x.ndim else x


def _position(function: Converter, out: Result, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or not x.ndim:
        x, dim = ops.reshape(x, [math.prod(x.shape)]), 0
    return ops.reshape(function(x, dim), out.shape)


def _both(first: Converter, second: Converter, *args: Any) -> Value:
    return first(*args), second(*args)


def _moments(x: Value, axes: tuple[int, ...], keepdim: bool, correction: float = 0) -> tuple[Value, Value]:
    x, count = _wide(x), math.prod(x.shape[axis] for axis in axes)
    centred = x - ops.mean(x, axes, True)
    degrees = ops.maximum(ops.full((), count, x.dtype) - correction, 0) if correction else count
    return ops.sum(centred * centred, axes, keepdim) / degrees, ops.mean(x, axes, keepdim)


@converts("var_mean.correction")
def _var_mean(out: Result, x: Value, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Value:
    need(x.ndim, "it reduces a scalar")
    axes = tuple(axis % x.ndim for axis in dim or range(x.ndim))
    return _moments(x, axes, keepdim, 1 if correction is None else correction)


converts("var.correction")(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
converts("cumsum")(lambda out, x, dim, dtype=None: ops.cumsum(_as(x, out.dtype), dim) if x.ndim else x)
converts("_softmax")(lambda out, x, dim, half_to_float: ops.softmax(_as(x, out.dtype), dim))


@converts("native_layer_norm")
def _layer_norm(out: Result, x: Value, shape: Sequence[Any], weight: Value, bias: Value, eps: float) -> Value:
    def flat(each: Value) -> Value:
        return each if each is None else ops.reshape(each, [*each.shape[: each.ndim - len(shape)], math.prod(shape)])

    need(0 not in shape, "it normalises nothing")
    variance, mean = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)), True)
    result = ops.layer_norm(flat(x), flat(weight), flat(bias), eps)
    return ops.reshape(result, out.shape), mean, ops.rsqrt(variance + eps)


def _window(x: Value, kernel: Any, stride: Any, padding: Any, is_plain: bool) -> tuple[Any, ...]:
    need(is_plain, "it has dilation, ceil_mode or a divisor other than the window's size")
    pairs = [
        (each, each) if isinstance(each, int) else (each[0], each[-1]) for each in (kernel, stride or kernel, padding)
    ]
    return x, *pairs


@converts("max_pool2d_with_indices")
def _max_pool(out: Result, x: Value, kernel: Any, stride: Any = (), padding: Any = 0, *rest: Any) -> Value:
    dilation, ceil_mode = completed(rest, [1], False)
    return [ops.max_pool2d(*_window(x, kernel, stride, padding, set(dilation) == {1} and not ceil_mode))]


@converts("avg_pool2d")
def _avg_pool(out: Result, x: Value, kernel: Any, stride: Any = (), padding: Any = (0,), *rest: Any) -> Value:
    ceil_mode, counts_padding, divisor = completed(rest, False, True, None)
    is_plain = x.dtype.is_float and not ceil_mode and divisor is None and (counts_padding or not any(padding))
    return ops.avg_pool2d(*_window(x, kernel, stride, padding, is_plain))


# Products

converts("mm bmm")(_plain(ops.matmul))


@converts("addmm")
def _addmm(out: Result, bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = _scaled(x @ y, _as(alpha, out.dtype))
    return product if beta == 0 else product + _scaled(bias, _as(beta, out.dtype))


@converts("convolution")
def _patches(out: Result, x: Value, weight: Value, bias: Value, *geometry: Any) -> Value:
    """Patches that do not overlap are the rows of a matrix."""
    stride, padding, dilation, transposed, _, groups = geometry
    kernel, grid = list(weight.shape[2:]), out.shape[2:]
    is_plain = not (transposed or any(padding)) and groups == 1 and set(dilation) == {1}
    reason = "only a convolution whose stride equals its kernel, without padding, dilation or groups, is converted"
    need(is_plain and kernel in (list(stride), list(stride) * len(kernel)), reason)
    for axis, (count, size) in enumerate(zip(grid, kernel, strict=True), 2):
        x = _cut(x, axis, 0, count * size)
    x = ops.reshape(x, [*x.shape[:2], *[size for pair in zip(grid, kernel, strict=True) for size in pair]])
    width = math.prod(weight.shape[1:])
    rows = ops.reshape(ops.transpose(x, [0, *range(2, x.ndim, 2), *range(1, x.ndim, 2)]), [x.shape[0], *grid, width])
    product = rows @ ops.reshape(weight, [weight.shape[0], width]).T
    return _move(product if bias is None else product + bias, -1, 1)


def _attention(q: Value, k: Value, v: Value, mask: Value, dropout: float, is_causal: bool, scale: Any) -> Value:
    need(not dropout, "its dropout draws from PyTorch's random generator")
    need(mask is None or mask.dtype.is_float, "its mask is not of floats")
    need(q.ndim == 4 and k.shape[1] == v.shape[1] != 0, "its heads are not laid out as [batch, head, token, feature]")
    (batch, heads, length, width), shared, keys = q.shape, k.shape[1], k.shape[2]
    options = {"width": width} if scale is None else {"scale": scale}
    if q.dtype == dtypes.float16:  # whose range is too small for the scores
        q, k = _wide(q), _wide(k)
    groups = (batch, heads) if heads == shared else (batch, shared, heads // shared)
    if heads != shared:
        k, v = k[:, :, None], v[:, :, None]
    if mask is not None:
        mask = ops.reshape(ops.broadcast_to(mask, (batch, heads, length, keys)), (*groups, length, keys))
    scores = ops.reshape(q, (*groups, length, width)) @ _move(k, -1, -2)
    weights = bodies.attention_weights(scores, mask, ops.arange(length) if is_causal else None, **options)
    return [ops.reshape(_as(weights, v.dtype) @ v, (batch, heads, length, v.shape[-1]))]


@converts("_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention")
def _flash(
    out: Result, q: Value, k: Value, v: Value, dropout: float = 0, causal: bool = False, *_: Any, **rest: Any
) -> Value:
    # The CUDA kernel aligns a causal mask with the last key, and the others with the first.
    need(not causal or q.shape[2] == k.shape[2], "it is causal, with unequal numbers of queries and keys")
    return _attention(q, k, v, rest.get("attn_mask"), dropout, causal, rest.get("scale"))


@converts("_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention")
def _biased(out: Result, *args: Any, scale: Any = None) -> Value:
    (q, k, v, mask), (dropout, causal, _) = args[:4], completed(args[5:], 0, False, False)
    return _attention(q, k, v, mask, dropout, causal, scale)


_register_tables()
