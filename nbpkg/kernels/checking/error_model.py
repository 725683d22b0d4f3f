"""Estimates a correct kernel's rounding error, from runs of the reference that each round differently."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nbpkg.kernels.checking.bounds import sum_bound
from nbpkg.kernels.checking.rounding import step_error
from nbpkg.runtime.float64 import as_real, smallest_subnormal, unit_roundoff

ELEMENT_MARGIN = 8  # RMS errors that one element may be off by; more in a large tensor
_HIGHEST_MASK = -1e4  # the highest value that models fill masked positions with
_FLOAT32_MARGIN = 4  # float32 and float64 kernels differ more, and the next lower precision is far away
_CHANGE_ERROR = 2**-15  # an update may be this far off, since a kernel may compute 1 − 0.999 in float32


class Expected(NamedTuple):
    """The exact value of one result, and the error that it may have. Complex errors are pairs of real ones."""

    value: Tensor
    bound: Tensor | None = None  # the largest error of each element, or None if it must be exact
    rms_error: Tensor | None = None  # the typical error of each element, or None if `bound` suffices
    max_bias: float = 0.0  # the fraction by which the whole tensor may be too large or too small
    codes: tuple[str, ...] = ()  # for the case's row, about how these were estimated
    fallback: str = ""  # why they could not be estimated in the usual way
    refine: "Callable[[], Expected] | None" = None  # estimates them again from more runs


def from_runs(
    value: Tensor,
    runs: list[Tensor],
    dtype: torch.dtype,
    case_dtype: torch.dtype,
    tf32_error: float,
    before: Tensor | None = None,
) -> Expected:
    """Returns what is expected of a result of `dtype`, given its exact value and some correct results.

    `tf32_error` is the relative error of operands that may be rounded to TF32 or HF32, or 0 if none may.
    `before` is the earlier value of a result that overwrites an argument.
    """
    parts, unit = as_real(value), max(step_error(dtype), tf32_error)
    exact = parts.where(parts.to(dtype.to_real()).isfinite(), 0)
    root_count = math.sqrt(max(len(runs), 1))

    def error_of(run: Tensor) -> Tensor:
        return (as_real(run.to(dtype)) - parts).nan_to_num_(0, 0, 0)

    norm, peak = torch.zeros_like(exact), torch.zeros_like(exact)
    for error in map(error_of, runs):
        norm, peak = norm.hypot_(error), peak.maximum(error.abs())
    half_rounding = (exact.abs() * (unit / 2)).clamp_(min=smallest_subnormal(dtype))
    rms_error = _pooled(half_rounding.maximum(norm / root_count), exact)

    def allowed_bias(typical: Tensor, roundoff: float) -> float:
        signal = exact / typical
        if not (power := float(signal.square().sum())):
            return math.inf
        biases = [float((error_of(run) / typical * signal).sum()) / power for run in runs]
        observed = math.hypot(*biases) / root_count * roundoff / unit
        # A constant that is rounded to the dtype scales every element alike, which no run shows.
        return math.hypot(1.5 * roundoff, 4 * max(observed, 1 / math.sqrt(power)))

    margin = _FLOAT32_MARGIN if min(dtype.itemsize, case_dtype.itemsize) >= 4 and not tf32_error else 1
    float64_noise = rms_error * (ELEMENT_MARGIN * step_error(torch.float64) / unit)
    if (parts.abs() <= float64_noise.clamp_(max=2**-36)).all():
        # The terms cancel completely, and their size is known less well than a result's would be.
        value, margin = torch.zeros_like(value), margin**3
    rms_error, max_bias = rms_error * margin, allowed_bias(rms_error, unit) * margin
    if before is not None and before.shape == value.shape and not tf32_error and value.any():
        # The margins apply to the change alone, or they would hide a small update of a large value.
        change = (exact - as_real(before)).nan_to_num_(0, 0, 0)
        stored, computed = _split_error(norm / root_count, exact, change, unit)
        stored = (stored * (unit_roundoff(dtype) / unit)).clamp_(min=smallest_subnormal(dtype))
        rms_error = rms_error.minimum(stored.maximum(computed * margin))
        share = float((change / rms_error).norm() / (exact / rms_error).norm())
        of_change = share * max(max_bias, _CHANGE_ERROR)
        max_bias = min(max_bias, math.hypot(allowed_bias(rms_error, unit_roundoff(dtype)), of_change))
    multiple = max(ELEMENT_MARGIN, 2 * math.log2(exact.numel()))
    # Where rounding can flip a comparison, an element has a rare error far above its typical one.
    return Expected(value, (multiple * rms_error).maximum(2 * peak), rms_error, max_bias)


def _split_error(observed: Tensor, exact: Tensor, change: Tensor, unit: float) -> tuple[Tensor, Tensor]:
    """Splits an update's RMS error into that of storing the value, and that of computing the change."""
    size = exact.abs().maximum((exact - change).abs())  # a step may round a value of either size
    stored = size * max(unit / 2, float(observed.sum() / size.sum()))
    computed = (observed - 2 * stored).maximum(change.abs() * max(unit / 2, _CHANGE_ERROR / _FLOAT32_MARGIN))
    return stored, _pooled(computed, exact)


def from_sums(total: Tensor, magnitude: Tensor, count: Tensor, accumulator: torch.dtype) -> Expected:
    """Returns what is expected of plain sums, as a Kernel's `backward_sums` describes them."""
    bound = sum_bound(total, magnitude, count, accumulator)
    if accumulator.itemsize >= 4:
        return Expected(total, bound)
    # In half precision the strict bound is too loose to decide much.
    unit, size = step_error(accumulator), total.abs()
    # A sum of terms of one sign stagnates once they are too small to change it.
    stagnation = (count * unit * (size / magnitude) ** 3).nan_to_num(0)
    rms_error = unit * (size * count.sqrt() + magnitude) / 2 + stagnation * size
    rms_error = rms_error.nan_to_num(0, 0).clamp(min=smallest_subnormal(accumulator))
    weights = (total.nan_to_num(0, 0, 0) / rms_error).square()
    max_bias = math.inf
    if power := float(weights.sum()):
        max_bias = math.hypot(1.5 * unit, 4 / math.sqrt(power)) + float((stagnation * weights).sum()) / power
    return Expected(total, bound, rms_error, max_bias)


def _pooled(rms_error: Tensor, exact: Tensor) -> Tensor:
    """Raises each element's error to the mean along every dimension, since a few runs can all be lucky."""
    shared, sizes = rms_error, exact.abs()
    if (masked := _masked_positions(exact)) is not None:
        shared, sizes = rms_error.masked_fill(masked, rms_error[~masked].mean()), sizes[~masked]
    # Elements that are mostly rounding error, as in a fully masked row, must not excuse their neighbours.
    shared = shared.clamp(max=max(0.02 * float(sizes.mean()), 8 * float(shared.median())))
    pooled = rms_error.maximum(shared.mean())
    for dim in range(rms_error.ndim):
        pooled = pooled.maximum(shared.mean(dim, keepdim=True))
    return pooled


def _masked_positions(exact: Tensor) -> Tensor | None:
    """Returns where a result repeats one huge negative number, if it does and also has other values."""
    lowest = float(exact.min())
    if lowest > 0.99 * _HIGHEST_MASK:
        return None
    masked = exact <= 0.99 * lowest
    return masked if int(masked.sum()) > 1 and not masked.all() else None
