"""`nbpkg.create_optimizer`: parameter groups with layer-wise learning rate decay."""

import re
import warnings
from fnmatch import fnmatchcase
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from nbpkg.errors import Error
from nbpkg.optimizer.config import Config, ConfigError, Settings, optimizer_settings
from nbpkg.optimizer.depth import Depths, Layer, find_depths, path_prefixes
from nbpkg.optimizer.layers import LayerSpec, with_lists
from nbpkg.results.verdict import listed
from nbpkg.runtime import private

_LAYER_DECAY = 0.8
_MOMENTUM = 0.9
_OWN_KEYS = {"adamw": ["betas", "eps", "amsgrad"], "sgd": ["momentum", "nesterov"]}
# Other libraries' names for the parameters that get no weight decay in timm's models.
_USUALLY_NO_DECAY = re.compile(
    r"(^|\.)(\w+_tokens?|class_embedding|relative_position_bias_table|rel_pos_[hw]|layer_scale\w*|grn\.weight|"
    r"(\w+_)?pos(ition|itional)?_emb\w*(\.weight)?|wpe\.weight)$"
)


class OptimizerSettings(NamedTuple):
    """What an optimizer was made from, as far as its audit needs to know."""

    layers: LayerSpec | None = None
    min_lr: float | None = None
    learning_rate: float | None = None
    layer_decay: float | None = None


# Stored here, so that the optimizer itself stays a plain one.
SETTINGS_OF: WeakKeyDictionary[Optimizer, OptimizerSettings] = WeakKeyDictionary()


def create_optimizer(model: nn.Module, config: Config, *, layers: LayerSpec | None = None) -> Optimizer:
    """Creates an optimizer with layer-wise decay, in which every trainable parameter is in exactly one group.

    With L layers and decay d, layer i has `learning_rate` × d^(L−i), the stem d^(L+1), and the head `head_lr`.

    Args:
        model: The model to train. It may be wrapped by DistributedDataParallel or torch.compile.
        config: A mapping or a file. docs/optimizer.md lists its keys.
        layers: The layers from input to output, as modules or their paths, or the one module that holds them.
            A dict of these names towers that run side by side, and `model.group_matcher` gives timm's.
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
    values = optimizer_settings(config)
    layers = with_lists(layers)
    depths = find_depths(model, layers)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Error("The model has no trainable parameter: all are frozen, or there are none.")
    groups = _groups(model, depths, values)
    for text in _warnings(values, depths, groups):
        warnings.warn(text, stacklevel=2)
    options = _options(values)
    if values.get("fused") and _can_fuse(values["optimizer"], groups):
        options["fused"] = True
    kind = torch.optim.AdamW if values["optimizer"] == "adamw" else torch.optim.SGD
    optimizer: Optimizer = kind(groups[:1], **options)
    # torch checks each group that it is given against all before it. Ours share no parameter.
    optimizer.param_groups += [optimizer.defaults | group for group in groups[1:]]
    if not values.get("include_frozen"):
        _warn_when_unfrozen(
            optimizer, {name: p for name, p in model.named_parameters() if not p.requires_grad}
        )
    SETTINGS_OF[optimizer] = OptimizerSettings(
        layers, values.get("min_lr"), values["learning_rate"], values.get("layer_decay", _LAYER_DECAY)
    )
    return optimizer


def _warn_when_unfrozen(optimizer: Optimizer, frozen: dict[str, nn.Parameter]) -> None:
    """Has the first step at which a frozen parameter has a gradient say that it is in no group."""

    def check(stepped: Optimizer, *_: Any) -> None:
        if thawed := [name for name, p in frozen.items() if p.requires_grad and p.grad is not None]:
            held = {id(p) for group in stepped.param_groups for p in group["params"]}
            if names := [name for name in thawed if id(frozen.pop(name)) not in held]:
                text = (
                    f"Unfrozen after the optimizer was created, so it does not train them: {listed(names)}."
                )
                warnings.warn(f"{text} Create it with `include_frozen: true`.", stacklevel=3)

    if frozen:
        optimizer.register_step_post_hook(check)


def _options(values: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {"lr": values["learning_rate"], "weight_decay": values["weight_decay"]}
    options |= {key: value for key, value in values.items() if key in _OWN_KEYS[values["optimizer"]]}
    if values["optimizer"] == "adamw":
        options["betas"] = tuple(options["betas"])
    else:
        options.setdefault("momentum", _MOMENTUM)
        if options.get("nesterov") and not options["momentum"]:
            raise ConfigError("`nesterov` needs a `momentum` above 0.")
    return options


def _warnings(values: Settings, depths: Depths, groups: list[dict[str, Any]]) -> list[str]:
    """Returns a sentence for each setting that has no effect, or not the one that is likely meant."""
    texts = []
    for kind, keys in _OWN_KEYS.items():
        if kind != values["optimizer"] and (unused := [f"`{key}`" for key in keys if values.get(key)]):
            texts.append(
                f"Not applied: {', '.join(unused)}, which {kind} has and {values['optimizer']} lacks."
            )
    if "head_lr" in values and groups[0]["name"] not in ("head", "head (no decay)"):
        texts.append("Not applied: `head_lr`, since no trainable parameter is in the head.")
    if values.get("mae_assignment") and not depths.final_norms:
        texts.append("Not applied: `mae_assignment`, since there is no norm after the last layer.")
    if depths.caveat and values.get("layer_decay") != 1:
        texts.append(depths.caveat)
    return texts


def _groups(model: nn.Module, depths: Depths, values: Settings) -> list[dict[str, Any]]:
    base = values["learning_rate"]
    exempt = _without_weight_decay(model, depths.norms) if values.get("no_weight_decay") else set()
    members: dict[Layer, dict[bool, list[nn.Parameter]]] = {}  # by layer, and by whether they are exempt
    for name, parameter in model.named_parameters():
        layer = depths.of[id(parameter)]
        if id(parameter) in depths.final_norms:
            if values.get("mae_assignment"):
                layer = depths.head
            elif "encoder_norm" in name:
                # It trains with its tower's stem, as in Hiera's fine-tuning.
                layer = next(each for each in depths.layers if each.tower == layer.tower)
        if parameter.requires_grad or (values.get("include_frozen") and parameter.is_floating_point()):
            members.setdefault(layer, {}).setdefault(id(parameter) in exempt, []).append(parameter)
    groups = []
    # The head comes first, since training loops log the first group's learning rate.
    for layer in [depths.head, *sorted(depths.layers[:-1], key=lambda layer: layer.depth == 0)]:
        if layer == depths.head:
            lr = values.get("head_lr", base)
        else:
            lr = base * values.get("layer_decay", _LAYER_DECAY) ** layer.exponent
        for is_exempt, parameters in sorted(members.pop(layer, {}).items()):
            name = f"{layer.name} (no decay)" if is_exempt else layer.name
            weight_decay = 0.0 if is_exempt else values["weight_decay"]
            groups.append({"name": name, "params": parameters, "lr": lr, "weight_decay": weight_decay})
    return groups


def _without_weight_decay(model: nn.Module, norms: set[int]) -> set[int]:
    """Returns the ids of norms, biases, other vectors, and what a module's `no_weight_decay()` lists.

    Where no module gives such a list, tokens and position embeddings are found by their names.
    """
    found, has_a_list = set(norms), set()
    for module in model.modules():
        if callable(list_of := getattr(module, "no_weight_decay", None)):
            listed = set(list_of())
            patterns = [each for each in listed if re.search(r"[*?\[]", each)]
            for name, parameter in module.named_parameters():
                has_a_list.add(id(parameter))
                matches = any(fnmatchcase(name, pattern) for pattern in patterns)
                if matches or listed.intersection(path_prefixes(name)):
                    found.add(id(parameter))
    for name, parameter in model.named_parameters():
        by_name = id(parameter) not in has_a_list and _USUALLY_NO_DECAY.search(name)
        if parameter.ndim < 2 or name.endswith(".bias") or by_name:
            found.add(id(parameter))
    return found


def _can_fuse(name: str, groups: list[dict[str, Any]]) -> bool:
    for kind, dtype in {(p.device.type, p.dtype) for group in groups for p in group["params"]}:
        key = {"cpu": "CPU", "cuda": "CUDA", "npu": "PrivateUse1"}.get(kind)
        if not (key and dtype.is_floating_point and private.has_kernel(f"aten::_fused_{name}_", key)):
            warnings.warn(
                f"There is no fused {name} for {dtype} on {kind}, so it runs unfused.", stacklevel=3
            )
            return False
    return True
