"""Blocks, however they were found."""

import html
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from nbpkg.errors import Error, suggest
from nbpkg.results import display
from nbpkg.results.verdict import Finding, Verdict
from nbpkg.step.batch import Batch
from nbpkg.step.session import running_on
from nbpkg.step.step import Mark, Step
from nbpkg.step.tensors import device_of

OTHER = "other"  # the row for whatever no block owns


class UnknownBlock(Error, KeyError):
    __str__ = Error.__str__


class Block(ABC):
    """A callable part of a model."""

    name: str
    source: str

    @abstractmethod
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def __repr__(self) -> str:
        return f"<Block {self.name!r}>"

    def _repr_html_(self) -> str:
        return display.code(self.source)


@dataclass(frozen=True)
class Part:
    """A stretch of the step that is measured as one. A block has one or more."""

    label: str  # as the chain marks it
    block: str
    count: int
    parameters: dict[str, int]  # the size of each that it owns


def claim(modules: list[nn.Module], unowned: dict[int, tuple[str, int]]) -> dict[str, int]:
    """Takes the modules' parameters out of `unowned`, so that a shared one goes to its first owner."""
    return dict(unowned.pop(id(p)) for module in modules for p in module.parameters() if id(p) in unowned)


def all_parameters(model: nn.Module) -> dict[int, tuple[str, int]]:
    return {id(parameter): (name, parameter.numel()) for name, parameter in model.named_parameters()}


class Blocks(Mapping[str, Block], ABC):
    """A model's blocks by name, in order, proven to reproduce it on one batch."""

    in_place = False  # whether the chain is the model's own call, with marks between its blocks
    parts: list[Part]
    proof: str  # how closely the chain agrees with the model
    cold_ms: dict[Hashable, float]  # the very first step, by part and direction
    findings: list[Finding]  # on what the proof does not cover
    _blocks: Mapping[str, Block]

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._model, self._batch = model, batch

    @property
    def names(self) -> list[str]:
        """The blocks' names, in the order in which they run."""
        return list(self)

    def run(self) -> Any:
        """Chains the blocks on the batch that they were proven on, and returns what the last gives."""
        with running_on(self._model, device_of(self._model)):
            return self.chain(self._batch, lambda _: None)

    @abstractmethod
    def observe(self, batch: Batch, mark: Mark) -> Any:
        """Runs the uncut model, and learns from it what the chain needs to know."""

    def label_of(self, mark: str) -> str:
        """Returns the part to which a mark made by `observe` belongs."""
        return mark

    def forget(self) -> None:
        """Lets go of what was kept only for the proof."""

    @abstractmethod
    def chain(self, batch: Batch, mark: Mark) -> Any:
        """Runs the blocks in order, marking each part as it starts."""

    def first_fault(self, step: Step) -> str | None:
        """Returns where the chain's forward pass first leaves the model's, if that can be told."""
        return None

    def __getitem__(self, name: str) -> Block:
        if name not in self._blocks:
            raise UnknownBlock(f"There is no block {name!r}. {suggest(name, self)}")
        return self._blocks[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    def __repr__(self) -> str:
        return f"{len(self)} blocks that reproduce the model: {', '.join(self)}"

    def _repr_html_(self) -> str:
        proof = Finding("proof", "note", f"Checked on {device_of(self._model)}: {self.proof}.")
        sources = [display.folded(html.escape(name), block._repr_html_()) for name, block in self.items()]
        headline = f"{len(self)} blocks reproduce the model's loss and every gradient."
        return display.card(Verdict(headline, [proof, *self.findings]), sources)
