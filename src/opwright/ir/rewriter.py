"""The base of passes that rebuild statements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from opwright.ir.builder import Builder
from opwright.ir.expr import Buffer, Expr, Load, Var, index_var, load, rewrite, substitute
from opwright.ir.nodes import Alloc, Block, Check, Counted, If, Let, Loop, Parallel, Scan, Stmt, Store

Node = TypeVar("Node", bound=Stmt | Block)


class Rewriter(Builder):
    """Copies statements into itself, replacing variables and buffers as `mapping` says.

    With `fresh`, all that the copy defines is new, so it may stand beside the original. Otherwise a name is kept unless
    its extent or shape changes. Passes override `expr`, `stmt` or `inside`.
    """

    def __init__(self, mapping: Mapping[Any, Any] | None = None, *, fresh: bool = False) -> None:
        super().__init__()
        self.mapping: dict[Any, Any] = dict(mapping or {})
        self.fresh = fresh

    def expr(self, expr: Expr) -> Expr:
        return substitute(expr, self.mapping) if self.mapping else expr

    def exprs(self, exprs: Iterable[Expr]) -> tuple[Expr, ...]:
        return tuple([self.expr(expr) for expr in exprs])

    def buffer(self, buffer: Buffer) -> Buffer:
        found: Buffer = self.mapping.get(buffer, buffer)
        return found

    def bind(self, old: Var) -> Var:
        extent = None if old.extent is None else self.expr(old.extent)
        if extent is not None and extent is not old.extent:
            new = index_var(extent, old.name)
        elif self.fresh:
            new = old.fresh()
        else:
            self.mapping.pop(old, None)
            return old
        self.mapping[old] = new
        return new

    def bind_all(self, variables: Iterable[Var]) -> tuple[Var, ...]:
        return tuple([self.bind(var) for var in variables])

    def inline(self, block: Block) -> tuple[Expr, ...]:
        """Rewrites the statements into the current block, and gives the values yielded."""
        for stmt in block.stmts:
            self.stmt(stmt)
        return self.exprs(block.yields)

    def inside(self, block: Block, owner: Stmt | None = None) -> Block:
        """Rewrites a block of the statement `owner`."""
        return self.block(lambda: self.inline(block))

    def stmt(self, stmt: Stmt) -> None:
        self.emit(self.copy(stmt))

    def copy(self, stmt: Stmt) -> Stmt:
        changes: dict[str, Any] = {}
        match stmt:
            case Let():
                changes = {"value": self.expr(stmt.value), "var": self.bind(stmt.var)}
            case Alloc(buffer=old):
                shape = self.exprs(old.shape)
                self.mapping.pop(old, None)
                if self.fresh or shape != old.shape:
                    self.mapping[old] = replace(old, shape=shape)
                changes = {"buffer": self.buffer(old)}
            case Store():
                changes = {"buffer": self.buffer(stmt.buffer), "indices": self.exprs(stmt.indices)}
                changes |= {"value": self.expr(stmt.value), "guard": self.expr(stmt.guard)}
            case Check():
                changes = {"condition": self.expr(stmt.condition)}
            case If():
                changes = {"condition": self.expr(stmt.condition), "then": self.inside(stmt.then, stmt)}
                changes |= {"otherwise": self.inside(stmt.otherwise, stmt)}
            case Loop():
                changes = {"inits": self.exprs(stmt.inits), "index": self.bind(stmt.index)}
                changes |= {"carries": self.bind_all(stmt.carries), "body": self.inside(stmt.body, stmt)}
            case Scan():
                changes = {name: self.bind_all(getattr(stmt, name)) for name in ("earlier", "later", "prefixes")}
                changes |= {"index": self.bind(stmt.index), "elements": self.exprs(stmt.elements)}
                changes |= {"combined": self.exprs(stmt.combined), "body": self.inside(stmt.body, stmt)}
            case Counted():
                changes = {"index": self.bind(stmt.index), "body": self.inside(stmt.body, stmt)}
        if isinstance(stmt, If | Loop | Parallel):
            changes["results"] = self.bind_all(stmt.results)
        return changed(stmt, **changes)


class Reindexer(Rewriter):
    """Sends the accesses of one buffer to another, at the indices that `place` gives."""

    def __init__(self, old: Buffer, new: Buffer, place: Callable[[tuple[Expr, ...]], Sequence[Expr]]) -> None:
        super().__init__()
        self.old, self.new, self.place = old, new, place

    def expr(self, expr: Expr) -> Expr:
        expr = super().expr(expr)
        return rewrite(expr, self._redirect) if self.old in expr.free else expr

    def _redirect(self, expr: Expr) -> Expr:
        return load(self.new, self.place(expr.args)) if isinstance(expr, Load) and expr.buffer is self.old else expr

    def stmt(self, stmt: Stmt) -> None:
        new = self.copy(stmt)
        if isinstance(new, Store) and new.buffer is self.old:
            new = replace(new, buffer=self.new, indices=tuple(self.place(new.indices)))
        elif isinstance(new, Alloc) and new.buffer is self.old:
            new = replace(new, buffer=self.new)
        self.emit(new)


class Replacer(Rewriter):
    """Replaces whole expressions."""

    def __init__(self, replacements: dict[Expr, Expr]) -> None:
        super().__init__()
        self.replacements = replacements

    def expr(self, expr: Expr) -> Expr:
        return super().expr(rewrite(expr, lambda each: each, self.replacements))


def changed(stmt: Node, **changes: Any) -> Node:
    """`replace`, but the same object if nothing differs, so that a pass can tell whether it did anything."""

    def same(a: Any, b: Any) -> bool:
        return (a.stmts, a.yields) == (b.stmts, b.yields) if isinstance(a, Block) else bool(a == b)

    return (
        stmt if all(same(getattr(stmt, name), value) for name, value in changes.items()) else replace(stmt, **changes)
    )


def substituted(block: Block, mapping: Mapping[Any, Any], *, fresh: bool = False) -> Block:
    return Rewriter(mapping, fresh=fresh).inside(block)


def with_blocks(stmt: Stmt, change: Callable[[Block], Block]) -> Stmt:
    """`stmt` with each of its blocks passed through `change`."""
    result: Stmt = stmt
    if isinstance(stmt, If):
        result = changed(stmt, then=change(stmt.then), otherwise=change(stmt.otherwise))
    elif isinstance(stmt, Counted):
        result = changed(stmt, body=change(stmt.body))
    return result


def map_stmts(block: Block, change: Callable[[Stmt], Sequence[Stmt]]) -> Block:
    """Replaces each statement, inner ones first."""
    stmts = [new for stmt in block.stmts for new in change(with_blocks(stmt, lambda b: map_stmts(b, change)))]
    return changed(block, stmts=tuple(stmts))


def map_blocks(block: Block, change: Callable[[Block], Block]) -> Block:
    """Replaces each block, inner ones first."""
    stmts = tuple(with_blocks(stmt, lambda b: map_blocks(b, change)) for stmt in block.stmts)
    return change(changed(block, stmts=stmts))
