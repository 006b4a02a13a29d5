"""Compiles the plans of some ops, and describes them in the structures of core.h."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opwright.call import entry
from opwright.call.ahead import Ahead
from opwright.call.specialise import caller_shape
from opwright.dtypes import DType
from opwright.export.variants import Exported, Variant, constant_text
from opwright.ir.expr import ONE
from opwright.ir.nodes import Site
from opwright.ir.plan import Target
from opwright.language.binding import is_number
from opwright.language.definition import REQUIRED, Parameter
from opwright.language.promotion import as_dtype
from opwright.runtime import dlpack, llvm

Machine = tuple[Target, int]


def literal(text: str) -> str:
    """A C string."""
    data = text.encode(errors="replace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'


def fields(*values: object) -> str:
    return "{" + ", ".join(str(int(each) if isinstance(each, bool) else each) for each in values) + "}"


def array(kind: str, items: Iterable[object]) -> str:
    """It ends with a zeroed item, so it is never empty."""
    return f"({kind}[]){fields(*items, 'NULL' if '*' in kind else '{0}')}"


def describe(item: Exported, variant: Variant) -> str:
    pairs = zip(item.definition.parameters, variant.forms, strict=True)
    return ", ".join(f"{each.name}={form.__name__ if isinstance(form, type) else form}" for each, form in pairs)


class Tables:
    def __init__(self, ops: Sequence[Exported], machines: Iterable[Machine]) -> None:
        self.machines = sorted(set(machines), key=lambda each: (-each[1], each[0].features))
        self.objects: list[bytes] = []
        self.lines = ['#include "core.h"']
        self.limits = {"MOST_FRAME": 1, "MOST_WRITTEN": 1, "MOST_PARAMETERS": 1}
        self.lines.append(f"const Op ow_ops[] = {fields(*map(self.op, ops))};")

    def need(self, limit: str, value: int) -> None:
        self.limits[limit] = max(self.limits[limit], value)

    def op(self, item: Exported) -> str:
        definition = item.definition
        self.need("MOST_PARAMETERS", len(definition.parameters))
        signature = str(definition.signature or f"{', '.join(['...'] * len(definition.tensors))} -> ...")
        counts = len(definition.parameters), item.output_count, len(item.variants)
        parameters = array("const Parameter", map(_parameter, definition.parameters))
        variants = array("const Variant", [self.variant(item, at) for at in range(len(item.variants))])
        return fields(literal(definition.name), literal(signature), *counts, parameters, variants)

    def variant(self, item: Exported, at: int) -> str:
        variant, lowered = item.variants[at], item.lowered[at]
        function = lowered.function
        self.need("MOST_WRITTEN", len(function.outputs) + 1)
        ranks = [len(caller_shape(each)) - len(function.batch) for each in function.outputs]
        plans = [self.plan(each, *where) for where in self.machines for each in item.plans(variant, where[0].is_gpu)]
        return fields(
            literal(describe(item, variant)),
            array("const Form", map(_form, variant.forms)),
            array("const Result", map(fields, map(_dtype, item.results[at]), ranks)),
            len(lowered.counts),
            len(plans),
            array("const Count", [fields(*each) for each in lowered.counts]),
            array("const Plan", plans),
        )

    def plan(self, found: Ahead, target: Target, level: int) -> str:
        stem = f"plan{len(self.objects)}"  # kernels are named after their function, and all are linked together
        function = replace(found.function, name=f"{stem}_{found.function.name}")
        found = replace(found, lowered=replace(found.lowered, function=function))
        plan = found.plan(target)
        source = found.entry(plan).replace("@measure(", f"@ow_measure_{stem}(").replace("@run(", f"@ow_run_{stem}(")
        self.objects += [llvm.compile_object(source, None, "", "", level=0), *[plan.binary] * (not target.is_gpu)]
        self.need("MOST_FRAME", entry.frame_words(function, plan))
        names = [each.kernel for each in plan.launches]
        self.lines += [f"__typeof__(*((Plan *)0)->{each}) ow_{each}_{stem};" for each in ("measure", "run")]
        self.lines += [f"Kernel {name};" for name in names if not target.is_gpu]
        rank = len(function.batch)
        ones = [sum(1 << at for at, size in enumerate(each.shape[:rank]) if size is ONE) for each in function.inputs]
        return fields(
            dlpack.CUDA if target.is_gpu else dlpack.CPU,
            level,
            rank,
            f"(const uint64_t[]){fields(*ones, 0)}",
            f"ow_measure_{stem}",
            f"ow_run_{stem}",
            bool(plan.scratch),
            array("const char *const", map(_site, plan.sites)),
            array("const char *const", map(literal, names)),
            array("void *", ["NULL" if target.is_gpu else name for name in names]),
            literal(plan.binary.decode()) if target.is_gpu else "NULL",
        )


def _site(site: Site) -> str:
    return literal(site.message + (f" ({Path(site.span.file).name}, line {site.span.line})" if site.span else ""))


def _dtype(dtype: DType) -> str:
    return fields(dlpack.CODES[dtype], dtype.bits, 1)


def _form(form: DType | type | str | None) -> str:
    if isinstance(form, DType):
        return fields("TENSOR", _dtype(form))
    if isinstance(form, str):
        return fields("CONST", f".text = {literal(form)}")
    return fields(form.__name__.upper() if form else "ABSENT")


def _parameter(each: Parameter) -> str:
    is_batched = bool(each.entry and each.entry.batched)
    return fields(literal(each.name), each.kind.upper(), len(each.axes), is_batched, each.mutated, _default(each))


def _default(parameter: Parameter) -> str:
    value: Any = parameter.default
    if parameter.kind == "const" and value is not REQUIRED:
        return fields("CONST", 0, literal(constant_text(as_dtype(value) or value)))
    if not is_number(value) or isinstance(value, complex):
        return fields("ABSENT")
    if parameter.kind == "float" or isinstance(value, float):
        return fields("FLOAT", f"{struct.unpack('Q', struct.pack('d', value))[0]}u")
    return fields("BOOL" if isinstance(value, bool) else "INT", f"{value % 2**64}u")
