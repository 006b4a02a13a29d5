"""Builds an array in the output that it would be copied to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from opwright.analysis.access import Access, accesses
from opwright.analysis.cost import elements
from opwright.ir.expr import ONE, TRUE, ZERO, Buffer, Const, Expr, Load, Var, substitute
from opwright.ir.nodes import Alloc, Block, Parallel
from opwright.ir.rewriter import Reindexer, map_blocks, map_stmts
from opwright.transform.simplify import MAX_UNROLLED_TRIPS

NEAR = 4096  # elements: an array up to this that is read again is better kept in registers or shared memory


def elide_copies(function_body: Block, *, urgent: bool = False) -> Block:
    """With `urgent`, only those that unrolling would hide, of arrays that forwarding has no hope of removing."""
    mentions = Counter(access.buffer for access in accesses(function_body))

    def elide(block: Block) -> Block:
        for alloc in [stmt for stmt in block.stmts if isinstance(stmt, Alloc)]:
            if not urgent or (any(map(_is_short, alloc.buffer.shape)) and _must_exist(alloc.buffer, block)):
                block = _elided(block, alloc, mentions) or block
        return block

    return map_blocks(function_body, elide)


def _is_short(size: Expr) -> bool:
    return isinstance(size, Const) and 1 < size.value <= MAX_UNROLLED_TRIPS


def _must_exist(local: Buffer, block: Block) -> bool:
    """Whether it is stored to at places that the data chooses, or only to be copied."""
    uses = list(accesses(block, {local}))
    is_scattered = any(isinstance(name, Buffer) for use in uses if use.store for i in use.indices for name in i.free)
    return elements(local) > NEAR and (is_scattered or len(uses) == 2)


def _elided(block: Block, alloc: Alloc, mentions: Counter[Buffer]) -> Block | None:
    local = alloc.buffer
    if alloc not in block.stmts:
        return None
    copies = [a for a in accesses(block, {b for b in block.writes if b.role == "output"}) if is_copy(a, local)]
    if not copies:
        return None
    copy = copies[0]
    store = copy.store
    assert store is not None
    at, start = store.value.args, block.stmts.index(alloc)
    if any(local in stmt.writes for stmt in block.stmts[block.stmts.index((*copy.path, store)[0]) :]):
        return None
    later = {name for stmt in block.stmts[start:] for name in stmt.defines}
    whole = is_whole(local, at)
    # What lies past the part copied lands in elements that nothing else writes.
    spare = mentions[store.buffer] == 1 and store.indices[len(store.indices) - len(at) :] == at
    if any(not index.free.isdisjoint(later | block.writes) for index in store.indices) or not (whole or spare):
        return None
    if sum(1 for _ in accesses(block, {store.buffer})) > 1:
        return None
    uses = list(accesses(block, {local}))
    reread = sum(1 for use in uses if use.store is None or use.store.combine) > 1
    if reread and (
        not whole
        or local.dtype is not store.buffer.dtype
        or (all(s.hi <= NEAR for s in local.shape) and elements(local) <= NEAR)
    ):
        return None
    rest = map_stmts(
        replace(block, stmts=tuple(s for s in block.stmts if s is not alloc)), lambda s: [] if s is store else [s]
    )
    return Reindexer(
        local, store.buffer, lambda new: [substitute(index, dict(zip(at, new, strict=True))) for index in store.indices]
    ).inside(rest)


def is_whole(buffer: Buffer, at: Sequence[Expr]) -> bool:
    """Whether each index runs over all of its axis."""
    pairs = zip(at, buffer.shape, strict=True)
    return all(
        (index, size) == (ZERO, ONE) or (isinstance(index, Var) and index.extent is size) for index, size in pairs
    )


def is_copy(access: Access, local: Buffer) -> bool:
    """Whether this stores `local[i, j, ...]` in plain loops over those indices, each to an axis of its own."""
    store = access.store
    if not store or store.combine or store.guard is not TRUE or not isinstance(store.value, Load):
        return False
    indices = [loop.index for loop in access.path if isinstance(loop, Parallel)]
    varying = [
        index
        for index, size in zip(store.value.args, store.value.buffer.shape, strict=True)
        if (index, size) != (ZERO, ONE)
    ]
    return (
        store.value.buffer is local
        and len(indices) == len(access.path) == len(varying)
        and set(indices) == set(varying)
        and all(store.indices.count(index) == 1 for index in indices)
    )
