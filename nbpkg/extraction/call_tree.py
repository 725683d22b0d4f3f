"""Records the tree of module calls in one forward pass, and finds the repeated layers in it.

Layers are found by structure and data flow alone, never by a class's name.
"""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nbpkg.runtime.dispatch import tensors_in
from nbpkg.step.batch import Batch
from nbpkg.step.calls import intercepted
from nbpkg.step.step import Mark
from nbpkg.step.wrappers import PipelineChunks

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Boundary(NamedTuple):
    """The entry to one call of a module, or the exit from it."""

    path: str
    call: int  # counted from 1
    is_entry: bool


@dataclass
class Event:
    """A module boundary, and what ran between it and the next."""

    boundary: Boundary
    parameters: set[int] = field(default_factory=set)  # the ids of those used
    has_compute: bool = False  # whether torch computed anything


@dataclass(eq=False)
class ModuleCall:
    """One call of a module. `start` and `stop` are the indices of its entry and exit events."""

    path: str
    module: nn.Module
    container: nn.Module  # the module that has it as a child
    start: int
    stop: int = 0
    shapes: tuple[Any, ...] = ()  # of the first input and the first output
    is_chained: bool = False  # it takes the previous call's output
    merges: bool = False  # its own code combines two tensors, as a residual connection does
    children: list["ModuleCall"] = field(default_factory=list)

    @property
    def pattern(self) -> str:
        """The path in a form shared by `layers.0` and `layers.1`, or by `block1` and `block2`."""
        return re.sub(r"\d+", "#", self.path)

    def walk(self) -> Iterator["ModuleCall"]:
        yield self
        for child in self.children:
            yield from child.walk()


class CallTree(TorchFunctionMode):
    """The module calls of one forward pass, as a tree under `root` and as a list of `events`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.root = ModuleCall("", model, model, 0)
        self.events = [Event(Boundary("", 1, is_entry=True))]
        self._stack = [self.root]

    def record(self, batch: Batch, mark: Mark) -> Any:
        """Calls the model, marking each event by its index, and returns the output."""
        modules, counts = dict(self.root.module.named_modules()), Counter[str]()
        last_outputs: list[weakref.ref[torch.Tensor]] = []

        def add_event(path: str, is_entry: bool) -> int:
            self.events.append(Event(Boundary(path, counts[path], is_entry)))
            mark(str(len(self.events) - 1))
            return len(self.events) - 1

        def hook(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            counts[path] += 1
            inputs, module = tensors_in([args, kwargs]), modules[path]
            call = ModuleCall(path, module, modules[path.rpartition(".")[0]], add_event(path, is_entry=True))
            call.is_chained = any(output() is tensor for output in last_outputs for tensor in inputs)
            self._stack[-1].children.append(call)
            self._stack.append(call)
            try:
                result = run(*args, **kwargs)
            finally:
                self._stack.pop().stop = add_event(path, is_entry=False)
            outputs = tensors_in(result)
            call.shapes = tuple(tuple(each[0].shape) if each else None for each in (inputs, outputs))
            last_outputs[:] = map(weakref.ref, outputs)
            return result

        mark("0")
        with intercepted({path: module for path, module in modules.items() if path}, hook), self:
            output = batch.call(self.root.module)
        self.root.stop = len(self.events)
        for call in self.root.walk():
            if call.path and not call.module._modules:  # a fused kernel may use them without torch seeing it
                self.events[call.start].parameters.update(map(id, call.module.parameters()))
        return output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) and len(result) else result
        if isinstance(first, torch.Tensor):
            operands = [*args, *(kwargs or {}).values()]
            operands += [each for group in operands if isinstance(group, tuple | list) for each in group]
            if sum(isinstance(each, torch.Tensor) and each.ndim > 1 for each in operands) > 1:
                self._stack[-1].merges = True
            self.events[-1].has_compute = True
            self.events[-1].parameters.update(id(each) for each in operands if isinstance(each, nn.Parameter))
        return result


def has_parameters(call: ModuleCall) -> bool:
    return next(call.module.parameters(), None) is not None


def _is_composite(call: ModuleCall) -> bool:
    return any(map(has_parameters, call.children))


def find_layers(call: ModuleCall) -> list[ModuleCall]:
    """Returns the repeated calls below `call`, in order. They never overlap."""
    stacks = [] if isinstance(call.module, PipelineChunks) else _stacks(call)
    layers = [layer for stack in stacks for layer in _flatten_stages(stack)]
    stacked = {member for stack in stacks for member in stack}
    layers += [layer for child in call.children if child not in stacked for layer in find_layers(child)]
    return sorted(layers, key=lambda layer: layer.start)


def _stacks(call: ModuleCall) -> list[list[ModuleCall]]:
    """Returns the runs of repeated calls among a call's direct children."""
    siblings, stacks = defaultdict(list), []
    for child in filter(has_parameters, call.children):
        key = child.path.rpartition(".")[0] if isinstance(child.container, _CONTAINERS) else child.pattern
        siblings[key].append(child)
    for members in siblings.values():
        container, composites = members[0].container, list(filter(_is_composite, members))
        classes = Counter(type(member.module) for member in composites)
        repeated = [index for index, member in enumerate(composites) if classes[type(member.module)] > 1]
        if isinstance(container, nn.ModuleList):
            if composites or len(members) > 1:
                stacks.append(composites or members)
        elif len(members) == 1 and isinstance(container, nn.Sequential):
            if composites and len(container) == 1:
                stacks.append(composites)
        elif repeated and not _is_shared_encoder(members):
            stacks.append(composites[repeated[0] : repeated[-1] + 1])
    return stacks


def _is_shared_encoder(members: list[ModuleCall]) -> bool:
    """Returns whether these are calls of one encoder on several inputs. Then its own layers are the layers."""
    is_one_module = len({member.path for member in members}) == 1
    return is_one_module and any(layer.is_chained for layer in find_layers(members[0])[1:])


def _flatten_stages(stack: list[ModuleCall]) -> list[ModuleCall]:
    """Returns a stack's layers. A stack of stages is replaced by the layers inside them."""
    inner = [_layers_of_stage(stage) for stage in stack]
    return [layer for layers in inner for layer in _flatten_stages(layers)] if all(inner) else stack


def _layers_of_stage(stage: ModuleCall) -> list[ModuleCall]:
    """Returns the layers of a stage, or none if the call is not a stage.

    A stage is a chain of layers of one class, with at most a downsampling and a norm. Experts are not chained.
    """
    if stage.merges:
        return []
    children = list(filter(has_parameters, stage.children))
    for parent in [stage, *(child for child in children if isinstance(child.module, nn.Sequential))]:
        for stack in _stacks(parent):
            is_uniform = len({type(layer.module) for layer in stack}) == 1 and all(map(_is_composite, stack))
            extra = [child for child in children if child is not parent and child not in stack]
            if (
                is_uniform
                and all(layer.is_chained for layer in stack[1:])
                and len(extra) <= min(len(stack), 2)
            ):
                return stack
    return []


def calls_between(call: ModuleCall, start: int, stop: int) -> list[ModuleCall]:
    """Returns the outermost calls between two events, looking through containers and wrappers."""
    found = []
    for child in call.children:
        if child.stop > start and child.start < stop:
            is_within = start <= child.start and child.stop <= stop
            is_wrapper = len(call.children) == 1 or isinstance(child.module, _CONTAINERS)
            if is_within and not (is_wrapper and child.children):
                found.append(child)
            else:
                found += calls_between(child, start, stop)
    return found


def find_final_norm(root: ModuleCall, after: int) -> ModuleCall | None:
    """Returns the first module with parameters after an event, if it keeps its input's shape and only scales it."""
    for call in root.walk():
        if call.start > after and has_parameters(call) and not _is_composite(call):
            only_scales = all(each.ndim == 1 for each in call.module.parameters())
            return call if only_scales and call.shapes[0] == call.shapes[1] else None
    return None
