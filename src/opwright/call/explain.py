"""The text of `op.explain`."""

from __future__ import annotations

from dataclasses import replace

from opwright import codegen
from opwright.call import specialise, targets
from opwright.call.arrays import View
from opwright.call.entry import caller_dtype
from opwright.call.executable import class_key, compiling, tuned_choices
from opwright.call.invocation import Invocation
from opwright.errors import CompileError
from opwright.ir.nodes import Function
from opwright.ir.printer import show
from opwright.runtime.tensor import contiguous_strides


def explain(call: Invocation) -> str:
    if call.definition.extern:
        return f"# {call.definition.name}\n\nIt is an extern op, so nothing is generated for it."
    program, target = call.program, targets.target_of(call.device, targets.chosen)
    function, views = program.function, list(call.views.values())

    def section(title: str, described: Function) -> str:
        """Inputs past the op's own, such as the gradients that come in, are taken to be contiguous."""
        values = specialise.parameters(described, views, call.scalars)
        shapes = [(b, specialise.evaluate(specialise.caller_shape(b), values)) for b in described.inputs[len(views) :]]
        others = [View(0, call.device, caller_dtype(b), shape, contiguous_strides(shape)) for b, shape in shapes]
        chosen = specialise.specialise(described, views + others, call.scalars, target.is_gpu)
        chosen = replace(chosen, choices=tuned_choices(class_key(described, chosen, target)))
        title += ", tuned" * any(chosen.choices)
        return f"# {title}\n\n## IR\n\n{show(described)}\n\n{codegen.describe(described, chosen, target)}"

    active = tuple(buffer.dtype.is_float for buffer in function.inputs)
    trained = tuple(bool(getattr(each, "requires_grad", False)) for each in call.inputs)
    active = trained if any(trained) else active
    seeded = tuple(buffer.dtype.is_float for buffer in function.outputs)
    with compiling(function.name):
        forward = section(f"{call.definition.name}, for {target.cpu}", function)
        if call.launcher:
            forward = f"This call runs the kernel from register_kernel, and not the forward code below.\n\n{forward}"
        if call.op._backward:
            return f"{forward}\n\n# Backward\n\nIt is written by hand, with register_backward."
        if program.mutated or not (any(active) and any(seeded)):
            reason = "mutates its arguments" if program.mutated else "lacks a float input or a float output"
            return f"{forward}\n\n# Backward\n\nThere is none, since the op {reason}."
        try:
            if refusal := call.typed[0].refusal():
                raise refusal
            return f"{forward}\n\n{section('Backward', program.saving_backward(active, seeded).function)}"
        except CompileError as error:
            return f"{forward}\n\n# Backward\n\nIt cannot be derived: {error}"
