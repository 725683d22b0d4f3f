"""Validate the arguments that every entry point takes: model, device, dtype, autocast, loss and optimizer."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.runtime import devices
from nbpkg.step.batch import Batch, read_batch
from nbpkg.step.loss import Loss, check_loss
from nbpkg.step.optimizer import as_optimizer
from nbpkg.step.tensors import device_of
from nbpkg.step.wrappers import as_module, name_of


@dataclass
class Setup:
    """A model and how to run it. It holds no state of a run, so any number of sessions can be opened on it."""

    model: nn.Module
    device: torch.device
    dtype: torch.dtype | None = None  # what weights and floating inputs are cast to
    autocast: torch.dtype | None = None
    loss: Loss | None = None
    optimizer: Any = None
    move: bool = True  # False leaves the model and the batch on the devices that they are on

    @property
    def name(self) -> str:
        """The class name of the model inside its wrappers."""
        return name_of(self.model)

    def read_batch(self, inputs: Any) -> Batch:
        """Returns `inputs` as a batch, neither moved nor cast."""
        return read_batch(inputs, self.model, self.loss)


def prepare(
    model: Any,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    autocast: str | torch.dtype | None = None,
    loss: Loss | None = None,
    optimizer: Any = None,
    move: bool = True,
) -> Setup:
    """Checks the arguments as a user passes them to `nbpkg.profile`, without touching the model.

    With `move=False` the model runs where it is, and `device` is ignored.
    """
    if type(model).__name__.endswith("Trainer") and not isinstance(model, nn.Module):
        raise Error(
            "This takes a model, and not a Trainer. To check the step that a Trainer takes, train inside "
            '`with nbpkg.watch("run", at=[2], checks=["profile"]):`, and then see `nbpkg.load("run").results`.'
        )
    module = as_module(model)
    chosen = devices.choose_device(device) if move else device_of(module)
    check_loss(loss)
    return Setup(
        model=module,
        device=chosen,
        dtype=None if dtype is None else devices.choose_dtype(dtype, chosen),
        autocast=devices.choose_autocast(autocast, chosen),
        loss=loss,
        optimizer=None if optimizer is None else as_optimizer(optimizer),
        move=move,
    )
