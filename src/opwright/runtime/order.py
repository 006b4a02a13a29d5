"""Orders work by the memory that it uses."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

from opwright.runtime.device import Device
from opwright.runtime.drivers.base import DeviceLost
from opwright.runtime.timeline import PACE, Claim, Job, Queue, Stamp, lock, wait_out

if TYPE_CHECKING:
    from opwright.runtime.buffer import Buffer

Mode = Literal["read", "write", "unordered"]
Accesses = Sequence[tuple["Buffer", Mode]]
Result = TypeVar("Result")


class DeadBuffer(ValueError):
    """A buffer was used after `donate` gave its memory to a new one."""

    __module__ = "opwright.runtime"


def needs(buffer: Buffer, mode: Mode) -> list[Stamp]:
    """The work that an access must follow, if that is not known to be complete. Raises if the access is not allowed."""
    block = buffer._block
    if buffer.device._failure is not None:
        raise DeviceLost(buffer.device._failure)
    if buffer._epoch != block.epoch:
        raise DeadBuffer(f"{buffer} was donated, and can no longer be used")
    found: list[Stamp] = []
    for claim, writes in block.claims.items():
        if (mode == "write" or (writes and mode == "read")) and claim.running.locked() and claim.failure is None:
            if claim.lent:
                raise RuntimeError(f"cannot {mode} {buffer} inside a `with` block that reads or writes its allocation")
            if claim.thread != threading.get_ident():
                found.append((claim, 1))
    for stamp in (block.written, *block.risks):
        if stamp and stamp[1] > stamp[0].completed:
            if stamp[0].failure is not None:
                raise DeviceLost(f"{buffer} depends on a write that never finished: {stamp[0].failure}")
            found.append(stamp)
    if mode == "write":
        for queue, ticket in block.uses.items():
            if ticket > queue.completed and queue.failure is None:
                found.append((queue, ticket))
    return [] if mode == "unordered" else found


def when_ready(
    accesses: Accesses, action: Callable[[], Result], waits: Sequence[Stamp] = (), queue: Queue | None = None
) -> Result:
    """Calls `action` under the lock, once all that the accesses follow is complete or else followed by `queue`."""
    while True:
        with lock:
            if (blocker := _blocker(accesses, waits, queue)) is None:
                return action()
        wait_out(*blocker)
        for other, ticket in waits:
            if ticket > other.completed and other.failure is not None:
                raise DeviceLost(other.failure)


def _blocker(accesses: Accesses, waits: Sequence[Stamp], queue: Queue | None) -> Stamp | None:
    pending = [*waits]
    for buffer, mode in accesses:
        pending += needs(buffer, mode)
    for other, ticket in pending:
        if not (other is queue or other.reached(ticket) or _follow(queue, other, ticket)):
            return other, ticket
    return None


def _stake(claim: Claim, accesses: Accesses) -> Stamp | None:
    """Puts the claim on all the memory, or on none if it returns another thread's."""
    rivals = [stamp for access in accesses for stamp in needs(*access) if isinstance(stamp[0], Claim)]
    for buffer, mode in () if rivals else accesses:
        if mode != "unordered":
            buffer._block.home = None
            buffer._block.claims[claim] = mode == "write" or buffer._block.claims.get(claim, False)
    return rivals[0] if rivals else None


@contextlib.contextmanager
def claimed(device: Device, accesses: Accesses) -> Iterator[Claim]:
    """Checks the accesses, and keeps other threads from coming between the steps that the block takes to make them."""
    claim = Claim(device)
    try:
        with claim.running:
            while True:
                with lock:
                    rival = _stake(claim, accesses)
                if rival is None:
                    break
                wait_out(*rival)
            yield claim
    finally:
        with lock:
            for buffer, _ in accesses:
                buffer._block.claims.pop(claim, None)


def _follow(queue: Queue | None, other: Queue, ticket: int) -> bool:
    if queue is None or isinstance(other, Job) or other.failure is not None:
        return False
    if queue.followed.get(other, 0) < ticket:
        device = queue.device
        device._check()
        if not device._ask(device.driver.follow, queue.index, other.device.driver, other.index, ticket):
            return False
        if other.device is device:
            queue.followed[other] = ticket
    return True


def enqueue(
    device: Device, index: int, accesses: Accesses, work: Callable[[int], None], waits: Sequence[Stamp] = ()
) -> Stamp:
    """Calls `work` with a ticket, which it signals after queueing what makes these accesses."""
    if not device._queues:
        return _run(device, accesses, work, waits)
    queue = device._queues[index]

    def start() -> int:
        device._check()
        device._ready = False
        if queue.numbered > queue.signalled:
            device._ask(queue.repair)
        ticket = queue.numbered = queue.numbered + 1
        _stamp(accesses, queue, ticket, waits)
        device._ask(work, ticket)
        queue.signalled = ticket
        return ticket

    ticket = when_ready(accesses, start, waits, queue)
    if queue.held:
        queue.release_held()
    if not ticket % PACE:
        queue.pace(ticket)
    return queue, ticket


def mark(device: Device, accesses: Accesses) -> Stamp:
    """Stamps memory with the first queue's work so far."""
    return enqueue(device, 0, accesses, lambda ticket: device.driver.signal(0, ticket))


def _run(device: Device, accesses: Accesses, work: Callable[[int], None], waits: Sequence[Stamp]) -> Stamp:
    job = Job(device)

    def start() -> None:
        device._check()
        device._jobs.add(job)
        _stamp(accesses, job, 1, ())

    try:
        with job.running:
            when_ready(accesses, start, waits)
            device._ask(work, 1)
            device._check()
            job.completed = 1
    finally:
        job.completed or job.reached(1)
        device._jobs.discard(job)
    return job, 1


def _stamp(accesses: Accesses, queue: Queue, ticket: int, waits: Sequence[Stamp]) -> None:
    device, stamp, sources = queue.device, (queue, ticket), [*waits]
    risks: dict[Queue, int] = {}
    for buffer, mode in accesses if device._queues else ():  # a job starts only once its sources are complete
        block = buffer._block
        if mode != "unordered" and block.written and block.home is not queue:
            sources += (block.written, *block.risks)
    for other, at in sources:
        if other.device is not device and at > max(other.completed, risks.get(other, 0)):
            risks[other] = at
    for buffer, mode in accesses:
        block = buffer._block
        uses = {queue: ticket}
        block.home, settled = None, bool(device._queues) and buffer.device is device and not block.claims
        if block.lease is None and device._queues:
            queue.held[block] = None
        for other, at in block.uses.items():
            if other is not queue and at > other.completed:
                uses[other] = at
                settled = settled and (queue.followed.get(other, 0) >= at or other.reached(at))
        block.uses = uses
        if mode == "write":
            block.risks = tuple(risks.items())
            block.written = stamp
        if settled and (not block.risks or all(other.reached(at) for other, at in block.risks)):
            block.home = queue
