"""Runs that follow a recording: at each edge they are measured against it, and go on with its value.

So an error does not travel, and what is measured at an edge is the work of one module's own code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nbpkg.model_check.precision.dtypes import HALVES, MASKED, is_inexact, unit
from nbpkg.model_check.precision.recording import Recording
from nbpkg.model_check.precision.sketch import real, sketch
from nbpkg.model_check.precision.taps import OUTSIDE, Place


@dataclass
class Measure:
    """A follower's value beside the recorded one. Floating tensors are taken by their norm."""

    gap: float
    size: float
    sketch: Tensor
    finite: bool
    counted: bool = False  # whole numbers are: the gap is how many differ
    rounds_whole_numbers: bool = False  # such as positions, which the recorded dtype is too coarse for

    def distance(self, other: "Measure") -> float:
        """Returns the gap between this follower's value and another's."""
        norm = float(torch.dist(self.sketch, other.sketch))
        if math.isnan(norm):
            return math.inf
        return norm**2 if self.counted else norm


Measures = dict[Place, Measure]
Give = Callable[
    [Place, Tensor, Tensor], Tensor
]  # from the recorded value and its own, what a run goes on with


class Follower:
    """Watches a tapped step, and measures it against a recording."""

    def __init__(self, recording: Recording, give: Give) -> None:
        self.recording, self.give = recording, give
        self._measures: Measures = {}
        self._gradients: dict[Place, Tensor] = {}

    def cross(self, place: Place, value: Tensor) -> Tensor:
        recorded = self.recording.values.get(place)
        if recorded is None:
            if place.direction == "forward" or place.edge not in self.recording.attached:
                return value
            recorded = torch.zeros(value.shape, dtype=value.dtype)  # this gradient never came
        if place not in self._measures and place.module != OUTSIDE:
            self._measures[place] = measure(value.detach().clone().cpu(), recorded)
        return self.give(place, recorded, value)

    def accumulate(self, place: Place, gradient: Tensor) -> None:
        self._gradients[place] = self._gradients.get(place, 0) + gradient

    def finish(self) -> Measures:
        """Returns all the measures, now that each parameter's gradient is whole."""
        for place, gradient in self._gradients.items():
            if f"{place.module}.{place.tensor}".lstrip(".") in self.recording.trained:
                recorded = self.recording.values.get(place, torch.zeros_like(gradient))
                self._measures[place] = measure(gradient, recorded, masks=False)
        return self._measures


def measure(own: Tensor, recorded: Tensor, masks: bool = True) -> Measure:
    if not is_inexact(recorded):
        differs = (own != recorded).double()
        return Measure(float(differs.sum()), differs.numel(), sketch(differs), finite=True, counted=True)
    spoiled = recorded.dtype in HALVES and rounds_whole_numbers(own, recorded.dtype)
    own, recorded, finite = real(own).double(), real(recorded).double(), True
    gap, size = float(torch.dist(own, recorded)), float(own.norm())
    if not gap + size < -MASKED:
        finite, skipped = bool((own < math.inf).all()), ~(own.isfinite() | recorded.isfinite())
        if masks:
            skipped |= _are_masked(own, recorded)
        own, recorded = own.masked_fill(skipped, 0), recorded.masked_fill(skipped, 0)
        gap, size = float(torch.dist(own, recorded)), float(own.norm())
    return Measure(
        math.inf if math.isnan(gap) else gap, size, sketch(own), finite, rounds_whole_numbers=spoiled
    )


def rounds_whole_numbers(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Returns whether a tensor holds only counts, such as positions or timesteps, and `dtype` changes some."""
    if not tensor.is_floating_point() or tensor.layout != torch.strided:
        return False
    values = tensor.detach().flatten()
    for piece in (values[:16], values):  # the first few settle nearly every case
        if not ((piece >= 0) & (piece < 2**24) & (piece == piece.round())).all():
            return False
    return not torch.equal(values.to(dtype).to(values.dtype), values)


def _are_masked(own: Tensor, recorded: Tensor) -> Tensor:
    """Returns where both hold a mask's huge negative number, which may differ from one dtype to the next."""
    lowest = own <= torch.finfo(torch.bfloat16).min / 2
    constant = (own <= MASKED) & torch.isclose(own, recorded, rtol=unit(torch.bfloat16))
    return (lowest & (recorded <= MASKED)) | constant
