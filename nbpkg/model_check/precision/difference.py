"""Rounding error, and the difference between two tensors measured by norm."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nbpkg.runtime.float64 import HALVES, as_real, is_inexact, unit_roundoff

MARGIN = 4  # the error allowed to a correct module, in roundings
MASKED = -3e4  # values below this are a mask's fill value, which in float16 is only about -65504
LARGE_ROW_ERROR = 0.5  # of one token's vector, which the norm of a long batch could hide
SKETCH_LENGTH = 1021  # a prime, so that no row or column of a matrix falls into a single sum
_SKETCH_ROWS = 128  # summed at a time
_ACCUMULATION = 2**-19  # long sums in float32 lose more than one rounding

DType = torch.dtype | str  # a string names a format that float32 operands may be rounded to, such as "tf32"
AnyDType = TypeVar("AnyDType", bound=DType)


def rounding_error(dtype: DType) -> float:
    """Returns the relative error of one rounding, plus an allowance for long sums."""
    return unit_roundoff(dtype) + _ACCUMULATION


def coarsest(dtypes: Iterable[AnyDType]) -> AnyDType | torch.dtype:
    """Returns the least precise of some dtypes, or float32 if there are none."""
    return max(
        dtypes,
        key=lambda each: (rounding_error(each), each == torch.float16, str(each)),
        default=torch.float32,
    )


def float_dtypes(tensors: Iterable[Tensor]) -> set[torch.dtype]:
    return {tensor.dtype.to_real() for tensor in tensors if is_inexact(tensor)}


def dense_real(tensor: Tensor) -> Tensor:
    """Returns a detached, dense tensor in which a complex number is two real ones."""
    return as_real(tensor.detach().to_dense())


def cast_keeping_masks(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a tensor, and keeps a mask's fill value finite."""
    cast = tensor.to(dtype)
    if torch.finfo(dtype).min <= torch.finfo(tensor.dtype).min:
        return cast
    return cast.masked_fill((tensor <= MASKED) & tensor.isfinite() & cast.isinf(), torch.finfo(dtype).min)


def rounds_integers(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether a floating tensor holds only counts, such as timesteps, and a cast changes some."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return False
    values = tensor.detach().flatten()
    for piece in (values[:16], values):  # the first few settle nearly every case
        if not ((piece >= 0) & (piece < 2**24) & (piece == piece.round())).all():
            return False
    return not torch.equal(values.to(dtype).to(values.dtype), values)


def sketch(tensor: Tensor) -> Tensor:
    """Returns a small random projection of a tensor. Saved recordings hold these, so it must never change.

    The distance between two sketches is that between their tensors, within a few percent. A short tensor is
    its own sketch.
    """
    flat = dense_real(tensor).flatten()
    if len(flat) <= SKETCH_LENGTH:
        return flat.cpu().to(torch.float64, copy=True)
    total = torch.zeros(SKETCH_LENGTH, dtype=torch.float64)
    signs = random_signs(0, _SKETCH_ROWS, SKETCH_LENGTH)
    for index, piece in enumerate(flat.split(_SKETCH_ROWS * SKETCH_LENGTH)):
        rows = torch.nn.functional.pad(piece.cpu(), (0, -len(piece) % SKETCH_LENGTH)).view(-1, SKETCH_LENGTH)
        sums = rows.double().mul_(signs[: len(rows)]).sum(0)
        shift, row = divmod(index, _SKETCH_ROWS)
        total += sums * signs[row].roll(1 + shift)  # new signs for each piece
    return total


def sketch_by_value(gradient: Tensor, weight: Tensor) -> Tensor:
    """Returns three rows: sketches of a gradient and of its signed square root, and a histogram of the weight.

    An element's weight, in bfloat16, chooses its sum and its sign. So these add up to the same, however the weights are
    split, joined or transposed. In the root, a part with small gradients is not lost beside one with large ones.
    Saved recordings hold these, so this must never change.
    """
    total = torch.zeros(3, SKETCH_LENGTH, dtype=torch.float64)
    flat = (dense_real(each).flatten().split(2**20) for each in (gradient, weight.clone()))
    for gradients, weights in zip(*flat, strict=True):
        bits = weights.cpu().bfloat16().view(torch.int16).long() % 2**16
        signed = gradients.cpu().double() * random_signs(2, 2**16)[bits]
        for row, terms in enumerate([signed, signed.abs().sqrt().copysign(signed), None]):
            total[row] += torch.bincount(bits % SKETCH_LENGTH, terms, SKETCH_LENGTH)
    return total.float()


@cache
def random_signs(seed: int, *shape: int) -> Tensor:
    """Returns a float64 tensor of ±1 that is the same on every machine."""
    return torch.from_numpy(np.random.RandomState(seed).randint(2, size=shape) * 2.0 - 1)


@dataclass
class Difference:
    """How a recorded tensor differs from the expected one. For integers, the norms count elements."""

    error: float  # the norm of the difference
    norm: float  # of the expected tensor, which the next two describe too
    sketch: Tensor
    finite: bool
    is_integer: bool = False
    rounds_integers: bool = False  # it holds integers, such as positions, that the recorded dtype rounds
    row_errors: Tensor | None = (
        None  # the relative error of each vector along the last dimension, if it is large
    )

    def distance(self, other: "Difference") -> float:
        """Returns how far apart the two expected tensors are."""
        norm = float(torch.dist(self.sketch, other.sketch))
        if math.isnan(norm):
            return math.inf
        return norm**2 if self.is_integer else norm


def difference(expected: Tensor, recorded: Tensor, skip_masks: bool = True) -> Difference:
    """Compares two CPU tensors. Elements that are masked in both, or non-finite in both, are left out."""
    if not is_inexact(recorded):
        differs = (expected != recorded).double()
        return Difference(float(differs.sum()), differs.numel(), sketch(differs), True, is_integer=True)
    rounding = (
        rounding_error(recorded.dtype) if recorded.is_floating_point() and recorded.ndim > 1 else math.inf
    )
    is_rounded = recorded.dtype in HALVES and rounds_integers(expected, recorded.dtype)
    expected, recorded, finite = dense_real(expected).double(), dense_real(recorded).double(), True
    error, norm = float(torch.dist(expected, recorded)), float(expected.norm())
    if not error + norm < -MASKED:  # there may be a mask, NaN or inf
        finite, skipped = bool((expected < math.inf).all()), ~(expected.isfinite() | recorded.isfinite())
        if skip_masks:
            skipped |= _masked_in_both(expected, recorded)
        expected, recorded = expected.masked_fill(skipped, 0), recorded.masked_fill(skipped, 0)
        error, norm = float(torch.dist(expected, recorded)), float(expected.norm())
    error = math.inf if math.isnan(error) else error
    found = Difference(error, norm, sketch(expected), finite, rounds_integers=is_rounded)
    if rounding < math.inf and 0 < error < math.inf and norm:
        least = norm * math.sqrt(expected.shape[-1] / expected.numel())  # the RMS of the rows' norms
        if error > min(MARGIN * rounding * norm, LARGE_ROW_ERROR * least):
            found.row_errors = (
                (expected - recorded).norm(dim=-1) / expected.norm(dim=-1).clamp(min=least)
            ).float()
    return found


def _masked_in_both(expected: Tensor, recorded: Tensor) -> Tensor:
    """Returns where both hold a mask's fill value, which may depend on the dtype."""
    lowest = expected <= torch.finfo(torch.bfloat16).min / 2
    constant = (expected <= MASKED) & torch.isclose(expected, recorded, rtol=rounding_error(torch.bfloat16))
    return (lowest & (recorded <= MASKED)) | constant
