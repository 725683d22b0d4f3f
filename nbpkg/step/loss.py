"""Compute a scalar loss from a model's output."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error, function_name
from nbpkg.runtime.dispatch import tensors_in

Loss = Callable[..., Any]  # `loss(output)`, or a criterion: `loss(output, target)`
OWN_LOSS = "the output's own"


def check_loss(loss: object) -> None:
    if isinstance(loss, type):
        raise Error(f"`loss` is a class. Pass an instance, as in `loss={loss.__name__}()`.")
    if loss is not None and not callable(loss):
        raise Error(f"`loss` must be a function of the model's output, not a {type(loss).__name__}.")


def takes_target(loss: Loss | None) -> bool:
    """Returns whether `loss` is a criterion, which cannot be called with the output alone."""
    if loss is None:
        return False
    try:
        signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
    except (TypeError, ValueError):  # a built-in, such as torch.sum
        return False
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    required = [p for p in signature.parameters.values() if p.kind in positional and p.default is p.empty]
    return len(required) > 1


class Objective:
    """The user's loss, or the default one. After a call, `name` describes the loss that was used."""

    def __init__(self, loss: Loss | None) -> None:
        self.loss, self.name = loss, ""

    def __call__(self, output: Any, targets: tuple[Any, ...] = ()) -> torch.Tensor:
        if self.loss is None:
            total, self.name = _default_loss(output)
            return total
        total = self.loss(output, *targets)
        self.name = function_name(self.loss).replace("<lambda>", "the one given")
        if isinstance(total, Mapping) and (terms := _terms(total)):
            total, self.name = _summed(terms)
        rule = "The loss must be a tensor with one element"
        if not isinstance(total, torch.Tensor):
            raise Error(f"{rule}, and is a {type(total).__name__}.")
        if total.numel() != 1:
            raise Error(f"{rule}, and has the shape {tuple(total.shape)}.")
        return total


def _default_loss(output: Any) -> tuple[torch.Tensor, str]:
    if terms := _terms(output):
        return _summed(terms)
    if floats := _floats(output):
        which = "output" if len(floats) == 1 else f"first of {len(floats)} outputs"
        return _mean(floats[0]), f"the mean of the {which}" if floats[0].ndim else f"the {which}"
    raise Error(f"The output, a {type(output).__name__}, has no floating tensor. Pass `loss=`.")


def _terms(output: Any) -> dict[str, list[torch.Tensor]]:
    """Returns the losses in an output, by name.

    One that is called `loss` is the total already, as in transformers. Otherwise they are those with "loss" in
    their names, as in OpenMMLab, or all of them if each is a scalar, as in torchvision.
    """
    if isinstance(output, tuple) and hasattr(output, "_asdict"):
        output = output._asdict()
    if not isinstance(output, Mapping):
        own = _floats(getattr(output, "loss", None))
        return {"loss": own} if own else {}
    entries = {str(name): floats for name, value in output.items() if (floats := _floats(value))}
    if "loss" in entries:
        return {"loss": entries["loss"]}
    if named := {name: floats for name, floats in entries.items() if "loss" in name.lower()}:
        return named
    if all(tensor.numel() == 1 for floats in entries.values() for tensor in floats):
        return entries
    return {}


def _summed(terms: dict[str, list[torch.Tensor]]) -> tuple[torch.Tensor, str]:
    first, *rest = (_mean(tensor) for floats in terms.values() for tensor in floats)
    name = OWN_LOSS if list(terms) == ["loss"] else " + ".join(terms)
    return sum(rest, first), name


def _floats(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]


def _mean(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.mean() if tensor.ndim else tensor
