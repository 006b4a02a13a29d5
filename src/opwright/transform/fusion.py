"""Joins and splits loops, and moves local arrays into the iterations that own their slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from opwright.analysis.access import Access, accesses, changing_in, separates
from opwright.analysis.cost import all_exprs
from opwright.dtypes import int64
from opwright.ir import polynomial
from opwright.ir.builder import Builder
from opwright.ir.expr import TRUE, ZERO, Buffer, Const, Expr, ceil_div, index_var, is_const, postorder, rewrite
from opwright.ir.nodes import FOREVER, Alloc, Block, Counted, If, Loop, Parallel, Scan, Stmt, Store
from opwright.ir.polynomial import proves_nonnegative
from opwright.ir.rewriter import Reindexer, Rewriter, changed, map_stmts, substituted, with_blocks

MAX_PERIOD = 4


def fuse_loops(block: Block) -> Block:
    stmts: list[Stmt] = []
    for stmt in _with_late_fills(block.stmts):
        if not (isinstance(stmt, Counted) and _fuse_into(stmts, stmt)):
            stmts.append(stmt)
    return changed(block, stmts=tuple(with_blocks(stmt, fuse_loops) for stmt in stmts))


def constant_fill(stmt: Stmt) -> Access | None:
    """The store, if the statement is only parallel loops around one store of a constant to a local array."""
    *loops, store = Block((stmt,)).walk()
    if not (loops and isinstance(store, Store) and all(isinstance(s, Parallel) and not s.reducers for s in loops)):
        return None
    plain = isinstance(store.value, Const) and store.guard is TRUE and not store.combine
    nested = all(isinstance(loop, Parallel) and len(loop.body.stmts) == 1 for loop in loops)
    return (
        Access(store.buffer, store.indices, store, tuple(loops))
        if plain and nested and store.buffer.role == "local"
        else None
    )


def _with_late_fills(original: Sequence[Stmt]) -> list[Stmt]:
    """Joins each fill to the first loop that needs it, before another can take it and so keep the array whole."""
    stmts = list(original)
    for fill in reversed(original):
        if isinstance(fill, Parallel) and fill in stmts and constant_fill(fill):
            user = next((stmt for stmt in stmts[stmts.index(fill) + 1 :] if depends(stmt, fill)), None)
            if isinstance(user, Parallel) and user.count is fill.count and (fused := _fused(fill, user)):
                stmts[stmts.index(user)] = fused
                stmts.remove(fill)
    return stmts


def depends(later: Stmt, earlier: Stmt) -> bool:
    return (later.may_hang and earlier.checks) or not (
        later.uses.isdisjoint(earlier.defines)
        and later.writes.isdisjoint(earlier.defines)
        and later.uses.isdisjoint(earlier.writes)
        and later.writes.isdisjoint(earlier.writes)
        and later.writes.isdisjoint(earlier.uses)
    )


def _fuse_into(stmts: list[Stmt], second: Counted) -> bool:
    for at in reversed(range(len(stmts))):
        first = stmts[at]
        if (
            not isinstance(first, Counted)
            or first.count is not second.count
            or not second.uses.isdisjoint(first.defines)
        ):
            continue
        before: list[Stmt] = []
        after: list[Stmt] = []
        for between in stmts[at + 1 :]:
            (after if any(depends(between, other) for other in (first, *after)) else before).append(between)
        if not any(depends(second, other) for other in after) and (fused := _fused(first, second)):
            stmts[at:] = [*before, fused, *after]
            return True
    return False


def _fused(first: Counted, second: Counted) -> Counted | None:
    host, guest = (first, second) if isinstance(second, Parallel) else (second, first)
    shared = (first.writes & (second.uses | second.writes)) | (second.writes & first.uses)
    if not isinstance(guest, Parallel) or (second.may_hang and first.checks):
        return None
    if not isinstance(host, Parallel):  # the guest gives up its freedom, which pays only if an array goes away
        stops = isinstance(host, Loop) and (host.can_stop or host.count is FOREVER)
        if guest.reducers or stops or not any(buffer.role == "local" for buffer in shared):
            return None
        if any(isinstance(each, Counted) and each.defines for each in guest.body.walk()):  # and was much of the work
            return None
        if isinstance(host, Scan) and any(not guest.writes.isdisjoint(expr.free) for expr in host.exprs):
            return None
        if guest is first and any(not guest.writes.isdisjoint(expr.free) for expr in host.exprs):
            return None
    for position in (host.index, host.count - 1 - host.index):
        body = substituted(guest.body, {guest.index: position})
        moved = Parallel(host.index, body)
        changing = changing_in(host) | changing_in(moved)
        ours, theirs = list(accesses(Block((host,)), shared)), list(accesses(Block((moved,)), shared))
        apart = list(accesses(Block((guest,)), shared))  # under the guest's own index, so in any other iteration
        if len(apart) != len(theirs):
            apart = theirs
        if all(
            _commute(a, b)
            or separates(host.index, [a.indices, b.indices], changing)
            or (c is not b and _disjoint(a, c))
            for a in ours
            for b, c in zip(theirs, apart, strict=True)
        ):
            return _joined(host, guest, body, guest_first=guest is first)
    return None


def _joined(host: Counted, guest: Parallel, body: Block, guest_first: bool) -> Counted:
    if guest_first:
        return replace(host, body=Block(body.stmts + host.body.stmts, host.body.yields))
    builder = Builder()
    builder.emit(*host.body.stmts)
    yields = tuple(value if body.writes.isdisjoint(value.free) else builder.pin(value) for value in host.body.yields)
    joined = Block((*builder.stmts, *body.stmts), yields + body.yields)
    if isinstance(host, Parallel):
        return replace(host, body=joined, reducers=host.reducers + guest.reducers, results=host.results + guest.results)
    return replace(host, body=joined)


def _commute(a: Access, b: Access) -> bool:
    if a.buffer is not b.buffer or not (a.store or b.store):
        return True
    return bool(a.store and b.store and a.store.combine and a.store.combine == b.store.combine)


def _disjoint(a: Access, b: Access) -> bool:
    return any(
        not any(isinstance(name, Buffer) and name.role != "input" for name in x.free | y.free)
        and (proves_nonnegative(x - y - 1) or proves_nonnegative(y - x - 1))
        for x, y in zip(a.indices, b.indices, strict=True)
    )


def split_loops(block: Block) -> Block:
    """Cuts a map where it changes from one slice of an array to another, so that no part needs the test."""

    def split(stmt: Stmt) -> Sequence[Stmt]:
        if not isinstance(stmt, Parallel) or stmt.reducers or any(inner.blocks for inner in stmt.body.stmts):
            return [stmt]
        tests = list(postorder(all_exprs(stmt.body), enter=lambda expr: stmt.index in expr.free))
        if period := next(_periods(stmt, tests), None):
            return [_by_residue(stmt, period)]
        if (width := next(_widths(stmt), None)) is not None:
            return [_by_rows(stmt, width)]
        if (cut := next(_cuts(stmt, tests), None)) is None:
            return [stmt]
        low, high = index_var(cut), index_var(stmt.count - cut)
        return [
            Parallel(index, substituted(stmt.body, {stmt.index: position}, fresh=True), span=stmt.span)
            for index, position in ((low, low), (high, high + cut))
        ]

    return map_stmts(block, split)


def _periods(loop: Parallel, exprs: list[Expr]) -> Iterator[int]:
    for side in [arg for expr in exprs if expr.op == "eq" for arg in expr.args if arg.op == "mod"]:
        position, by = side.args
        follows = position.dtype is int64 and isinstance(position - loop.index, Const)
        if follows and isinstance(by, Const) and 1 < by.value <= MAX_PERIOD:
            yield by.value


def _by_residue(loop: Parallel, period: int) -> Parallel:
    index = index_var(ceil_div(loop.count, period))
    positions = [index * period + residue for residue in range(period)]
    copies = [If(at < loop.count, substituted(loop.body, {loop.index: at}, fresh=True), Block()) for at in positions]
    return Parallel(index, Block(tuple(copies)), span=loop.span)


def _widths(loop: Parallel) -> Iterator[Expr]:
    """The lengths of the rows of a local array that the loop goes through as if it were flat."""
    for access in accesses(loop.body):
        for index in access.indices if access.buffer.role == "local" else ():
            if index.op == "mod" and index.args[0] is loop.index and index.args[1] in access.buffer.shape:
                rows, rest = polynomial.divide_exactly(loop.count, index.args[1])
                if rest is ZERO and rows.lo >= 0 and index.args[1].free.isdisjoint(changing_in(loop)):
                    yield index.args[1]


def _by_rows(loop: Parallel, width: Expr) -> Parallel:
    row, column = index_var(polynomial.divide_exactly(loop.count, width)[0]), index_var(width)
    digits = {loop.index // width: row, loop.index % width: column, loop.index: row * width + column}

    class ByDigits(Rewriter):
        def expr(self, expr: Expr) -> Expr:
            return super().expr(rewrite(expr, lambda each: each, digits))

    return Parallel(row, Block((Parallel(column, ByDigits().inside(loop.body), span=loop.span),)), span=loop.span)


def _cuts(loop: Parallel, exprs: list[Expr]) -> Iterator[Expr]:
    for expr in exprs:
        form = polynomial.affine(expr.args[0], loop.index) if expr.op == "nonnegative" else None
        if form and (is_const(form[0], 1) or is_const(form[0], -1)):
            cut = -form[1] if is_const(form[0], 1) else form[1] + 1
            parts = (cut, loop.count - cut)
            # A short edge is cheaper to test for than to make the rest of the loop unaligned.
            long = all(part.hi >= min(loop.count.hi / 8, 1 << 20) for part in parts)
            if long and cut.free.isdisjoint(changing_in(loop)) and all(map(proves_nonnegative, parts)):
                yield cut


def interchange_loops(block: Block) -> Block:
    """A sequential loop around a map goes inside it, if each iteration of the map keeps to its own elements."""

    def interchange(outer: Stmt) -> Sequence[Stmt]:
        if not isinstance(outer, Loop) or outer.carries or outer.can_stop or len(outer.body.stmts) != 1:
            return [outer]
        (inner,), changing = outer.body.stmts, changing_in(outer)
        if not isinstance(inner, Parallel) or inner.reducers or not inner.count.free.isdisjoint(changing):
            return [outer]
        found = list(accesses(inner.body, outer.writes))
        if not all(separates(inner.index, [a.indices for a in found if a.buffer is b], changing) for b in outer.writes):
            return [outer]
        return [replace(inner, body=Block((replace(outer, body=Block(inner.body.stmts, outer.body.yields)),)))]

    return map_stmts(block, interchange)


def sink_allocations(block: Block) -> Block:
    stmts = list(block.stmts)
    for alloc in [stmt for stmt in stmts if isinstance(stmt, Alloc)]:
        users = [at for at, stmt in enumerate(stmts) if alloc.buffer in stmt.uses or alloc.buffer in stmt.writes]
        escapes = any(alloc.buffer in value.free for value in block.yields)
        if len(users) == 1 and not escapes and (sunk := _sunk(alloc, stmts[users[0]])):
            stmts[users[0]] = sunk
            stmts.remove(alloc)
    return changed(block, stmts=tuple(with_blocks(stmt, sink_allocations) for stmt in stmts))


def _sunk(alloc: Alloc, user: Stmt) -> Stmt | None:
    buffer = alloc.buffer
    if any(buffer in expr.free for expr in user.exprs):
        return None
    if isinstance(user, If):
        used = [block for block in user.blocks if buffer in block.uses or buffer in block.writes]
        inside = with_blocks(user, lambda b: replace(b, stmts=(alloc, *b.stmts)) if b in used else b)
        return inside if len(used) == 1 else None
    if not isinstance(user, Counted):
        return None
    touched = [access.indices for access in accesses(user.body, {buffer})]
    changing = changing_in(user)
    for axis, positions in enumerate(zip(*touched, strict=True)):
        same = len(set(positions)) == 1 and positions[0].free & changing == {user.index}
        if same and separates(user.index, [positions[:1]], changing):
            part = replace(buffer, shape=_without(axis, buffer.shape))
            body = Reindexer(buffer, part, partial(_without, axis)).inside(user.body)
            return replace(user, body=replace(body, stmts=(replace(alloc, buffer=part), *body.stmts)))
    return None


def _without(axis: int, values: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return values[:axis] + values[axis + 1 :]
