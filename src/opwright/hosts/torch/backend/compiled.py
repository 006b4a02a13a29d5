"""`opwright.torch.compile`: a whole module as one traced graph, compiled ahead of its first call."""

from __future__ import annotations

import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit
from torch.utils._pytree import tree_leaves

from opwright.errors import CompileError
from opwright.hosts.torch.backend import checked, compile_graph
from opwright.hosts.torch.backend.report import Report

MAX_GRAPHS = 64

# Where PyTorch takes the limit as an argument, it does not warn each time that its own is passed.
_LIMIT: Any = (
    {"recompile_limit": MAX_GRAPHS} if "recompile_limit" in inspect.signature(torch.compile).parameters else {}
)
_serials = itertools.count()


class _Ready(Exception):
    """Ends the first call before it can change a buffer or an input, or draw a random number."""


class _Backend:
    """Dynamo keeps it where no cycle is collected, so it must not refer to the module."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options, self.report, self.rehearsing = options, Report(), False

    def __call__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.report = Report()
        compiled = compile_graph(module, inputs, self.report, **self.options)

        def run(*args: Any) -> Any:
            if self.rehearsing:
                raise _Ready
            return compiled(*args)

        return run


class Compiled(torch.nn.Module):
    """Call it like `module`, whose weights it shares."""

    def __init__(self, module: Callable[..., Any], options: Mapping[str, Any]) -> None:
        super().__init__()
        self.module, self._backend = module, _Backend(options)
        self.training = getattr(module, "training", True)

        def call(*args: Any, **kwargs: Any) -> Any:
            return module(*args, **kwargs)

        # Dynamo keeps its graphs, its limit on them and the sizes that it has seen with a function's code and name.
        code = call.__code__.replace(co_name=f"call_{next(_serials)}")
        own = types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=call.__closure__)
        self._call = torch.compile(own, backend=self._backend, fullgraph=True, **_LIMIT)
        weakref.finalize(self, _forget, code, own.__globals__).atexit = False

    @property
    def report(self) -> Report:
        """Of the latest compilation."""
        return self._backend.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            try:
                return self._call(*args, **kwargs)
            except FailOnRecompileLimitHit:  # a few sizes of 1 and a few modes are enough to reach Dynamo's own limit
                with torch._dynamo.config.patch(recompile_limit=MAX_GRAPHS):
                    return self._call(*args, **kwargs)
        except BackendCompilerFailed as error:
            if isinstance(error.inner_exception, CompileError):
                raise error.inner_exception from None
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self.module, self._backend.options)  # or a copy would still run the original's weights


def _forget(code: types.CodeType, names: dict[str, Any]) -> None:
    torch._C._dynamo.eval_frame.reset_code(code)
    names.clear()


def compile(
    module: Callable[..., Any],
    inputs: Sequence[Any] | Mapping[str, Any],
    dynamic_shapes: Sequence[Any] | Mapping[str, Any] | None = None,
    min_block_size: int = 1,
    require_full_compilation: bool = False,
) -> Compiled:
    """Compiles a module or a function for example `inputs`: a list of its arguments, or a dict of them by name.

    `dynamic_shapes` says which axes of the inputs will vary, in the form that `torch.export.export` takes.
    """
    if not callable(module):
        raise TypeError(f"opwright.torch.compile takes a module or a function, not a {type(module).__name__}")
    if not isinstance(inputs, list | tuple | Mapping):
        raise TypeError(f"inputs must be a list of arguments or a dict of them, not a {type(inputs).__name__}")
    options = checked({"min_block_size": min_block_size, "require_full_compilation": require_full_compilation})
    compiled = Compiled(module, options)
    if isinstance(dynamic_shapes, Mapping):
        names = list(inputs if isinstance(inputs, Mapping) else _parameters(module)[: len(inputs)])
        if unknown := [name for name in dynamic_shapes if name not in names]:
            raise ValueError(f"dynamic_shapes names {unknown}, but the inputs are {names}")
        dynamic_shapes = [dynamic_shapes.get(name) for name in names]
    values = _marked(list(inputs.values() if isinstance(inputs, Mapping) else inputs), dynamic_shapes)
    trains = compiled.training or any(getattr(each, "requires_grad", False) for each in tree_leaves(values))
    compiled._backend.rehearsing = True
    try:
        # Without the patch, Dynamo would put marks for its profiler around every call.
        with (
            torch.set_grad_enabled(trains and torch.is_grad_enabled()),
            torch._dynamo.config.patch(record_runtime_overhead=False),
        ):
            compiled(**dict(zip(inputs, values, strict=True))) if isinstance(inputs, Mapping) else compiled(*values)
    except _Ready:
        pass
    compiled._backend.rehearsing = False
    return compiled


def _parameters(module: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(getattr(module, "forward", module)).parameters)


def _marked(value: Any, axes: Any) -> Any:
    """The marks go on aliases, so that the caller's tensors stay as they are."""
    if axes is None:
        return value
    if isinstance(value, torch.Tensor) and isinstance(axes, Mapping | list | tuple):
        alias = value.detach().requires_grad_(value.requires_grad)
        for axis, size in axes.items() if isinstance(axes, Mapping) else enumerate(axes):
            if not (isinstance(axis, int) and -value.ndim <= axis < value.ndim):
                raise ValueError(f"dynamic_shapes names the axis {axis!r} of a tensor of shape {tuple(value.shape)}")
            if not (size is None or isinstance(size, int) or size == torch.export.Dim.STATIC):
                torch._dynamo.maybe_mark_dynamic(alias, axis % value.ndim)
        return alias
    if type(value) is dict and isinstance(axes, Mapping) and axes.keys() <= value.keys():
        return {key: _marked(each, axes.get(key)) for key, each in value.items()}
    if type(value) in (list, tuple) and isinstance(axes, list | tuple) and len(axes) == len(value):
        return type(value)(map(_marked, value, axes))
    raise ValueError(f"dynamic_shapes must have an entry for each input, but {axes!r} does not fit the inputs")
