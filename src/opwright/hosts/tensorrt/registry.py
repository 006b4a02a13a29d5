"""Definitions in `tensorrt.plugin`, which learns a plugin's inputs, attributes and outputs from Python signatures."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorrt.plugin as trtp

from opwright.hosts.tensorrt.descriptors import Sizes
from opwright.hosts.tensorrt.layers import Layer

NAMESPACE = "opwright"

Handler = Callable[..., Any]  # of the inputs, the attributes' values, and what else TensorRT passes


def define(
    name: str, tensors: Sequence[str], attributes: Mapping[str, type], count: int, describe: Handler, **forms: Handler
) -> Any:
    """`forms` has an `aot_impl` or an `impl`. A name that is taken gets a number."""
    taken = getattr(trtp.op, NAMESPACE, None)
    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    name = next(each for each in names if not hasattr(taken, each))
    declared = dict.fromkeys(tensors, trtp.TensorDesc) | dict(attributes)
    for reserved in ("outputs", "stream", "tactic"):
        free = next(each for n in itertools.count(1) if (each := reserved + "_" * n) not in declared)
        declared = {free if key == reserved else key: kind for key, kind in declared.items()}

    def signed(handler: Handler, kinds: Mapping[str, Any], returns: Any) -> Callable[..., Any]:
        either = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(key, either, annotation=kind) for key, kind in kinds.items()]
        signature = inspect.Signature(parameters, return_annotation=returns)

        def function(*args: Any, **kwargs: Any) -> Any:
            values = signature.bind(*args, **kwargs).args
            try:
                return handler(values[: len(tensors)], values[len(tensors) : len(declared)], *values[len(declared) :])
            except BaseException:
                trtp.SymInt32.__base__._exprBuilder = None  # or the next plugin would use this build's, once freed
                raise

        function.__signature__ = signature  # type: ignore[attr-defined]
        return function

    def tuple_of(*kinds: Any) -> Any:
        return tuple.__class_getitem__(kinds)

    trtp.register(f"{NAMESPACE}::{name}")(signed(describe, declared, tuple_of(*[trtp.TensorDesc] * count)))
    launch = tuple_of(str, bytes, trtp.KernelLaunchParams, trtp.SymExprs)
    for form, handler in forms.items():
        last, returns = ("tactic", launch) if form == "aot_impl" else ("stream", None)
        plain = dict.fromkeys([*declared, "outputs", last], inspect.Parameter.empty)
        getattr(trtp, form)(f"{NAMESPACE}::{name}")(signed(handler, plain, returns))
    return getattr(getattr(trtp.op, NAMESPACE), name)


def launch_of(layer: Layer, inputs: Sequence[Any]) -> tuple[str, bytes, Any, Any]:
    """What an `aot_impl` returns."""
    sizes = Sizes(layer.call, inputs)
    grid = trtp.KernelLaunchParams(grid_x=sizes[layer.groups], block_x=layer.threads, shared_mem=layer.shared_bytes)
    extras = trtp.SymIntExprs.from_tuple([trtp.SymInt32(sizes[each]) for each in layer.extras])
    return layer.kernel, layer.binary, grid, extras


@functools.cache
def definition_of(layer: Layer) -> Any:
    def describe(inputs: Sequence[Any], _: object) -> tuple[Any, ...]:
        return (inputs[-1].aliased(),) if layer.aliases else Sizes(layer.call, inputs).described(layer.outputs)

    tensors = [f"input{at}" for at in range(len(layer.inputs))]
    return define(layer.kernel, tensors, {}, len(layer.outputs), describe, aot_impl=lambda x, *_: launch_of(layer, x))
