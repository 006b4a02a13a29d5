"""`opwright explain`."""

from __future__ import annotations

import ast
import contextlib
import functools
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from opwright import dtypes
from opwright.call import Op, using_target
from opwright.cli.arguments import BATCH, Choices, invent
from opwright.cli.failure import Failure, one_line
from opwright.errors import CompileError


def run(place: str, target: str, sizes: Sequence[str], types: Sequence[str], values: Sequence[str]) -> None:
    module, op = find(place)
    with using_target(target):
        call = invent(op, parse_choices(op, module, sizes, types, values))
        # Before compiling, as an error may well come from a wrong guess.
        print("Assumed arguments (change them with --size, --dtype and --value):", *call.lines(), "", sep="\n")
        print(op.explain(*call.bound.args, **call.bound.kwargs))


def find(place: str) -> tuple[ModuleType, Op]:
    file, _, name = place.rpartition(":")
    if not file:
        file, name = place, ""
    module = load(Path(file))
    ops = {key: value for key, value in vars(module).items() if isinstance(value, Op)}
    if name not in ops:
        problem = f"{file} has no op named {name}" if name else f"name an op, as in {file}:OP"
        raise Failure(f"{problem}; the ops there are: {', '.join(ops) or 'none'}")
    return module, ops[name]


def load(path: Path) -> ModuleType:
    """Runs the file under a name of its own, so that it neither acts as a script nor replaces another module."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise Failure(f"cannot read {path}: {error.strerror}") from None
    module = sys.modules["__explained__"] = ModuleType("__explained__")
    module.__file__ = file = str(path.absolute())
    sys.path.insert(0, str(path.resolve().parent))
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (CompileError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f"{path}:{lines[-1]}" if lines else path
        raise Failure(f"{place}: running the file raised {type(error).__name__}: {one_line(error)}") from None
    return module


def parse_choices(
    op: Op, module: ModuleType, sizes: Sequence[str], types: Sequence[str], values: Sequence[str]
) -> Choices:
    definition, choices = op.definition, Choices()
    axes = sorted(definition.signature.names) if definition.signature else []
    is_batched = any(each.entry and each.entry.batched for each in definition.tensors)
    for setting in sizes:
        name, text = _split("--size", setting, axes + [BATCH] * is_batched)
        numbers = text.split(",") if text else []
        if not all(each.strip().isdecimal() for each in numbers) or (name != BATCH and len(numbers) != 1):
            raise Failure(f"--size {setting}: a size is a whole number, as in d=1024 or {BATCH}=8,128")
        if name == BATCH:
            choices.batch = tuple(map(int, numbers))
        else:
            (choices.values if name in definition.size_parameters else choices.sizes)[name] = int(text)
    for setting in types:
        tensors = [each.name for each in definition.tensors]
        name, text = _split("--dtype", setting, tensors) if "=" in setting else ("", setting)
        if text not in dtypes.ALL:
            raise Failure(f"--dtype {setting}: the dtypes are {', '.join(dtypes.ALL)}")
        if name:
            choices.dtypes[name] = dtypes.named(text)
        else:
            choices.dtype = dtypes.named(text)
    for setting in values:
        name, text = _split("--value", setting, [each.name for each in definition.parameters])
        choices.values[name] = text if definition.declared_type(name) == "str" else _value(text, module)
    return choices


def _split(flag: str, setting: str, names: Sequence[str]) -> tuple[str, str]:
    name, equals, text = setting.partition("=")
    if not equals or name not in names:
        raise Failure(f"{flag} {setting}: it must start with NAME=, and the names are: {', '.join(names) or 'none'}")
    return name, text


def _value(text: str, module: ModuleType) -> Any:
    """A Python literal, a dtype, a dotted name from the file, or failing those the text itself."""
    with contextlib.suppress(SyntaxError, TypeError, ValueError, RecursionError):
        return ast.literal_eval(text)
    with contextlib.suppress(AttributeError):
        return dtypes.ALL.get(text) or functools.reduce(getattr, text.split("."), module)
    return text
