"""A run's steps as a whole job took them: the ranks' shards, batches and losses put together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from nbpkg.monitoring.run_file import Key, RankStep, Reader, Statistics, rank_files
from nbpkg.runtime.files import PathLike

EPSILON = {
    "bfloat16": 2**-7,
    "float16": 2**-10,
}  # any other dtype counts as float32, in which samples are saved
FLOAT32_EPSILON = 2**-23


class Clipping(NamedTuple):
    factors: np.ndarray  # for each row of "gradient"; NaN if its elements were not scaled alike
    exceptions: list[str]  # the parameters whose gradients were not scaled by the usual factor


@dataclass
class JobStep:
    """One optimizer step on the ranks that have taken it."""

    number: int
    ranks: dict[int, RankStep]

    def __post_init__(self) -> None:
        self._merged: dict[str, Statistics] = {}
        self.first = next(iter(self.ranks.values()))

    def __getitem__(self, kind: str) -> Statistics:
        """Returns a row for each name. Shards and data-parallel batches add up, and replicas count once."""
        if len(self.ranks) == 1 and len(set(self.first[kind].names)) == len(self.first[kind].keys):
            return self.first[kind]
        if kind not in self._merged:
            self._merged[kind] = _merge(kind, [each[kind] for each in self.ranks.values()])
        return self._merged[kind]

    def values(self, name: str) -> list[Any]:
        return [each.values[name] for each in self.ranks.values()]

    @property
    def skipped(self) -> bool:
        return any(self.values("skipped"))

    @property
    def loss(self) -> float:
        """The mean over the ranks that have one."""
        losses = [loss for loss in self.values("loss") if loss is not None]
        return sum(losses) / len(losses) if losses else math.nan

    @cached_property
    def hyperparameters(self) -> dict[str, dict[str, Any]]:
        """The learning rate and the other settings of each parameter that the optimizer holds."""
        found: dict[str, dict[str, Any]] = {}
        for values in (each.values for each in self.ranks.values()):
            groups = [{"lr": lr, **group} for lr, group in zip(values["lrs"], values["groups"], strict=True)]
            found |= {name: groups[number] for name, number in values["group_of"].items()}
        return found

    @cached_property
    def clipping(self) -> Clipping:
        """What changed the gradients between backward and the update, as the sampled elements show."""
        after, before = self["gradient"], self["unclipped"]
        known = set(before.names)
        rows = [row for row, name in enumerate(after.names) if name in known]
        new, old = after.samples[rows], before.select([after.keys[row].name for row in rows]).samples
        factors, is_uneven = np.full(len(after.keys), np.nan), np.zeros(len(after.keys), bool)
        with np.errstate(all="ignore"):
            factors[rows] = (new * old).sum(1) / (old * old).sum(1)
            residual = np.abs(new - factors[rows, None] * old).max(1, initial=0)
            # float16 holds little of a gradient below 1e-5.
            is_uneven[rows] = residual > 0.02 * np.abs(new).max(1, initial=0) + 1e-6
        even = factors[np.isfinite(factors) & ~is_uneven]
        usual = float(np.median(even)) if len(even) else math.nan
        factors[np.isnan(factors)] = usual  # where all samples are zero
        is_changed = is_uneven | (np.abs(factors - usual) > 0.05 * usual)
        factors[is_uneven] = np.nan
        return Clipping(factors, [after.keys[row].name for row in np.flatnonzero(is_changed)])

    def gradient_norms(self) -> tuple[float, float]:
        """Returns the norm of the optimizer's gradients before and after clipping."""
        if any(self.values("has_unsampled_gradients")):
            return math.nan, math.nan
        gradient = self["gradient"]
        held = np.array([name in self.hyperparameters for name in gradient.names], bool)
        with np.errstate(all="ignore"):
            return math.hypot(*(gradient.norm / self.clipping.factors)[held]), math.hypot(
                *gradient.norm[held]
            )


def _merge(kind: str, parts: list[Statistics]) -> Statistics:
    is_activation = kind in ("forward", "backward")
    keys: dict[str, Key] = {}
    rows: dict[str, np.ndarray] = {}
    seen = set()
    for part in parts:
        for key, numel, norm, samples in zip(part.keys, part.numel, part.norm, part.samples, strict=True):
            if is_activation or (key.name, key.offset) not in seen:
                seen.add((key.name, key.offset))
                keys.setdefault(key.name, key)
                row = rows.setdefault(
                    key.name, np.concatenate([[0, norm if kind == "update" else 0], 0 * samples])
                )
                row[0] = row[0] + numel if is_activation else numel
                row[1] = max(row[1], norm) if kind == "update" else math.hypot(row[1], norm)
                row[2:] += samples
    array = np.array(list(rows.values())).reshape(len(rows), 2 + parts[0].samples.shape[1])
    return Statistics(list(keys.values()), array[:, 0], array[:, 1], array[:, 2:])


class JobReader:
    """Iterates over a run's steps, one in memory at a time."""

    def __init__(self, folder: PathLike) -> None:
        self.files = rank_files(folder)
        self.readers = {rank: Reader(files[0]) for rank, files in self.files.items()}

    def __iter__(self) -> Iterator[JobStep]:
        for number, steps in enumerate(zip_longest(*self.readers.values())):
            yield JobStep(
                number, {rank: step for rank, step in zip(self.readers, steps, strict=True) if step}
            )

    def is_complete(self, step: JobStep) -> bool:
        return len(step.ranks) == step.first.values["settings"]["ranks"]


def common(x: Statistics, y: Statistics) -> tuple[Statistics, Statistics]:
    """Returns the rows and the samples that both have."""
    known = set(y.names)
    names = [name for name in x.names if name in known]
    x, y, width = x.select(names), y.select(names), min(x.samples.shape[1], y.samples.shape[1])
    x.samples, y.samples = x.samples[:, :width], y.samples[:, :width]
    return x, y


def epsilons(statistics: Statistics) -> np.ndarray:
    return np.array([EPSILON.get(key.dtype, FLOAT32_EPSILON) for key in statistics.keys])
