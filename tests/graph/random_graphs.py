"""Random graphs, compared with NumPy and with their custom ops run one by one.

`python tests/graph/random_graphs.py FIRST COUNT [TARGET]` tries more seeds than the suite does.
"""

import math
import random
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import opwright as ow
from opwright import ops
from opwright.call import using_target

sys.path.append(str(Path(__file__).parents[1]))
import programs

NAMES = ("a", "b")


@ow.extern("... d -> ... d")
def flipped(x):
    return x.flip(-1) if hasattr(x, "flip") else x[..., ::-1]  # on a GPU it may get a PyTorch tensor


@ow.op("... d -> ... d, ...")
def centred(x):
    mean = ow.sum(x) / max(len(x), 1)
    return x - mean, mean


@ow.op
def numbered(x):
    return x + ow.batch_index() % 3


class Pair(NamedTuple):
    """A graph value, and its elements in each trial."""

    value: Any
    arrays: list[np.ndarray]


class Builder:
    """Each `try_` method adds a node that reads `x`, unless the shape does not suit it."""

    def __init__(self, rng, trials, pool):
        self.rng, self.trials, self.pool = rng, trials, pool
        self.numbers = np.random.default_rng(rng.getrandbits(32))

    def add(self, traced, eager, *pairs):
        returned = traced(*[each.value for each in pairs])
        expected = [(eager or traced)(*[each.arrays[at] for each in pairs]) for at in range(len(self.trials))]
        if isinstance(returned, tuple):
            self.pool += [Pair(value, [each[at] for each in expected]) for at, value in enumerate(returned)]
        else:
            self.pool.append(Pair(returned, [np.asarray(each) for each in expected]))

    def constant(self, shape):
        array = np.asarray(self.numbers.uniform(-1, 1, shape))
        return Pair(ops.constant(array), [array] * len(self.trials))

    def recent(self, fits=lambda shape: True):
        found = [each for each in self.pool if fits(each.value.shape)]
        return found[-1 - int(self.rng.expovariate(0.7)) % len(found)] if found else None

    def axis(self, x):
        return self.rng.choice([x.value.ndim - 1, self.rng.randrange(x.value.ndim)])

    def partner(self, x):
        """Something that broadcasts with `x`."""
        ours = x.value.shape
        if self.rng.random() < 0.25:
            return self.constant([n if isinstance(n, int) else 1 for n in ours[self.rng.randint(0, len(ours)) :]])
        return self.recent(
            lambda shape: all(a in (1, b) or b == 1 for a, b in zip(shape[::-1], ours[::-1], strict=False))
        )

    def try_unary(self, x):
        choices = [(ops.tanh, np.tanh), (ops.sin, np.sin), (abs, None), (lambda v: 1 - v * 0.5, None)]
        self.add(*self.rng.choice([*choices, (programs.add_one, None), (numbered, None)]), x)

    def try_binary(self, x):
        choices = [(ops.add, np.add), (ops.subtract, np.subtract), (ops.maximum, np.maximum), (programs.swiglu, None)]
        choices += [(lambda a, b: ops.where(a > 0.1234, a, b), lambda a, b: np.where(a > 0.1234, a, b))]
        self.add(*self.rng.choice(choices), x, self.partner(x))

    def try_row(self, x):
        if x.value.ndim:
            choices = [programs.softmax, centred, lambda v: programs.recurrence(v * 0.1, v), flipped]
            self.add(self.rng.choice(choices), None, x)

    def try_reduction(self, x):
        if x.value.ndim:
            axis, keep = tuple({self.axis(x), self.axis(x)}), self.rng.random() < 0.6
            self.add(lambda v: ops.sum(v, axis, keep) * 0.1, lambda v: v.sum(axis, keepdims=keep) * 0.1, x)

    def try_cumsum(self, x):
        if x.value.ndim:
            axis = self.axis(x)
            self.add(lambda v: ops.cumsum(v, axis) * 0.1, lambda v: np.cumsum(v, axis) * 0.1, x)

    def try_transpose(self, x):
        order = self.rng.sample(range(x.value.ndim), x.value.ndim)
        self.add(lambda v: ops.transpose(v, order), lambda v: v.transpose(order), x)

    def try_reshape(self, x):
        if x.value.ndim:
            at = self.axis(x)
            size = x.value.shape[at]
            if isinstance(size, int) and size % 2 == 0 and x.value.ndim < 4 and self.rng.random() < 0.6:
                self.add(lambda v: v.reshape(*v.shape[:at], 2, size // 2, *v.shape[at + 1 :]), None, x)
            elif at:
                self.add(
                    lambda v: v.reshape(*v.shape[: at - 1], v.shape[at - 1] * v.shape[at], *v.shape[at + 1 :]), None, x
                )

    def try_index(self, x):
        if x.value.ndim:
            at, choices = self.axis(x), [slice(None, None, -1), slice(None, None, 2), slice(None, None, -3)]
            choices += [None] * (x.value.ndim < 4)
            choices += [0, -1, slice(1, None), slice(-1)] * all(each.shape[at] for each in x.arrays)
            key = (slice(None),) * at + (self.rng.choice(choices),)
            self.add(lambda v: v[key], None, x)

    def try_broadcast(self, x):
        if x.value.ndim < 4:
            self.add(lambda v: ops.broadcast_to(v, (3, *v.shape)), lambda v: np.broadcast_to(v, (3, *v.shape)), x)

    def try_concatenate(self, x):
        if x.value.ndim:
            at, ours = self.axis(x), x.value.shape
            y = self.recent(lambda s: (len(s), s[:at], s[at + 1 :]) == (len(ours), ours[:at], ours[at + 1 :]))
            self.add(lambda *v: ops.concatenate(v, at), lambda *v: np.concatenate(v, at), x, y)

    def try_gather(self, x):
        if 0 < x.value.ndim < 4:
            at = self.axis(x)
            least = min(each.shape[at] for each in x.arrays)
            indices = self.numbers.integers(-least, max(least, 1), self.rng.choice([(), (4,), (2, 3)]) if least else 0)
            self.add(lambda v: ops.gather(v, indices, at), lambda v: np.take(v, indices, at), x)

    def try_product(self, x):
        shape = x.value.shape
        if shape and isinstance(shape[-1], int) and self.rng.random() < 0.6:
            weight, bias = self.constant((6, shape[-1])), self.constant(6)
            self.add(lambda v, w, b: v @ (w * 0.3).T + b, None, x, weight, bias)
        elif len(shape) > 1:
            y = self.recent(lambda other: (len(other), other[:-2], other[-1:]) == (len(shape), shape[:-2], shape[-1:]))
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            self.add(lambda a, b: a @ ops.transpose(b, order) * 0.1, lambda a, b: a @ b.transpose(order) * 0.1, x, y)

    def try_size(self, x):
        if x.value.ndim:
            self.add(
                lambda v: v / (v.shape[0] + 1) + ops.arange(v.shape[-1]) % 2,
                lambda v: v / (len(v) + 1) + np.arange(v.shape[-1]) % 2,
                x,
            )

    def try_selection(self, x):
        if x.value.ndim == 1:
            self.add(lambda v: programs.keep_positive(v - 0.1234), None, x)


MOVES = [method for name, method in vars(Builder).items() if name.startswith("try_")]
MOVES += [Builder.try_unary, Builder.try_binary, Builder.try_binary, Builder.try_row]


def strided(rng, array):
    """The same elements, often with permuted, reversed or spaced-out strides."""
    if rng.random() < 0.6:
        return array
    order = rng.sample(range(array.ndim), array.ndim)
    steps = [rng.choice([1, 1, -1, 2]) for _ in order]
    base = np.empty([array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)])
    view = base[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    return view


def check(seed, device=None, moves=12, trials=2):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = [rng.choice([*NAMES, *NAMES, 1, 2, 4, 6, 20]) for _ in range(rng.choice([1, 2, 2, 3, 3]))]
    shapes = [shape, rng.choice([shape, shape[-1:], shape[::-1]])]
    sizes = [{name: rng.choice([0, 1, 2, 3, 5, 9, 12, 16, 33]) for name in NAMES} for _ in range(trials)]
    inputs = [[strided(rng, numbers.uniform(-1, 1, [s.get(n, n) for n in each])) for s in sizes] for each in shapes]
    outputs = []

    def forward(*values):
        builder = Builder(rng, sizes, [Pair(*each) for each in zip(values, inputs, strict=True)])
        for _ in range(moves):
            rng.choice(MOVES)(builder, builder.recent(lambda shape: len(str(shape)) < 60))
            builder.pool[:] = [each for each in builder.pool if max(math.prod(a.shape) for a in each.arrays) < 50_000]
        outputs.extend([builder.pool[-1], *rng.choices(builder.pool, k=rng.randint(0, 2))])
        return [each.value for each in outputs]

    with using_target("cpu"):
        graph = ow.Graph(f"seed {seed}", forward, [ow.TensorType(ow.float64, each) for each in shapes])
    model = ow.InferenceSession([device or ow.CPU()]).load(graph)
    for at in range(trials):
        results = model.execute(*[ow.Tensor.from_numpy(each[at]).to(model.device) for each in inputs])
        for result, expected in zip(results, outputs, strict=True):
            message = f"{model}\nwith {sizes[at]}"
            np.testing.assert_allclose(result.to_numpy(), expected.arrays[at], 1e-9, 1e-9, err_msg=message, strict=True)
    return model


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    with using_target(sys.argv[3] if sys.argv[3:] else "cpu"):
        for each in range(first, first + count):
            try:
                check(each)
            except Exception as error:
                print(f"seed {each}: {type(error).__name__}: {error}", flush=True)
    print(f"tried {count} seeds")
