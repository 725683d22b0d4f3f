"""`nbpkg.create_optimizer`."""

import warnings
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from nbpkg.errors import Error
from nbpkg.optimizer.config import OPTIMIZER, SCHEDULE, Config, Key, Settings, settings
from nbpkg.optimizer.depth import Depths, find_depths
from nbpkg.optimizer.layers import Stated
from nbpkg.runtime import private

_LAYER_DECAY = 0.8
_MOMENTUM = 0.9


class OptimizerRecipe(NamedTuple):
    """What an optimizer was made from, as far as its audit needs to know."""

    layers: Stated | None = None
    min_lr: float | None = None


# They are kept here, so that the optimizer itself stays a plain one.
RECIPES: WeakKeyDictionary[Optimizer, OptimizerRecipe] = WeakKeyDictionary()


def create_optimizer(model: nn.Module, config: Config, *, layers: Stated | None = None) -> Optimizer:
    """Creates an optimizer with layer-wise decay, in which every trainable parameter is in exactly one group.

    With L layers and decay d, layer i has `learning_rate` × d^(L−i), the stem d^(L+1), and the head `head_lr`.

    Args:
        model: The model to train. It may be wrapped by DistributedDataParallel or torch.compile.
        config: A mapping or a file. docs/optimizer.md lists its keys.
        layers: The layers from input to output, as modules or their paths, or the one module that holds them.
            By default they are found from the model's structure.

    Returns:
        A plain `torch.optim.AdamW` or `SGD`. Its groups are the head, the layers in order, and the stem.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.nn.Linear(4, 2))
        >>> training = {"optimizer": "sgd", "learning_rate": 1.0, "weight_decay": 0, "layer_decay": 0.5}
        >>> optimizer = nbpkg.create_optimizer(model, {"training": training}, layers=["1"])
        >>> [(group["name"], group["lr"]) for group in optimizer.param_groups]
        [('head', 1.0), ('1', 0.5), ('stem', 0.25)]
    """
    chosen = settings(config, OPTIMIZER | {"min_lr": Key(SCHEDULE["min_lr"].read)})
    if layers is not None and not isinstance(layers, str | nn.Module):
        layers = list(layers)  # an iterator would be spent before the audit
    groups = _groups(model, find_depths(model, layers), chosen)
    if not groups:
        raise Error("The model has no trainable parameter: all are frozen, or there are none.")
    options: dict[str, Any] = {"lr": chosen["learning_rate"], "weight_decay": chosen["weight_decay"]}
    if chosen.get("fused") and _can_fuse(chosen["optimizer"], groups):
        options["fused"] = True
    if chosen["optimizer"] == "adamw":
        beta1, beta2 = chosen["betas"]
        optimizer: Optimizer = torch.optim.AdamW(groups, betas=(beta1, beta2), **options)
    else:
        optimizer = torch.optim.SGD(groups, momentum=chosen.get("momentum", _MOMENTUM), **options)
    RECIPES[optimizer] = OptimizerRecipe(layers, chosen.get("min_lr"))
    return optimizer


def _groups(model: nn.Module, depths: Depths, chosen: Settings) -> list[dict[str, Any]]:
    head, base = len(depths.names) - 1, chosen["learning_rate"]
    exempt = _exempt_from_decay(model, depths) if chosen.get("no_weight_decay") else set()
    members: dict[int, dict[bool, list[nn.Parameter]]] = {}  # by depth, and by whether they are exempt
    for name, parameter in model.named_parameters():
        depth = depths.of[id(parameter)]
        if id(parameter) in depths.final_norms:
            if chosen.get("mae_assignment"):
                depth = head
            elif "encoder_norm" in name:
                depth = 0  # the convention of Hiera's fine-tuning puts it with the stem
        if parameter.requires_grad:
            members.setdefault(depth, {}).setdefault(id(parameter) in exempt, []).append(parameter)
    groups = []
    # The head comes first, since training loops log the first group's rate.
    for depth in [head, *range(1, head), 0]:
        if depth == head:
            rate = chosen.get("head_lr", base)
        else:
            rate = base * chosen.get("layer_decay", _LAYER_DECAY) ** (head - depth)
        for is_exempt, parameters in sorted(members.get(depth, {}).items()):
            name = depths.names[depth]
            groups.append(
                {
                    "name": f"{name} (no decay)" if is_exempt else name,
                    "params": parameters,
                    "lr": rate,
                    "weight_decay": 0.0 if is_exempt else chosen["weight_decay"],
                }
            )
    return groups


def _exempt_from_decay(model: nn.Module, depths: Depths) -> set[int]:
    """Returns the ids of norms, of biases, and of what a module's `no_weight_decay()` lists."""
    found = depths.norms | {
        id(p) for name, p in model.named_parameters() if name.endswith("bias") and p.ndim < 2
    }
    for module in model.modules():
        if callable(getattr(module, "no_weight_decay", None)):
            listed = [f"{name}." for name in module.no_weight_decay()]  # type: ignore[operator]
            found |= {id(p) for name, p in module.named_parameters() if f"{name}.".startswith(tuple(listed))}
    return found


def _can_fuse(name: str, groups: list[dict[str, Any]]) -> bool:
    for kind, dtype in {(p.device.type, p.dtype) for group in groups for p in group["params"]}:
        key = {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}.get(kind)
        if not (key and dtype.is_floating_point and private.has_kernel(f"aten::_fused_{name}_", key)):
            warnings.warn(
                f"There is no fused {name} for {dtype} on {kind}, so the plain one is used.", stacklevel=3
            )
            return False
    return True
