"""Turns a call into plugin layers of one kernel each.

A layer has no workspace, and may write only its outputs. If each array is written by one kernel, it is an output of
that layer. Otherwise all arrays and a status word lie in one workspace tensor, which each layer takes and returns as an
alias, and a last layer copies the results out. It is one tensor because Torch-TensorRT reports that aliases break
in a plugin with several outputs.
"""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from opwright import dtypes
from opwright.codegen.ptx import compile_ptx
from opwright.dtypes import int32, int64
from opwright.hosts.tensorrt.calls import Call, Port
from opwright.hosts.tensorrt.kernels import STATUS, Everywhere, LayerKernel, Say
from opwright.ir import expr as ir
from opwright.ir.expr import MAX_SIZE, ONE, TRUE, ZERO, Expr, Var, const, equal, maximum, minimum, select, substitute
from opwright.ir.nodes import Block, If, Let, Site, Stmt, Store
from opwright.ir.plan import Target
from opwright.runtime import llvm
from opwright.schedule import schedule
from opwright.schedule.nodes import Flat, Kernel, read

_PROBLEMS = (
    Site("ValueError", "the shapes do not fit its signature, or pass the sizes that the engine was built for"),
    Site("ValueError", "a tensor is not aligned to 16 bytes"),
    Site("RuntimeError", "its workspace is not aliased; build with PreviewFeature.ALIASED_PLUGIN_IO_10_03"),
)
_HALF = 1 << 30  # a size reaches a kernel as two int32 digits in this base
_THREADS, _MOST_GROUPS = 256, 4096  # of a kernel that only copies


@dataclass(frozen=True, eq=False)
class Layer:
    """Sizes are in the dynamic axes of `call`, whose inputs come first among the layer's."""

    call: Call
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    aliases: bool  # its one output is its last input's memory
    kernel: str
    binary: bytes
    groups: Expr
    threads: int
    shared_bytes: int
    extras: tuple[Expr, ...]


def layers_of(call: Call, target: Target) -> list[Layer]:
    """The ports of `call.outputs` are among their outputs."""
    return _Planner(call, target).layers()


def _when(condition: Expr, *stmts: Stmt) -> If:
    return If(condition, Block(stmts), Block(()))


def _without_saturation(expr: Expr) -> Expr:
    """Undoes `capacity`, whose floats TensorRT's sizes lack. It refuses to allocate such a tensor all the same."""
    return expr.args[2] if expr.op == "select" and ir.is_const(expr.args[1], MAX_SIZE) else expr


def _whole(port: Port) -> Flat:
    """With 64-bit offsets, since it is also written at sizes that the schedule does not expect."""
    return Flat("result", port.dtype, (ir.product(port.shape),), "output", alignment=port.dtype.itemsize)


class _Planner:
    def __init__(self, call: Call, target: Target) -> None:
        self.call, self.target, function = call, target, call.ahead.function
        self.scheduled = scheduled = schedule(function, call.ahead.specialisation(target), target)
        pairs = zip(function.sizes, scheduled.sizes, strict=True)
        self.values = {var: call.sizes[size] // factor for size, (var, factor) in pairs}
        self.values[scheduled.units] = const(target.units)
        self.kernels = [kernel for kernel in scheduled.kernels if kernel.groups.hi > 0]
        self.sites: list[Site] = []

    def layers(self) -> list[Layer]:
        written = [buffer for kernel in self.kernels for buffer in kernel.body.writes]
        is_simple = len(written) == len(set(written)) and not self.call.ahead.lowered.counts
        made = set(self.scheduled.flattened.inputs).union(*[kernel.memory for kernel in self.kernels])
        for kernel in self.kernels:
            made |= {buffer for buffer in kernel.body.writes if isinstance(buffer, Flat)}
            is_simple &= all(each in made for each in kernel.body.uses if isinstance(each, Flat))
            is_simple &= not any(stmt.checks for stmt in kernel.body.stmts)
        return self.with_tensors() if is_simple else self.with_workspace()

    def outside(self, size: Expr) -> Expr:
        """One of the schedule's sizes, in terms of the dynamic axes."""
        return substitute(ir.rewrite(size, _without_saturation), self.values)

    def words(self, buffer: Flat) -> Expr:
        """Of int32, which TensorRT has whatever the array's type. They are whole vectors, and never none."""
        return 4 * maximum(ir.ceil_div(self.outside(buffer.size) * buffer.dtype.itemsize, 16), 1)

    def with_tensors(self) -> list[Layer]:
        results = dict(zip(self.scheduled.flattened.outputs, self.call.outputs, strict=True))
        ports = {buffer: Port(int32, (self.words(buffer),)) for buffer in self.scheduled.scratch} | results
        kernels, layers = self.kernels or [self.idle([])], []
        for kernel in kernels:
            made = [each for each in ports if each in kernel.body.writes]
            if kernel is kernels[-1]:
                made += [each for each in results if not any(each in other.body.writes for other in kernels)]
            inputs = [port for each, port in ports.items() if each in kernel.body.uses and each not in made]
            outputs = [ports[each] for each in made]
            places: dict[Flat, Expr] = {each: p.address for each, p in ports.items() if p in inputs + outputs}
            problem, wholes = (
                self.problem([*inputs, *outputs]),
                {p: _whole(p) for p in outputs if p in results.values()},
            )
            places |= {whole: port.address for port, whole in wholes.items()}
            failing = self.failing(problem, _PROBLEMS[:2], wholes)
            body = [_when(equal(problem, 0), *self.running(kernel)), *failing]
            layers += [self.layer(kernel, body, inputs, outputs, places)] if outputs else []
        return layers

    def with_workspace(self) -> list[Layer]:
        offsets: dict[Flat, Expr] = {}
        total: Expr = ZERO
        for buffer in (STATUS, *self.scheduled.flattened.outputs, *self.scheduled.scratch):
            offsets[buffer], total = 4 * total, total + self.words(buffer)
        kernels, layers, before = self.kernels, [], list[Port]()
        if not kernels or any(stmt.checks or stmt.may_hang for stmt in kernels[0].body.stmts):
            kernels = [self.idle([]), *kernels]  # its blocks would race with the clearing of the status word
        self.sites += _PROBLEMS
        for kernel in kernels:
            workspace = Port(int32, (total,))
            problem = self.problem([workspace])
            if before:
                problem = select(equal(before[0].address, workspace.address), problem, 3)
            first = ir.index_var(ONE)
            report = Everywhere(first, Block((Store(STATUS, (ZERO,), problem, guard=problem > 0 if before else TRUE),)))
            body = [report, _when(equal(problem, 0), *self.running(kernel))]
            places = {buffer: workspace.address + offset for buffer, offset in offsets.items()}
            layers.append(self.layer(kernel, body, before, [workspace], places, aliases=bool(before)))
            before = [workspace]
        return [*layers, self.delivering(before[0], places)]

    def delivering(self, workspace: Port, places: Mapping[Flat, Expr]) -> Layer:
        """Copies the results out of the workspace, packed to their true sizes."""
        outputs, status = self.call.outputs, read(STATUS, ZERO)
        sources, wholes = {port: _whole(port) for port in outputs}, {port: _whole(port) for port in outputs}
        addresses = {STATUS: places[STATUS]} | {whole: port.address for port, whole in wholes.items()}
        addresses |= {sources[p]: places[b] for p, b in zip(outputs, self.scheduled.flattened.outputs, strict=True)}
        copies = []
        for port in outputs:
            shape = list(port.shape)
            for axis, count in port.counts.items():
                shape[axis] = maximum(minimum(read(sources[count], ZERO), shape[axis]), 0)
            index = ir.index_var(ir.product(shape))
            at: Expr = index
            for axis in sorted(port.counts.keys() - {0}):  # each row of this axis is followed by a gap
                row, inner = ir.product(shape[axis:]), ir.product(port.shape[axis + 1 :])
                at += index // maximum(row, 1) * (port.shape[axis] - shape[axis]) * inner
            copies.append(Everywhere(index, Block((Store(wholes[port], (index,), read(sources[port], at)),))))
        body = [_when(equal(status, 0), *copies), *self.failing(status, self.sites, wholes)]
        return self.layer(self.idle(outputs), body, [workspace], outputs, addresses)

    def problem(self, ports: Sequence[Port]) -> Expr:
        """0, or 1 plus a position in `_PROBLEMS`."""
        aligned = ir.all_of(equal(port.address & 15, 0) for port in [*self.call.inputs, *ports])
        return select(self.call.fits, select(aligned, ZERO, 2), 1)

    def running(self, kernel: Kernel) -> list[Stmt]:
        """The kernel, after what a host would have computed for it."""
        known = [Let(var, value) for var, value in [*self.values.items(), *self.scheduled.derived]]
        return [*known, _when(kernel.groups > 0, *kernel.body.stmts)]

    def failing(self, problem: Expr, sites: Sequence[Site], wholes: Mapping[Port, Flat]) -> list[Stmt]:
        """An engine cannot raise, and a trap would end the process's use of the GPU. So the results show it."""
        stmts: list[Stmt] = []
        for port, whole in wholes.items():
            dtype, index = dtypes.computed_as(port.dtype), ir.index_var(whole.size)
            value = math.nan if dtype.is_float else dtypes.limits(dtype)[dtype.kind == "uint"]
            mark = const(value if port in self.call.results else 0, dtype)
            stmts += [] if port.counts else [Everywhere(index, Block((Store(whole, (index,), mark),)))]
        for number, site in enumerate(sites if wholes else (), 1):
            where = f" ({Path(site.span.file).name}, line {site.span.line})" if site.span else ""
            stmts.append(_when(equal(problem, number), Say(f"{site.error} in {self.call.name}: {site.message}{where}")))
        return [_when(problem > 0, *stmts)]

    def idle(self, ports: Sequence[Port]) -> Kernel:
        """With no work of its own, and enough threads to copy these."""
        elements = sum([ir.product(port.shape) for port in ports], start=ONE)
        groups = maximum(minimum(ir.ceil_div(elements, 2 * _THREADS), _MOST_GROUPS), 1)
        team = Var("team", int64, (0, _THREADS * _MOST_GROUPS))
        return Kernel(Block(()), groups, 1, _THREADS, 0, team, Var("thread", int64, (0, 0)))

    def layer(
        self,
        kernel: Kernel,
        body: Sequence[Stmt],
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        places: Mapping[Flat, Expr],
        aliases: bool = False,
    ) -> Layer:
        call, target = self.call, self.target
        inputs = [*call.inputs, *inputs]
        writer = LayerKernel(replace(kernel, body=Block(tuple(body))), target, self.scheduled, self.sites, False)
        pairs = zip(self.scheduled.flattened.inputs, call.inputs, strict=True)
        writer.places = {**{buffer: port.address for buffer, port in pairs}, **places}
        digits = {axis: (Var("high", int32, (0, _HALF)), Var("low", int32, (0, _HALF))) for axis in call.dynamic}
        writer.sizes = {axis: ir.cast(a, int64) * _HALF + ir.cast(b, int64) for axis, (a, b) in digits.items()}
        words = [digit for pair in digits.values() for digit in pair]
        text = writer.text("KERNEL", (*[p.address for p in inputs], *words, *[p.address for p in outputs]))
        module = "\n".join([*writer.declarations, text, *writer.definitions.values()])
        stem = re.sub(r"[^A-Za-z0-9]+", "_", call.name)[:48]
        name = f"opwright_{stem}_{hashlib.sha256(module.encode()).hexdigest()[:12]}"
        module = module.replace("@KERNEL", f"@{name}")
        machine = target.triple, target.cpu, target.features
        binary = (
            compile_ptx(module, target).encode() if target.kind == "cuda" else llvm.compile_object(module, *machine)
        )
        groups = maximum(minimum(self.outside(kernel.groups), kernel.groups.hi), 1)
        extras = tuple(part for axis in call.dynamic for part in (axis // _HALF, axis % _HALF))
        launch = groups, writer.threads, writer.shared_bytes, extras
        return Layer(call, tuple(inputs), tuple(outputs), aliases, name, binary, *launch)
