"""Runs what `builder.py` has recorded, as TensorRT's runtime would. It needs nothing of TensorRT."""

import math
import operator
from dataclasses import dataclass, field

import numpy as np
from launching import launch

import opwright as ow
from opwright import dtypes
from opwright import runtime as rt

MARGIN, JUNK = 256, 0xA5
RULES = {"SUM": operator.add, "SUB": operator.sub, "PROD": operator.mul, "FLOOR_DIV": operator.floordiv, "MAX": max,
         "MIN": min, "EQUAL": operator.eq, "LESS": operator.lt, "CEIL_DIV": lambda a, b: -(-a // b)}  # fmt: skip


class Dim:
    """An `IDimensionExpr`: a "constant", an "axis" of a tensor, the value of a "size" tensor, or a rule."""

    def __init__(self, kind, *parts):
        self.kind, self.parts = kind, parts

    def is_constant(self):
        return self.kind == "constant"

    def get_constant_value(self):
        return self.parts[0]

    def value(self, known):
        """Until a size tensor has been read, this is its bound."""
        if self not in known:
            if self.kind in RULES:
                known[self] = int(RULES[self.kind](*[part.value(known) for part in self.parts]))
            else:
                return self.parts[1].value(known) if self.kind == "size" else self.parts[0]
        return known[self]


@dataclass
class Step:
    inputs: list  # the numbers of tensors
    outputs: list
    aliased: list  # for each output, a position in `inputs` or -1
    kernel: tuple = ()  # its name and its code
    launch: list = ()  # the grid, the block and the shared memory
    extras: list = ()
    callback: object = None


@dataclass
class Engine:
    tensors: list = field(default_factory=list)  # the dtype's name and the Dims of each
    inputs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    constants: dict = field(default_factory=dict)
    steps: list = field(default_factory=list)

    def run(self, device, *arrays, keeps_aliases=True, shift=0):
        """Outputs start as junk. No launch may change its inputs, or the margins around its outputs."""
        known, memory = {}, {}
        for number, array in [*zip(self.inputs, arrays, strict=True), *self.constants.items()]:
            known |= dict(zip(self.tensors[number][1], array.shape, strict=True))
            memory[number] = Memory(device, array.nbytes, array.tobytes(), shift)
        for step in self.steps:
            for number, source in zip(step.outputs, step.aliased, strict=True):
                name, dims = self.tensors[number]
                nbytes = math.prod(dim.value(known) for dim in dims) * dtypes.named(name).itemsize
                is_alias = source >= 0 and keeps_aliases
                memory[number] = memory.pop(step.inputs[source]) if is_alias else Memory(device, nbytes)
            before = {number: memory[number].bytes() for number in step.inputs if number in memory}
            self.enqueue(device, step, known, memory)
            assert all(memory[number].bytes() == data for number, data in before.items())
            sizes = [dim for number in step.outputs for dim in self.tensors[number][1] if dim.kind == "size"]
            for dim in [dim for dim in sizes if dim not in known]:
                count = int(self.array(step.outputs[dim.parts[0]], known, memory))
                assert 0 <= count <= dim.value(known)
                known[dim] = count
        assert all(each.has_its_margins() for each in memory.values())
        results = tuple(self.array(number, known, memory) for number in self.outputs)
        return results if len(results) > 1 else results[0]

    def enqueue(self, device, step, known, memory):
        outputs = [memory[number] for number in step.outputs]
        inputs = [memory.get(number) or outputs[step.aliased.index(at)] for at, number in enumerate(step.inputs)]
        if step.callback:
            shapes = [[dim.value(known) for dim in self.tensors[number][1]] for number in step.inputs]
            shapes += [[-1 if d.kind == "size" else d.value(known) for d in self.tensors[n][1]] for n in step.outputs]
            step.callback(shapes, [each.data.address for each in inputs], [each.data.address for each in outputs])
        else:
            groups, y, z, threads, rows, layers, shared_bytes = (dim.value(known) for dim in step.launch)
            assert (y, z, rows, layers) == (1, 1, 1, 1) and groups >= 1 and shared_bytes <= 48 << 10
            extras = [np.int32(dim.value(known)) for dim in step.extras]
            args = [*[each.pointer() for each in inputs], *extras, *[each.pointer() for each in outputs]]
            launch(rt.Image._own(device, step.kernel[1])[step.kernel[0]], groups, threads, shared_bytes, args)
        device.synchronize()

    def array(self, number, known, memory):
        name, dims = self.tensors[number]
        shape, dtype = [dim.value(known) for dim in dims], dtypes.to_numpy(dtypes.named(name))
        return np.frombuffer(memory[number].bytes(), dtype, math.prod(shape)).reshape(shape)


class Memory:
    def __init__(self, device, nbytes, content=b"", shift=0):
        self.start, self.end = MARGIN + shift, MARGIN + shift + nbytes
        data = np.full(self.end + MARGIN, JUNK, np.uint8)
        data[self.start : self.start + len(content)] = np.frombuffer(content, np.uint8)
        self.tensor = ow.Tensor.from_numpy(data).to(device)
        self.data = rt.Buffer.from_dlpack(self.tensor).view(self.start, nbytes)
        device.synchronize()

    def pointer(self):
        """TensorRT may give null for an empty tensor."""
        return np.uint64(self.data.address if self.end > self.start else 0)

    def bytes(self):
        return self.tensor.to(ow.CPU()).to_numpy()[self.start : self.end].tobytes()

    def has_its_margins(self):
        return (np.delete(self.tensor.to(ow.CPU()).to_numpy(), slice(self.start, self.end)) == JUNK).all()
