"""Derivatives and kernels that are written by hand: calling them, and checking what they return."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from opwright.call import derivable
from opwright.call.op import listed
from opwright.call.program import Marks
from opwright.hosts.jax.primitive import Call
from opwright.runtime import buffer
from opwright.runtime.drivers.cuda import api as cuda
from opwright.runtime.tensor import Tensor

Arrays = Sequence[Any]


def is_inexact(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def gradients(
    backward: Callable[..., Any], call: Call, inputs: Arrays, outputs: Arrays, cotangents: Arrays, active: Marks
) -> list[Any]:
    """One for each active input."""
    _check_scalars(call, active, "backward")
    definition = call.op.definition
    grads = [jnp.zeros_like(like) if each is None else each for each, like in zip(cotangents, outputs, strict=True)]
    returned = backward(_trimmed(call, grads, outputs), _trimmed(call, outputs, outputs), *call.given(inputs).values())
    found, where = derivable.gradients_by_name(definition, returned), f"the backward of {call.name}"
    pairs = compress(zip(call.names, inputs, strict=True), active)
    return [_fitted(where, name, found[name], like, is_gradient=True) for name, like in pairs]


def tangents(tangent: Callable[..., Any], call: Call, inputs: Arrays, outputs: Arrays, given: Arrays) -> list[Any]:
    """One for each output that is a float."""
    _check_scalars(call, [each is not None for each in given], "tangent")
    filled = [jnp.zeros_like(like) if each is None else each for each, like in zip(given, inputs, strict=True)]
    placed, where = dict(zip(call.names, filled, strict=True)), f"the tangent of {call.name}"
    own = [
        placed.get(each.name, None if call.arguments[each.name] is None else 0) for each in call.op.definition.tensors
    ]
    seen = _trimmed(call, outputs, outputs)
    returned = listed(tangent(tuple(own), seen, *call.given(inputs).values()))
    pairs = list(zip(returned, seen, strict=False))
    if len(returned) != len(seen) or any(each is None and is_inexact(like) for each, like in pairs):
        raise TypeError(f"{where} must return a tangent for each of its {len(seen)} output(s)")
    found = {at: _fitted(where, f"output {at}", *pair) for at, pair in enumerate(pairs) if is_inexact(pair[1])}
    return [_padded(jnp, each, outputs[at].shape) for at, each in found.items()]


def _check_scalars(call: Call, active: Sequence[bool], role: str) -> None:
    tensors = [each.name for each in call.op.definition.tensors]
    for name in compress(call.names, active):
        if name not in tensors:
            problem = f"the {role} of {call.name} is written by hand, and does not cover the scalar {name}"
            raise NotImplementedError(f"{problem}; make that a tensor, or pass it through jax.lax.stop_gradient")


def _trimmed(call: Call, values: Arrays, outputs: Arrays) -> tuple[Any, ...]:
    """As the caller sees outputs: without the hidden counts, and cut to them."""
    counts = call.root.origin.counts
    found = list(values[: len(values) - len(counts)])
    for (at, axis), count in zip(counts, outputs[len(found) :], strict=True):
        found[at] = jax.lax.slice_in_dim(found[at], 0, int(count), axis=axis)
    return tuple(found)


def _padded(library: Any, array: Any, shape: Sequence[int]) -> Any:
    gaps = [(0, wanted - size) for wanted, size in zip(shape, array.shape, strict=True)]
    return array if array.shape == shape else library.pad(array, gaps)


def _fitted(where: str, name: str, found: Any, like: Any, *, is_gradient: bool = False) -> Any:
    """A gradient is summed over the axes along which its input broadcast, and a tangent is broadcast."""
    if found is None:
        return jnp.zeros_like(like)
    if not isinstance(found, jax.Array):
        raise TypeError(f"{where} returned a {type(found).__name__} for {name}, instead of a jax.Array or None")
    derivable.check_shape(where, name, found.shape, like.shape, is_gradient=is_gradient)
    if is_gradient and found.shape != like.shape:
        found = found.sum([axis for axis in range(-found.ndim, 0) if axis < -like.ndim or like.shape[axis] == 1])
        found = found.reshape(like.shape)
    found = found if jnp.iscomplexobj(like) else found.real
    return jnp.zeros_like(like) + found.astype(like.dtype)  # which also makes it vary over the same mesh axes


def run_kernel(call: Call, operands: Arrays, results: Arrays) -> Arrays:
    """The kernel is Python code, so XLA has to call back."""
    from jax.experimental.buffer_callback import buffer_callback  # here, so that other ops do not depend on it

    first = len(results) - len(call.program.mutated)
    aliases = {operand: at for at, operand in enumerate(call.program.mutated, first)}
    callback = buffer_callback(functools.partial(_on_buffers, call, aliases), results, input_output_aliases=aliases)
    return list(callback(*operands))


def _on_buffers(call: Call, aliases: dict[int, int], context: Any, results: Arrays, *operands: Any) -> None:
    inputs, outputs = [list(map(Tensor.from_dlpack, group)) for group in (operands, results)]
    for operand, result in aliases.items():  # the same memory, but writable
        inputs[operand] = outputs[result]
    device, arguments = outputs[0].device, call.given(inputs)
    if device.kind == "cuda":
        with cuda.current(device.driver.context):  # type: ignore[attr-defined]
            cuda.call("cuStreamSynchronize", context.stream)
    for name in call.traced:
        arguments[name] = type(call.arguments[name])(arguments[name].to_numpy().item())
    found = listed(call.op._run(tuple(arguments.values())))
    if counts := call.root.origin.counts:
        sizes = [np.int64(found[at].shape[axis]) for at, axis in counts]
        whole = [_padded(np, each.to_numpy(), out.shape) for each, out in zip(found, outputs, strict=False)]
        found = [Tensor.from_numpy(each) for each in (*whole, *sizes)]
    for source, target in zip(found, outputs, strict=False):
        buffer.copy(source._buffer, target._buffer)
    device.wait()
