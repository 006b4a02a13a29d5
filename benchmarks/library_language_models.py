"""The library's ops for language models, beside PyTorch and Liger."""

import torch
from case import Case
from torch.nn import functional

from opwright import library


def cases(scale, dtype):
    def normal(*shape):
        return torch.randn(shape, dtype=dtype)

    def swiglu(gate, up):
        return functional.silu(gate) * up

    return {"swiglu": lambda: Case(library.swiglu, swiglu, (normal(512 * scale, 14336), normal(512 * scale, 14336)))}
