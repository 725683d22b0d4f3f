"""The step under test, kept as plain data on the host. Nothing here judges it."""

import math
import zlib
from collections.abc import Hashable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from nbpkg.model_check.precision.choices import Draws, Exports, Picks, Tape, Tie
from nbpkg.model_check.precision.dropout import WithoutDropout
from nbpkg.model_check.precision.dtypes import MARGIN, MASKED, DType, Dtypes, Row, coarsest, unit
from nbpkg.model_check.precision.taps import LOSS, OUTSIDE, Place, Taps
from nbpkg.model_check.precision.widening import FillingGaps
from nbpkg.results.origin import reduced_precision_findings
from nbpkg.results.provenance import provenance
from nbpkg.results.verdict import COMPILED, Finding, listed
from nbpkg.runtime import private
from nbpkg.runtime.deviations import DIFFERENT
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.megatron import shims as megatron
from nbpkg.runtime.randomness import seed_everything
from nbpkg.step.batch import Batch
from nbpkg.step.loss import Objective
from nbpkg.step.session import Session
from nbpkg.step.tensors import tensors_of


@dataclass
class Recording:
    """All that a reference needs in order to follow a step, and a judge in order to weigh it."""

    paths: list[str]  # the modules whose edges were tapped
    values: MutableMapping[Place, Tensor] = field(default_factory=dict)  # in the order of the step
    sketched: dict[Place, int] = field(default_factory=dict)  # parameters' gradients, with their lengths
    attached: set[Hashable] = field(default_factory=set)  # the edges at which a gradient is expected
    draws: Tape = field(default_factory=dict)
    drawn: set[Hashable] = field(default_factory=set)  # the serials of the draws themselves
    picks: Tape = field(default_factory=dict)
    dtypes: dict[Row, DType] = field(default_factory=dict)  # what each row is computed in
    hidden: dict[str, torch.dtype] = field(default_factory=dict)  # by module, a cast that nothing asked for
    givers: dict[str, list[str]] = field(
        default_factory=dict
    )  # by module, whose work reaches it past the edges
    stored: dict[str, torch.dtype] = field(default_factory=dict)  # what each weight and buffer is kept in
    trained: set[str] = field(default_factory=set)
    row_sums: set[tuple[str, str]] = field(default_factory=set)  # parameters whose gradient adds up rows
    autocasts: set[torch.dtype] = field(default_factory=set)
    settings: dict[str, int] = field(default_factory=dict)  # by module, a checksum of how it was called
    narrowed: dict[Place, torch.dtype] = field(default_factory=dict)  # what was rounded as it was fed in
    never_called: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # on what was not run as in training

    def dtype(self, module: str, direction: str = "forward") -> DType:
        return self.dtypes.get((module, direction)) or coarsest(self.dtypes.values())

    def autocast_names(self) -> str | None:
        return " and ".join(sorted(map(dtype_name, self.autocasts))) or None

    def tie(self, module: str) -> float:
        """Returns the relative difference between two of a module's scores that rounding alone can make."""
        return 2 * MARGIN * unit(self.dtype(module))


@dataclass
class Trial:
    """A lent model with its batch, which can take the same step any number of times."""

    session: Session
    batch: Batch
    objective: Objective
    autocast: torch.dtype | None = None

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Provides a fresh start with dropout off, and leaves nothing behind for the next run to find."""
        with ExitStack() as stack:
            stack.callback(self.session.rewind)
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph has no edges to tap
            stack.callback(megatron.save_tracker_state())
            if megatron.is_megatron(self.session.model):
                stack.enter_context(megatron.own_scratch_space(self.session.model))
            for module in self.session.model.modules():
                if isinstance(module, nn.RMSNorm) and module.eps is None:  # it would change with the dtype
                    module.eps = torch.finfo(torch.float32).eps
            seed_everything(0, self.session.device)
            yield

    def step(self, taps: Taps, batch: Batch, picks: Tape, tie: Tie | None = None) -> None:
        with Picks(taps, picks, tie), Exports(taps, picks, tie), WithoutDropout():
            taps.step(batch, self.objective, self.session.device, self.autocast)


def record(trial: Trial, recording: Recording, lead: Recording | None = None) -> Recording:
    """Runs the step under test, and fills an empty recording with whatever crosses the edges of its modules.

    With a `lead`, the step goes on from each edge with that one's value, and takes its draws and close choices.
    """
    model, recorder = trial.session.model, _Recorder(trial, recording, lead)
    paths, taps, dtypes = recording.paths, recorder.taps, recorder.dtypes
    recording.stored = {name: tensor.dtype for name, tensor in tensors_of(model).items()}
    recording.trained = {name for name, tensor in tensors_of(model).items() if tensor.requires_grad}

    batch, filling, draws = trial.batch.converted(torch.clone), FillingGaps(), Draws(taps)
    draws.tape, draws.earlier = recording.draws, lead.draws if lead else None
    with trial.rewound(), private.noting_compiled_code() as compiled, filling, draws, dtypes.watching():
        if lead:
            trial.step(taps, batch, lead.picks, lambda module: max(lead.tie(module), recorder.tie(module)))
        else:
            trial.step(taps, batch, recording.picks)

    recording.drawn, recording.autocasts = draws.serials, dtypes.autocasts
    for path, calls in taps.past.items():
        recording.settings[path] = zlib.crc32("".join(call.settings for call in calls).encode())
    for path in [*paths, LOSS]:
        for direction in ("forward", "backward"):
            recording.dtypes[path, direction] = dtypes.of(path, direction)
        recording.givers[path] = sorted(dtypes.givers[path] - {OUTSIDE})
        if hidden := dtypes.hidden(path):
            recording.hidden[path] = hidden
    for path, module in taps.modules.items():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 1 or path in dtypes.indexing:
                recording.row_sums.add((path, name))
    recording.never_called = _never_called(taps, dtypes)
    recording.findings = [*trial.session.findings, *_findings(dtypes, filling), *[COMPILED] * bool(compiled)]
    return recording


def _findings(dtypes: Dtypes, filling: FillingGaps) -> Iterator[Finding]:
    for known, modules in dtypes.deviations.items():
        if known.kind == DIFFERENT:
            yield Finding(known.code, "warning", f"{listed(modules)}: {known.text}", known.remedy)
    if dtypes.reduced:
        yield from reduced_precision_findings(provenance(dtypes.device, 0))
    for name, dtype in sorted(filling.gaps):
        text = f"{name} fails in {dtype} on this device, and was run in float32."
        yield Finding(
            "run_in_float32", "warning", text, "Training would raise there. Cast its inputs to float32."
        )


def fed(recorded: Tensor | None, own: Tensor) -> Tensor:
    """Returns another step's value in the dtype, the layout and the place of this one's. NaN is not passed on."""
    if recorded is None or own.layout != torch.strided:
        return own
    if recorded.is_floating_point() and own.is_floating_point():
        if not (usable := recorded.float() < math.inf).all():
            recorded = torch.where(usable, recorded.double(), own.detach().cpu().double())
        recorded = narrow(recorded, own.dtype)
    return torch.empty_like(own).copy_(recorded.to(own.dtype))


def narrow(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a tensor in `dtype`, where a mask's huge negative number stays finite."""
    cast = tensor.to(dtype)
    if torch.finfo(dtype).min <= torch.finfo(tensor.dtype).min:
        return cast
    return cast.masked_fill((tensor <= MASKED) & tensor.isfinite() & cast.isinf(), torch.finfo(dtype).min)


class _Recorder:
    def __init__(self, trial: Trial, recording: Recording, lead: Recording | None) -> None:
        self.recording, self.lead = recording, lead
        self.taps = Taps(trial.session.model, recording.paths, self)
        self.dtypes = Dtypes(self.taps, trial.session.device)
        self._last = torch.empty(0)

    def cross(self, place: Place, value: Tensor) -> Tensor:
        self.dtypes.note_edge(place, value)
        if value.requires_grad:
            self.recording.attached.add(place.edge)
        if place not in self.recording.values:
            copy = value.detach().to(CPU, copy=True)
            if not _is_same(copy, self._last):  # what one module returns, the next is often given
                self._last = copy
            self.recording.values[place] = self._last
        return fed(self.lead.values.get(place), value) if self.lead else value

    def tie(self, module: str) -> float:
        """Returns what `Recording.tie` will, as far as the step has shown the module's dtype."""
        return 2 * MARGIN * unit(self.dtypes.tie_dtype(module))

    def accumulate(self, place: Place, gradient: Tensor) -> None:
        self.recording.values[place] = self.recording.values.get(place, 0) + gradient
        self.recording.sketched[place] = math.prod(place.edge[1])  # type: ignore[index]


def _is_same(one: Tensor, other: Tensor) -> bool:
    dense = one.layout == other.layout == torch.strided
    return dense and one.dtype == other.dtype and one.stride() == other.stride() and torch.equal(one, other)


def _never_called(taps: Taps, dtypes: Dtypes) -> list[str]:
    """Returns the outermost modules of which nothing ran, and no weight was used."""
    reached: set[str] = set()
    for path in [*taps.past, *(path for path, takers in dtypes.takers.items() if takers)]:
        names = path.split(".")
        reached |= {".".join(names[:length]) for length in range(len(names) + 1)}
    found = []
    for path, module in taps.modules.items():
        parent = path.rpartition(".")[0]
        outermost = parent in reached or parent not in taps.modules
        if path not in reached and outermost and any(map(_computes, module.modules())):
            found.append(path)
    return found


def _computes(module: nn.Module) -> bool:
    if isinstance(module, nn.Identity | nn.Sequential | private.Dropout):
        return False
    return type(module).forward is not nn.Module.forward or bool(module._parameters)
