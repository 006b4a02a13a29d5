"""The types of values in a body. The compiler and the reference both follow these rules."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from opwright import dtypes
from opwright.dtypes import DType, bool_, complex128, float32, float64, int64


class Type(NamedTuple):
    """`dtype` is what `.dtype` shows; a narrow float is held in float32 all the same.

    A weak value comes from literals, sizes and scalar parameters. It is a bool, int64, float64 or complex128.
    """

    dtype: DType
    weak: bool = False


WEAK_BOOL, WEAK_INT, WEAK_FLOAT, WEAK_COMPLEX = (Type(each, True) for each in (bool_, int64, float64, complex128))

# How an elementwise function treats its promoted operands.
Rule = Literal[
    "same",  # keeps their type
    "number",  # keeps their type, but bools count as int64
    "integer",  # as "number", and refuses floats
    "bits",  # as "same", and refuses floats
    "float",  # integers and bools become the op's float type
    "compare",  # as "same", and gives a bool
    "test",  # as "float", and gives a bool
    "logical",  # takes their truth, and gives a bool
]

CATEGORY = {"bool": 0, "uint": 1, "int": 1, "float": 2, "complex": 3}


def weak_type(value: complex) -> Type:
    if isinstance(value, int):
        return WEAK_BOOL if isinstance(value, bool) else WEAK_INT
    return WEAK_FLOAT if isinstance(value, float) else WEAK_COMPLEX


def float_type_of(inputs: Iterable[DType], default: DType = float32) -> DType:
    """The op's float type, given the dtypes of its tensor arguments. A complex one counts as its parts."""
    floats = [dtypes.real_of(each) for each in inputs if each.is_float or each.is_complex]
    return functools.reduce(dtypes.promote, floats) if floats else default


def settle(value: Type, float_type: DType) -> DType:
    """The dtype that a value takes when it must have one, as in `ow.full`."""
    return default_output(value.dtype, float_type) if value.weak else value.dtype


def carried_type(value: Type) -> Type:
    """A weak integer that goes round a loop is an int64."""
    return Type(int64) if value == WEAK_INT else value


def default_output(dtype: DType, float_type: DType) -> DType:
    return float_type if dtype.is_float else dtypes.complex_of(float_type) if dtype.is_complex else dtype


def promote(types: Iterable[Type], float_type: DType) -> Type:
    """Weak values take the type of the others, unless they are of a higher category, as a float is beside integers."""
    types = tuple(types)
    strong = [each.dtype for each in types if not each.weak]
    weak = functools.reduce(dtypes.promote, [each.dtype for each in types if each.weak], bool_)
    if not strong:
        return Type(weak, weak=True)
    dtype = functools.reduce(dtypes.promote, strong)
    if CATEGORY[weak.kind] <= CATEGORY[dtype.kind]:
        return Type(dtype)
    return Type(dtypes.complex_of(dtype) if dtype.is_float else default_output(weak, float_type))


def as_float(value: Type, float_type: DType) -> Type:
    """The type of `x / y` and `ow.exp(x)`, and of Python's `float(x)`."""
    if value.dtype.is_float or value.dtype.is_complex:
        return value
    return WEAK_FLOAT if value.weak else Type(float_type)


def operand_type(rule: Rule, types: Iterable[Type], float_type: DType) -> Type:
    """The type to which an elementwise function converts its operands. Raises `TypeError` if it has none."""
    common = promote(types, float_type)
    if rule in ("integer", "bits") and (common.dtype.is_float or common.dtype.is_complex):
        raise TypeError(f"needs integers, not {common.dtype}")
    if rule in ("float", "test"):
        return as_float(common, float_type)
    if rule in ("number", "integer") and common.dtype is bool_:
        return Type(int64, common.weak)
    return Type(bool_, common.weak) if rule == "logical" else common


def sum_type(dtype: DType) -> DType:
    """Of `ow.sum`, `ow.prod` and `ow.cumsum`."""
    return dtype if dtype.is_float or dtype.is_complex else int64


def as_dtype(value: object) -> DType | None:
    """The dtype that one of ours, NumPy's, PyTorch's or JAX's names, or None if `value` is not a dtype."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return dtypes.from_numpy(np.dtype(value))
    if isinstance(value, type) and type(value).__module__.startswith("jax.") and hasattr(value, "dtype"):
        return as_dtype(value.dtype)  # such as `jnp.float32`
    if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
        return dtypes.ALL.get(str(value).removeprefix("torch."))
    return None


def dtype_argument(value: object, float_type: DType) -> DType:
    """What a body may pass as `dtype=`: also a dtype's name, or Python's `bool`, `int`, `float` and `complex`."""
    for python_type in (bool, int, float, complex):
        if value is python_type:
            return settle(weak_type(python_type()), float_type)
    dtype = dtypes.ALL.get(value) if isinstance(value, str) else as_dtype(value)
    if dtype is None:
        raise TypeError(f"expected a dtype such as ow.float32, not {type(value).__name__}")
    return dtype
