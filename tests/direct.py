"""Runs an op's program, or one derived from it, on NumPy arrays and with no framework."""

from dataclasses import replace
from unittest import mock

import numpy as np

from opwright.call.arrays import Host
from opwright.call.executable import executable_for
from opwright.call.invocation import Invocation
from opwright.runtime.drivers import simulator


class Direct:
    def __init__(self, op, *args):
        self.call = Invocation(op, args, {})
        self.program, self.inputs = self.call.program, list(self.call.inputs)

    def run(self, program, inputs):
        return program.run(self.call.host, self.call.device, tuple(inputs), self.call.scalars)

    def by_slices(self, program, inputs, mapped):
        """What `program.batched(mapped)` should give."""
        count = len(inputs[mapped.index(True)])
        slices = [[x[at, ...] if flag else x for x, flag in zip(inputs, mapped, strict=True)] for at in range(count)]
        return [np.stack(column) for column in zip(*[self.run(program, each) for each in slices], strict=True)]

    def runs(self, program, inputs, repeatable, count=3, choices=None):
        """The plan, and the distinct results of several runs, each in another order of the simulator's threads.

        A CPU's plan is made for very many threads, since one for a few has no atomics.
        """
        plans, results = [], {}

        def for_many_threads(function, specialisation, target, device):
            target = replace(target, units=4096) if target.kind == "cpu" else target
            executable = executable_for(function, specialisation, target, device, choices)
            plans.append(executable.plan)
            return executable

        with (
            mock.patch.object(program, "variants", {}),
            mock.patch.object(Host, "wants_repeatable", lambda _: repeatable),
            mock.patch("opwright.call.program.executable_for", for_many_threads),
        ):
            for seed in range(count):
                simulator.set_seed(seed)
                outputs = self.run(program, inputs)
                results[b"".join(each.tobytes() for each in outputs)] = outputs
        return plans[0], list(results.values())
