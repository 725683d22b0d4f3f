"""Finding a model's layers from its structure, without running it."""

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


@dataclass
class LayerPaths:
    """A model's layers, as paths within the unwrapped model, from the input to the output."""

    paths: list[str]
    stages: list[str] = field(default_factory=list)  # modules that hold some of the layers, and little else
    guess: str = ""
    remark: str = ""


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
            found.remark = (
                f"The {len(blocks)} `blocks` look like stages, and each was taken as one layer. "
                'Name the layers inside them, or keep this with `layers="blocks"`.'
            )
        return found
    stacks = list(_stacks(model, ""))
    if not stacks:
        leaves = [
            path
            for path, module in model.named_modules()
            if _has_own_parameters(module) and not is_norm(module) and path
        ]
        return LayerPaths(
            leaves[1:-1], guess="No layer repeats, so modules were taken in the order of their definition."
        )
    found = LayerPaths([])
    for stack in stacks:
        found.paths += _open_stages(stack, found.stages)
    owners = list(dict.fromkeys(stack[0][0].rpartition(".")[0] for stack in stacks))
    if len({re.sub(r"\d+", "", owner) for owner in owners}) > 1:
        found.guess = (
            f"The stacks {', '.join(owners)} were taken to run in that order, and not side by side as towers."
        )
    return found


def is_norm(module: nn.Module) -> bool:
    names = " ".join(cls.__name__ for cls in type(module).__mro__)
    return bool(re.search(r"Norm(\dd)?\b", names)) and all(
        p.squeeze().ndim < 2 for p in module.parameters(False)
    )


def _has_own_parameters(module: nn.Module) -> bool:
    return any(each is not None for each in module._parameters.values())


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
    """Yields the runs of composite siblings, of one class and one name but for its number."""
    children = _children(module, path)
    if isinstance(module, nn.ModuleList) and all(_is_composite(child) for _, child in children) and children:
        yield children  # of whatever classes: dense and sparse layers, say
        return
    for _, group in groupby(children, lambda pair: (type(unwrap(pair[1])), re.sub(r"\d+", "", pair[0]))):
        run = list(group)
        first = run[0][1]
        alone_in_a_list = (
            isinstance(module, _CONTAINERS) and len(children) == 1 and not isinstance(first, _CONTAINERS)
        )
        if (len(run) > 1 or alone_in_a_list) and (_is_composite(first) or isinstance(module, nn.ModuleList)):
            yield run
            continue
        for name, child in run:
            if not re.search(r"head|classifier|embed|stem", name.rpartition(".")[2]):
                yield from _stacks(child, name)


def _open_stages(stack: Named, stages: list[str]) -> list[str]:
    """Returns the paths of a stack's layers. A stage is replaced by its layers, and added to `stages`."""
    inner = [_layers_of_stage(module, path) for path, module in stack]
    if not all(inner):
        return [path for path, _ in stack]
    stages += [path for path, _ in stack]
    return [path for layers in inner for path in _open_stages(layers, stages)]


def _layers_of_stage(stage: nn.Module, path: str) -> Named:
    containers = [
        (name, m) for name, m in _children(stage, path) if _INNER_STACK.fullmatch(name.rpartition(".")[2])
    ]
    for name, container in [(path, stage), *containers]:
        layers = _children(container, name) if isinstance(container, _CONTAINERS) else []
        kind = type(layers[-1][1]) if layers else None
        alike = [(name, layer) for name, layer in layers if type(layer) is kind and _is_composite(layer)]
        if len(alike) > 1 or (alike and len(layers) == 1):  # a stage may open with a downsampling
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
            raise Error(f"`layers` names {each!r:.60}, which is no part of the model. {advice}")
        if single or isinstance(modules[path], nn.ModuleList):
            found += [f"{path}.{name}" for name in modules[path]._modules]
        else:
            found.append(path)
    if not found:
        raise Error("`layers` holds no module. Give a list of layers, or the module that holds them.")
    return found
