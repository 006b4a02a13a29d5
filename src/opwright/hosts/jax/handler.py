"""The one native function that XLA calls, and the table in which it finds plans. Its code is in handler.ll.

A compiled program names a plan by a hash of its content and never by an address, since JAX's persistent cache keeps
programs for other processes. Those lower the call again before they look in that cache, which fills their own table.
"""

from __future__ import annotations

import ctypes
import functools
import string
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from opwright.call import bridge, cache, entry, status, targets
from opwright.call.arrays import MAX_RANK, View, dtype_code
from opwright.call.executable import Executable, compiling, executable_for
from opwright.call.program import Program
from opwright.call.specialise import specialise
from opwright.runtime import jit, llvm
from opwright.runtime.device import Device
from opwright.runtime.drivers.cuda import api as cuda

VERSION = {"MAJOR": 0, "MINOR": 3}  # of xla/ffi/api/c_api.h. XLA refuses a handler whose version it no longer serves.
# Where the fields of the structures `XLA_FFI_*` are, in words.
FIELDS = {
    "CallFrame": {"extension_start": 1, "api": 2, "ctx": 3, "args": 5, "rets": 10, "attrs": 15},
    "Args": {"size": 2, "args": 4},
    "Rets": {"size": 2, "rets": 4},
    "Attrs": {"size": 2, "attrs": 5},
    "Buffer": {"data": 3, "rank": 4, "dims": 5},
    "Array": {"size": 1, "data": 2},
    "Api": {"XLA_FFI_Error_Create": 6, "XLA_FFI_Stream_Get": 10, "XLA_FFI_DeviceOrdinal_Get": 23},
    "Metadata_Extension": {"extension_base.type": 1, "metadata": 3},
    "Metadata": {"api_version": 1, "api_version.major_version": 3, "traits": 4},
    "Error_Create_Args": {"message": 2, "errc": 3},
    "Stream_Get_Args": {"ctx": 2, "stream": 3},
    "DeviceOrdinal_Get_Args": {"ctx": 2, "device_ordinal": 3},
}

_BUCKETS = 1024
_TARGETS = {"opwright": "cpu", "opwright_cuda": "CUDA", "opwright_cuda_checked": "CUDA"}


class Entry(NamedTuple):
    """A plan on one device, as handler.ll reads it."""

    next: int
    key: int
    record: int
    codes: int  # the dtype of each input
    word: int  # the device's status word
    first_site: int
    site_count: int
    messages: int  # one for each site
    drain: int  # cuStreamSynchronize


_entries: dict[int, tuple[Any, ...]] = {}  # with all that they point to, for ever: XLA says nothing when it is done


def prepare(
    program: Program, views: Sequence[View], scalars: bytes, devices: Sequence[Device], *, defers: bool
) -> tuple[str, Any, list[int]]:
    """The name of an FFI target, its attribute `words`, and the bytes of scratch if the plan has any.

    With `defers`, a failed check only goes to the device's status word, and XLA runs on.
    """
    function = program.function
    oldest = min(devices, key=lambda each: each.properties.architecture if each.kind == "cuda" else 0)
    with compiling(function.name):
        target = targets.target_of(oldest, None)
        specialisation = specialise(function, views, scalars, target.is_gpu)
        program.planned.add((specialisation, target))
        for device in devices:
            executable = executable_for(function, specialisation, target, device)
            key = int(executable.key[:15], 16)
            if key + device.index not in _entries:
                _add(key + device.index, executable, views)
    scratch = _measure(executable, views, scalars)
    name = "opwright" + "_cuda" * target.is_gpu + "_checked" * bool(target.is_gpu and executable.plan.sites)
    words = np.frombuffer(struct.pack("3q", key, target.units, defers) + scalars, np.int64)
    return name, words, [scratch] * bool(executable.plan.scratch)


def _measure(executable: Executable, views: Sequence[View], scalars: bytes) -> int:
    fields, arrays = executable.fields, [[_words(view.shape), _words(view.strides)] for view in views]
    inputs = b"".join(
        struct.pack("QQiI3Q", view.address, fields.device, len(view.shape), dtype_code(view.dtype), *where, 0)
        for view, where in zip(views, [map(ctypes.addressof, each) for each in arrays], strict=True)
    )
    frame, word = _words([0] * fields.frame_words), ctypes.c_int64
    measure = ctypes.PYFUNCTYPE(word, ctypes.c_char_p, ctypes.c_char_p, word, word, word, ctypes.c_void_p)
    if measure(fields.measure)(inputs, scalars, fields.device, fields.units, 1, frame):
        executable.fail(entry.TOO_LARGE)
    return int(frame[fields.size_bytes // 8])


def _add(key: int, executable: Executable, views: Sequence[View]) -> None:
    name, sites, device = executable.name, executable.plan.sites, executable.device
    texts = [f"opwright {site.error}: {status.error(name, site)}".encode(errors="replace") for site in sites]
    messages, codes = (ctypes.c_char_p * len(texts))(*texts), _words([dtype_code(view.dtype) for view in views])
    record, head = _words(executable.fields), ctypes.c_int64.from_address(_library()["buckets"] + key % _BUCKETS * 8)
    fields = Entry(
        next=head.value,
        key=key,
        record=ctypes.addressof(record),
        codes=ctypes.addressof(codes),
        word=ctypes.addressof(status.word_of(device)),
        first_site=status.register(name, sites),
        site_count=len(sites),
        messages=ctypes.addressof(messages),
        drain=cuda.native_address("cuStreamSynchronize") if device.kind == "cuda" else 0,
    )
    _entries[key] = _words(fields), record, codes, messages, executable
    publish = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(_library()["publish"])
    publish(ctypes.addressof(head), _entries[key][0])


def _words(values: Sequence[int]) -> Any:
    return (ctypes.c_int64 * len(values))(*values)


@functools.cache
def _library() -> jit.Library:
    """The caller holds the compiler's lock."""
    places = {f"{owner}_{name}".replace(".", "_"): at for owner, each in FIELDS.items() for name, at in each.items()}
    for owner in (Entry, bridge.Record):
        places |= {f"{owner.__name__}_{name}": at for at, name in enumerate(owner._fields)}
    template = string.Template(Path(__file__).with_suffix(".ll").read_text())
    source = template.substitute(places, **VERSION, buckets=_BUCKETS, max_rank=MAX_RANK)
    (binary,) = cache.read(key := cache.key(source)) or cache.write(key, [llvm.compile_object(source, level=0)])
    library = jit.Library(binary, permanent=True)
    for name, platform in _TARGETS.items():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(library[name])), platform)
    return library
