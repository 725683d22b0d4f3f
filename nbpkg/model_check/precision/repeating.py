"""Telling whether a model takes the same step twice. If it does not, a difference proves no fault."""

import pickle
import random
from typing import Any

import torch
from torch import Tensor

from nbpkg.model_check.precision.choices import Draws, Tape
from nbpkg.model_check.precision.following import Follower, Measures
from nbpkg.model_check.precision.judging import Outcome
from nbpkg.model_check.precision.recording import Recording, Trial, fed
from nbpkg.model_check.precision.taps import Place, Taps
from nbpkg.model_check.precision.widening import FillingGaps
from nbpkg.runtime import ranks
from nbpkg.step.reach import reach

_MORE_TRIES = 2  # before a module is blamed, since two runs may agree by luck


class Repeats:
    """Further runs of the step under test. The first is made at once, straight after the recording."""

    def __init__(self, trial: Trial, recording: Recording, lead: Recording | None = None) -> None:
        self.trial, self.recording, self.lead = trial, recording, lead
        before = _generator_states(trial)
        self._runs = [repeat(trial, recording, lead)]
        self._generator_moves = _generator_states(trial) != before

    def review(self, outcomes: list[Outcome]) -> str | None:
        """Returns how the model strays from itself, if it does, and then takes back the blame in `outcomes`."""
        if blames_anywhere(outcomes):
            self._runs += [repeat(self.trial, self.recording, self.lead) for _ in range(_MORE_TRIES)]
        how = self._how(outcomes)
        for outcome in outcomes:
            if how and outcome.status in ("fail", "inconclusive"):
                outcome.status, outcome.reason = "inconclusive", "the model is not deterministic"
                outcome.code = "not_deterministic"
        return how

    def _how(self, outcomes: list[Outcome]) -> str | None:
        if self._generator_moves or not all(_agree(self.recording.draws, draws) for _, draws in self._runs):
            return "it draws from a generator of its own, which a seed does not reach"
        for measures, _ in self._runs:
            if place := _first_to_differ(outcomes, self.recording, measures):
                return f"two runs from the same seed differ in the {place.direction} of {place.module or 'the model'}"
        return None


def blames_anywhere(outcomes: list[Outcome]) -> bool:
    """Returns whether any rank has a failure, so that all of them take the same further steps."""
    return any(ranks.gather(any(outcome.status == "fail" for outcome in outcomes)))


def repeat(trial: Trial, recording: Recording, lead: Recording | None = None) -> tuple[Measures, Tape]:
    """Runs the step under test again. Returns how it differs from the recording, and what it drew."""

    def give(place: Place, recorded: Tensor, own: Tensor) -> Tensor:
        return fed(lead.values.get(place), own) if lead else recorded.to(own, copy=True)

    def tie(module: str) -> float:
        return max(side.tie(module) for side in (recording, lead or recording))

    follower = Follower(recording, give)
    taps, batch = Taps(trial.session.model, recording.paths, follower), trial.batch.converted(torch.clone)
    with trial.rewound(), FillingGaps(), Draws(taps, lead.draws if lead else None) as draws:
        trial.step(taps, batch, (lead or recording).picks, tie)
    return follower.finish(), draws.tape


def _first_to_differ(outcomes: list[Outcome], recording: Recording, again: Measures) -> Place | None:
    """Returns where a second run of the step first strays from the recording by more than is allowed."""
    for outcome in outcomes:
        if outcome.place in recording.values and outcome.place not in again:
            return outcome.place
        if outcome.place in again and again[outcome.place].gap > outcome.allowed * outcome.scale:
            return outcome.place
    return next((place for place in again if place not in recording.values), None)


def _agree(one: Tape, other: Tape) -> bool:
    if one.keys() != other.keys():
        return False
    pairs = [pair for serial in one for pair in zip(one[serial], other[serial], strict=True)]
    return all(bool(((a == b) | a.isnan()).all()) for a, b in pairs)


def _generator_states(trial: Trial) -> list[Any]:
    """Returns the states of the generators that the model and the loss hold."""
    return [_state(generator) for generator in reach([trial.session.model, trial.objective.loss]).generators]


def _state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)
