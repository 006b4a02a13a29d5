"""`jax.vmap`: one call for all slices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import jax
from jax.interpreters import batching

from opwright.hosts.jax.primitive import Call, bind, call_p, spread


def _rule(operands: Sequence[Any], dims: Sequence[int | None], *, call: Call) -> tuple[list[Any], list[int | None]]:
    if call.plain and all(dim is None for dim in call.without_residuals(dims)):
        results = bind(call.plain, call.without_residuals(operands))
        return results, [None] * len(results)
    size = next(each.shape[dim] for each, dim in zip(operands, dims, strict=True) if dim is not None)
    mapped = tuple([dim is not None or at in call.program.mutated for at, dim in enumerate(dims)])
    rows = zip(operands, dims, mapped, strict=True)
    operands = [batching.bdim_at_front(each, dim, size) if is_mapped else each for each, dim, is_mapped in rows]
    results = _stacked(call, operands, mapped)
    return results, [0] * len(results)


def _stacked(call: Call, operands: Sequence[Any], mapped: tuple[bool, ...]) -> list[Any]:
    if call.op._kernels and not call.steps:  # a kernel that is written by hand takes only batch axes
        recipe, count = call.root.recipe, len(call.root.recipe.given)
        is_batch = not (any(mapped[count:]) or call.root.origin.uses_batch_index)
        if is_batch and (tensors := recipe.lined_up(operands[:count], mapped[:count])):
            arrays = dict(zip(call.names, [*tensors, *operands[count:]], strict=True))
            return bind(Call.of(call.op, call.arguments, arrays), list(arrays.values()))
        if call.op.definition.extern:

            def one(slices: Sequence[Any]) -> list[Any]:
                pairs = zip(operands, spread(slices, mapped), strict=True)
                return bind(call, [whole if part is None else part for whole, part in pairs])

            return list(jax.lax.map(one, list(compress(operands, mapped))))
    plain = call.plain and call.plain.then("batched", tuple(call.without_residuals(mapped)))
    return bind(replace(call.then("batched", mapped), plain=plain), operands)


batching.primitive_batchers[call_p] = _rule
