"""A call of each program, with `n` along one axis at a time."""

import numpy as np
from checks import normal


def _boxes(n):
    corners = abs(normal(n, 2)) * 3
    return np.concatenate([corners, corners + 1], 1)


def _below(limit, *shape):
    return np.random.default_rng(0).integers(0, max(limit, 1), shape)


# Of the rows and the length of each.
CALLS = {
    "add_one": lambda r, n: (normal(r * n),),
    "scale_mul": lambda r, n: (normal(r, n), normal(n, seed=1), 0.5, 3),
    "swiglu": lambda r, n: (normal(r, n), normal(r, n, seed=1)),
    "mandelbrot": lambda r, n: (normal(r, n), normal(r, 1, seed=1), 9),
    "newton_sqrt": lambda r, n: (abs(normal(r * n)) + 1,),
    "adamw": lambda r, n: (*[abs(normal(r * n, seed=k)) for k in range(4)], 3, 0.1),
    "rms_norm": lambda r, n: (normal(r, n), normal(n, seed=1)),
    "layer_norm": lambda r, n: (normal(r, n), normal(n, seed=1), normal(n, seed=2)),
    "softmax": lambda r, n: (normal(r, n),),
    "cross_entropy": lambda r, n: (normal(r, n), _below(n, r)),
    "rope": lambda r, n: (normal(r, 2 * n), normal(r, n, seed=1), normal(n, seed=2)),
    "quantize_int4": lambda r, n: (normal(r, 2 * n),),
    "top_k": lambda r, n: (normal(r, n), min(n, 2)),
    "linear_relu": lambda r, n: (normal(r, n) / 16, normal(n, 5, seed=1) / 16, normal(5, seed=2)),
    "recurrence": lambda r, n: (np.tanh(normal(r, n, seed=1)), normal(r, n)),
    "linear_scan": lambda r, n: (np.tanh(normal(r, n, seed=1)), normal(r, n)),
    "causal_conv1d": lambda r, n: (normal(r, n), normal(r, 4, seed=1)),
    "histogram": lambda r, n: (_below(r, r * n), r),
    "segment_sum": lambda r, n: (normal(n, 3) / 16, np.sort(_below(n, r + 1))),
    "keep_positive": lambda r, n: (normal(r * n),),
    "nms": lambda r, n: (_boxes(min(r * n, 500)), 0.3),
    "deformable_attention": lambda r, n: (normal(4, 5, n), normal(r, 2, 2) * 2 + 2, normal(r, 2)),
}
