"""`ow.InferenceSession` and `ow.Model`."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Iterable
from typing import Any

from opwright.call.arrays import TENSOR
from opwright.call.op import Op
from opwright.graph import rewriting, saving, sizes
from opwright.graph.inputs import Inputs
from opwright.graph.nodes import Edge, TensorType, Trace
from opwright.graph.preparing import Compiler, Prepared
from opwright.graph.program import Program
from opwright.graph.tracing import Graph
from opwright.package import Extensions, PackageError
from opwright.package.container import FilePath
from opwright.runtime import tensor
from opwright.runtime.buffer import Buffer
from opwright.runtime.device import Device, host
from opwright.runtime.tensor import Tensor

TYPICAL_SIZES = (64, 1, 256)  # for each name, to describe a model that has not run yet


class InferenceSession:
    """Loads graphs onto a device, by default the CPU. `custom_extensions` lists packages and ops for `ow.ops.custom`.

    The prebuilt kernels of packages and saved models are machine code, and are used only with `trust_kernels`.
    """

    __module__ = "opwright"

    def __init__(
        self,
        devices: Iterable[Device] | None = None,
        custom_extensions: Iterable[FilePath | Op] = (),
        *,
        trust_kernels: bool = False,
    ) -> None:
        self.devices = (host(),) if devices is None else tuple(devices) if isinstance(devices, Iterable) else ()
        if len(self.devices) != 1 or not isinstance(self.devices[0], Device):
            raise ValueError(f"devices is a list of one device, such as [ow.CPU()], not {devices!r}")
        self._extensions = Extensions(custom_extensions, trust_kernels=trust_kernels)
        self.custom_ops = types.MappingProxyType(self._extensions.ops)

    def load(self, graph: Graph | FilePath) -> Model:
        """Compiles a graph, or the file that `model.save` wrote."""
        if isinstance(graph, str | os.PathLike):
            return Model(saving.load(graph, trust_kernels=self._extensions.trust_kernels), self.devices[0])
        if not isinstance(graph, Graph):
            raise TypeError(f"load takes an ow.Graph or a path, not a {type(graph).__name__}")
        return Model(graph._traced(self._extensions.find), self.devices[0])


class Model:
    """A compiled graph, from `InferenceSession.load`."""

    __module__ = "opwright"

    def __init__(self, trace: Trace, device: Device) -> None:
        self._trace, self.device = trace, device
        compiler = Compiler(device)
        trace = rewriting.for_device(trace, device, compiler.runner)
        self._unchanged = {
            node.lowered.dependencies.unchanged: node.label for node in trace.nodes if node.lowered and node.is_custom
        }
        trace = rewriting.folded(trace, device, lambda part: Program(part, compiler).run(TENSOR, (), {}, {}))
        self.input_types = tuple([node.types[0] for node in trace.inputs])
        self.output_types = tuple([TensorType(each.dtype, each.shape) for each in trace.outputs])
        self._program = Program(trace, compiler)
        self._inputs = Inputs(trace, device, lends=len(self._program.stages) == 1)
        if not sizes.names([size for node in trace.nodes for each in node.types for size in each.shape]):
            self._program.latest = self._rehearsed(0)

    def execute(self, *inputs: Any) -> list[Any]:
        """The outputs, as new contiguous arrays of the inputs' kind. No gradient is recorded."""
        kind, tensors, binding, addresses = self._inputs.bind(inputs)
        if addresses is None:
            return self._program.run(kind, tensors, *binding)
        return self._program.run_borrowed(kind, tensors, *binding, addresses)

    def save(self, path: FilePath, *, kernels: bool = False) -> None:
        """Stores the graph with its ops and constants. `kernels` adds those for the sizes that it has met so far."""
        for unchanged, label in self._unchanged.items():
            if not unchanged():
                raise PackageError(f"{label} has changed since {self._trace.name} was loaded; load the graph again")
        if kernels:
            self._launches()  # typical sizes, if it has met none
        saving.save(path, self._trace, self._program.kernels() if kernels else ())

    def _rehearsed(self, size: int) -> list[Prepared]:
        """Prepares, without running, for contiguous inputs and one value of every name."""
        program, nowhere = self._program, Buffer(self.device, 0)
        shapes = [each.shape for node in program.trace.nodes for each in node.types]
        known = dict.fromkeys(sizes.names([each for shape in shapes for each in shape]), size)

        def stand_in(edge: Edge) -> Tensor:
            shape = tuple([sizes.evaluate(each, known) for each in edge.shape])
            return tensor.over(nowhere, nowhere.address, edge.dtype, shape, tensor.contiguous_strides(shape))

        return [program.prepare(stage, known, {e: stand_in(e) for e in stage.inputs}) for stage in program.stages]

    def _launches(self) -> list[tuple[str, int]]:
        for size in TYPICAL_SIZES:
            with contextlib.suppress(ValueError, MemoryError):  # the graph may not allow this size
                self._program.latest = self._program.latest or self._rehearsed(size)
        found = []
        for at, stage in enumerate(self._program.stages):
            found += (
                self._program.latest[at].launches if self._program.latest else [(step.label, 1) for step in stage.steps]
            )
            found += [(f"{stage.opaque.label} (on its own)", 1)] if stage.opaque else []
        return found

    @property
    def kernel_count(self) -> int:
        """The launches of the latest `execute`, or before any, of one with typical sizes."""
        return sum(count for _, count in self._launches())

    def __repr__(self) -> str:
        inputs = ", ".join(f"{node.detail.name}: {node.detail.type}" for node in self._trace.inputs)
        return f"<model {self._trace.name}({inputs}) -> {', '.join(map(str, self.output_types))} on {self.device}>"

    def __str__(self) -> str:
        launches = [(label, count) for label, count in self._launches() if count]
        lines = [f"{at:4}  {label}" + f" ({n} launches)" * (n > 1) for at, (label, n) in enumerate(launches, 1)]
        if latest := self._program.latest:
            lines.append(f"{max(each.arena for each in latest):,} bytes of intermediates")
        return "\n".join([repr(self)[1:-1], *lines])
