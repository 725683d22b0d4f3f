"""`nbpkg.create_optimizer`."""

import warnings
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from nbpkg.errors import Error
from nbpkg.optimizer.config import (
    KNOWN,
    OPTIMIZER,
    SCHEDULE,
    Config,
    ConfigError,
    Key,
    Settings,
    as_document,
    settings,
)
from nbpkg.optimizer.depth import find_depths
from nbpkg.optimizer.layers import Stated, reusable
from nbpkg.optimizer.places import Depths, Place
from nbpkg.optimizer.sparing import spared
from nbpkg.optimizer.unused import OPTIMIZER_WORDS, warn_of_unknown_keys
from nbpkg.runtime import private

_LAYER_DECAY = 0.8
_MOMENTUM = 0.9
_OWN_KEYS = {"adamw": ["betas", "eps", "amsgrad"], "sgd": ["momentum", "nesterov"]}


class OptimizerRecipe(NamedTuple):
    """What an optimizer was made from, as far as its audit needs to know."""

    layers: Stated | None = None
    min_lr: float | None = None
    learning_rate: float | None = None
    layer_decay: float | None = None


# They are kept here, so that the optimizer itself stays a plain one.
RECIPES: WeakKeyDictionary[Optimizer, OptimizerRecipe] = WeakKeyDictionary()


def create_optimizer(model: nn.Module, config: Config, *, layers: Stated | None = None) -> Optimizer:
    """Creates an optimizer with layer-wise decay, in which every trainable parameter is in exactly one group.

    With L layers and decay d, layer i has `learning_rate` × d^(L−i), the stem d^(L+1), and the head `head_lr`.

    Args:
        model: The model to train. It may be wrapped by DistributedDataParallel or torch.compile.
        config: A mapping or a file. docs/optimizer.md lists its keys.
        layers: The layers from input to output, as modules or their paths, or the one module that holds them.
            A dict of these states towers that run side by side, and `model.group_matcher` gives timm's.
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
    document = as_document(config)
    chosen = settings(document, OPTIMIZER | {"min_lr": Key(SCHEDULE["min_lr"].read)})
    warn_of_unknown_keys(document, OPTIMIZER_WORDS, OPTIMIZER, KNOWN)
    layers = reusable(layers)
    depths = find_depths(model, layers)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Error("The model has no trainable parameter: all are frozen, or there are none.")
    groups = _groups(model, depths, chosen)
    for remark in _remarks(chosen, depths, groups):
        warnings.warn(remark, stacklevel=2)
    options = _options(chosen)
    if chosen.get("fused") and _can_fuse(chosen["optimizer"], groups):
        options["fused"] = True
    kind = torch.optim.AdamW if chosen["optimizer"] == "adamw" else torch.optim.SGD
    optimizer: Optimizer = kind(groups[:1], **options)
    # torch checks each group that it is given against all before it. Ours share no parameter.
    optimizer.param_groups += [optimizer.defaults | group for group in groups[1:]]
    RECIPES[optimizer] = OptimizerRecipe(
        layers, chosen.get("min_lr"), chosen["learning_rate"], chosen.get("layer_decay", _LAYER_DECAY)
    )
    return optimizer


def _options(chosen: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {"lr": chosen["learning_rate"], "weight_decay": chosen["weight_decay"]}
    options |= {key: value for key, value in chosen.items() if key in _OWN_KEYS[chosen["optimizer"]]}
    if chosen["optimizer"] == "adamw":
        options["betas"] = tuple(options["betas"])
    else:
        options.setdefault("momentum", _MOMENTUM)
        if options.get("nesterov") and not options["momentum"]:
            raise ConfigError("`nesterov` needs a `momentum` above 0.")
    return options


def _remarks(chosen: Settings, depths: Depths, groups: list[dict[str, Any]]) -> list[str]:
    """Returns a sentence for each setting that has no effect, or not the one that is likely meant."""
    remarks = []
    for kind, keys in _OWN_KEYS.items():
        if kind != chosen["optimizer"] and (unused := [f"`{key}`" for key in keys if chosen.get(key)]):
            remarks.append(
                f"Not applied: {', '.join(unused)}, which {kind} has and {chosen['optimizer']} lacks."
            )
    if "head_lr" in chosen and groups[0]["name"] not in ("head", "head (no decay)"):
        remarks.append("Not applied: `head_lr`, since no trainable parameter lies in the head.")
    if chosen.get("mae_assignment") and not depths.final_norms:
        remarks.append("Not applied: `mae_assignment`, since these layers leave no final norm to move.")
    if depths.remark and chosen.get("layer_decay") != 1:
        remarks.append(depths.remark)
    return remarks


def _groups(model: nn.Module, depths: Depths, chosen: Settings) -> list[dict[str, Any]]:
    base = chosen["learning_rate"]
    exempt = spared(model, depths.norms) if chosen.get("no_weight_decay") else set()
    members: dict[Place, dict[bool, list[nn.Parameter]]] = {}  # by place, and by whether they are exempt
    for name, parameter in model.named_parameters():
        place = depths.of[id(parameter)]
        if id(parameter) in depths.final_norms:
            if chosen.get("mae_assignment"):
                place = depths.head
            elif "encoder_norm" in name:
                place = depths.stem(place.tower)  # the convention of Hiera's fine-tuning
        if parameter.requires_grad or (chosen.get("include_frozen") and parameter.is_floating_point()):
            members.setdefault(place, {}).setdefault(id(parameter) in exempt, []).append(parameter)
    groups = []
    # The head comes first, since training loops log the first group's rate.
    for place in [depths.head, *sorted(depths.places[:-1], key=lambda place: place.depth == 0)]:
        if place == depths.head:
            rate = chosen.get("head_lr", base)
        else:
            rate = base * chosen.get("layer_decay", _LAYER_DECAY) ** place.power
        for is_exempt, parameters in sorted(members.pop(place, {}).items()):
            groups.append(
                {
                    "name": f"{place.name} (no decay)" if is_exempt else place.name,
                    "params": parameters,
                    "lr": rate,
                    "weight_decay": 0.0 if is_exempt else chosen["weight_decay"],
                }
            )
    return groups


def _can_fuse(name: str, groups: list[dict[str, Any]]) -> bool:
    for kind, dtype in {(p.device.type, p.dtype) for group in groups for p in group["params"]}:
        key = {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}.get(kind)
        if not (key and dtype.is_floating_point and private.has_kernel(f"aten::_fused_{name}_", key)):
            warnings.warn(
                f"There is no fused {name} for {dtype} on {kind}, so the plain one is used.", stacklevel=3
            )
            return False
    return True
