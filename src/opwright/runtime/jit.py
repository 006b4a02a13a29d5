"""Loads relocatable ELF objects into this process."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import re
import struct
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from opwright.runtime import elf, llvm

_ELF_MACHINES = {"x86_64": 62, "aarch64": 183}
_SYSTEM_LIBRARIES = ("libm.so.6", "libc.so.6", "libgcc_s.so.1")
_RELOCATABLE = 1
_METH_FASTCALL = 0x80

_serial_numbers = itertools.count()
_unreachable: deque[Any] = deque()  # a finaliser may run under any lock, so it leaves unloading to the next load


class Library:
    """Linked code, with a namespace of its own. Its addresses are valid while it is reachable.

    Undefined symbols come from `imports`, then from the C, math and compiler support libraries.
    A binary that cannot be linked is a `ValueError`.
    """

    def __init__(self, binary: bytes, imports: Mapping[str, int] | None = None, *, permanent: bool = False) -> None:
        symbols = _symbols(binary)
        builder = llvm.binding().JITLibraryBuilder().add_object_img(binary)
        for symbol in symbols:
            if symbol.defined:
                builder.export_symbol(symbol.name)
            else:
                builder.import_symbol(symbol.name, (imports or {}).get(symbol.name) or _system_symbol(symbol.name))
        with llvm.lock:
            _unload()
            try:
                tracker = builder.link(_linker(), f"opwright{next(_serial_numbers)}")
            except RuntimeError as error:
                raise ValueError(f"cannot load the image: {error}; was it built with -fPIC?") from None
        self.addresses: dict[str, int] = {symbol.name: tracker[symbol.name] for symbol in symbols if symbol.defined}
        self.functions = {symbol.name: self[symbol.name] for symbol in symbols if symbol.defined and symbol.is_function}
        if permanent:
            tracker.detach()
        else:
            weakref.finalize(self, _unreachable.append, tracker)

    def __getitem__(self, name: str) -> int:
        return self.addresses[name]


def _symbols(binary: bytes) -> list[elf.Symbol]:
    elf.sections(binary)
    if struct.unpack_from("<HH", binary, 16) != (_RELOCATABLE, _ELF_MACHINES[architecture()]):
        raise ValueError(f"cannot load the image: it is not a relocatable object for {architecture()}, as from gcc -c")
    return elf.symbols(binary)


def _unload() -> None:
    while _unreachable:
        _unreachable.popleft().close()


@functools.lru_cache(maxsize=16)
def rehearse(binary: bytes) -> None:
    """Links a stranger's object in another process first, as LLVM aborts over some damage that no table shows."""
    _symbols(binary)
    source = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as jit; jit.Library(sys.stdin.buffer.read())"
    with contextlib.suppress(OSError):  # an embedded Python may have no executable
        command = [sys.executable or "", "-c", source, *map(str, sys.path)]
        if subprocess.run(command, input=binary, capture_output=True, check=False).returncode < 0:
            raise ValueError("cannot load the image: the ELF object is damaged, and the linker crashes on it")


def architecture() -> str:
    system = os.uname()
    if system.sysname != "Linux" or system.machine not in _ELF_MACHINES:
        raise RuntimeError(f"opwright runs on Linux on x86-64 and AArch64, not on {system.sysname} on {system.machine}")
    return system.machine


def address_of(function: Any) -> int:
    """The address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object's sections together, which the small code model needs.
    return llvm.binding().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


@functools.cache
def _system_symbol(name: str) -> int:
    for library in _SYSTEM_LIBRARIES:
        try:
            return address_of(ctypes.CDLL(library)[name])
        except (OSError, AttributeError):
            continue
    raise ValueError(f"cannot load the image: it needs the symbol {name!r}, which this process does not have")


class _MethodDefinition(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


@functools.cache
def _method(address: int) -> _MethodDefinition:
    method = _MethodDefinition(b"native", address, _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # functions point at it until the very end of the process
    return method


def python_function(address: int, self: object) -> Callable[..., Any]:
    """Makes permanent native code, `PyObject *(PyObject *self, PyObject **args, ssize_t count)`, callable."""
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    function: Callable[..., Any] = new(ctypes.addressof(_method(address)), self, None)
    return function


def python_imports(source: str) -> dict[str, int]:
    """The addresses of the interpreter's functions that some LLVM IR declares."""
    return {name: address_of(ctypes.pythonapi[name]) for name in re.findall(r"declare \w+ @(Py\w+)", source)}
