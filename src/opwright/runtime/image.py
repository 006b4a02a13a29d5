"""Binaries loaded on a device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opwright.runtime import jit
from opwright.runtime.device import Device
from opwright.runtime.drivers.host import HostDriver


class Image:
    """Code for a device: PTX or cubin on CUDA, a relocatable ELF object on the host. Index it by a kernel's name."""

    __module__ = "opwright.runtime"
    __iter__ = None  # or `in` and `for` would ask for the kernels 0, 1, 2, ...

    def __init__(self, device: Device, binary: bytes | str) -> None:
        if not isinstance(device, Device):
            raise TypeError(f"an image needs a device, such as rt.host(), not {device!r}")
        data = binary.encode() if isinstance(binary, str) else bytes(memoryview(binary))
        if isinstance(device.driver, HostDriver):
            jit.rehearse(data)
        self._load(device, data)

    @classmethod
    def _own(cls, device: Device, binary: bytes) -> Image:
        """For code that opwright generated, which needs no rehearsal."""
        image = cls.__new__(cls)
        image._load(device, binary)
        return image

    def _load(self, device: Device, data: bytes) -> None:
        device._check()
        self.device = device
        self._module = device._ask(device.driver.load, data)
        if device._queues and self._module not in device._modules:  # its kernels may run after it is unreachable
            device._modules.append(self._module)

    def __getitem__(self, name: str) -> Entry:
        device = self.device
        device._check()
        is_name = isinstance(name, str) and "\0" not in name
        address = device._ask(device.driver.function, self._module, name) if is_name else None
        if address is None:
            raise KeyError(f"the image has no kernel named {name!r}")
        return Entry(self, name, address, device._ask(device.driver.parameters, self._module, name))


@dataclass(frozen=True, eq=False)
class Entry:
    """A kernel. It keeps its image loaded."""

    image: Image
    name: str
    address: Any  # the driver's handle: on the host the code's address, and on CUDA the CUfunction
    parameters: Sequence[int] | None  # the bytes of each, if the binary says

    def reserve_shared(self, shared_bytes: int) -> None:
        """Lets the kernel be launched with this much dynamic shared memory."""
        device = self.image.device
        check_limit(device, "bytes of shared memory", shared_bytes, 0, device.properties.max_shared_bytes)
        device._ask(device.driver.reserve_shared, self.address, shared_bytes)

    def resident_groups(self, threads: int, shared_bytes: int = 0) -> int:
        """How many groups of this size one multiprocessor holds at once."""
        device = self.image.device
        check_limit(device, "threads per group", threads, 1, device.properties.max_threads)
        self.reserve_shared(shared_bytes)
        return device._ask(device.driver.resident_groups, self.address, threads, shared_bytes)


def check_limit(device: Device, what: str, value: int, least: int, most: int) -> None:
    device._check()
    if not least <= value <= most:
        raise ValueError(f"a launch on {device} takes {least} to {most} {what}, not {value}")
