"""One use of an op in a network: its scalars as constants, and its shapes in terms of its inputs' dynamic axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opwright import dtypes
from opwright.call.ahead import Ahead, ahead
from opwright.call.entry import caller_dtype
from opwright.call.op import Op
from opwright.call.recipe import Meta
from opwright.dtypes import DType
from opwright.ir.expr import Expr, Var, all_of, const, equal, maximum, size_var, substitute
from opwright.ir.nodes import Function
from opwright.ir.rewriter import substituted
from opwright.language import binding

MAX_RANK = 8
DTYPES = {name: name for name in ("float32", "float16", "bfloat16", "int8", "int32", "int64", "uint8", "bool")}
DTYPES["float8_e4m3fn"] = "fp8"  # by our names and TensorRT's


@dataclass(frozen=True, eq=False)
class Port:
    """A tensor that enters or leaves a layer. Where `counts` has an axis, `shape` has its upper bound."""

    dtype: DType
    shape: tuple[Expr, ...]
    counts: Mapping[int, Port] = field(default_factory=dict)  # the outputs that hold its data-dependent sizes
    address: Var = field(default_factory=lambda: Var("address", dtypes.int64))


def check_tensor(op: Op, name: str, dtype: DType | None, rank: int) -> None:
    if dtype and dtype.name not in DTYPES:
        raise ValueError(f"{op.definition.name}: {name} is {dtype}, but TensorRT has only {', '.join(DTYPES)}")
    if rank > MAX_RANK:
        raise ValueError(f"{op.definition.name}: {name} has {rank} axes, but TensorRT allows {MAX_RANK}")


class Call:
    """Build it inside `compiling`. Tensors among `arguments` are as `ahead` takes them.

    `shapes` are theirs as TensorRT knows them, with -1 for a dynamic size. By default it knows the same numbers.
    """

    def __init__(self, op: Op, arguments: Mapping[str, Any], shapes: Sequence[Sequence[int]] = ()) -> None:
        definition = op.definition
        bound = definition.bound([arguments[each.name] for each in definition.parameters])
        values = binding.bind(definition, bound.args, bound.kwargs)
        metas = {name: value for name, value in values.items() if isinstance(value, Meta)}
        if not metas:
            raise ValueError(f"{definition.name}: a TensorRT plugin needs at least one tensor argument")
        for name, meta in metas.items():
            check_tensor(op, name, meta.dtype, len(meta.shape))
        shapes = shapes or [[n if isinstance(n, int) else -1 for n in meta.shape] for meta in metas.values()]
        found = ahead(op, values, shapes_only=True)
        variable = [values[each.name] for each in definition.parameters if each.kind != "const"]
        numbers = list(filter(binding.is_number, variable))
        function = _with_constants(found.function, numbers)
        ranges = dict(zip(found.function.sizes, found.sizes, strict=True))
        sizes = tuple(ranges[size] for size in function.sizes)
        self.name, self.ahead = definition.name, Ahead(replace(found.lowered, function=function), sizes)
        self.key = found.function, sizes, repr(numbers), tuple(map(tuple, shapes))

        self.inputs = [
            Port(meta.dtype, tuple(size_var("axis") if n < 0 else const(n) for n in shape))
            for meta, shape in zip(metas.values(), shapes, strict=True)
        ]
        pairs = zip(function.inputs, self.inputs, strict=True)
        axes = [axis for buffer, port in pairs for axis in zip(buffer.shape, port.shape, strict=True)]
        self.dynamic = [given for _, given in axes if isinstance(given, Var)]
        self.sizes: dict[Expr, Expr] = {var: const(n.least) for var, n in ranges.items() if n.least == n.most}
        for declared, given in sorted(axes, key=lambda axis: isinstance(axis[1], Var)):
            if isinstance(declared, Var):
                self.sizes.setdefault(declared, given)
        tests = [equal(substitute(declared, self.sizes), given) for declared, given in axes]
        tests += [(self.sizes[var] >= n.least) & (self.sizes[var] <= n.most) for var, n in ranges.items()]
        tests += [substitute(size, self.sizes) >= 0 for buffer in function.outputs for size in buffer.shape]
        self.fits = all_of(tests)  # TensorRT checks nothing for a plugin, so the kernels test this

        counts = {place: Port(dtypes.int64, ()) for place in found.lowered.counts}
        self.results = []
        for at, buffer in enumerate(function.outputs[: len(function.outputs) - len(counts)]):
            check_tensor(op, f"output {at}", caller_dtype(buffer), len(buffer.shape))
            shape = tuple(maximum(substitute(size, self.sizes), 0) for size in buffer.shape)
            self.results.append(Port(buffer.dtype, shape, {a: port for (k, a), port in counts.items() if k == at}))
        self.outputs = [*self.results, *counts.values()]


def _with_constants(function: Function, numbers: Sequence[complex]) -> Function:
    parts: list[Any] = [part for n in numbers for part in ((n.real, n.imag) if isinstance(n, complex) else (n,))]
    mapping: dict[Any, Any] = {var: const(n, var.dtype) for var, n in zip(function.scalars, parts, strict=True)}
    for buffer in function.inputs + function.outputs:
        mapping[buffer] = replace(buffer, shape=tuple(substitute(size, mapping) for size in buffer.shape))
    inputs, outputs = (tuple(mapping[each] for each in group) for group in (function.inputs, function.outputs))
    return replace(function, inputs=inputs, scalars=(), outputs=outputs, body=substituted(function.body, mapping))
