"""Gives each recorded tensor a status, by the rule under "Model checks" in docs/accuracy.md.

The rest of the step fails if a buffer's change is wrong by more than rounding and its dtype explain, if a recomputed
tensor differs from forward's by more than √u or has another dropout mask, or if a choice of `topk` or `argmax` differs
and is no near tie. If rounding decides over 1 in 16 choices, that is a warning, or a failure where a half-precision
buffer causes it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from nbpkg.model_check.precision.difference import (
    LARGE_ROW_ERROR,
    MARGIN,
    DType,
    coarsest,
    dense_real,
    rounding_error,
)
from nbpkg.model_check.precision.hooks import OUTSIDE, Site
from nbpkg.model_check.precision.recording import Differences, Recording
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import is_inexact, smallest_subnormal, unit_roundoff
from nbpkg.runtime.private import unobserved

ONE_SIDED = "one_sided"  # the code of a tensor that only one side computes
_WRONG = "its error is larger than rounding can explain"
_DIFFERS = "it differs from the recording by more than the two dtypes explain"
_MIN_FOR_SCALE_ERROR = 8  # elements; in fewer, noise can look like a constant factor
_FLOAT64_RESIDUE = 1e-10  # the most that float64 leaves of a sum that is mathematically zero


@dataclass
class RoundedBuffer:
    """A buffer that the step under test holds in half precision."""

    name: str
    dtype: torch.dtype
    has_original: bool  # whether the reference has its value from before the cast
    effect: float = 0.0  # the largest relative change that its rounding makes in any tensor
    changed_choices: float = 0.0  # the share of a router's choices that it changes, if that is large


@dataclass
class Reference:
    """What a recording is judged against: a run in float64, or a recording from another machine."""

    differences: Differences = field(default_factory=dict)
    # How far each tensor moves when its module's inputs and weights are perturbed by one rounding.
    sensitivity: dict[Site, float] = field(default_factory=dict)
    rounded_buffers: dict[str, RoundedBuffer] = field(default_factory=dict)  # by module
    side: Recording = field(
        default_factory=lambda: Recording([], {})
    )  # only a real recording has values and dtypes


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
    row_errors: Tensor | None = None  # as in `Difference`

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
    for position, (site, value) in enumerate(recording.values.items()):
        outcomes += _faults_at(position, recording)
        dtype, found = recording.dtype(site.module, site.direction), reference.differences.get(site)
        finite = is_finite(value)
        if site.module == OUTSIDE or (found is None and site.direction == "backward" and not value.any()):
            pass
        elif site.is_buffer:  # it has a row only if it is wrong
            if found and found.finite and not after_nan and (outcome := rule.apply(site)).status != "pass":
                if outcome.status == "fail":
                    outcome.mark(
                        "fail", f"it updates its buffer {site.tensor} to other values", "buffer_update"
                    )
                outcomes.append(outcome)
        elif after_nan and (found is None or not found.finite):
            outcomes.append(Outcome(site, dtype, "unchecked", "it was given NaN or inf", "given_nan"))
        elif not finite:
            code = "nan" if found and found.finite else "nan_in_reference" if found else ""
            outcomes.append(Outcome(site, dtype, "nan", "it gives NaN or inf", code, math.inf))
        elif found is None:
            reason = "the reference does not compute this tensor"
            outcomes.append(Outcome(site, dtype, "unchecked", reason, ONE_SIDED))
        elif not found.finite:
            outcomes.append(Outcome(site, dtype, "unchecked", "the reference gives NaN or inf"))
        else:
            outcomes.append(rule.apply(site))
        after_nan = after_nan or not (finite or site.is_buffer)
    outcomes += _faults_at(len(recording.values), recording)
    for site, found in reference.differences.items():
        if site not in recording.values and found.norm > 0 and (outcome := rule.apply(site)).status != "pass":
            outcome.mark("fail", "it gives no gradient, where the reference gives one", "missing_gradient")
            outcomes.append(outcome)
    for outcome in outcomes:
        site = outcome.site
        if site.direction == "forward" and site.is_boundary and site.module in reference.rounded_buffers:
            _check_rounded_buffer(outcome, reference.rounded_buffers[site.module])
    return outcomes


def _faults_at(position: int, recording: Recording) -> list[Outcome]:
    return [
        Outcome(site, recording.dtype(site.module, site.direction), "fail", reason, code, math.inf)
        for at, site, code, reason in recording.faults
        if at == position
    ]


def _check_rounded_buffer(outcome: Outcome, buffer: RoundedBuffer) -> None:
    """Marks a module's forward if casting its buffer to half precision changes the result."""
    cap, dtype = math.sqrt(rounding_error(buffer.dtype)), dtype_name(buffer.dtype)
    is_damaged = buffer.effect > cap and outcome.status == "pass"
    if buffer.changed_choices:
        share = f"{buffer.changed_choices:.0%}"
        reason = f"with its buffer {buffer.name} in {dtype}, rounding decides {share} of its choices"
        outcome.mark("fail" if buffer.has_original else "inconclusive", reason, "rounded_buffer")
        outcome.error, outcome.allowed, outcome.row_errors = buffer.changed_choices, math.nan, None
    elif buffer.has_original and (is_damaged or outcome.status == "fail"):
        outcome.mark("fail", f"{_WRONG}, with its buffer {buffer.name} cast to {dtype}", "rounded_buffer")
        if is_damaged:
            outcome.error, outcome.allowed, outcome.row_errors = buffer.effect, cap, None
    elif is_damaged:
        reason = f"its buffer {buffer.name} was already in {dtype}, and one rounding of it changes the result"
        outcome.mark("inconclusive", reason, "rounded_buffer")
        outcome.allowed = max(outcome.allowed, buffer.effect)


def _smallest_subnormal(dtype: DType) -> float:
    return smallest_subnormal(FLOAT_TYPES.get(dtype, torch.float32) if isinstance(dtype, str) else dtype)


def is_finite(value: torch.Tensor) -> bool:
    """Minus infinity counts as finite, since masks hold it."""
    return not is_inexact(value) or bool((dense_real(value).double() < math.inf).all())


class _Rule:
    """The tolerance of a finite tensor, and the status that follows from it."""

    def __init__(self, recording: Recording, reference: Reference) -> None:
        self.recording, self.reference = recording, reference
        self._largest_rms: dict[str, float] = defaultdict(float)  # of a module's gradients
        self._output_gradients: dict[str, list[Site]] = defaultdict(list)
        for site, found in reference.differences.items():
            if site.direction == "backward" and found.norm < math.inf:
                rms = found.norm / math.sqrt(self._numel(site))
                self._largest_rms[site.module] = max(self._largest_rms[site.module], rms)
        for site in recording.values:
            if site.direction == "backward" and site.is_output:
                self._output_gradients[site.consumer].append(site)

    def apply(self, site: Site) -> Outcome:
        found, is_forward = self.reference.differences[site], site.direction == "forward"
        sides = [self.recording.dtype(site.module, site.direction)]
        if theirs := self.reference.side.dtypes.get((site.module, site.direction)):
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
        if site.is_buffer:
            allowed, cap = allowed + self._buffer_rounding(site), math.inf

        outcome, limit = Outcome(site, dtype, row_errors=found.row_errors), min(allowed + underflow, cap)
        hidden_cast = self.recording.hidden_casts.get(site.module)
        if allowed > scale / 2:  # rounding is no longer a small perturbation, so that estimate is rough
            allowed *= 2
        if not found.error <= allowed + underflow or found.error == math.inf:
            limit = allowed + underflow
            outcome.mark("fail", _DIFFERS if theirs else _WRONG)
            if is_forward and (producers := self.recording.producers.get(site.module)):
                others = ", ".join(each or "the model" for each in producers[:3])
                outcome.reason += f", or the fault is in {others}, whose tensors reach it inside an object"
        elif (
            hidden_cast and is_forward and site.is_boundary and found.error > 2 * rounding * norm + underflow
        ):
            limit = 2 * rounding * norm + underflow
            reason = f"it casts to {dtype_name(hidden_cast)}, though its weights, inputs and autocast do not"
            outcome.mark("fail", reason, "hidden_cast")
            outcome.row_errors = None
        elif found.rounds_integers and is_forward:
            reason = "it rounds integers, such as positions or timesteps, and later modules may amplify that"
            outcome.mark("inconclusive", reason, "rounded_integers")
        elif found.error > cap:
            limit = allowed + underflow
            if found.error > allowed:
                outcome.mark("inconclusive", f"its values underflow {dtype_name(narrowest)}", "underflow")
            else:
                outcome.mark("inconclusive", "its error is large, yet rounding alone could cause it")
        elif is_forward and self._has_wrong_row(site, sensitivity):
            reason = (
                "a few of its output's vectors, such as one token's, are far off, though the whole is not"
            )
            outcome.mark("inconclusive", reason, "wrong_row")
        elif site.is_buffer and found.norm > MARGIN * sensitivity and not self.recording.values[site].any():
            outcome.mark(
                "inconclusive", f"its buffer {site.tensor} does not change in this dtype", "stuck_buffer"
            )
        outcome.scale = scale if 0 < scale < math.inf else 1
        outcome.error, outcome.allowed = found.error / outcome.scale, limit / outcome.scale
        return outcome

    def _has_wrong_row(self, site: Site, sensitivity: float) -> bool:
        found = self.reference.differences[site]
        if found.row_errors is None or site.key[3][-1] < _MIN_FOR_SCALE_ERROR or found.error <= sensitivity:
            return False
        return bool(found.row_errors.max() > LARGE_ROW_ERROR)

    def _numel(self, site: Site) -> int:
        if site.is_boundary:
            return math.prod(site.key[3]) or 1
        return self.recording.gradient_sizes.get(site, self.reference.differences[site].sketch.numel()) or 1

    def _buffer_rounding(self, site: Site) -> float:
        """Returns the error that storing a buffer adds to its change."""
        name, change = site.key[0], self.reference.differences[site].norm
        if name not in self.recording.buffer_norms:  # it holds integers
            return 0
        dtypes = [
            side.weight_dtypes.get(name, torch.float32) for side in (self.recording, self.reference.side)
        ]
        return 2 * unit_roundoff(coarsest(dtypes)) * (self.recording.buffer_norms[name] + change)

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
        for value in (self.recording.values[each] for each in self._output_gradients[site.module]):
            if value.ndim and value.numel():
                rows = dense_real(value).double().nan_to_num(0, 0, 0).flatten(0, -2 if value.ndim > 1 else 0)
                # Those roundings are noise, except that in a long sum of one sign, the terms round up and then vanish.
                may_be_biased = 2 * rows.sum(0).norm() > rows.abs().sum(0).norm()
                if factor is None or (may_be_biased and (factor < 1 or len(rows) * rounding > 0.5)):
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
