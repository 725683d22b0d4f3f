"""Finds a model's layers from its structure or by timm's `group_matcher`, without running it."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torch import nn

from nbpkg.errors import Error, suggest

Stack = str | nn.Module | Sequence[str | nn.Module]
LayerSpec = Stack | Mapping[str, Stack] | Callable[..., Any]  # one stack, towers, or a group_matcher
Named = list[tuple[str, nn.Module]]
_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_INNER_STACK = re.compile(r"(\w+_)?(blocks?|layers?|units|resnets)")
SortKey = tuple[float, ...]  # of a parameter, by a timm model's `group_matcher`
_UNMATCHED = (math.inf,)
_JOINS_PREVIOUS = 99999  # at the end of a sort key, timm's mark for a group that joins the previous layer


@dataclass
class LayerPaths:
    """A model's layers, as paths within the unwrapped model, from the input to the output."""

    paths: list[str]
    stages: list[str] = field(default_factory=list)  # modules that hold some of the layers, and little else
    guess: str = ""
    caveat: str = ""


def unwrap(model: nn.Module) -> nn.Module:
    """Returns the model without DistributedDataParallel, torch.compile and similar wrappers."""
    while list(model._modules) in (["module"], ["_orig_mod"]) and not model._parameters:
        model = next(model.children())
    return model


def with_lists(spec: Any) -> Any:
    """Returns `layers=` with its iterators turned into lists, so that it can be read twice."""
    if isinstance(spec, Mapping):
        return {tower: with_lists(stack) for tower, stack in spec.items()}
    if isinstance(spec, Iterable) and not isinstance(spec, str | nn.Module):
        return list(spec)
    return spec


def find_layers(model: nn.Module, spec: Stack | None) -> LayerPaths:
    if spec is not None:
        return LayerPaths(explicit_paths(model, spec))
    blocks = getattr(model, "blocks", None)
    if isinstance(blocks, nn.ModuleList | nn.Sequential):
        found = LayerPaths(explicit_paths(model, blocks) if len(blocks) else [])
        inner = [len(_layers_of_stage(block, "")) for block in blocks]
        if any(count > 1 for count in inner):
            found.caveat = (
                f"The {len(blocks)} `blocks` look like stages, and each was taken as one layer. "
                'Name the layers inside them, or keep this with `layers="blocks"`.'
            )
        return found
    stacks = list(_stacks(model, ""))
    if not stacks:
        leaves = [
            path
            for path, module in model.named_modules()
            if path and any(each is not None for each in module._parameters.values()) and not is_norm(module)
        ]
        return LayerPaths(leaves[1:-1], guess="No layer repeats, so the order of definition was used.")
    found = LayerPaths([])
    for stack in stacks:
        found.paths += _expand_stages(stack, found.stages)
    owners = list(dict.fromkeys(stack[0][0].rpartition(".")[0] for stack in stacks))
    if len({re.sub(r"\d+", "", owner) for owner in owners}) > 1:
        found.guess = f"The stacks {', '.join(owners)} were assumed to run in that order, not as towers."
    return found


def is_norm(module: nn.Module) -> bool:
    names = " ".join(cls.__name__ for cls in type(module).__mro__)
    is_named_so = bool(re.search(r"Norm(\dd)?\b", names))
    return is_named_so and all(p.squeeze().ndim < 2 for p in module.parameters(False))


def _children(module: nn.Module, path: str) -> Named:
    """Returns the children that have parameters, with their paths."""
    return [
        (f"{path}.{name}".lstrip("."), child)
        for name, child in module._modules.items()
        if child is not None and next(child.parameters(), None) is not None
    ]


def _is_composite(module: nn.Module) -> bool:
    return bool(_children(module, ""))


def _stacks(module: nn.Module, path: str) -> Iterator[Named]:
    """Yields each run of sibling modules that have one class, and names that differ only in a number."""
    children = _children(module, path)
    if isinstance(module, nn.ModuleList) and all(_is_composite(child) for _, child in children) and children:
        yield children  # of whatever classes: dense and sparse layers, say
        return
    for _, group in groupby(children, lambda pair: (type(unwrap(pair[1])), re.sub(r"\d+", "", pair[0]))):
        run = list(group)
        first = run[0][1]
        is_alone = len(children) == 1 and isinstance(module, _CONTAINERS)
        is_stack = len(run) > 1 or (is_alone and not isinstance(first, _CONTAINERS))
        if is_stack and (_is_composite(first) or isinstance(module, nn.ModuleList)):
            yield run
            continue
        for name, child in run:
            if not re.search(r"head|classifier|embed|stem", name.rpartition(".")[2]):
                yield from _stacks(child, name)


def _expand_stages(stack: Named, stages: list[str]) -> list[str]:
    """Returns the paths of a stack's layers. A stage is replaced by its layers, and added to `stages`."""
    inner = [_layers_of_stage(module, path) for path, module in stack]
    if not all(inner):
        return [path for path, _ in stack]
    stages += [path for path, _ in stack]
    return [path for layers in inner for path in _expand_stages(layers, stages)]


def _layers_of_stage(stage: nn.Module, path: str) -> Named:
    children = _children(stage, path)
    containers = [(name, m) for name, m in children if _INNER_STACK.fullmatch(name.rpartition(".")[2])]
    for name, container in [(path, stage), *containers]:
        layers = _children(container, name) if isinstance(container, _CONTAINERS) else []
        kind = type(layers[-1][1]) if layers else None
        alike = [(name, layer) for name, layer in layers if type(layer) is kind and _is_composite(layer)]
        if len(alike) > 1 or (alike and len(layers) == 1):  # a stage may start with a downsampling
            return alike
    return []


def explicit_paths(model: nn.Module, spec: Any) -> list[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = {id(module): path for path, module in reversed(modules.items())}
    single = isinstance(spec, str | nn.Module)
    entries = spec if isinstance(spec, Sequence) and not single else [spec]
    found: list[str] = []
    for each in entries:
        path = re.sub(r"^((module|_orig_mod)\.)+", "", each) if isinstance(each, str) else paths.get(id(each))
        if not path or path not in modules:
            shallow = [name for name in modules if name and name.count(".") < 2][:40]
            advice = suggest(each, shallow)
            if hasattr(model, "group_matcher"):
                advice += " For timm's layers, pass `layers=model.group_matcher`, without calling it."
            raise Error(f"`layers` names {each!r:.60}, which is not in the model. {advice}")
        if single or isinstance(modules[path], nn.ModuleList):
            found += [f"{path}.{name}" for name in modules[path]._modules]
        else:
            found.append(path)
    if not found:
        raise Error("`layers` holds no module. Give a list of layers, or the module that holds them.")
    return found


def timm_layers(
    model: nn.Module, group_matcher: Callable[..., Any]
) -> list[tuple[str, dict[str, nn.Parameter]]]:
    """Returns timm's layers from input to output, as names and parameters. The last is the head, which may be empty."""
    key_of = _sort_key_function(group_matcher(coarse=False))
    by_key: dict[SortKey, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        by_key.setdefault(key_of(name), {})[name] = parameter
    if not by_key.keys() - {_UNMATCHED}:
        raise Error("The group_matcher matches no parameter. Pass the model that it belongs to.")
    layers: list[dict[str, nn.Parameter]] = []
    names: list[str] = []
    for key in sorted(by_key):
        if layers and key[-1] == _JOINS_PREVIOUS:
            layers[-1] |= by_key[key]
        else:
            layers.append(by_key[key])
            names.append(_layer_name(list(by_key[key])) if names else "stem")
    has_head = _UNMATCHED in by_key or all(re.search("head|classifier", name) for name in layers[-1])
    head = layers.pop() if has_head else {}
    return [*zip(names, layers, strict=False), ("head", head)]


def _layer_name(parameters: list[str]) -> str:
    """Returns the module that holds the parameters, or else the first of them."""
    holder = parameters[0].rpartition(".")[0]
    while holder and not all(name.startswith(f"{holder}.") for name in parameters):
        holder = holder.rpartition(".")[0]
    return holder if re.search(r"\d", holder) else parameters[0].removesuffix(".weight")


def _sort_key_function(matcher: Any) -> Callable[[str], SortKey]:
    """Returns the sort key of a parameter's name: its pattern's position, the numbers in it, and then a suffix."""
    if callable(matcher):

        def called(name: str) -> SortKey:
            key = matcher(name)
            return tuple(key) if isinstance(key, Iterable) else (key,)

        return called
    if not isinstance(matcher, Mapping):
        raise Error(f"A group_matcher must return a dict or a function, not {matcher!r:.60}.")
    rules = []
    for entry, patterns in enumerate(matcher.values()):
        if isinstance(patterns, list | tuple):
            rules += [(entry, pattern, suffix or ()) for pattern, suffix in patterns]
        elif patterns is not None:
            rules.append((entry, patterns, ()))

    def matched(name: str) -> SortKey:
        for entry, pattern, suffix in rules:
            if found := re.match(pattern, name):
                return (entry, *(float(number) for number in found.groups() if number is not None), *suffix)
        return _UNMATCHED

    return matched
