"""The short way to submit: for memory that is at home on the first queue, so that nothing has to be waited for.

It does what `Submission._submit` and `order.enqueue` would do in that case, and otherwise returns None with nothing
done. The code is generated, as loops and calls would cost more than the launch itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opwright.runtime import profiling
from opwright.runtime.buffer import Buffer, can_address
from opwright.runtime.drivers.base import DeviceLost
from opwright.runtime.timeline import PACE, Point, lock

if TYPE_CHECKING:
    from opwright.runtime.submission import Key, Run

_TEMPLATE = """
def submit(buffers, scalars):
    try:
        if len(buffers) != {slot_count} or len(scalars) != {scalar_count}: return None
        {fetch}
    except (TypeError, AttributeError, ValueError, LookupError):
        return None
    with lock:
        if not (device._ready and not profiling and {conditions}): return None
        device._ready = False
        queue.numbered = ticket = queue.numbered + 1
        stamp = queue, ticket
        {stamps}
        try:
            run(ticket, {words})
        except DeviceLost as fault:
            device.lose(str(fault))
            raise DeviceLost(device._failure) from None
        queue.signalled = ticket
        point = Point()
        point.device = device
        point.value = device._value = device._value + 1
        point._stamp = stamp
        point._earlier = device._earlier
        device._ready = device._failure is None
    if not ticket & {pace}: queue.pace(ticket)
    return point
"""


def generate(
    run: Run, bound: dict[Key, Buffer], buffer_count: int, slot_count: int, scalar_count: int
) -> Callable[[Any, Any], Any]:
    """`bound` holds buffers that have passed every check, and that sent all the copies to the first queue."""
    device = run.device
    scope = {"device": device, "queue": device._first, "run": run.prepared, "profiling": profiling.active}
    scope |= {"lock": lock, "Point": Point, "DeviceLost": DeviceLost, "Buffer": Buffer}
    names = {key: f"b{at}" for at, key in enumerate(run.modes)}
    fetch, conditions, stamps = ["pass"], ["True"], ["pass"]
    for slot in set(range(buffer_count)) - set(bound):
        conditions.append(f"type(buffers[{slot}]) is Buffer")
    copied = {key for ends in run.copies for key in ends}
    launches_any = all(device.driver.can_address(device.driver, memory, False) for memory in device._heaps)
    for key, name in names.items():
        mode = run.modes[key]
        conditions.append(f"{name}k.home is queue and {name}k.epoch == {name}._epoch")
        stamps.append(f"{name}k.uses[queue] = ticket" + f"; {name}k.written = stamp" * (mode == "write"))
        if isinstance(key, Buffer):
            scope |= {name: key, f"{name}k": key._block}
            continue
        fetch.append(f"{name} = buffers[{key}]; {name}k = {name}._block; {name}a = {name}.address")
        if key in copied or not (launches_any and can_address(device, bound[key], False)):
            scope[f"{name}h"] = bound[key]._block.heap
            conditions.append(f"{name}k.heap is {name}h")
        if key in run.alignments:
            conditions.append(f"not {name}a & {run.alignments[key] - 1}")
        if mode == "write":
            conditions.append(f"not {name}.readonly")
    for src, dst in ((names[src], names[dst]) for src, dst in dict.fromkeys(run.copies)):
        conditions.append(f"0 < {src}.nbytes == {dst}.nbytes <= abs({src}.address - {dst}.address)")
    for at, scalar in enumerate(run.scalars):
        scope[f"word{at}"] = scalar._word
        fetch.append(f"s{at} = word{at}(scalars[{scalar.index}])")
    conditions += [f"0 < scalars[{index}] <= {device.properties.max_groups}" for index in run.grids]
    starts = {key: f"{names[key]}a" if key in names else f"buffers[{key}]" for key, _ in run.places}
    words = [starts[key] + f" + {offset}" * bool(offset) for key, offset in run.places]
    words += [f"{names[key]}.nbytes" for key in run.sized]
    source = _TEMPLATE.format(
        slot_count=slot_count,
        scalar_count=scalar_count,
        fetch="; ".join(fetch),
        conditions=" and ".join(conditions),
        stamps="; ".join(stamps),
        words=", ".join(words + [f"s{at}" for at in range(len(run.scalars))]),
        pace=PACE - 1,
    )
    exec(source, scope)
    submit: Any = scope.pop("submit")  # or the cycle would keep fixed buffers until the next collection
    return submit  # type: ignore[no-any-return]
