"""Has the host compute what is costly and the same for every thread."""

from __future__ import annotations

from opwright.analysis.cost import work
from opwright.dtypes import float64, int64
from opwright.ir.expr import Expr, Var, bitcast, cast, postorder, with_args
from opwright.ir.rewriter import Rewriter

COSTLY = 12  # instructions
MOST_WORDS = 64


def _is_costly(expr: Expr) -> bool:
    """A GPU divides float64 in software."""
    return work([expr]) >= COSTLY or any(each.op == "div" and each.dtype is float64 for each in postorder([expr]))


class Hoister(Rewriter):
    """`words` gathers the kernel parameters that stand for such values, by the expressions that give them."""

    def __init__(self, known: frozenset[Var]) -> None:
        super().__init__()
        self.known = known
        self.words: dict[Expr, Var] = {}
        self.done: dict[Expr, Expr] = {}

    def expr(self, expr: Expr) -> Expr:
        def goes_on(each: Expr) -> bool:
            if each.dtype is int64:  # index arithmetic stays whole, since its form tells what is aligned
                self.done[each] = each
            elif each.dtype.is_float and each.free <= self.known and len(self.words) < MOST_WORDS and _is_costly(each):
                word = self.words.setdefault(bitcast(cast(each, float64), int64), Var("from_host", int64))
                self.done[each] = cast(bitcast(word, float64), each.dtype)
            return each not in self.done

        for each in postorder([expr], self.done, goes_on):
            self.done[each] = with_args(each, tuple([self.done[arg] for arg in each.args]))
        return super().expr(self.done[expr])
