"""A library for C programs, and its header."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from opwright.export.linking import FOLDER, link
from opwright.export.tables import Machine, Tables, array, describe, fields
from opwright.export.variants import Exported, identifier
from opwright.language.definition import Parameter
from opwright.runtime import jit, llvm, pool

_MARK = "/* Written by `opwright export`, which replaces it."
_TYPES = {"tensor": "const DLTensor *", "int": "int64_t ", "float": "double ", "bool": "bool ", "const": "const char *"}
_PREAMBLE = """
 *
 * An op's function takes its arguments, its outputs and a CUDA stream, and returns OPWRIGHT_OK or an error.
 * Its _shapes function sets the dtype, device, ndim and shape of each output. There, ndim first says how many sizes
 * `shape` has room for. Outputs are contiguous and aligned to 16 bytes. A size written (<= n) is given as its bound,
 * and the call lowers it. An optional tensor may be NULL, and so may a constant, which then has its default.
 */
"""


def check(item: Exported) -> None:
    for variant in item.variants:
        for each, form in zip(item.definition.parameters, variant.forms, strict=True):
            if each.kind == "tensor" and isinstance(form, type):
                problem = f"{item.definition.name} gets a number for {each.name}, which in C is a 0-d tensor"
                raise ValueError(f"{problem}; give the example a 0-d array, or annotate it as {form.__name__}")


def write(output: Path, ops: Sequence[Exported], machines: Sequence[Machine]) -> list[Path]:
    stem = output.name.removesuffix(".so").removeprefix("lib")
    header, prefix = output.with_name(f"{stem}.h"), identifier(stem)
    if header.exists() and not (header.is_file() and header.read_bytes().startswith(_MARK.encode())):
        raise ValueError(f"the header would replace {header}, which opwright did not write; name another with -o")
    symbols = [f"{prefix}_error", *[f"{prefix}_{each.name}{end}" for each in ops for end in ("", "_shapes")]]
    if twice := [name for name, count in Counter(symbols).items() if count > 1]:
        raise ValueError(f"two functions would be named {twice[0]}; give an op another name=")
    tables = Tables(ops, machines)
    tables.objects.append(llvm.compile_object(pool.source(jit.architecture()), None, "", "", level=0))
    tables.lines.append(f"const char *{prefix}_error(void) {{ return ow_message; }}")
    declarations = ["/* What went wrong in this thread's last failed call. */", f"const char *{prefix}_error(void);"]
    for at, item in enumerate(ops):
        comments, functions = _functions(item, at, f"{prefix}_{item.name}")
        declarations += ["", *comments, *[f"{head};" for head in functions]]
        tables.lines += [f"{head} {{ return {body}; }}" for head, body in functions.items()]
    link(output, tables, [FOLDER / "library.c", FOLDER / "cuda.c"], symbols)
    in_cpp = "#ifdef __cplusplus\n{}\n#endif".format
    parts = [(FOLDER / "common.h").read_text(), in_cpp('extern "C" {'), *declarations, in_cpp("}")]
    header.write_text(_MARK + _PREAMBLE + "\n".join(parts) + "\n")
    return [output, header]


def _functions(item: Exported, number: int, symbol: str) -> tuple[list[str], dict[str, str]]:
    definition, outputs = item.definition, [f"out{at}" for at in range(item.output_count)]
    # The underscore keeps a name apart from C's keywords and macros.
    names = [f"{p.name}_" if identifier(p.name) == p.name else f"in{at}" for at, p in enumerate(definition.parameters)]
    declared = [_TYPES[each.kind] + name for each, name in zip(definition.parameters, names, strict=True)]
    declared += [f"DLTensor *{name}" for name in outputs]
    arguments = [
        _argument(each, name, f"ow_ops[{number}].parameters[{at}]")
        for at, (each, name) in enumerate(zip(definition.parameters, names, strict=True))
    ]
    call = f"ow_call(&ow_ops[{number}], {array('Argument', arguments)}, {array('DLTensor *', outputs)}"
    notes = [f"{definition.name}: {definition.signature or 'elementwise'}"]
    notes += [f"It writes to {', '.join(definition.mutates)}."] * bool(definition.mutates)
    notes += [f"({describe(item, v)}) -> {tuple(types)}" for v, types in zip(item.variants, item.results, strict=True)]
    return [f"// {re.sub(r'[^ -~]', '?', each)}" for each in notes], {
        f"int {symbol}({', '.join([*declared, 'void *stream'])})": f"{call}, true, stream)",
        f"int {symbol}_shapes({', '.join(declared)})": f"{call}, false, NULL)",
    }


def _argument(parameter: Parameter, name: str, described: str) -> str:
    if parameter.kind == "const":
        return f"{name} ? (Argument){fields('CONST', 0, name)} : {described}.fallback"
    if parameter.kind == "tensor":
        return fields(f"{name} ? TENSOR : ABSENT" if parameter.optional else "TENSOR", f".tensor = {name}")
    bits = f"(union {{ double real; int64_t word; }}){{{name}}}.word"
    return fields(parameter.kind.upper(), bits if parameter.kind == "float" else name)
