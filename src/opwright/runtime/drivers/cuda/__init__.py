"""NVIDIA GPUs, through the driver API alone. Each device uses its primary context, as PyTorch does."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import time
from collections import deque
from collections.abc import Callable, Sequence

from opwright.runtime import elf
from opwright.runtime.drivers.base import Command, DeviceLost, Driver, Memory, Properties
from opwright.runtime.drivers.cuda.api import RING, CudaError, Step, Words, bindings, call, call_aside, current
from opwright.runtime.drivers.cuda.graphs import Graph
from opwright.runtime.timeline import SLICE_SECONDS, lock

_LEGACY_STREAM = 1
_UNTIMED = 2  # CU_EVENT_DISABLE_TIMING
_LOG_BYTES = 8192
_FEWEST_IN_A_GRAPH = 4
_MOST_PARAMETERS = 4096
_SPIN_SECONDS = 0.003  # after which a wait sleeps, for a 64th of the time so far
_CLOCK_NANOSECONDS = 10**10  # for which one reference event serves, as CUDA gives differences in float32
_FAT_BINARY = b"\x50\xed\x55\xba"
# The newest PTX that each CUDA release reads, from the release history in the PTX manual.
_PTX_VERSIONS = {
    12000: 80, 12010: 81, 12020: 82, 12030: 83, 12040: 84, 12050: 85, 12070: 86, 12080: 87, 12090: 88, 13000: 90,
}  # fmt: skip

_yield_without_gil = ctypes.CDLL(None).sched_yield
_users: set[int] = set()  # the process that has opened a GPU


def device_count() -> int:
    """Raises a `RuntimeError` that says why if CUDA cannot be used."""
    call("cuInit", 0)
    return int(call("cuDeviceGetCount"))


class _Queue:
    """A stream, with an event for each of its latest tickets."""

    def __init__(self, context: int) -> None:
        self.stream = _new_stream()
        self.events = (ctypes.c_uint64 * RING)(*[_new_event() for _ in range(RING)])
        words = Words([0, 0])
        self.signal = words.script(context, [("cuEventRecord", words.event, self.stream)], self.events)
        self.query = words.script(context, [("cuEventQuery", words.event)], self.events)
        self.follow = words.script(context, [("cuStreamWaitEvent", self.stream, words.first, 0)])
        self.copy = words.script(context, [("cuMemcpyAsync", words.first, *words.cells, self.stream)])


def _new_event() -> int:
    return int(call("cuEventCreate", _UNTIMED))


def _new_stream() -> int:
    return int(call("cuStreamCreate", bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value))


def _poll(query: Callable[[int], bool], what: int, timeout: float) -> bool:
    """The driver's own waits cannot be interrupted."""
    start = time.monotonic()
    while not query(what):
        waited = time.monotonic() - start
        if waited >= timeout:
            return False
        if waited < _SPIN_SECONDS:
            _yield_without_gil()
        else:
            time.sleep(waited / 64)
    return True


class CudaDriver(Driver):
    kind = "cuda"
    queues = ("compute", "upload", "download")

    def __init__(self, index: int) -> None:
        if _users - {os.getpid()}:
            raise DeviceLost(f"cannot open GPU {index} in a forked child; start the process with 'spawn'")
        try:
            count = device_count()
        except RuntimeError as error:
            raise RuntimeError(f"cannot open GPU {index}: {error}") from None
        if not 0 <= index < count:
            raise RuntimeError(f"cannot open GPU {index}: this process sees {count}, numbered from 0")
        _users.add(os.getpid())
        self._device = call("cuDeviceGet", index)
        self.capacity = int(call("cuDeviceTotalMem", self._device))
        self.context = int(call("cuDevicePrimaryCtxRetain", self._device))
        self.unreachable: deque[tuple[str, int]] = deque()  # handles, each with the function that destroys it
        self._modules: dict[bytes, int] = {}
        self._origin: tuple[int, int] | None = None  # an event, and the host's time at it
        with current(self.context):
            self._queues = [_Queue(self.context) for _ in self.queues]
            self.capture_stream, self._idle_stream = _new_stream(), _new_stream()
            link, self._all_work = _new_event(), _new_event()
        self.native_queue = stream = self._queues[0].stream
        words = Words([0] * (3 + _MOST_PARAMETERS))
        step = self._launch_step(words, words.first, range(len(words.cells)))
        self._launch = words.script(self.context, [step])
        self._record = words.script(self.context, [("cuEventRecord", words.first, words.cells[0])])
        self._query = words.script(self.context, [("cuEventQuery", words.first)])
        self._capturing = words.script(self.context, [("cuStreamIsCapturing", words.first, words.cells[0])])
        order = [("cuEventRecord", link, words.first), ("cuStreamWaitEvent", words.cells[0], link, 0)]
        self._order = words.script(self.context, order)  # the second stream after the first
        self._record_all = None
        with contextlib.suppress(AttributeError):  # older drivers do not have it
            self._record_all = words.script(self.context, [("cuCtxRecordEvent", self.context, self._all_work)])
        self.launch_graph = self._signalling(words, [("cuGraphLaunch", words.cells[0], stream)])

    @functools.cached_property
    def properties(self) -> Properties:
        def attribute(name: str) -> int:
            key = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call("cuDeviceGetAttribute", key, self._device))

        release = call("cuDriverGetVersion")
        return Properties(
            name=call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode(),
            max_groups=attribute("MAX_GRID_DIM_X"),
            max_threads=attribute("MAX_THREADS_PER_BLOCK"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            architecture=(attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")),
            code_version=max((ptx for first, ptx in _PTX_VERSIONS.items() if first <= release), default=70),
            max_shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def allocate(self, nbytes: int, memory: Memory) -> tuple[int, object]:
        """With unified addressing, pinned memory is also mapped, at the same address on the host and every GPU."""
        shared = bindings().CU_MEMHOSTALLOC_PORTABLE | bindings().CU_MEMHOSTALLOC_DEVICEMAP
        if memory != "device" and nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"):
            raise MemoryError
        with current(self.context):
            try:
                address = int(
                    call("cuMemAlloc", nbytes) if memory == "device" else call("cuMemHostAlloc", nbytes, shared)
                )
            except CudaError as error:
                if error.status == "CUDA_ERROR_OUT_OF_MEMORY":
                    raise MemoryError from None
                raise
        return address, ("cuMemFree" if memory == "device" else "cuMemFreeHost", address)

    def free(self, owner: tuple[str, int]) -> None:
        call_aside(self.context, *owner)

    def can_address(self, owner: Driver, memory: Memory, copying: bool) -> bool:
        return owner is self or (isinstance(owner, CudaDriver) and (copying or memory != "device"))

    def load(self, binary: bytes) -> int:
        """Modules are never unloaded: a CUDA graph that another library captured may still launch their kernels."""
        # The driver is not told a binary's size, and would read past the end of one that is cut short.
        if binary.startswith(elf.MAGIC):
            elf.sections(binary)
        elif binary.startswith(_FAT_BINARY) and len(binary) < sum(struct.unpack_from("<6xHQ", binary + b"\xff" * 16)):
            raise ValueError("cannot load the image: the fat binary is cut short")
        options = bindings().CUjit_option
        keys = [options.CU_JIT_ERROR_LOG_BUFFER, options.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        log = bytearray(_LOG_BYTES)
        if binary not in self._modules:
            try:
                module = call_aside(self.context, "cuModuleLoadDataEx", binary + b"\0", 2, keys, [log, _LOG_BYTES])
            except CudaError as error:
                details = log.partition(b"\0")[0].decode(errors="replace")
                raise ValueError(f"cannot load the image: {error}\n{details}".strip()) from None
            self._modules.setdefault(binary, int(module))
        return self._modules[binary]

    def function(self, module: int, name: str) -> int | None:
        try:
            return int(call_aside(self.context, "cuModuleGetFunction", module, name.encode()))
        except CudaError as error:
            if error.status != "CUDA_ERROR_NOT_FOUND":
                raise
            return None

    def parameters(self, module: int, name: str) -> Sequence[int] | None:
        if call("cuDriverGetVersion") < 12040:
            return None
        function, sizes = self.function(module, name), list[int]()
        with current(self.context):
            try:
                while True:
                    sizes.append(call("cuFuncGetParamInfo", function, len(sizes)))
            except CudaError as error:
                return sizes if error.status == "CUDA_ERROR_INVALID_VALUE" else None

    def reserve_shared(self, function: int, shared_bytes: int) -> None:
        limit = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with current(self.context), lock:
            if shared_bytes > call("cuFuncGetAttribute", limit, function):
                try:
                    call("cuFuncSetAttribute", function, limit, shared_bytes)
                except CudaError as error:
                    raise ValueError(f"the kernel cannot have {shared_bytes} more bytes of shared memory") from error

    def resident_groups(self, function: int, threads: int, shared_bytes: int) -> int:
        most = bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        with current(self.context):
            if threads > call("cuFuncGetAttribute", most, function):
                return 0
            return int(call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared_bytes))

    def copy(self, queue: int, source: int, destination: int, nbytes: int) -> None:
        self._queues[queue].copy(destination, source, nbytes)

    def launch(
        self, queue: int, function: int, groups: int, threads: int, shared_bytes: int, args: Sequence[int]
    ) -> None:
        if len(args) > _MOST_PARAMETERS:
            raise ValueError(f"a kernel has at most {_MOST_PARAMETERS} arguments")
        self._launch(function, groups, threads, shared_bytes, *args)

    def call(self, queue: int, function: Callable[..., object], args: Sequence[int]) -> None:
        with current(self.context):
            function(self.native_queue, *args)

    def prepare(self, commands: Sequence[Command], words: Sequence[int]) -> Callable[..., None]:
        with current(self.context):
            self._destroy_unreachable()
        if any(command.kind == "call" for command in commands):
            eager = super().prepare(commands, words)
        else:
            table, steps = Words(words), []
            for _, function, operands in commands:
                if function:
                    steps.append(self._launch_step(table, function, operands))
                else:
                    source, destination, nbytes = (table.cells[at] for at in operands)
                    steps.append(("cuMemcpyAsync", destination, source, nbytes, self.native_queue))
            eager = self._signalling(table, steps)
        return Graph(self, commands, words, eager).run if len(commands) >= _FEWEST_IN_A_GRAPH else eager

    def _destroy_unreachable(self) -> None:
        with contextlib.suppress(IndexError):
            while self.unreachable:
                call(*self.unreachable.popleft())

    def _launch_step(self, words: Words, function: object, operands: Sequence[int]) -> Step:
        groups, threads, shared_bytes = (words.cells[at] for at in operands[:3])
        grid = (groups, 1, 1, threads, 1, 1, shared_bytes)
        return ("cuLaunchKernel", function, *grid, self.native_queue, words.table(operands[3:]), 0)

    def _signalling(self, words: Words, steps: list[Step]) -> Callable[..., None]:
        record = ("cuEventRecord", words.event, self.native_queue)
        return words.script(self.context, [*steps, record], self._queues[0].events)

    def signal(self, queue: int, ticket: int) -> None:
        self._queues[queue].signal(ticket)

    def wait(self, queue: int, ticket: int, timeout: float) -> bool:
        return _poll(self._queues[queue].query, ticket, timeout)

    def _wait_for_event(self, event: int) -> None:
        while not _poll(self._query, event, SLICE_SECONDS):
            pass

    def follow(self, queue: int, other: Driver, other_queue: int, ticket: int) -> bool:
        if isinstance(other, CudaDriver):
            self._queues[queue].follow(other._queues[other_queue].events[ticket % RING])
        return isinstance(other, CudaDriver)

    def clock(self, queue: int) -> Callable[[], int]:
        return self.stream_clock(self._queues[queue].stream)

    def stream_clock(self, stream: int) -> Callable[[], int]:
        if self._origin is None or time.perf_counter_ns() - self._origin[1] > _CLOCK_NANOSECONDS:
            best, *others = sorted(self._bracket() for _ in range(5))  # another thread may get in the way of some
            self._origin = best[1:]
            self.unreachable.extend(("cuEventDestroy", event) for _, event, _ in others)
        (origin, start), event = self._origin, self._recorded(stream)

        @functools.cache
        def read() -> int:
            self._wait_for_event(event)  # another library's stream may still be busy
            with current(self.context):
                milliseconds: float = call("cuEventElapsedTime", origin, event)
                call("cuEventDestroy", event)
            return start + round(milliseconds * 1e6)

        return read

    def _bracket(self) -> tuple[int, int, int]:
        """How long the host took to see a new event happen, the event, and the middle of that time."""
        event = self._recorded(self._idle_stream)
        before = time.perf_counter_ns()
        self._record(event, self._idle_stream)
        while not self._query(event):
            pass
        width = time.perf_counter_ns() - before
        return width, event, before + width // 2

    def _recorded(self, stream: int) -> int:
        with current(self.context):
            event = int(call("cuEventCreate", 0))
        self._record(event, stream)
        return event

    def is_capturing(self, stream: int) -> bool:
        status = ctypes.c_int()
        self._capturing(stream, ctypes.addressof(status))
        return bool(status)

    def hand_over(self, consumer: int | None) -> None:
        if consumer not in (-1, self.native_queue):  # -1 asks for no ordering
            self._order(self.native_queue, consumer or _LEGACY_STREAM)

    def take_over(self, producer: int | None) -> None:
        """Orders the first queue after another library's stream."""
        self._order(producer or _LEGACY_STREAM, self.native_queue)

    def drain(self) -> None:
        if self._record_all is None:
            call_aside(self.context, "cuCtxSynchronize")  # whose thread costs 100 us
            return
        self._record_all()
        self._wait_for_event(self._all_work)
        with current(self.context):
            call("cuCtxSynchronize")  # has nothing left to wait for, but flushes what kernels have printed
