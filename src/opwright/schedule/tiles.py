"""Runs a product in tiles. A thread keeps a tile's totals in registers, so each load serves a row or column of them.

The last tile of an axis moves back to end where the axis does. It repeats some of its neighbour's work and stores the
same bits, so no tile needs a mask.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opwright.analysis.access import loads
from opwright.analysis.cost import code_size, estimate, work
from opwright.ir import polynomial
from opwright.ir.expr import (
    FALSE,
    ZERO,
    Buffer,
    Expr,
    Var,
    all_of,
    ceil_div,
    const,
    equal,
    index_var,
    maximum,
    minimum,
    postorder,
)
from opwright.ir.nodes import Block, Check, If, Let, Loop, Parallel, Stmt, Store
from opwright.ir.plan import Target
from opwright.ir.rewriter import Replacer, substituted
from opwright.schedule.geometry import vector_bytes
from opwright.schedule.lanes import Nest, stride
from opwright.schedule.nests import next_power_of_two
from opwright.schedule.nodes import Flat, Lanes, read
from opwright.schedule.products import LEAST_TERMS, as_one_loop, count_of, fewest, sides, terms_of, untested
from opwright.schedule.reducers import as_plain_loop, part_of
from opwright.schedule.specialise import capacity, local

DOWN, ACROSS = 16, 8  # tiles that run together, and share what is in the nearest cache. On a CPU, one across.
STEP = 8  # terms whose loads a GPU's thread has in flight together; half that in a large tile
TILES_PER_UNIT = {True: 384, False: 32}  # that keep a multiprocessor busy, or a CPU's thread
SHALLOW, DEEP = 64, {True: 2048, False: 512}  # terms in a part of a sum, on a GPU and on a CPU
SHALLOWEST = 16  # where a GPU would stand idle
COPY_COST = 16  # terms that take as long as moving one element across its rows
LONG_ROW = 256  # elements, past which the starts of rows crowd each other out of a CPU's caches
SHORT_ENDING = 120  # instructions after the sum that are worth repeating for each row of a tile


class Tiler:
    """For a nest whose body is a product and then what uses it. `scratch` gathers the arrays that its nests need."""

    def __init__(self, nest: Nest, at: int, loop: Parallel | Loop, row: Var, column: Var, target: Target) -> None:
        self.grid, self.loop, self.row, self.column, self.on_gpu = nest.grid, loop, row, column, target.is_gpu
        self.checks, self.after = nest.body.stmts[:at], Block(nest.body.stmts[at + 1 :])
        self.others = [index for index in nest.grid if index is not row and index is not column]
        self.scratch: list[Flat] = []
        size, totals = max(result.dtype.itemsize for result in loop.results), len(set(terms_of(loop)))
        outputs, wanted = math.prod(map(_likely, nest.counts)), target.units * TILES_PER_UNIT[self.on_gpu]
        most_parts = max(_likely(loop.count) // SHALLOW, 1) if isinstance(loop, Parallel) else 1
        if self.on_gpu:
            scale = 2 if outputs * most_parts >= 24 * wanted else 1
            self.step, most_parts = STEP // scale, most_parts * (SHALLOW // SHALLOWEST if most_parts > 1 else 1)
            self.width = math.gcd(polynomial.divisor(count_of(column)), 16 // size)
            self.rows, self.vectors = 4 * scale // next_power_of_two(totals), 16 * scale // size // self.width
        else:
            self.width = min(2 * vector_bytes(target) // size, next_power_of_two(fewest(column) + 1) // 2)
            self.rows, self.vectors, self.step = (8 if vector_bytes(target) == 64 else 6) // totals, 1, 1
        self.parts = min(wanted * self.rows * self.vectors * self.width // outputs, most_parts)
        # A row is a `line` of the tile that is so far `down`, and a column a `lane` of the vector so far `across`.
        self.down, self.line = index_var(ceil_div(count_of(row), self.rows)), index_var(const(self.rows))
        self.across, self.lane = index_var(ceil_div(count_of(column), self.width)), index_var(const(self.width))
        self.places = {
            row: _moved_back(self.down, self.rows, count_of(row)) + self.line,
            column: _moved_back(self.across, self.width, count_of(column)) + self.lane,
        }

    @staticmethod
    def of(nest: Nest, known: frozenset[Var], target: Target) -> Tiler | None:
        stmts = nest.body.stmts
        at = next((at for at, stmt in enumerate(stmts) if not isinstance(stmt, Check)), 0)
        loop = as_one_loop(stmts[at], known) if len(nest.grid) > 1 and stmts else None
        if loop is None or not (terms := terms_of(loop)) or not loop.uses.isdisjoint(nest.body.writes):
            return None
        pairs = sides(terms, nest.grid, [loop.index], LEAST_TERMS * target.units, {})
        tilers = [Tiler(nest, at, loop, *pair, target) for pair in pairs]
        return min([tiler for tiler in tilers if tiler.copying() <= 1], key=Tiler.copying, default=None)

    def operands(self, terms: Sequence[Expr], side: Var, other: Var, for_cache: bool) -> list[Expr]:
        """The largest parts of the terms that change along one side alone, and had better be copied first."""
        index, found = self.loop.index, []

        def goes_on(expr: Expr) -> bool:
            is_operand = expr.dtype.is_float and expr.free.isdisjoint([other, *self.loop.binds[1:]])
            if is_operand and {side, index} <= expr.free:
                addresses = [load.args[0] for load in loads([expr]) if {side, index} <= load.free]
                runs = all(stride(address, side, {side}) == 1 for address in addresses)
                crowds = for_cache and estimate(count_of(side)) > LONG_ROW and _likely(count_of(other)) > LONG_ROW // 2
                if work([expr], {index}) > 3 or (crowds if runs else side is self.column):
                    found.append(expr)
            return not is_operand

        list(postorder(terms, enter=goes_on))
        return found

    def copying(self) -> float:
        """The time spent on moving elements across rows, as a share of that of the terms."""
        stores = [s for s in self.after.walk() if isinstance(s, Store) and self.row in s.indices[0].free]
        scattered = sum(stride(store.indices[0], self.column, {self.column}) not in (0, 1) for store in stores)
        packed = self.operands(terms_of(self.loop), self.column, self.row, for_cache=False)
        uses = [math.prod(_likely(count_of(axis)) for axis in self.grid if axis not in each.free) for each in packed]
        return COPY_COST * (1 / min(uses, default=math.inf) + scattered / estimate(self.loop.count))

    def array(self, name: str, like: Expr, axes: Sequence[Var]) -> tuple[Flat, Expr]:
        self.scratch.append(local(name, Buffer(name, like.dtype, ()), capacity([*map(count_of, axes)])))
        address: Expr = ZERO
        for axis in axes:
            address = address * count_of(axis) + axis
        return self.scratch[-1], address

    def nests(self) -> Iterator[tuple[Nest, bool]]:
        """Each nest, and whether it is the one in tiles."""
        loop, index, packed = self.loop, self.loop.index, dict[Expr, Expr]()
        quick = loop.body.yields
        if isinstance(loop, Parallel) and set(loop.reducers) == {"add"}:
            quick = tuple(map(untested, quick))
        for side, other in ((self.column, self.row), (self.row, self.column)):
            for operand in self.operands(quick, side, other, for_cache=not self.on_gpu):
                axes = [axis for axis in self.others if axis in operand.free]
                if self.on_gpu:
                    axes, value = [*axes, *((index, side) if side is self.column else (side, index))], operand
                else:  # what a tile reads is in one piece
                    axes += (self.across, index, self.lane) if side is self.column else (self.down, self.line, index)
                    value = Replacer({side: self.places[side]}).expr(operand)
                buffer, at = self.array("packed", operand, axes)
                yield Nest(tuple(axes), Block((Store(buffer, (at,), value),))), False
                packed[operand] = read(buffer, at)
        loops = [replace(loop, body=Block((), Replacer(packed).exprs(quick)))]
        loops += [loop] * (quick != loop.body.yields)
        chunks = self.chunks()
        if not chunks and self.can_repeat_ending():
            yield self.in_tiles(self.others, loops, Block((*self.checks, *self.after.stmts))), True
            return
        for chunk in chunks:
            grain = math.gcd(polynomial.divisor(loop.count), self.step)
            depth = self.step * ceil_div(loop.count, self.step * maximum(count_of(chunk), 1))
            count = grain * maximum(minimum(loop.count // grain - chunk * (depth // grain), depth // grain), 0)
            parts = [part_of(each, chunk * depth, count) for each in loops if isinstance(each, Parallel)]
            loops = [replace(part, results=loop.results) for part in parts]
        places = [self.array("partial", r, [*chunks, *self.others, self.row, self.column]) for r in loop.results]
        stores = [Store(buffer, (at,), result) for (buffer, at), result in zip(places, loop.results, strict=True)]
        yield self.in_tiles([*self.others, *chunks], loops, Block(tuple(stores))), True
        totals = tuple(read(*place) for place in places)
        merging: list[Stmt] = [replace(loop, index=chunk, body=Block((), totals)) for chunk in chunks]
        merging = merging or [Let(*pair) for pair in zip(loop.results, totals, strict=True)]
        yield Nest(self.grid, Block((*self.checks, *merging, *self.after.stmts))), False

    def chunks(self) -> list[Var]:
        """The parts of the sum, if it is cut: to keep threads busy, operands near, and rounding errors small."""
        count, shorter = self.loop.count, min(estimate(count_of(side)) for side in (self.row, self.column))
        deep = max(DEEP[self.on_gpu], min(2 * shorter, 4096))  # so the parts take less memory than the operands
        if isinstance(self.loop, Loop) or (self.parts < 3 and count.hi <= deep):
            return []
        return [
            index_var(maximum(ceil_div(count, deep), maximum(minimum(count // SHALLOWEST, self.parts), 1)), "chunk")
        ]

    def can_repeat_ending(self) -> bool:
        """Whether it only sets elements, in places that the totals do not decide."""
        after, totals = self.after, self.after.defines.union(self.loop.results)
        stores = [stmt for stmt in after.stmts if isinstance(stmt, Store) and not stmt.combine]
        fixed = all(expr.free.isdisjoint(totals) for store in stores for expr in (*store.indices, store.guard))
        plain = all(s in stores or isinstance(s, Let) for s in after.stmts) and after.uses.isdisjoint(after.writes)
        return fixed and plain and code_size(after) <= SHORT_ENDING

    def in_tiles(self, outer: list[Var], loops: Sequence[Parallel | Loop], after: Block) -> Nest:
        """If there is a second loop, it gives the right totals where the first gives NaN."""
        tall, wide = count_of(self.down), count_of(self.across)
        down = min(DOWN, estimate(tall))
        across = min(ACROSS, -(-estimate(wide) // self.vectors)) if self.on_gpu else 1
        counts = ceil_div(tall, down), ceil_div(wide, self.vectors * across), const(down), const(across)
        grid = band, block, tile, place = tuple(index_var(count, "tile") for count in counts)
        top, left = band * down + tile, block * self.vectors * across + place
        lanes = index_var(const(self.vectors * self.width), "lane")
        vector = minimum(left + lanes // self.width * across, wide - 1)

        def placed(*stmts: Stmt) -> Block:
            tiles = {self.down: top, self.across: vector, self.lane: lanes % self.width}
            return substituted(substituted(Block(stmts), self.places), tiles, fresh=True)

        line = placed(as_plain_loop(loops[0]), *after.stmts)
        lines = [substituted(line, {self.line: const(row)}, fresh=True).stmts for row in range(self.rows)]
        jammed = _jammed([loop for loop, *_ in lines if isinstance(loop, Loop)], self.step)
        stmts = (*jammed, *[stmt for _, *ending in lines for stmt in ending])
        spread = Lanes(lanes, Block(stmts), width=self.width, tiles=self.vectors)
        body: tuple[Stmt, ...] = (spread,)
        if len(loops) > 1:
            failed, (first,) = Var("failed", FALSE.dtype), substituted(Block((loops[0],)), {}, fresh=True).stmts
            again = Parallel(lanes, placed(first, If(_any_nan(first), Block((loops[1], *after.stmts)), Block())))
            spread = replace(spread, body=Block(stmts, (_any_nan(jammed[-1]),)), reducers=("or",), results=(failed,))
            body = (
                spread,
                If(failed, Block((Parallel(self.line, substituted(Block((again,)), {}, fresh=True)),)), Block()),
            )
        return Nest((*outer, *grid), Block((If((top < tall) & (left < wide), Block(body), Block()),)))


def _any_nan(loop: Stmt) -> Expr:
    return ~all_of(equal(total, total) for total in loop.defines if isinstance(total, Var))


def _likely(count: Expr) -> int:
    return max(math.isqrt(estimate(count) * max(count.lo, estimate(count) // 16)), 1)


def _moved_back(tile: Expr, span: int, count: Expr) -> Expr:
    grain = math.gcd(polynomial.divisor(count), span)  # in this form, the result shows its alignment
    return grain * minimum(tile * (span // grain), (count - span) // grain)


def _jammed(loops: Sequence[Loop], step: int) -> list[Loop]:
    """The loops as one that takes `step` terms at a time, and one for the terms left over."""
    count, parts = loops[0].count, list[Loop]()
    carries = tuple(carry for loop in loops for carry in loop.carries)
    inits = tuple(init for loop in loops for init in loop.inits)
    updates = Block((), tuple(update for loop in loops for update in loop.updates))
    for trips, start, terms in ((count // step, ZERO, step), (count % step, count // step * step, 1)):
        if trips is not ZERO:
            index, own = index_var(trips, "t"), tuple(carry.fresh() for carry in carries)
            state: tuple[Expr, ...] = own
            for term in range(terms):
                position = {loop.index: start + index * terms + term for loop in loops}
                state = substituted(updates, position | dict(zip(carries, state, strict=True))).yields
            parts.append(Loop(index, Block((), (*state, FALSE)), own, inits, tuple(carry.fresh() for carry in own)))
            inits = parts[-1].results
    return [*parts[:-1], replace(parts[-1], results=tuple(result for loop in loops for result in loop.results))]
