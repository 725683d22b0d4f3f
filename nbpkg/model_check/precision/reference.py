"""The trusted model on the CPU in float64, following a recording."""

import math
import zlib
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from nbpkg.model_check.precision.choices import Draws
from nbpkg.model_check.precision.dtypes import HALVES, MASKED, DType, Row, is_inexact, unit
from nbpkg.model_check.precision.following import Follower, Give, Measures
from nbpkg.model_check.precision.recording import Recording, Trial, narrow
from nbpkg.model_check.precision.sketch import real
from nbpkg.model_check.precision.taps import OUTSIDE, Place, Taps, unobserved
from nbpkg.model_check.precision.widening import (
    ExactConstants,
    InFloat64,
    Underlying,
    Widened,
    on_the_host,
    shaken,
    wide,
)
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime.devices import float64_by_default
from nbpkg.step.proxies import install, proxy_for
from nbpkg.step.reach import reach
from nbpkg.step.tensors import tensors_of


@dataclass
class Rounded:
    """A buffer that the step under test holds in half precision."""

    name: str
    dtype: torch.dtype
    known: bool  # whether the reference has its value from before the cast
    harm: float = 0.0  # the largest share by which its rounding moves a value


@dataclass
class Reference:
    """What a recording is judged by."""

    exact: Measures
    moved: dict[Place, float]  # how far one rounding of a module's inputs and weights moves each value
    rounded: dict[str, Rounded]  # by module
    dtypes: dict[Row, DType] = field(default_factory=dict)  # its own, if it is no run in float64


def refer(trial: Trial, recording: Recording) -> Reference:
    """Runs the trusted model as it is, then shaken, and then once more if any buffer was rounded."""
    exact = _follow(trial, recording, lambda place, recorded, own: wide(recorded).clone())
    reference = Reference(exact, {}, _rounded_buffers(trial, recording))
    shake(trial, recording, reference, sign=1)
    if reference.rounded:
        _weigh_buffers(trial, recording, reference)
    return reference


def shake(trial: Trial, recording: Recording, reference: Reference, sign: int) -> None:
    """Moves all that each module is given by up to a rounding, and notes the furthest that its results go."""

    def give(place: Place, recorded: Tensor, own: Tensor) -> Tensor:
        if recording.narrowed.get(place) == torch.float16:  # an underflow costs more than one rounding
            recorded = narrow(recorded, torch.float16)
        if place.taker == OUTSIDE or _is_whole(recorded):
            return wide(recorded).clone()
        by = sign * unit(recording.dtype(place.taker, place.direction))
        return shaken(wide(recorded), by, zlib.crc32(repr(place).encode()))

    for place, measure in _follow(trial, recording, give, sign).items():
        if exact := reference.exact.get(place):
            reference.moved[place] = max(reference.moved.get(place, 0), exact.distance(measure))


def _rounded_buffers(trial: Trial, recording: Recording) -> dict[str, Rounded]:
    found: dict[str, Rounded] = {}
    for name, tensor in _buffers(trial).items():
        module, _, buffer = name.rpartition(".")
        dtype = recording.stored.get(name, tensor.dtype)
        if dtype in HALVES and not _is_whole(tensor):
            found.setdefault(module, Rounded(buffer, dtype, known=tensor.dtype not in HALVES))
    return found


def _weigh_buffers(trial: Trial, recording: Recording, reference: Reference) -> None:
    """Notes the harm that each rounded buffer does, also where it shows only in a later module.

    Rotary angles that are off by a thousandth look sound until another module takes their cosine. So here
    whatever is made from a buffer with no weight goes on as the reference made it. A buffer whose true value is
    not known is shaken.
    """
    modules = dict(trial.session.model.named_modules())
    origins = {module: module for module in reference.rounded}  # whose buffer has reached each module

    def carry(place: Place, recorded: Tensor, own: Tensor) -> Tensor:
        weightless = place.module in modules and not modules[place.module]._parameters
        carries = place.module in reference.rounded or (place.module in origins and weightless)
        if not carries or place.edge in recording.attached or not is_inexact(own):
            return wide(recorded).clone()
        origins.setdefault(place.taker, origins[place.module])
        return wide(own.detach().clone())

    for place, measure in _follow(trial, recording, carry, for_buffers=True).items():
        exact = reference.exact.get(place)
        if exact and 0 < exact.size < math.inf and exact.finite and is_inexact(recording.values[place]):
            # A module may also read another's buffer, with no edge between them.
            buffer = reference.rounded[origins.get(place.module, next(iter(reference.rounded)))]
            buffer.harm = max(buffer.harm, exact.distance(measure) / exact.size)


def _follow(
    trial: Trial, recording: Recording, give: Give, sign: int = 0, for_buffers: bool = False
) -> Measures:
    """Runs the trusted model in float64. A `sign` shakes its weights, buffers and kernels, one way or the other.

    A run `for_buffers` has no backward, and shakes just the buffers that came in half precision.
    """

    follower = Follower(recording, give)
    taps = Taps(trial.session.model, recording.paths, follower, backward=not for_buffers)
    batch = trial.batch.converted(lambda tensor: wide(tensor).clone())
    with trial.rewound():
        with unobserved():
            _widen_model(trial, recording, sign, for_buffers)
        widening = InFloat64(lambda: recording.dtype(taps.running), sign)
        with float64_by_default(), ExactConstants(), widening, Draws(taps, recording.draws):
            trial.step(taps, batch, recording.picks, recording.tie)
    if widening.in_float32:
        text = (
            f"The reference ran {listed(sorted(widening.in_float32))} in float32, for lack of a float64 form."
        )
        recording.findings.append(Finding("reference_in_float32", "note", text))
    return follower.finish()


def _buffers(trial: Trial) -> dict[str, Tensor]:
    """Returns the user's own floating tensors that are not weights, as they were before any cast of ours."""
    return {
        name: trial.session.original(tensor)
        for name, tensor in tensors_of(trial.session.model).items()
        if is_inexact(tensor) and not isinstance(tensor, nn.Parameter) and not tensor.requires_grad
    }


def _widen_model(trial: Trial, recording: Recording, sign: int, for_buffers: bool) -> None:
    """Gives the model float64 tensors on the CPU, until the session is rewound.

    Weights are rounded as those under test were, since they are trained that way. Buffers are not.
    """
    buffers, stand_ins = _buffers(trial), {}
    for name, tensor in tensors_of(trial.session.model).items():
        source = buffers.get(name, tensor)
        if name in buffers:
            way = 1 if for_buffers and source.dtype in HALVES else sign
            kept, by = source.dtype, 0.0 if _is_whole(source) else way * unit(source.dtype)
        else:
            kept = recording.stored.get(name, source.dtype)
            by = sign * unit(recording.dtype(name.rpartition(".")[0]))
        widen = partial(_widened, kept, by, zlib.crc32(name.encode()))
        if source.ndim > 1 and source.is_floating_point() and source.layout == torch.strided:
            data: Tensor = Widened(Underlying(source.detach(), widen))
        else:
            data = widen(source.detach()).clone()
        stand_in = stand_ins[id(tensor)] = _stand_in(tensor, data)
        if name in recording.stored and is_inexact(stand_in):
            stand_in.requires_grad_(name in recording.trained)
    holders = reach(trial.session.roots).objects
    called = nn.ModuleList(each for each in holders if isinstance(each, nn.Module))
    for tensor in tensors_of(called).values():
        if id(tensor) not in stand_ins:  # it belongs to a criterion, or to a network that the loss calls
            stand_ins[id(tensor)] = _stand_in(tensor, wide(tensor.detach()).clone())
    for leaf in trial.session.leaves:
        if id(leaf) not in stand_ins:  # a loss closes over it, so it keeps its dtype
            leaf.requires_grad_(False)
    install(stand_ins, holders)


def _stand_in(tensor: Tensor, data: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter) and not issubclass(type(tensor), nn.Parameter):
        return nn.Parameter(data, tensor.requires_grad)  # its own type belongs to its device
    return proxy_for(tensor, data)


def _widened(kept: torch.dtype, by: float, seed: int, tensor: Tensor) -> Tensor:
    return shaken(wide(on_the_host(tensor).to(kept)), by, seed)


def _is_whole(tensor: Tensor) -> bool:
    """Returns whether a tensor holds only small whole numbers, as masks and counts do, which no cast harms."""
    if not is_inexact(tensor):
        return True
    values, largest = real(tensor).flatten(), 2 / torch.finfo(tensor.dtype).eps
    for piece in (values[:16], values):  # the first few settle nearly every case
        piece = piece.cpu().float()
        if not (((piece.abs() <= largest) & (piece == piece.round())) | (piece <= MASKED)).all():
            return False
    return True
