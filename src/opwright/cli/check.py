"""`opwright check`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from opwright import checking
from opwright.call import Op
from opwright.checking.cases import Fault, Skip, is_inexact
from opwright.checking.subject import Subject
from opwright.cli.arguments import Choices, invent
from opwright.cli.explain import load, parse_choices
from opwright.cli.failure import Failure, one_line
from opwright.errors import CheckError, CompileError

FORM = "EXAMPLES = [functools.partial(op, *args, **kwargs), ...]"


def run(place: str, skipped: Sequence[str], sizes: Sequence[str], types: Sequence[str], values: Sequence[str]) -> None:
    file, _, name = place.rpartition(":") if ":" in place and not Path(place).exists() else (place, "", "")
    module = load(Path(file))
    examples = examples_of(module)
    if name:
        if name not in vars(module):
            raise Failure(f"{file} has no op named {name}")
        ops = [vars(module)[name]]
    elif sizes or values or any("=" in each for each in types):
        raise Failure(f"--size, --value and --dtype TENSOR= are for one op; name it, as in {file}:OP")
    else:
        defined = [each for each in vars(module).values() if _home(each) == module.__name__]
        ops = list({id(each): each for each in [*defined, *[each.func for each in examples]]}.values())
    if not ops:
        raise Failure(f"{file} defines no op; list calls of others as {FORM}")
    failed = 0
    for op in ops:
        calls = [] if (sizes or types or values) and isinstance(op, Op) else [c for c in examples if c.func is op]
        try:
            if not calls and not isinstance(op, Op):
                raise Failure(f"there is no guessing the arguments of {op}; give them as {FORM}")
            for call in calls or [_made_up(op, parse_choices(op, module, sizes, types, values))]:
                checking.run(op, call.args, call.keywords, skipped)
        except CheckError as error:
            failed += 1
            print(
                f"\n{error}" + ("" if calls else f"\nThe arguments were made up. If the op excludes them, set {FORM}")
            )
        except (Failure, CompileError, TypeError, ValueError) as error:
            failed += 1
            print(f"{getattr(op, '__name__', op)} could not be checked: {one_line(error)}")
        print()
    if failed:
        raise Failure(f"{failed} of {len(ops)} ops did not pass")


def examples_of(module: ModuleType) -> Sequence[functools.partial[Any]]:
    examples = vars(module).get("EXAMPLES", [])
    if not isinstance(examples, list | tuple) or not all(isinstance(each, functools.partial) for each in examples):
        raise Failure(f"{module.__file__}: examples are given as {FORM}")
    return examples


def _home(value: Any) -> str | None:
    """The module that defines an op or a `custom_op`."""
    if type(value).__name__ == "CustomOpDef":
        return str(value._init_fn.__module__)
    return value.definition.function.__module__ if isinstance(value, Op) else None


def _made_up(op: Op, choices: Choices) -> functools.partial[Any]:
    """Small arguments."""
    names = sorted(op.definition.signature.names - {*op.definition.size_parameters}) if op.definition.signature else []
    small = {name: max(16 - 2 * k, 4) for k, name in enumerate(names)}
    batch = choices.batch if choices.batch is not None else (3,) if op.definition.signature else (3, 20)
    try:
        bound = invent(op, Choices(batch, small | choices.sizes, choices.dtype, choices.dtypes, choices.values)).bound
    except Failure:  # some size in the signature is negative
        bound = invent(op, choices).bound
    return with_values(op, bound, _results)


def _results(call: functools.partial[Any]) -> Iterable[Any]:
    subject = Subject(call.func, call.args, call.keywords)
    return subject.run(subject.given).results.values()


def with_values(
    op: Op, bound: inspect.BoundArguments, results: Callable[[functools.partial[Any]], Iterable[Any]]
) -> functools.partial[Any]:
    """Fills the arrays with the most varied values for which `results` raises no `Fault` and gives no NaN."""
    arrays = [each for each in bound.arguments.values() if isinstance(each, np.ndarray)]
    limits = [size for each in arrays for size in each.shape] + [n for n in bound.arguments.values() if type(n) is int]
    random = np.random.default_rng(0)
    for limit in (*sorted({n for n in limits if n > 0}, reverse=True), 1):
        for is_signed in (True, False):
            for array in arrays:
                if is_inexact(array):
                    array[...] = random.normal(size=array.shape) if is_signed else random.uniform(0.1, 0.9, array.shape)
                else:  # sorted, so that they also serve as offsets
                    array[...] = np.sort(random.integers(0, limit, array.size)).reshape(array.shape)
            call = functools.partial(op, *bound.args, **bound.kwargs)
            with contextlib.suppress(Fault, Skip), np.errstate(all="ignore"):
                if not any(np.isnan(each).any() for each in results(call)):
                    return call
    return call
