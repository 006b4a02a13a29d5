"""Rough sizes and costs, for choices between programs that are all right."""

from __future__ import annotations

import math
from collections.abc import Iterable, Set

from opwright.ir import polynomial
from opwright.ir.expr import PRIMITIVES, Buffer, Expr, Load, Var, postorder
from opwright.ir.nodes import Block

UNKNOWN_SIZE = 256  # guessed for a size that comes from a scalar parameter, or before specialisation
DATA_SIZE = 64  # and for one that comes from data
PADDED_SIZE = 2048  # unless its bound is at most this, which suggests a length within a padded axis
_KNOWN = 1 << 31


def estimate(size: Expr) -> int:
    """A likely value of a size."""
    if any(isinstance(name, Buffer) for name in size.free):
        # One number from the data is such a length too, where two would be the ends of a segment among many.
        is_length = size.hi <= _KNOWN and sum(isinstance(each, Load) for each in postorder([size])) == 1
        return max(size.hi, 1) if size.hi <= PADDED_SIZE else size.hi // 2 if is_length else DATA_SIZE
    if size.hi <= _KNOWN:
        return max(size.hi, 1)
    if size.op == "poly":
        return max(sum(c * math.prod(map(estimate, m)) for m, c in polynomial.terms(size).items() if c > 0), 1)
    if size.op in ("maximum", "select"):
        return max(map(estimate, size.args[-2:]))
    if size.op == "floordiv":
        return max(estimate(size.args[0]) // estimate(size.args[1]), 1)
    return max(size.lo, UNKNOWN_SIZE)


def elements(buffer: Buffer) -> int:
    return math.prod(map(estimate, buffer.shape))


def work(exprs: Iterable[Expr], varying: Set[Var | Buffer] | None = None) -> int:
    """Instructions to evaluate the expressions together, or only their parts that depend on `varying`."""
    enter = None if varying is None else (lambda expr: not varying.isdisjoint(expr.free))
    return sum(map(_own_work, postorder(exprs, enter=enter)))


def _own_work(expr: Expr) -> int:
    if expr.op in PRIMITIVES:
        return PRIMITIVES[expr.op].cost
    return int(isinstance(expr, Load) or (bool(expr.args) and expr.op != "poly"))


def all_exprs(block: Block) -> list[Expr]:
    """Every expression in the block, at any depth."""
    found = list(block.yields)
    for stmt in block.walk():
        found += stmt.exprs
        found += [value for inner in stmt.blocks for value in inner.yields]
    return found


def code_size(block: Block) -> int:
    """Each inner block counts in full, since it cannot reuse what another has computed."""
    own = work([*block.yields, *[expr for stmt in block.stmts for expr in stmt.exprs]]) + len(block.stmts)
    return own + sum(10 + code_size(inner) for stmt in block.stmts for inner in stmt.blocks)
