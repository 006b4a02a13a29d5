"""The ops that the tests export."""

import functools

import numpy as np
import programs
from checks import normal

import opwright as ow


@ow.op
def activate(x, y, function: ow.Const = ow.tanh, shift: float = 0.1):
    return function(x) * y + shift


@ow.op("r n -> r (<= n), (n // step)")
def leading(x, count: int, step: int = 1):
    return x[:, :count], ow.zeros(x.shape[1] // step, ow.int32)


EXAMPLES = [
    functools.partial(activate, normal(3, 20), normal(20)),
    functools.partial(activate, normal(3, dtype="float64"), normal(3, dtype="float64"), function=ow.exp),
    functools.partial(leading, normal(3, 20), 2),
    functools.partial(programs.rms_norm, normal(64, 1000), normal(1000)),
    functools.partial(programs.histogram, np.zeros(1 << 20, np.int64), 10),
]
