"""What a call is specialised on, and the `Plan` that comes out of the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from opwright.ir.expr import Buffer, Expr, Var
from opwright.ir.nodes import Site

Stride = Literal["dense", "zero", "free"]


@dataclass(frozen=True)
class Target:
    """A machine to generate code for. `serial` is a CPU without lanes or threads, the thing to compare with."""

    kind: Literal["serial", "cpu", "cuda", "simulator"]
    triple: str
    cpu: str  # as LLVM names it: znver5, sm_90
    features: str
    units: int  # CPU threads or GPU multiprocessors, as a guide: the code is right for any number

    @property
    def is_gpu(self) -> bool:
        return self.kind in ("cuda", "simulator")


@dataclass(frozen=True)
class SizeClass:
    """The values of one size variable that a plan accepts: the multiples of `divisor` from `least` to `most`."""

    least: int
    most: int
    divisor: int = 1


@dataclass(frozen=True)
class Layout:
    """The strides of one input that a plan accepts, in elements, for each axis of its buffer.

    A `dense` stride is 1 on the last axis, and elsewhere the next axis's stride times its size. A `free` one is any
    multiple of `divisor`. An axis of size 1 fits every class; the stride that counts for it is then the class's own.
    """

    strides: tuple[Stride, ...]
    alignment: int  # of the first element, in bytes: 16, the element's size, or 1
    divisor: int = 1


class Choices(NamedTuple):
    """Departures from the scheduler's own judgement, in all kernels of a plan. They change only speed and rounding.

    Each doubles a quantity so many times, or halves it if negative, as far as the op and the machine allow.
    """

    team: int = 0  # threads of a team, on a GPU
    tiles: int = 0  # vectors that a GPU thread holds at once
    width: int = 0  # lanes of a vector
    group: int = 0  # threads of a block of small teams
    resident: int = 0  # groups for each unit, where a team has arrays of its own
    split: int = 0  # threads to look for, by giving large statements kernels of their own
    grain: int = 0  # work of a CPU's job
    streams: int = 0  # bytes of an output, from which a CPU's stores bypass the cache
    passes: int = 0  # elements of a row, up to which a maximum and its sum of exponentials take two passes
    spread: int = 0  # not a doubling: how many of the cheapest ways to spread a nest are passed over


def scaled(value: int, doublings: int) -> int:
    return value << doublings if doublings >= 0 else max(value >> -doublings, 1)


@dataclass(frozen=True)
class Specialisation:
    sizes: tuple[SizeClass, ...]  # for each of `Function.sizes`
    layouts: tuple[Layout, ...]  # for each input; outputs are contiguous and aligned to 16 bytes
    small_offsets: bool  # each input and output lies within 2**31 - 1 elements of its first
    repeatable: bool = False  # asks for a plan that is
    choices: Choices = Choices()  # noqa: RUF009


@dataclass(frozen=True)
class Launch:
    """One kernel over a 1-D grid, skipped if `groups` is 0.

    Its parameters are `args` in order, 8 bytes each: a buffer's address, an int64 (a bool is 0 or 1) or a float64.
    If the plan has sites, two more follow: the address of an int64 status word, and an int64 base. A failed check
    stores `base + its position in Plan.sites` there.
    """

    kernel: str
    groups: Expr
    threads: int
    shared_bytes: int
    args: tuple[Buffer | Var, ...]


@dataclass(frozen=True)
class Plan:
    """How to run one specialisation of a function. All expressions are in the variables that it lists."""

    target: Target
    inputs: tuple[Buffer, ...]  # as in the function, but one-dimensional; then outputs, in its order too
    outputs: tuple[Buffer, ...]
    sizes: tuple[tuple[Var, int], ...]  # each of `Function.sizes` is the variable times the number
    strides: tuple[tuple[Var, int, int, int], ...]  # variable, input, axis, number: the stride is their product
    scalars: tuple[Var, ...]
    units: Var  # CPU threads or GPU multiprocessors at the time of the call
    derived: tuple[tuple[Var, Expr], ...]  # int64 words that the host computes, so that no thread has to
    scratch: tuple[Buffer, ...]  # one-dimensional, aligned to 16 bytes, with unspecified contents
    launches: tuple[Launch, ...]
    sites: tuple[Site, ...]
    repeatable: bool  # no accumulation's result depends on the timing of threads
    binary: bytes  # an ELF object or PTX
