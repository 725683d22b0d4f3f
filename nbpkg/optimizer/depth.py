"""The depth of each parameter: 0 for the stem, 1 to L for the layers, L + 1 for the head."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.optimizer.layers import Layers, Stack, Stated, find_layers, is_norm, stated_paths, unwrapped
from nbpkg.optimizer.matcher import matched_depths
from nbpkg.optimizer.places import Depths, Place, tower_places

_STEM = re.compile(
    r"embed|token|stem|(^|\.)(wte|wpe|shared|pos\w*_(enc|bias)\w*|norm_pre|ln_pre|pre_laye?rnorm|conv1|bn1)(\.|$)"
)
_HEAD = re.compile(r"head|classifier|(^|\.)(fc|cls|score|logits|pooler|output(_layer)?)\.|^proj$")
_FINAL_NORM = re.compile(r"((final|last|post|fc)_\w*norm|norm|ln_f|ln_post)\.\w+")
_JOINS_TOWERS = re.compile(r"projection|logit_")

Parameters = list[tuple[str, nn.Parameter]]


def find_depths(model: nn.Module, layers: Stated | None) -> Depths:
    if not isinstance(model, nn.Module):
        raise Error(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    model = unwrapped(model)
    norms = {id(p) for module in model.modules() if is_norm(module) for p in module.parameters(False)}
    if isinstance(layers, Mapping):
        return _towers(model, layers, norms)
    if callable(layers) and not isinstance(layers, nn.Module):
        return replace(matched_depths(model, layers), norms=norms)
    found = find_layers(model, layers)
    places = tower_places(found.paths)
    depths = Depths([*places, Place("head", len(places), 0)], norms=norms)
    unsure = _place_stack(model, list(model.named_parameters()), found, places, depths)
    if found.guess:
        depths.guesses.append(found.guess)
    elif unsure:
        depths.guesses.append(f"{_some(unsure)}: placed by the order of definition alone.")
    if layers is None:
        depths.remark = _against_timm(model, depths) or found.remark
    return depths


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (" and others" if len(names) > 3 else "")


def _against_timm(model: nn.Module, depths: Depths) -> str:
    """Returns a remark if the model has a `group_matcher` that gives other rates."""
    if not callable(matcher := getattr(model, "group_matcher", None)):
        return ""
    try:
        theirs = matched_depths(model, matcher)
    except Exception as error:  # nobody asked for it, so it must not stop the default
        return f"These learning rates could not be compared with timm's ({describe(error)})."
    for name, parameter in model.named_parameters():
        here, there = depths.of[id(parameter)].power, theirs.of[id(parameter)].power
        if here != there:
            return (
                f"These rates are not timm's: {name} has layer_decay^{here} here, and layer_decay^{there} by "
                "the model's group_matcher. For timm's, pass `layers=model.group_matcher`."
            )
    return ""


def _towers(model: nn.Module, stated: Mapping[str, Stack], norms: set[int]) -> Depths:
    """Gives each tower its own stem and depths. They share the head."""
    if not stated:
        raise Error('`layers` holds no tower. Give each its layers, as in {"text": "text_model.layers"}.')
    towers = {str(tower): Layers(stated_paths(model, stack)) for tower, stack in stated.items()}
    places = {tower: tower_places(layers.paths, tower) for tower, layers in towers.items()}
    head = Place("head", max(map(len, places.values())), 0)
    depths = Depths([*(place for each in places.values() for place in each), head], norms=norms)
    owners: dict[str, set[str]] = {}  # the towers that have a layer in each module
    for tower, layers in towers.items():
        for path in layers.paths:
            for holder in _holders(path):
                owners.setdefault(holder, set()).add(tower)
    for path in (path for layers in towers.values() for path in layers.paths):
        if len(owners[path]) > 1:
            raise Error(f"{path} lies in the towers {' and '.join(sorted(owners[path]))}. Give it to one.")
    members: dict[str, Parameters] = {tower: [] for tower in towers}
    outside = []
    for name, parameter in model.named_parameters():
        sole = [owners[holder] for holder in _holders(name) if len(owners.get(holder, ())) == 1]
        if sole:
            members[min(sole[0])].append((name, parameter))
        else:
            outside.append((name, parameter))
    unsure = []
    for tower, layers in towers.items():
        unsure += _place_stack(model, members[tower], layers, places[tower], depths)
    unsure += _place_outside_towers(outside, places, depths)
    if unsure:
        depths.guesses.append(f"{_some(unsure)}: placed by name or by the order of definition alone.")
    return depths


def _place_outside_towers(outside: Parameters, places: dict[str, list[Place]], depths: Depths) -> list[str]:
    """Places what lies in no tower's module, and returns the names of those that it is unsure of.

    An embedding or a norm goes to the tower that it names, or else to one that has no stem yet.
    """
    filled = set(depths.of.values())
    bare = [tower for tower in places if places[tower][0] not in filled]
    unsure = []
    for name, parameter in outside:
        key = id(parameter)
        if key in depths.of:
            continue
        named = [tower for tower in places if re.search(rf"(^|[._]){re.escape(tower)}([._]|$)", name)]
        likely = named or [tower for tower in places if tower in name.rpartition(".")[0]] or bare
        depths.of[key] = depths.head
        if _HEAD.search(name) or (_JOINS_TOWERS.search(name) and not _STEM.search(name)):
            continue
        unsure.append(name)
        if _STEM.search(name):
            depths.of[key] = places[(likely or list(places))[0]][0]
        elif key in depths.norms and likely:
            depths.of[key] = places[likely[0]][-1]
            depths.final_norms.add(key)
    return unsure


def _holders(path: str) -> list[str]:
    """Returns "a", "a.b" and "a.b.c" for "a.b.c"."""
    parts = path.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _common_prefix(paths: list[list[str]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def _place_stack(
    model: nn.Module, parameters: Parameters, layers: Layers, places: list[Place], depths: Depths
) -> list[str]:
    """Places the parameters in and around one stack, and returns the names of those that it is unsure of.

    Outside the layers, it goes by name where a name is telling, and otherwise by what was defined before.
    """
    inside: dict[int, int] = {}
    spans: dict[str, tuple[int, int]] = {}  # the depths of the first and last layer in each stage
    stages = set(layers.stages)
    for depth, path in enumerate(layers.paths, 1):
        for parameter in model.get_submodule(path).parameters():
            inside.setdefault(id(parameter), depth)
        for stage in stages.intersection(_holders(path)):
            spans[stage] = (spans[stage][0] if stage in spans else depth, depth)
    last, deepest = len(layers.paths), max(inside.values(), default=0)
    trunk = _common_prefix([path.split(".")[:-2] for path in layers.paths])
    found = dict(inside)
    reached, in_head, unsure = 0, False, []
    for index, (name, parameter) in enumerate(parameters):
        key, parts = id(parameter), name.split(".")
        if key in inside:
            reached = max(reached, inside[key])
            continue
        short = ".".join(parts[len(_common_prefix([parts, trunk])) :])
        around = [spans[holder] for holder in _holders(name) if holder in spans]
        after_layers = reached >= deepest and bool(inside or index > 1)
        if around:  # a downsampling goes with the nearest layer of its stage
            lowest, highest = around[-1]
            found[key] = min(max(reached, lowest), highest)
        elif "head" in short and not short.startswith("patch_embed"):
            found[key] = last + 1
            in_head = after_layers
        elif "encoder_norm" in short:
            found[key] = last
            depths.final_norms.add(key)
        elif _STEM.search(short) and not _HEAD.match(short):
            found[key] = 0
        elif (key in depths.norms and after_layers and not in_head) or (
            _FINAL_NORM.fullmatch(short) and (after_layers or not reached)
        ):
            found[key] = last
            depths.final_norms.add(key)
        elif _HEAD.search(short):
            found[key] = last + 1
            in_head = after_layers
        else:
            found[key] = last + 1 if after_layers else reached
            in_head = after_layers
            if key not in depths.norms or not reached:
                unsure.append(name)
    for key, depth in found.items():
        depths.of.setdefault(key, places[depth] if depth <= last else depths.head)
    return unsure
