"""Replays many commands as one CUDA graph, whatever their words."""

from __future__ import annotations

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from opwright.runtime.drivers.base import Command, DeviceLost
from opwright.runtime.drivers.cuda.api import CudaError, Words, bindings, call, current

if TYPE_CHECKING:
    from opwright.runtime.drivers.cuda import CudaDriver

_EXECUTABLES = 8  # so that buffers that take turns need no updates
_BUILDS = 8  # that may fail, before all runs are eager
_UPDATES = 32  # scripts, one for each set of words that has changed together


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_uint64),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("parameters", ctypes.c_uint64),
        ("unused", ctypes.c_uint64 * 3),
    )


class Graph:
    """A straight line of nodes, since slots may share memory. Copies and calls are captured as child graphs.

    The first run is `eager`, which lets libraries set themselves up. So is one that the graph cannot be made to fit.
    """

    def __init__(
        self, driver: CudaDriver, commands: Sequence[Command], words: Sequence[int], eager: Callable[..., None]
    ) -> None:
        self.driver, self.commands, self.initial, self.eager = driver, commands, words, eager
        self.is_warm, self.builds_left = False, _BUILDS
        self.words = Words(words)
        self.executables: dict[tuple[int, ...], int] = {}  # by the first words that each now has, oldest first
        self.updates: dict[bytes, tuple[Callable[..., Any], list[int]]] = {}
        self.kernels: dict[int, _KernelNode] = {}
        self.nodes = (ctypes.c_uint64 * len(commands))()
        self.template: tuple[int, tuple[int, ...]] | None = None  # and its first words
        self.owned: list[tuple[str, int]] = []  # with the function that destroys each
        weakref.finalize(self, driver.unreachable.extend, self.owned).atexit = False

    def run(self, ticket: int, *first: int) -> None:
        executable = self.executables.get(first)
        if executable is None and self.is_warm and self.builds_left:
            try:
                with current(self.driver.context):
                    executable = self.executables[first] = self._executable(first)
            except DeviceLost:
                raise
            except Exception:  # CUDA cannot capture or update everything; a true error happens again below
                self.executables, self.updates, self.template = {}, {}, None
                self.builds_left -= 1
        if executable is None:
            self.eager(ticket, *first)
            self.is_warm = True
        else:
            self.driver.launch_graph(ticket, executable)

    def _executable(self, first: tuple[int, ...]) -> int:
        if len(self.executables) >= _EXECUTABLES:
            old = next(iter(self.executables))
            executable = self.executables.pop(old)
        else:
            graph, old = self.template = self.template or (self._build(first), first)
            executable = int(call("cuGraphInstantiate", graph, 0))
            self.owned.append(("cuGraphExecDestroy", executable))
        changed = bytes(map(operator.ne, old, first))
        update, singly = self.updates.get(changed) or self._plan_update(changed)
        words = (*first, *self.initial[len(first) :]) if singly else ()
        for at in singly:
            if at in self.kernels:
                self.kernels[at].grid[0] = words[self.commands[at].operands[0]]
            else:
                self._capture(at, words, "cuGraphExecChildGraphNodeSetParams", executable, self.nodes[at])
        update(executable, *first)
        return executable

    def _plan_update(self, changed: bytes) -> tuple[Callable[..., Any], list[int]]:
        """A script that updates kernel nodes, and the nodes that first need a new grid or capture."""
        positions = {at for at, differs in enumerate(changed) if differs}
        stale = [at for at, command in enumerate(self.commands) if positions.intersection(command.operands)]
        steps = [
            ("cuGraphExecKernelNodeSetParams", self.words.first, self.nodes[at], ctypes.addressof(self.kernels[at]))
            for at in stale
            if at in self.kernels
        ]
        singly = [at for at in stale if at not in self.kernels or self.commands[at].operands[0] < len(changed)]
        if len(self.updates) >= _UPDATES:
            self.updates.clear()
        self.updates[changed] = self.words.script(self.driver.context, steps), singly
        return self.updates[changed]

    def _build(self, first: tuple[int, ...]) -> int:
        graph, words = int(call("cuGraphCreate", 0)), (*first, *self.initial[len(first) :])
        self.owned.append(("cuGraphDestroy", graph))
        for at, command in enumerate(self.commands):
            count = min(at, 1)
            if command.kind == "launch":
                groups, threads, shared_bytes = (words[position] for position in command.operands[:3])
                table = self.words.table(command.operands[3:])
                self.kernels[at] = _KernelNode(command.function, (groups, 1, 1), (threads, 1, 1), shared_bytes, table)
                node = ctypes.addressof(self.nodes) + 8 * at
                add = (
                    "cuGraphAddKernelNode",
                    node,
                    graph,
                    count * (node - 8),
                    count,
                    ctypes.addressof(self.kernels[at]),
                )
                self.words.script(self.driver.context, [add])(0, *first)
            else:
                before = [bindings().CUgraphNode(self.nodes[at - 1])] * count
                self.nodes[at] = int(self._capture(at, words, "cuGraphAddChildGraphNode", graph, before, count))
        return graph

    def _capture(self, at: int, words: Sequence[int], function: str, *args: object) -> Any:
        """Captures a copy or a call, and gives the graph to `function` after `args`."""
        command, stream = self.commands[at], self.driver.capture_stream
        values = [words[position] for position in command.operands]
        try:
            call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            if command.kind == "copy":
                call("cuMemcpyAsync", values[1], values[0], values[2], stream)
            else:
                command.function(stream, *values)
        finally:
            status, child = bindings().cuStreamEndCapture(stream)
        if status != 0:
            raise CudaError("cuStreamEndCapture", status.name)
        try:
            return call(function, *args, child)
        finally:
            call("cuGraphDestroy", child)
