"""Finds out whether a step gives the same values when it is repeated."""

import pickle
from dataclasses import replace

from torch import Tensor

from nbpkg.model_check.precision.hooks import Site
from nbpkg.model_check.precision.recording import Differences, Recording, converted_like, rerun
from nbpkg.model_check.precision.replay import TensorsByKey
from nbpkg.model_check.precision.rule import Outcome, fails_on_any_rank
from nbpkg.model_check.precision.runs import CheckedStep
from nbpkg.runtime import rng
from nbpkg.step.reachable import reachable

_EXTRA_RUNS = 2  # before a failure is reported, since two runs may agree by luck


class DeterminismCheck:
    """Repeats the recorded step, since a difference proves no fault in a model that is not deterministic.

    It does so `runs` times at first, and more often if a module fails. `source` is as in `record_step`.
    """

    def __init__(
        self, step: CheckedStep, recording: Recording, source: Recording | None = None, runs: int = 1
    ) -> None:
        self.step, self.recording, self.source = step, recording, source
        self.runs: list[Differences] = []
        self._has_unseeded_rng = False
        before = self._generator_states()
        for _ in range(runs):
            self._repeat()
        self._has_unseeded_rng |= self._generator_states() != before

    def review(self, outcomes: list[Outcome]) -> str | None:
        """Returns why the model is not deterministic, if it is not, and then makes its failures inconclusive."""
        for _ in range(_EXTRA_RUNS if fails_on_any_rank(outcomes) else 0):
            self._repeat()
        cause = self._cause(outcomes)
        for outcome in outcomes:
            if cause and outcome.status in ("fail", "inconclusive"):
                outcome.mark("inconclusive", "the model is not deterministic", "not_deterministic")
        return cause

    def _repeat(self) -> None:
        recording, source = self.recording, self.source

        def substitute(site: Site, recorded: Tensor, own: Tensor) -> Tensor:
            return converted_like(source.values.get(site), own) if source else recorded.to(own, copy=True)

        if source:
            self.runs.append(rerun(self.step, recording, substitute, source.replay(recording.dtype)))
        else:  # its RNG outputs are recorded anew, to be compared
            replay = replace(recording.replay(), rng_outputs={}, replays_rng=False)
            self.runs.append(rerun(self.step, recording, substitute, replay))
            self._has_unseeded_rng |= not _equal(recording.rng_outputs, replay.rng_outputs)

    def _cause(self, outcomes: list[Outcome]) -> str | None:
        if self._has_unseeded_rng:
            return "it uses an RNG of its own, which the seed does not reach"
        for run in self.runs:
            if site := _first_difference(outcomes, self.recording, run):
                where = f"the {site.direction} of {site.module or 'the model'}"
                return f"two runs from the same seed differ in {where}"
        return None

    def _generator_states(self) -> list[bytes]:
        """Returns the states of the generators that the model and the loss hold, in a form that can be compared."""
        states = map(rng.get_state, reachable([self.step.model, self.step.objective.loss]).generators)
        return [pickle.dumps(state.tolist() if isinstance(state, Tensor) else state) for state in states]


def _first_difference(outcomes: list[Outcome], recording: Recording, run: Differences) -> Site | None:
    """Returns where a repeated run first differs from the recording by more than the tolerance."""
    for outcome in outcomes:
        if outcome.site in recording.values and outcome.site not in run:
            return outcome.site
        if outcome.site in run and run[outcome.site].error > outcome.allowed * outcome.scale:
            return outcome.site
    return next((site for site in run if site not in recording.values), None)


def _equal(one: TensorsByKey, other: TensorsByKey) -> bool:
    if one.keys() != other.keys():
        return False
    pairs = (pair for key in one for pair in zip(one[key], other[key], strict=True))
    return all(bool(((a == b) | a.isnan()).all()) for a, b in pairs)
