"""The step under test, kept as plain data on the host. Nothing here judges it."""

import math
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from nbpkg.numerics.choices import Draws, Exports, Picks, Tape, Tie
from nbpkg.numerics.dropout import WithoutDropout
from nbpkg.numerics.dtypes import MARGIN, Dtypes, Row, coarsest, unit
from nbpkg.numerics.taps import LOSS, OUTSIDE, Place, Taps
from nbpkg.numerics.widening import FillingGaps
from nbpkg.runtime import private
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.megatron import stand_in as megatron
from nbpkg.runtime.randomness import seed_everything
from nbpkg.stepping.batch import Batch
from nbpkg.stepping.loan import Loan
from nbpkg.stepping.loss import Objective
from nbpkg.stepping.tensors import tensors_of


@dataclass
class Recording:
    """All that a reference needs in order to follow a step, and a judge in order to weigh it."""

    paths: list[str]  # the modules whose edges were tapped
    values: dict[Place, Tensor] = field(default_factory=dict)  # in the order of the step
    sketched: dict[Place, int] = field(default_factory=dict)  # parameters' gradients, with their lengths
    attached: set[Hashable] = field(default_factory=set)  # the edges at which a gradient is expected
    draws: Tape = field(default_factory=dict)
    picks: Tape = field(default_factory=dict)
    dtypes: dict[Row, torch.dtype] = field(default_factory=dict)  # what each row is computed in
    hidden: dict[str, torch.dtype] = field(default_factory=dict)  # by module, a cast that nothing asked for
    givers: dict[str, list[str]] = field(
        default_factory=dict
    )  # by module, whose work reaches it past the edges
    stored: dict[str, torch.dtype] = field(default_factory=dict)  # what each weight and buffer is kept in
    trained: set[str] = field(default_factory=set)
    row_sums: set[tuple[str, str]] = field(default_factory=set)  # parameters whose gradient adds up rows
    autocasts: set[torch.dtype] = field(default_factory=set)
    never_called: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # sentences on what was not run as in training

    def dtype(self, module: str, direction: str = "forward") -> torch.dtype:
        return self.dtypes.get((module, direction)) or coarsest(self.dtypes.values())

    def tie(self, module: str) -> float:
        """Returns the relative difference between two of a module's scores that rounding alone can make."""
        return 2 * MARGIN * unit(self.dtype(module))


@dataclass
class Trial:
    """A lent model with its batch, which can take the same step any number of times."""

    loan: Loan
    batch: Batch
    objective: Objective
    autocast: torch.dtype | None = None

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Provides a fresh start with dropout off, and leaves nothing behind for the next run to find."""
        with ExitStack() as stack:
            stack.callback(self.loan.rewind)
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph has no edges to tap
            stack.callback(megatron.save_tracker_state())
            if megatron.is_megatron(self.loan.model):
                stack.enter_context(megatron.own_scratch_space(self.loan.model))
            for module in self.loan.model.modules():
                if isinstance(module, nn.RMSNorm) and module.eps is None:  # it would change with the dtype
                    module.eps = torch.finfo(torch.float32).eps
            seed_everything(0, self.loan.device)
            yield

    def step(self, taps: Taps, batch: Batch, picks: Tape, tie: Tie | None = None) -> None:
        with Picks(taps, picks, tie), Exports(taps, picks, tie), WithoutDropout():
            taps.step(batch, self.objective, self.loan.device, self.autocast)


def record(trial: Trial, paths: list[str]) -> Recording:
    """Runs the step under test, and copies to the host whatever crosses the edges of these modules."""
    model, recorder = trial.loan.model, _Recorder(trial, paths)
    recording, taps, dtypes = recorder.recording, recorder.taps, recorder.dtypes
    recording.stored = {name: tensor.dtype for name, tensor in tensors_of(model).items()}
    recording.trained = {name for name, tensor in tensors_of(model).items() if tensor.requires_grad}

    batch, filling, draws = trial.batch.converted(torch.clone), FillingGaps(), Draws(taps)
    with trial.rewound(), private.noting_compiled_code() as compiled, filling, draws, dtypes.watching():
        trial.step(taps, batch, recording.picks)

    recording.draws, recording.autocasts = draws.tape, dtypes.autocasts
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
    recording.left_out = list(trial.loan.left_out)
    if compiled:
        recording.left_out.append("Compiled code was not run: its eager form was checked in its place.")
    for name, dtype in sorted(filling.gaps):
        recording.left_out.append(f"{name} fails in {dtype} on this device, and was run in float32.")
    return recording


class _Recorder:
    def __init__(self, trial: Trial, paths: list[str]) -> None:
        self.recording, self.taps = Recording(paths), Taps(trial.loan.model, paths, self)
        self.dtypes = Dtypes(self.taps, trial.loan.device)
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
        return value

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
