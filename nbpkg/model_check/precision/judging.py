"""From a recording and its reference to a status for each tensor. docs/precision.md gives the rule."""

import math
from collections import defaultdict
from dataclasses import dataclass

import torch

from nbpkg.model_check.precision.dtypes import MARGIN, DType, coarsest, is_inexact, unit
from nbpkg.model_check.precision.recording import Recording
from nbpkg.model_check.precision.reference import Reference, Rounded
from nbpkg.model_check.precision.result import PrecisionRow
from nbpkg.model_check.precision.sketch import real
from nbpkg.model_check.precision.taps import OUTSIDE, Place, unobserved
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name

_WRONG = "its error is larger than rounding can explain"
_DIFFERS = "it differs from the recording by more than the two dtypes explain"
_FEWEST_FOR_A_FACTOR = 8  # elements; in fewer, noise can look like one
_FLOAT64_DUST = 1e-10  # what is left, at most, of a sum that is zero on paper


@dataclass
class Outcome:
    """What is known of one tensor. The error and the allowance are relative to `scale`."""

    place: Place
    dtype: DType
    status: str
    reason: str = ""
    error: float = math.nan
    allowed: float = math.nan
    scale: float = 1.0
    code: str = ""  # what `reason` says, where the status alone does not

    def row(self) -> PrecisionRow:
        return PrecisionRow(
            module=self.place.module,
            direction=self.place.direction,
            status=self.status,
            error=self.error,
            allowed=self.allowed,
            ratio=self.error / self.allowed if self.allowed > 0 else self.error,
            tensor=self.place.tensor,
            dtype=dtype_name(self.dtype),
            reason=self.reason,
            code=self.code,
        )


@unobserved()
def judge(recording: Recording, reference: Reference) -> list[Outcome]:
    """Returns an outcome for each tensor, in the order of the step, and then for each gradient that never came."""
    rule, outcomes, spoiled = _Rule(recording, reference), [], False
    for place, value in recording.values.items():
        dtype, exact = recording.dtype(place.module, place.direction), reference.exact.get(place)
        finite = _is_finite(value)
        if place.module == OUTSIDE or (exact is None and place.direction == "backward" and not value.any()):
            pass
        elif spoiled and (exact is None or not exact.finite):
            outcomes.append(Outcome(place, dtype, "unchecked", "it was given NaN or inf", code="given_nan"))
        elif not finite:
            outcomes.append(Outcome(place, dtype, "nan", "it gives NaN or inf", math.inf))
        elif exact is None:
            outcomes.append(Outcome(place, dtype, "unchecked", "the reference does not compute this tensor"))
        elif not exact.finite:
            outcomes.append(Outcome(place, dtype, "unchecked", "the reference gives NaN or inf"))
        else:
            outcomes.append(rule.weigh(place))
        spoiled = spoiled or not finite
    for place, exact in reference.exact.items():
        if (
            place not in recording.values
            and exact.size > 0
            and (outcome := rule.weigh(place)).status != "pass"
        ):
            outcome.status, outcome.reason = "fail", "it gives no gradient, where the reference gives one"
            outcome.code = "missing_gradient"
            outcomes.append(outcome)
    for module, buffer in reference.rounded.items():
        _blame_buffer(outcomes, module, buffer)
    return outcomes


def _blame_buffer(outcomes: list[Outcome], module: str, buffer: Rounded) -> None:
    """Marks the forward of a module whose buffer is harmed by its dtype."""
    widest, dtype = math.sqrt(unit(buffer.dtype)), dtype_name(buffer.dtype)
    for outcome in outcomes:
        if outcome.place[:2] != (module, "forward"):
            continue
        if buffer.known and buffer.harm > widest and outcome.status == "pass":
            outcome.status, outcome.error, outcome.allowed = "fail", buffer.harm, widest
        if buffer.known and outcome.status == "fail":
            outcome.reason = f"{_WRONG}, with its buffer {buffer.name} cast to {dtype}"
            outcome.code = "rounded_buffer"
        if not buffer.known and buffer.harm > widest and outcome.status == "pass":
            outcome.status, outcome.allowed = "inconclusive", max(outcome.allowed, buffer.harm)
            outcome.reason = (
                f"its buffer {buffer.name} came in {dtype}, and one rounding of it changes the result"
            )
            outcome.code = "rounded_buffer"


def _smallest(dtype: DType) -> float:
    info = torch.finfo(FLOAT_TYPES.get(dtype, torch.float32) if isinstance(dtype, str) else dtype)
    return info.smallest_normal * info.eps


def _is_finite(value: torch.Tensor) -> bool:
    """Minus infinity counts as finite, since masks hold it."""
    return not is_inexact(value) or bool((real(value).double() < math.inf).all())


class _Rule:
    def __init__(self, recording: Recording, reference: Reference) -> None:
        self.recording, self.reference = recording, reference
        self._largest: dict[str, float] = defaultdict(float)  # the typical element of its largest gradient
        self._incoming: dict[str, list[torch.Tensor]] = defaultdict(list)
        for place, exact in reference.exact.items():
            if place.direction == "backward" and exact.size < math.inf:
                typical = exact.size / math.sqrt(self._count(place))
                self._largest[place.module] = max(self._largest[place.module], typical)
        for place, value in recording.values.items():
            if place.direction == "backward" and place.tensor == f"output of {place.taker}":
                self._incoming[place.taker].append(value)

    def weigh(self, place: Place) -> Outcome:
        dtype, exact = self.recording.dtype(place.module, place.direction), self.reference.exact[place]
        sides = [dtype]
        if theirs := self.reference.dtypes.get((place.module, place.direction)):
            sides.append(theirs)
        dtype = coarsest(sides)
        together = math.hypot(*map(unit, sides)) / unit(dtype)  # two sides' errors are independent
        if (buffer := self.reference.rounded.get(place.module)) and buffer.known:
            dtype = coarsest([dtype, buffer.dtype])
        rounding, moved = unit(dtype), self.reference.moved.get(place, math.inf)
        scale = self._scale(place, rounding)
        size = scale if exact.size <= _FLOAT64_DUST * scale else exact.size
        allowed = together * (MARGIN * (rounding * size + moved) + self._for_row_sums(place, rounding))
        if buffer:  # a buffer may cost what a weight would
            allowed += MARGIN * rounding * scale
        if self._count(place) == 1:  # a lone number's error does not average out
            allowed *= 3
        narrowest = max(sides, key=_smallest) if theirs else dtype
        underflow = _smallest(narrowest) * math.sqrt(self._count(place))
        widest = math.sqrt(rounding) * scale  # half of the dtype's digits

        hidden = self.recording.hidden.get(place.module)
        status, reason, code, limit = "pass", "", "", min(allowed + underflow, widest)
        if not exact.gap <= allowed + underflow or exact.gap == math.inf:
            status, reason, limit = "fail", _DIFFERS if theirs else _WRONG, allowed + underflow
            if place.direction == "forward" and (givers := self.recording.givers.get(place.module)):
                others = ", ".join(giver or "the model" for giver in givers[:3])
                reason += f", or else that of {others} does, whose tensors reach it inside an object"
        elif hidden and place.direction == "forward" and exact.gap > 2 * rounding * size + underflow:
            status, code, limit = "fail", "hidden_cast", 2 * rounding * size + underflow
            reason = f"it computes in {dtype_name(hidden)}, which nothing asked for"
        elif exact.rounds_whole_numbers and place.direction == "forward":
            status, code = "inconclusive", "rounded_integers"
            reason = "it rounds integers, such as positions or timesteps, which later modules may magnify"
        elif exact.gap > widest:
            status, limit = "inconclusive", allowed + underflow
            reason = "its error is large, yet rounding alone could cause it"
            if exact.gap > allowed:
                reason, code = f"its values underflow {dtype_name(narrowest)}", "underflow"
        scale = scale if 0 < scale < math.inf else 1
        return Outcome(place, dtype, status, reason, exact.gap / scale, limit / scale, scale, code)

    def _count(self, place: Place) -> int:
        value = self.recording.values.get(place, self.reference.exact[place].sketch)
        return self.recording.sketched.get(place, value.numel()) or 1

    def _scale(self, place: Place, rounding: float) -> float:
        """Returns the exact norm, or for a gradient that cancels to nothing, that of the module's largest."""
        size, moved = self.reference.exact[place].size, self.reference.moved.get(place, 0)
        if place.direction == "forward":
            return size
        peer = self._largest[place.module] * math.sqrt(self._count(place))
        half = math.sqrt(rounding)
        cancels = size <= _FLOAT64_DUST * peer or (MARGIN * size <= half * peer and half * size <= moved)
        return peer if cancels else size

    def _for_row_sums(self, place: Place, rounding: float) -> float:
        """torch's own kernels add up a bias's gradient in the dtype, and so round each partial sum."""
        if (place.module, place.tensor) not in self.recording.row_sums:
            return 0.0
        size, allowed, factor = self.reference.exact[place].size, 0.0, self._factor(place)
        for value in self._incoming[place.module]:
            if value.ndim and value.numel():
                rows = real(value).double().nan_to_num(0, 0, 0).flatten(0, -2 if value.ndim > 1 else 0)
                # Those roundings are noise, except that a sum of addends of one sign stops growing.
                may_stall = 2 * rows.sum(0).norm() > rows.abs().sum(0).norm()
                if factor is None or (factor < 1 and may_stall):
                    partial_sums = max(size * math.sqrt(len(rows)), float(rows.cumsum(0).norm()))
                    allowed = max(allowed, 2 * rounding * partial_sums)
        return allowed

    def _factor(self, place: Place) -> float | None:
        """Returns by what factor a parameter's gradient is off, if that is nearly all of its error."""
        exact, got = self.reference.exact[place].sketch, self.recording.values.get(place)
        if got is None or len(exact) < _FEWEST_FOR_A_FACTOR:
            return None
        factor = float(got @ exact / (exact @ exact))
        return factor if 4 * (got - factor * exact).norm() < (got - exact).norm() else None
