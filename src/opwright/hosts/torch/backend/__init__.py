"""The backend of `torch.compile`: Dynamo traces, AOTAutograd removes mutation and derives gradients, engines run."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.fx import GraphModule

from opwright.errors import CompileError
from opwright.hosts.torch.backend import registry
from opwright.hosts.torch.backend.partition import Partition
from opwright.hosts.torch.backend.report import Report

_DEFAULTS = {"min_block_size": 1, "require_full_compilation": False}
_log = logging.getLogger("opwright.torch")


def backend(module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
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


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], report: Report, min_block_size: int, require_full_compilation: bool
) -> Callable[..., Any]:
    """The backward is compiled, and added to the report, when it first runs."""

    def compile_aten(module: GraphModule, _: Sequence[Any], is_guarded: bool = False) -> Callable[..., Any]:
        module.graph.eliminate_dead_code()
        partition = Partition(module, min_block_size)
        partition.record(report)
        _log.info("%s", report)
        if require_full_compilation and report.fallback_ops:
            hint = "Register a decomposition or a converter for each, or write it as an opwright op."
            raise CompileError(f"require_full_compilation is set, but there are {report}", hint=hint)
        forward = partition.build(is_guarded).forward

        def run(arguments: list[Any]) -> Any:
            has_tangents = forward_ad._current_level >= 0  # which only PyTorch's own operators would pass on
            return module(*arguments) if has_tangents else forward(*arguments)

        vars(run)["_boxed_call"] = True
        return run

    compilers = {"fw_compiler": functools.partial(compile_aten, is_guarded=True), "bw_compiler": compile_aten}
    compiled = aot_autograd(**compilers, decompositions=registry.decompositions())(module, inputs)
    return getattr(compiled, "__wrapped__", compiled)  # the wrapper turns Dynamo off, which Dynamo does once more
