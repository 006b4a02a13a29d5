"""What a submission is made of."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from opwright.dtypes import DType
from opwright.runtime.buffer import Buffer, numpy_type
from opwright.runtime.image import Entry
from opwright.runtime.order import Mode

MAX_POSITION = 65535  # of a slot or a scalar
_FORMATS = dict(
    zip(["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"], "?bBhHiIqQefd", strict=True)
)


def _position(index: int) -> int:
    if not 0 <= operator.index(index) <= MAX_POSITION:
        raise ValueError(f"slots and scalars are numbered from 0 to {MAX_POSITION}, not {index}")
    return operator.index(index)


class Slot:
    """An end of a copy that `submit` fills, with `buffers[index]`."""

    def __init__(self, index: int) -> None:
        self.index = _position(index)


class Scalar:
    """An argument or a number of groups that `submit` fills, with `scalars[index]` as that type."""

    def __init__(self, index: int, dtype: DTypeLike | DType = np.int64) -> None:
        self.index, self.dtype = _position(index), numpy_type(dtype)
        if self.dtype.str[1:] not in _FORMATS or not self.dtype.isnative:
            raise TypeError(f"a scalar is a bool, an integer or a float of at most 64 bits, not {self.dtype}")
        self._pack = struct.Struct(_FORMATS[self.dtype.str[1:]]).pack

    def _word(self, value: object) -> int:
        try:
            return int.from_bytes(self._pack(value), "little")
        except (struct.error, OverflowError, TypeError):
            raise ValueError(f"scalar {self.index} must be a number that fits {self.dtype}, not {value!r}") from None


class Use:
    """The address of a slot's buffer, or of a fixed one, as an argument. It must be a multiple of `align`."""

    mode: ClassVar[Mode]
    _offset = 0  # bytes that are added to the address, for the graph engine's arena

    def __init__(self, slot: int | Buffer, align: int = 4) -> None:
        self.slot, self.align = slot if isinstance(slot, Buffer) else _position(slot), operator.index(align)
        if self.align < 1 or self.align & self.align - 1:
            raise ValueError(f"an alignment is a power of two, not {align}")


class Read(Use):
    """A buffer that is read, after its last write."""

    mode = "read"


class Write(Use):
    """A buffer that is written, and perhaps read, after every earlier use."""

    mode = "write"


class Unordered(Use):
    """A buffer that is used after nothing in particular, and is only kept alive."""

    mode = "unordered"


Argument = Use | Scalar | np.generic


def _argument(value: object) -> Argument:
    if isinstance(value, Use | Scalar) or (isinstance(value, np.generic) and value.nbytes <= 8 and _is_number(value)):
        return value
    if isinstance(value, float):
        return np.float64(value)
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return np.int64(value) if value < 2**63 else np.uint64(value)
    problem = ValueError if isinstance(value, int | np.number) else TypeError
    raise problem(f"an argument is Read, Write, Unordered, Scalar or a number of at most 64 bits, not {value!r}")


def _is_number(value: np.generic) -> bool:
    return not isinstance(value, np.flexible | np.datetime64 | np.timedelta64)


class Copy:
    """A copy between two buffers or slots of equal size, on any devices."""

    def __init__(self, src: Buffer | Slot, dst: Buffer | Slot) -> None:
        for end in (src, dst):
            if not isinstance(end, Buffer | Slot):
                raise TypeError(f"an end of a copy is a Buffer or a Slot, not {end!r}")
        self.args = [use(end.index if isinstance(end, Slot) else end, 1) for use, end in ((Read, src), (Write, dst))]


class Launch:
    """A kernel, run over `groups` groups of `threads`. An `int` is passed as int64, and a `float` as float64."""

    def __init__(
        self,
        entry: Entry,
        args: Iterable[Argument | int | float] = (),
        groups: int | Scalar = 1,
        threads: int = 1,
        shared_bytes: int = 0,
    ) -> None:
        if not isinstance(entry, Entry):
            raise TypeError(f"a launch needs a kernel, such as image['name'], not {entry!r}")
        if isinstance(groups, Scalar) and groups.dtype.kind not in "iu":
            raise TypeError(f"a number of groups is an integer, not a {groups.dtype}")
        self.entry, self.name, self.args = entry, entry.name, [_argument(value) for value in args]
        self.groups = groups if isinstance(groups, Scalar) else operator.index(groups)
        self.threads, self.shared_bytes = operator.index(threads), operator.index(shared_bytes)


class Call:
    """A library's work: `function(queue, *args)`, with the device's native queue, addresses and Python numbers.

    The function must only put work on that queue, since a device may record it once and replay it. It must not use the
    runtime.
    """

    def __init__(
        self, function: Callable[..., object], args: Iterable[Argument | int | float] = (), name: str | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"a call needs a function, not {function!r}")
        self.function, self.args = function, [_argument(value) for value in args]
        self.name = str(name or getattr(function, "__name__", "call"))

    def _on_words(self) -> Callable[..., object]:
        function, types = self.function, [np.dtype("u8") if isinstance(arg, Use) else arg.dtype for arg in self.args]

        def call(queue: int, *words: int) -> Any:
            data = [word.to_bytes(8, "little") for word in words]
            return function(queue, *[np.frombuffer(*each, count=1).item() for each in zip(data, types, strict=True)])

        return call
