"""The depth of each parameter: 0 for the stem, 1 to L for the layers, L + 1 for the head."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.optimizer.layers import (
    LayerPaths,
    LayerSpec,
    Stack,
    explicit_paths,
    find_layers,
    is_norm,
    timm_layers,
    unwrap,
)
from nbpkg.results.verdict import listed

_STEM = re.compile(
    r"embed|token|stem|(^|\.)(wte|wpe|shared|pos\w*_(enc|bias)\w*|norm_pre|ln_pre|pre_laye?rnorm|conv1|bn1)(\.|$)"
)
_HEAD = re.compile(r"head|classifier|(^|\.)(fc|cls|score|logits|pooler|output(_layer)?)\.|^proj$")
_FINAL_NORM = re.compile(r"((final|last|post|fc)_\w*norm|norm|ln_f|ln_post)\.\w+")
_JOINS_TOWERS = re.compile(r"projection|logit_")

Parameters = list[tuple[str, nn.Parameter]]


class Layer(NamedTuple):
    """The stem, one layer or the head: parameters that share a learning rate."""

    name: str
    depth: int  # within its tower: 0 for the stem, 1 to L for the layers
    exponent: int  # to which the layer decay is raised
    tower: str = ""


@dataclass
class Depths:
    """The layer of each parameter. Parameters are keyed by `id`, so a tied one is in one layer."""

    layers: list[Layer]  # each tower from its stem up, and then the head
    of: dict[int, Layer] = field(default_factory=dict)
    norms: set[int] = field(default_factory=set)
    final_norms: set[int] = field(default_factory=set)  # these are at depth L, as in timm
    guesses: list[str] = field(default_factory=list)
    caveat: str = ""  # why the layers that were found by default may not be the intended ones

    @property
    def head(self) -> Layer:
        return self.layers[-1]

    def names(self) -> list[str]:
        """Returns the name of each depth, from the stem to the head."""
        names: list[list[str]] = [[] for _ in range(self.head.depth + 1)]
        for layer in self.layers:
            names[layer.depth].append(layer.name)
        return [", ".join(each) for each in names]


def _tower_layers(paths: list[str], tower: str = "") -> list[Layer]:
    """Returns a stem and the layers above it."""
    names = [f"{tower} stem".lstrip(), *paths]
    return [Layer(name, depth, len(names) - depth, tower) for depth, name in enumerate(names)]


def find_depths(model: nn.Module, layers: LayerSpec | None) -> Depths:
    if not isinstance(model, nn.Module):
        raise Error(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    model = unwrap(model)
    norms = {id(p) for module in model.modules() if is_norm(module) for p in module.parameters(False)}
    if isinstance(layers, Mapping):
        return _towers(model, layers, norms)
    if callable(layers) and not isinstance(layers, nn.Module):
        return _timm_depths(model, layers, norms)
    found = find_layers(model, layers)
    stack = _tower_layers(found.paths)
    depths = Depths([*stack, Layer("head", len(stack), 0)], norms=norms)
    guessed = _assign_stack(model, list(model.named_parameters()), found, stack, depths)
    if found.guess:
        depths.guesses.append(found.guess)
    elif guessed:
        depths.guesses.append(f"{listed(guessed)}: placed by the order of definition alone.")
    if layers is None:
        depths.caveat = _compare_with_timm(model, depths) or found.caveat
    return depths


def _timm_depths(model: nn.Module, group_matcher: Callable[..., Any], norms: set[int]) -> Depths:
    matched = timm_layers(model, group_matcher)
    top = max(depth for depth, (_, found) in enumerate(matched) if found)  # it has the base learning rate
    depths = Depths([], norms=norms)
    for depth, (name, parameters) in enumerate(matched):
        depths.layers.append(Layer(name, depth, max(top - depth, 0)))
        depths.of |= {id(parameter): depths.layers[-1] for parameter in parameters.values()}
    return depths


def _compare_with_timm(model: nn.Module, depths: Depths) -> str:
    """Returns a caveat if the model has a `group_matcher` that gives other learning rates."""
    if not callable(matcher := getattr(model, "group_matcher", None)):
        return ""
    try:
        theirs = _timm_depths(model, matcher, depths.norms)
    except Exception as error:  # the model's own code, which must not break the default
        return f"These learning rates could not be compared with timm's ({describe(error)})."
    for name, parameter in model.named_parameters():
        here, there = depths.of[id(parameter)].exponent, theirs.of[id(parameter)].exponent
        if here != there:
            return (
                f"These learning rates are not timm's: {name} has layer_decay^{here} here, and layer_decay^{there} by "
                "the model's group_matcher. For timm's, pass `layers=model.group_matcher`."
            )
    return ""


def _towers(model: nn.Module, spec: Mapping[str, Stack], norms: set[int]) -> Depths:
    """Gives each tower its own stem and depths. They share the head."""
    if not spec:
        raise Error('`layers` holds no tower. Give each its layers, as in {"text": "text_model.layers"}.')
    towers = {str(tower): LayerPaths(explicit_paths(model, stack)) for tower, stack in spec.items()}
    stacks = {tower: _tower_layers(layers.paths, tower) for tower, layers in towers.items()}
    head = Layer("head", max(map(len, stacks.values())), 0)
    depths = Depths([*(layer for each in stacks.values() for layer in each), head], norms=norms)
    owners: dict[str, set[str]] = {}  # the towers that have a layer in each module
    for tower, layers in towers.items():
        for path in layers.paths:
            for prefix in path_prefixes(path):
                owners.setdefault(prefix, set()).add(tower)
    for path in (path for layers in towers.values() for path in layers.paths):
        if len(owners[path]) > 1:
            raise Error(f"{path} is in the towers {' and '.join(sorted(owners[path]))}. Give it to one.")
    members: dict[str, Parameters] = {tower: [] for tower in towers}
    outside = []
    for name, parameter in model.named_parameters():
        sole = [owners[prefix] for prefix in path_prefixes(name) if len(owners.get(prefix, ())) == 1]
        if sole:
            members[min(sole[0])].append((name, parameter))
        else:
            outside.append((name, parameter))
    guessed = []
    for tower, layers in towers.items():
        guessed += _assign_stack(model, members[tower], layers, stacks[tower], depths)
    guessed += _assign_outside_towers(outside, stacks, depths)
    if guessed:
        depths.guesses.append(f"{listed(guessed)}: placed by name or by the order of definition alone.")
    return depths


def _assign_outside_towers(outside: Parameters, stacks: dict[str, list[Layer]], depths: Depths) -> list[str]:
    """Assigns the parameters that are in no tower's module, and returns the names of those that it guessed.

    An embedding or a norm goes to the tower that it names, or else to one that has no stem yet.
    """
    filled = set(depths.of.values())
    stemless = [tower for tower in stacks if stacks[tower][0] not in filled]
    guessed = []
    for name, parameter in outside:
        key = id(parameter)
        if key in depths.of:
            continue
        named = [tower for tower in stacks if re.search(rf"(^|[._]){re.escape(tower)}([._]|$)", name)]
        likely = named or [tower for tower in stacks if tower in name.rpartition(".")[0]] or stemless
        depths.of[key] = depths.head
        if _HEAD.search(name) or (_JOINS_TOWERS.search(name) and not _STEM.search(name)):
            continue
        guessed.append(name)
        if _STEM.search(name):
            depths.of[key] = stacks[(likely or list(stacks))[0]][0]
        elif key in depths.norms and likely:
            depths.of[key] = stacks[likely[0]][-1]
            depths.final_norms.add(key)
    return guessed


def path_prefixes(path: str) -> list[str]:
    """Returns "a", "a.b" and "a.b.c" for "a.b.c"."""
    parts = path.split(".")
    return [".".join(parts[: end + 1]) for end in range(len(parts))]


def _common_prefix(paths: list[list[str]]) -> list[str]:
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))]


def _assign_stack(
    model: nn.Module, parameters: Parameters, layers: LayerPaths, stack: list[Layer], depths: Depths
) -> list[str]:
    """Assigns the parameters in and around one stack, and returns the names of those that it guessed.

    Outside the layers, it uses the name if that is recognized, and otherwise the order of definition.
    """
    inside: dict[int, int] = {}
    spans: dict[str, tuple[int, int]] = {}  # the depths of the first and last layer in each stage
    stages = set(layers.stages)
    for depth, path in enumerate(layers.paths, 1):
        for parameter in model.get_submodule(path).parameters():
            inside.setdefault(id(parameter), depth)
        for stage in stages.intersection(path_prefixes(path)):
            spans[stage] = (spans[stage][0] if stage in spans else depth, depth)
    last, deepest = len(layers.paths), max(inside.values(), default=0)
    trunk = _common_prefix([path.split(".")[:-2] for path in layers.paths])
    found = dict(inside)
    reached, in_head, guessed = 0, False, []
    for index, (name, parameter) in enumerate(parameters):
        key, parts = id(parameter), name.split(".")
        if key in inside:
            reached = max(reached, inside[key])
            continue
        short = ".".join(parts[len(_common_prefix([parts, trunk])) :])
        around = [spans[prefix] for prefix in path_prefixes(name) if prefix in spans]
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
                guessed.append(name)
    for key, depth in found.items():
        depths.of.setdefault(key, stack[depth] if depth <= last else depths.head)
    return guessed
