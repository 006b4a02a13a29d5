"""Splits a functional ATen graph into engines and what PyTorch runs between them.

Views and arithmetic on sizes belong to neither side: each side repeats those that it reads. So they never split an
engine, and a view that a caller gets is PyTorch's own, with its strides and its aliasing.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opwright.hosts.torch.backend import nodes
from opwright.hosts.torch.backend.engine import Engine
from opwright.hosts.torch.backend.report import Report
from opwright.hosts.torch.backend.translation import Judge


class Partition:
    """Stages run in order. The odd ones are engines, one for each device, and the even ones are PyTorch's."""

    def __init__(self, module: GraphModule, min_block_size: int) -> None:
        self.module = module
        self.calls = [node for node in module.graph.nodes if node.op == "call_function" and not nodes.is_void(node)]
        self.sources = nodes.symbol_sources(module.graph)
        judge = Judge(self.sources)
        self.reasons: dict[Node, str] = {}  # of the nodes that fall back
        self.shared: set[Node] = set()
        self.unchanged: dict[
            Callable[[], bool], str
        ] = {}  # whether the ops in the engines still are as they were built
        for node in self.calls:
            if nodes.is_item(node) or nodes.is_arithmetic(node):
                self.shared.add(node)
            elif reason := judge.objection(node):
                self.reasons[node] = reason
            elif nodes.is_view(node):
                self.shared.add(node)
        while True:
            self.assign()
            small = [block for block in self.blocks.values() if len(block) < min_block_size]
            if not small:
                break
            for block in small:
                reason = f"its engine would have {len(block)} operation(s), and min_block_size is {min_block_size}"
                self.reasons.update(dict.fromkeys(block, reason))

    def assign(self) -> None:
        stages: dict[Node, int] = defaultdict(int)
        last = 0  # PyTorch's nodes keep their order, since they may draw random numbers or have effects
        for node in self.calls:
            ready = max([stages[each] for each in node.all_input_nodes], default=0)
            if node in self.reasons:
                stages[node] = last = max(last, ready + ready % 2)
            else:
                stages[node] = ready if node in self.shared else ready | 1
        # Then as late as possible, or all that depends on weights alone would be stored by the first engine.
        limits: dict[Node, float] = {}
        for node in reversed(self.calls):
            limit = min([limits.get(user, math.inf) for user in node.users], default=math.inf)
            if node in self.reasons:
                limit = stages[node] - 1
            elif node not in self.shared:
                limit = stages[node] = stages[node] if limit == math.inf else int(limit)
            limits[node] = limit
        self.stages = stages
        self.blocks: dict[tuple[int, torch.device], list[Node]] = defaultdict(list)
        for node in self.calls:
            if node not in self.reasons and node not in self.shared:
                self.blocks[stages[node], nodes.tensors(node)[0].device].append(node)

    def record(self, report: Report) -> None:
        report._blocks += map(len, self.blocks.values())
        report._fallbacks.update((nodes.name(node), why) for node, why in self.reasons.items() if nodes.is_work(node))

    def reach(self, starts: Iterable[Node], block: set[Node]) -> tuple[set[Node], set[Node]]:
        """What an engine of `block` evaluates for `starts`, and the tensors that it is given."""
        inner, given, pending = set[Node](), set[Node](), list(starts)
        while pending:
            node = pending.pop()
            if node in inner or not nodes.tensors(node):
                continue
            whole = nodes.whole(node)
            if whole in block or whole in self.shared:
                inner.add(node)
                pending += node.all_input_nodes
            else:
                given.add(node)
        return inner, given

    def build(self, is_guarded: bool) -> GraphModule:
        """`is_guarded` says that Dynamo checks the graph's inputs before each run."""
        original, graph = self.module.graph, Graph()
        position = {node: at for at, node in enumerate(original.nodes)}
        reached = {key: self.reach(block, set(block)) for key, block in self.blocks.items()}
        needed = {each for _, given in reached.values() for each in given}
        needed.update(original.output_node().all_input_nodes, [node for node, _ in self.sources.values()])
        for node in reversed(self.calls):
            if node in self.reasons or (node in needed and node in self.shared):
                needed.update(node.all_input_nodes)

        copies = {node: graph.node_copy(node) for node in original.find_nodes(op="placeholder")}

        def copy(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
            return copies[node]

        def launch(key: tuple[int, torch.device]) -> None:
            block, (inner, given) = set(self.blocks[key]), reached[key]
            made = [each for node in self.blocks[key] for each in (node, *filter(nodes.is_item, node.users))]
            outputs = [node for node in made if node in needed and isinstance(nodes.value(node), torch.Tensor)]
            body = sorted(inner.union(outputs, block), key=position.__getitem__)
            inputs = sorted(given, key=position.__getitem__)
            engine = Engine(key[1], inputs, body, outputs)
            if is_guarded:
                engine.vouch_for(inputs)
            self.unchanged |= engine.model._unchanged
            sizes: list[Any] = []
            for symbol in engine.symbols:
                source, axis = self.sources[symbol]
                sizes.append(copy(source) if axis is None else graph.call_method("size", (copy(source), axis)))
            results = graph.call_function(engine.caller(), (tuple(sizes), *map(copy, inputs)))
            copies.update(
                {node: graph.call_function(operator.getitem, (results, at)) for at, node in enumerate(outputs)}
            )

        steps: list[Any] = [*self.blocks, *[node for node in self.calls if node in self.reasons]]
        for step in sorted(steps, key=lambda step: self.stages[step] if isinstance(step, Node) else step[0]):
            if isinstance(step, Node):
                copy(step)
            else:
                launch(step)
        copy(original.output_node())
        return GraphModule(self.module, graph)
