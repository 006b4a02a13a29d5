"""The decompositions that tracing applies, and the converters and decompositions that users add."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._guards import TracingContext
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._pytree import tree_leaves

from opwright.errors import CompileError
from opwright.hosts.torch.backend import transformer
from opwright.hosts.torch.backend.converters import BUILT_IN

Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[Any, Callable[..., Any]] = {}
_decompositions: dict[OpOverload, Callable[..., Any]] = {}

_BEYOND_CORE = """_log_softmax _native_batch_norm_legit _native_batch_norm_legit_functional elu hardtanh leaky_relu
_native_batch_norm_legit_no_training native_group_norm linalg_vector_norm repeat _fused_rms_norm addmv"""


def register_converter(operator: Any) -> Callable[[Function], Function]:
    """Decorates a function that computes a PyTorch operator from graph values, with `ow.ops` or opwright ops.

    It gets the operator's arguments, and declines a call by raising NotImplementedError with the reason.
    """
    return _registrar(_overload(operator), CONVERTERS, _decompositions)


def register_decomposition(operator: Any) -> Callable[[Function], Function]:
    """Decorates a function that computes a PyTorch operator with other PyTorch operators."""
    return _registrar(_overload(operator), _decompositions, CONVERTERS)


def _registrar(overload: OpOverload, table: dict[Any, Any], other: dict[Any, Any]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        other.pop(overload, None)
        table[overload] = function
        return function

    return register


def _overload(operator: Any) -> OpOverload:
    operator = getattr(operator, "__dict__", {}).get("_opoverload", operator)  # of a torch.library.custom_op
    if isinstance(operator, OpOverloadPacket):
        names = [name for name in operator.overloads() if not getattr(operator, name)._schema.is_mutable]  # type: ignore[no-untyped-call]
        if len(names) != 1:
            raise ValueError(f"name one overload of {operator}; those that mutate nothing are {names}")
        operator = getattr(operator, names[0])
    if not isinstance(operator, OpOverload):
        raise TypeError(f"expected an operator such as torch.ops.aten.flip.default, not {operator!r}")
    if operator._schema.is_mutable:
        raise ValueError(f"{operator} mutates an argument, and engines run only operators that do not")
    if operator._can_decompose():
        raise ValueError(f"PyTorch takes {operator} apart while tracing; register the operators that the report names")
    return operator


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Random operators stay whole, so that PyTorch draws what it would have drawn."""
    extra = get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    table: dict[Any, Callable[..., Any]] = {**core_aten_decompositions(), **extra, **transformer.DECOMPOSITIONS}
    return {
        operator: function
        for operator, function in table.items()
        if not (
            str(operator) in BUILT_IN or operator in CONVERTERS or torch.Tag.nondeterministic_seeded in operator.tags
        )
    } | {operator: functools.partial(_decompose, operator, function) for operator, function in _decompositions.items()}


def _decompose(operator: OpOverload, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Tracing would go on with whatever a user's decomposition gives."""
    if (made := function(*args, **kwargs)) is NotImplemented:
        return made
    context: Any = TracingContext.get()
    with disable_proxy_modes_tracing(), context.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        for got, want in itertools.zip_longest(tree_leaves(made), tree_leaves(operator(*args, **kwargs))):
            if isinstance(want, torch.Tensor) and not _is_like(got, want):
                problem = f"the decomposition of {operator} gives {_type(got)}, where PyTorch has {_type(want)}"
                raise CompileError(problem, hint="Return NotImplemented for the calls that it does not cover.")
    return made


def _type(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)


def _is_like(got: Any, want: torch.Tensor) -> bool:
    if not (isinstance(got, torch.Tensor) and (got.dtype, got.ndim) == (want.dtype, want.ndim)):
        return False
    return not any(guard_or_false(a != b) for a, b in zip(got.shape, want.shape, strict=True))
