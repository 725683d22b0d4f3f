"""Runs that follow a recording: at each edge they are measured against it, and go on with its value.

So an error does not travel, and what is measured at an edge is the work of one module's own code.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from nbpkg.numerics.choices import Draws, Tape
from nbpkg.numerics.dtypes import MARGIN, is_inexact, unit
from nbpkg.numerics.recording import Recording, Trial
from nbpkg.numerics.sketch import real, sketch
from nbpkg.numerics.taps import OUTSIDE, Place, Taps, unobserved
from nbpkg.numerics.widening import FillingGaps, InFloat64, Source, Widened, shaken, wide
from nbpkg.runtime.devices import CPU, float64_by_default
from nbpkg.stepping.reach import reach
from nbpkg.stepping.stand_ins import install, stand_in_for
from nbpkg.stepping.tensors import tensors_of

_HALVES = (torch.float16, torch.bfloat16)
_MASKED = -3e4  # a mask holds its dtype's lowest number, and float16's is the highest of those


@dataclass
class Measure:
    """A follower's value beside the recorded one. Whole numbers are counted, and others taken by their norm."""

    gap: float
    size: float
    sketch: Tensor
    finite: bool


Measures = dict[Place, Measure]


@dataclass
class Reference:
    """What a recording is judged by."""

    exact: Measures
    moved: dict[Place, float]  # how far one rounding of a module's inputs and weights moves each value
    rounded: dict[str, str] = field(default_factory=dict)  # for a module, a buffer that was cast for the step
    lost: dict[str, str] = field(default_factory=dict)  # and one whose value before its cast is not known


def repeat(trial: Trial, recording: Recording) -> tuple[Measures, Tape]:
    """Runs the step under test again. Returns how it differs from the recording, and what it drew."""
    follower = _Follower(
        recording, lambda place, recorded, own: recorded.to(own.device, own.dtype, copy=True)
    )
    taps, batch = Taps(trial.loan.model, recording.paths, follower), trial.batch.converted(torch.clone)
    with trial.rewound(), torch.compiler.set_stance("force_eager"), FillingGaps(), Draws(taps) as draws:
        trial.step(taps, batch, recording.picks, partial(_tie, recording))
    return follower.finish(), draws.tape


def refer(trial: Trial, recording: Recording) -> Reference:
    """Runs the trusted model on the CPU in float64: once as it is, and once with all it is given shaken."""
    exact, other = (_in_float64(trial, recording, shake) for shake in (False, True))
    reference = Reference(exact, {})
    for place in exact.keys() & other.keys():
        moved = float((other[place].sketch - exact[place].sketch).norm())
        if place in recording.values and not is_inexact(recording.values[place]):
            moved = moved**2
        reference.moved[place] = math.inf if math.isnan(moved) else moved
    for name, tensor in _buffers(trial).items():
        module, _, buffer = name.rpartition(".")
        if not _is_whole(tensor) and tensor.dtype in _HALVES:
            reference.lost.setdefault(module, buffer)
        elif not _is_whole(tensor) and recording.stored.get(name) in _HALVES:
            reference.rounded.setdefault(module, buffer)
    return reference


def _in_float64(trial: Trial, recording: Recording, shake: bool) -> Measures:
    def give(place: Place, recorded: Tensor, own: Tensor) -> Tensor:
        if not shake or place.taker == OUTSIDE or _is_whole(recorded):
            return wide(recorded).clone()
        by = unit(recording.dtype(place.taker, place.direction))
        return shaken(wide(recorded), by, zlib.crc32(repr(place).encode()))

    follower = _Follower(recording, give)
    taps = Taps(trial.loan.model, recording.paths, follower)
    batch = trial.batch.converted(lambda tensor: wide(tensor).clone())
    with trial.rewound(), torch.compiler.set_stance("force_eager"):
        with unobserved():
            _widen_model(trial, recording, shake)
        with float64_by_default(), InFloat64(shake), Draws(taps, recording.draws):
            trial.step(taps, batch, recording.picks, partial(_tie, recording))
    return follower.finish()


def _tie(recording: Recording, module: str) -> float:
    return 2 * MARGIN * unit(recording.dtype(module))


def _buffers(trial: Trial) -> dict[str, Tensor]:
    """Returns the user's own floating tensors that are not weights, as they were before any cast of ours."""
    found = tensors_of(trial.loan.model).items()
    return {
        name: trial.loan.original(tensor)
        for name, tensor in found
        if is_inexact(tensor) and not isinstance(tensor, nn.Parameter)
    }


def _widen_model(trial: Trial, recording: Recording, shake: bool) -> None:
    """Gives the model float64 tensors on the CPU, until the loan is rewound.

    Weights are rounded as those under test were, since they are trained that way. Buffers are not.
    """
    buffers, stand_ins = _buffers(trial), {}
    for name, tensor in tensors_of(trial.loan.model).items():
        source = buffers.get(name, tensor).detach()
        if name in buffers:
            kept, by = source.dtype, 0.0 if _is_whole(source) else unit(source.dtype)
        else:
            kept = recording.stored.get(name, source.dtype)
            by = unit(recording.dtype(name.rpartition(".")[0]))
        widen = partial(_widened, kept, by if shake else 0.0, zlib.crc32(name.encode()))
        if source.ndim > 1 and source.is_floating_point() and source.layout == torch.strided:
            data: Tensor = Widened(Source(source, widen))
        else:
            data = widen(source).clone()
        stand_in = stand_ins[id(tensor)] = stand_in_for(tensor, data)
        if name in recording.stored and is_inexact(stand_in):
            stand_in.requires_grad_(name in recording.trained)
    install(stand_ins, reach([trial.loan.model]).objects)


def _widened(kept: torch.dtype, by: float, seed: int, tensor: Tensor) -> Tensor:
    return shaken(wide(tensor.to(CPU).to(kept)), by, seed)


def _is_whole(tensor: Tensor) -> bool:
    """Returns whether a tensor holds only small whole numbers, as masks and counts do, which no cast harms."""
    if not is_inexact(tensor):
        return True
    values, largest = real(tensor).flatten(), 2 / torch.finfo(tensor.dtype).eps
    for piece in (values[:16], values):  # the first few settle nearly every case
        piece = piece.cpu().float()
        if not (((piece.abs() <= largest) & (piece == piece.round())) | (piece <= _MASKED)).all():
            return False
    return True


class _Follower:
    def __init__(self, recording: Recording, give: Callable[[Place, Tensor, Tensor], Tensor]) -> None:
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
            self._measures[place] = _measure(value.detach().clone().cpu(), recorded)
        return self.give(place, recorded, value)

    def accumulate(self, place: Place, gradient: Tensor) -> None:
        self._gradients[place] = self._gradients.get(place, 0) + gradient

    def finish(self) -> Measures:
        for place, gradient in self._gradients.items():
            if f"{place.module}.{place.tensor}".lstrip(".") in self.recording.trained:
                recorded = self.recording.values.get(place, torch.zeros_like(gradient))
                self._measures[place] = _measure(gradient, recorded, masks=False)
        return self._measures


def _measure(own: Tensor, recorded: Tensor, masks: bool = True) -> Measure:
    if not is_inexact(recorded):
        differs = (own != recorded).double()
        return Measure(float(differs.sum()), differs.numel(), sketch(differs), True)
    own, recorded, finite = real(own).double(), real(recorded).double(), True
    gap, size = float(torch.dist(own, recorded)), float(own.norm())
    if not gap + size < -_MASKED:
        finite, skipped = bool((own < math.inf).all()), ~(own.isfinite() | recorded.isfinite())
        if masks:
            skipped |= _are_masked(own, recorded)
        own, recorded = own.masked_fill(skipped, 0), recorded.masked_fill(skipped, 0)
        gap, size = float(torch.dist(own, recorded)), float(own.norm())
    return Measure(math.inf if math.isnan(gap) else gap, size, sketch(own), finite)


def _are_masked(own: Tensor, recorded: Tensor) -> Tensor:
    """Returns where both hold a mask's huge negative number, which may differ from one dtype to the next."""
    lowest = own <= torch.finfo(torch.bfloat16).min / 2
    constant = (own <= _MASKED) & torch.isclose(own, recorded, rtol=unit(torch.bfloat16))
    return (lowest & (recorded <= _MASKED)) | constant
