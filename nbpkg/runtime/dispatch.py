"""Helpers for dispatch modes: an operator's name and arguments, and the tensors in a value."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from nbpkg.runtime import private
from nbpkg.runtime.private import TorchDispatchMode

RANDOM_LAYERS = ("attention", "rnn", "lstm", "gru")  # torch tags these as random because of their dropout
_SCALARS = {bool, int, float, str, type(None)}


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that also sees higher-order operators, such as flex attention. They have no schema."""

    supports_higher_order_operators = True

    def __enter__(self) -> Any:
        # torch 2.7 needs the mode to be registered with each operator.
        if not hasattr(TorchDispatchMode, "supports_higher_order_operators"):
            for operator in private.higher_order_operators.values():
                if type(self) not in operator.python_key_table:
                    operator.py_impl(type(self))(partial(_dispatch, operator))
        return super().__enter__()


def _dispatch(operator: Any, mode: OperatorMode, /, *args: Any, **kwargs: Any) -> Any:
    return mode.__torch_dispatch__(operator, (), args, kwargs)


def is_higher_order(operator: Any) -> bool:
    return isinstance(operator, private.HigherOrderOperator)


def base_name(operator: Any) -> str:
    """Returns the name that an operator shares with its overloads and its in-place form, such as "add"."""
    return operator._opname.rstrip("_")


def qualified_name(operator: Any) -> str:
    """Returns the base name with its namespace, such as "aten::add"."""
    return operator._schema.name.removesuffix("_")


def is_view(operator: Any) -> bool:
    """Returns whether an operator only changes metadata.

    Unlike `operator.is_view`, this includes in-place views such as `squeeze_`, and `_unsafe_view`.
    """
    unsafe_view = torch.ops.aten._unsafe_view.default
    return operator.is_view or torch.Tag.inplace_view in operator.tags or operator is unsafe_view


def public_outputs(operator: Any) -> set[int]:
    """Returns the outputs that mean the same on every device: the first, and the indices of a `topk`."""
    return {0} | {number for number, each in enumerate(operator._schema.returns) if each.name == "indices"}


@cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def arguments_by_name(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns every argument of a call, in the schema's order, with defaults filled in."""
    defaults = _defaults(operator)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **(kwargs or {})}


@cache
def written_arguments(operator: Any) -> dict[int, str]:
    """Returns the position and name of each argument that the schema marks as written."""
    arguments = enumerate(operator._schema.arguments)
    return {index: each.name for index, each in arguments if each.alias_info and each.alias_info.is_write}


def written_tensors(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Returns the tensors that a call writes to. Batch norm and collectives do not declare all of theirs."""
    written = written_arguments(operator).items()
    return tensors_in([args[index] if index < len(args) else kwargs.get(name) for index, name in written])


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors in `value`, looking through containers, pytrees, mappings and dataclasses."""
    found = []
    for item in value if type(value) in (list, tuple) else [value]:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) in (list, tuple):  # an operator's arguments take these fast paths
            found += tensors_in(item)
        elif type(item) is dict:
            found += tensors_in(list(item.values()))
        elif type(item) not in _SCALARS:
            found += tensors_in(_children(item))
    return found


def _children(value: Any) -> list[Any]:
    leaves = private.tree_leaves(value)
    if len(leaves) != 1 or leaves[0] is not value:
        return leaves
    if isinstance(value, Mapping):
        return list(value.values())
    return [getattr(value, each.name, None) for each in fields(value)] if is_dataclass(value) else []


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies `function` to each tensor in a pytree, such as a named tuple or a model's output."""
    return private.tree_map_only(Tensor, function, value)


def map_arguments(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each instance of `kind` in an operator's arguments.

    It enters only dicts, and plain lists and tuples, which is several times faster than `map_tensors`.
    """
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: map_arguments(kind, function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([map_arguments(kind, function, each) for each in value])
    return value
