"""What every framework checks of derivatives: that a derived one is meant, and that a written one fits."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from opwright.frontend import Lowered
from opwright.language.definition import Definition


def check(definition: Definition, lowered: Lowered, *, forward: bool, has_backward: bool) -> None:
    """Raises unless the body's own derivative is the op's."""
    missing, method = ("tangent", "register_tangent") if forward else ("gradient", "register_backward")
    if definition.extern:
        raise NotImplementedError(f"{definition.name} is an extern op and has no {missing}; give it one with {method}")
    if forward and has_backward:
        problem = "has a written backward, and the forward derivative of its body might not agree with that"
        raise NotImplementedError(f"{definition.name} {problem}; use reverse mode, or {method}")
    if refusal := lowered.refusal(forward=forward):
        raise refusal


def gradients_by_name(definition: Definition, returned: Any) -> dict[str, Any]:
    """From what a written backward returned."""
    found, names = returned if isinstance(returned, tuple | list) else (returned,), [p.name for p in definition.tensors]
    if len(found) != len(names):
        wanted = f"a gradient or None for each of {', '.join(names)}"
        raise TypeError(f"the backward of {definition.name} must return {wanted}, not {len(found)}")
    return dict(zip(names, found, strict=True))


def check_shape(where: str, name: str, found: Sequence[Any], like: Sequence[Any], *, is_gradient: bool) -> None:
    """An input must broadcast to its written gradient, and a written tangent to its output."""
    small, large = (like, found) if is_gradient else (found, like)
    pairs = itertools.zip_longest(reversed(small), reversed(large), fillvalue=None)
    if any(theirs is None or not (ours is None or ours == theirs or ours == 1) for ours, theirs in pairs):
        raise ValueError(f"{where} returned the shape {tuple(found)} for {name}, which has {tuple(like)}")
