"""The CPU. Work is complete when the call that submits it returns.

An image is a relocatable ELF object, such as `gcc -c -fPIC` makes. A kernel is called once for each group, on the pool:

    void name(const int64_t *args, int64_t group, int64_t groups);
    const char name_parameters[] = "884";  // optional: the bytes of each argument, so that launches are checked

Each argument has one word of `args`, and a narrow one is in that word's first bytes.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from opwright.runtime import jit, pool
from opwright.runtime.drivers.base import Command, Driver, Memory, Properties, issue

_ALIGNMENT = 64
_MANY_COMMANDS = 4
_STEP_BYTES = 2**26  # of a copy, between looks at Ctrl-C
_copy_with_gil = ctypes.PYFUNCTYPE(None, *[ctypes.c_size_t] * 3)(jit.address_of(ctypes.memmove))


class HostDriver(Driver):
    kind = "host"
    host_addressable = True

    @functools.cached_property
    def properties(self) -> Properties:
        with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
            for line in lines:
                if line.startswith("model name"):
                    return Properties(line.partition(":")[2].strip())
        return Properties(os.uname().machine)

    def allocate(self, nbytes: int, memory: Memory) -> tuple[int, object]:
        owner = np.empty(nbytes + _ALIGNMENT, np.uint8)
        address = owner.ctypes.data
        return address + -address % _ALIGNMENT, owner

    def copy(self, queue: int, source: int, destination: int, nbytes: int) -> None:
        if nbytes < pool.SHARED_COPY_BYTES:  # it keeps the GIL, which is slow to get back
            _copy_with_gil(destination, source, nbytes)
            return
        for done in range(0, nbytes, _STEP_BYTES):
            pool.copy(destination + done, source + done, min(_STEP_BYTES, nbytes - done))

    def load(self, binary: bytes) -> jit.Library:
        return jit.Library(binary)

    def function(self, module: jit.Library, name: str) -> int | None:
        return module.functions.get(name)

    def parameters(self, module: jit.Library, name: str) -> Sequence[int] | None:
        if (address := module.addresses.get(f"{name}_parameters")) is None:
            return None
        digits = ctypes.string_at(address)
        if digits.strip(b"1248"):
            raise ValueError(f"{name}_parameters must be a string of the digits 1, 2, 4 and 8, not {digits!r}")
        return [int(digit) for digit in digits.decode()]

    def launch(
        self, queue: int, function: int, groups: int, threads: int, shared_bytes: int, args: Sequence[int]
    ) -> None:
        pool.parallel()(function, struct.pack(f"{len(args)}Q", *args), groups)

    def prepare(self, commands: Sequence[Command], words: Sequence[int]) -> Callable[..., None]:
        """Gathers all the arguments at once, as Python is slow in the caches that each kernel has just filled."""
        if len(commands) < _MANY_COMMANDS or type(self).launch is not HostDriver.launch:
            return super().prepare(commands, words)
        initial, parallel = np.array(words, np.uint64), pool.parallel()
        positions = np.array([at for command in commands for at in command.operands[3:]], np.intp)
        starts = itertools.accumulate((8 * len(command.operands[3:]) for command in commands), initial=0)
        steps = [(each, each.kind == "launch", start) for each, start in zip(commands, starts, strict=False)]

        def run(ticket: int, *first: int) -> None:
            current, table = (*first, *words[len(first) :]), initial.copy()
            table[: len(first)] = np.array(first, np.uint64)
            args = table[positions]
            address = args.ctypes.data
            for command, is_launch, start in steps:
                if is_launch:
                    parallel(command.function, address + start, current[command.operands[0]])
                else:
                    issue(self, command, current)
            self.signal(0, ticket)

        return run
