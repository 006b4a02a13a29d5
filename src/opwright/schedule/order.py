"""Reorders nests of parallel loops, so that each large array is walked along its rows, and as few times as can be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from opwright.analysis.access import accesses, changing_in
from opwright.analysis.cost import code_size, elements
from opwright.ir.expr import Const, const
from opwright.ir.nodes import Block, Counted, Parallel, Stmt, Store
from opwright.ir.rewriter import map_stmts, substituted
from opwright.transform.simplify import MAX_UNROLLED_SIZE, MAX_UNROLLED_TRIPS

MOST_JAMMED = 2000  # instructions that unrolling may add, where it saves passes over memory


def in_memory_order(block: Block) -> Block:
    def reorder(stmt: Stmt) -> Sequence[Stmt]:
        is_map = isinstance(stmt, Parallel) and not stmt.reducers and not stmt.rolled
        return _jammed(_swapped(stmt)) if is_map and isinstance(stmt, Parallel) else [stmt]

    return map_stmts(block, reorder)


def _swapped(outer: Parallel) -> Parallel:
    """Where the inner loop walks down columns to add up the rows, each row's sum becomes an inner loop instead."""
    inner = outer.body.stmts[0] if len(outer.body.stmts) == 1 else None
    if not isinstance(inner, Parallel) or inner.reducers or not inner.count.free.isdisjoint(changing_in(outer)):
        return outer
    sums = [stmt for stmt in inner.body.stmts if isinstance(stmt, Store) and stmt.combine]
    if not any(all(outer.index not in index.free for index in store.indices) for store in sums):
        return outer
    both = {outer.index, inner.index}
    columns = [
        a.indices[-1].free & both for a in accesses(inner.body) if both <= {v for i in a.indices for v in i.free}
    ]
    if not columns or any(column != {outer.index} for column in columns):
        return outer
    return replace(inner, body=Block((replace(outer, body=inner.body),)))


def _jammed(loop: Parallel) -> Sequence[Stmt]:
    """A few iterations of several passes each are unrolled in step, so that the same pass of each can be joined."""
    trips = loop.count.value if isinstance(loop.count, Const) else 0
    if not 1 < trips <= MAX_UNROLLED_TRIPS or sum(isinstance(stmt, Counted) for stmt in loop.body.stmts) < 2:
        return [loop]
    if (trips - 1) * code_size(loop.body) > (MOST_JAMMED if _shares_largest_array(loop) else MAX_UNROLLED_SIZE):
        return [loop]
    copies = [substituted(loop.body, {loop.index: const(trip)}, fresh=True).stmts for trip in range(trips)]
    return [stmt for step in zip(*copies, strict=True) for stmt in step]


def _shares_largest_array(loop: Parallel) -> bool:
    largest = max(accesses(loop.body), key=lambda access: elements(access.buffer), default=None)
    if not largest or not largest.path:
        return False
    differing = changing_in(loop) - {stmt.index for stmt in largest.path if isinstance(stmt, Counted)}
    return largest.buffer not in loop.inner_names and all(at.free.isdisjoint(differing) for at in largest.indices)
