"""The backend of `torch.compile`: Dynamo traces, AOTAutograd removes mutation and derives gradients, engines run."""

from __future__ import annotations

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.fx import GraphModule

from opwright.errors import CompileError
from opwright.hosts.torch.backend import aliasing, registry
from opwright.hosts.torch.backend.partition import Partition
from opwright.hosts.torch.backend.report import Report

_DEFAULTS = {"min_block_size": 1, "require_full_compilation": False}
_OLD_VMAP: Any = torch._C._parse_dispatch_key("VmapMode")  # that of `is_grads_batched`
_log = logging.getLogger("opwright.torch")


def backend(
    module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    if mode:
        raise TypeError(f"the opwright backend has no modes; leave out mode={mode!r}, which is Inductor's")
    return compile_graph(module, inputs, Report(), **checked(options or {}))


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if name not in _DEFAULTS:
            raise TypeError(f"the opwright backend has no option {name!r}; it has {' and '.join(_DEFAULTS)}")
        if type(value) is not type(_DEFAULTS[name]):
            raise TypeError(f"{name} must be of type {type(_DEFAULTS[name]).__name__}, not {value!r}")
    if options.get("min_block_size", 1) < 1:
        raise ValueError(f"min_block_size must be at least 1, not {options['min_block_size']}")
    return {**_DEFAULTS, **options}


def _is_transformed() -> bool:
    """Whether tensors may carry tangents or hidden batch axes, which only PyTorch's own operators pass on."""
    return forward_ad._current_level >= 0 or torch._C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], report: Report, min_block_size: int, require_full_compilation: bool
) -> Callable[..., Any]:
    """The backward is compiled, and added to the report, by the time that it first runs."""
    is_written: list[bool] = []

    def build(module: GraphModule, report: Report, is_guarded: bool) -> tuple[Any, list[Callable[[], bool]]]:
        partition = Partition(module, min_block_size)
        partition.record(report)
        _log.info("%s", report)
        if require_full_compilation and report.fallback_ops:
            hint = "Register a decomposition or a converter for each, or write it as an opwright op."
            raise CompileError(f"require_full_compilation is set, but there are {report}", hint=hint)
        return partition.build(is_guarded).forward, list(partition.unchanged)

    def compile_aten(module: GraphModule, _: Sequence[Any], is_guarded: bool = False) -> Callable[..., Any]:
        module.graph.eliminate_dead_code()
        built = build(module, report, is_guarded)

        def run(arguments: list[Any]) -> Any:
            nonlocal built
            if _is_transformed():
                return module(*arguments)
            if not all(map(operator.call, built[1])):  # Dynamo does not see the globals that an op reads
                built = build(module, Report(), is_guarded)
            return built[0](*arguments)

        vars(run)["_boxed_call"] = True
        return run

    def compile_forward(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        metadata: Any = TracingContext.get().fw_metadata
        metadata.bw_donated_idxs = []  # engines overwrite no saved tensor, so `retain_graph` can be allowed
        is_written.extend(each.mutates_data for each in metadata.input_info)
        return compile_aten(module, inputs, is_guarded=True)

    compilers = {"fw_compiler": compile_forward, "bw_compiler": compile_aten}
    compiled = aot_autograd(**compilers, decompositions=registry.decompositions())(module, inputs)
    compiled = getattr(compiled, "__wrapped__", compiled)  # the wrapper turns Dynamo off, which Dynamo does once more
    return aliasing.guarded(compiled, module, inputs, is_written)
