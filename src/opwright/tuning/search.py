"""Looks for the scheduler's best choices for one trial, a step at a time."""

from __future__ import annotations

import itertools
import operator
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from opwright.call import serialise
from opwright.errors import CompileError
from opwright.ir.plan import Choices
from opwright.runtime import DeviceLost
from opwright.tuning.trials import Trial

# A plan wins a race if it takes less than MARGIN of the other's time in all but LOSSES of ROUNDS.
# One that is no better than that does so in 2% of races.
MARGIN, ROUNDS, LOSSES = 0.98, 15, 3
STEEP = 1.1  # a step that is so much slower is not doubled
PAIRS = 8  # of steps that are tried together, when no single one helps

# By whether the target is a GPU. The likeliest to help come first, since time may run out.
STEPS = {
    True: [("team", 1), ("team", -1), ("spread", 1), ("width", -1), ("tiles", 1), ("tiles", -1), ("resident", 1),
           ("resident", -1), ("split", 2), ("team", 2), ("team", -2), ("width", -2), ("spread", 2), ("split", 5),
           ("split", -3), ("group", 1), ("group", -1), ("passes", -6), ("passes", 16)],
    False: [("width", 1), ("width", -1), ("spread", 1), ("grain", -2), ("grain", 2), ("streams", -2), ("streams", 32),
            ("split", 3), ("split", -8), ("resident", -2), ("resident", 2), ("spread", 2), ("grain", 8),
            ("passes", -6), ("passes", 16)],
}  # fmt: skip

Timer = Callable[[], float]


class Outcome(NamedTuple):
    choices: Choices
    default: float  # seconds
    tuned: float


class Search:
    """`report` gets each candidate, with its time over the best one's so far or else what is wrong with it."""

    def __init__(self, trial: Trial, report: Callable[[Choices, float | str], object]) -> None:
        self.trial, self.report = trial, report
        executable = trial.compiled(Choices())
        self.wanted, self.repeatable = trial.results(executable), executable.plan.repeatable
        self.plans, self.asked = {serialise.dump(executable.plan)}, {Choices()}
        self.default = self.fastest = trial.timer(executable)
        self.best = Choices()
        start = time.monotonic()
        self.default()
        self.race_seconds = 2 * ROUNDS * (time.monotonic() - start)

    def run(self, deadline: float) -> None:
        """Leaves time for the last candidate's race, and for `outcome`."""
        deadline -= 2 * self.race_seconds

        def took(step: Choices) -> bool:
            before = self.best
            if time.monotonic() < deadline and (ratio := self.consider(_sum(before, step))):
                ratios[step] = ratio
            return self.best != before

        ratios: dict[Choices, float] = {}
        while True:
            start = self.best
            for name, size in STEPS[self.trial.target.is_gpu]:
                while ratios.get(Choices(**{name: int(size / 2)}), 0) < STEEP and took(Choices(**{name: size})):
                    pass
            if self.best == start:
                apart = [(a, b) for a, b in itertools.combinations(ratios, 2) if not any(map(operator.mul, a, b))]
                apart.sort(key=lambda pair: ratios[pair[0]] * ratios[pair[1]])
                if not any(took(_sum(*pair)) for pair in apart[:PAIRS]):
                    return

    def consider(self, choices: Choices) -> float | None:
        """Its time over the best one's, unless it is nothing new or will not do."""
        if choices in self.asked:
            return None
        self.asked.add(choices)
        try:
            executable = self.trial.compiled(choices)
            if (plan := serialise.dump(executable.plan)) in self.plans:
                return None
            self.plans.add(plan)
            if self.repeatable and not executable.plan.repeatable:
                raise ValueError("its sums are not repeatable")
            if not self.trial.agrees(executable, self.wanted):
                raise ValueError("its result differs")
            timer = self.trial.timer(executable)
            wins, ours, theirs = race(timer, self.fastest)
        except DeviceLost:
            raise
        except (AssertionError, CompileError, IndexError, MemoryError, RuntimeError, ValueError) as error:
            self.report(choices, str(error))
            return None
        if wins:
            self.best, self.fastest = choices, timer
        self.report(choices, ours / theirs)
        return ours / theirs

    def outcome(self) -> Outcome:
        """From a fresh race, since the best of many may only have been lucky."""
        if self.fastest is self.default:
            taken = statistics.median(self.default() for _ in range(3))
            return Outcome(Choices(), taken, taken)
        wins, tuned, default = race(self.fastest, self.default)
        return Outcome(self.best, default, tuned) if wins else Outcome(Choices(), default, default)


def race(challenger: Timer, holder: Timer) -> tuple[bool, float, float]:
    """Whether the first is faster by more than the noise, and the median time of each."""
    rounds: list[tuple[float, float]] = []
    losses = 0
    while len(rounds) < ROUNDS and losses <= LOSSES:
        if len(rounds) % 2:
            ours, theirs = challenger(), holder()
        else:
            theirs, ours = holder(), challenger()
        rounds.append((ours, theirs))
        losses += (ours >= MARGIN * theirs) + LOSSES * (
            min(a / b for a, b in rounds) > 4
        )  # a hopeless one goes at once
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return losses <= LOSSES, ours, theirs


def _sum(a: Choices, b: Choices) -> Choices:
    return Choices(*map(operator.add, a, b))
