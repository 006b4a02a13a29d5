"""Replays many commands as one CUDA graph, whatever their words."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opwright.runtime.drivers.base import Command, DeviceLost
from opwright.runtime.drivers.cuda.api import CudaError, Words, bindings, call, current

if TYPE_CHECKING:
    from opwright.runtime.drivers.cuda import CudaDriver

_EXECUTABLES = 8  # so that buffers that take turns need no updates
_SET_DEPENDENCIES = 1
_BUILDS = 8  # that may fail, before all runs are eager
_REBUILDS = 2  # after which a command becomes a child graph; one may be no more than an arena that grew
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
    """A straight line of nodes, since slots may share memory.

    The first run is `eager`, which lets libraries set themselves up. So is one that the graph cannot be made to fit.
    Copies and calls are captured in line, where a library's kernel can start while the one before it ends. Those whose
    words keep changing become child graphs, as only these can be replaced.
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
        self.nodes: dict[int, int] = {}  # of the launches and the child graphs, by command
        self.rebuilds: Counter[int] = Counter()  # that each other command has caused
        self.template: tuple[int, tuple[int, ...]] | None = None  # and its first words
        self.owned: list[tuple[str, int]] = []  # with the function that destroys each
        weakref.finalize(self, driver.unreachable.extend, self.owned).atexit = False

    def run(self, ticket: int, *first: int) -> None:
        executable = self.executables.get(first)
        if executable is None and self.is_warm and self.builds_left:
            try:
                with current(self.driver.context):
                    executable = self._executable(first)
                self.executables[first] = executable
            except DeviceLost:
                raise
            except Exception:  # CUDA cannot capture or update everything; a true error happens again below
                self._forget()
                self.builds_left -= 1
        if executable is None:
            self.eager(ticket, *first)
            self.is_warm = True
        else:
            self.driver.launch_graph(ticket, executable)

    def _forget(self) -> None:
        self.executables, self.updates, self.nodes, self.template = {}, {}, {}, None
        while self.owned:
            self.driver.unreachable.append(self.owned.pop())

    def _executable(self, first: tuple[int, ...]) -> int:
        graph, built = self.template = self.template or (self._build(first), first)
        old = next(iter(self.executables)) if len(self.executables) >= _EXECUTABLES else built
        changed = bytes(map(operator.ne, old, first))
        update, singly = self.updates.get(changed) or self._plan_update(changed)
        if fixed := [at for at in singly if at not in self.nodes]:
            self.rebuilds.update(fixed)
            self._forget()
            return self._executable(first)
        if len(self.executables) >= _EXECUTABLES:
            executable = self.executables.pop(old)
        else:
            executable = int(call("cuGraphInstantiate", graph, 0))
            self.owned.append(("cuGraphExecDestroy", executable))
        words = (*first, *self.initial[len(first) :]) if singly else ()
        for at in singly:
            if at in self.kernels:
                self.kernels[at].grid[0] = words[self.commands[at].operands[0]]
            else:
                with self._child(at, words) as child:
                    call("cuGraphExecChildGraphNodeSetParams", executable, self.nodes[at], child)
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
        words = (*first, *self.initial[len(first) :])
        with contextlib.ExitStack() as stack:
            unsettled = [at for at, count in self.rebuilds.items() if count >= _REBUILDS]
            children = {at: stack.enter_context(self._child(at, words)) for at in unsettled}

            def record() -> None:
                for at, command in enumerate(self.commands):
                    if at in children:
                        self._add_child(at, children[at])
                    elif command.kind == "launch":
                        self._add_launch(at, words)
                    else:
                        self._issue(at, words)

            graph = self._captured(record)
        self.owned.append(("cuGraphDestroy", graph))
        return graph

    def _add_launch(self, at: int, words: Sequence[int]) -> None:
        _, function, operands = self.commands[at]
        groups, threads, shared_bytes = (words[position] for position in operands[:3])
        table = self.words.table(operands[3:])
        self.kernels[at] = _KernelNode(function, (groups, 1, 1), (threads, 1, 1), shared_bytes, table)
        step = ("cuLaunchKernel", function, groups, 1, 1, threads, 1, 1, shared_bytes, self.driver.capture_stream)
        self.words.script(self.driver.context, [(*step, table, 0)])(0, *words)
        (self.nodes[at],) = self._frontier()[1]

    def _add_child(self, at: int, child: int) -> None:
        graph, last = self._frontier()
        before = list(map(bindings().CUgraphNode, last))
        self.nodes[at] = int(call("cuGraphAddChildGraphNode", graph, before, len(before), child))
        node = ctypes.c_uint64(self.nodes[at])
        self._native("cuStreamUpdateCaptureDependencies", ctypes.addressof(node), 1, _SET_DEPENDENCIES)

    def _frontier(self) -> tuple[int, list[int]]:
        """The graph that is being captured, and the nodes that its next one will follow."""
        _status, _identity, graph, nodes, count = cells = [ctypes.c_uint64() for _ in range(5)]
        self._native("cuStreamGetCaptureInfo", *map(ctypes.addressof, cells))
        return graph.value, list((ctypes.c_uint64 * count.value).from_address(nodes.value))

    def _native(self, function: str, *args: int) -> None:
        """For the functions whose arguments differ between versions of cuda-bindings."""
        self.words.script(self.driver.context, [(function, self.driver.capture_stream, *args)])()

    def _issue(self, at: int, words: Sequence[int]) -> None:
        command, stream = self.commands[at], self.driver.capture_stream
        values = [words[position] for position in command.operands]
        if command.kind == "copy":
            call("cuMemcpyAsync", values[1], values[0], values[2], stream)
        else:
            command.function(stream, *values)

    @contextlib.contextmanager
    def _child(self, at: int, words: Sequence[int]) -> Iterator[int]:
        child = self._captured(lambda: self._issue(at, words))
        try:
            yield child
        finally:
            call("cuGraphDestroy", child)

    def _captured(self, record: Callable[[], None]) -> int:
        stream = self.driver.capture_stream
        try:
            call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            record()
        finally:
            status, graph = bindings().cuStreamEndCapture(stream)
        if status != 0:
            raise CudaError("cuStreamEndCapture", status.name)
        return int(graph)
