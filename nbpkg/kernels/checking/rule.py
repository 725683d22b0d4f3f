"""The pass rule: each element is within its bound, and neither the RMS error nor the bias is too large."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from nbpkg.kernels.checking.error_model import ELEMENT_MARGIN, Expected
from nbpkg.kernels.checking.row import WrongElement
from nbpkg.runtime.float64 import as_real, smallest_subnormal, unit_roundoff

RMS_MARGIN = 2.5  # times the expected RMS error, for a large tensor; a single element gets twice that
SENSITIVITY = 0.02  # a check that would accept a result this far off is inconclusive
_CHUNK = 2**17  # elements judged at a time, so that the temporaries stay in cache
_PREFIX = 2**10  # elements, nearly always enough to show that a scaled result would fail
_MAX_REPORTED = 10  # wrong elements


@dataclass
class Judgement:
    """The outcome for one tensor. It passes if both `failure` and `inconclusive` are empty.

    `error` and `allowed` are absolute, and come from the test that was closest to failing.
    """

    failure: str = ""
    inconclusive: str = ""  # why the check could not have failed
    max_abs_err: float | None = None
    error: float | None = None
    allowed: float | None = None
    worst: list[WrongElement] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return _ratio(self.error or 0.0, self.allowed or 0.0)

    def update(self, error: float, allowed: float) -> None:
        """Records a test's error and limit if their ratio is the highest so far."""
        if _ratio(error, allowed) > self.ratio:
            self.error, self.allowed = error, allowed


def _ratio(error: float, allowed: float) -> float:
    if not allowed:
        return math.inf if error else 0.0
    return error / allowed


class _Statistics(NamedTuple):
    """The error of a whole tensor, with each element weighted by its expected RMS error."""

    rms: float
    max_rms: float
    bias: float  # the fraction by which the tensor is too large
    max_bias: float
    mean_error: float  # this and `mean_size` are unweighted
    mean_size: float

    @property
    def ratio(self) -> float:
        return max(self.rms / self.max_rms, abs(self.bias) / self.max_bias)


def judge(name: str, got: Tensor, expected: Expected) -> Judgement:
    """Applies the pass rule to a result, which must be on the CPU and have the right shape and dtype."""
    got, expected = as_real(got), expected._replace(value=as_real(expected.value))
    judgement = _judge_elements(name, got, expected)
    if stats := _statistics(got, expected):
        is_close = stats.ratio < 2 or got.numel() < 16
        if (judgement.failure or stats.ratio > 1) and is_close and expected.refine:
            return judge(name, got, expected.refine())
        if stats.rms:
            judgement.update(stats.mean_error, stats.mean_error * stats.max_rms / stats.rms)
        if stats.bias:
            judgement.update(abs(stats.bias) * stats.mean_size, stats.max_bias * stats.mean_size)
        judgement.failure = judgement.failure or _statistical_failure(name, stats)
    if not judgement.failure and expected.bound is not None:
        accepts = partial(_accepts_scaled, expected, got.dtype)
        judgement.inconclusive = why_inconclusive(name, accepts, [0.0, 1 + SENSITIVITY, 1 - SENSITIVITY])
    return judgement


def _statistical_failure(name: str, stats: _Statistics) -> str:
    if abs(stats.bias) > stats.max_bias:
        return (
            f"{name} is biased: {100 * abs(stats.bias):.2g}% too {'large' if stats.bias > 0 else 'small'},"
            f" where rounding explains {100 * stats.max_bias:.2g}%"
        )
    if stats.rms > stats.max_rms:
        return f"{name} has {stats.rms:.1f}× the expected rounding error"
    return ""


def why_inconclusive(name: str, accepts: Callable[[float], bool], factors: Iterable[float]) -> str:
    """Names the first wrong result, the exact one times a factor, that a check `accepts`. Empty if there is none."""
    for factor in filter(accepts, factors):
        off = f"a result {abs(factor - 1):.0%} too {'large' if factor > 1 else 'small'}"
        return f"{off if factor else 'zeros'} would also have been accepted for {name}"
    return ""


def _accepts_scaled(expected: Expected, dtype: torch.dtype, factor: float) -> bool:
    """Returns whether the exact value times a factor passes, although it rounds to a different result."""

    def scaled(exact: Tensor) -> Tensor:
        rounded = exact.to(dtype)
        return (exact * factor).to(dtype).where(rounded.isfinite(), rounded)

    value, bounds = expected.value.reshape(-1), cast(Tensor, expected.bound).reshape(-1)
    if not _is_within(scaled(value[:_PREFIX]), value[:_PREFIX], bounds[:_PREFIX]).all():
        return False
    differs = False
    for _, (exact, bound) in _chunks(value, bounds):
        wrong = scaled(exact)
        if not _is_within(wrong, exact, bound).all():
            return False
        differs = differs or not _is_within(wrong, exact, None).all()
    if not differs:
        return False
    stats = _statistics(scaled(expected.value), expected)
    return stats is None or stats.ratio <= 1


def _is_within(got: Tensor, exact: Tensor, bound: Tensor | None) -> Tensor:
    """Returns which elements could be the rounded value of a number within `bound` of the exact one."""
    if bound is None:
        return (got == exact.to(got.dtype)) | (got.isnan() & exact.isnan())
    good = ((exact - bound).to(got.dtype) <= got) & (got <= (exact + bound).to(got.dtype))
    if good.all() and exact.sum().isfinite():
        return good
    # Where a partial sum may overflow the bound is infinite, and inf − inf may have followed.
    return ((good | bound.isinf()) & exact.isfinite()) | _is_within(got, exact, None)


def _judge_elements(name: str, result: Tensor, expected: Expected) -> Judgement:
    judgement, dtype = Judgement(error=0.0, allowed=0.0), result.dtype
    wrong, nonfinite, largest = 0, 0, 0.0
    for start, (got, exact, bound) in _chunks(result, expected.value, expected.bound):
        if bound is None and torch.equal(got, exact.to(dtype)):
            continue
        good = _is_within(got, exact, bound)
        error = (got.double() - exact.double()).abs_()
        if not error.max().isfinite():
            error = error.nan_to_num(torch.inf, torch.inf).masked_fill(good & ~error.isfinite(), 0)
        largest = max(largest, float(error.max()))
        if good.all():
            if bound is not None:  # the result's own rounding comes on top
                allowed = bound.add(exact.abs(), alpha=unit_roundoff(dtype)).add_(smallest_subnormal(dtype))
                at = int((error / allowed).nan_to_num_(0).argmax())
                judgement.update(float(error[at]), float(allowed[at].maximum(error[at])))
            continue
        count = int((~good).sum())
        wrong += count
        nonfinite += int((~good & ~(got.isfinite() & exact.isfinite())).sum())
        for at in error.masked_fill(good, -1).topk(min(_MAX_REPORTED, count)).indices.tolist():
            element = WrongElement(
                tensor=name,
                position=tuple(map(int, np.unravel_index(start + at, result.shape))),
                got=float(got[at]),
                expected=float(exact[at]),
                error=float(error[at]),
                allowed=0.0 if bound is None else float(bound[at].nan_to_num(0, 0)),
            )
            judgement.worst.append(element)
            judgement.update(element.error, element.allowed)
    if wrong:
        judgement.failure = f"{name} is wrong in {wrong:,} of {result.numel():,} elements"
    if nonfinite:
        judgement.failure += f", {nonfinite:,} of them involving NaN or inf"
    judgement.max_abs_err = largest
    judgement.worst = sorted(judgement.worst, key=lambda element: -element.error)[:_MAX_REPORTED]
    return judgement


def _statistics(result: Tensor, expected: Expected) -> _Statistics | None:
    """Returns the statistics of the finite elements, or None if there are none or there is no error model."""
    if expected.rms_error is None:
        return None
    totals = torch.zeros(6, dtype=torch.float64)
    for _, (got, exact, bound, typical) in _chunks(
        result, expected.value, expected.bound, expected.rms_error
    ):
        error = got - exact
        finite = error.isfinite() & bound.isfinite()
        error, exact = error.where(finite, 0), exact.where(finite, 0)
        # Outliers are left to the test of each element.
        noise, signal = (error / typical).clamp_(-ELEMENT_MARGIN, ELEMENT_MARGIN), exact / typical
        sums = [finite.sum(), noise @ noise, noise @ signal, signal @ signal, error.norm(1), exact.norm(1)]
        totals += torch.stack(sums)
    count, squares, correlation, power, errors, sizes = totals.tolist()
    if not count:
        return None
    return _Statistics(
        rms=math.sqrt(squares / count),
        max_rms=RMS_MARGIN * (1 + 1 / math.sqrt(count)),
        bias=correlation / power if power else 0.0,
        max_bias=expected.max_bias,
        mean_error=errors / count,
        mean_size=sizes / count,
    )


def _chunks(*tensors: Any) -> Iterator[tuple[int, list[Any]]]:
    flat = [tensor if tensor is None else tensor.reshape(-1) for tensor in tensors]
    for start in range(0, tensors[0].numel(), _CHUNK):
        yield start, [tensor if tensor is None else tensor[start : start + _CHUNK] for tensor in flat]
