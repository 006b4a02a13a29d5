"""What an operator does at the bottom of the dispatcher: on real tensors, and on fake ones."""

from __future__ import annotations

import functools
import struct
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opwright.call import overlap
from opwright.call.op import listed, packed
from opwright.call.program import Program
from opwright.call.recipe import is_current
from opwright.call.route import remember
from opwright.call.specialise import scalar_format
from opwright.hosts.torch import state
from opwright.hosts.torch.operators import LIBRARY, Call, Operator, family_of
from opwright.hosts.torch.tensors import TORCH

_programs: dict[Hashable, Program] = {}


def register(operator: Operator) -> None:
    impl: Any = functools.partial(LIBRARY.impl, operator.name)
    operator.kernel = functools.partial(_real, operator)
    impl(operator.kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator.overload, functools.partial(_fake, operator), lib=LIBRARY)
    if operator.overload._schema.is_mutable:
        impl(functools.partial(_count_versions, operator), "ADInplaceOrView", with_keyset=True)


def _real(operator: Operator, *args: Any) -> Any:
    op, family = operator.op, operator.family
    if not operator.is_public:
        results = _follow(operator.read(args))
        if not is_current(args[0]) and torch._C._current_graph_task_id() >= 0 and operator.read(args)[0].is_derivative:
            raise state.changed_since_call(op.definition.name)
    elif op.definition.tensors:
        results = listed(op._run(family.schema.read(args)))
    else:
        *ordered, device = family.schema.read(args)
        if device and device.type == "meta":  # with no tensor to go by, the dispatcher sends every device here
            return _fake(operator, *args)
        if device and device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
            if torch.cuda.is_current_stream_capturing():  # it would run once, on another stream
                raise RuntimeError(f"{op.definition.name} has no tensor arguments, so a CUDA graph cannot capture it")
        results = listed(op._run(tuple(ordered), **({"device": device} if device else {})))
    if not family.is_current():
        _retire(operator, operator.read(args), results)
    _check_count(operator, len(results))
    return packed([each if isinstance(each, torch.Tensor) else TORCH.from_tensor(each) for each in results])


def _check_count(operator: Operator, count: int) -> None:
    if count != operator.count:
        problem = f"{operator.op.definition.name} has {count} output(s) for these arguments"
        raise TypeError(f"{problem}, but its operator has {operator.count}; call the op itself")


def _retire(operator: Operator, call: Call, results: Sequence[Any]) -> None:
    """A global of the op has changed. Old graphs get the new results, unless they were planned for other dtypes."""
    op, family = operator.op, operator.family
    if op._token == family.traced_token:
        op._renew()
    if torch._C._current_graph_task_id() < 0:
        family.forward_is_current = family_of(op).is_current
    elif not family.forward_is_current():
        raise state.changed_since_call(op.definition.name)
    found = [each.dtype for each in results]
    if family.promised.get(_types(call), found) != found:
        problem = "a global or closure variable has changed its output dtypes since this graph was traced"
        raise RuntimeError(f"{op.definition.name}: {problem}; trace it again, as the next compiled call will")


def _types(call: Call) -> Hashable:
    return call.recipe.text, *[each.dtype for each in call.tensors]


def _follow(call: Call) -> list[Any]:
    recipe, tensors, numbers = call
    op, name = recipe.op, recipe.op.definition.name
    if not recipe.steps:
        return listed(op._run(tuple(recipe.arguments(tensors, numbers).values())))
    for marks in [step[1] for step in recipe.steps if step[0] == "functional"]:
        copies = [each.clone() if mark else each for each, mark in zip(tensors, marks, strict=True)]
        others = replace(recipe, steps=tuple([step for step in recipe.steps if step[0] != "functional"]))
        return _follow(Call(others, copies, numbers)) + [each for each, mark in zip(copies, marks, strict=True) if mark]
    try:
        inputs = tuple([TORCH.accept(each, False) for each in tensors])
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: a tensor that reaches it {error}") from None
    sizes = tuple(numbers) if op.definition.size_parameters else ()
    key = recipe, *sizes, *[(each.dtype, each.shape, each.device) for each in inputs]
    program = _programs.get(key)
    if not (program and program.origin.dependencies.unchanged()):
        _device(name, inputs)
        metas = state.metas(name, inputs)
        recipe.outputs(metas, numbers)
        program = remember(_programs, key, recipe.program(metas))
    if program.mutated:
        views = {buffer.name: TORCH.view(each) for buffer, each in zip(program.function.inputs, inputs, strict=True)}
        overlap.check(name, views, [program.function.inputs[at].name for at in program.mutated])
    scalars = struct.pack(scalar_format(program.function), *numbers)
    return program.run(TORCH, TORCH.device(inputs[0]), inputs, scalars)


def _device(name: str, tensors: Sequence[Any]) -> Any:
    devices = list(dict.fromkeys(each.device for each in tensors))
    if len(devices) > 1:
        raise ValueError(f"{name}: all arguments must be on one device, but they are on {', '.join(map(str, devices))}")
    return devices[0] if devices else None


def _fake(operator: Operator, *args: Any) -> Any:
    recipe, tensors, numbers = call = operator.read(args)
    definition = operator.op.definition
    device = _device(definition.name, tensors) if definition.tensors else operator.family.schema.read(args)[-1]
    outputs = recipe.outputs(state.metas(definition.name, tensors), numbers, state.SYMBOLIC)
    _check_count(operator, len(outputs))
    shapes = [list(shape) for _, shape in outputs]
    if not recipe.is_derivative:
        for shape, entry in zip(shapes, definition.outputs, strict=False):
            for axis in [axis for axis, size in enumerate(entry.axes) if size.bounded]:
                shape[axis] = _unknown_size(definition.name, shape[axis])
    types = [state.THEIRS[dtype] for dtype, _ in outputs]
    if operator.family.is_current():
        operator.family.promised[_types(call)] = types
    return packed([torch.empty(s, dtype=dtype, device=device or "cpu") for s, dtype in zip(shapes, types, strict=True)])


def _unknown_size(name: str, bound: Any) -> Any:
    if isinstance(bound, int) and bound == 0:
        return 0
    try:
        context = torch.library.get_ctx()
    except RuntimeError:
        context = None
    if context is None:
        raise RuntimeError(f"{name} has an output whose size depends on the data, which meta tensors do not have")
    size = context.new_dynamic_size(max=bound if isinstance(bound, int) else None)
    torch._check(size <= bound)  # type: ignore[no-untyped-call]
    return size


def _count_versions(operator: Operator, keyset: Any, *args: Any) -> Any:
    declared = zip(args, operator.overload._schema.arguments, strict=False)
    torch._C._increment_version([value for value, each in declared if each.is_write and value is not None])
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return operator.overload.redispatch(keyset & torch._C._after_ADInplaceOrView_keyset, *args)
