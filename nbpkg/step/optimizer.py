"""Validate the user's optimizer, and step it inside a session."""

from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.runtime import private
from nbpkg.runtime.devices import is_out_of_memory
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.step.reachable import reachable
from nbpkg.step.tensors import device_of, is_freed, local


def _is_megatrons(optimizer: Any) -> bool:
    return any(base.__name__ == "MegatronOptimizer" for base in type(optimizer).__mro__)


def as_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer to step, or raises if its state could not be restored."""
    if type(optimizer).__module__.startswith("accelerate."):  # its wrapper steps only when the loop says so
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer) and not _is_megatrons(optimizer):
        raise Error(f"`optimizer` must be one of torch's or Megatron's, not a {type(optimizer).__name__}.")
    for each in _torch_optimizers(optimizer):
        if any(base.__name__ == "NpuFusedOptimizerBase" for base in type(each).__mro__):
            raise Error(
                f"{type(each).__name__} moves parameters and gradients into buffers of its own, which cannot be "
                "undone. Pass its counterpart from torch.optim."
            )
        if any(map(is_freed, reachable([each.param_groups, each.state]).tensors)):
            raise Error("The optimizer has swapped its state off the device. Pass one that keeps it there.")
    return optimizer


def not_updated(optimizer: Any, model: nn.Module) -> list[str]:
    """Returns the trainable parameters that the optimizer does not hold. It must hold some."""
    groups = [each.param_groups for each in _torch_optimizers(optimizer)]
    held = {id(tensor) for tensor in reachable([optimizer] if _is_megatrons(optimizer) else groups).tensors}
    if held.isdisjoint(map(id, model.parameters())):
        raise Error("The optimizer holds none of this model's parameters. Was it made for another model?")
    return [name for name, each in model.named_parameters() if each.requires_grad and id(each) not in held]


def _torch_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    return [each for each in reachable([optimizer]).objects if isinstance(each, torch.optim.Optimizer)]


def check_movable(optimizer: Any) -> None:
    if _is_megatrons(optimizer):
        raise Error(
            "Megatron's optimizer cannot follow its model to another device or dtype. Leave out `dtype=`, and "
            "name the device that the model is on."
        )


def detach_optimizer(optimizer: Any, moved: bool) -> None:
    """Removes the optimizer's step hooks, and moves its state to the parameters if they were moved."""
    for each in _torch_optimizers(optimizer):
        for name in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):  # such as an EMA's
            vars(each)[name] = {}
        if moved:
            each.load_state_dict(each.state_dict())


def weights_to_update(optimizer: Any) -> list[torch.Tensor]:
    """Returns the optimizer's parameters that have a gradient."""
    groups = [group for each in _torch_optimizers(optimizer) for group in each.param_groups]
    return [weight for group in groups for weight in group["params"] if weight.grad is not None]


def back_up(optimizer: Any) -> None:
    """Makes a plain session back up the weights and the state now, since a kernel may write to them unseen."""
    for tensor in reachable([optimizer]).tensors:
        if tensor.layout == torch.strided:
            local(tensor.data).as_strided([0], [1]).zero_()  # a write of no elements


def step_optimizer(optimizer: Any, model: nn.Module) -> None:
    """Takes one optimizer step on the gradients of the last backward."""
    try:
        if _is_megatrons(optimizer):
            with megatron.optimizer_shims(device_of(model)), private.without_global_optimizer_hooks():
                stepped, *_ = optimizer.step()
            if not stepped:
                raise Error("Megatron's optimizer found an infinite gradient, and skipped its update.")
            return
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if hasattr(parameter, "main_grad"):
                parameter.grad = parameter.main_grad.to(parameter.dtype)
        with private.without_global_optimizer_hooks():
            optimizer.step()
    except Exception as error:  # the optimizer is the user's code
        if isinstance(error, Error) or is_out_of_memory(error):
            raise
        raise Error(f"The optimizer's step fails, with {describe(error)}") from error
