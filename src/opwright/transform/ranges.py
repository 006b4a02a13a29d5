"""Accumulation into ranges of rows that the data chooses, as in the gradient of anything over segments.

Such ranges usually follow each other without gap or overlap. A quick pass tests that. If it holds, plain stores do,
and only the rows before the first range and after the last need the fill.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from opwright.analysis.access import Access, accesses, changing_in
from opwright.analysis.activity import reads_changing_memory
from opwright.analysis.cost import elements, estimate
from opwright.ir import polynomial
from opwright.ir.builder import Builder
from opwright.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    Var,
    apply,
    ceil_div,
    const,
    equal,
    index_var,
    maximum,
    minimum,
    select,
    substitute,
)
from opwright.ir.nodes import Block, Counted, If, Loop, Parallel, Stmt, Store
from opwright.ir.rewriter import changed, map_blocks, map_stmts, substituted
from opwright.transform.fusion import constant_fill

LEAST_ELEMENTS = 1 << 21  # below which the fill costs less than the test
FILLERS = 4096  # iterations that share the rows left to fill, however many those are
SHARERS, LONG_RANGE = 8, 4  # teams of a GPU that store one range, if the average may have so many rows


@dataclass(frozen=True)
class _Ranges:
    """Each iteration of `loop` makes `store` once for every element of the rows from `start` up to `stop`."""

    loop: Parallel
    store: Store
    row: Var  # the index of the loop over a range
    axis: int
    start: Expr
    stop: Expr


def store_adjacent_ranges(block: Block, on_gpu: bool) -> Block:
    """On a GPU the same loop serves both outcomes of the test, since a launch that does nothing is not free."""

    def rewritten(block: Block) -> Block:
        stmts = list(block.stmts)
        for first in block.stmts:
            fill = constant_fill(first)
            if fill and elements(fill.buffer) >= LEAST_ELEMENTS:
                later = stmts[stmts.index(first) + 1 :]
                user = next((stmt for stmt in later if fill.buffer in stmt.uses | stmt.writes), None)
                if isinstance(user, Parallel) and (ranges := _ranges(user, fill)):
                    assert fill.store is not None
                    stmts.remove(first)
                    at = stmts.index(user)
                    stmts[at : at + 1] = _tested(ranges, fill.store.value, on_gpu)
        return changed(block, stmts=tuple(stmts))

    return map_blocks(block, rewritten)


def _spans(access: Access, axis: int) -> bool:
    index = access.indices[axis]
    is_own = any(isinstance(loop, Counted) and loop.index is index for loop in access.path)
    return is_own and isinstance(index, Var) and index.extent is access.buffer.shape[axis]


def _ranges(loop: Parallel, fill: Access) -> _Ranges | None:
    buffer, (access, *others) = fill.buffer, accesses(Block((loop,)), {fill.buffer})
    inner = [s for s in access.path[1:] if isinstance(s, Parallel) or (isinstance(s, Loop) and not s.can_stop)]
    if others or loop.reducers or not access.store or not access.store.combine or len(inner) < len(access.path) - 1:
        return None
    axes = range(len(buffer.shape))
    ragged = [axis for axis in axes if not _spans(access, axis)]
    rows = [each.index for each in inner if each.index not in access.indices]
    whole = all(_spans(fill, axis) for axis in axes) and len(set(fill.indices)) == len(set(access.indices)) == len(axes)
    if not whole or len(ragged) != 1 or len(rows) != 1 or len(inner) != len(axes) or loop.index in access.indices:
        return None
    form, count = polynomial.affine(access.indices[ragged[0]], rows[0]), rows[0].extent
    if form is None or count is None or form[0] not in (ONE, -ONE):
        return None
    start = form[1] if form[0] is ONE else form[1] - count + 1
    ends = start.free | count.free
    if ends & changing_in(loop) != {loop.index} or not any(isinstance(name, Buffer) for name in ends):
        return None
    usable = all(polynomial.is_safe(each) and not reads_changing_memory(each) for each in (start, count))
    return _Ranges(loop, access.store, rows[0], ragged[0], start, start + maximum(count, 0)) if usable else None


def _tested(ranges: _Ranges, blank: Expr, on_gpu: bool) -> Sequence[Stmt]:
    loop, store, axis, out = ranges.loop, ranges.store, ranges.axis, Builder()
    shape = store.buffer.shape

    def of(end: Expr, iteration: Expr) -> Expr:
        return substitute(end, {loop.index: iteration})

    adjacent = out.reduce(
        "and", maximum(loop.count - 1, 0), lambda i: equal(of(ranges.stop, i), of(ranges.start, i + 1))
    )
    low, high = (
        select(adjacent & (loop.count > 0), minimum(maximum(end, 0), shape[axis]), 0)
        for end in (of(ranges.start, ZERO), of(ranges.stop, loop.count - 1))
    )
    covered = maximum(high - low, 0)
    with out.grid([const(FILLERS)]) as (filler,):
        share = ceil_div(shape[axis] - covered - filler, FILLERS)
        with out.grid([share, *shape[:axis], *shape[axis + 1 :]]) as (turn, *at):
            row = turn * FILLERS + filler
            out.store(store.buffer, [*at[:axis], select(row < low, row, row + covered), *at[axis:]], blank)
    assert store.combine is not None
    value = select(store.guard, apply(store.combine, blank, store.value), blank)
    plain = replace(store, value=value, combine=None, guard=TRUE, unique=True)
    storing = substituted(map_stmts(loop.body, lambda stmt: [plain if stmt is store else stmt]), {}, fresh=True)
    apart = [(map_stmts(storing, _by_rows), Block()), (Block(), loop.body)]
    for sides in [(storing, loop.body)] if on_gpu else apart:
        body = Block((If(adjacent, *sides),))
        out.emit(
            *substituted(Block((replace(loop, body=_shared(ranges, body) if on_gpu else body),)), {}, fresh=True).stmts
        )
    return out.stmts


def _shared(ranges: _Ranges, body: Block) -> Block:
    """Where nothing else would be repeated, teams take a range's rows in turn, and so write memory nearly in order."""
    is_long = estimate(ranges.store.buffer.shape[ranges.axis]) >= LONG_RANGE * estimate(ranges.loop.count)
    if not is_long or any(s.defines or not (s.blocks or s is ranges.store) for s in ranges.loop.body.walk()):
        return body
    sharer = index_var(const(SHARERS))

    def in_turn(stmt: Stmt) -> Sequence[Stmt]:
        if not isinstance(stmt, Counted) or stmt.count is not ranges.row.extent:
            return [stmt]
        turn = index_var(ceil_div(stmt.count - sharer, SHARERS))
        return [replace(stmt, index=turn, body=substituted(stmt.body, {stmt.index: turn * SHARERS + sharer}))]

    return Block((Parallel(sharer, map_stmts(body, in_turn), rolled=True),))


def _by_rows(outer: Stmt) -> Sequence[Stmt]:
    """A CPU fills memory fastest in order, so a loop over a range goes outside one over the columns."""
    inner = outer.body.stmts[0] if isinstance(outer, Parallel) and len(outer.body.stmts) == 1 else None
    if not (isinstance(outer, Parallel) and isinstance(inner, Parallel)) or outer.reducers or inner.reducers:
        return [outer]
    by_columns = all(each.indices[-1:] == (outer.index,) for each in accesses(inner.body) if each.store)
    is_free = by_columns and inner.count.free.isdisjoint(changing_in(outer))
    return [replace(inner, body=Block((replace(outer, body=inner.body),))) if is_free else outer]
