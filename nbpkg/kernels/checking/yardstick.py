"""How far sound results lie from the exact one, measured on runs of the reference that round differently."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nbpkg.kernels.checking.bounds import spacing_at_zero
from nbpkg.kernels.checking.rounding import unit_of

FEWEST_SPREADS = 8  # how far one element may be from its exact value; among many, the worst goes further
_MASK = -1e4  # the highest value that models fill masked places with
_ROOM = 4  # for float32 and float64, where styles differ more, and the next precision is far away


class Yardstick(NamedTuple):
    """What a result is allowed. A complex one counts as its real and imaginary parts."""

    value: Tensor
    bound: Tensor  # the error that each element may have
    spread: Tensor  # the error that is usual for each element
    slope: float  # the share by which the whole may be too large or too small


def real_parts(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def measure(
    value: Tensor, runs: list[Tensor], dtype: torch.dtype, case_dtype: torch.dtype, reduced: float
) -> Yardstick:
    """Returns the yardstick of a result of `dtype`, from its exact value and from sound results.

    `reduced` is the relative error of operands that may be rounded to TF32 or its like, or 0 if none may.
    """
    parts, unit = real_parts(value), max(unit_of(dtype), reduced)
    exact = parts.where(parts.to(dtype.to_real()).isfinite(), 0)

    def error_of(run: Tensor) -> Tensor:
        return (real_parts(run.to(dtype)) - parts).nan_to_num_(0, 0, 0)

    usual, peak = torch.zeros_like(exact), torch.zeros_like(exact)
    for error in map(error_of, runs):
        usual, peak = usual.hypot_(error), peak.maximum(error.abs())
    rounding = (exact.abs() * (unit / 2)).clamp_(min=spacing_at_zero(dtype))
    spread = _pooled(rounding.maximum(usual / math.sqrt(max(len(runs), 1))), exact)

    signal = exact / spread
    power = float(signal.square().sum())
    slope = math.inf
    if power:
        slopes = [float((error_of(run) / spread * signal).sum()) / power for run in runs]
        seen = math.hypot(*slopes) / math.sqrt(max(len(runs), 1))
        # A constant that is rounded to the dtype scales every element alike, in a way that no run shows.
        slope = math.hypot(1.5 * unit, 4 * max(seen, 1 / math.sqrt(power)))

    room = _ROOM if min(dtype.itemsize, case_dtype.itemsize) >= 4 and not reduced else 1
    own_noise = spread * (FEWEST_SPREADS * unit_of(torch.float64) / unit)
    if (parts.abs() <= own_noise.clamp_(max=2**-36)).all():
        # Terms cancel in full, and how large they were is known less well than a result's size.
        value, room = torch.zeros_like(value), room**3
    spread = spread * room
    spreads = max(FEWEST_SPREADS, 2 * math.log2(exact.numel()))
    # Where a rounding can tip a comparison, an element has a rare error far beyond its usual one.
    return Yardstick(value, (spreads * spread).maximum(2 * peak), spread, slope * room)


def of_half_sums(total: Tensor, magnitude: Tensor, count: Tensor, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Returns the spread and the slope of sums made in a half type, whose strict bound alone settles little."""
    unit, size = unit_of(dtype), total.abs()
    # As far as its addends share a sign, a sum stops growing once they are too small to change it.
    stalling = (count * unit * (size / magnitude) ** 3).nan_to_num(0)
    spread = unit * (size * count.sqrt() + magnitude) / 2 + stalling * size
    spread = spread.nan_to_num(0, 0).clamp(min=spacing_at_zero(dtype))
    weights = (total.nan_to_num(0, 0, 0) / spread).square()
    if not (power := float(weights.sum())):
        return spread, math.inf
    return spread, math.hypot(1.5 * unit, 4 / math.sqrt(power)) + float((stalling * weights).sum()) / power


def _pooled(spread: Tensor, exact: Tensor) -> Tensor:
    """Raises each element's spread to the mean of any line through it, since a few runs can all be lucky."""
    shared, sizes = spread, exact.abs()
    if (masks := _masks(exact)) is not None:
        shared, sizes = spread.masked_fill(masks, spread[~masks].mean()), sizes[~masks]
    # Elements that rounding ruins, as in a row that is all masked, must not excuse their neighbours.
    shared = shared.clamp(max=max(0.02 * float(sizes.mean()), 8 * float(shared.median())))
    pooled = spread.maximum(shared.mean())
    for dim in range(spread.ndim):
        pooled = pooled.maximum(shared.mean(dim, keepdim=True))
    return pooled


def _masks(exact: Tensor) -> Tensor | None:
    """Returns where a result holds one huge negative number again and again, if it does, and holds others too."""
    lowest = float(exact.min())
    if lowest > 0.99 * _MASK:
        return None
    masks = exact <= 0.99 * lowest
    return masks if int(masks.sum()) > 1 and not masks.all() else None
