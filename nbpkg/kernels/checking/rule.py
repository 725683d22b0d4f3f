"""The pass rule: no element is far off, the whole is as accurate as a sound result, and it has no bias."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from nbpkg.kernels.checking.bounds import roundoff, spacing_at_zero
from nbpkg.kernels.checking.reference import Expected
from nbpkg.kernels.checking.row import WrongElement
from nbpkg.kernels.checking.yardstick import FEWEST_SPREADS, real_parts

A_FEW_PERCENT = 0.02  # a check that would accept a result this far off could not have failed
_CHUNK = 2**17  # elements judged at a time, so that the temporaries stay in cache
_GLANCE = 2**10  # elements, which nearly always show that a scaled result would fail
_WORST = 10
# How many times a sound result's error a large result may have; one element may have twice that
MARGIN = 2.5


@dataclass
class Judgement:
    """What is found in one tensor. It passes if it has neither a `problem` nor a `doubt`.

    `error` and `allowed` are in the tensor's own units, from the test that came nearest to failing.
    """

    problem: str = ""
    doubt: str = ""  # why the check could not have failed
    max_abs_err: float | None = 0.0
    error: float | None = None
    allowed: float | None = None
    worst: list[WrongElement] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        if self.error is None or self.allowed is None:
            return None
        if not self.allowed:
            return math.inf if self.error else 0.0
        return self.error / self.allowed

    def note(self, error: float, allowed: float) -> None:
        """Keeps a test's figures if they are the worst so far."""
        if self.ratio is None or (Judgement(error=error, allowed=allowed).ratio or 0) > self.ratio:
            self.error, self.allowed = error, allowed


class _Whole(NamedTuple):
    """How a result errs as a whole. Each element counts in units of its own spread."""

    noise: float  # the root mean square of the errors
    noise_allowed: float
    slope: float  # the share by which it is too large
    slope_allowed: float
    error: float  # the mean error and the mean value, in the tensor's own units
    size: float

    @property
    def ratio(self) -> float:
        return max(self.noise / self.noise_allowed, abs(self.slope) / self.slope_allowed)


def judge(name: str, got: Tensor, expected: Expected) -> Judgement:
    """Compares a result with what is expected. It lies on the CPU, and has the right shape and dtype."""
    got, expected = real_parts(got), expected._replace(value=real_parts(expected.value))
    found, whole = _by_element(name, got, expected), _as_a_whole(got, expected)
    if whole is not None:
        is_near = whole.ratio < 2 or got.numel() < 16
        if (found.problem or whole.ratio > 1) and is_near and expected.second_look:
            return judge(name, got, expected.second_look())
        _add_the_whole(found, name, whole)
    if not found.problem and expected.bound is not None:
        found.doubt = _doubt(name, expected, got.dtype)
    return found


def _add_the_whole(found: Judgement, name: str, whole: _Whole) -> None:
    if whole.noise:
        found.note(whole.error, whole.error * whole.noise_allowed / whole.noise)
    if whole.slope:
        found.note(abs(whole.slope) * whole.size, whole.slope_allowed * whole.size)
    if found.problem:
        return
    if abs(whole.slope) > whole.slope_allowed:
        found.problem = (
            f"{name} is biased: {100 * abs(whole.slope):.2g}% too {'large' if whole.slope > 0 else 'small'},"
            f" where rounding explains {100 * whole.slope_allowed:.2g}%"
        )
    elif whole.noise > whole.noise_allowed:
        found.problem = f"{name} errs {whole.noise:.1f} times as much as a sound result"


def _doubt(name: str, expected: Expected, dtype: torch.dtype) -> str:
    """Returns which wrong result the rule would have accepted, or nothing if it rejects them all."""
    factors = {
        "zeros": 0.0,
        f"a result {A_FEW_PERCENT:.0%} too large": 1 + A_FEW_PERCENT,
        f"a result {A_FEW_PERCENT:.0%} too small": 1 - A_FEW_PERCENT,
    }
    for what, factor in factors.items():
        if _accepts_scaled(expected, factor, dtype):
            return f"{what} would also have been accepted for {name}"
    return ""


def _accepts_scaled(expected: Expected, factor: float, dtype: torch.dtype) -> bool:
    """Returns whether the exact value times a factor passes, though it is not the right result."""

    def scaled(exact: Tensor) -> Tensor:
        right = exact.to(dtype)
        return (exact * factor).to(dtype).where(right.isfinite(), right)

    value, bound = expected.value.reshape(-1), cast(Tensor, expected.bound).reshape(-1)
    if not _is_within(scaled(value[:_GLANCE]), value[:_GLANCE], bound[:_GLANCE]).all():
        return False
    differs = False
    for _, (exact, slack) in _chunks(expected.value, expected.bound):
        wrong = scaled(exact)
        if not _is_within(wrong, exact, slack).all():
            return False
        differs = differs or not _is_within(wrong, exact, None).all()
    if not differs:
        return False
    whole = _as_a_whole(scaled(expected.value), expected)
    return whole is None or whole.ratio <= 1


def _is_within(mine: Tensor, exact: Tensor, slack: Tensor | None) -> Tensor:
    """Returns which elements lie where rounding their exact value, give or take its slack, can put them."""
    if slack is None:
        return (mine == exact.to(mine.dtype)) | (mine.isnan() & exact.isnan())
    good = ((exact - slack).to(mine.dtype) <= mine) & (mine <= (exact + slack).to(mine.dtype))
    if good.all() and exact.sum().isfinite():
        return good
    # Where a partial sum may overflow the bound is infinite, and inf − inf may have followed.
    return ((good | slack.isinf()) & exact.isfinite()) | _is_within(mine, exact, None)


def _by_element(name: str, got: Tensor, expected: Expected) -> Judgement:
    found = Judgement(error=0.0, allowed=0.0)
    wrong, nonfinite, largest = 0, 0, 0.0
    for start, (mine, exact, slack) in _chunks(got, expected.value, expected.bound):
        if slack is None and torch.equal(mine, exact.to(got.dtype)):
            continue
        good = _is_within(mine, exact, slack)
        distance = (mine.double() - exact.double()).abs_()
        if not distance.max().isfinite():
            distance = distance.nan_to_num(torch.inf, torch.inf).masked_fill(good & ~distance.isfinite(), 0)
        largest = max(largest, float(distance.max()))
        allowed = torch.zeros_like(distance) if slack is None else slack
        if good.all():
            if slack is not None:  # the result's own rounding comes on top
                allowed = allowed.add(exact.abs(), alpha=roundoff(got.dtype)).add_(spacing_at_zero(got.dtype))
                at = int((distance / allowed).nan_to_num_(0).argmax())
                if distance[at]:
                    found.note(float(distance[at]), float(allowed[at].maximum(distance[at])))
            continue
        count = int((~good).sum())
        wrong += count
        nonfinite += int((~good & ~(mine.isfinite() & exact.isfinite())).sum())
        for at in distance.masked_fill(good, -1).topk(min(_WORST, count)).indices.tolist():
            element = WrongElement(
                tensor=name,
                position=tuple(map(int, np.unravel_index(start + at, got.shape))),
                got=float(mine[at]),
                expected=float(exact[at]),
                error=float(distance[at]),
                allowed=float(allowed[at].nan_to_num(0, 0)),
            )
            found.worst.append(element)
            found.note(element.error, element.allowed)
    if wrong:
        found.problem = f"{name} is wrong in {wrong:,} of {got.numel():,} elements"
    if nonfinite:
        found.problem += f", {nonfinite:,} of them over NaN or inf"
    found.max_abs_err = largest
    found.worst = sorted(found.worst, key=lambda element: -element.error)[:_WORST]
    return found


def _as_a_whole(got: Tensor, expected: Expected) -> _Whole | None:
    """Returns the figures of the finite elements, or None if there is no yardstick or no such element."""
    if expected.spread is None:
        return None
    totals = torch.zeros(6, dtype=torch.float64)
    for _, (mine, exact, slack, spread) in _chunks(got, expected.value, expected.bound, expected.spread):
        error = mine - exact
        counts = error.isfinite() & slack.isfinite()
        error, exact = error.where(counts, 0), exact.where(counts, 0)
        # A few elements that are far off are for the test of each element to judge.
        noise, signal = (error / spread).clamp_(-FEWEST_SPREADS, FEWEST_SPREADS), exact / spread
        sums = [counts.sum(), noise @ noise, noise @ signal, signal @ signal, error.norm(1), exact.norm(1)]
        totals += torch.stack(sums)
    count, squares, along, power, errors, sizes = totals.tolist()
    if not count:
        return None
    return _Whole(
        noise=math.sqrt(squares / count),
        noise_allowed=MARGIN * (1 + 1 / math.sqrt(count)),
        slope=along / power if power else 0.0,
        slope_allowed=expected.slope,
        error=errors / count,
        size=sizes / count,
    )


def _chunks(*tensors: Any) -> Iterator[tuple[int, list[Any]]]:
    flat = [tensor if tensor is None else tensor.reshape(-1) for tensor in tensors]
    for start in range(0, tensors[0].numel(), _CHUNK):
        yield start, [tensor if tensor is None else tensor[start : start + _CHUNK] for tensor in flat]
