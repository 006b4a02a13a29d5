"""Runs a hand-written kernel inside an engine: on PyTorch's views of TensorRT's memory, in TensorRT's stream."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from opwright.call.op import Op, listed
from opwright.hosts.tensorrt.descriptors import our_dtype
from opwright.hosts.torch.state import THEIRS


def memory(address: int, nbytes: int) -> torch.Tensor:
    """As bytes, since the array interface has no bfloat16."""
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (address if nbytes else 0, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def within(stream: int) -> Any:
    theirs: Any = torch.cuda.ExternalStream
    return torch.cuda.stream(theirs(stream) if stream else torch.cuda.default_stream())


def run(
    op: Op,
    arguments: Callable[[Sequence[Any]], Mapping[str, Any]],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    stream: int,
) -> None:
    """After the op's own outputs come the sizes that depend on the data."""
    name = op.definition.name

    def viewed(tensor: Any, shape: Sequence[int]) -> torch.Tensor:
        dtype = our_dtype(name, tensor.dtype)
        return memory(tensor.data_ptr, math.prod(shape) * dtype.itemsize).view(THEIRS[dtype]).view(tuple(shape))

    with within(stream):
        results = listed(op._run(tuple(arguments([viewed(each, tuple(each.shape)) for each in inputs]).values())))
        for result, output in zip(results, outputs, strict=False):
            if any(wanted not in (-1, got) for wanted, got in zip(output.shape, result.shape, strict=True)):
                raise ValueError(f"{name}: a dynamic axis cannot broadcast inside an engine")
            viewed(output, result.shape).copy_(result)
        entries = zip(results, op.definition.outputs, strict=False)
        counts = [each.shape[at] for each, entry in entries for at, size in enumerate(entry.axes) if size.bounded]
        for count, output in zip(counts, outputs[len(results) :], strict=True):
            viewed(output, ()).fill_(count)
