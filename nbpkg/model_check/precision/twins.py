"""Calling a function on twins of its tensors, in a way that neither it nor its caller can tell."""

import copy
from collections.abc import Callable, MutableMapping
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.runtime.private import tree_map
from nbpkg.step.tensors import tensors_in

Convert = Callable[[Tensor], Tensor]


def call_with_twins(
    run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], inward: Convert, outward: Convert
) -> Any:
    """Returns the result of a call whose tensors go through `inward` on their way in, and `outward` out.

    What the call writes to an argument, or adds to a list or a dict among them, still reaches the caller. An
    argument that was written to counts as a result.
    """
    given, returned = _Twins(inward), _Twins(outward)
    args, kwargs = _mapped(given.twin, (args, dict(kwargs)), in_place=True)
    try:
        result = _mapped(returned.twin, run(*args, **kwargs), in_place=False)
    finally:
        _mapped(given.original, (args, kwargs), in_place=True)
    for original, twin in given.pairs.values():
        if twin._version > given.versions[id(twin)] and not (original.is_leaf and original.requires_grad):
            original.copy_(returned.twin(twin))
    return result


class _Twins:
    """One twin for each tensor, however often that occurs."""

    def __init__(self, convert: Convert) -> None:
        self.convert = convert
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the original
        self.versions: dict[int, int] = {}  # by the id of the twin, as it was made

    def twin(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_nested or id(tensor) in self.versions:
            return tensor
        if id(tensor) not in self.pairs:
            twin = self.convert(tensor)
            self.pairs[id(tensor)], self.versions[id(twin)] = (tensor, twin), twin._version
        return self.pairs[id(tensor)][1]

    def original(self, tensor: Tensor) -> Tensor:
        return next((original for original, twin in self.pairs.values() if twin is tensor), tensor)


def _mapped(convert: Convert, value: Any, in_place: bool) -> Any:
    """Returns `value` with each tensor converted, also in dataclasses and dicts that torch does not know."""

    def mapped_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return convert(leaf)
        is_record = (
            is_dataclass(leaf) and hasattr(leaf, "__dict__") and not isinstance(leaf, type | nn.Module)
        )
        if not (is_record or isinstance(leaf, list | MutableMapping)) or not tensors_in(leaf):
            return leaf
        holder = leaf if in_place else copy.copy(leaf)
        items: Any = holder if isinstance(holder, list | MutableMapping) else vars(holder)
        for key in range(len(items)) if isinstance(items, list) else list(items):
            items[key] = _mapped(convert, items[key], in_place)
        return holder

    return tree_map(mapped_leaf, value, is_leaf=lambda each: type(each) in (list, dict))
