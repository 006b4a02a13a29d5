"""Gives each product a loop nest of its own, where `tiles.py` can find it.

A *product* is any sum or extreme of cheap terms inside two parallel loops, where no term's load changes with both.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from opwright.analysis.access import accesses, loads
from opwright.analysis.cost import elements, estimate, work
from opwright.ir import polynomial
from opwright.ir.builder import Builder
from opwright.ir.expr import (
    TRUE,
    Buffer,
    Expr,
    Var,
    apply,
    const,
    equal,
    index_var,
    is_const,
    maximum,
    minimum,
    postorder,
    select,
)
from opwright.ir.functions.floats import bits_of
from opwright.ir.nodes import Alloc, Block, Check, Function, Let, Loop, Parallel, Stmt, Store
from opwright.ir.plan import Target
from opwright.ir.rewriter import Reindexer, Replacer, map_stmts, substituted
from opwright.ir.verifier import verified
from opwright.transform.copies import elide_copies
from opwright.transform.dead_code import remove_dead_code

LEAST_SIDE, LEAST_DEPTH = 8, 24  # of the parallel loops, and of the sum
LEAST_TERMS = 1 << 15  # for each thread of a CPU or multiprocessor of a GPU
LEAST_ATOMICS = 1 << 9  # the same, where a GPU would otherwise add each term to memory
MOST_WORK = 16  # in a term, past which its loads are not what takes the time
MOST_KEPT = 1 << 26  # elements

Axes = Mapping[Var | Buffer, frozenset[Var]]  # the loops with whose iterations each name changes
Piece = tuple[Stmt, bool]  # and whether it is a product's nest


def count_of(index: Var) -> Expr:
    assert index.extent is not None
    return index.extent


def fewest(index: Var) -> int:
    """The iterations of its loop, if there are any. Of batch axes that have become one, a short one may be empty."""
    (factors, scale), *rest = [*polynomial.terms(count := count_of(index)).items()] or [((), 0)]
    return (
        count.lo
        if rest or any(factor.lo < 0 for factor in factors)
        else scale * math.prod(max(factor.lo, 1) for factor in factors)
    )


def _is_even(loop: Parallel | Loop, known: frozenset[Var]) -> bool:
    """Whether it always has the same count, which the host knows."""
    return loop.count.free <= known and loop.count.lo >= 0


def as_one_loop(loop: Stmt, known: frozenset[Var]) -> Parallel | Loop | None:
    """A loop with nothing in its body. A sum of sums becomes one."""
    if not isinstance(loop, Parallel | Loop) or not _is_even(loop, known):
        return None
    if not loop.body.stmts:
        return loop
    inner = as_one_loop(loop.body.stmts[0], known) if len(loop.body.stmts) == 1 else None
    if not (isinstance(loop, Parallel) and isinstance(inner, Parallel)):
        return None
    if (loop.reducers, loop.body.yields) != (inner.reducers, inner.results):
        return None
    both = index_var(loop.count * inner.count)
    outer = both // maximum(inner.count, 1)  # unlike `%`, this cancels in an address
    digits = {loop.index: outer, inner.index: both - outer * inner.count}
    return replace(loop, index=both, body=substituted(inner.body, digits))


def terms_of(loop: Stmt) -> tuple[Expr, ...]:
    """What a loop computes in each iteration, if it only accumulates floats."""
    if isinstance(loop, Parallel) and set(loop.reducers) <= {"add", "maximum", "minimum"}:
        terms = loop.body.yields
    else:
        terms = loop.updates if isinstance(loop, Loop) and not loop.can_stop else ()
    return terms if len(terms) <= 3 and all(term.dtype.is_float for term in terms) else ()


def sides(
    terms: Sequence[Expr], around: Sequence[Var], summed: Sequence[Var], least: int, axes: Axes
) -> Iterator[tuple[Var, Var]]:
    """The pairs of loops `around` a sum whose iterations would gain from running together."""

    def varies(expr: Expr) -> set[Var | Buffer]:
        return set(expr.free).union(*[axes.get(name, ()) for name in expr.free])

    depth = math.prod(estimate(count_of(index)) for index in summed)
    if depth < LEAST_DEPTH or depth * math.prod(estimate(count_of(i)) for i in around) < least:
        return
    operands = [*loads(terms), *[expr for expr in postorder(terms) if isinstance(expr, Var) and expr in axes]]
    moving = [each for each in map(varies, operands) if not each.isdisjoint(summed)]
    long = [index for index in around if fewest(index) >= LEAST_SIDE and any(index in each for each in moving)]
    for pair in itertools.permutations(long, 2):
        if any(each >= {*pair} for each in moving):
            continue
        joint = [expr for expr in postorder(terms) if varies(expr) >= {*pair}]
        own = work(joint) - work(arg for expr in joint for arg in expr.args if arg not in joint)
        if own <= MOST_WORK:
            yield pair


def room_beside(arrays: Iterable[Buffer]) -> int:
    """The elements that may pass between nests."""
    return max([MOST_KEPT, *[4 * elements(array) for array in arrays]])


def with_products_apart(function: Function, target: Target) -> Function:
    """First the accumulations, which become sums, and then the sums."""
    summed = _Separator(function, target, stores=True).separated()
    if summed is not function:
        summed = replace(summed, body=remove_dead_code(elide_copies(_without_fills(summed.body))))
    return _Separator(summed, target, stores=False).separated()


class _Separator:
    def __init__(self, function: Function, target: Target, stores: bool) -> None:
        self.function, self.stores = function, stores
        self.least = target.units * (LEAST_ATOMICS if stores and target.is_gpu else LEAST_TERMS)
        self.axes: dict[Var | Buffer, frozenset[Var]] = {}

    def separated(self) -> Function:
        function, stmts = self.function, list[Stmt]()
        room = room_beside(function.inputs + function.outputs) * (4 if self.stores else 1)
        for stmt in function.body.stmts:
            pieces = self.pieces(stmt, ())
            kept = [piece.buffer for piece, _ in pieces if isinstance(piece, Alloc)]
            sized = all(size.free <= function.parameters for buffer in kept for size in buffer.shape)
            if not sized or sum(map(elements, kept)) > room or stmt.may_hang:
                pieces = [(stmt, False)]
            stmts += [_as_sum(piece) if is_product and self.stores else piece for piece, is_product in pieces]
        same = tuple(stmts) == function.body.stmts
        return function if same else verified(replace(function, body=Block(tuple(stmts))))

    def pieces(self, loop: Stmt, around: tuple[Var, ...]) -> list[Piece]:
        if not isinstance(loop, Parallel | Loop) or not _is_even(loop, self.function.parameters):
            return [(loop, False)]
        path = (*around, loop.index)
        self.axes |= dict.fromkeys(loop.body.defines, frozenset(path))
        whole = as_one_loop(loop, self.function.parameters) or loop
        terms = () if self.stores else terms_of(whole)
        if terms and any(sides(terms, around, [whole.index], self.least, self.axes)):
            if not whole.body.stmts:
                return [(loop, True)]
            if isinstance(loop, Parallel) and Block((), terms).uses.isdisjoint(loop.body.defines | loop.writes):
                rest = _again(Parallel(loop.index, Block(loop.body.stmts)))
                return [(rest, False), (replace(loop, body=Block((), terms)), True)]
        if isinstance(loop, Loop):
            return [(loop, False)]
        factors: list[Piece] = []
        inner: list[Piece] = []
        for stmt in loop.body.stmts:
            if self.stores and isinstance(stmt, Store) and self.accumulates_product(stmt, path):
                inner.append((_with_factors(stmt, loop, factors), True))
            else:
                inner += self.pieces(_from_factor(stmt, inner, loop), path)
        return [*factors, *self.distributed(loop, inner)] if any(flag for _, flag in inner) else [(loop, False)]

    def accumulates_product(self, store: Store, path: tuple[Var, ...]) -> bool:
        placing = set[Var | Buffer](self.axes.get(store.buffer, ())).union(*[index.free for index in store.indices])
        if store.combine != "add" or store.unique or not store.value.dtype.is_float or store.buffer in store.uses:
            return False
        kept, summed = [i for i in path if i in placing], [i for i in path if i not in placing]
        terms = [store.value, store.guard]
        return placing.isdisjoint(self.axes) and any(sides(terms, kept, summed, self.least, self.axes))

    def distributed(self, loop: Parallel, inner: list[Piece]) -> list[Piece]:
        """A loop for each product, and for each stretch between. A sum keeps the statements that follow it."""
        groups: list[tuple[list[Stmt], bool]] = []
        is_open = False
        for stmt, is_product in inner:
            joins = is_open and (not is_product or all(isinstance(each, Check) for each in groups[-1][0]))
            before = groups.pop() if joins and not (is_product and self.stores) else ([], False)
            groups.append(([*before[0], stmt], is_product or before[1]))
            is_open = not is_product or (bool(stmt.defines) and not loop.reducers)
        if loop.reducers and groups[-1][1]:
            groups.append(([], False))
        blocks = [Block(tuple(stmts)) for stmts, _ in groups]
        blocks[-1] = Block(blocks[-1].stmts, loop.body.yields)
        allocs: list[Piece] = []
        for at in range(len(blocks)):
            for name in [name for stmt in blocks[at].stmts for name in stmt.defines]:
                if any(name in later.uses | later.writes for later in blocks[at + 1 :]):
                    whole, blocks[at:] = _passed_on(name, loop.index, blocks[at:])
                    allocs.append((Alloc(whole), False))
        loops = [*[_again(Parallel(loop.index, block)) for block in blocks[:-1]], replace(loop, body=blocks[-1])]
        pieces = [(new, is_product) for new, (_, is_product) in zip(loops, groups, strict=True)]
        return allocs + [piece for piece in pieces if piece[0].body.stmts or piece[0].defines]


def _again(loop: Parallel) -> Parallel:
    """The loop with an index of its own."""
    index = loop.index.fresh()
    return replace(loop, index=index, body=substituted(loop.body, {loop.index: index}))


def _passed_on(name: Var | Buffer, index: Var, blocks: list[Block]) -> tuple[Buffer, list[Block]]:
    """An array that holds, for each `index`, what the first block defines, and the blocks as they use it."""
    first, *later = blocks
    if isinstance(name, Buffer):
        whole = replace(name, shape=(count_of(index), *name.shape))
        first = Block(tuple(stmt for stmt in first.stmts if name not in stmt.defines))
        return whole, [Reindexer(name, whole, lambda at: (index, *at)).inside(block) for block in (first, *later)]
    whole = Buffer(name.name, name.dtype, (count_of(index),))
    value = minimum(maximum(whole[index], name.lo), name.hi) if name.dtype.is_integer else whole[index]
    return whole, [Block((*first.stmts, Store(whole, (index,), name))), *[substituted(b, {name: value}) for b in later]]


def _voided(factor: Expr, guard: Expr) -> Expr:
    """A factor of -0.0 stands for a term that is left out, whatever the other factors are."""
    return factor if guard is TRUE else select(guard, factor + 0.0, -0.0)


def _is_void(factor: Expr) -> Expr:
    return equal(bits_of(factor), bits_of(const(-0.0, factor.dtype)))


def _factors(term: Expr) -> list[Expr]:
    """Outermost first. If one of them is zero, the term is zero or NaN."""
    return [term, *[part for arg in term.args if term.op in ("mul", "neg", "chain") for part in _factors(arg)]]


def untested(term: Expr) -> Expr:
    """The term without the tests that only ever turn NaN into zero."""
    if term.op == "select" and is_const(term.args[1], 0) and term.args[0] in map(_is_void, _factors(term.args[2])):
        return untested(term.args[2])
    if term.op in ("mul", "neg", "chain"):
        return apply("neg" if term.op == "neg" else "mul", *map(untested, term.args))
    return term


def _with_factors(store: Store, loop: Parallel, factors: list[Piece]) -> Store:
    """Adds to `factors` what the store needs that is the same throughout the loop, so that it is computed once."""
    changing = loop.inner_names | loop.writes

    def named(value: Expr) -> Var:
        known = [let for let, _ in factors if isinstance(let, Let) and let.value is value]
        factors.extend([] if known else [(Let(Var("factor", value.dtype), value), False)])
        return next(let.var for let, _ in factors if isinstance(let, Let) and let.value is value)

    value, guard = store.value, store.guard
    fixed = [part for part in _factors(value) if part.free and part.free.isdisjoint(changing)]
    if fixed and guard is not TRUE and guard.free.isdisjoint(changing):
        factor = named(_voided(fixed[0], guard))
        return replace(store, value=Replacer({fixed[0]: factor}).expr(value), guard=~_is_void(factor))
    moving = list(postorder([value, guard], enter=lambda expr: not changing.isdisjoint(expr.free)))
    parts = [part for part in (value, guard, *[arg for expr in moving for arg in expr.args]) if part not in moving]
    costly: dict[Expr, Expr] = {part: named(part) for part in parts if part.dtype.is_float and work([part]) > 2}
    return replace(store, value=Replacer(costly).expr(value), guard=Replacer(costly).expr(guard))


def _from_factor(stmt: Stmt, before: list[Piece], loop: Parallel) -> Stmt:
    """An accumulation of what is kept as a factor anyway needs nothing else kept for it."""
    if isinstance(stmt, Store) and stmt.combine == "add" and stmt.value.dtype.is_float:
        for let, _ in before if all(stmt.uses.isdisjoint(other.writes) for other in loop.body.stmts) else ():
            if isinstance(let, Let) and let.value is _voided(stmt.value, stmt.guard):
                return replace(stmt, value=let.var, guard=TRUE)
    return stmt


def _as_sum(nest: Stmt) -> Stmt:
    """For loops around one accumulation: those that pick its element go outside, and the others add up its value."""
    *loops, store = Block((nest,)).walk()
    assert isinstance(store, Store)
    indices = [loop.index for loop in loops if isinstance(loop, Parallel)]
    kept = list(dict.fromkeys(index for at in store.indices for index in indices if index in at.free))
    builder = Builder()

    def total(term: Expr, over: Sequence[Var]) -> Expr:
        if not over:
            return term
        first, *rest = over
        return builder.reduce("add", count_of(first), lambda at: total(Replacer({first: at}).expr(term), rest))

    result = total(select(store.guard, store.value, 0), [index for index in indices if index not in kept])
    forwards = {index: at for index in kept if (at := count_of(index) - 1 - index) in store.indices}
    stmts = substituted(Block((*builder.stmts, replace(store, value=result, guard=TRUE))), forwards).stmts
    for index in reversed(kept):
        stmts = (Parallel(index, Block(stmts)),)
    return stmts[0]


def _without_fills(body: Block) -> Block:
    """An array of zeros that then gets one term in each element is set to those terms."""
    changes: dict[Stmt, list[Stmt]] = {}
    for buffer in {stmt.buffer for stmt in body.walk() if isinstance(stmt, Store) and stmt.buffer.role != "mutated"}:
        first, second, *_ = *accesses(body, {buffer}), None
        if not (first and first.store and second and (store := second.store) and store.combine == "add"):
            continue
        indices = tuple(loop.index for loop in second.path if isinstance(loop, Parallel))
        each_once = len(indices) == len(second.path) and store.indices == indices and store.guard is TRUE
        is_fill = is_const(first.store.value, 0) and not first.store.combine and first.path[:1] != second.path[:1]
        if is_fill and each_once and tuple(map(count_of, indices)) == buffer.shape:
            changes |= {first.store: [], store: [replace(store, combine=None)]}
    return map_stmts(body, lambda stmt: changes.get(stmt, [stmt]))
