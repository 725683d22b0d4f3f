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
    """Parameters go by their `id`, so a tied one has one place."""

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
    depths = Depths(["stem", *found.paths, "head"], {}, norms, set(), [found.guess] * bool(found.guess))
    for depth, path in enumerate(found.paths, 1):
        for parameter in model.get_submodule(path).parameters():
            depths.of.setdefault(id(parameter), depth)
    if (unsure := _place_the_rest(model, found, depths)) and not found.guess:
        listed = ", ".join(unsure[:3]) + " and others" * (len(unsure) > 3)
        depths.guesses.append(f"{listed}: placed by the order of definition alone.")
    return depths


def _shared(paths: list[list[str]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def _place_the_rest(model: nn.Module, layers: Layers, depths: Depths) -> list[str]:
    """By name where a name is telling, and otherwise by what was defined before. Returns the latter."""
    last, inside = len(layers.paths), dict(depths.of)
    trunk = _shared([path.split(".")[:-2] for path in layers.paths])
    reached, in_head, unsure = 0, False, []
    for index, (name, parameter) in enumerate(model.named_parameters()):
        key, parts = id(parameter), name.split(".")
        if key in inside:
            reached = max(reached, inside[key])
            continue
        short = ".".join(parts[len(_shared([parts, trunk])) :])
        stage = next((path for path in reversed(layers.stages) if name.startswith(f"{path}.")), None)
        after = reached >= max(inside.values(), default=0) and bool(inside or index > 1)
        if stage:  # a downsampling goes with the nearest layer of its stage
            mates = [depth for depth, path in enumerate(layers.paths, 1) if path.startswith(f"{stage}.")]
            depths.of[key] = min(mates, key=lambda depth: abs(depth - reached))
        elif "head" in short and not short.startswith("patch_embed"):
            depths.of[key], in_head = last + 1, after
        elif "encoder_norm" in short:
            depths.of[key] = last
            depths.final_norms.add(key)
        elif _STEM.search(short) and not _HEAD.match(short):
            depths.of[key] = 0
        elif (key in depths.norms and after and not in_head) or (
            _FINAL_NORM.fullmatch(short) and (after or not reached)
        ):
            depths.of[key] = last
            depths.final_norms.add(key)
        elif _HEAD.search(short):
            depths.of[key], in_head = last + 1, after
        else:
            depths.of[key], in_head = last + 1 if after else reached, after
            unsure += [name] * (key not in depths.norms or not reached)
    return unsure
