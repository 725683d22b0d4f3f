"""The depth of each parameter: 0 for the stem, 1 to L for the layers, L + 1 for the head."""

import re
from dataclasses import dataclass
from itertools import takewhile

from torch import nn

from nbpkg.errors import Error
from nbpkg.optimizer.layers import Layers, Stated, find_layers, is_norm, unwrapped

_STEM = re.compile(r"embed|token|stem|(^|\.)(wte|wpe|shared|pos\w*_(enc|bias)\w*|norm_pre|conv1|bn1)(\.|$)")
_HEAD = re.compile(r"head|classifier|(^|\.)(fc|cls|score|logits|pooler|output(_layer)?)\.")
_FINAL_NORM = re.compile(r"((final|last|post|fc)_\w*norm|norm|ln_f|ln_post)\.\w+")


@dataclass
class Depths:
    """Where each parameter lies. Parameters go by their `id`, so a tied one has one place."""

    names: list[str]  # of each depth
    of: dict[int, int]
    norms: set[int]
    final_norms: set[int]  # these lie at depth L, as in timm
    guesses: list[str]


def find_depths(model: nn.Module, layers: Stated | None) -> Depths:
    if not isinstance(model, nn.Module):
        raise Error(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    model = unwrapped(model)
    found = find_layers(model, layers)
    norms = {id(p) for module in model.modules() if is_norm(module) for p in module.parameters(False)}
    depths = Depths(names=["stem", *found.paths, "head"], of={}, norms=norms, final_norms=set(), guesses=[])
    for depth, path in enumerate(found.paths, 1):
        for parameter in model.get_submodule(path).parameters():
            depths.of.setdefault(id(parameter), depth)
    unsure = _place_the_rest(model, found, depths)
    if found.guess:
        depths.guesses.append(found.guess)
    elif unsure:
        listed = ", ".join(unsure[:3])
        if len(unsure) > 3:
            listed += " and others"
        depths.guesses.append(f"{listed}: placed by the order of definition alone.")
    return depths


def _common_prefix(paths: list[list[str]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def _place_the_rest(model: nn.Module, layers: Layers, depths: Depths) -> list[str]:
    """Places the parameters that lie in no layer, and returns the names of those that it is unsure of.

    It goes by name where a name is telling, and otherwise by what was defined before.
    """
    last, inside = len(layers.paths), dict(depths.of)
    trunk = _common_prefix([path.split(".")[:-2] for path in layers.paths])
    reached, in_head, unsure = 0, False, []
    for index, (name, parameter) in enumerate(model.named_parameters()):
        key, parts = id(parameter), name.split(".")
        if key in inside:
            reached = max(reached, inside[key])
            continue
        short = ".".join(parts[len(_common_prefix([parts, trunk])) :])
        stage = next((path for path in reversed(layers.stages) if name.startswith(f"{path}.")), None)
        after_layers = reached >= max(inside.values(), default=0) and bool(inside or index > 1)
        if stage:  # a downsampling goes with the nearest layer of its stage
            mates = [depth for depth, path in enumerate(layers.paths, 1) if path.startswith(f"{stage}.")]
            depths.of[key] = min(mates, key=lambda depth: abs(depth - reached))
        elif "head" in short and not short.startswith("patch_embed"):
            depths.of[key] = last + 1
            in_head = after_layers
        elif "encoder_norm" in short:
            depths.of[key] = last
            depths.final_norms.add(key)
        elif _STEM.search(short) and not _HEAD.match(short):
            depths.of[key] = 0
        elif (key in depths.norms and after_layers and not in_head) or (
            _FINAL_NORM.fullmatch(short) and (after_layers or not reached)
        ):
            depths.of[key] = last
            depths.final_norms.add(key)
        elif _HEAD.search(short):
            depths.of[key] = last + 1
            in_head = after_layers
        else:
            depths.of[key] = last + 1 if after_layers else reached
            in_head = after_layers
            if key not in depths.norms or not reached:
                unsure.append(name)
    return unsure
