"""Gives each team its own copy of a small array that all teams accumulate into, and sums the copies afterwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opwright import dtypes
from opwright.analysis.access import Access, accesses
from opwright.analysis.cost import elements
from opwright.ir.expr import ZERO, Buffer, Expr, Var, cast, index_var, maximum, minimum, substitute
from opwright.ir.nodes import Alloc, Block, Counted, Parallel, Reducer, Stmt, Store, identity
from opwright.ir.rewriter import map_stmts
from opwright.schedule.lanes import Nest, trips
from opwright.schedule.nodes import Flat, Lanes, Spread, flat, read
from opwright.schedule.reducers import combined
from opwright.schedule.specialise import local


def is_shared(store: Store, among: Sequence[Var]) -> bool:
    return any(not index.free.isdisjoint(among) for index in store.indices[1:])


def contended(nest: Nest) -> dict[Flat, list[Access]]:
    """The buffers in which different items may accumulate into one element, with all their accesses."""
    found = list(accesses(nest.body, nest.body.writes))
    buffers = dict.fromkeys(flat(a.buffer) for a in found if a.store and is_shared(a.store, nest.grid))
    return {buffer: [access for access in found if access.buffer is buffer] for buffer in buffers}


def is_by_column(uses: Sequence[Access]) -> bool:
    """Whether each iteration of a spread loop only adds to the element of its own index."""
    return all(any(isinstance(s, Spread) and s.index is use.indices[0] for s in use.path) for use in uses)


def pays_to_copy(nest: Nest, buffer: Flat, uses: Sequence[Access], teams: int) -> bool:
    if len({use.store.combine if use.store else None for use in uses}) > 1 or not all(use.store for use in uses):
        return False
    updates = nest.items * sum(math.prod(trips(s) for s in use.path if isinstance(s, Counted)) for use in uses)
    return buffer.dense and (is_by_column(uses) or updates >= 4 * teams * elements(buffer))


@dataclass(frozen=True)
class Total:
    """`partials` holds `copies` rows of `size` elements, to go into `buffer`, or with `start` to replace it."""

    buffer: Flat
    partials: Flat
    size: Expr
    copies: Expr
    combine: Reducer
    start: Expr | None = None

    def part(self, row: Expr, column: Expr) -> Expr:
        return cast(read(self.partials, row * self.size + column), dtypes.computed_as(self.buffer.dtype))

    def store(self, column: Expr, total: Expr) -> Store:
        if self.start is None:
            return Store(self.buffer, (column,), total, self.combine)
        return Store(self.buffer, (column,), combined(self.combine, self.start, total))


@dataclass
class Privatised:
    before: list[Stmt]  # run by each team before its items
    body: Block
    after: list[Stmt]
    total: Total  # made after the kernel


def privatised(nest: Nest, buffer: Flat, uses: Sequence[Access], limit: int, team: Var, teams: Expr) -> Privatised:
    """The size of `buffer` must not pass `limit` when this runs."""
    stores = [use.store for use in uses if use.store]
    combine: Reducer = stores[0].combine or "add"
    wide = dtypes.computed_as(buffer.dtype)
    dtype = dtypes.int32 if combine == "add" and wide is dtypes.int64 and _largest_total(nest, uses) < 1 << 31 else wide
    size = maximum(minimum(buffer.size, limit), 0)
    own = local(f"own_{buffer.name}", Buffer("", dtype, ()), size)
    partials = local(f"partial_{buffer.name}", own, teams * size)

    def redirect(stmt: Stmt) -> Sequence[Stmt]:
        if not isinstance(stmt, Store) or stmt.buffer is not buffer:
            return [stmt]
        sharing = [substitute(index, dict.fromkeys(nest.grid, ZERO)) for index in stmt.indices[1:]]
        return [replace(stmt, buffer=own, indices=(stmt.indices[0], *sharing), value=cast(stmt.value, dtype))]

    model = next((stmt for stmt in uses[0].path if isinstance(stmt, Spread)), None)

    def over_elements(store: Store, index: Var) -> Stmt:
        if model is None:
            return Parallel(index, Block((store,)))
        return Lanes(index, Block((store,)), width=model.width, tiles=model.tiles if is_by_column(uses) else 1)

    first, last = index_var(size), index_var(size)
    start = over_elements(Store(own, (first,), identity(combine, dtype)), first)
    finish = over_elements(Store(partials, (team * size + last,), read(own, last)), last)
    total = Total(buffer, partials, size, teams, combine)
    return Privatised([Alloc(own), start], map_stmts(nest.body, redirect), [finish], total)


def _largest_total(nest: Nest, uses: Sequence[Access]) -> int:
    """The most that all the accumulations together can add."""
    total = 0
    for use in uses:
        assert use.store is not None
        counts = [*nest.counts, *[stmt.count for stmt in use.path if isinstance(stmt, Counted)]]
        total += math.prod(count.hi for count in counts) * max(use.store.value.hi, -use.store.value.lo)
    return total
