"""The kinds of array that ops take. A framework plugs in as a `Host`, once the program has imported it."""

from __future__ import annotations

import functools
import importlib
import math
import struct
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from opwright import dtypes
from opwright.dtypes import DType
from opwright.runtime import buffer, dlpack, tensor
from opwright.runtime.device import Device, host
from opwright.runtime.tensor import Shape, Tensor

if TYPE_CHECKING:
    from opwright.call.invocation import Invocation, Shaped
    from opwright.call.op import Op

MAX_RANK = 64
_pack_word = struct.Struct("Q").pack

Allocator = Callable[[Shape, Shape, Any], Any]  # from a shape, its contiguous strides and a dtype, to a new array


class View(NamedTuple):
    """Where an array's elements are. `strides` count elements."""

    address: int
    device: Device
    dtype: DType
    shape: Shape
    strides: Shape

    def span(self) -> tuple[int, int]:
        """The address of its lowest byte, and the one after its highest."""
        if 0 in self.shape:
            return self.address, self.address
        reaches = [(n - 1) * step * self.dtype.itemsize for n, step in zip(self.shape, self.strides, strict=True)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.address + below, self.address + above + self.dtype.itemsize


def dtype_code(dtype: DType) -> int:
    """A DLDataType as one number."""
    return dlpack.CODES[dtype] | dtype.bits << 8 | 1 << 16


def device_code(device: Device) -> int:
    """A DLDevice as one number."""
    return dlpack.CPU if device.driver.host_addressable else dlpack.CUDA | device.index << 32


class Host:
    """What the call path needs of a kind of array. This base serves `ow.Tensor`."""

    rank = 1  # where kinds are mixed, the results are of the highest
    reader: str | int = "read_described"  # native `int (PyObject *, DLTensor *)`: a name in bridge.ll, or an address
    direct: tuple[type, ...] = (Tensor,)  # the types that the reader may be given without `accept`

    def accept(self, array: Any, mutated: bool) -> Any:
        """The array in a form that the other methods take. An error's message continues the parameter's name."""
        try:
            array = Tensor.from_dlpack(array)
        except (TypeError, BufferError) as error:
            raise TypeError(f"cannot be read through DLPack: {error}") from None
        if mutated and tensor.is_readonly(array):
            raise ValueError("is mutated, but it is read-only")
        return array

    def view(self, array: Any) -> View:
        return View(tensor.address(array), array.device, array.dtype, array.shape, array.strides)

    def allocator(self, device: Device, dtype: DType) -> tuple[Allocator, object]:
        """A function that makes arrays aligned to 16 bytes, and the dtype to give it."""

        def allocate(shape: Shape, strides: Shape, dtype: DType) -> Tensor:
            memory = buffer.Buffer(device, math.prod(shape) * dtype.itemsize)
            return tensor.over(memory, memory.address, dtype, shape, strides)

        return allocate, dtype

    def stream(self, device: Device) -> Callable[[], int | None]:
        """A function that gives the stream on which a call made now belongs, or None to go by the runtime's stamps."""
        return type(None)

    def to_tensor(self, array: Any) -> Tensor:
        return Tensor.from_dlpack(array)

    def from_tensor(self, value: Tensor) -> Any:
        return value

    def to_numpy(self, array: Any) -> np.ndarray[Any, Any]:
        return self.to_tensor(array).to_numpy()

    def write_back(self, array: Any, values: np.ndarray[Any, Any]) -> None:
        """Updates an array on a GPU."""
        latest = self.to_numpy(array)  # the gaps between its elements may belong to an array updated since
        latest[...] = values
        buffer.copy(Tensor.from_numpy(latest)._buffer, self.to_tensor(array)._buffer)

    def leading(self, array: Any, axis: int, count: int) -> Any:
        """The first `count` entries of an output along an axis, as a fresh contiguous array."""
        view = self.view(array)
        if axis == 0 and not view.device.driver.host_addressable:
            result = tensor.empty(view.device, (count, *view.shape[1:]), view.dtype)
            buffer.copy(tensor.leading(array, result.shape)._buffer, result._buffer)
            return result
        kept = self.to_numpy(array)[(slice(None),) * axis + (slice(count),)].copy()
        return self.from_tensor(Tensor.from_numpy(kept).to(view.device))

    def is_plain(self, inputs: Sequence[Any]) -> bool:
        """Whether arrays of `direct` types need nothing but the kernels now: no conversion, gradient or tracing."""
        return True

    def wants_repeatable(self) -> bool:
        """Whether accumulations must now give the same bits on every run."""
        return False

    def casts(self) -> bool:
        """Whether an op with an `autocast` policy may have to convert its arguments now."""
        return False

    def intercepts(self, op: Op, values: Sequence[Any]) -> bool:
        """Whether a call with these arguments must go through the framework's own machinery, as when it is traced."""
        return False

    def intercept(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def operator(self, op: Op) -> Any:
        """What the op is registered as."""
        raise NotImplementedError

    def shape_key(self, inputs: Sequence[Any]) -> Hashable:
        """The shapes, types and devices of arrays that only a gradient can keep from being plain. Otherwise None."""
        return tuple([(each.shape, each.dtype, each.device) for each in inputs])

    def differentiate(self, shaped: Shaped, inputs: Sequence[Any], scalars: bytes) -> Sequence[Any]:
        """Runs a call and attaches its gradient, for arrays that have a `shape_key`."""
        raise NotImplementedError

    def are_writable(self, inputs: Sequence[Any]) -> bool:
        return not any(map(tensor.is_readonly, inputs))

    def mark_written(self, inputs: Sequence[Any]) -> None:
        """Tells the framework that these have changed."""

    def admit(self, invocation: Invocation) -> None:
        """Raises if the framework's present state forbids the call."""

    def call(self, invocation: Invocation) -> list[Any]:
        """Runs a call, with whatever the framework wraps around it."""
        return invocation.run()

    def give(self, results: list[Any], invocation: Invocation) -> list[Any]:
        """The results as the kind of array that the caller passed."""
        return results


class NumpyHost(Host):
    rank, reader, direct = 0, "read_numpy", (np.ndarray,)

    def accept(self, array: Any, mutated: bool) -> Any:
        if "numpy.ma" in sys.modules and isinstance(array, np.ma.MaskedArray):
            raise TypeError("is a masked array, whose mask an op would ignore; pass its `.filled(...)`")
        if mutated and not array.flags.writeable:
            raise ValueError("is mutated, but it is read-only")
        array = np.asarray(array)
        if array.dtype not in NUMPY_CODES and array.dtype.name not in dtypes.ALL:
            raise TypeError(f"has the dtype {array.dtype}, but ops take only {', '.join(dtypes.ALL)}")
        if array.dtype.isnative and not any(stride % array.itemsize for stride in array.strides):
            return array
        if mutated:
            raise ValueError("is mutated, so it needs native byte order and strides that are whole elements")
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def view(self, array: Any) -> View:
        strides = tuple([stride // array.itemsize for stride in array.strides])
        return View(array.ctypes.data, host(), _learn(array.dtype), array.shape, strides)

    def allocator(self, device: Device, dtype: DType) -> tuple[Allocator, object]:
        _learn(theirs := dtypes.to_numpy(dtype))
        return lambda shape, _, dtype: np.empty(shape, dtype), theirs

    def stream(self, device: Device) -> Callable[[], int]:
        return int

    def from_tensor(self, value: Tensor) -> Any:
        return value.to_numpy()

    def shape_key(self, inputs: Sequence[Any]) -> Hashable:
        is_usual = all(each.dtype.isnative and each.flags.aligned for each in inputs)
        return tuple([(each.shape, each.dtype) for each in inputs]) if is_usual else None

    def are_writable(self, inputs: Sequence[Any]) -> bool:
        return all(array.flags.writeable for array in inputs)


class DLPackHost(Host):
    """Any other library's arrays. They are run as `ow.Tensor`s, so DLPack orders their streams at each handover."""

    rank, direct = 2, ()

    def give(self, results: list[Any], invocation: Invocation) -> list[Any]:
        if invocation.definition.mutates:
            invocation.device.wait()  # nothing else orders the owner's stream after the writes
        example: Any = invocation.example
        if hasattr(example, "__array_namespace__"):
            namespace = example.__array_namespace__()
        else:
            namespace = sys.modules.get(type(example).__module__.partition(".")[0])
        convert = getattr(namespace, "from_dlpack", None)
        return [convert(result) for result in results] if convert else results


NUMPY, TENSOR, DLPACK = NumpyHost(), Host(), DLPackHost()
NUMPY_CODES: dict[np.dtype[Any], int] = {}  # for the native reader; it learns each dtype before its first use
HOSTS: dict[type, Host] = {np.ndarray: NUMPY, np.generic: NUMPY, Tensor: TENSOR}
ATTACHMENTS: dict[str, str] = {}  # a framework's package -> the module that adds it to HOSTS
FRAMEWORKS: dict[str, Host] = {}  # those that are attached, by package


@functools.cache
def _learn(dtype: np.dtype[Any]) -> DType:
    NUMPY_CODES[dtype] = dtype_code(ours := dtypes.from_numpy(dtype))
    return ours


def attach_hosts() -> None:
    """Attaches the frameworks that the program has imported, and no others."""
    for package, module in list(ATTACHMENTS.items()):
        if sys.modules.get(package):
            importlib.import_module(module)
            ATTACHMENTS.pop(package, None)


def attach(package: str) -> Host:
    """Imports a framework that the program has asked for by name."""
    if package not in FRAMEWORKS:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            raise ImportError(f"this needs {package}: pip install {package}") from error
        attach_hosts()
    return FRAMEWORKS[package]


def host_of(array: object) -> Host | None:
    for kind in type(array).__mro__:
        if kind in HOSTS:
            return HOSTS[kind]
    return DLPACK if hasattr(array, "__dlpack__") else None


def view_of(array: Any) -> View:
    """Of an array that its host has accepted. A view stands for itself."""
    return array if isinstance(array, View) else (host_of(array) or TENSOR).view(array)


def describe(array: Any) -> bytes:
    """For the native reader `read_described`. A Tensor's device goes by identity, which tells a reopened one apart."""
    if type(array) is Tensor:
        return _pack_word(array._address) + _layout(
            id(array._buffer.device), array._dtype, array._shape, array._strides
        )
    view = view_of(array)
    return _pack_word(view.address) + _layout(device_code(view.device), view.dtype, view.shape, view.strides)


@functools.lru_cache(1024)
def _layout(device: int, dtype: DType, shape: Shape, strides: Shape) -> bytes:
    if len(shape) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} axes")
    return struct.pack(f"3Q{2 * len(shape)}q", device, len(shape), dtype_code(dtype), *strides, *shape)
