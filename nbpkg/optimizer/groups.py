"""`nbpkg.create_optimizer`."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from nbpkg.errors import Error
from nbpkg.optimizer.config import OPTIMIZER, SCHEDULE, Config, settings
from nbpkg.optimizer.depth import Depths, find_depths
from nbpkg.optimizer.layers import Stated
from nbpkg.runtime import private

_DEFAULTS: dict[str, Any] = {"layer_decay": 0.8, "momentum": 0.9}
# What each optimizer was made from, for its audit. The optimizer itself stays a plain one.
RECIPES: WeakKeyDictionary[Optimizer, dict[str, Any]] = WeakKeyDictionary()


def create_optimizer(model: nn.Module, config: Config, *, layers: Stated | None = None) -> Optimizer:
    """An AdamW or SGD with layer-wise decay, in which every trainable parameter is in exactly one group.

    With L layers and decay d, layer i has `learning_rate` × d^(L−i), the stem d^(L+1), and the head `head_lr`.

    Args:
        model: It may be wrapped by DistributedDataParallel or torch.compile.
        config: A mapping or a file. docs/optimizer.md lists its keys.
        layers: The layers from input to output, as modules or their paths, or the one module that holds them.
            By default they are found from the model's structure.
    """
    chosen = _DEFAULTS | settings(config, OPTIMIZER | {"min_lr": (SCHEDULE["min_lr"][0], "")})
    layers = layers if layers is None or isinstance(layers, str | nn.Module) else list(layers)
    groups = _groups(model, find_depths(model, layers), chosen)
    if not groups:
        raise Error("The model has no trainable parameter: all are frozen, or there are none.")
    options: dict[str, Any] = {"lr": chosen["learning_rate"], "weight_decay": chosen["weight_decay"]}
    if chosen.get("fused") and _can_fuse(str(chosen["optimizer"]), groups):
        options["fused"] = True
    if chosen["optimizer"] == "adamw":
        optimizer: Optimizer = torch.optim.AdamW(groups, betas=tuple(chosen["betas"]), **options)
    else:
        optimizer = torch.optim.SGD(groups, momentum=chosen["momentum"], **options)
    RECIPES[optimizer] = chosen | {"layers": layers}
    return optimizer


def _groups(model: nn.Module, depths: Depths, chosen: dict[str, Any]) -> list[dict[str, Any]]:
    head, base = len(depths.names) - 1, chosen["learning_rate"]
    exempt = _exempt(model, depths) if chosen.get("no_weight_decay") else set()
    members: dict[tuple[int, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        depth = depths.of[id(parameter)]
        if (
            id(parameter) in depths.final_norms
        ):  # the convention of Hiera's fine-tuning puts one with the stem
            depth = head if chosen.get("mae_assignment") else 0 if "encoder_norm" in name else depth
        if parameter.requires_grad:
            members.setdefault((depth, id(parameter) in exempt), []).append(parameter)
    # The head comes first, since training loops log the first group's rate.
    order = sorted(members, key=lambda key: (key[0] != head, key[0] == 0, key))
    return [
        {
            "name": depths.names[depth] + " (no decay)" * spared,
            "params": members[depth, spared],
            "lr": chosen.get("head_lr", base)
            if depth == head
            else base * chosen["layer_decay"] ** (head - depth),
            "weight_decay": 0.0 if spared else chosen["weight_decay"],
        }
        for depth, spared in order
    ]


def _exempt(model: nn.Module, depths: Depths) -> set[int]:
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
