"""A plan whose sizes are all open, against the plans that calls get."""

import functools

import programs
import pytest
from checks import assert_close, normal
from export.calls import CALLS

import opwright as ow
from opwright.call import bridge, targets, using_target
from opwright.call.ahead import ahead
from opwright.call.executable import Executable
from opwright.call.invocation import Invocation
from opwright.call.program import reader_of
from opwright.call.recipe import Meta
from opwright.export.variants import Exported
from opwright.ir.plan import SizeClass
from opwright.runtime import llvm

SIZES = [(3, 0), (0, 3), (1, 1), (3, 7), (3, 1000), (1000, 3), (1, 100003)]


def opened(op, args, target):
    """A function like the op. Batch axes of size 1 in `args` broadcast, and all else is open."""
    call = Invocation(op, args, {})
    metas = {name: Meta(v.dtype, tuple(1 if n == 1 else None for n in v.shape)) for name, v in call.views.items()}
    found = ahead(op, call.arguments | metas)
    plan = found.plan(targets.named(target))
    entry = llvm.compile_object(found.entry(plan), level=0)
    variant = Executable(found.function, plan, entry, targets.runner_of(call.device, target)).variant(
        call.host, call.device
    )

    def run(*args):
        call = Invocation(op, args, {})
        outputs = bridge.dispatcher()((variant,), call.inputs, call.scalars, reader_of(call.host), True)
        return call.trimmed(outputs[: len(found.function.outputs)])

    return run


def outcome(function, args):
    try:
        results = function(*args)
    except (IndexError, ValueError) as error:
        return type(error)
    return (*(results if isinstance(results, list | tuple) else [] if results is None else [results]), args[0])


@pytest.mark.parametrize("where", ["cpu", "simulator"])
@pytest.mark.parametrize("name", ["scale_mul", "rms_norm", "histogram", "keep_positive"])
def test_an_open_plan_is_right_at_every_size(name, where):
    op = getattr(programs, name)
    run = opened(op, CALLS[name](3, 7), where)
    for sizes in SIZES:
        with using_target("serial"):
            want = outcome(op, CALLS[name](*sizes))
        got = outcome(run, CALLS[name](*sizes))
        if isinstance(want, type):
            assert got is want
        else:
            assert_close(got, want)


def test_what_is_known_of_one_tensor_holds_for_the_others():
    x, weight = Meta(ow.float32, (SizeClass(1, 70, 8), None)), Meta(ow.float32, (64,))
    found = ahead(programs.rms_norm, {"x": x, "weight": weight})
    assert found.sizes == (SizeClass(8, 64, 8), SizeClass(64, 64))
    assert found.specialisation(targets.named("sm_90")).small_offsets
    assert b".target sm_90" in found.plan(targets.named("sm_90")).binary


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("rms_norm", {"x": (None, 8), "weight": (9,)}, "has size 9"),
        ("rms_norm", {"x": (None, SizeClass(1, 8)), "weight": (9,)}, "no size of weight"),
        ("rms_norm", {"x": (None, 8), "weight": (None, None)}, "has 2 axes"),
        ("adamw", {"p": (1,), "g": (None,), "m": (None,), "v": (None,)}, "p is mutated"),
    ],
)
def test_impossible_shapes_are_refused(name, shapes, message):
    arguments = {"step": 1, "lr": 0.1} | {key: Meta(ow.float32, shape) for key, shape in shapes.items()}
    with pytest.raises(ValueError, match=message):
        ahead(getattr(programs, name), arguments)


def test_a_library_splits_one_long_row_over_a_gpu():
    item = Exported("rms_norm", programs.rms_norm, [functools.partial(programs.rms_norm, normal(64, 512), normal(512))])
    plans = item.plans(item.variants[0], gpu=True)
    found = next(each for each in plans if each.sizes[0].least <= 1 and each.sizes[1].most >= 1 << 24)
    most_rows = found.sizes[0].most
    assert found.plan(targets.named("sm_90")).launches[0].groups.hi > most_rows
