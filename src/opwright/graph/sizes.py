"""Sizes that are known only when a model runs: polynomials in names, kept in a normal form."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from opwright.language import signature
from opwright.language.signature import ON_INTEGERS, Tree

MAX_TERMS = 64
_SPELLINGS = {"floordiv": "(({}) // ({}))", "mod": "(({}) % ({}))", "shl": "(({}) << ({}))", "shr": "(({}) >> ({}))"}
_SPELLINGS |= {"minimum": "min({}, {})", "maximum": "max({}, {})"}


class Atom(NamedTuple):
    """A name, or with `operands` a function of two sizes that is no polynomial."""

    text: str
    function: str = ""
    operands: tuple[Size, ...] = ()

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        if not self.function:
            return sizes[self.text]
        try:
            return ON_INTEGERS[self.function](*[evaluate(each, sizes) for each in self.operands])
        except (ArithmeticError, ValueError) as error:
            raise ValueError(f"the size {self.text} has no value: {error}") from None


Terms = Mapping[tuple[Atom, ...], int]


def _operator(function: str, swapped: bool = False) -> Callable[[Dim, Size], Size]:
    def method(self: Dim, other: Any) -> Any:
        if not is_size(other):
            return _beyond_integers(self, other)
        return combine(function, as_size(other), self) if swapped else combine(function, self, as_size(other))

    return method


def _comparison(gap: int, swapped: bool = False) -> Callable[[Dim, Size], Any]:
    def method(self: Dim, other: Any) -> Any:
        if not is_size(other):
            return _beyond_integers(self, other)
        low, high = (as_size(other), self) if swapped else (self, as_size(other))
        return Condition(low + gap, "<=", high)

    return method


def _beyond_integers(size: Dim, other: object) -> Any:
    if not isinstance(other, Dim | numbers.Number | np.ndarray):
        return NotImplemented  # a graph value does the operation itself
    problem = f"the size {size} has only +, -, *, // and % with integers"
    raise TypeError(f"{problem}; for more, pass it to a function of ow.ops, such as rsqrt or cast")


class Dim:
    """A dynamic size. It has integer arithmetic, and equals only a size that is the same for all inputs."""

    __array_ufunc__ = None

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.atoms = frozenset(atom for atoms in terms for atom in atoms)
        inner = [names(each.operands) if each.function else {each.text} for each in self.atoms]
        self.names: frozenset[str] = frozenset().union(*inner)
        words = [
            "*".join([str(terms[atoms])] * (terms[atoms] != 1 or not atoms) + [each.text for each in atoms])
            for atoms in sorted(terms, key=_rank, reverse=True)
        ]
        self.text = " + ".join(words).replace("+ -", "- ")
        if len(terms) > MAX_TERMS or len(self.text) > signature.MAX_LENGTH // 2:
            raise ValueError(f"the size {self.text[:60]}... has over {MAX_TERMS} terms, or is too long to write")

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, Dim | int) or (isinstance(other, Dim) and self.text == other.text):
            return isinstance(other, Dim) or NotImplemented
        # No input says how a size that is computed, or found in the data, relates to others. Only a run can tell.
        atoms = self.atoms | getattr(other, "atoms", frozenset())
        return any(each.function or each.text[0] == "_" for each in atoms) and Condition(self, "==", other)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"the size {self} is not known until the model runs; compute with ow.ops instead")

    def __neg__(self) -> Size:
        return 0 - self

    __float__ = __index__ = __bool__
    __le__, __ge__, __lt__, __gt__ = _comparison(0), _comparison(0, True), _comparison(1), _comparison(1, True)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _beyond_integers
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)


Size = int | Dim
Shape = tuple[Size, ...]


class Condition(NamedTuple):
    """A comparison that has to wait for the sizes."""

    left: Size
    relation: str  # == or <=
    right: Size

    def __bool__(self) -> bool:
        if self.relation == "==":
            return False
        raise TypeError(f"whether {self} is not known until the model runs")

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        return left == right or (self.relation == "<=" and left < right)


def is_size(value: object) -> bool:
    return isinstance(value, int | Dim | numbers.Integral)


def as_size(size: Any) -> Size:
    return size if isinstance(size, Dim) else operator.index(size)


def _rank(atoms: tuple[Atom, ...]) -> tuple[int, list[str]]:
    return len(atoms), [each.text for each in atoms]


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else {(): size} if size else {}


def _sum(terms: Iterable[tuple[Iterable[Atom], int]]) -> Size:
    total: Counter[tuple[Atom, ...]] = Counter()
    for atoms, scale in terms:
        total[tuple(sorted(atoms, key=lambda each: each.text))] += scale
    kept = {atoms: scale for atoms, scale in total.items() if scale}
    return Dim(kept) if any(kept) else kept.get((), 0)


def named(name: str) -> Dim:
    return Dim({(Atom(name),): 1})


def names(sizes: Iterable[object]) -> frozenset[str]:
    return frozenset().union(*[each.names for each in sizes if isinstance(each, Dim)])


@functools.lru_cache(4096)
def combine(function: str, a: Size, b: Size) -> Size:
    """`function` is a key of `ON_INTEGERS`."""
    if isinstance(a, int) and isinstance(b, int):
        return ON_INTEGERS[function](a, b)
    left, right = _terms(a).items(), _terms(b).items()
    if function in ("add", "sub"):
        return _sum([*left, *[(atoms, -scale if function == "sub" else scale) for atoms, scale in right]])
    if function == "mul":
        return _sum((ours + theirs, x * y) for ours, x in left for theirs, y in right)
    if function in ("floordiv", "mod") and (exact := quotient(a, b)) is not None:
        return exact if function == "floordiv" else 0
    if function in ("minimum", "maximum") and isinstance(lead := a - b, int):
        return a if (lead < 0) == (function == "minimum") else b
    return Dim({(Atom(_SPELLINGS[function].format(a, b), function, (a, b)),): 1})


def quotient(a: Size, b: Size) -> Size | None:
    """The polynomial that gives `a` when it is multiplied by `b`, if there is one."""
    result: Size = 0
    if not _terms(b):
        return None
    divisor = max(_terms(b), key=_rank)
    while terms := _terms(a):
        first = max(terms, key=_rank)
        scale, rest = divmod(terms[first], _terms(b)[divisor])
        if rest or Counter(divisor) - Counter(first):
            return None
        step = _sum([((Counter(first) - Counter(divisor)).elements(), scale)])
        result, a = result + step, a - step * b
    return result


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def evaluate(size: Size, sizes: Mapping[str, int]) -> int:
    if not isinstance(size, Dim):
        return size
    return sum(scale * math.prod([each.evaluate(sizes) for each in atoms]) for atoms, scale in size.terms.items())


def from_tree(tree: Tree, look_up: Callable[[str], Size] = named) -> Size:
    if isinstance(tree, tuple):
        return combine(tree[0], from_tree(tree[1], look_up), from_tree(tree[2], look_up))
    return look_up(tree) if isinstance(tree, str) else tree


def parse(text: str) -> Size:
    """The size whose `str` this is."""
    ((size,),) = [entry.axes for entry in signature.parse(f"-> ({text})").outputs]
    return from_tree(size.tree)
