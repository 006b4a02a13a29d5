"""Runs, compares and times the plans of one call, on arrays that the caller never sees written."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

from opwright import dtypes
from opwright.call import bridge, overlap, targets
from opwright.call.arrays import NUMPY, TENSOR, Allocator, Host
from opwright.call.executable import Executable, compiling, executable_for
from opwright.call.invocation import Invocation
from opwright.call.op import op
from opwright.call.program import Marks, Program, reader_of
from opwright.call.specialise import specialise
from opwright.dtypes import DType
from opwright.ir.plan import Choices
from opwright.language import functions as ow
from opwright.runtime import buffer, tensor
from opwright.runtime.device import Device
from opwright.runtime.tensor import Shape, Tensor

SAMPLE_SECONDS = 5e-4  # shorter calls are timed several at a time
MOST_CALLS = 16  # on a GPU, which idles while they are queued
IDLE_TRIPS = 25_000  # which keep a GPU busy for about 60 us, while the host queues one call
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2, "float8_e4m3fn": 0.125,
              "float8_e5m2": 0.25}  # fmt: skip


@op(mutates="x")
def _poison(x: Any) -> None:
    x[...] = 255


@op(mutates="x")
def _randomise(x: Any) -> None:
    x[...] = ow.random(0, ow.batch_index()) * 2 - 1


@op("n, n -> ()")
def _count_different(got: Any, want: Any, tolerance: float) -> Any:
    same = (got == want) | ((got != got) & (want != want))
    size = ow.where(ow.isfinite(want), abs(want), 0)
    return ow.sum(~(same | ((tolerance > 0) & (abs(got - want) <= tolerance * (size + ow.mean(size))))))


@op
def _idle(x: Any, trips: int) -> Any:
    for _ in range(trips):
        x = x * x
    return x


class _Poisoning(Host):
    """Or an element that a plan fails to write could hold the right value from an earlier run."""

    def allocator(self, device: Device, dtype: DType) -> tuple[Allocator, object]:
        def allocate(shape: Shape, strides: Shape, dtype: DType) -> Tensor:
            fresh = tensor.empty(device, shape, dtype)
            _poison(fresh._buffer._as_tensor())
            return fresh

        return allocate, dtype


class Trial:
    """One program and its inputs."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], call: Invocation) -> None:
        self.program, self.given, self.call = program, inputs, call
        self.sizes: dict[Executable, bytes] = {}  # of each plan's results, to allocate them before the clock starts
        self.runner = targets.runner_of(call.device, targets.chosen)
        self.target = targets.target_of(call.device, targets.chosen)
        self.device = self.runner if self.runner.kind == "cuda" else call.device
        self.inputs = tuple(
            _copy(each, self.device) if at in program.mutated or each.device is not self.device else each
            for at, each in enumerate(inputs)
        )
        views, repeatable = [TENSOR.view(each) for each in inputs], call.host.wants_repeatable()
        with compiling(program.function.name):
            self.specialisation = specialise(
                program.function, views, call.scalars, self.target.is_gpu, repeatable=repeatable
            )

    def compiled(self, choices: Choices | None) -> Executable:
        with compiling(self.program.function.name):
            return executable_for(self.program.function, self.specialisation, self.target, self.runner, choices)

    def caller(self, executable: Executable, host: Host = TENSOR) -> Callable[[], Any]:
        """Puts the mutated inputs back as they were given, and returns a function that runs the plan."""
        for at in self.program.mutated:
            buffer.copy(self.given[at]._buffer, self.inputs[at]._buffer)
        variant, inputs = executable.variant(host, self.device), list[Any](self.inputs)
        if host is TENSOR and self.device.kind == "host":  # the runtime's stamps would cost more than a short kernel
            host, make, inputs = NUMPY, variant.allocate, [each.to_numpy() for each in inputs]

            @functools.cache
            def allocate(sizes: bytes) -> list[Any]:
                self.sizes[executable] = sizes
                return [each.to_numpy() for each in make(sizes)]

            if executable in self.sizes:
                allocate(self.sizes[executable])
            variant = executable.variant(host, self.device)._replace(allocate=allocate)
            for each in inputs:
                host.view(each)  # which teaches the native reader its dtype
        return functools.partial(
            bridge.dispatcher(), (variant,), tuple(inputs), self.call.scalars, reader_of(host), True
        )

    def results(self, executable: Executable) -> list[Tensor]:
        """The outputs, and then the mutated inputs."""
        outputs = self.caller(executable, _Poisoning())()
        if outputs is None:
            raise ValueError(f"{executable.name}: cannot address arrays of these shapes and strides")
        self.device.wait()
        written = [_copy(self.inputs[at], self.device) for at in self.program.mutated]
        return [*outputs[: len(self.program.function.outputs)], *written]

    def agrees(self, executable: Executable, wanted: Sequence[Tensor]) -> bool:
        """Up to rounding."""
        pairs = zip(map(_numbers, self.results(executable)), map(_numbers, wanted), strict=True)
        return not any(_count_different(a, b, TOLERANCES.get(b.dtype.name, 0.0)).to_numpy() for a, b in pairs)

    def timer(self, executable: Executable) -> Callable[[], float]:
        """Each call of it times the plan once, in seconds."""

        def sample(count: int) -> float:
            return seconds(self.caller(executable), self.device, count)

        # A mutating op must start from the same values every time.
        most = 1 if self.program.mutated else MOST_CALLS if self.device.kind == "cuda" else MOST_CALLS**2
        count = 1
        while count < most and any(count * sample(count) < SAMPLE_SECONDS for _ in range(2)):
            count *= 4
        return lambda: sample(count)


def seconds(work: Callable[[], object], device: Device, count: int) -> float:
    """The mean of `count` calls. On a GPU, they queue behind an idling kernel, which leaves out the host's share."""
    clock: Callable[[], Callable[[], int]] = lambda: time.perf_counter_ns().__int__  # noqa: E731
    if device.kind == "cuda":
        _idle(tensor.empty(device, (), dtypes.float32), IDLE_TRIPS * (count + 1))
        clock = functools.partial(device._ask, device.driver.clock, 0)
    start = clock()
    for _ in range(count):
        work()
    end = clock()
    device.wait()
    return max(end() - start(), 1) / count / 1e9


def forward_trial(call: Invocation, program: Program | None = None) -> Trial:
    if call.definition.extern or call.launcher:
        raise ValueError(f"{call.definition.name} runs a kernel written by hand here, so it has no schedule")
    program = program or call.program
    overlap.check(call.definition.name, call.views, [name for name in call.definition.mutates if name in call.views])
    return Trial(program, [call.host.to_tensor(each) for each in call.inputs], call)


def backward_trial(forward: Trial, active: Marks, *, saving: bool) -> Trial:
    """With the inputs that PyTorch would pass: in an eager call if `saving`, and else in compiled code."""
    program, floats = forward.call.program, _floats(forward.call.program)
    results, recording = forward.results(forward.compiled(Choices())), program.recording(active)
    seeds = [tensor.empty(each.device, each.shape, each.dtype) for each in itertools.compress(results, floats)]
    for each in seeds:
        _randomise(_numbers(each))
    inputs = list(forward.inputs)
    if not saving:
        return Trial(program.reverse(active, floats), [*inputs, *seeds], forward.call)
    for at in recording.unread:
        one, shape = tensor.empty(forward.device, (), inputs[at].dtype), inputs[at].shape
        inputs[at] = tensor.over(one._buffer, one._address, one.dtype, shape, (0,) * len(shape))
    saved = [results[at] for at in recording.saved]
    return Trial(program.saving_backward(active, floats), [*inputs, *saved, *seeds], forward.call)


def _floats(program: Program) -> Marks:
    return tuple(each.dtype.is_float for each in program.function.outputs)


def _copy(original: Tensor, device: Device) -> Tensor:
    """With the same strides and alignment, and so of the same class."""
    source, shift = original._buffer, original._buffer.address % 64
    memory = buffer.Buffer(device, shift + source.nbytes).view(shift, source.nbytes)
    buffer.copy(source, memory)
    start = memory.address + original._address - source.address
    return tensor.over(memory, start, original.dtype, original.shape, original.strides)


def _numbers(array: Tensor) -> Tensor:
    """All of its memory, as a row of real numbers."""
    real = {dtypes.bool_: dtypes.uint8, dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}
    dtype, memory = real.get(array.dtype, array.dtype), array._buffer
    return tensor.over(memory, memory.address, dtype, (memory.nbytes // dtype.itemsize,), (1,))
