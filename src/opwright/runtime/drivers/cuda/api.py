"""Calling the CUDA driver: through cuda-bindings, or where time matters through a script that script.ll runs."""

from __future__ import annotations

import _thread
import ctypes
import functools
import string
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from opwright.runtime import jit, llvm
from opwright.runtime.drivers.base import DeviceLost
from opwright.runtime.timeline import SLICE_SECONDS

RING = 1024  # events of a queue, used in turn; more than the tickets that it may run ahead

_LIBRARY = "libcuda.so.1"
_VERSION_2 = ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuGraphAddKernelNode", "cuGraphExecKernelNodeSetParams")
_NOT_READY, _RELAXED_CAPTURE = 600, 2
_FAULTS = {214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 999}  # these spoil the context
_MOST_ARGUMENTS = 11  # of cuLaunchKernel


class CudaError(RuntimeError):
    """A call to the CUDA driver failed."""

    def __init__(self, function: str, status: str) -> None:
        super().__init__(function, status)
        self.function, self.status = function, status

    def __str__(self) -> str:
        return f"{self.function} failed with {self.status}"


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError:
        raise RuntimeError(f"no NVIDIA driver is installed: {_LIBRARY} could not be loaded") from None


@functools.cache
def bindings() -> Any:
    _library()
    return _bindings()


def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RuntimeError(f"using a GPU needs the cuda-bindings package: {error}") from None
    return driver


@functools.cache
def native_address(name: str) -> int:
    """The address of a driver function, such as "cuLaunchKernel", for native code. Stream 0 is the legacy stream."""
    return jit.address_of(_library()[name + "_v2" * (name in _VERSION_2)])


def fail(function: str, code: int) -> NoReturn:
    status = next((each.name for each in _bindings().CUresult if each == code), f"CUDA error {code}")
    if code in _FAULTS:
        raise DeviceLost(f"{function} found {status} ({code}); only a new process can use this GPU again")
    raise CudaError(function, status)


def call(function: str, *args: object) -> Any:
    """Returns the function's last result, if it has any."""
    status, *results = getattr(bindings(), function)(*args)
    if status != 0:
        fail(function, int(status))
    return results[-1] if results else None


@contextmanager
def current(context: int) -> Iterator[None]:
    """Makes a context current, and keeps our calls from spoiling a graph capture on another stream."""
    # Ctrl-C arrives on entering a Python function or after a call, so each change and its undoing is a native call.
    push, pop, exchange = map(_native, ("cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"))
    cells, status = (ctypes.c_uint64 * 2)(_RELAXED_CAPTURE, 0), 0
    mode = ctypes.addressof(cells)
    try:
        if status := push(context):
            fail("cuCtxPushCurrent", status)
        try:
            exchange(mode)
            yield
        finally:
            exchange(mode)
    finally:
        if not status:
            pop(mode + 8)


def call_aside(context: int, function: str, *args: object) -> Any:
    """For a function that may wait for the GPU. Ctrl-C ends the wait for it, and it goes on on a thread of its own."""
    outcome: list[Any] = []
    running = threading.Lock()

    def run() -> None:
        try:
            with current(context):
                outcome.append(call(function, *args))
        except BaseException as error:
            outcome.append(error)
        running.release()

    running.acquire()
    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # the interpreter is shutting down, or has too many threads
        run()
    while not running.acquire(timeout=SLICE_SECONDS):
        pass
    if isinstance(outcome[0], BaseException):
        raise outcome.pop()
    return outcome[0]


@functools.cache
def _native(name: str) -> Callable[[int], int]:
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_uint64)(native_address(name))


class Cell(NamedTuple):
    """An argument that a script reads from memory each time that it runs."""

    address: int


Step = tuple[Any, ...]  # a driver function's name, and its arguments: numbers or cells


class Words:
    """The cells of some scripts. A script's arguments go to `first` and then to `cells`."""

    def __init__(self, values: Sequence[int]) -> None:
        self._memory = (ctypes.c_uint64 * (2 + len(values)))(0, 0, *values)
        start = ctypes.addressof(self._memory)
        # `event` gets the one of the script's events that has the position `first`.
        self.event, self.first, *self.cells = map(Cell, range(start, start + 8 * len(self._memory), 8))
        self._tables: list[object] = []

    def table(self, positions: Sequence[int]) -> int:
        """The address of an array of pointers to cells, which is how a kernel's parameters are given."""
        # Old drivers cannot say how many a kernel has, and would read past too short an array.
        pointers = [self.cells[at].address for at in positions] + [self.first.address] * 32
        self._tables.append(table := (ctypes.c_uint64 * len(pointers))(*pointers))
        return ctypes.addressof(table)

    def script(self, context: int, steps: Sequence[Step], events: Any = None) -> Callable[..., Any]:
        """A function that takes the steps in that context, keeping the GIL. It returns False if one is not ready."""
        constants = (ctypes.c_uint64 * (1 + _MOST_ARGUMENTS * len(steps)))()
        rows: list[int] = []
        for at, (name, *args) in enumerate(steps):
            rows.append(native_address(name))
            for position, arg in enumerate(args + [0] * (_MOST_ARGUMENTS - len(args)), at * _MOST_ARGUMENTS):
                if not isinstance(arg, Cell):
                    constants[position] = arg
                rows.append(arg.address if isinstance(arg, Cell) else ctypes.addressof(constants) + 8 * position)
        names = ["cuCtxPushCurrent", *[step[0] for step in steps]]
        head = (self.event.address, ctypes.addressof(events) if events else 0, context, len(steps))
        program = struct.pack(f"{len(head) + len(rows)}Q", *head, *rows)

        def ended(code: int, step: int) -> bool:
            return False if code == _NOT_READY else fail(names[step], code)

        return jit.python_function(_interpreter(), (program, ended, True, self, constants, events))


@functools.cache
def _interpreter() -> int:
    arguments = range(1, 1 + _MOST_ARGUMENTS)
    source = string.Template(Path(__file__).with_name("script.ll").read_text()).substitute(
        ring=RING,
        row_words=1 + _MOST_ARGUMENTS,
        load_arguments="\n".join(
            f"%at{n} = getelementptr ptr, ptr %row, i64 {n}\n%cell{n} = load ptr, ptr %at{n}\n"
            f"%arg{n} = load i64, ptr %cell{n}"
            for n in arguments
        ),
        arguments=", ".join(f"i64 %arg{n}" for n in arguments),
    )
    names = ("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode")
    imports = {name: native_address(name) for name in names} | jit.python_imports(source)
    return jit.Library(llvm.compile_object(source, level=0), imports, permanent=True)["run"]
