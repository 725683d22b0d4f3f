"""How far sound results lie from the exact one, measured on runs of the reference that round differently."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nbpkg.kernels.checking.bounds import spacing_at_zero
from nbpkg.kernels.checking.rounding import unit_of

SPREADS = 8  # how many spreads from its exact value one element may be


class Yardstick(NamedTuple):
    """What a result is allowed. A complex one counts as its real and imaginary parts."""

    bound: Tensor  # the error that each element may have
    spread: Tensor  # the error that is usual for each element
    slope: float  # the share by which the whole may be too large or too small


def real_parts(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def measure(value: Tensor, runs: list[Tensor], dtype: torch.dtype) -> Yardstick:
    """Returns the yardstick of a result of `dtype`, from its exact value and from sound results."""
    value = real_parts(value)
    exact = value.where(value.to(dtype.to_real()).isfinite(), 0)

    def error_of(run: Tensor) -> Tensor:
        return (real_parts(run.to(dtype)) - value).nan_to_num_(0, 0, 0)

    usual, peak = torch.zeros_like(exact), torch.zeros_like(exact)
    for error in map(error_of, runs):
        usual, peak = usual.hypot_(error), peak.maximum(error.abs())
    rounding = (exact.abs() * (unit_of(dtype) / 2)).clamp_(min=spacing_at_zero(dtype))
    spread = _pooled(rounding.maximum(usual / math.sqrt(max(len(runs), 1))))

    signal = exact / spread
    power = float(signal.square().sum())
    slope = math.inf
    if power:
        slopes = [float((error_of(run) / spread * signal).sum()) / power for run in runs]
        seen = math.hypot(*slopes) / math.sqrt(max(len(runs), 1))
        # A constant that is rounded to the dtype scales every element alike, in a way that no run shows.
        slope = math.hypot(1.5 * unit_of(dtype), 4 * max(seen, 1 / math.sqrt(power)))
    # Where a rounding can tip a comparison, an element has a rare error far beyond its usual one.
    return Yardstick((SPREADS * spread).maximum(2 * peak), spread, slope)


def _pooled(spread: Tensor) -> Tensor:
    """Raises each element's spread to the mean of any line through it, since a few runs can all be lucky."""
    pooled = spread.maximum(spread.mean())
    for dim in range(spread.ndim):
        pooled = pooled.maximum(spread.mean(dim, keepdim=True))
    return pooled
