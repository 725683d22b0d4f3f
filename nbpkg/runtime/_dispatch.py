# FORWARD: use nbpkg.runtime.dispatch
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_view(func: Any) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default


def written_tensors(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the arguments that an operation writes to."""
    if not func._schema.is_mutable:
        return []
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tensors_in(
        [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    )


def mapped(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Changes each thing of a kind among an operation's arguments, several times faster than torch's trees."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(kind, change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([mapped(kind, change, each) for each in value])
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(Tensor, found.append, value)
    return found
