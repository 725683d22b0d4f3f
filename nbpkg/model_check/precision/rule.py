"""Gives each recorded tensor a status, by the pass rule of docs/precision.md and a check of determinism."""

import math
import pickle
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from nbpkg.model_check.precision.difference import MARGIN, DType, coarsest, dense_real, rounding_error
from nbpkg.model_check.precision.hooks import OUTSIDE, Site
from nbpkg.model_check.precision.recording import Differences, Recording, converted_like, rerun
from nbpkg.model_check.precision.replay import TensorsByKey
from nbpkg.runtime import ranks, rng
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import is_inexact, smallest_subnormal
from nbpkg.runtime.private import unobserved
from nbpkg.step.reachable import reachable
from nbpkg.step.step import Step

_WRONG = "its error is larger than rounding can explain"
_DIFFERS = "it differs from the recording by more than the two dtypes explain"
_MIN_FOR_SCALE_ERROR = 8  # elements; in fewer, noise can look like a constant factor
_FLOAT64_RESIDUE = 1e-10  # the most that float64 leaves of a sum that is mathematically zero
_EXTRA_RUNS = 2  # before a failure is reported, since two runs may agree by luck


@dataclass
class RoundedBuffer:
    """A buffer that the step under test holds in half precision."""

    name: str
    dtype: torch.dtype
    has_original: bool  # whether the reference has its value from before the cast
    effect: float = 0.0  # the largest relative change that its rounding makes in any tensor


@dataclass
class Reference:
    """What a recording is judged against: a run in float64, or a recording from another machine."""

    differences: Differences = field(default_factory=dict)
    # How far each tensor moves when its module's inputs and weights are perturbed by one rounding.
    sensitivity: dict[Site, float] = field(default_factory=dict)
    rounded_buffers: dict[str, RoundedBuffer] = field(default_factory=dict)  # by module
    dtypes: dict[tuple[str, str], DType] = field(default_factory=dict)  # only if it is a recording


@dataclass
class Outcome:
    """The judgement of one tensor. `error` and `allowed` are relative to `scale`."""

    site: Site
    dtype: DType
    status: str = "pass"
    reason: str = ""
    code: str = ""  # what `reason` says, where the status alone does not
    error: float = math.nan
    allowed: float = math.nan
    scale: float = 1.0

    def mark(self, status: str, reason: str, code: str | None = None) -> None:
        self.status, self.reason, self.code = status, reason, code or self.code

    def row(self) -> dict[str, Any]:
        """Returns the cells of its row in `Precision.table`, and its `code`."""
        ratio = self.error / self.allowed if self.allowed > 0 else self.error
        return self.site._asdict() | vars(self) | {"ratio": ratio, "dtype": dtype_name(self.dtype)}


def fails_on_any_rank(outcomes: list[Outcome]) -> bool:
    """Returns the same on every rank, so that all of them make the same further runs."""
    return any(ranks.all_gather(any(outcome.status == "fail" for outcome in outcomes)))


@unobserved()
def judge(recording: Recording, reference: Reference) -> list[Outcome]:
    """Returns an outcome for each tensor, in the order of the step, and then for each missing gradient."""
    rule, outcomes, after_nan = _Rule(recording, reference), [], False
    for site, value in recording.values.items():
        dtype, found = recording.dtype(site.module, site.direction), reference.differences.get(site)
        finite = _is_finite(value)
        if site.module == OUTSIDE or (found is None and site.direction == "backward" and not value.any()):
            pass
        elif after_nan and (found is None or not found.finite):
            outcomes.append(Outcome(site, dtype, "unchecked", "it was given NaN or inf", "given_nan"))
        elif not finite:
            outcomes.append(Outcome(site, dtype, "nan", "it gives NaN or inf", error=math.inf))
        elif found is None:
            outcomes.append(Outcome(site, dtype, "unchecked", "the reference does not compute this tensor"))
        elif not found.finite:
            outcomes.append(Outcome(site, dtype, "unchecked", "the reference gives NaN or inf"))
        else:
            outcomes.append(rule.apply(site))
        after_nan = after_nan or not finite
    for site, found in reference.differences.items():
        if site not in recording.values and found.norm > 0 and (outcome := rule.apply(site)).status != "pass":
            outcome.mark("fail", "it gives no gradient, where the reference gives one", "missing_gradient")
            outcomes.append(outcome)
    for outcome in outcomes:
        if outcome.site.direction == "forward" and outcome.site.module in reference.rounded_buffers:
            _check_rounded_buffer(outcome, reference.rounded_buffers[outcome.site.module])
    return outcomes


def _check_rounded_buffer(outcome: Outcome, buffer: RoundedBuffer) -> None:
    """Marks a module's forward if casting its buffer to half precision changes the result."""
    cap, dtype = math.sqrt(rounding_error(buffer.dtype)), dtype_name(buffer.dtype)
    is_damaged = buffer.effect > cap and outcome.status == "pass"
    if buffer.has_original and (is_damaged or outcome.status == "fail"):
        outcome.mark("fail", f"{_WRONG}, with its buffer {buffer.name} cast to {dtype}", "rounded_buffer")
        if is_damaged:
            outcome.error, outcome.allowed = buffer.effect, cap
    elif is_damaged:
        reason = f"its buffer {buffer.name} was already in {dtype}, and one rounding of it changes the result"
        outcome.mark("inconclusive", reason, "rounded_buffer")
        outcome.allowed = max(outcome.allowed, buffer.effect)


def _smallest_subnormal(dtype: DType) -> float:
    return smallest_subnormal(FLOAT_TYPES.get(dtype, torch.float32) if isinstance(dtype, str) else dtype)


def _is_finite(value: torch.Tensor) -> bool:
    """Minus infinity counts as finite, since masks hold it."""
    return not is_inexact(value) or bool((dense_real(value).double() < math.inf).all())


class _Rule:
    """The tolerance of a finite tensor, and the status that follows from it."""

    def __init__(self, recording: Recording, reference: Reference) -> None:
        self.recording, self.reference = recording, reference
        self._largest_rms: dict[str, float] = defaultdict(float)  # of a module's gradients
        self._output_gradients: dict[str, list[torch.Tensor]] = defaultdict(list)
        for site, found in reference.differences.items():
            if site.direction == "backward" and found.norm < math.inf:
                rms = found.norm / math.sqrt(self._numel(site))
                self._largest_rms[site.module] = max(self._largest_rms[site.module], rms)
        for site, value in recording.values.items():
            if site.direction == "backward" and site.is_output:
                self._output_gradients[site.consumer].append(value)

    def apply(self, site: Site) -> Outcome:
        found, is_forward = self.reference.differences[site], site.direction == "forward"
        sides = [self.recording.dtype(site.module, site.direction)]
        if theirs := self.reference.dtypes.get((site.module, site.direction)):
            sides.append(theirs)
        dtype = coarsest(sides)
        both_sides = math.hypot(*map(rounding_error, sides)) / rounding_error(dtype)  # independent errors
        if (buffer := self.reference.rounded_buffers.get(site.module)) and buffer.has_original:
            dtype = coarsest([dtype, buffer.dtype])
        rounding, sensitivity = rounding_error(dtype), self.reference.sensitivity.get(site, math.inf)
        scale = self._scale(site, rounding)
        norm = scale if found.norm <= _FLOAT64_RESIDUE * scale else found.norm
        allowed = MARGIN * (rounding * norm + sensitivity) + self._row_sum_error(site, rounding)
        allowed *= both_sides
        if buffer:  # a rounded buffer may cost as much as a rounded weight
            allowed += MARGIN * rounding * scale
        if self._numel(site) == 1:  # a scalar's error does not average out
            allowed *= 3
        narrowest = max(sides, key=_smallest_subnormal) if theirs else dtype
        underflow = _smallest_subnormal(narrowest) * math.sqrt(self._numel(site))
        cap = math.sqrt(rounding) * scale  # a pass needs half of the dtype's digits

        outcome, limit = Outcome(site, dtype), min(allowed + underflow, cap)
        hidden_cast = self.recording.hidden_casts.get(site.module)
        if not found.error <= allowed + underflow or found.error == math.inf:
            limit = allowed + underflow
            outcome.mark("fail", _DIFFERS if theirs else _WRONG)
            if is_forward and (producers := self.recording.producers.get(site.module)):
                others = ", ".join(each or "the model" for each in producers[:3])
                outcome.reason += f", or the fault is in {others}, whose tensors reach it inside an object"
        elif hidden_cast and is_forward and found.error > 2 * rounding * norm + underflow:
            limit = 2 * rounding * norm + underflow
            reason = f"it casts to {dtype_name(hidden_cast)}, though its weights, inputs and autocast do not"
            outcome.mark("fail", reason, "hidden_cast")
        elif found.rounds_integers and is_forward:
            reason = "it rounds integers, such as positions or timesteps, and later modules may amplify that"
            outcome.mark("inconclusive", reason, "rounded_integers")
        elif found.error > cap:
            limit = allowed + underflow
            if found.error > allowed:
                outcome.mark("inconclusive", f"its values underflow {dtype_name(narrowest)}", "underflow")
            else:
                outcome.mark("inconclusive", "its error is large, yet rounding alone could cause it")
        outcome.scale = scale if 0 < scale < math.inf else 1
        outcome.error, outcome.allowed = found.error / outcome.scale, limit / outcome.scale
        return outcome

    def _numel(self, site: Site) -> int:
        value = self.recording.values.get(site, self.reference.differences[site].sketch)
        return self.recording.gradient_sizes.get(site, value.numel()) or 1

    def _scale(self, site: Site, rounding: float) -> float:
        """Returns the reference's norm. A gradient that cancels to zero takes that of its module's largest."""
        norm, sensitivity = self.reference.differences[site].norm, self.reference.sensitivity.get(site, 0)
        if site.direction == "forward":
            return norm
        largest, cap = self._largest_rms[site.module] * math.sqrt(self._numel(site)), math.sqrt(rounding)
        nearly_cancels = MARGIN * norm <= cap * largest and cap * norm <= sensitivity
        return largest if nearly_cancels or norm <= _FLOAT64_RESIDUE * largest else norm

    def _row_sum_error(self, site: Site, rounding: float) -> float:
        """torch's own kernels accumulate a bias's gradient in the dtype, and so round each partial sum."""
        if (site.module, site.tensor) not in self.recording.row_sums:
            return 0.0
        norm, allowed, factor = self.reference.differences[site].norm, 0.0, self._factor(site)
        for value in self._output_gradients[site.module]:
            if value.ndim and value.numel():
                rows = dense_real(value).double().nan_to_num(0, 0, 0).flatten(0, -2 if value.ndim > 1 else 0)
                # Those roundings are noise, except that a sum of terms of one sign stops growing.
                may_stall = 2 * rows.sum(0).norm() > rows.abs().sum(0).norm()
                if factor is None or (factor < 1 and may_stall):
                    partial_sums = max(norm * math.sqrt(len(rows)), float(rows.cumsum(0).norm()))
                    allowed = max(allowed, 2 * rounding * partial_sums)
        return allowed

    def _factor(self, site: Site) -> float | None:
        """Returns the constant factor by which a parameter's gradient is off, if that is most of its error."""
        exact, got = self.reference.differences[site].sketch, self.recording.values.get(site)
        if got is None or len(exact) < _MIN_FOR_SCALE_ERROR:
            return None
        factor = float(got @ exact / (exact @ exact))
        return factor if 4 * (got - factor * exact).norm() < (got - exact).norm() else None


class DeterminismCheck:
    """Repeats the recorded step, since a difference proves no fault in a model that is not deterministic.

    It does so once at first, and more often if a module fails. `source` is as in `record_step`.
    """

    def __init__(self, step: Step, recording: Recording, source: Recording | None = None) -> None:
        self.step, self.recording, self.source = step, recording, source
        self.runs: list[Differences] = []
        self._has_unseeded_rng = False
        before = self._generator_states()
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
