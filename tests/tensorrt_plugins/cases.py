"""A call of each program that an engine can hold, and ops that need each kind of layer."""

import numpy as np
import programs
import torch
from checks import bfloat16, normal

import opwright as ow


@ow.op("n -> ()")
def norm(x):
    return ow.sqrt(ow.sum(ow.float64(x) * x)).astype(ow.float32)


@ow.op("r n -> r (<= n), (<= r), ()")
def positive_parts(x):
    kept = ow.empty_like(x)
    count = 0
    for j in range(x.shape[1]):
        if x[0, j] > 0:
            kept[:, count] = x[:, j]
            count += 1
    return kept[:, :count], x[:, 0][x[:, 0] > 0], ow.sum(x)


@ow.op("n, m -> (max(n, m) % 7), (min(n >> 1, 3 * m) // (m - 2) + n * n)")
def odd_sizes(x, y):
    n, m = len(x), len(y)
    return ow.full(max(n, m) % 7, x[0]), ow.full(min(n >> 1, 3 * m) // (m - 2) + n * n, y[0])


def integers(top, *shape):
    return np.random.default_rng(0).integers(0, top, shape)


def calls(n):
    """By name: the op, its arguments, and the axes of each array that can be dynamic. `n` is the size of some."""
    rows, corners = normal(n, 40), normal(n, 2)
    boxes = np.concatenate([corners, corners + 2], 1)
    found = {
        "add_one": ([integers(9, n).astype("int32")], [0]),
        "scale_mul": ([normal(n, 64), normal(n, 1), 0.5], [0, 1], [0]),
        "swiglu": ([rows.astype(bfloat16), normal(40, dtype=bfloat16)], [0], []),
        "mandelbrot": ([normal(n) / 2, normal(n, seed=1) / 2, 20], [0], [0]),
        "newton_sqrt": ([abs(rows)], [0]),
        "rms_norm": ([normal(3, n, dtype="float16"), normal(n, dtype="float16")], [0, 1], [0]),
        "layer_norm": ([rows, normal(40)], [0], []),
        "softmax": ([normal(2, n, 40), 0.5], [0, 1]),
        "cross_entropy": ([rows, integers(40, n)], [0], [0]),
        "rope": ([normal(2, 2 * n), normal(2, n), normal(n)], [1], [1], [0]),
        "quantize_int4": ([normal(3, 2 * n)], [1]),
        "top_k": ([rows, 3], [0]),
        "linear_relu": ([rows, normal(40, 6), normal(6)], [0], [], []),
        "recurrence": ([np.tanh(normal(3, n, seed=1)), normal(3, n)], [1], [1]),
        "linear_scan": ([np.tanh(normal(3, n, seed=1)), normal(3, n)], [1], [1]),
        "causal_conv1d": ([normal(3, n), normal(3, 4)], [1], []),
        "histogram": ([integers(7, 500 * n), 7], [0]),
        "segment_sum": ([rows, np.array([0, n // 2, n // 2, n])], [0], [0]),
        "keep_positive": ([normal(9 * n)], [0]),
        "nms": ([boxes, 0.3], [0]),
        "deformable_attention": ([normal(4, 5, 3), normal(n, 2, 2) * 2 + 2, normal(n, 2)], [], [0], [0]),
    }
    return {name: (getattr(programs, name), args, axes) for name, (args, *axes) in found.items()} | {
        "norm": (norm, [normal(9000 * n)], [[0]]),
        "positive_parts": (positive_parts, [normal(4, n)], [[0, 1]]),
        "odd_sizes": (odd_sizes, [normal(n), normal(n + 2)], [[0], [0]]),
    }


def arrays(args):
    return [each for each in args if isinstance(each, np.ndarray)]


def module(function):
    return type("Module", (torch.nn.Module,), {"forward": lambda _, *args: function(*args)})()
