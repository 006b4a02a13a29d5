"""Compares an op's batched, repeatable and tuned programs, and its backward's, with the plain ones."""

import numpy as np
from direct import Direct

import opwright as ow
from fuzz.compare import (
    SCALARS,
    TOLERANCE,
    Mismatch,
    as_tuple,
    compare_outputs,
    is_float,
    laid_out,
    sensitivity,
    values,
)
from opwright.call import using_target
from opwright.ir.plan import Choices


def compare_variants(op, inputs, targets):
    """Raises if anything differs. Otherwise it says what the programs needed to be repeatable."""
    random = np.random.default_rng(inputs["seed"])
    threaded = [target for target in targets if target != "serial"] or targets
    target = threaded[inputs["seed"] % len(threaded)]
    arrays = [laid_out(values(random, shape, dtype), layout) for shape, dtype, layout in inputs["arrays"]]
    with using_target(target):
        compare_batched(target, op, arrays, random)
        compare_tuned(target, op, arrays, inputs["copies"], np.random.default_rng([1, inputs["seed"]]))
        return compare_repeatable(target, op, arrays, inputs["copies"], random)


def backward_of(direct, program, inputs, random):
    """The program and its inputs, or None if it is refused."""
    active, outputs = tuple(map(is_float, inputs)), direct.run(program, inputs)
    seeds = [values(random, each.shape, each.dtype.name) for each in outputs if is_float(each)]
    try:
        return program.reverse(active, tuple(map(is_float, outputs))), [*inputs, *seeds]
    except ow.CompileError:
        return None


def require_close(what, got, want):
    """For float64 alone, where rounding is too small to cross a discontinuity."""
    for position, (a, b) in enumerate(zip(got, want, strict=True)):
        if a.dtype == np.float64 and not np.allclose(a, b, 0, 100 * TOLERANCE["float64"] * (1 + abs(b).max())):
            raise Mismatch(f"{what}: output {position} differs by {abs(a - b).max()}")


def stacked(arrays, count, random):
    mapped = tuple(bool(flag) for flag in random.permutation([1, *random.integers(0, 2, len(arrays) - 1)]))
    layouts = random.choice(["contiguous", "contiguous", "transposed", "stepped"], len(arrays))
    return mapped, [
        laid_out(values(random, (count, *array.shape), array.dtype.name), layout) if flag else array
        for array, flag, layout in zip(arrays, mapped, layouts, strict=True)
    ]


def compare_batched(target, op, arrays, random):
    direct, count = Direct(op, *arrays, *SCALARS), random.choice([1, 2, 5, 19, 70])
    mapped, stacks = stacked(arrays, count, random)
    got = direct.run(direct.program.batched(mapped), stacks)
    for at in {0, count - 1}:
        one = [array[at, ...] if flag else array for array, flag in zip(stacks, mapped, strict=True)]
        want = as_tuple(op.reference(*one, *SCALARS))
        nudged = lambda one=one, want=want: sensitivity(op, one, want, random)  # noqa: E731
        compare_outputs(f"{target}, batched", [each[at, ...] for each in got], want, (), nudged)
    if arrays[0].dtype != np.float64 or not (
        found := backward_of(direct, direct.program.batched(mapped), stacks, random)
    ):
        return
    seeds, active = found[1][len(arrays) :], tuple(map(is_float, arrays))
    backward, flags = direct.program.reverse(active, tuple(map(is_float, got))), mapped + (True,) * len(seeds)
    want = direct.by_slices(backward, found[1], flags)
    require_close(f"{target}, batched backward", direct.run(backward.batched(flags), found[1]), want)
    summed = [g if flag else g.sum(0) for g, flag in zip(want, np.compress(active, mapped), strict=True)]
    require_close(f"{target}, backward of batched", direct.run(*found), summed)


def random_choices(random):
    """The thresholds go far enough for small arrays to pass them."""
    reach = {"split": 12, "grain": 16, "streams": 24, "passes": 16}
    steps = {name: random.integers(-reach.get(name, 3), reach.get(name, 3) + 1) for name in Choices._fields}
    steps["spread"] = random.integers(3)
    return Choices(**{name: int(step) for name, step in steps.items() if random.random() < 0.6})


def compare_tuned(target, op, arrays, copies, random):
    want, extra = as_tuple(op.reference(*arrays, *SCALARS)), (min(copies, 300),) * bool(copies)
    inputs = [np.broadcast_to(arrays[0], extra + arrays[0].shape).copy() if copies else arrays[0], *arrays[1:]]
    direct, choices = Direct(op, *inputs, *SCALARS), random_choices(random)
    _, (got,) = direct.runs(direct.program, inputs, repeatable=False, count=1, choices=choices)
    compare_outputs(f"{target}, {choices}", got, want, extra, lambda: sensitivity(op, arrays, want, random))
    if arrays[0].dtype == np.float64 and (found := backward_of(direct, direct.program, inputs, random)):
        _, (got,) = direct.runs(*found, repeatable=False, count=1, choices=choices)
        require_close(f"{target}, backward, {choices}", got, direct.run(*found))


def compare_repeatable(target, op, arrays, copies, random):
    arrays = [
        values(random, (min(copies, 64), *arrays[0].shape), arrays[0].dtype.name) if copies else arrays[0],
        *arrays[1:],
    ]
    direct, verdict = Direct(op, *arrays, *SCALARS), "repeatable as it was"
    for program, inputs in filter(
        None, [(direct.program, arrays), backward_of(direct, direct.program, arrays, random)]
    ):
        plain, (want,) = direct.runs(program, inputs, repeatable=False, count=1)
        plan, results = direct.runs(program, inputs, repeatable=not plain.repeatable)
        if len(results) > 1 or not plan.repeatable:
            raise Mismatch(f"{target}: {program.function.name} is not repeatable")
        require_close(f"{target}, repeatable {program.function.name}", results[0], want)
        verdict = verdict if plain.repeatable else "made repeatable"
    return verdict
