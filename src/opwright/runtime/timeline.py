"""How far each device has got with its work.

Ctrl-C may end any function here or in `order` between two bytecodes. So memory is stamped with a ticket before the work
is queued, and whoever meets a ticket that was never signalled signals it.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from opwright.runtime.drivers.base import DeviceLost

if TYPE_CHECKING:
    from opwright.runtime.device import Device
    from opwright.runtime.memory import Block

PACE = 256  # a queue is looked after once in this many submits, and runs at most three times as many ahead
SLICE_SECONDS = 0.05  # of a wait, between looks at Ctrl-C and loss

# Guards all stamps and queues. Nothing waits for a device while holding it, and no finaliser takes it.
# A loop with a condition goes in a function of its own, under any lock: from Python 3.12 on, its jump back has no
# exception handler, so an interrupt there would leave the lock held.
lock = threading.RLock()
os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


class Queue:
    """Work that completes in the order of its tickets."""

    __slots__ = ("completed", "device", "followed", "held", "index", "numbered", "signalled")

    def __init__(self, device: Device, index: int) -> None:
        self.device, self.index = device, index
        self.numbered = self.signalled = self.completed = 0
        self.followed: dict[Queue, int] = {}  # what its later work comes after, on the device's other queues
        self.held: OrderedDict[Block, None] = OrderedDict()  # memory that no cache would keep alive for its work

    @property
    def failure(self) -> str | None:
        """Why its unfinished work will never complete."""
        return self.device._failure

    def reached(self, ticket: int, timeout: float = 0.0) -> bool:
        """The answer never changes after a failure."""
        if ticket > self.completed and self.device._failure is None:
            try:
                if ticket > self.signalled:
                    self.repair()
                if self.device.driver.wait(self.index, ticket, timeout) and self.device._failure is None:
                    self.completed = max(self.completed, ticket)
            except DeviceLost as fault:
                self.device.lose(str(fault))
        return ticket <= self.completed

    def repair(self) -> None:
        with lock:
            if self.numbered > self.signalled:
                self.device.driver.signal(self.index, self.numbered)
                self.signalled = self.numbered

    def take_stock(self) -> None:
        """Finds the last complete ticket, before a loss makes that final."""
        most = self.signalled
        while self.completed < most:
            middle = (self.completed + most + 1) // 2
            try:
                complete = self.device.driver.wait(self.index, middle, 0.0)
            except DeviceLost:
                complete = False
            self.completed, most = (middle, most) if complete else (self.completed, middle - 1)

    def release_held(self) -> None:
        with lock:
            self._release_held()

    def _release_held(self) -> None:
        while self.held:
            block = next(iter(self.held))
            if not self.reached(block.uses.get(self, 0)):
                self.held.move_to_end(block)  # it may stay in use for ever, and must not hide the others
                return
            block.home = None  # so that its next use holds it again
            del self.held[block]

    def pace(self, ticket: int) -> None:
        """Waits here, where Ctrl-C works, and not in a driver whose queue is full."""
        wait_out(self, ticket - 2 * PACE)
        self.release_held()


class Job(Queue):
    """Work that the submitting thread does itself, while it holds `running`. It is a queue with the one ticket 1."""

    __slots__ = ("orphaned", "running", "thread")

    def __init__(self, device: Device) -> None:
        self.device, self.completed, self.orphaned = device, 0, False
        self.running, self.thread = threading.Lock(), threading.get_ident()

    @property
    def failure(self) -> str | None:
        return "another thread was using it when the process forked" if self.orphaned else self.device._failure

    def reached(self, ticket: int, timeout: float = 0.0) -> bool:
        if not self.completed and self.failure is None:
            if timeout and self.running.locked():
                if self.thread == threading.get_ident():
                    raise RuntimeError("work that is running cannot wait for itself")
                time.sleep(min(timeout, 1e-4))  # an interrupt between taking and releasing the lock would jam it
            if not self.running.locked() and self.failure is None:
                self.completed = 1
        return ticket <= self.completed

    def take_stock(self) -> None:
        self.reached(1)


class Claim(Job):
    """A thread's hold on memory, over several steps. Other threads' work waits for it, or raises while it is `lent`."""

    __slots__ = ("lent", "process")

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.lent, self.process = False, os.getpid()

    @property
    def failure(self) -> str | None:
        return None if self.process == os.getpid() or self.thread == threading.get_ident() else "its thread is gone"


Stamp = tuple[Queue, int]


def wait_out(queue: Queue, ticket: int, deadline: float = math.inf) -> None:
    """Returns once the work is complete or has failed, or at the deadline."""
    left = 0.0
    while not queue.reached(ticket, left) and queue.failure is None:
        left = min(SLICE_SECONDS, deadline - time.monotonic())
        if not left > 0:
            return


def wait_for(stamps: Iterable[Stamp], deadline: float = math.inf) -> bool:
    """Whether the work is complete by the deadline. Raises `DeviceLost` if it never will be."""
    for queue, ticket in stamps:
        wait_out(queue, ticket, deadline)
        if ticket > queue.completed:
            if queue.failure is not None:
                raise DeviceLost(queue.failure)
            return False
    return True


class Point:
    """A device's submit number `value`. It is reached once all the device's work up to it is complete."""

    __module__ = "opwright.runtime"
    __slots__ = ("_earlier", "_stamp", "device", "value")

    device: Device
    value: int
    _stamp: Stamp  # on the device's first queue
    _earlier: tuple[Stamp, ...]  # on the others

    def __repr__(self) -> str:
        return f"Point({self.device!r}, {self.value})"

    @property
    def done(self) -> bool:
        """Whether it has been reached. Raises `DeviceLost` if the device is lost."""
        reached = wait_for(self._stamps(), 0.0)
        self.device._check()
        return reached

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until it is reached, and says whether that was within `timeout` seconds."""
        reached = wait_for(self._stamps(), math.inf if timeout is None else time.monotonic() + timeout)
        self.device._after_wait()
        return reached

    def _stamps(self) -> tuple[Stamp, ...]:
        self.device._check()
        return (self._stamp, *self._earlier)
