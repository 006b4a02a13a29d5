"""Which plans a library holds for the example calls of an op."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opwright.call import Op, targets
from opwright.call.ahead import ANY_SIZE, Ahead, ahead
from opwright.call.fingerprint import fingerprint
from opwright.call.invocation import Invocation
from opwright.call.recipe import Meta, result_types
from opwright.call.specialise import size_class
from opwright.dtypes import DType
from opwright.ir.expr import MAX_SIZE
from opwright.ir.plan import SizeClass, Target
from opwright.language.binding import is_number
from opwright.language.builtin import Builtin
from opwright.language.signature import MAX_AXES
from opwright.runtime import jit, llvm
from opwright.schedule.rows import KEPT_ROW

GENERAL_RANK = 4  # of the batch of the plan that takes any strides
MAX_PARAMETERS = 64  # of an op, and its outputs: a call keeps a few kilobytes for each on the stack

_LONG = {True: (1 << 22, 1 << 18), False: (1 << 18,)}  # where the plans for long rows start, on a GPU and on a CPU
_FEW_ROWS = {True: 64, False: 4}
_AVX512 = "+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"


@dataclass
class Variant:
    """An op for one set of dtypes, constants and absent tensors."""

    forms: tuple[DType | type | str | None, ...]  # a tensor's dtype, a number's type, or a constant's text
    examples: list[dict[str, Any]] = field(default_factory=list)  # with a Meta for each tensor, its batch collapsed


class Exported:
    def __init__(self, name: str, op: Op, calls: Sequence[functools.partial[Any]]) -> None:
        self.name, self.op, self.definition = identifier(name), op, op.definition
        variants: dict[tuple[Any, ...], Variant] = {}
        for call in calls:
            invocation = Invocation(op, call.args, call.keywords)
            arguments = _collapsed(invocation)
            forms = tuple([self._form(each.kind, arguments[each.name]) for each in self.definition.parameters])
            variants.setdefault(forms, Variant(forms)).examples.append(arguments)
        self.variants = list(variants.values())
        self.lowered = [ahead(op, each.examples[0]).lowered for each in self.variants]
        self.results = list(map(result_types, self.lowered))
        self.output_count = len(self.results[0])
        if any(len(each) != self.output_count for each in self.results):
            raise ValueError(f"{name} has different numbers of outputs in its examples")
        if max(len(self.definition.parameters), self.output_count) > MAX_PARAMETERS:
            raise ValueError(f"{name} has more than {MAX_PARAMETERS} parameters or outputs")

    def _form(self, kind: str, value: Any) -> DType | type | str | None:
        if kind == "const":
            return constant_text(value)
        if kind == "tensor" and isinstance(value, bool | complex):
            raise ValueError(f"{self.definition.name} gets {value} for a tensor; pass a 0-d array")
        return value.dtype if isinstance(value, Meta) else None if value is None else type(value)

    def plans(self, variant: Variant, gpu: bool) -> Iterator[Ahead]:
        """The most particular first. The last takes any sizes, strides and broadcasting."""
        examples = [ahead(self.op, each) for each in variant.examples]
        ranked = [(tier, replace(each, sizes=sizes)) for each in examples for tier, sizes in _tiers(each, gpu)]
        found = {(each.function, each.sizes): each for _, each in sorted(ranked, key=lambda pair: pair[0])}
        yield from found.values()
        rank = max(GENERAL_RANK, *[len(each.function.batch) for each in found.values()])
        if rank > MAX_AXES:
            raise ValueError(f"an example of {self.name} has more than {MAX_AXES} batch axes that broadcast apart")
        general = dict(variant.examples[0])
        for each in self.definition.tensors:
            if each.entry and isinstance(meta := general[each.name], Meta):
                general[each.name] = Meta(meta.dtype, (None,) * (rank * each.entry.batched + len(each.axes)))
        yield ahead(self.op, general, strided=True)


def _tiers(example: Ahead, gpu: bool) -> Iterator[tuple[int, tuple[SizeClass, ...]]]:
    """Ranges of sizes. An open size is scheduled as a middling one, so short and long ones get plans of their own."""
    function = example.function
    sizes = {var: each.least for var, each in zip(function.sizes, example.sizes, strict=True)}
    tuned = {var: size_class(function, var, size, gpu) for var, size in sizes.items()}
    core = [var for var in sizes if var not in function.batch]
    tiers = [tuned, tuned | {var: replace(tuned[var], least=0, most=MAX_SIZE) for var in sizes if var not in core}]
    if core:
        longest = max(core, key=sizes.__getitem__)
        few = {var: SizeClass(0, _FEW_ROWS[gpu]) for var in sizes if var not in core}
        tiers += [few | {longest: SizeClass(least, MAX_SIZE)} for least in _LONG[gpu]]
        tiers += [{longest: SizeClass(0, KEPT_ROW)}] * (len(core) == 1 < len(sizes) and not gpu)
    for tier, known in [*enumerate(tiers), (4, {})]:
        yield tier, tuple([known.get(var, ANY_SIZE) for var in sizes])


def _collapsed(call: Invocation) -> dict[str, Any]:
    """The arguments as core.c shows them to a plan, if they are contiguous."""
    batch, arguments = call.check_shapes().batch, dict(call.arguments)
    tensors = [(each, call.views[each.name]) for each in call.definition.tensors if each.name in call.views]
    own = {
        each.name: ((1,) * len(batch) + view.shape)[len(view.shape) - len(each.axes) :][: len(batch)]
        for each, view in tensors
        if each.entry and each.entry.batched
    }
    runs: list[tuple[set[str], int]] = []  # the tensors that step along some adjacent axes, and how far
    for axis, size in enumerate(batch):
        if size != 1:
            stepping = {name for name, shape in own.items() if shape[axis] != 1}
            runs.append((stepping, size * runs.pop()[1] if runs and runs[-1][0] == stepping else size))
    for each, view in tensors:
        sizes = [size if each.name in stepping else 1 for stepping, size in runs or [(set(own), 2)]]
        core = view.shape[len(view.shape) - len(each.axes) :]
        arguments[each.name] = Meta(view.dtype, (*sizes, *core) if each.name in own else core)
    return arguments


def constant_text(value: Any) -> str:
    """How callers and stored models name a constant, so it must never change."""
    if type(value) is tuple:
        return f"({', '.join(map(constant_text, value))}{',' * (len(value) == 1)})"
    if value is None or isinstance(value, DType) or (is_number(value) and type(value).__module__ == "builtins"):
        return repr(value)
    if type(value) is str:
        return ascii(value)
    if isinstance(value, Builtin):
        return f"ow.{value.name}"
    name = getattr(value, "name", None) or getattr(value, "__name__", type(value).__name__)
    return f"{identifier(name)}:{fingerprint(value).digest}"


def identifier(name: str) -> str:
    """A name in C and in ONNX."""
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
    return stem if stem[:1].isalpha() else f"op{stem}"


def machine(name: str) -> tuple[Target, int]:
    """A target and its level. CPUs are rounded down to a level of x86-64, which a library can test for."""
    if name == "cuda" or name.startswith("sm_"):
        gpu = targets.named(name)
        return gpu, int(gpu.cpu.removeprefix("sm_"))
    avx2, is_x86 = targets.named("avx2"), jit.architecture() == "x86_64"
    levels = {
        "avx512": (replace(avx2, cpu="x86-64-v4", features=f"{avx2.features},{_AVX512}"), 4),
        "avx2": (avx2, 3),
        "sse2": (replace(avx2, cpu="x86-64", features="+sse2"), 1),
    }
    if not is_x86:
        levels = {"aarch64": (targets.named("aarch64"), 1)}
    if name == "cpu":
        here = set(llvm.host_features().split(","))
        name = next((key for key, (each, _) in levels.items() if set(each.features.split(",")) <= here), [*levels][-1])
    if name not in levels:
        raise ValueError(f"this machine cannot link for {name!r}; use cpu, {', '.join(levels)}, cuda or one like sm_80")
    target, level = levels[name]
    return replace(target, units=max(target.units, 2)), level  # a plan for one thread would never split its work
