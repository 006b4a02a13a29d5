"""Files. An address has its top bit set, unlike any of the host's, and holds a file descriptor and an offset."""

from __future__ import annotations

import ctypes
import errno
import os
import weakref

from opwright.runtime import pool
from opwright.runtime.drivers.base import Driver, Memory, Properties

_IS_FILE, _OFFSET_BITS = 2**63, 43
MAX_FILE_BYTES = 2**_OFFSET_BITS - 1
_STEP_BYTES = 2**23  # between looks at Ctrl-C

_paths: dict[int, str] = {}  # by descriptor, for messages


class File:
    """An open descriptor."""

    def __init__(self, path: str | os.PathLike[str], flags: int) -> None:
        self.path, self.descriptor = os.fsdecode(path), os.open(path, flags, 0o666)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.address, self.facts = _IS_FILE + (self.descriptor << _OFFSET_BITS), os.fstat(self.descriptor)
        _paths[self.descriptor] = self.path


class DiskDriver(Driver):
    kind = "disk"
    properties = Properties("disk")

    def allocate(self, nbytes: int, memory: Memory) -> tuple[int, object]:
        raise ValueError("the disk's buffers are files: use disk().create(path, size)")

    def can_address(self, owner: Driver, memory: Memory, copying: bool) -> bool:
        return owner is self or owner.host_addressable or memory != "device"

    def copy(self, queue: int, source: int, destination: int, nbytes: int) -> None:
        for done in range(0, nbytes, _STEP_BYTES):
            size = min(_STEP_BYTES, nbytes - done)
            if destination < _IS_FILE and size >= pool.SHARED_COPY_BYTES:
                descriptor, offset = _locate(source + done)
                if pool.copy(destination + done, offset, size, descriptor):
                    continue  # or else reading it again finds the error
            if source >= _IS_FILE and destination >= _IS_FILE:
                data = memoryview(bytearray(size))
            else:
                data = memoryview((ctypes.c_char * size).from_address(min(source, destination) + done)).cast("B")
            if source >= _IS_FILE:
                _move(source + done, data, writing=False)
            if destination >= _IS_FILE:
                _move(destination + done, data, writing=True)


def _locate(address: int) -> tuple[int, int]:
    """A descriptor and an offset."""
    return divmod(address - _IS_FILE, 1 << _OFFSET_BITS)


def _move(address: int, data: memoryview, writing: bool) -> None:
    descriptor, offset = _locate(address)
    while data:
        try:
            moved = (os.pwritev if writing else os.preadv)(descriptor, [data], offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, _paths[descriptor]) from None
        if not moved:
            raise OSError(errno.EIO, f"the file ends at byte {offset}, before its buffer does", _paths[descriptor])
        data, offset = data[moved:], offset + moved
