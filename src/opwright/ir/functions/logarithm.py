"""Logarithms, and the inverse hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from opwright.ir.expr import Expr, apply, bitcast, cast, const, declare, equal, fma, is_const, select
from opwright.ir.functions.coefficients import ARCTANH, LN2, LOG, LOG10_E, THIRD
from opwright.ir.functions.floats import (
    Pair,
    bias,
    bits_of,
    choose,
    copysign,
    decompose,
    decompose_normal,
    exact_sum,
    long_product,
    polynomial,
)

ROOT_HALF = math.sqrt(0.5)
HUGE = 2.0**60  # adding 1 to it changes nothing, and its square is finite


def _log1p_near_zero(x: Expr) -> Expr:
    return fma(x * polynomial(x, LOG[x.dtype]), x, x)


def with_log_limits(x: Expr, logarithm: Expr) -> Expr:
    """`logarithm` where x is positive and finite, and what any logarithm of x is elsewhere."""
    limit = select(equal(x, 0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), logarithm, limit)


def _logarithm(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """`combine(log(m), k)`, where `x = m * 2^k`."""
    careful, usual = (
        combine(_log1p_near_zero(fraction - 1), cast(exponent, x.dtype))
        for fraction, exponent in (decompose(x, ROOT_HALF), decompose_normal(x, ROOT_HALF))
    )
    is_normal = (x >= 2.0 ** (1 - bias(x.dtype))) & (x < math.inf)
    return select(~is_normal, with_log_limits(x, careful), usual, rare=True)


def long_log(x: Expr) -> Pair:
    """The logarithm of a positive finite number in two words, from `log(m) = 2 arctanh((m - 1) / (m + 1))`."""
    dtype = x.dtype
    fraction, exponent = decompose(x, ROOT_HALF)
    divisor, divisor_low = exact_sum(1, fraction)
    inverse = 1 / divisor
    s = (fraction - 1) * inverse
    s_low = fma(-s, divisor_low, fma(-s, divisor, fraction - 1)) * inverse

    square = long_product((s, 0), (s, 0))
    cube = long_product(square, (s, 0))
    third, third_low = long_product(cube, THIRD[dtype])
    series, low = exact_sum(s, third)
    low = fma(s_low, polynomial(square[0], (1, 1, 1)), low + third_low)
    low = fma(cube[0] * square[0], polynomial(square[0], ARCTANH[dtype]), low)

    octaves, octaves_low = long_product((cast(exponent, dtype), 0), LN2[dtype])
    high, error = exact_sum(octaves, 2 * series)
    return exact_sum(high, fma(2, low, octaves_low + error))


def _log10(x: Expr) -> Expr:
    """In two words, so that powers of ten give whole numbers."""
    high, low = long_product(long_log(x), LOG10_E[x.dtype])
    return with_log_limits(x, high + low)


def _finite_log1p(x: Expr) -> Expr:
    """Only the exponent comes from the rounded `1 + x`. The fraction less 1 is scaled from x itself."""
    fraction, exponent = decompose_normal(1 + x, ROOT_HALF)
    fourfold = bits_of(const(4, x.dtype)) + bits_of(fraction) - bits_of(1 + x)  # 2^-exponent may be subnormal
    shrink = bitcast(fourfold, x.dtype) * 0.25
    return fma(cast(exponent, x.dtype), math.log(2), _log1p_near_zero(fma(x, shrink, shrink - 1)))


def _log1p(x: Expr) -> Expr:
    return with_log_limits(1 + x, copysign(_finite_log1p(x), x))


def _fast_log(x: Expr, base: float, excess: Expr | None = None) -> Expr:
    """The hardware's error is absolute, so near 1 this takes a series in `excess`, which is `x - 1`."""
    if excess is None:
        excess, is_subnormal = x - 1, x < 2.0**-126
        log2 = apply("fast_log2", select(is_subnormal, x * 2.0**64, x)) - choose(is_subnormal, 64, 0, x.dtype)
    else:
        log2 = apply("fast_log2", x)
    series = excess * polynomial(excess, [c / math.log(base) for c in (1, -1 / 2, 1 / 3)])
    return select(abs(excess) < 2.0**-5, series, log2 * math.log(2, base))


declare("log", 1, "f", numpy=np.log, derivative=lambda y, x: (1 / x,), cost=19,
        expand=lambda x: _logarithm(x, lambda log, k: fma(k, math.log(2), log)),
        approximate=lambda x: _fast_log(x, math.e))  # fmt: skip
declare("log2", 1, "f", numpy=np.log2, derivative=lambda y, x: (1 / math.log(2) / x,), cost=19,
        expand=lambda x: _logarithm(x, lambda log, k: fma(log, 1 / math.log(2), k)),
        approximate=lambda x: _fast_log(x, 2))  # fmt: skip
declare("log10", 1, "f", numpy=np.log10, derivative=lambda y, x: (1 / math.log(10) / x,), expand=_log10, cost=65,
        approximate=lambda x: _fast_log(x, 10))  # fmt: skip
declare("log1p", 1, "f", numpy=np.log1p, derivative=lambda y, x: (1 / (1 + x),), expand=_log1p, cost=30,
        approximate=lambda x: _fast_log(1 + x, math.e, x))  # fmt: skip


def _logaddexp(a: Expr, b: Expr, log1p: Callable[[Expr], Expr] = _finite_log1p) -> Expr:
    """As in NumPy, where the sum cancels to nearly zero, the error is relative to the larger argument."""
    gap = select(equal(a, b), 0, -abs(a - b))  # equal infinities have no difference
    return select(a < b, b, a) + log1p(apply("exp", gap))


def _logaddexp_partials(y: Expr, a: Expr, b: Expr) -> tuple[Expr, ...]:
    return tuple(select(equal(y, -math.inf), 0, apply("sigmoid", gap)) for gap in (a - b, b - a))


declare("logaddexp", 2, "f", numpy=np.logaddexp, derivative=_logaddexp_partials, expand=_logaddexp, cost=42,
        simplify=lambda a, b: a if is_const(b, -math.inf) else None,
        approximate=lambda a, b: _logaddexp(a, b, lambda x: _fast_log(1 + x, math.e, x)))  # fmt: skip


def _log_of_sum(x: Expr, excess: Expr) -> Expr:
    """`log(1 + excess)`, where that is nearly `log(2 x)` for a huge x."""
    return _log1p(select(x > HUGE, x, excess)) + choose(x > HUGE, math.log(2), 0, x.dtype)


def _arcsinh(x: Expr) -> Expr:
    size = abs(x)
    return copysign(_log_of_sum(size, fma(size, size / (1 + apply("sqrt", fma(x, x, 1))), size)), x)


def _arccosh(x: Expr) -> Expr:
    return select(x < 1, math.nan, _log_of_sum(x, (x - 1) + apply("sqrt", fma(x, x, -1))))


declare("arcsinh", 1, "f", numpy=np.arcsinh, derivative=lambda y, x: (1 / apply("hypot", x, 1),), expand=_arcsinh,
        cost=55)  # fmt: skip
declare("arccosh", 1, "f", numpy=np.arccosh, derivative=lambda y, x: (apply("rsqrt", fma(x, x, -1)),), expand=_arccosh,
        cost=48)  # fmt: skip
declare("arctanh", 1, "f", numpy=np.arctanh, derivative=lambda y, x: (1 / fma(-x, x, 1),), cost=43,
        expand=lambda x: copysign(0.5 * _log1p(2 * abs(x) / (1 - abs(x))), x))  # fmt: skip
