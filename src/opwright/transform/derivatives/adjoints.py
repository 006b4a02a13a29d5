"""Reverse mode.

To reverse a block is to run its statements again, and then from the last to the first to undo each and apply its
adjoint. The adjoint of a loop or branch reverses its blocks in turn, so no value is kept longer than its own scope.
The reversed code takes over the original's names, and what is merely run again gets new ones.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from opwright import dtypes
from opwright.analysis.access import changing_in
from opwright.analysis.activity import Activity, Name, partials, reads_changing_memory
from opwright.ir.builder import Builder
from opwright.ir.expr import FALSE, ONE, Buffer, Expr, Load, Var, apply, cast, const, index_var, postorder
from opwright.ir.nodes import Alloc, Block, Check, Counted, Function, If, Let, Loop, Parallel, Scan, Stmt, Store
from opwright.ir.rewriter import Rewriter, map_stmts
from opwright.transform.derivatives import history
from opwright.transform.derivatives.overlap import all_overwrites, takes_effect
from opwright.transform.derivatives.scans import reverse_scan
from opwright.transform.derivatives.terms import Term, always_depends, merged, plus, zero_wins

Seeds = Iterable[tuple[Expr, Term | None]]


class _Copier(Rewriter):
    """Copies under new names, and takes the results of inner reductions from `known`."""

    def __init__(self, known: Mapping[Var, Expr]) -> None:
        super().__init__(fresh=True)
        self.known = known

    def stmt(self, stmt: Stmt) -> None:
        super().stmt(stmt)
        if isinstance(stmt, Parallel):
            self.mapping.update({var: self.expr(self.known[var]) for var in stmt.results if var in self.known})


class Adjoints(Builder):
    """Writes reversed code. `known` has cheaper expressions for the values of some variables."""

    def __init__(self, function: Function, activity: Activity, known: Mapping[Var, Expr]) -> None:
        super().__init__()
        self.function, self.activity, self.known = function, activity, known
        pairs = all_overwrites(function)
        self.erasing = {second for first, second in pairs if first.value in activity and not second.combine}
        accumulated = {stmt.buffer for stmt in function.body.walk() if isinstance(stmt, Store) and stmt.combine}
        self.rewritten = accumulated | {second.buffer for _, second in pairs}  # the others never need undoing
        self.buffers: dict[Buffer, Buffer] = {}  # the adjoint of each
        self.pending: dict[Expr, list[Term]] = defaultdict(list)  # adjoints not yet passed on, in the present block
        self.varying: set[Name] | None = None  # in the innermost loop
        self.doubts = 0  # how many of the statements around may skip their blocks
        self.born: dict[Buffer, int] = {}  # `doubts` where each buffer was allocated
        self.dense: set[Buffer] = set()  # those whose every element is known to be of use

    def emit(self, *stmts: Stmt) -> None:
        super().emit(*stmts)
        if self.varying is not None:
            self.varying.update(name for stmt in stmts for name in stmt.defines)

    def varies(self, expr: Expr) -> bool:
        return self.varying is None or not self.varying.isdisjoint(expr.free) or reads_changing_memory(expr)

    def add_adjoint(self, buffer: Buffer) -> Buffer:
        self.buffers[buffer] = self.alloc("d" + buffer.name, dtypes.computed_as(buffer.dtype), buffer.shape)
        self.born[buffer] = self.doubts
        return self.buffers[buffer]

    # Expressions

    def push(self, expr: Expr, term: Term | None) -> None:
        if term and term.guard is not FALSE and expr in self.activity:
            self.pending[expr].append(term)

    def take(self, expr: Expr) -> Term | None:
        return merged(self.pending.pop(expr)) if expr in self.pending else None

    def propagate(self, names: Set[Name] | None) -> None:
        """Passes adjoints down to loads and variables, through the expressions that depend on `names` or all."""

        def enter(expr: Expr) -> bool:
            return (
                not isinstance(expr, Var)
                and (names is None or not names.isdisjoint(expr.free))
                and expr in self.activity
            )

        for expr in reversed(list(postorder(list(self.pending), enter=enter))):
            term = self.take(expr)
            if term and isinstance(expr, Load):
                self.accumulate(expr, term)
            elif term:
                for at, (arg, factor) in enumerate(partials(expr)):
                    if arg.dtype is not expr.dtype:
                        self.push(arg, Term.of(cast(term.product, arg.dtype), term.guard, masked=term.masked))
                    elif expr.op == "chain" and at == 1:
                        self.push(arg, Term.of(zero_wins(term.product, factor), term.guard, masked=True))
                    elif arg in self.activity:
                        self.push(arg, term.times(factor, self.varies))
        for terms in self.pending.values():
            terms[:] = [replace(term, value=self.pin(term.value), guard=self.pin(term.guard)) for term in terms]

    def accumulate(self, load: Load, term: Term) -> None:
        buffer = load.buffer
        self.store(self.buffers[buffer], load.args, term.product, "add", term.guard)
        axes = [(index, size) for index, size in zip(load.args, buffer.shape, strict=True) if size is not ONE]
        whole = len(dict(axes)) == len(axes) and all(isinstance(i, Var) and i.extent is size for i, size in axes)
        if whole and not term.is_partial and self.born[buffer] == self.doubts:
            self.dense.add(buffer)

    # Blocks

    @contextmanager
    def within(self, stmt: Stmt, *varying: Var) -> Iterator[list[Stmt]]:
        """Collects the reversed code for a block of `stmt`."""
        outer = self.varying, self.doubts, self.span
        if isinstance(stmt, Counted):
            self.varying = {*changing_in(stmt), *varying}
        self.doubts += not self.always_runs(stmt)
        with self.nested() as stmts:
            yield stmts
        self.varying, self.doubts, self.span = outer

    def always_runs(self, stmt: Stmt) -> bool:
        """Whether only an empty tensor can keep its block from running."""
        return isinstance(stmt, Parallel | Scan) and stmt.count.free <= set(self.function.sizes)

    def reverse(self, stmts: Sequence[Stmt], seeds: Seeds, keep: Set[Buffer], hoist: bool = False) -> dict[Expr, Term]:
        """Reverses statements, given adjoints of values that follow them, and leaves `keep` as it was before them.

        Gives the adjoints of variables from outside, and with `hoist` of the expressions that do not vary in the loop.
        """
        outer, self.pending = self.pending, defaultdict(list)
        seeds = [(value, term) for value, term in seeds if term and value in self.activity]
        wanted = self.wanted_after(stmts, [value for value, _ in seeds])
        steps = []
        blank = {stmt.buffer for stmt in stmts if isinstance(stmt, Alloc)}  # not written yet
        for stmt, later in zip(stmts, wanted, strict=True):
            self.span = stmt.span
            steps.append(self.run(stmt, later, keep, blank))
            blank -= stmt.writes
            if stmt in self.activity:
                keep = keep | {name for name in stmt.uses if isinstance(name, Buffer)}
        for value, term in seeds:
            self.push(value, term)
        for stmt, step in reversed(list(zip(stmts, steps, strict=True))):
            self.span = stmt.span
            self.propagate(stmt.writes.union(stmt.defines))
            step()
        self.propagate(self.varying if hoist else None)
        left, self.pending = {expr: merged(terms) for expr, terms in self.pending.items()}, outer
        return left

    def wanted_after(self, stmts: Sequence[Stmt], values: Sequence[Expr]) -> list[frozenset[Name]]:
        """For each statement, what those after it read."""
        wanted = [frozenset[Name]().union(*[value.free for value in values])]
        for stmt in reversed(stmts):
            matters = stmt in self.activity or self.must_run(stmt, wanted[-1])
            wanted.append(wanted[-1] | stmt.uses if matters else wanted[-1])
        return wanted[-2::-1] if stmts else []

    def must_run(self, stmt: Stmt, wanted: Set[Name]) -> bool:
        if isinstance(stmt, Alloc) or not wanted.isdisjoint(stmt.defines) or not wanted.isdisjoint(stmt.writes):
            return True
        return stmt not in self.activity and any(isinstance(each, Check) for each in Block((stmt,)).walk())

    def run(self, stmt: Stmt, wanted: Set[Name], keep: Set[Buffer], blank: Set[Buffer]) -> Callable[[], None]:
        """Runs as much of a statement as is needed. The result emits its undoing and its adjoint."""
        active = stmt in self.activity
        if isinstance(stmt, Alloc):
            self.emit(stmt)
            if active:
                self.fill(self.add_adjoint(stmt.buffer), lambda _: -0.0)  # which a sum can drop, unlike 0.0
            return lambda: None
        unread = stmt.writes - wanted - stmt.uses
        restored = self.rewritten & (stmt.writes - unread) & (keep | stmt.uses if active else keep)
        if active and isinstance(stmt, Loop):
            copy = self.copy(stmt, unread)
            assert isinstance(copy, Loop)
            trips, rewind = history.run_rewindably(self, copy, restored, self.function)
            self.name_results(stmt, copy)
            return partial(self.reverse_loop, stmt, trips, rewind, keep)
        # Iterations that undo their own writes spoil the elements that they share.
        spoiled = active and any(history.is_racy(stmt, buffer) for buffer in restored & keep & stmt.uses)
        undo: Callable[[], None] = lambda: None  # noqa: E731
        if spoiled or self.must_run(stmt, wanted):
            copy = self.copy(stmt, unread)
            undo = history.run_undoably(self, copy, restored - blank, self.function)
            self.name_results(stmt, copy)

        def step() -> None:
            undo()
            if active:
                self.adjoint(stmt, keep)
            if spoiled:
                undo()

        return step

    def copy(self, stmt: Stmt, unread: Set[Buffer]) -> Stmt:
        """A statement under new names, without its stores to `unread`."""
        block = Block((_Copier(self.known).copy(stmt),))
        return map_stmts(block, lambda each: [] if isinstance(each, Store) and each.buffer in unread else [each]).stmts[
            0
        ]

    def name_results(self, stmt: Stmt, copy: Stmt) -> None:
        for var, value in zip(stmt.defines, copy.defines, strict=True):
            assert isinstance(var, Var)
            assert isinstance(value, Var)
            self.define(var, value)

    def define(self, var: Var, value: Expr) -> None:
        self.emit(Let(var, self.known.get(var, value), span=self.span))

    # Statements

    def adjoint(self, stmt: Stmt, keep: Set[Buffer]) -> None:
        match stmt:
            case Let():
                self.push(stmt.value, self.take(stmt.var))
            case Store():
                self.reverse_store(stmt)
            case If():
                self.reverse_branch(stmt, keep)
            case Parallel():
                self.reverse_parallel(stmt, keep)
            case Scan():
                reverse_scan(self, stmt, keep)

    def reverse_store(self, store: Store) -> None:
        assert store.combine in (None, "add") or store.value not in self.activity, (
            "other accumulations become sums first"
        )
        adjoint = self.buffers[store.buffer]
        if store.value in self.activity:
            masked = store.buffer not in self.dense
            self.push(store.value, Term.of(self.pin(adjoint[store.indices], "g"), takes_effect(store), masked=masked))
        if store in self.erasing:
            self.emit(replace(store, buffer=adjoint, value=const(0, adjoint.dtype)))
            self.dense.discard(store.buffer)

    def reverse_branch(self, branch: If, keep: Set[Buffer]) -> None:
        seeds = [self.take(result) for result in branch.results]
        sides = []
        for block in branch.blocks:
            with self.within(branch) as stmts:
                sides.append((stmts, self.reverse(block.stmts, zip(block.yields, seeds, strict=True), keep)))
        outside = list(dict.fromkeys(var for _, found in sides for var in found))
        then, otherwise = (
            Block(tuple(stmts), tuple(_total(found.get(var), var) for var in outside)) for stmts, found in sides
        )
        results = tuple(Var("g", var.dtype) for var in outside)
        self.emit(If(branch.condition, then, otherwise, results, span=branch.span))
        for var, result in zip(outside, results, strict=True):
            self.push(var, Term.of(result, masked=any(var not in found or found[var].is_partial for _, found in sides)))

    def reverse_parallel(self, loop: Parallel, keep: Set[Buffer]) -> None:
        seeds = [term and term.invariant() for term in map(self.take, loop.results)]
        assert all(reducer == "add" for reducer, seed in zip(loop.reducers, seeds, strict=True) if seed)
        seeds = [seed and replace(seed, scale=self.pin(seed.scale)) for seed in seeds]
        with self.within(loop) as stmts:
            found = self.reverse(loop.body.stmts, zip(loop.body.yields, seeds, strict=True), keep, hoist=True)
        self.emit_summing(loop, stmts, found)

    def emit_summing(self, loop: Counted, stmts: Sequence[Stmt], found: Mapping[Expr, Term]) -> None:
        """Emits a parallel loop that sums the adjoints that its iterations give to values from outside."""
        totals = tuple(Var("total", expr.dtype) for expr in found)
        body = Block(tuple(stmts), tuple(term.unscaled for term in found.values()))
        self.emit(Parallel(loop.index, body, tuple("add" for _ in totals), totals, span=loop.span))
        self.push_totals(loop, found, totals)

    def push_totals(self, loop: Counted, found: Mapping[Expr, Term], totals: Sequence[Expr]) -> None:
        """Passes on the adjoints that a loop's iterations have summed without their scales."""
        for (expr, term), total in zip(found.items(), totals, strict=True):
            self.push(
                expr, Term.of(apply("chain", total, term.scale), masked=term.is_partial or not self.always_runs(loop))
            )

    def reverse_loop(self, loop: Loop, trips: Expr, rewind: history.Rewind, keep: Set[Buffer]) -> None:
        step = index_var(trips, "t")
        carries, inits, seeds, first_values = [], [], [], []
        for carry, init, update, result in zip(loop.carries, loop.inits, loop.updates, loop.results, strict=True):
            if carry in self.activity:
                last = self.take(result)
                masked = not last or last.is_partial or not always_depends(update, carry)
                carries.append(Var("g", carry.dtype))
                inits.append(_total(last, carry))
                seeds.append((update, Term.of(carries[-1], masked=masked)))
                first_values.append((init, masked))
        with self.within(loop, step, *carries) as stmts:
            position, values = rewind(step)
            for var, value in zip(loop.binds, (position, *values), strict=True):
                self.define(var, value)
            found = self.reverse(loop.body.stmts, seeds, keep | (loop.writes & loop.uses), hoist=True)
        updates = [_total(found.pop(carry, None), carry) for carry in loop.carries if carry in self.activity]
        for expr, term in found.items():
            carries.append(Var("total", expr.dtype))
            inits.append(const(0, expr.dtype))
            updates.append(plus(carries[-1], term.unscaled))
        results = tuple(carry.fresh() for carry in carries)
        self.emit(
            Loop(step, Block(tuple(stmts), (*updates, FALSE)), tuple(carries), tuple(inits), results, span=loop.span)
        )
        for (init, masked), result in zip(first_values, results, strict=False):
            self.push(init, Term.of(result, masked=masked))
        self.push_totals(loop, found, results[len(first_values) :])


def _total(term: Term | None, of: Expr) -> Expr:
    return term.total if term else const(0, of.dtype)
