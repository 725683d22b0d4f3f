"""Blocks found without adapters: segments of the model's own forward pass, split at module boundaries."""

import inspect
import linecache
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from nbpkg.extraction.blocks import OTHER, Block, Blocks, Part, assign_parameters
from nbpkg.extraction.call_tree import (
    Boundary,
    CallTree,
    ModuleCall,
    calls_between,
    find_final_norm,
    find_layers,
    has_parameters,
)
from nbpkg.runtime.dispatch import map_tensors, tensors_in
from nbpkg.step.batch import Batch
from nbpkg.step.calls import intercepted
from nbpkg.step.session import running_on
from nbpkg.step.step import Mark
from nbpkg.step.tensors import device_of


class _Segment(NamedTuple):
    """The events from `start` up to `stop`. Segments cover the forward pass without gaps."""

    start: int
    stop: int
    label: str
    block: str
    layer: ModuleCall | None = None


class DiscoveredBlocks(Blocks):
    """The blocks of a model that has no adapters."""

    runs_original = True

    def observe(self, batch: Batch, mark: Mark) -> Any:
        tree = CallTree(self._model)
        output = tree.record(batch, mark)
        segments = _split(tree)
        self._labels = [each.label for each in segments for _ in range(each.start, each.stop)]  # by event
        self._boundaries = {tree.events[each.start].boundary: each.label for each in segments[1:]}
        self.parts = assign_parameters(self._model, (_part(tree, each) for each in segments), OTHER)
        classes: dict[str, list[type]] = {part.block: [] for part in self.parts}
        for segment in segments:
            classes[segment.block] += [type(call.module) for call in _main_calls(tree.root, segment)]
        self._blocks = {name: _DiscoveredBlock(name, each, self) for name, each in classes.items()}
        return output

    def label_of(self, mark: str) -> str:
        return self._labels[int(mark)]

    def chain(
        self, batch: Batch, mark: Callable[[str], Any], edit: Callable[[Any], Any] = lambda x: x
    ) -> Any:
        """Runs the model. After each mark, the value that enters the new part goes through `edit`."""
        counts: Counter[str] = Counter()

        def cross(boundary: Boundary, value: Any) -> Any:
            if boundary not in self._boundaries:
                return value
            mark(self._boundaries[boundary])
            return edit(value)

        def hook(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            counts[path] += 1
            args, kwargs = cross(Boundary(path, counts[path], is_entry=True), (args, kwargs))
            return cross(Boundary(path, counts[path], is_entry=False), run(*args, **kwargs))

        modules = {each.path: self._model.get_submodule(each.path) for each in self._boundaries}
        with intercepted(modules, hook):
            mark(self._labels[0])
            return Batch(*edit((batch.args, batch.kwargs))).call(self._model)


class _BlockEnded(BaseException):
    """Aborts the forward pass at the end of a block."""


class _DiscoveredBlock(Block):
    def __init__(self, name: str, classes: list[type], blocks: DiscoveredBlocks) -> None:
        self.name, self._blocks = name, blocks
        sources = map(_forward_source, dict.fromkeys(classes))
        self.source = "\n".join(sources) or "# Parameters that this call of the model never uses.\n"

    def __call__(self, hidden: torch.Tensor | None = None, /, **inputs: Any) -> Any:
        """Returns this block's output tensor, or for the last block the model's output.

        The model runs up to there on its batch, updated with `inputs`, so it builds masks and position
        embeddings as usual. `hidden` replaces the tensor that enters the block.
        """
        blocks, model = self._blocks, self._blocks._model
        own = [part.label for part in blocks.parts if part.block == self.name]
        entered: list[str] = []

        def edit(value: Any) -> Any:
            *earlier, label = entered
            first = next(iter(tensors_in(value)), None)
            if earlier[-1:] == own[-1:]:
                raise _BlockEnded(first)
            if hidden is not None and label in own and set(own).isdisjoint(earlier):
                return map_tensors(lambda tensor: hidden if tensor is first else tensor, value)
            return value

        try:
            with running_on(model, device_of(model)):
                return blocks.chain(blocks._batch.with_arguments(model, inputs), entered.append, edit)
        except _BlockEnded as ended:
            return ended.args[0]


def _forward_source(cls: Any) -> str:
    function = inspect.unwrap(cls.forward)
    with suppress(OSError, TypeError):
        linecache.checkcache(inspect.getfile(function))
        return f"# {cls.__name__}\n{textwrap.dedent(inspect.getsource(function))}"
    return f"# The source of {cls.__name__}.forward is not available.\n"


def _main_calls(root: ModuleCall, segment: _Segment) -> list[ModuleCall]:
    """Returns a segment's layer, else its modules with parameters, else the module whose own code it is."""
    if segment.layer:
        return [segment.layer]
    inside = list(filter(has_parameters, calls_between(root, segment.start, segment.stop)))
    return inside or [call for call in root.walk() if call.start <= segment.start < call.stop][-1:]


def _part(tree: CallTree, segment: _Segment) -> tuple[Part, Iterable[int]]:
    """Returns a segment's part, and the ids of the parameters that it uses."""
    used = list(map(id, segment.layer.module.parameters())) if segment.layer else []
    used += [key for event in tree.events[segment.start : segment.stop] for key in event.parameters]
    return Part(segment.label, segment.block, 0 if segment.block == OTHER else 1), used


def _split(tree: CallTree) -> list[_Segment]:
    root = tree.root
    if layers := find_layers(root):
        gaps = [calls_between(root, a.stop, b.start) for a, b in pairwise(layers) if b.start > a.stop + 1]
        layers += [call for gap in gaps for call in gap if has_parameters(call)]
        layers.sort(key=lambda call: call.start)
        first, norm, last = "embedding", find_final_norm(root, layers[-1].stop), "head"
    elif layers := calls_between(root, 0, root.stop):
        first, norm, last = OTHER, None, "loss"
    else:
        return [_Segment(0, root.stop, "model", "model", root)]

    names, counts = _block_names(layers), Counter[str]()
    segments: list[_Segment] = []
    reached = 0
    for layer in layers:
        name = OTHER if segments else first
        if name == "embedding" or any(event.has_compute for event in tree.events[reached : layer.start]):
            segments.append(_Segment(reached, layer.start, name, name))
        elif segments:  # nothing ran since the last layer, which takes the gap
            segments[-1] = segments[-1]._replace(stop=layer.start)
        counts[layer.path] += 1
        label = f"{layer.path} (call {counts[layer.path]})"
        segments.append(_Segment(layer.start if segments else 0, layer.stop, label, names[layer], layer))
        reached = layer.stop
    if norm:
        segments.append(_Segment(reached, norm.stop, "final_norm", "final_norm", norm))
    return [*segments, _Segment(segments[-1].stop, root.stop, last, last)]


def _block_names(layers: list[ModuleCall]) -> dict[ModuleCall, str]:
    """Returns each layer's block. Layers share one if their path pattern, structure and shapes agree."""
    groups: dict[tuple[object, ...], list[ModuleCall]] = defaultdict(list)
    for layer in layers:
        classes = tuple((path, type(module)) for path, module in layer.module.named_modules())
        weights = tuple((name, each.shape) for name, each in layer.module.named_parameters())
        groups[layer.pattern, classes, weights, layer.shapes].append(layer)
    names, taken = dict[ModuleCall, str](), {"embedding", "final_norm", "head", "loss", OTHER}
    for members in groups.values():
        name = base = _group_name(members)
        while name in taken:
            name = f"{base} ({sum(each.startswith(base) for each in taken) + 1})"
        taken.add(name)
        names |= dict.fromkeys(members, name)
    return names


def _group_name(members: list[ModuleCall]) -> str:
    """Returns `layers` for a whole list, and `layers.1-3` for a part of one."""
    paths = list(dict.fromkeys(member.path for member in members))
    parent = paths[0].rpartition(".")[0]
    if parent and len(paths) > 1 and paths == [f"{parent}.{name}" for name in members[0].container._modules]:
        return parent
    pieces = []
    for column in zip(*(path.split(".") for path in paths), strict=True):
        seen = list(dict.fromkeys(column))
        is_range = seen[0].isdecimal() and seen == [str(int(seen[0]) + n) for n in range(len(seen))]
        listed = ",".join(seen if len(seen) < 5 else [*seen[:2], "…", seen[-1]])
        pieces.append(f"{seen[0]}-{seen[-1]}" if is_range and len(seen) > 1 else listed)
    name = ".".join(pieces)
    return f"{type(members[0].module).__name__} {name}" if name[0].isdecimal() else name
