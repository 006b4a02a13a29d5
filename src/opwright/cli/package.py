"""`opwright package`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from opwright.call import Op, targets
from opwright.call.executable import compiling
from opwright.call.invocation import Invocation
from opwright.call.specialise import specialise
from opwright.cli.check import FORM, examples_of
from opwright.cli.explain import load
from opwright.cli.failure import Failure, one_line
from opwright.ir.plan import Target
from opwright.package import PackageError, write_package
from opwright.package.kernels import Wanted
from opwright.package.writer import Writer


def run(file: Path, output: Path, target_names: Sequence[str]) -> None:
    machines = list(map(targets.named, target_names))
    if output.exists() and file.exists() and output.samefile(file):
        raise Failure(f"the package would replace its own source, {file}")
    module = load(file)
    ops: dict[str, Op] = {}
    for name, op in ops_of(module):
        try:
            Writer().op(op)
        except PackageError as error:
            print(f"opwright: left out {name}: {one_line(error)}", file=sys.stderr)
            continue
        if ops.setdefault(name, op) is not op:
            raise Failure(f"{file} has two ops named {name}")
        if op._backward or op._tangent:
            print(f"opwright: stored {name} without its written derivatives, which are Python code", file=sys.stderr)
    if not ops:
        raise Failure(f"{file} defines no op that can be stored")
    calls = [each for each in examples_of(module) if each.func in ops.values()] if machines else []
    if machines and not calls:
        raise Failure(f"--target needs calls to build kernels for; list them in {file} as {FORM}")
    write_package(output, ops, [_wanted(call, target) for call in calls for target in machines])
    print(f"Wrote {output}: {', '.join(ops)}")


def ops_of(module: ModuleType) -> Iterator[tuple[str, Op]]:
    """Those of `__all__`, or else all but the imported ones. Each goes by its `name=`, or else by its variable."""
    listed = vars(module).get("__all__")
    for variable, op in vars(module).items():
        if isinstance(op, Op):
            function, home = op.definition.function, sys.modules.get(op.__module__, module)
            is_imported = home is not module and any(each is op for each in vars(home).values())
            if not is_imported if listed is None else variable in listed:
                yield variable if op.definition.name == function.__name__ else op.definition.name, op


def _wanted(call: functools.partial[Any], target: Target) -> Wanted:
    assert isinstance(call.func, Op)
    invocation = Invocation(call.func, call.args, call.keywords)
    function = invocation.program.function
    with compiling(function.name):
        return (
            function,
            specialise(function, list(invocation.views.values()), invocation.scalars, target.is_gpu),
            target,
        )
