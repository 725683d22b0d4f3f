"""Which calls in a model's call tree are its layers. Only structure and data flow count, never a class's name."""

import re
from collections import Counter, defaultdict

from torch import nn

from nbpkg.extraction.discovery.calls import Call
from nbpkg.step.chunks import Chunks

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def pattern(call: Call) -> str:
    """Returns the call's path in a form shared by `layers.0` and `layers.1`, or by `block1` and `block2`."""
    return re.sub(r"\d+", "#", call.path)


def has_parameters(call: Call) -> bool:
    return next(call.module.parameters(), None) is not None


def _is_composite(call: Call) -> bool:
    return any(map(has_parameters, call.children))


def find_layers(call: Call, modules: dict[str, nn.Module]) -> list[Call]:
    """Returns the repeated calls below `call`, in order. They never overlap."""
    stacks = [] if isinstance(call.module, Chunks) else _stacks(call, modules)
    found = [layer for stack in stacks for layer in _open_stages(stack, modules)]
    taken = {member for stack in stacks for member in stack}
    found += [layer for child in call.children if child not in taken for layer in find_layers(child, modules)]
    return sorted(found, key=lambda layer: layer.start)


def _stacks(call: Call, modules: dict[str, nn.Module]) -> list[list[Call]]:
    """Returns the runs of repeated calls among the direct children of a call."""
    families, stacks = defaultdict(list), []
    for child in filter(has_parameters, call.children):
        holder = child.path.rpartition(".")[0]
        families[holder if isinstance(modules[holder], _CONTAINERS) else pattern(child)].append(child)
    for members in families.values():
        holder_module = modules[members[0].path.rpartition(".")[0]]
        composites = list(filter(_is_composite, members))
        kinds = Counter(type(member.module) for member in composites)
        repeated = [n for n, member in enumerate(composites) if kinds[type(member.module)] > 1]
        if isinstance(holder_module, nn.ModuleList):
            if composites or len(members) > 1:
                stacks.append(composites or members)
        elif len(members) == 1 and isinstance(holder_module, nn.Sequential):
            if composites and len(holder_module) == 1:
                stacks.append(composites)
        elif repeated and not _is_tower(members, modules):
            stacks.append(composites[repeated[0] : repeated[-1] + 1])
    return stacks


def _is_tower(members: list[Call], modules: dict[str, nn.Module]) -> bool:
    """Returns whether these are calls of one encoder on several inputs. It is no layer: its own layers are."""
    once = len({member.path for member in members}) == 1
    return once and any(layer.chained for layer in find_layers(members[0], modules)[1:])


def _open_stages(stack: list[Call], modules: dict[str, nn.Module]) -> list[Call]:
    """Returns a stack's layers. A stack of stages stands for the layers inside them."""
    inner = [_layers_of_stage(stage, modules) for stage in stack]
    if not all(inner):
        return stack
    return [layer for layers in inner for layer in _open_stages(layers, modules)]


def _layers_of_stage(stage: Call, modules: dict[str, nn.Module]) -> list[Call]:
    """Returns the layers of a stage, or none if the call is no stage.

    A stage is a chain of like layers, with at most a downsampling and a norm. Experts form no chain.
    """
    if stage.merges:
        return []
    rest = list(filter(has_parameters, stage.children))
    for holder in [stage, *(child for child in rest if isinstance(child.module, nn.Sequential))]:
        for stack in _stacks(holder, modules):
            alike = len({type(layer.module) for layer in stack}) == 1 and all(map(_is_composite, stack))
            beside = [child for child in rest if child is not holder and child not in stack]
            if alike and all(layer.chained for layer in stack[1:]) and len(beside) <= min(len(stack), 2):
                return stack
    return []


def calls_between(call: Call, start: int, stop: int) -> list[Call]:
    """Returns the outermost calls within a stretch of ticks, looking through containers and mere wrappers."""
    found = []
    for child in call.children:
        if child.stop > start and child.start < stop:
            within = start <= child.start and child.stop <= stop
            wrapper = len(call.children) == 1 or isinstance(child.module, _CONTAINERS)
            if within and not (wrapper and child.children):
                found.append(child)
            else:
                found += calls_between(child, start, stop)
    return found


def final_norm(root: Call, after: int) -> Call | None:
    """Returns the first module with parameters after the layers, if it keeps its input's shape and only scales it."""
    calls = (
        call
        for call in root.walk()
        if call.start > after and has_parameters(call) and not _is_composite(call)
    )
    call = next(calls, None)
    if call is None or call.shapes[0] != call.shapes[1]:
        return None
    return call if all(each.ndim == 1 for each in call.module.parameters()) else None
