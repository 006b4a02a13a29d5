"""ONNX Runtime as a host: a library of custom ops for its CPU provider. Building one needs nothing of ONNX.

Stored models hold these nodes, so their form must never change. A node's type is the op's name. Its
inputs are the op's tensors, and then a place for each scalar and each tensor, for numbers that the graph computes.
Other numbers and constants are attributes under their parameters' names.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from opwright.call.fingerprint import fingerprint
from opwright.dtypes import DType
from opwright.export.linking import link
from opwright.export.tables import Machine, Tables, fields, literal
from opwright.export.variants import Exported, identifier
from opwright.language.definition import Definition

DOMAIN = "opwright."  # and the node's type, since a session takes each domain from one library only
FINGERPRINT = "opwright.fingerprint"
EXACT = ".float64"  # ends the name of an attribute with all the bits of a float, of which ONNX keeps 32


def refusal(definition: Definition, types: Sequence[object]) -> str | None:
    if definition.extern:
        return f"{definition.name} is an extern op, so its kernel is Python code"
    if definition.mutates:
        return f"{definition.name} mutates its arguments, which an ONNX node cannot do; return the new values instead"
    if any(isinstance(each, DType) and each.is_complex for each in types):
        return f"{definition.name} takes or gives complex tensors, which ONNX Runtime does not have"
    return None


def check(item: Exported) -> None:
    for variant, results in zip(item.variants, item.results, strict=True):
        if reason := refusal(item.definition, [*variant.forms, *results]):
            raise ValueError(reason)


def write(output: Path, ops: Sequence[Exported], machines: Sequence[Machine]) -> list[Path]:
    if any(target.is_gpu for target, _ in machines):
        raise ValueError("a library for ONNX Runtime serves its CPU provider, so it cannot have a GPU as its target")
    names = [identifier(each.definition.name) for each in ops]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two ops would be the ONNX node {twice[0]}; give one another name=")
    tables = Tables(ops, machines)
    tables.limits["OP_COUNT"] = len(ops)
    lists = {"names": names, "domains": [DOMAIN + each for each in names], "spellings": [FINGERPRINT, EXACT]}
    for name, texts in (lists | {"fingerprints": [fingerprint(each.op).digest for each in ops]}).items():
        tables.lines.append(f"const char *const ow_{name}[] = {fields(*map(literal, texts))};")
    link(output, tables, [Path(__file__).with_name("custom_op.c")], ["RegisterCustomOps"])
    return [output]
