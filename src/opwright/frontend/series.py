"""What can be looped over: tuples, which are unrolled, and ranges and arrays, which are counted."""

from __future__ import annotations

import functools

from opwright.frontend import arrays, indexing
from opwright.frontend.context import Context
from opwright.frontend.values import (
    MAX_UNROLL,
    Array,
    Foreach,
    NeedsConstant,
    Series,
    Value,
    describe,
    number,
    refusal,
    strong,
)
from opwright.ir.expr import ONE, ZERO, Const, const, is_const, maximum, minimum
from opwright.ir.polynomial import SAFE, is_safe


def of(cx: Context, value: Value) -> Series | tuple[Value, ...]:
    if isinstance(value, Series | tuple):
        return value
    if isinstance(value, Array) and value.shape:
        array = arrays.stored(cx, arrays.as_array(cx, value))
        return Series(array.shape[0], lambda index: arrays.item(cx, array, index), (array,))
    if isinstance(value, Foreach):
        raise refusal("ow.foreach can only be what a `for` statement loops over", "Use `range`.")
    raise refusal(f"{describe(value)} cannot be looped over or unpacked", "Use a range, an array or a tuple.")


def items(cx: Context, value: Value, expected: int | None = None) -> tuple[Value, ...]:
    """Every item. Their number must be known at compile time, or be `expected`, which is then checked."""
    found = of(cx, value)
    if isinstance(found, tuple):
        return found
    count = found.count
    if not isinstance(count, Const) and expected is not None:
        count = cx.same_size(count, const(expected), "the numbers of names and of values to unpack")
    if not isinstance(count, Const):
        hint = "Use a `for` statement or array operations, or give the size as a number or an ow.Const."
        raise NeedsConstant("the number of items must be known at compile time", None, hint)
    return tuple([found.item(const(k)) for k in range(within_limit(count.value))])


def within_limit(count: int) -> int:
    if count > MAX_UNROLL:
        raise refusal(
            f"a tuple has at most {MAX_UNROLL} items, and this would have {count}", "Use an array and a range."
        )
    return count


def range_(cx: Context, first: Value, stop: Value = None, step: Value = None, /) -> Series:
    ends = [arrays.integer(cx, each, "a bound of a range") for each in (first, stop) if each is not None]
    start, by = ends[0] if stop is not None else ZERO, ONE if step is None else indexing.nonzero_step(cx, step)
    end = ends[-1]
    if by.lo > 0 and -SAFE <= start.lo <= end.hi <= SAFE:  # clamping changes no item, and shows that none overflows
        start = start if is_safe(start) else minimum(start, end.hi)
        end = end if is_safe(end) or is_const(start, 0) else maximum(end, start.lo)
    count = cx.signature_facts.simplify(indexing.range_count(start, end, by))
    return Series(count, lambda index: strong(start + by * index))


def foreach(cx: Context, *extents: Value) -> Foreach:
    ranges = [each if isinstance(each, Series) else range_(cx, each) for each in extents]
    if not ranges or any(each.arrays for each in ranges):
        raise refusal("ow.foreach takes one or more sizes or ranges", "Write `for i in ow.foreach(len(x))`.")
    return Foreach(tuple(ranges))


def zip_(cx: Context, *values: Value, strict: Value = None) -> Value:
    parts = [of(cx, value) for value in values]
    counts = [const(len(part)) if isinstance(part, tuple) else part.count for part in parts]
    exact = strict is not None and arrays.scalar(cx, strict, "strict").constant
    count = functools.reduce(
        lambda a, b: cx.same_size(a, b, "the zipped lengths") if exact else minimum(a, b), counts or [ZERO]
    )
    counted = [part for part in parts if isinstance(part, Series)]
    if counted and len(counted) == len(parts):
        sources = tuple(array for part in counted for array in part.arrays)
        return Series(count, lambda index: tuple([part.item(index) for part in counted]), sources)
    columns = [part if isinstance(part, tuple) else items(cx, Series(count, part.item)) for part in parts]
    return tuple(zip(*columns, strict=False))


def enumerate_(cx: Context, iterable: Value, start: Value = None) -> Value:
    found, first = of(cx, iterable), ZERO if start is None else arrays.integer(cx, start, "start")
    if isinstance(found, Series):
        return Series(found.count, lambda index: (strong(first + index), found.item(index)), found.arrays)
    counts = [number(first.value + k) if isinstance(first, Const) else strong(first + k) for k in range(len(found))]
    return tuple(zip(counts, found, strict=True))


def reversed_(cx: Context, iterable: Value, /) -> Value:
    found = of(cx, iterable)
    if isinstance(found, tuple):
        return found[::-1]
    return Series(found.count, lambda index: found.item(found.count - 1 - index), found.arrays)
