"""Telling whether a model takes the same step twice. If it does not, a difference proves no fault."""

import pickle
import random
from typing import Any

import torch

from nbpkg.numerics.choices import Tape
from nbpkg.numerics.following import repeat
from nbpkg.numerics.judging import Finding, first_to_differ
from nbpkg.numerics.recording import Recording, Trial
from nbpkg.runtime import ranks
from nbpkg.stepping.reach import reach

_MORE_TRIES = 2  # before a module is blamed, since two runs may agree by luck


class Repeats:
    """Further runs of the step under test. The first is made at once, straight after the recording."""

    def __init__(self, trial: Trial, recording: Recording) -> None:
        self.trial, self.recording = trial, recording
        before = _generator_states(trial)
        self._runs = [repeat(trial, recording)]
        self._generator_moves = _generator_states(trial) != before

    def review(self, findings: list[Finding]) -> str | None:
        """Returns how the model strays from itself, if it does, and then takes back the blame in `findings`."""
        if any(ranks.gather(any(finding.status == "fail" for finding in findings))):
            self._runs += [repeat(self.trial, self.recording) for _ in range(_MORE_TRIES)]
        how = self._how(findings)
        for finding in findings:
            if how and finding.status in ("fail", "inconclusive"):
                finding.status, finding.reason = "inconclusive", "the model does not repeat itself"
        return how

    def _how(self, findings: list[Finding]) -> str | None:
        if self._generator_moves or not all(_agree(self.recording.draws, draws) for _, draws in self._runs):
            return "it draws from a generator of its own, which a seed does not reach"
        for measures, _ in self._runs:
            if place := first_to_differ(findings, self.recording, measures):
                return f"two runs from the same seed differ in the {place.direction} of {place.module or 'the model'}"
        return None


def _agree(one: Tape, other: Tape) -> bool:
    if one.keys() != other.keys():
        return False
    pairs = [pair for serial in one for pair in zip(one[serial], other[serial], strict=True)]
    return all(bool(((a == b) | a.isnan()).all()) for a, b in pairs)


def _generator_states(trial: Trial) -> list[Any]:
    """Returns the states of the generators that the model and the loss hold."""
    return [_state(generator) for generator in reach([trial.loan.model, trial.objective.loss]).generators]


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)
