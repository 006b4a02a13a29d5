"""What Python's operators, built-in functions and `math` mean in a body. Rewritten code calls this module."""

from __future__ import annotations

import builtins
import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from opwright import dtypes
from opwright.language import functions as ow
from opwright.language.binding import is_number
from opwright.language.builtin import BUILTINS, Builtin
from opwright.language.definition import Defined
from opwright.language.promotion import Type, as_dtype, as_float, dtype_argument, promote
from opwright.language.source import is_from_library
from opwright.language.spellings import METHODS, OPERATORS, SYNONYMS
from opwright.reference import rewrite
from opwright.reference.values import RunTimeInt, Value, as_value, computed, frame, is_numeric, result, type_of


class OutOfFuel(Exception):
    """A run on made-up values has looped for too long."""


class Range:
    """`range`, with int64 items."""

    def __init__(self, *bounds: Any) -> None:
        self.items = range(*map(operator.index, bounds))

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Value]:
        return map(carried, self.items)

    def __reversed__(self) -> Iterator[Value]:
        return map(carried, reversed(self.items))


# Statements and operators

_FUNCTIONS = dict(OPERATORS.values())


def carried(value: Any) -> Any:
    """A weak integer that goes round a loop is an int64."""
    if type(value) is tuple:
        return tuple(map(carried, value))
    return Value(computed(value, dtypes.int64), dtypes.int64) if type(value) in (int, RunTimeInt) else value


def is_loop(items: object = None) -> bool:
    """Whether a loop over `items` is one at run time, and not unrolled."""
    current = frame.get()
    if current.fuel is not None:
        current.fuel -= 1
        if current.fuel < 0:
            raise OutOfFuel
    if isinstance(items, enumerate | zip):
        return any(map(is_loop, items.__reduce__()[1]))
    return not isinstance(items, tuple | list | str | reversed | type(iter(())))


def asserting() -> bool:
    return frame.get().fuel is None


def returning(value: Any) -> Any:
    place = sys._getframe(1)
    frame.get().last_return = types.TracebackType(None, place, place.f_lasti, place.f_lineno)
    return value


def binary(name: str, left: Any, right: Any) -> Any:
    if is_numeric(left) and is_numeric(right):
        return _FUNCTIONS[name](left, right)
    return getattr(operator, f"__{name}__")(left, right)


def unary(name: str, operand: Any) -> Any:
    if name == "not":
        return not operand if not isinstance(operand, Value) else Value(not operand, dtypes.bool_)
    return _FUNCTIONS[name](operand)


def augmented(name: str, target: Any, operand: Any) -> Any:
    """`target += operand`."""
    if isinstance(target, Value | np.ndarray):
        return getattr(as_value(target), f"__i{name}__")(operand)
    return binary(name, target, operand)


def update(array: Any, key: Any, name: str, operand: Any) -> None:
    """`array[key] += operand`."""
    as_value(array).update(key, _FUNCTIONS[name], operand)


def indexable(value: Any) -> Any:
    return as_value(value) if isinstance(value, np.ndarray) else value


def member(owner: Any, name: str) -> Any:
    """`owner.name`, where arrays have that name. Python's numbers and NumPy's arrays then have it too."""
    if not is_numeric(owner):
        return getattr(owner, name)
    if name in METHODS:
        return functools.partial(METHODS[name], owner)
    if not is_number(owner):
        return getattr(as_value(owner), name)
    weak = {"real": owner.real, "imag": owner.imag, "T": owner, "copy": lambda: owner, "transpose": lambda: owner}
    if name in weak:
        return weak[name]
    return getattr(as_value(owner) if name == "astype" else ow.full((), owner), name)


keys = np.s_


# Functions


def _int(x: Any = 0) -> Any:
    if isinstance(x, str):
        return int(x)
    return result(computed(x, dtypes.int64).copy(), Type(dtypes.int64, is_number(x)), as_value(x).dynamic)


def _float(x: Any = 0.0) -> Any:
    if isinstance(x, str):
        return float(x)
    kind = as_float(type_of(x), frame.get().float_type)
    return result(as_value(x).data.copy(), Type(dtypes.real_of(kind.dtype), kind.weak), as_value(x).dynamic)


def _complex(real: Any = 0.0, imag: Any = 0.0) -> Any:
    kind = promote([type_of(real), type_of(imag), type_of(1j)], frame.get().float_type)
    if type_of(real).dtype.is_complex or type_of(imag).dtype.is_complex:
        return ow.add(real, ow.multiply(imag, 1j))
    parts = np.broadcast_arrays(*[computed(part, dtypes.real_of(kind.dtype)) for part in (real, imag)])
    return result(np.stack(parts, -1).view(kind.dtype.name)[..., 0], kind)  # `1j * imag` would spread an infinity


def _extreme(of_two: Builtin, of_array: Builtin) -> Callable[..., Any]:
    def extreme(first: Any, *others: Any) -> Any:
        if others:
            return functools.reduce(of_two, others, first)
        return of_array(first) if is_numeric(first) else functools.reduce(of_two, first)

    return extreme


def _sum(items: Any, start: Any = 0) -> Any:
    return ow.add(ow.sum(items, axis=0), start) if is_numeric(items) else functools.reduce(ow.add, items, start)


def _to_integer(rounding: Builtin) -> Callable[..., Any]:
    def rounded(x: Any, *digits: Any) -> Any:
        if digits:
            raise TypeError("rounding gives an integer, and takes no number of digits; write `ow.rint(x * 100) / 100`")
        return _int(rounding(x))

    return rounded


_MEANINGS: dict[Any, Callable[..., Any]] = {
    **SYNONYMS,
    **{getattr(math, name): _to_integer(BUILTINS[name]) for name in ("floor", "ceil", "trunc")},
    math.log: lambda x, base=None: ow.log(x) if base is None else ow.divide(ow.log(x), ow.log(base)),
    math.fabs: lambda x: ow.abs(_float(x)),
    math.pow: lambda x, y: ow.power(_float(x), y),
    math.fmod: lambda x, y: ow.fmod(_float(x), y),
    math.hypot: lambda *sides: functools.reduce(ow.hypot, sides, 0.0),
    math.degrees: lambda x: ow.multiply(x, 180 / math.pi),
    math.radians: lambda x: ow.multiply(x, math.pi / 180),
    math.prod: lambda items: ow.prod(items) if is_numeric(items) else functools.reduce(ow.multiply, items, 1),
    divmod: lambda x, y: (ow.floor_divide(x, y), ow.remainder(x, y)),
    round: _to_integer(ow.rint),
    min: _extreme(ow.minimum, ow.min),
    max: _extreme(ow.maximum, ow.max),
    sum: _sum,
    bool: lambda x=False: dtypes.bool_(x) if isinstance(x, Value) else bool(x),
    int: _int,
    float: _float,
    complex: _complex,
    len: lambda items: items.shape[0] if isinstance(items, Value) and items.ndim else len(items),
    range: Range,
    np.finfo: lambda dtype: np.finfo(dtypes.to_numpy(dtype_argument(dtype, dtypes.float64))),
    np.iinfo: lambda dtype: np.iinfo(dtypes.to_numpy(dtype_argument(dtype, dtypes.float64))),
}


def resolve(function: Any) -> Any:
    """What calling `function` means in a body."""
    if isinstance(function, Defined):
        from opwright.reference.runner import run_inlined

        if function.definition.extern:
            raise TypeError(
                f"{function.definition.name} is an extern op, whose kernel cannot become part of another op"
            )
        return functools.partial(run_inlined, function.definition)
    if isinstance(function, functools.partial):
        return functools.partial(resolve(function.func), *function.args, **function.keywords)
    if isinstance(function, types.MethodType):
        return types.MethodType(resolve(function.__func__), function.__self__)
    if isinstance(function, Hashable) and function in _MEANINGS:
        return _MEANINGS[function]
    if isinstance(function, types.FunctionType):
        is_body = str(function.__module__).startswith("opwright.library.")  # op-language code, like a user's
        return function if is_from_library(function, ("opwright", "numpy")) and not is_body else _adapted(function)
    return as_dtype(function) or function


def _adapted(function: types.FunctionType) -> types.FunctionType:
    code = rewrite.rewritten(function, sys.modules[__name__])
    if code is function.__code__:
        return function
    if code is None:
        code, scope = function.__code__, _ResolvedGlobals(function.__globals__)
    else:
        scope = function.__globals__  # type: ignore[assignment]
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    adapted = types.FunctionType(
        code, scope, None, function.__defaults__, tuple(cells[name] for name in code.co_freevars)
    )
    adapted.__kwdefaults__ = function.__kwdefaults__
    return adapted


class _ResolvedGlobals(dict[str, Any]):
    """For a function without source. Calls get their meaning.

    Arithmetic among Python numbers stays Python's, and `a[indices] += v` stays NumPy's.
    """

    def __getitem__(self, name: str) -> Any:
        found = super().__getitem__(name) if name in self else vars(builtins)[name]
        if found is math:
            return types.SimpleNamespace(**{key: resolve(member) for key, member in vars(math).items()})
        return resolve(found)
