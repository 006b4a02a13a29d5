"""Files as buffers."""

from __future__ import annotations

import operator
import os
import stat
from typing import cast

from opwright.runtime.buffer import Buffer
from opwright.runtime.device import Device, _open
from opwright.runtime.drivers.disk import MAX_FILE_BYTES, DiskDriver, File


class Disk(Device):
    """The file system. Its buffers can be copied to and from any device, and a file closes when they are gone."""

    def open(self, path: str | os.PathLike[str]) -> Buffer:
        """A regular file, read-only."""
        self._check()
        file = File(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe must not wait for a writer
        if not stat.S_ISREG(file.facts.st_mode):
            raise OSError(f"{file.path} is not a regular file")
        if file.facts.st_size > MAX_FILE_BYTES:
            raise OSError(f"{file.path} has more than {MAX_FILE_BYTES} bytes")
        return Buffer._wrap(self, file.address, file.facts.st_size, file, readonly=True)

    def create(self, path: str | os.PathLike[str], size: int) -> Buffer:
        """A new file of zeros, whose space is reserved at once. It never replaces one."""
        self._check()
        size = operator.index(size)
        if not 0 <= size <= MAX_FILE_BYTES:
            raise ValueError(f"a file has 0 to {MAX_FILE_BYTES} bytes, not {size}")
        file = File(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
        try:
            if size:
                os.posix_fallocate(file.descriptor, 0, size)
        except OSError as error:
            os.unlink(path)
            raise OSError(error.errno, f"cannot reserve {size} bytes: {error.strerror}", file.path) from None
        return Buffer._wrap(self, file.address, size, file, readonly=False)


def disk() -> Disk:
    """The device whose buffers are files."""
    return cast(Disk, _open("disk", DiskDriver, 0, Disk))
