"""An op's plugin, and how a call of the op enters a network."""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import tensorrt as trt

from opwright.call import arrays, targets
from opwright.call.executable import compiling
from opwright.call.fingerprint import fingerprint
from opwright.call.op import Op, packed
from opwright.call.recipe import NUMBERS, Meta, decode, encode, output_count
from opwright.call.route import remember
from opwright.dtypes import DType
from opwright.hosts.tensorrt import registry
from opwright.hosts.tensorrt.calls import Call, check_tensor
from opwright.hosts.tensorrt.descriptors import Sizes, our_dtype
from opwright.hosts.tensorrt.layers import Layer, layers_of
from opwright.ir.plan import SizeClass
from opwright.language import binding

MAX_OPTIONAL = 6  # tensors of an op that calls back, since each choice among them is a plugin

_plugins: dict[tuple[Op, bool], Plugin] = {}


def plugin_of(op: Op) -> Plugin:
    if not isinstance(op, Op):
        raise TypeError(f"register takes an op made by ow.op or ow.extern, not {type(op).__name__}")
    with compiling(op.definition.name):
        key = op, "cuda" in op._kernels
        if key not in _plugins:
            _plugins[key] = Plugin(*key)
        return _plugins[key]


class Plugin:
    """What `register` returns. `name` is the plugin's in TensorRT's registry, within the namespace `opwright`."""

    def __init__(self, op: Op, calls_back: bool) -> None:
        self._op, self._calls_back, definition = op, calls_back, op.definition
        _check(op, calls_back)
        self._layers: dict[Hashable, list[Layer]] = {}
        self._attributes = [each for each in definition.parameters if each.kind != "tensor"]
        self._count = output_count(op) + sum(size.bounded for each in definition.outputs for size in each.axes)
        stem = f"{re.sub(r'[^A-Za-z0-9]+', '_', definition.name)[:48]}_{fingerprint(op).digest}"
        choices = [(True, False) if each.optional and calls_back else (True,) for each in definition.tensors]
        self._definitions = {}  # by the tensors given. All exist from the start, for the engines that are loaded later.
        for given in filter(any, itertools.product(*choices)):
            names = tuple(each.name for each in itertools.compress(definition.tensors, given))
            suffix = "" if all(given) else "__" + "".join("01"[each] for each in given)
            self._definitions[names] = self._define(stem + suffix, names)
        self.name: str = next(iter(self._definitions.values())).plugin_id.partition("::")[2]

    def add(self, network: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Adds the op to an `INetworkDefinition`. It takes and returns what the op does, with `ITensor`s for arrays.

        `max_shapes={"x": (64, 4096)}` bounds the dynamic axes of parameters, and the kernels then suit those sizes.
        """
        definition = self._op.definition
        largest = {} if "max_shapes" in definition.python_signature.parameters else kwargs.pop("max_shapes", {})
        arguments = binding.bind(definition, args, kwargs)
        given = {each.name: arguments[each.name] for each in definition.tensors}
        given = {name: value for name, value in given.items() if not (value is None or binding.is_number(value))}
        if unknown := largest.keys() - given.keys():
            raise ValueError(f"{definition.name}: max_shapes names {min(unknown)!r}, which is not a tensor argument")
        for name, tensor in given.items():
            if not isinstance(tensor, trt.ITensor):
                raise TypeError(f"{definition.name}: {name} must be an ITensor, not {type(tensor).__name__}")
            shape = tuple(tensor.shape)
            tops = largest.get(name, [None] * len(shape))
            if len(tops) != len(shape) or not all(top is None or (isinstance(top, int) and top > 0) for top in tops):
                raise ValueError(f"{definition.name}: max_shapes needs {len(shape)} positive sizes for {name}")
            sizes = [n if n >= 0 else top and SizeClass(0, top) for n, top in zip(shape, tops, strict=True)]
            arguments[name] = Meta(our_dtype(definition.name, tensor.dtype), tuple(sizes))
        return packed(self._add(network, arguments, list(given.values()))[0])

    def _add(
        self, network: Any, arguments: Mapping[str, Any], tensors: Sequence[Any], name: str = ""
    ) -> tuple[list[Any], bool]:
        """The results, and whether a layer has an alias."""
        call, layers = self._prepare(arguments, [tuple(each.shape) for each in tensors])

        def added(request: Any, count: int, number: int) -> list[Any]:
            layer = network.add_plugin(request, aot=not self._calls_back)
            if layer is None:
                raise RuntimeError(f"{call.name}: TensorRT refused the plugin; its log says why")
            if name:
                layer.name = f"{name}_{number}"
            return [layer.get_output(at) for at in range(count)]

        if self._calls_back:
            definition = self._definitions[tuple(key for key, each in arguments.items() if isinstance(each, Meta))]
            values = [
                json.dumps(encode(arguments[each.name]))
                if each.kind == "const"
                else NUMBERS[each.kind](arguments[each.name])
                for each in self._attributes
            ]
            request = definition(*tensors, **dict(zip(definition.input_attrs, values, strict=True)))
            return added(request, len(call.results), 0), False
        made = dict(zip(call.inputs, tensors, strict=True))
        for number, layer in enumerate(layers):
            request = registry.definition_of(layer)(*[made[port] for port in layer.inputs])
            made.update(zip(layer.outputs, added(request, len(layer.outputs), number), strict=True))
        return [made[port] for port in call.results], any(layer.aliases for layer in layers)

    def _prepare(self, arguments: Mapping[str, Any], shapes: Sequence[Sequence[int]] = ()) -> tuple[Call, list[Layer]]:
        """Raises for a call that TensorRT cannot express. One that calls back has no layers of ours."""
        with compiling(self._op.definition.name):
            call = Call(self._op, arguments, shapes)
            Sizes(call).described(call.outputs)
            if self._calls_back:
                if any(binding.is_number(arguments[each.name]) for each in self._op.definition.tensors):
                    raise ValueError(f"{call.name}: a plugin that calls back needs a tensor for each tensor parameter")
                if len(call.outputs) != self._count:
                    raise ValueError(f"{call.name}: the number of outputs of a plugin that calls back cannot vary")
                return call, []
            target = targets.named(targets.chosen or "cuda")
            if not (layers := self._layers.get((call.key, target))):
                layers, sizes = layers_of(call, target), Sizes(call)
                for layer in layers:
                    sizes.described(layer.outputs), sizes[layer.groups]
                remember(self._layers, (call.key, target), layers)
            return layers[0].call, layers

    def _define(self, name: str, tensors: Sequence[str]) -> Any:
        op = self._op

        def arguments(inputs: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
            found = dict.fromkeys(each.name for each in op.definition.parameters)
            for each, value in zip(self._attributes, values, strict=True):
                found[each.name] = decode(json.loads(value)) if each.kind == "const" else value
            return found | dict(zip(tensors, inputs, strict=True))

        def meta(desc: Any) -> Meta:
            shape = [n.constant_value() if not n.is_fake and n.is_constant else None for n in desc.shape_expr]
            return Meta(our_dtype(op.definition.name, desc.dtype), tuple(shape))

        def describe(inputs: Sequence[Any], values: Sequence[Any]) -> tuple[Any, ...]:
            with compiling(op.definition.name):
                call = Call(op, arguments(list(map(meta, inputs)), values))
            return Sizes(call, inputs).described(call.outputs)

        def aot_impl(inputs: Sequence[Any], values: Sequence[Any], *_: object) -> Any:
            call, layers = self._prepare(arguments(list(map(meta, inputs)), values))
            if len(layers) > 1:
                raise ValueError(f"{call.name} takes {len(layers)} layers here; use register(op).add(network, ...)")
            return registry.launch_of(layers[0], inputs)

        def impl(inputs: Sequence[Any], values: Sequence[Any], outputs: Sequence[Any], stream: int) -> None:
            from opwright.hosts.tensorrt import callback

            callback.run(op, functools.partial(arguments, values=values), inputs, outputs, stream)

        kinds = {each.name: NUMBERS.get(each.kind, str) for each in self._attributes}
        form = {"impl": impl} if self._calls_back else {"aot_impl": aot_impl}
        return registry.define(name, tensors, kinds, self._count, describe, **form)


def _check(op: Op, calls_back: bool) -> None:
    """Refuses what no arguments could make right."""
    definition = op.definition
    if definition.mutates:
        problem = f"{definition.name} mutates {', '.join(definition.mutates)}, but TensorRT may hand a plugin a copy"
        raise ValueError(f"{problem} of its input; return the new values instead")
    if not definition.tensors:
        raise ValueError(f"{definition.name} has no tensor parameter, but a TensorRT plugin needs an input")
    for each in definition.tensors:
        check_tensor(op, each.name, None, len(each.axes))
    for at in range(output_count(op)):
        declared, rank = definition.out_dtype_of(at), len(definition.outputs[at].axes) if definition.outputs else 0
        check_tensor(op, f"output {at}", declared if isinstance(declared, DType) else None, rank)
    if calls_back:
        arrays.attach("torch")
        if sum(each.optional for each in definition.tensors) > MAX_OPTIONAL:
            raise ValueError(f"{definition.name}: a plugin that calls back has at most {MAX_OPTIONAL} optional tensors")
