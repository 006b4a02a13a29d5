"""Branches, sequential loops and checks. Where lanes disagree, each side runs under a mask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from opwright.analysis.access import changing_in, loads
from opwright.analysis.cost import code_size
from opwright.analysis.facts import Facts
from opwright.codegen.memory import Memory
from opwright.codegen.scopes import Slot
from opwright.dtypes import int32, int64
from opwright.ir.expr import FALSE, TRUE, ZERO, Buffer, Expr, Var, const, index_var, maximum, minimum, select
from opwright.ir.nodes import FOREVER, Block, Check, If, Let, Loop, Site, Stmt, Store
from opwright.schedule.lanes import MAX_STRIDE

NO_FAILURE = const((1 << 31) - 1, int32)
TINY = 8  # instructions, up to which a loop that only reads is unrolled twice as far
UNROLL, UNROLLED_SIZE = 4, 60  # on a GPU, for loads in flight and fewer tests of the counter


class Control(Memory):
    sites: list[Site]
    failure: Slot | None = None  # the first site that failed in this thread
    loop_depth = 0

    def run(self, block: Block) -> tuple[Expr, ...]:
        done = 0
        while done < len(block.stmts):
            if not (count := self.store_interleaved(block.stmts[done : done + MAX_STRIDE])):
                self.stmt(block.stmts[done])
            done += count or 1
        return block.yields

    def stmt(self, stmt: Stmt) -> None:
        match stmt:
            case Let():
                self.bind(stmt.var, stmt.value)
            case Store():
                self.store(stmt)
            case Check():
                self.check(stmt)
            case If():
                self.branch(stmt)
            case Loop():
                diverges = self.lanes_of(stmt.count, stmt.stop) > 1
                (self.divergent_loop if diverges else self.uniform_loop)(stmt)
            case _:
                raise NotImplementedError(type(stmt).__name__)

    def check(self, check: Check) -> None:
        assert self.failure is not None
        if check.site not in self.sites:
            self.sites.append(check.site)
        failed = self.any(self.mask & ~check.condition)
        number = select(failed, self.sites.index(check.site), NO_FAILURE)
        self.assign([self.failure], [minimum(self.current(self.failure), number)])

    def has_failed(self) -> Expr:
        return FALSE if self.failure is None else self.current(self.failure) < NO_FAILURE

    @contextmanager
    def under(self, mask: Expr) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        with self.scope():
            yield
        self.mask = outer

    def bind_all(self, variables: Sequence[Var], slots: Sequence[Slot]) -> None:
        for var, slot in zip(variables, slots, strict=True):
            self.bind(var, self.current(slot))

    def branch(self, stmt: If) -> None:
        slots = [self.slot(result) for result in stmt.results]
        condition = self.pinned(stmt.condition)
        if self.lanes_of(condition) == 1:
            with self.skippable() as end:
                with self.when(condition):
                    self.assign(slots, self.run(stmt.then))
                    self.leave_unless("false", end)
                with self.scope():
                    self.assign(slots, self.run(stmt.otherwise))
        else:
            for block, holds in ((stmt.then, condition), (stmt.otherwise, ~condition)):
                if block.stmts or block.yields:
                    with self.when(self.mask & holds), self.under(self.mask & holds):
                        values = zip(self.run(block), slots, strict=True)
                        self.assign(slots, [select(holds, value, self.current(slot)) for value, slot in values])
        self.bind_all(stmt.results, slots)

    @contextmanager
    def repeating(self, writes: frozenset[Buffer]) -> Iterator[str]:
        """Repeats what is written inside, until it leaves for the label given."""
        again, end = self.new_name("again"), self.new_name("end")
        self.forget(writes)
        self.jump(again)
        self.start(again)
        self.loop_depth += 1
        with self.scope():
            yield end
        self.loop_depth -= 1
        self.jump(again)
        self.start(end)

    @contextmanager
    def counting(
        self, count: Expr, body: Block | None = None, start: Expr = ZERO, step: Expr | int = 1
    ) -> Iterator[Var]:
        """A loop over `range(start, count, step)`."""
        count, most = self.pinned(count), step.hi if isinstance(step, Expr) else step
        counter = self.slot(Var("", int64, (0, max(count.hi + most, start.hi))), start, 1)
        with self.repeating(body.writes if body else frozenset()) as end:
            position, index = self.current(counter), index_var(count)
            self.leave_unless(self.get(position < count), end)
            self.bind(index, position)
            yield index
            self.assign([counter], [position + step])

    def stop_of(self, loop: Loop) -> Expr:
        return loop.stop | self.has_failed() if loop.count is FOREVER else loop.stop

    def uniform_loop(self, loop: Loop) -> None:
        count = self.pinned(maximum(loop.count, 0))
        slots = [self.slot(carry, init) for carry, init in zip(loop.carries, loop.inits, strict=True)]
        counter = self.slot(Var("", int64, (0, count.hi)), ZERO, 1)
        is_short = not any(stmt.blocks for stmt in loop.body.stmts) and code_size(loop.body) <= UNROLLED_SIZE
        unrolls = self.on_gpu and is_short and loop.count is not FOREVER and count.hi > 2 * UNROLL
        only_waits = not loop.can_stop and not loop.writes and count.hi >= 8 * UNROLL and code_size(loop.body) <= TINY
        with self.when(count > 0), self.skippable() as stopped:
            self.hoist(loop)
            for copies in (UNROLL * (1 + only_waits), 1) if unrolls else (1,):
                with self.repeating(loop.writes) as end:
                    first = self.current(counter)
                    if loop.count is not FOREVER:
                        self.leave_unless(self.get(first < count - (copies - 1)), end)
                    for copy in range(copies):
                        with self.scope():
                            self.bind(loop.index, first + copy)
                            self.trip(loop, slots, stopped)
                    self.assign([counter], [first + copies])
        self.bind_all(loop.results, slots)

    def hoist(self, loop: Loop) -> None:
        """Loads what no trip changes before the first, which LLVM cannot do for a load that follows an exit."""
        if loop.can_stop and self.lanes_of(loop.count) == 1:
            exprs = [*loop.body.yields, *[expr for stmt in loop.body.stmts for expr in stmt.exprs]]
            for load in loads(exprs):
                if load.free.isdisjoint(changing_in(loop)):
                    self.get(load)

    def trip(self, loop: Loop, slots: list[Slot], stopped: str) -> None:
        self.bind_all(loop.carries, slots)
        self.run(loop.body)
        if (stop := self.stop_of(loop)) is not FALSE:
            with self.when(stop):
                self.assign(slots, _assuming(loop.stop, loop.updates))
                self.leave_unless("false", stopped)
        self.assign(slots, _assuming(~loop.stop, loop.updates))

    def divergent_loop(self, loop: Loop) -> None:
        """Lanes that have stopped go on computing values that nobody reads, having set their results aside."""
        count = self.pinned(loop.count)
        slots = [self.slot(carry, init) for carry, init in zip(loop.carries, loop.inits, strict=True)]
        results = [self.slot(result, init) for result, init in zip(loop.results, loop.inits, strict=True)]
        running = self.slot(Var("", TRUE.dtype), self.mask & (count > 0), self.lanes)
        with self.when(self.current(running)):
            self.hoist(loop)
            self.diverge(loop, count, slots, results, running)
        self.bind_all(loop.results, results)

    def diverge(self, loop: Loop, count: Expr, slots: list[Slot], results: list[Slot], running: Slot) -> None:
        counter = self.slot(loop.index, ZERO, 1)

        def finish(lanes: Expr, values: Sequence[Expr]) -> None:
            pairs = zip(values, results, strict=True)
            self.assign(results, [select(lanes, value, self.current(result)) for value, result in pairs])

        with self.repeating(loop.writes) as end:
            live, index = self.current(running), self.current(counter)
            self.bind(loop.index, index)
            self.bind_all(loop.carries, slots)
            with self.under(live):
                self.run(loop.body)
                stop, last = self.stop_of(loop), FALSE if loop.count is FOREVER else index >= count - 1
                early = self.pinned(stop) if self.lanes_of(last) == 1 else self.pinned(stop | last)
                self.assign([*slots, counter], [*_assuming(~loop.stop, loop.updates), index + 1])
                with self.when(live & early):  # most trips end no lane
                    finish(live & early, _assuming(stop, loop.updates) if self.lanes_of(last) == 1 else loop.updates)
                    self.assign([running], [live & ~early])
                    self.leave_unless(self.get(self.any(live & ~early)), end)
                if last is not FALSE and self.lanes_of(last) == 1:
                    with self.when(last):
                        finish(self.current(running), [self.current(slot) for slot in slots])
                        self.leave_unless("false", end)


def _assuming(condition: Expr, exprs: Sequence[Expr]) -> list[Expr]:
    facts = Facts().assuming(condition)
    return [facts.simplify(expr) for expr in exprs]
