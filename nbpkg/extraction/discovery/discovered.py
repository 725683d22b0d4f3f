"""Blocks found with no adapter. Each is a stretch of the model's own call, between the edges of its layers."""

import inspect
import linecache
import textwrap
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from nbpkg.extraction.blocks import OTHER, Block, Blocks, Part, all_parameters
from nbpkg.extraction.discovery.calls import Call, CallTree, record_calls
from nbpkg.extraction.discovery.stacks import calls_between, has_parameters
from nbpkg.extraction.discovery.stretches import Stretch, divide
from nbpkg.runtime.private import tree_map_only
from nbpkg.step.batch import Batch
from nbpkg.step.calls import intercepted
from nbpkg.step.session import running_on
from nbpkg.step.step import Mark
from nbpkg.step.tensors import device_of, tensors_in


class Edge(NamedTuple):
    """The entry to one call of a module, or the exit from it."""

    path: str
    call: int  # counted from 1
    is_entry: bool


class DiscoveredBlocks(Blocks):
    """The blocks of a model that has no adapters. Their chain is the model's own call."""

    in_place = True

    def observe(self, batch: Batch, mark: Mark) -> Any:
        output, tree = record_calls(self._model, batch, mark)
        stretches = divide(tree, dict(self._model.named_modules()))
        self._first = stretches[0].label
        stops = [stretch.start for stretch in stretches[1:]] + [tree.root.stop]
        ticks = [range(stretch.start, stop) for stretch, stop in zip(stretches, stops, strict=True)]
        self._labels = {
            str(tick): each.label for each, span in zip(stretches, ticks, strict=True) for tick in span
        }
        self._edges = _edges(tree.root, {stretch.start: stretch.label for stretch in stretches})
        self.parts = _parts(self._model, tree, stretches, ticks)
        starts = {call.start: call for call in tree.root.walk()}
        sources: dict[str, dict[type, nn.Module]] = {part.block: {} for part in self.parts}
        for stretch, span in zip(stretches, ticks, strict=True):
            owners = [stretch.layer] if stretch.layer else _owners(tree, starts, span)
            sources[stretch.block] |= {type(call.module): call.module for call in owners}
        self._blocks = {
            name: _DiscoveredBlock(name, list(found.values()), self) for name, found in sources.items()
        }
        return output

    def label_of(self, mark: str) -> str:
        return self._labels[mark]

    def chain(self, batch: Batch, mark: Mark) -> Any:
        def at_edge(label: str, value: Any) -> Any:
            mark(label)
            return value

        return self.cross(batch, at_edge)

    def cross(self, batch: Batch, at_edge: Callable[[str, Any], Any]) -> Any:
        """Runs the model. What crosses into each part goes through `at_edge`, with that part's label."""
        seen: Counter[str] = Counter()

        def passed(edge: Edge, value: Any) -> Any:
            return at_edge(self._edges[edge], value) if edge in self._edges else value

        def around(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            seen[path] += 1
            args, kwargs = passed(Edge(path, seen[path], is_entry=True), (args, kwargs))
            return passed(Edge(path, seen[path], is_entry=False), run(*args, **kwargs))

        modules = {edge.path: self._model.get_submodule(edge.path) for edge in self._edges}
        with intercepted(modules, around):
            return Batch(*at_edge(self._first, (batch.args, batch.kwargs))).give_to(self._model)


class _BlockEnded(BaseException):
    """Leaves the model's call at the end of a block."""


class _DiscoveredBlock(Block):
    def __init__(self, name: str, modules: list[nn.Module], blocks: DiscoveredBlocks) -> None:
        self.name, self._blocks = name, blocks
        self.source = (
            "\n".join(map(_forward_source, modules))
            or "# Parameters that this call of the model never uses.\n"
        )

    def __call__(self, hidden: torch.Tensor | None = None, /, **inputs: Any) -> Any:
        """Returns the tensor that leaves this block, or from the last one the model's output.

        The model runs up to there on its batch, changed by `inputs`, which makes masks and position tables
        as it always does. `hidden` takes the place of the tensor that enters the block.
        """
        blocks, started = self._blocks, False
        own = [part.label for part in blocks.parts if part.block == self.name]
        reached = None

        def at_edge(label: str, value: Any) -> Any:
            nonlocal started, reached
            first = next(iter(tensors_in(value)), None)
            if reached == own[-1]:
                raise _BlockEnded(first)
            if label in own and not started and hidden is not None:
                value = tree_map_only(
                    torch.Tensor, lambda tensor: hidden if tensor is first else tensor, value
                )
            started, reached = started or label in own, label
            return value

        try:
            with running_on(blocks._model, device_of(blocks._model)):
                return blocks.cross(blocks._batch.changed(blocks._model, inputs), at_edge)
        except _BlockEnded as done:
            return done.args[0]


def _forward_source(module: nn.Module) -> str:
    function = inspect.unwrap(type(module).forward)
    with suppress(OSError, TypeError):
        linecache.checkcache(inspect.getfile(function))
        return f"# {type(module).__name__}\n{textwrap.dedent(inspect.getsource(function))}"
    return f"# The source of {type(module).__name__}.forward is not available.\n"


def _owners(tree: CallTree, starts: dict[int, Call], span: range) -> list[Call]:
    """Returns the modules with parameters that lie in a stretch, or if there are none, the one whose own code it is."""
    inside = list(filter(has_parameters, calls_between(tree.root, span.start, span.stop)))
    around = [call for call in starts.values() if call.start <= span.start < call.stop]
    return inside or around[-1:]


def _edges(root: Call, labels: dict[int, str]) -> dict[Edge, str]:
    edges, seen = {}, Counter[str]()
    for call in list(root.walk())[1:]:
        seen[call.path] += 1
        if call.start in labels:
            edges[Edge(call.path, seen[call.path], is_entry=True)] = labels[call.start]
        if call.stop in labels:
            edges[Edge(call.path, seen[call.path], is_entry=False)] = labels[call.stop]
    return edges


def _parts(model: nn.Module, tree: CallTree, stretches: list[Stretch], ticks: list[range]) -> list[Part]:
    """Returns the parts, with `other` last. A parameter belongs to the first stretch that uses it."""
    unowned, parts = all_parameters(model), dict[str, Part]()
    entered = {call.start: call.module for call in tree.root.walk() if call.path}
    for stretch, span in zip(stretches, ticks, strict=True):
        used = [id(each) for each in stretch.layer.module.parameters()] if stretch.layer else []
        for tick in span:
            used += tree.work[tick] or ()
            if tick in entered and not entered[tick]._modules:  # a fused kernel may hide its use from torch
                used += map(id, entered[tick].parameters())
        count = 0 if stretch.block == OTHER else 1
        part = parts.setdefault(stretch.label, Part(stretch.label, stretch.block, count, {}))
        part.parameters.update(unowned.pop(key) for key in used if key in unowned)
    if unowned:
        parts.setdefault(OTHER, Part(OTHER, OTHER, 0, {})).parameters.update(unowned.values())
    return sorted(parts.values(), key=lambda part: part.block == OTHER)
