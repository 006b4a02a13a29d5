"""`torch.vmap`: one call for all slices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opwright.call.op import packed
from opwright.hosts.torch import state
from opwright.hosts.torch.operators import LIBRARY, Call, Operator, dispatch


def register(operator: Operator) -> None:
    torch.library.register_vmap(operator.overload, functools.partial(_rule, operator), lib=LIBRARY)


def _rule(operator: Operator, info: Any, in_dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    recipe, tensors, numbers = operator.read(args)
    definition, given = operator.op.definition, recipe.given
    dims = [dim for dim, value in zip(in_dims, args, strict=True) if isinstance(value, torch.Tensor)]
    tensors = [each if dim is None else each.movedim(dim, 0) for each, dim in zip(tensors, dims, strict=True)]
    mapped = tuple([dim is not None for dim in dims])
    if definition.signature and definition.signature.is_data_dependent and any(mapped[: len(given)]):
        problem = "has an output whose size depends on the data, so vmap cannot stack its results"
        raise RuntimeError(f"{definition.name} {problem}; call it in a loop")
    for each, is_mapped in zip(given, mapped, strict=False):
        if each.mutated and not is_mapped:
            raise RuntimeError(f"{definition.name} mutates {each.name}, so vmap must map over that argument too")

    call = Call(recipe.then("batched", mapped), tensors, numbers)
    metas = state.metas(definition.name, tensors)
    outputs = call.recipe.outputs(metas, numbers, state.SYMBOLIC)  # so that errors are about the shapes of one slice
    lined_up = None if recipe.steps else recipe.lined_up(tensors, mapped)
    if lined_up and not call.recipe.typed(metas, state.SYMBOLIC)[0].uses_batch_index:
        results = dispatch(Call(recipe, lined_up, numbers), operator.count)
    elif not definition.extern:
        results = dispatch(call, operator.count)
    elif info.batch_size == 0:
        results = [tensors[0].new_empty(shape, dtype=state.THEIRS[dtype]) for dtype, shape in outputs]
    else:  # its signature has no place for this axis, and its kernel cannot be changed
        slices = [[t[at] if m else t for t, m in zip(tensors, mapped, strict=True)] for at in range(info.batch_size)]
        rows = [dispatch(Call(recipe, each, numbers), operator.count) for each in slices]
        results = list(map(torch.stack, zip(*rows, strict=True)))
    return packed(results), packed([0] * len(results))
