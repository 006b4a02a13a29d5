import torch
from peers import assert_like_peer
from torch.nn import functional

from opwright import library


def test_swiglu(target):
    assert_like_peer(library.swiglu, lambda gate, up: functional.silu(gate) * up, *torch.randn(2, 5, 33))
