"""The adjoint of a scan, which is a linear recurrence from the end, and so again a scan.

With y[t] = f(y[t - 1], x[t]), the whole adjoint of y[t] is its own plus that of y[t + 1] times the Jacobian there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

from opwright.ir.expr import FALSE, Buffer, Expr, Var, cast, const, index_var, is_const, select, substitute
from opwright.ir.nodes import Block, Let, Loop, Scan, Stmt, Store
from opwright.ir.rewriter import Rewriter
from opwright.transform.derivatives.history import required_length
from opwright.transform.derivatives.tangents import tangent_of
from opwright.transform.derivatives.terms import Term, plus, unguard, zero_wins

if TYPE_CHECKING:
    from opwright.transform.derivatives.adjoints import Adjoints

MAX_STATE = 12  # values in the state of the adjoint scan, past which a loop is cheaper

Matrix = list[list[Expr]]
Multiply = Callable[[Expr, Expr], Expr]


def reverse_scan(out: Adjoints, scan: Scan, keep: Set[Buffer]) -> None:
    length = required_length(scan, out.function)
    chosen = [at for at, prefix in enumerate(scan.prefixes) if prefix in out.activity]
    prefixes = _prefixes(out, scan, length)
    own = [out.alloc("dprefix", scan.prefixes[at].dtype, [length]) for at in chosen]
    masked = _reverse_body(out, scan, prefixes, dict(zip(chosen, own, strict=True)), keep)
    if not chosen:
        return
    step = index_var(scan.count, "t")
    position = scan.count - 1 - step

    def at(exprs: Sequence[Expr], index: Expr) -> list[Expr]:
        return [substitute(expr, {scan.index: index}) for expr in exprs]

    operands = dict(
        zip(scan.earlier + scan.later, at(prefixes, position) + at(scan.elements, position + 1), strict=True)
    )
    ones = [{scan.earlier[row]: const(1, scan.earlier[row].dtype)} for row in chosen]
    jacobian = [[tangent_of(scan.combined[column], one) for column in chosen] for one in ones]
    careful = masked or any(unguard(entry)[1] is not entry for row in jacobian for entry in row)
    matrix = [[substitute(entry, operands) for entry in row] for row in jacobian]
    adjoints = tuple(Var("g", buffer.dtype) for buffer in own)

    with out.within(scan, step, *adjoints) as stmts:
        earlier = zip(scan.earlier, at(prefixes, position - 1), strict=True)
        out.emit(*[Let(var, value) for var, value in earlier])
        later = [Let(var, value) for var, value in zip(scan.later, at(scan.elements, position), strict=True)]
        values = [select(position > 0, scan.combined[k], scan.later[k]) for k in chosen]
        found = out.reverse(
            later, zip(values, [Term.of(g, masked=careful) for g in adjoints], strict=True), keep, hoist=True
        )
        found = {expr: term for expr, term in found.items() if expr not in scan.earlier}
    # A scan has no reducers, and accumulating into one element would take an atomic addition for each step.
    terms = [out.alloc("terms", expr.dtype, [length]) for expr in found]
    stmts += [Store(each, (step,), term.unscaled) for each, term in zip(terms, found.values(), strict=True)]
    out.emit(_recurrence(step, matrix, [buffer[position] for buffer in own], adjoints, stmts, careful))
    out.push_totals(scan, found, [out.reduce("add", scan.count, each.__getitem__) for each in terms])


def _prefixes(out: Adjoints, scan: Scan, length: Expr) -> list[Expr]:
    """An expression in the scan's index for each prefix."""
    tapes = [out.alloc("prefixes", prefix.dtype, [length]) for prefix in scan.prefixes]
    stores = tuple(Store(tape, (scan.index,), prefix) for tape, prefix in zip(tapes, scan.prefixes, strict=True))
    out.emit(Rewriter(fresh=True).copy(replace(scan, body=Block(stores))))
    return [out.known.get(prefix, tape[scan.index]) for prefix, tape in zip(scan.prefixes, tapes, strict=True)]


def _reverse_body(
    out: Adjoints, scan: Scan, prefixes: Sequence[Expr], own: dict[int, Buffer], keep: Set[Buffer]
) -> bool:
    """Stores in `own` the adjoint that each prefix has from the body, and says whether any may be masked."""
    with out.within(scan) as stmts:
        out.emit(*[Let(var, value) for var, value in zip(scan.prefixes, prefixes, strict=True)])
        found = out.reverse(scan.body.stmts, (), keep, hoist=True)
        terms = [found.pop(scan.prefixes[at], None) for at in own]
        for buffer, term in zip(own.values(), terms, strict=True):
            out.store(buffer, [scan.index], term.total if term else 0)
    out.emit_summing(scan, stmts, found)
    return any(term is None or term.is_partial for term in terms)


def _recurrence(
    step: Var, matrix: Matrix, vector: Sequence[Expr], results: tuple[Var, ...], body: list[Stmt], careful: bool
) -> Stmt:
    """Runs `body` with `results = vector + matrix @ the results of the step before`."""
    multiply: Multiply = zero_wins if careful else Expr.__mul__
    pattern = _pattern(matrix)
    places = [(i, j) for i, row in enumerate(pattern) for j, entry in enumerate(row) if entry is None]
    # The first step has no step before it, and its matrix lies past the end.
    entries = [select(step > 0, matrix[i][j], 0) for i, j in places]

    def filled(values: Sequence[Expr]) -> Matrix:
        given = dict(zip(places, values, strict=False))
        return [
            [given[i, j] if e is None else const(e, results[j].dtype) for j, e in enumerate(row)]
            for i, row in enumerate(pattern)
        ]

    def dot(row: Sequence[Expr], column: Sequence[Expr], like: Expr, start: Sequence[Expr] = ()) -> Expr:
        pairs = [(cast(a, like.dtype), cast(b, like.dtype)) for a, b in zip(row, column, strict=True)]
        pairs = [(a, b) for a, b in pairs if not is_const(a, 0) and not is_const(b, 0)]
        parts = [*start, *[a * b if is_const(a, 1) or is_const(b, 1) else multiply(a, b) for a, b in pairs]]
        return reduce(plus, parts) if parts else const(0, like.dtype)

    if len(places) + len(results) > MAX_STATE:
        carries = tuple(result.fresh() for result in results)
        lets = [
            Let(g, dot(row, carries, g, [own])) for g, row, own in zip(results, filled(entries), vector, strict=True)
        ]
        zeros = tuple(const(0, carry.dtype) for carry in carries)
        return Loop(step, Block((*lets, *body), (*results, FALSE)), carries, zeros, tuple(g.fresh() for g in results))
    elements = (*entries, *vector)
    earlier, later, prefixes = (tuple(Var(name, e.dtype) for e in elements) for name in ("earlier", "later", "product"))
    first, second, split = filled(earlier), filled(later), len(places)
    combined = [dot(second[i], [row[j] for row in first], first[i][j]) for i, j in places]
    combined += [dot(row, earlier[split:], own, [own]) for row, own in zip(second, later[split:], strict=True)]
    return Scan(step, Block(tuple(body)), elements, earlier, later, tuple(combined), prefixes[:split] + results)


def _pattern(matrix: Matrix) -> list[list[int | None]]:
    """The entries that are 0 or 1 in every product of such matrices, with None for the others."""
    pattern = [[0 if is_const(entry, 0) else 1 if is_const(entry, 1) else None for entry in row] for row in matrix]
    span = range(len(matrix))
    settled = False
    while not settled:
        settled = True
        for i, j in [(i, j) for i in span for j in span if pattern[i][j] is not None]:
            paths = [(pattern[i][k], pattern[k][j]) for k in span if pattern[i][k] != 0 and pattern[k][j] != 0]
            if paths != [(1, 1)] * (pattern[i][j] or 0):
                pattern[i][j], settled = None, False
    return pattern
