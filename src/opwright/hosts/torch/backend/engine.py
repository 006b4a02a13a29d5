"""One engine: a part of an ATen graph as a model. Weights are inputs like any other, so they are never copied."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from opwright import ops
from opwright.graph.session import InferenceSession
from opwright.hosts.torch.backend import nodes
from opwright.hosts.torch.backend.translation import graph_of, symbols_of
from opwright.runtime.device import cuda, host


class Engine:
    def __init__(self, device: torch.device, inputs: Sequence[Node], body: Sequence[Node], outputs: Sequence[Node]):
        self.device, self.symbols = device, symbols_of(body)
        # A model's outputs are contiguous, so each is written with its axes in the order that PyTorch has in memory.
        orders = [nodes.memory_order(nodes.value(node)) or [] for node in outputs]
        self.restorers = [
            (at, [order.index(axis) for axis in range(len(order))])
            for at, order in enumerate(orders)
            if order != sorted(order)
        ]

        def finish(values: dict[Node, Any]) -> list[Any]:
            return [ops.transpose(values[node], order) for node, order in zip(outputs, orders, strict=True)]

        session = InferenceSession(devices=[host() if device.type == "cpu" else cuda(device.index)])
        self.model = session.load(graph_of(self.symbols, inputs, body, finish))

    def vouch_for(self, inputs: Sequence[Node]) -> None:
        """Saves asking each weight on each run whether it is a lazy view."""
        for node in inputs:
            if node.op != "placeholder" or nodes.value(node).is_neg() or nodes.value(node).is_conj():
                break
            self.model._inputs.known_plain += 1

    def caller(self) -> Callable[..., list[Any]]:
        execute, restorers, device = self.model.execute, self.restorers, self.device

        def engine(sizes: tuple[int, ...], *tensors: Any) -> list[Any]:
            if sizes or not tensors:
                tensors += (torch.empty((*sizes, 0), dtype=torch.uint8, device=device),)
            results: list[Any] = execute(*tensors)
            for at, axes in restorers:
                shape, strides = results[at].shape, results[at].stride()
                # In place, since autograd forbids writing to a view that a compiled function has made.
                results[at].as_strided_([shape[axis] for axis in axes], [strides[axis] for axis in axes])
            return results

        return engine
