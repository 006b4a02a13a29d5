"""Adds up the teams' copies of an array, in one kernel that also takes over the fill before and the map after."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from opwright.analysis.access import accesses
from opwright.analysis.cost import estimate
from opwright.ir import polynomial
from opwright.ir.expr import TRUE, Buffer, Const, Expr, Var, equal, index_var, select
from opwright.ir.nodes import Block, Parallel, Stmt, Store, identity
from opwright.ir.rewriter import substituted
from opwright.schedule.geometry import LARGEST_TEAM, MOST_TILES, WARP
from opwright.schedule.lanes import Nest
from opwright.schedule.nests import next_power_of_two
from opwright.schedule.nodes import Lanes
from opwright.schedule.private import Total

FEW_COPIES = 32  # up to which one GPU thread may add them all
MANY_COLUMNS = 16  # for each copy, from which a thread for each column is faster too


def _is_plain_map(nest: Nest) -> bool:
    return len(nest.grid) == 1 and all(isinstance(stmt, Store) and not stmt.combine for stmt in nest.body.stmts)


def fills(nest: Nest) -> Mapping[Buffer, Expr]:
    """The constants, if all that the nest does is to fill whole arrays with them."""
    stores = [stmt for stmt in nest.body.stmts if isinstance(stmt, Store)]
    whole = all(s.guard is TRUE and s.indices == nest.grid and [*s.buffer.shape] == nest.counts for s in stores)
    is_fill = _is_plain_map(nest) and whole and all(isinstance(store.value, Const) for store in stores)
    return {store.buffer: store.value for store in stores} if is_fill else {}


def can_follow(nest: Nest, totals: Sequence[Total]) -> bool:
    """Whether each item of the nest needs only its own element of the totals."""
    if not _is_plain_map(nest) or any([total.size] != nest.counts for total in totals):
        return False
    return all(use.indices[0] is nest.grid[0] for use in accesses(nest.body, {total.buffer for total in totals}))


def summing(totals: Sequence[Total], after: Nest | None, on_gpu: bool) -> tuple[Nest, int | None]:
    """For totals of one size. Also gives the size of a team, if the nest is already shaped."""
    size, copies = totals[0].size, totals[0].copies
    by_teams = on_gpu and estimate(copies) > max(FEW_COPIES, estimate(size) // MANY_COLUMNS)
    # A team takes the few columns that a thread can load at once, and its threads share the copies.
    width = math.gcd(polynomial.divisor(size), 4) if by_teams else 1
    group, index = index_var(size // width), index_var(copies * width)
    columns = [group * width + at for at in range(width)]
    cells = [(total, at) for total in totals for at in range(width)]
    parts = [total.part(index // width, columns[0] + index % width) for total, _ in cells]
    values = tuple(
        select(equal(index % width, at), part, identity(total.combine, part.dtype))
        for (total, at), part in zip(cells, parts, strict=True)
    )
    results = tuple(Var("total", part.dtype) for part in parts)
    fields = index, Block((), values), tuple(total.combine for total, _ in cells), results
    stmts: list[Stmt] = [Lanes(*fields, width=width, tiles=MOST_TILES) if by_teams else Parallel(*fields)]
    stmts += [total.store(columns[at], result) for (total, at), result in zip(cells, results, strict=True)]
    if after:
        stmts += [stmt for column in columns for stmt in substituted(after.body, {after.grid[0]: column}).stmts]
    team = min(max(next_power_of_two(estimate(copies) / MOST_TILES), WARP), LARGEST_TEAM)
    return Nest((group,), Block(tuple(stmts))), team if by_teams else None
