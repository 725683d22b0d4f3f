"""A batch: the model's arguments and the criterion's target, parsed from the user's `inputs`."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.runtime.dispatch import tensors_in
from nbpkg.runtime.private import tree_map
from nbpkg.step.loss import Loss, takes_target

Inputs = Mapping[str, Any] | tuple[Any, ...] | list[Any] | torch.Tensor


@dataclass(frozen=True)
class Batch:
    """A model's arguments, and the target of a criterion if there is one."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    targets: tuple[Any, ...] = ()

    def call(self, model: Callable[..., Any]) -> Any:
        return model(*self.args, **self.kwargs)

    def map(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Batch":
        """Returns a deep copy in which each tensor is converted, and starts a graph of its own."""
        values = (self.args, self.kwargs, self.targets)
        memo = {id(t): convert(t.detach()).requires_grad_(t.requires_grad) for t in tensors_in(values)}

        def copy_leaf(leaf: Any) -> Any:
            try:
                return leaf if callable(leaf) else copy.deepcopy(leaf, memo)
            except Exception:  # a value that cannot be copied, such as a process group, is shared
                return leaf

        return Batch(*tree_map(copy_leaf, values))

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Batch":
        """Returns the batch on `device`, with its floating tensors in `dtype` if one is given."""
        return self.map(lambda tensor: tensor.to(device, dtype if tensor.is_floating_point() else None))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Returns each tensor under a name such as `inputs['mask']`."""
        found = {}
        for key, value in [*enumerate(self.args + self.targets), *self.kwargs.items()]:
            for index, tensor in enumerate(tensors_in(value)):
                found[f"inputs[{key!r}][{index}]" if index else f"inputs[{key!r}]"] = tensor
        return found

    def by_name(self, names: list[str]) -> dict[str, Any]:
        """Returns every argument by name, given the names of the positional ones."""
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def with_arguments(self, model: nn.Module, changes: dict[str, Any]) -> "Batch":
        """Returns the batch with other values for some of the model's arguments."""
        names = argument_names(model)[: len(self.args)]
        args = [changes.get(name, value) for name, value in zip(names, self.args, strict=False)]
        kwargs = self.kwargs | {name: value for name, value in changes.items() if name not in names}
        return Batch((*args, *self.args[len(args) :]), kwargs, self.targets)


def read_batch(inputs: Any, model: nn.Module, loss: Loss | None) -> Batch:
    """Returns `inputs` as a batch. With a criterion, the last item of a tuple is its target."""
    if isinstance(inputs, Batch):
        return inputs
    if isinstance(inputs, torch.Tensor):
        inputs = (inputs,)
    if not isinstance(inputs, tuple | list) and not _are_keywords(inputs):
        raise Error(
            "`inputs` must be a dict of the model's keyword arguments, or a tuple, a list or one tensor for "
            f"its positional ones. Got a {type(inputs).__name__}."
        )
    if not takes_target(loss):
        return Batch(kwargs=dict(inputs)) if isinstance(inputs, Mapping) else Batch(tuple(inputs))
    if isinstance(inputs, Mapping) or len(inputs) < 2:
        raise Error(
            "This `loss` takes the output and a target, and the batch has no target. Pass `(x, y)` as the inputs, "
            "where x may be a dict of keyword arguments, or pass `loss=lambda output: criterion(output, y)`."
        )
    *args, target = inputs
    if len(args) == 1 and _are_keywords(args[0]) and _names_an_argument(args[0], model):
        return Batch(kwargs=dict(args[0]), targets=(target,))
    return Batch(tuple(args), targets=(target,))


def _are_keywords(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _names_an_argument(keywords: Mapping[str, Any], model: nn.Module) -> bool:
    """Returns False for a model that takes its whole batch as one dict."""
    if names := argument_names(model):
        return not keywords.keys().isdisjoint(names)
    wrapped = next(model.children(), None)  # a wrapper, which passes `*args` and `**kwargs` on
    return wrapped is None or _names_an_argument(keywords, wrapped)


def argument_names(model: nn.Module) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
