"""A GPU simulated on the CPU, so that GPU kernels can be tested anywhere. The code itself is in simulator.ll.

Its images are host objects, whose kernels are `void kernel(const int64_t *args)` and may call:

    i32 ow_thread(), i32 ow_group(), i32 ow_groups()
    ptr ow_shared()                         aligned to 16, filled with 0xFF for each block, ends at a guard page
    void ow_barrier()                       bar.sync
    void ow_warp_barrier(i32 mask)          bar.warp.sync
    i32 ow_shuffle(i32 mask, i32 value, i32 source_lane)        shfl.sync.idx
    void ow_fault(i32 code)                 ends the launch; 1 is a misaligned access

Blocks run one after another, and a block's threads take turns, both in an order that the seed fixes.
As on hardware, nothing waits for a thread that has exited.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import mmap
import os
import string
import struct
from collections.abc import Sequence
from pathlib import Path

from opwright.runtime import jit, llvm
from opwright.runtime.drivers.base import Properties
from opwright.runtime.drivers.host import HostDriver

# An H100's limits, but few multiprocessors, so that small inputs already fill the machine.
PROPERTIES = Properties(
    name="GPU simulator",
    max_groups=2**31 - 1,
    max_threads=1024,
    multiprocessors=2,
    architecture=(9, 0),
    max_shared_bytes=227 * 1024,
)
_RESIDENT_THREADS, _RESIDENT_SHARED_BYTES = 2048, 228 * 1024  # of one multiprocessor
_STACK_BYTES = 256 * 1024
_SHARED_REGION_BYTES = 256 * 1024
_MUTEX_BYTES = 128
_Simulate = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)


class SimulationError(RuntimeError):
    """A kernel did what would hang, fault or be undefined on a GPU."""


class _Cause(enum.IntEnum):
    MISALIGNED = 1
    DEADLOCK = 2
    BAD_SOURCE = 3
    BAD_MASK = 4
    BAD_LAUNCH = 5
    OTHER_FAULT = 6


_MESSAGES = {
    _Cause.MISALIGNED: "thread {} made a misaligned access",
    _Cause.DEADLOCK: "deadlock: every thread of a block waits at a barrier or shuffle that others will never reach",
    _Cause.BAD_SOURCE: "thread {} shuffled from a lane that is outside the mask or has exited",
    _Cause.BAD_MASK: "thread {} gave a warp operation a mask without its own lane",
    _Cause.BAD_LAUNCH: "the grid or the shared memory is beyond the device's limits",
    _Cause.OTHER_FAULT: "thread {} reported a fault",
}


def simulate_address() -> int:
    """`int32_t simulate(kernel, const int64_t *args, int64_t groups, int64_t threads, int64_t shared_bytes)`.

    It returns 0, or a code for `check`. Launches from several threads take turns.
    """
    return _native()["simulate"]


def check(code: int) -> None:
    """Raises the `SimulationError` that a result of `simulate` stands for, if any."""
    if code:
        raise SimulationError(f"simulated GPU: {_MESSAGES[_Cause(code & 255)].format(code >> 8)}")


def set_seed(seed: int) -> None:
    """Fixes the order of blocks and threads in each later launch."""
    ctypes.c_uint64.from_address(_native()["seed"]).value = seed * 0x9E3779B97F4A7C15


class SimulatorDriver(HostDriver):
    kind = "simulator"
    properties = PROPERTIES

    def load(self, binary: bytes) -> jit.Library:
        return jit.Library(binary, _native().functions)

    def launch(
        self, queue: int, function: int, groups: int, threads: int, shared_bytes: int, args: Sequence[int]
    ) -> None:
        words = struct.pack(f"{len(args)}Q", *args)
        check(_Simulate(simulate_address())(function, words, groups, threads, shared_bytes))

    def resident_groups(self, function: int, threads: int, shared_bytes: int) -> int:
        by_memory = _RESIDENT_SHARED_BYTES // max(shared_bytes, 1)
        return min(32, _RESIDENT_THREADS // threads, by_memory)


def stack_switch(architecture: str) -> tuple[list[str], int]:
    """`void switch_stack(void **save, void **load)`, and where in its frame it keeps the return address."""
    if architecture == "x86_64":
        saved = ["%rbp", "%rbx", "%r12", "%r13", "%r14", "%r15"]
        pushes, pops = [f"pushq {name}" for name in saved], [f"popq {name}" for name in reversed(saved)]
        return [*pushes, "movq %rsp, (%rdi)", "movq (%rsi), %rsp", *pops, "retq"], 48
    pairs = [f"x{n}, x{n + 1}" for n in range(19, 31, 2)] + [f"d{n}, d{n + 1}" for n in range(8, 16, 2)]
    stores, loads = ([f"{op} {pair}, [sp, #{16 * i}]" for i, pair in enumerate(pairs)] for op in ("stp", "ldp"))
    swap = ["mov x9, sp", "str x9, [x0]", "ldr x9, [x1]", "mov sp, x9"]
    return ["sub sp, sp, #160", *stores, *swap, *loads, "add sp, sp, #160", "ret"], 88


def _source(architecture: str) -> str:
    instructions, return_offset = stack_switch(architecture)
    assembly = [".text", ".globl switch_stack", ".hidden switch_stack", ".p2align 4", "switch_stack:", *instructions]
    body = string.Template(Path(__file__).with_suffix(".ll").read_text()).substitute(
        {cause.name: cause.value for cause in _Cause},
        max_groups=PROPERTIES.max_groups,
        max_shared_bytes=PROPERTIES.max_shared_bytes,
        stack_stride=mmap.PAGESIZE + _STACK_BYTES,
        return_offset=return_offset,
    )
    return "".join(f'module asm "{line}"\n' for line in assembly) + body


def _native() -> jit.Library:
    with llvm.lock:
        return _build()


@functools.cache
def _build() -> jit.Library:
    library = jit.Library(llvm.compile_object(_source(jit.architecture())), permanent=True)
    shared = _guarded_regions(1, _SHARED_REGION_BYTES)
    ctypes.c_uint64.from_address(library["shared_end"]).value = shared + mmap.PAGESIZE + _SHARED_REGION_BYTES
    ctypes.c_uint64.from_address(library["stacks"]).value = _guarded_regions(PROPERTIES.max_threads, _STACK_BYTES)
    os.register_at_fork(after_in_child=lambda: ctypes.memset(library["mutex"], 0, _MUTEX_BYTES))
    return library


def _guarded_regions(count: int, nbytes: int) -> int:
    """Maps, for good, `count` times a guard page and a region, and then a last guard page."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_ssize_t
    stride, wide = mmap.PAGESIZE + nbytes, ctypes.c_size_t
    size = count * stride + mmap.PAGESIZE
    start = int(libc.mmap(None, wide(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, wide(0)))
    regions = range(start + mmap.PAGESIZE, start + size, stride)
    if start == -1 or any(libc.mprotect(wide(at), wide(nbytes), mmap.PROT_READ | mmap.PROT_WRITE) for at in regions):
        raise MemoryError(f"the GPU simulator cannot map {size} bytes")
    return start
