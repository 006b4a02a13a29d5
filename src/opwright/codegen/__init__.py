"""Scheduled IR to LLVM IR, and from there to object code or PTX."""

from __future__ import annotations

import re
from dataclasses import replace

from opwright.analysis.cost import code_size
from opwright.codegen.kernels import CpuKernel, GpuKernel
from opwright.codegen.ptx import compile_ptx
from opwright.ir.expr import Buffer, Var
from opwright.ir.nodes import Function, Site
from opwright.ir.plan import Launch, Plan, Specialisation, Target
from opwright.ir.printer import show
from opwright.runtime import llvm
from opwright.schedule import Schedule, schedule
from opwright.schedule.report import show_schedule

__all__ = ["compile_plan", "describe"]

LARGE_PLAN = 2500  # instructions, past which the time to compile matters more than that of a call


def compile_plan(function: Function, specialisation: Specialisation, target: Target) -> Plan:
    scheduled = schedule(function, specialisation, target)
    module, launches, sites = _module(scheduled, target)
    machine = (target.triple, target.cpu, target.features)
    binary = compile_ptx(module, target).encode() if target.kind == "cuda" else llvm.compile_object(module, *machine)
    flat = scheduled.flattened
    groups = (flat.inputs, flat.outputs, scheduled.scratch)
    plain: dict[Buffer | Var, Buffer] = {b: Buffer(b.name, b.dtype, b.shape, b.role) for group in groups for b in group}
    inputs, outputs, scratch = (tuple(plain[buffer] for buffer in group) for group in groups)
    launches = tuple(replace(each, args=tuple(plain.get(arg, arg) for arg in each.args)) for each in launches)
    variables = scheduled.sizes, flat.strides, function.scalars, scheduled.units, scheduled.derived
    return Plan(target, inputs, outputs, *variables, scratch, launches, sites, scheduled.repeatable, binary)


def describe(function: Function, specialisation: Specialisation, target: Target) -> str:
    scheduled = schedule(function, specialisation, target)
    module, machine = _module(scheduled, target)[0], (target.triple, target.cpu, target.features)
    code = compile_ptx(module, target) if target.kind == "cuda" else llvm.compile_assembly(module, *machine)
    sections = {
        "Optimised IR": show(scheduled.optimised),
        f"Schedule for {target.cpu}": show_schedule(scheduled.kernels, scheduled.scratch),
        "PTX" if target.kind == "cuda" else "Assembly": code,
    }
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items())


def _module(scheduled: Schedule, target: Target) -> tuple[str, tuple[Launch, ...], tuple[Site, ...]]:
    flat = scheduled.flattened
    scalars = [*scheduled.optimised.scalars, *[stride[0] for stride in flat.strides], scheduled.units]
    scalars += [var for var, _ in scheduled.derived]
    everything: list[Buffer | Var] = [*flat.inputs, *scalars, *flat.outputs, *scheduled.scratch]
    reports = any(stmt.checks for kernel in scheduled.kernels for stmt in kernel.body.stmts)
    stem = re.sub(r"[^A-Za-z0-9]+", "_", scheduled.optimised.name)[:48]
    size = sum(code_size(kernel.body) for kernel in scheduled.kernels)
    sites: list[Site] = []
    declarations: dict[str, None] = {}
    functions: dict[str, str] = {}
    launches = []
    for number, kernel in enumerate(scheduled.kernels):
        name = f"opwright_{stem}_{number}"
        writer = (GpuKernel if target.is_gpu else CpuKernel)(kernel, target, scheduled, sites, reports)
        writer.outlines = size > LARGE_PLAN
        args = tuple(arg for arg in everything if arg in writer.needs)
        functions[name] = writer.text(name, args)
        functions |= writer.definitions
        declarations |= writer.declarations
        launches.append(
            Launch(name, kernel.groups, kernel.team_size * kernel.teams_per_group, writer.shared_bytes, args)
        )
    return "\n".join([*declarations, *functions.values()]), tuple(launches), tuple(sites)
