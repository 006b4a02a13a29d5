import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies

import opwright as ow
from fuzz.compare import TARGETS, Mismatch, compare
from fuzz.generator import generate
from fuzz.scripts import load
from fuzz.variants import compare_variants


@pytest.mark.parametrize("small", [True, False])
@settings(max_examples=20, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(strategies.integers(0, 2**32))
def test_random_programs(small, seed):
    """To look into a failure, run `python tests/fuzz --start SEED --count 1 --shorten [--small]`."""
    compare(*load(generate(seed, small)), TARGETS + ("cuda",) * bool(ow.accelerator_count()))


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_batched_tuned_and_repeatable(seed):
    compare_variants(*load(generate(seed, small=True)), TARGETS + ("cuda",) * bool(ow.accelerator_count()))


def inputs_of(dtype):
    return {"seed": 0, "arrays": [((5, 7), dtype, "contiguous")], "copies": 0}


def squared(x, alpha: float, steps: int):
    return x * x if x > 0.1 else x


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-8), ("float32", 1e-2), ("bfloat16", 0.5)])
def test_one_wrong_element_is_noticed(dtype, error):
    op = ow.op(squared)

    def faulty(*args):
        result = op(*args)
        result[3, 4] += np.array(error, dtype)
        return result

    faulty.reference = op.reference
    with pytest.raises(Mismatch, match="1 of 35"):
        compare(faulty, inputs_of(dtype), ["serial"])


def test_a_wrong_gradient_is_noticed():
    pytest.importorskip("torch")

    @ow.op
    def leaky(x, alpha: float, steps: int):
        return x + 0.01 * ow.stop_gradient(x)

    assert compare(ow.op(squared), inputs_of("float64"), ["serial"]) == "gradient right"
    with pytest.raises(Mismatch, match="derivative"):
        compare(leaky, inputs_of("float64"), ["serial"])
