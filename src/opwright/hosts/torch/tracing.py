"""From a Python call of an op to a call of its operator. Dynamo traces this code in place of the op's own."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from opwright import dtypes
from opwright.call import Op
from opwright.call.invocation import constant_key
from opwright.call.op import LIVE, packed
from opwright.call.recipe import NUMBERS, Form, Meta, Recipe, is_current, result_types
from opwright.call.route import remember
from opwright.dtypes import DType
from opwright.errors import CompileError
from opwright.frontend import ConstArgument
from opwright.hosts.torch import autograd, guards, state
from opwright.hosts.torch.operators import Call, Family, derivatives_are_current, dispatch, family_of
from opwright.language import binding
from opwright.language.builtin import BUILTINS, Builtin

TENSORS = (torch.Tensor, torch.fx.Proxy)

Function = TypeVar("Function", bound=Callable[..., Any])
Choice = tuple[str, str, tuple[Any, ...]]  # an operator's name, its recipe unless it is public, and the constants

_STAND_INS: dict[type, Any] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_SKIP = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)


def enter(op: Op, args: Sequence[Any], kwargs: dict[str, Any], adopt: Callable[[str, Any], Any]) -> Any:
    """Outside Dynamo. `adopt` makes a tensor of another kind of array."""
    definition = op.definition
    kwargs = {
        name: each
        for name, each in kwargs.items()
        if name != "device" or name in definition.python_signature.parameters
    }
    scalars = {name for at, p in enumerate(definition.parameters) if p.kind in NUMBERS for name in (at, p.name)}
    checked = binding.bind(
        definition,
        [_stand_in(each, at in scalars) for at, each in enumerate(args)],
        {name: _stand_in(each, name in scalars) for name, each in kwargs.items()},
    )
    ordered = []
    for each, given, value in zip(
        definition.parameters, op._positional(*args, **kwargs), checked.values(), strict=True
    ):
        if each.kind == "const":
            value = _specialised(given, value)
        elif isinstance(given, (*TENSORS, *_STAND_INS)):
            value = given
        elif each.kind == "tensor" and not (value is None or binding.is_number(value)):
            value = adopt(each.name, value)
        ordered.append(value)
    forms = tuple([_form(kind, value) for kind, value in zip(op._kinds, ordered, strict=True)])
    family, key = family_of(op), constant_key(forms)
    if definition.mutates and state.is_functionalizing():
        return _functional(op, forms, ordered)
    if any(type(each) in _STAND_INS for each in ordered):
        recipe, metas = _recipe(op, forms)
        return packed(dispatch(Call(recipe, *_sorted(op, forms, ordered)), _count(recipe, metas)))
    choice = family.choices.get(key) or remember(family.choices, key, _choose(family, *_recipe(op, forms)))
    return _call(op, choice, forms, ordered)


def _stand_in(value: Any, is_scalar: bool = False) -> Any:
    """For checking an argument's type without fixing its value. Only a graph knows what a proxy stands for."""
    if type(value) is tuple or type(value) is torch.Size:
        return tuple(map(_stand_in, value))
    return False if is_scalar and isinstance(value, torch.fx.Proxy) else _STAND_INS.get(type(value), value)


def _specialised(given: Any, checked: Any) -> Any:
    if type(given) is tuple or type(given) is torch.Size:
        return tuple(map(_specialised, given, checked))
    return type(checked)(given) if type(given) in _STAND_INS else checked


def _form(kind: str, value: Any) -> Any:
    """What decides the operator, in values that Dynamo takes for constants."""
    if kind == "const":
        return (_constant(value),)
    if isinstance(value, TENSORS):
        return value.dtype if isinstance(value, torch.Tensor) else torch.float32 if kind == "tensor" else kind
    if isinstance(value, (bool, torch.SymBool)):
        return "bool"
    if isinstance(value, (int, torch.SymInt)):
        return "int"
    if isinstance(value, (float, torch.SymFloat)):
        return "float"
    return "complex" if isinstance(value, complex) else None if value is None else "other"


def _constant(value: Any) -> tuple[str, Any]:
    if type(value) in (tuple, torch.Size):
        return "tuple", tuple([_constant(each) for each in value])
    if isinstance(value, tuple):
        return "fields", (type(value), _constant(tuple(value)))
    if isinstance(value, (DType, Builtin)):
        return "dtype" if isinstance(value, DType) else "builtin", value.name
    if isinstance(value, Op):
        return "op", value._serial
    if type(value) is int:
        return "plain", operator.index(value)  # which fixes a symbolic one
    if type(value) is float:
        return "hex", value.hex()
    return "plain", value


def _restored(kind: str, content: Any) -> Any:
    if kind == "tuple":
        return tuple([_restored(*each) for each in content])
    if kind == "fields":
        return content[0]._make(_restored(*content[1]))
    readers: dict[str, Any] = {"dtype": dtypes.named, "builtin": BUILTINS.get, "op": LIVE.get, "hex": float.fromhex}
    return readers[kind](content) if kind in readers else content


def _recipe(op: Op, forms: Sequence[Any]) -> tuple[Recipe, list[Meta]]:
    """Checks the arguments' types. The arrays stand for the tensors where only their dtypes matter."""
    definition = op.definition

    def stand_in(form: Any) -> Any:
        return _restored(*form[0]) if isinstance(form, tuple) else NUMBERS[form]() if form in NUMBERS else form

    bound = definition.bound(map(stand_in, forms))
    checked = binding.bind(definition, bound.args, bound.kwargs).values()
    found: list[Form] = []
    for kind, form, value in zip(op._kinds, forms, checked, strict=True):
        own = "tensor" if isinstance(form, torch.dtype) else form
        found.append(ConstArgument(value) if kind == "const" else own if kind == "tensor" else kind)
    return Recipe(op, tuple(found)), [
        Meta(state.ours(definition.name, f), ()) for f in forms if isinstance(f, torch.dtype)
    ]


def _count(recipe: Recipe, metas: Sequence[Meta]) -> int:
    definition = recipe.op.definition
    return len(definition.outputs if definition.signature else result_types(recipe.typed(metas)[0]))


def _choose(family: Family, recipe: Recipe, metas: Sequence[Meta]) -> Choice:
    chosen, constants = family.choose(recipe, len(metas), _count(recipe, metas), symbolic=False)
    return chosen.name, "" if chosen.is_public else recipe.text, constants or ()


def _call(op: Op, choice: Choice, forms: Sequence[Any], ordered: Sequence[Any]) -> Any:
    name, recipe, constants = choice
    overload = getattr(torch.ops.opwright, name).default
    if recipe:
        tensors, numbers = _sorted(op, forms, ordered)
        return overload(recipe, *tensors, *numbers)
    values = zip(op._kinds, constants, ordered)  # noqa: B905
    return overload(*[constant if kind == "const" else _number(kind, value) for kind, constant, value in values])


def _sorted(op: Op, forms: Sequence[Any], ordered: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    tensors, numbers = [], []
    for kind, form, value in zip(op._kinds, forms, ordered):  # noqa: B905
        if isinstance(form, torch.dtype):
            tensors.append(value)
        elif isinstance(form, str):
            numbers += [value.real, value.imag] if form == "complex" else [_number(kind, value)]
    return tensors, numbers


def _number(kind: str, value: Any) -> Any:
    return int(value) if kind in ("int", "float") and isinstance(value, bool) else value


def _functional(op: Op, forms: Sequence[Any], ordered: Sequence[Any]) -> Any:
    """`torch.func.functionalize` refuses operators that mutate, and a kernel for it would displace torch.compile's."""
    (recipe, metas), (tensors, numbers) = _recipe(op, forms), _sorted(op, forms, ordered)
    marks = tuple([each.mutated for each in recipe.given])
    count = _count(recipe, metas)
    results = dispatch(Call(recipe.then("functional", marks), tensors, numbers), count + sum(marks))
    for target, value in zip(
        [each for each, mark in zip(tensors, marks, strict=True) if mark], results[count:], strict=True
    ):
        target.copy_(value)
    return packed(results[:count])


# What follows runs only inside Dynamo.


def _constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import all of Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _untraced(function: Function) -> Function:
    """`torch.compiler.disable`, likewise."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP)
    vars(function)["_torchdynamo_disable"] = True
    return function


def _traced_family(token: str) -> Family:
    family = family_of(LIVE[token.partition(".")[0]], afresh=True)
    family.traced_token = token
    if family.derivatives_are_current:  # the backward's graph holds what they read as constants
        guards.require(derivatives_are_current, family.name)
        if not family.is_complete:
            guards.keep_off_disk()
    return family


@_constant_result
def _traced_choice(token: str, forms: Sequence[Any]) -> Choice | str:
    """Or what is wrong with the call. Reading the token makes Dynamo guard it."""
    try:
        family = _traced_family(token)
        recipe, metas = _recipe(family.op, forms)
        if '"object"' in recipe.text:
            guards.require(is_current, recipe.text)
        return _choose(family, recipe, metas)
    except (CompileError, TypeError, ValueError) as error:
        return str(error)


@_constant_result
def _traced_name(token: str) -> str:
    return _traced_family(token).operator().name


@_untraced
def _between_graphs(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*args, **kwargs)


def _traced_call(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(each, torch.Tensor) for each in (*args, *kwargs.values())):
        return _between_graphs(op, args, kwargs)
    ordered = op._positional(*args, **kwargs)
    forms = tuple([_form(kind, value) for kind, value in zip(op._kinds, ordered)])  # noqa: B905
    if any(isinstance(form, str) and form == "other" for form in forms):
        return _between_graphs(op, args, kwargs)
    if op._has_constants:
        torch._dynamo.comptime.comptime(guards.pin_functions)
    choice = _traced_choice(op._token, forms)
    if isinstance(choice, str):
        raise TypeError(choice)
    return _call(op, choice, forms, ordered)


def _traced_torch_op(op: Op) -> Any:
    return getattr(torch.ops.opwright, _traced_name(op._token)).default


def attach() -> None:
    for method in (
        Op._call,
        Op._run,
        Op.reference,
        Op.explain,
        autograd.Opwright.backward,
        autograd.OpwrightEager.backward,
    ):
        _untraced(method)
    eval_frame.set_code_exec_strategy(Op.__call__.__code__, _SKIP)
    vars(Op.__call__)["_torchdynamo_inline"] = _traced_call
    vars(inspect.getattr_static(Op, "torch_op").fget)["_torchdynamo_inline"] = _traced_torch_op
