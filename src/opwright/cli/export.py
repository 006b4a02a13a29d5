"""`opwright export`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from opwright.call import Op
from opwright.call.invocation import Invocation
from opwright.cli.arguments import Choices, invent
from opwright.cli.check import examples_of
from opwright.cli.explain import load, parse_choices
from opwright.cli.failure import Failure, one_line
from opwright.cli.package import ops_of
from opwright.errors import CompileError
from opwright.export import library, linking
from opwright.export.tables import describe
from opwright.export.variants import Exported, machine
from opwright.hosts import onnxruntime

HOSTS = {"c": library, "onnxruntime": onnxruntime}


def run(
    place: str,
    to: str,
    output: Path | None,
    targets: Sequence[str],
    sizes: Sequence[str],
    types: Sequence[str],
    values: Sequence[str],
) -> None:
    text, _, chosen = place.rpartition(":") if ":" in place and not Path(place).exists() else (place, "", "")
    file, host, machines = Path(text), HOSTS[to], list(map(machine, targets or ["cpu"]))
    output = output or Path(f"lib{file.stem}{'_onnxruntime' * (to != 'c')}.so")
    if output.suffix != ".so" or not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise Failure(f"-o {output}: it must name a file that ends in .so, in a folder that exists")
    if not chosen and (sizes or values or any("=" in each for each in types)):
        raise Failure(f"--size, --value and --dtype TENSOR= are for one op; name it, as in {file}:OP")
    linking.compiler()
    module = load(file)
    examples, named = examples_of(module), {op: name for name, op in ops_of(module)}
    if chosen:
        if not isinstance(op := vars(module).get(chosen), Op):
            raise Failure(f"{file} has no op named {chosen}")
        named = {op: named.get(op, chosen)}
    else:
        named |= {e.func: e.func.definition.name for e in examples if isinstance(e.func, Op) and e.func not in named}
    ops = []
    for op, name in named.items():
        calls = [] if sizes or types or values else [each for each in examples if each.func is op]
        try:
            if op.definition.extern:
                raise Failure(f"{name} is an extern op, so its kernel is Python code")
            item = Exported(name, op, calls or _made_up(op, parse_choices(op, module, sizes, types, values)))
            host.check(item)
            ops.append(item)
        except (Failure, CompileError, TypeError, ValueError) as error:
            if chosen or calls:  # it was asked for
                raise
            print(f"opwright: left out {name}: {one_line(error)}", file=sys.stderr)
    if not ops:
        raise Failure(f"{file} defines no op that can be exported")
    written = host.write(output, ops, machines)
    print(f"Wrote {' and '.join(map(str, written))} for {', '.join(dict.fromkeys(each.cpu for each, _ in machines))}:")
    print(*[f"  {item.name}({describe(item, variant)})" for item in ops for variant in item.variants], sep="\n")


def _made_up(op: Op, choices: Choices) -> list[functools.partial[Any]]:
    """A call with the optional tensors, and if that works one without."""
    calls = [invent(op, choices).bound]
    if absent := {each.name: None for each in op.definition.tensors if each.optional}:
        with contextlib.suppress(Failure, CompileError, TypeError, ValueError):
            bound = invent(op, replace(choices, values=absent | choices.values)).bound
            _ = Invocation(op, bound.args, bound.kwargs).typed
            calls.append(bound)
    return [functools.partial(op, *each.args, **each.kwargs) for each in calls]
