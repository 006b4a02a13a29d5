"""Which machine a call's code is generated for."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from opwright.ir.plan import Target
from opwright.runtime import llvm, pool
from opwright.runtime.device import Device, cuda, simulator
from opwright.runtime.drivers.simulator import PROPERTIES

# The architectures that every supported LLVM knows, each with the PTX version to write. Newer GPUs run the last.
_PTX_VERSIONS = {50: 80, 60: 80, 70: 80, 75: 80, 80: 80, 86: 80, 87: 80, 89: 80, 90: 81, 100: 86, 120: 87}
_TYPICAL_MULTIPROCESSORS = 132
_AVX2_FEATURES = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sse4.2"

chosen: str | None = None  # see `using_target`


@contextlib.contextmanager
def using_target(name: str) -> Iterator[None]:
    """Sends calls on host arrays to another target, in every thread.

    "cpu", "serial", "avx2", "simulator" and "cuda" run, and raise their errors at once. "aarch64" and GPUs such as
    "sm_90" need not be present, and serve only `explain`.
    """
    global chosen  # noqa: PLW0603
    named(name)
    previous, chosen = chosen, name
    try:
        yield
    finally:
        chosen = previous


def named(name: str) -> Target:
    host = (llvm.host_triple(), llvm.host_cpu(), llvm.host_features())
    match name:
        case "cpu":
            return Target("cpu", *host, pool.thread_count())
        case "serial":
            return Target("serial", *host, 1)
        case "avx2":
            return Target("cpu", "x86_64-unknown-linux-gnu", "x86-64-v3", _AVX2_FEATURES, pool.thread_count())
        case "aarch64":
            return Target("cpu", "aarch64-unknown-linux-gnu", "generic", "+neon", pool.thread_count())
        case "simulator":
            return Target("simulator", *host, PROPERTIES.multiprocessors)
        case "cuda":
            return target_of(cuda(), None)
    if re.fullmatch(r"sm_[0-9]{2,3}", name):
        return _gpu(int(name[3:]), max(_PTX_VERSIONS.values()), _TYPICAL_MULTIPROCESSORS)
    raise ValueError(f"there is no target {name!r}; use cpu, serial, avx2, aarch64, simulator, cuda or one like sm_90")


def target_of(device: Device, choice: str | None) -> Target:
    """For arrays on `device`, given the value of `chosen`."""
    if device.kind != "cuda":
        return named(choice or ("cpu" if device.kind == "host" else "simulator"))
    facts = device.properties
    major, minor = facts.architecture
    return _gpu(10 * major + minor, facts.code_version, facts.multiprocessors)


def runner_of(device: Device, choice: str | None) -> Device:
    """The device that runs the kernels for arrays on `device`."""
    if device.kind not in ("host", "cuda", "simulator") or (device.kind != "cuda" and device.driver.queues):
        raise ValueError(f"ops run on CPUs and NVIDIA GPUs, not on {device}")
    if device.kind != "host" or choice in (None, "cpu", "serial"):
        return device
    if choice in ("simulator", "cuda"):
        return simulator() if choice == "simulator" else cuda()
    if choice == "avx2" and set(_AVX2_FEATURES.split(",")) <= set(llvm.host_features().split(",")):
        return device
    raise RuntimeError(f"this machine cannot run code for {choice}")


def _gpu(capability: int, newest_ptx: int, multiprocessors: int) -> Target:
    usable = [known for known, ptx in _PTX_VERSIONS.items() if known <= capability and ptx <= newest_ptx]
    if not usable:
        raise RuntimeError("opwright needs a GPU of compute capability 5.0 or more, and a driver for CUDA 12 or later")
    return Target(
        "cuda", "nvptx64-nvidia-cuda", f"sm_{usable[-1]}", f"+ptx{_PTX_VERSIONS[usable[-1]]}", multiprocessors
    )
