"""Plans made ready to run: compiled or taken from the cache, and loaded on a device."""

from __future__ import annotations

import contextlib
import ctypes
import struct
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from opwright import codegen, dtypes
from opwright.call import bridge, cache, entry, prebuilt, serialise, status
from opwright.call.arrays import Allocator, Host, device_code
from opwright.call.specialise import caller_shape
from opwright.call.supervised import Supervisor
from opwright.errors import CompileError
from opwright.ir.nodes import Check, Counted, Function
from opwright.ir.plan import Choices, Plan, Specialisation, Target
from opwright.ir.printer import show
from opwright.runtime import DeviceLost, jit, llvm, pool
from opwright.runtime.device import Device
from opwright.runtime.drivers import simulator
from opwright.runtime.drivers.cuda import api as cuda
from opwright.runtime.image import Image
from opwright.runtime.order import Mode

_TINY_ELEMENTS = 1024
_CHOICES = struct.Struct(f"<{len(Choices._fields)}q")

_counts: Counter[str] = Counter()
_tuned: dict[str, Sequence[bytes]] = {}  # in case the disk takes nothing
_loaded: weakref.WeakValueDictionary[tuple[str, Device], Executable] = weakref.WeakValueDictionary()


class CacheInfo(NamedTuple):
    """How many kernels this process built, and how many it took from disk."""

    compiled: int
    loaded: int


def cache_info() -> CacheInfo:
    """How many kernels this process has built (`.compiled`) and taken from the disk cache (`.loaded`)."""
    return CacheInfo(_counts["compiled"], _counts["loaded"])


@contextlib.contextmanager
def compiling(name: str) -> Iterator[None]:
    """Everything that builds IR runs inside this, since expressions are interned in one table."""
    with llvm.lock:
        try:
            yield
        except RecursionError:
            problem = f"{name} is too large or too deeply nested to compile"
            raise CompileError(
                problem, hint="Use loops instead of repeated code, or split it into several ops."
            ) from None


def class_key(function: Function, specialisation: Specialisation, target: Target) -> str:
    sites = [stmt.site for stmt in function.body.walk() if isinstance(stmt, Check)]
    batch = [size in function.batch for size in function.sizes], len(function.batch), function.mapped
    return cache.key(show(function), batch, sites, specialisation, target)


def tuned_choices(key: str) -> Choices:
    """The defaults, unless `op.tune` has stored others for the class."""
    stored = _tuned.get(key) or cache.read(cache.key(key, "choices"))
    return Choices(*_CHOICES.unpack(stored[0])) if stored else Choices()


def store_choices(key: str, choices: Choices) -> None:
    _tuned[key] = cache.write(cache.key(key, "choices"), [_CHOICES.pack(*choices)])


def executable_for(
    function: Function, specialisation: Specialisation, target: Target, device: Device, choices: Choices | None = None
) -> Executable:
    key = class_key(function, specialisation, target)
    if any(choices := choices or tuned_choices(key)):
        key, specialisation = cache.key(key, choices), replace(specialisation, choices=choices)
    found = _loaded.get((key, device))
    if found is None:
        if stored := cache.read(key):
            plan, host_code = serialise.load(*stored[:2]), stored[2]
        elif offered := prebuilt.find(function, specialisation, target):
            plan, host_code = offered
        else:
            plan = codegen.compile_plan(function, specialisation, target)
            host_code = llvm.compile_object(entry.source(function, specialisation, plan), level=0)
            cache.write(key, [*serialise.dump(plan), host_code])
        found = _loaded[key, device] = Executable(function, plan, host_code, device, key)
        _counts["loaded" if stored or offered else "compiled"] += 1
    return found


class Executable:
    def __init__(self, function: Function, plan: Plan, host_code: bytes, device: Device, key: str = "") -> None:
        self.name, self.plan, self.device, self.key = function.name, plan, device, key
        self.results = [(entry.caller_dtype(buffer), len(caller_shape(buffer))) for buffer in function.outputs]
        self.results += [(dtypes.uint8, 1)] * bool(plan.scratch)
        self.entry = jit.Library(host_code)
        self.image = Image._own(device, plan.binary) if plan.launches else None
        kernels = [self.image[launch.kernel] for launch in plan.launches] if self.image else []
        for kernel, launch in zip(kernels, plan.launches, strict=True):
            kernel.reserve_shared(launch.shared_bytes)
        self.kernels = (ctypes.c_uint64 * len(kernels))(*[kernel.address for kernel in kernels])
        self.status = status.word_of(device) if device.kind == "cuda" else ctypes.c_int64()
        self.modes: list[Mode] = ["write" if each.role == "mutated" else "read" for each in function.inputs]
        self.modes += ["write"] * len(self.results)
        self.fields = bridge.Record(
            launch=bridge.address(f"launch_{device.kind}"),
            status=ctypes.addressof(self.status),
            site_base=status.register(self.name, plan.sites) if device.kind == "cuda" else 0,
            kernels=ctypes.addressof(self.kernels),
            measure=self.entry["measure"],
            run=self.entry["run"],
            frame_words=entry.frame_words(function, plan),
            size_bytes=8 * entry.size_count(function, plan),
            device=device_code(device),
            # A GPU's launch blocks while its queue is full.
            tiny_below=_TINY_ELEMENTS if device.kind == "host" and _work_follows_sizes(function) else 0,
            **_launcher(device, plan.target),
        )
        self.record = self.fields.packed()

    def variant(self, host: Host, home: Device) -> bridge.Variant:
        """For arrays of `host` that live on `home`."""
        device, word = self.device, self.status
        make = _allocator([(*host.allocator(home, dtype), rank) for dtype, rank in self.results])

        def allocate(sizes: bytes) -> list[Any]:
            if word.value:
                status.raise_pending(device)
            try:
                return make(sizes)
            except RuntimeError as error:
                if home.kind != "host" or isinstance(error, DeviceLost):
                    raise  # callers catch their framework's own error for a full GPU
                raise MemoryError(f"{self.name}: cannot allocate its results: {error}") from None

        stream = host.stream(home)
        record = self.fields._replace(device=id(home)).packed() if stream is type(None) else self.record
        return bridge.Variant(record, True.__bool__, allocate, stream, self.fail, Supervisor(self, home))

    def fail(self, code: int) -> NoReturn:
        if code == entry.TOO_LARGE:
            raise MemoryError(
                f"{self.name}: these sizes need more working memory, or a larger grid, than {self.device} has"
            )
        if code > 0:
            raise status.error(self.name, self.plan.sites[code - 1])
        if self.device.kind == "simulator":
            simulator.check(-code)
        self.device._ask(cuda.fail, f"{self.name}: cuLaunchKernel", -code)


def _allocator(results: Sequence[tuple[Allocator, object, int]]) -> Callable[[bytes], list[Any]]:
    """From packed sizes to an array for each (allocator, dtype, rank). Generated, as loops would triple its cost."""
    scope: dict[str, Any] = {}
    sizes: list[str] = []
    calls = []
    for at, (make, dtype, rank) in enumerate(results):
        scope[f"make{at}"], scope[f"dtype{at}"] = make, dtype
        shape = [f"n{at}_{axis}" for axis in range(rank)]
        strides = ["*".join(f"({size} or 1)" for size in shape[axis + 1 :]) or "1" for axis in range(rank)]
        calls.append(f"make{at}({_as_tuple(shape)}, {_as_tuple(strides)}, dtype{at})")
        sizes += shape
    scope["unpack"] = struct.Struct(f"{len(sizes)}q").unpack
    exec(f"def allocate(sizes):\n {_as_tuple(sizes)} = unpack(sizes)\n return [{', '.join(calls)}]", scope)
    allocate: Callable[[bytes], list[Any]] = scope["allocate"]
    return allocate


def _as_tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _launcher(device: Device, target: Target) -> dict[str, int]:
    if device.kind == "cuda":
        driver: Any = device.driver
        names = {"submit": "cuLaunchKernel", "get_context": "cuCtxGetCurrent"}
        names |= {"push_context": "cuCtxPushCurrent", "pop_context": "cuCtxPopCurrent"}
        functions = {field: cuda.native_address(name) for field, name in names.items()}
        return {"units": target.units, "context": driver.context, **functions}
    if device.kind == "simulator":
        return {"units": target.units, "submit": simulator.simulate_address()}
    count_units = pool.thread_count_address() if target.kind == "cpu" else 0
    return {"units": target.units, "count_units": count_units, "submit": pool.parallel_address()}


def _work_follows_sizes(function: Function) -> bool:
    """Whether small arrays mean a short call: no loop runs for as long as a scalar or the data say."""
    counts = [stmt.count for stmt in function.body.walk() if isinstance(stmt, Counted)]
    return all(c.free <= set(function.sizes) if c.free else c.hi <= _TINY_ELEMENTS for c in counts)
