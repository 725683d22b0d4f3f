"""The base classes of blocks, shared by adapters and discovery."""

import html
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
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


class Block:
    """A callable part of a model."""

    name: str
    source: str

    def __repr__(self) -> str:
        return f"<Block {self.name!r}>"

    def _repr_html_(self) -> str:
        return display.code(self.source)


@dataclass(frozen=True)
class Part:
    """The unit of measurement: a whole block, or one call of a layer in it."""

    label: str  # as `Blocks.chain` marks it
    block: str
    count: int
    parameters: dict[str, int] = field(default_factory=dict)  # the size of each that it owns


def assign_parameters(model: nn.Module, uses: Iterable[tuple[Part, Iterable[int]]], rest: str) -> list[Part]:
    """Returns the parts, given the ids of the parameters that each uses. A parameter belongs to its first user.

    Unused parameters go to a last part named `rest`.
    """
    unowned = {id(parameter): (name, parameter.numel()) for name, parameter in model.named_parameters()}
    parts: dict[str, Part] = {}
    for part, used in uses:
        owner = parts.setdefault(part.label, part)
        owner.parameters.update(unowned.pop(key) for key in used if key in unowned)
    if unowned:
        parts.setdefault(rest, Part(rest, rest, 0)).parameters.update(unowned.values())
    return sorted(parts.values(), key=lambda part: part.block == rest)


class Blocks(Mapping[str, Block], ABC):
    """A model's blocks by name, in order, checked to reproduce it on one batch."""

    runs_original = False  # whether `chain` is the model's own call, with marks between the blocks
    parts: list[Part]
    proof: str  # how closely the chain agrees with the model
    cold_ms: dict[Hashable, float]  # the very first step, by part and direction
    findings: list[Finding]  # what the equivalence check does not cover
    _blocks: Mapping[str, Block]

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self._model, self._batch = model, batch

    @property
    def names(self) -> list[str]:
        """The blocks' names, in the order in which they run."""
        return list(self)

    def run(self) -> Any:
        """Chains the blocks on the batch that they were checked on, and returns the last one's output."""
        with running_on(self._model, device_of(self._model)):
            return self.chain(self._batch, lambda _: None)

    @abstractmethod
    def observe(self, batch: Batch, mark: Mark) -> Any:
        """Runs the original model, and records what `chain` needs."""

    @abstractmethod
    def chain(self, batch: Batch, mark: Mark) -> Any:
        """Runs the blocks in order, marking each part as it starts."""

    def label_of(self, mark: str) -> str:
        """Returns the label of the part in which `observe` made a mark."""
        return mark

    def first_divergence(self, step: Step) -> str | None:
        """Describes where the chain's forward pass first diverges from the model's, if that is known."""
        return None

    def release(self) -> None:
        """Frees what only the equivalence check needed."""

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
