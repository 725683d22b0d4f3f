"""Records a step at its module boundaries, and measures later runs against that recording."""

import math
import zlib
from collections.abc import Callable, Container, Iterator, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbpkg.model_check.precision.difference import (
    MARGIN,
    Difference,
    DType,
    cast_keeping_masks,
    coarsest,
    difference,
    rounding_error,
)
from nbpkg.model_check.precision.dropout import module_fault
from nbpkg.model_check.precision.dtypes import DtypeTracker
from nbpkg.model_check.precision.fingerprints import non_tensor_arguments
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE, BoundaryHooks, DropoutCall, Key, Site
from nbpkg.model_check.precision.parts import ancestors
from nbpkg.model_check.precision.replay import Replay, TensorsByKey
from nbpkg.model_check.precision.runs import CheckedStep, run_hooked
from nbpkg.model_check.precision.storage import ScratchStore
from nbpkg.model_check.precision.upcasting import Float32Fallback
from nbpkg.results.provenance import provenance, reduced_precision_findings
from nbpkg.results.verdict import COMPILED, Finding, listed
from nbpkg.runtime import private
from nbpkg.runtime.deviations import DIFFERENT
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.tensor_store import StoredDict
from nbpkg.step.tensors import tensors_of

Differences = dict[Site, Difference]
# Takes a site, its recorded value and the run's own, and returns the one that the run continues with.
Substitute = Callable[[Site, Tensor, Tensor], Tensor]


class Fault(NamedTuple):
    """Something that is wrong in a step by itself, whatever the reference."""

    position: int  # how many values had been recorded by then
    site: Site
    code: str
    reason: str


@dataclass
class Recording:
    """One step, as plain data on the host or on disk."""

    paths: list[str]  # the modules that were hooked
    # In the order of the step.
    values: MutableMapping[Site, Tensor] = field(default_factory=lambda: StoredDict(ScratchStore()))
    rng_outputs: TensorsByKey = field(default_factory=dict)
    tie_breaks: TensorsByKey = field(default_factory=dict)
    rng_calls: set[Key] = field(default_factory=set)
    gradient_sizes: dict[Site, int] = field(default_factory=dict)  # of parameters, whose values are sketches
    differentiable: set[Key] = field(default_factory=set)  # the tensors for which a gradient is expected
    dtypes: dict[tuple[str, str], DType] = field(default_factory=dict)  # by module and direction
    weight_dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of buffers too
    call_checksums: dict[str, int] = field(default_factory=dict)  # of modes and non-tensor arguments
    findings: list[Finding] = field(default_factory=list)  # on how the step differed from real training
    by_value: MutableMapping[str, Tensor] = field(default_factory=dict)  # as in `BoundaryHooks`
    dropout: list[tuple[str, float]] | None = (
        None  # each call's module and probability; older files have none
    )
    # A file does not hold the rest.
    faults: list[Fault] = field(default_factory=list)
    buffer_norms: dict[str, float] = field(default_factory=dict)  # before the step
    changed_choices: dict[str, tuple[float, float]] = field(default_factory=dict)  # as `Replay.changed`
    is_self_contained: bool = (
        True  # whether no tensor or weight leaves the hooked modules, except at a boundary
    )
    trained: set[str] = field(default_factory=set)  # the tensors that require a gradient
    row_sums: set[tuple[str, str]] = field(default_factory=set)  # parameters whose gradient is a sum of rows
    hidden_casts: dict[str, torch.dtype] = field(default_factory=dict)  # by module
    producers: dict[str, list[str]] = field(default_factory=dict)  # as in `DtypeTracker`
    users: dict[str, list[str]] = field(
        default_factory=dict
    )  # of the weights of each module that is not called
    autocasts: set[torch.dtype] = field(default_factory=set)
    downcast: dict[Site, torch.dtype] = field(default_factory=dict)  # a file's values that this side rounded
    never_called: list[str] = field(default_factory=list)

    def dtype(self, module: str, direction: str = "forward") -> DType:
        return self.dtypes.get((module, direction)) or coarsest(self.dtypes.values())

    def replay(self, dtype_here: Callable[[str], DType] | None = None) -> Replay:
        """Returns a Replay of this step for another run. `dtype_here` gives that run's dtype by module."""

        def tolerance(module: str) -> float:
            dtype = self.dtype(module)
            return 2 * MARGIN * rounding_error(coarsest([dtype, dtype_here(module)]) if dtype_here else dtype)

        return Replay(self.rng_outputs, self.tie_breaks, tolerance, replays_rng=True)


def record_step(
    step: CheckedStep, recording: Recording, source: Recording | None = None, shared: Container[str] = ()
) -> None:
    """Runs the step under test, and fills an empty recording.

    With a `source` from another machine, the step continues from each boundary with the source's value, and
    replays its RNG outputs and tie breaks. `shared` has the names of the reference's parameters.
    """
    tensors = tensors_of(step.model)
    recording.weight_dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    recording.trained = {name for name, tensor in tensors.items() if tensor.requires_grad}
    recorder, fallback = _Recorder(step, recording, source), Float32Fallback()
    tracker, recorder.shared, recorder.by_value = recorder.tracker, shared, recording.by_value
    with private.unobserved():
        for name, buffer in nn.Module.named_buffers(step.model):
            if buffer.is_floating_point() and not nn.parameter.is_lazy(buffer):
                recording.buffer_norms[name] = float(buffer.float().nan_to_num(0, 0, 0).norm())
    replay = Replay(recording.rng_outputs, recording.tie_breaks)
    if source:
        replay = source.replay(tracker.score_dtype)
    with private.record_compiled_calls() as compiled:
        run_hooked(step, "Recording the step", recorder, replay, fallback, tracker.watching())

    recording.rng_calls, recording.autocasts = replay.rng_calls, tracker.autocasts
    recording.dropout, recording.changed_choices = recorder.dropout, replay.changed
    recording.is_self_contained = not any(OUTSIDE in each for each in tracker.consumers.values())
    for path in [*recording.paths, LOSS]:
        for direction in ("forward", "backward"):
            recording.dtypes[path, direction] = tracker.dtype(path, direction)
        recording.producers[path] = sorted(tracker.producers[path] - {OUTSIDE})
        if path not in recorder.calls:
            recording.users[path] = sorted(tracker.consumers[path] - {OUTSIDE})
        if dtype := tracker.hidden_cast(path):
            recording.hidden_casts[path] = dtype
    for path, module in recorder.modules.items():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 1 or path in tracker.indexing:
                recording.row_sums.add((path, name))
    recording.never_called = list(recorder.never_called())
    recording.findings = [*step.session.findings, *_findings(tracker, fallback), *[COMPILED] * bool(compiled)]


def _findings(tracker: DtypeTracker, fallback: Float32Fallback) -> Iterator[Finding]:
    for deviation, modules in tracker.deviations.items():
        if deviation.kind == DIFFERENT:
            yield Finding(deviation.code, "warning", f"{listed(modules)}: {deviation.text}", deviation.remedy)
    if tracker.tf32_formats:
        yield from reduced_precision_findings(provenance(tracker.device, 0))
    for name, dtype in sorted(fallback.fallbacks):
        text = f"{name} fails in {dtype} on this device, and was run in float32."
        advice = "Training would raise an error there. Cast its inputs to float32."
        yield Finding("run_in_float32", "warning", text, advice)


def converted_like(recorded: Tensor | None, own: Tensor) -> Tensor:
    """Returns another run's value with this one's dtype, strides and device. Its NaN and inf are not passed on."""
    if recorded is None or own.layout != torch.strided:
        return own
    if recorded.is_floating_point() and own.is_floating_point():
        if not (usable := recorded.float() < math.inf).all():
            recorded = torch.where(usable, recorded.double(), own.detach().cpu().double())
        recorded = cast_keeping_masks(recorded, own.dtype)
    return torch.empty_like(own).copy_(recorded.to(own.dtype))


class _Recorder(BoundaryHooks):
    def __init__(self, step: CheckedStep, recording: Recording, source: Recording | None) -> None:
        super().__init__(step.model, recording.paths)
        self.recording, self.source = recording, source
        self.tracker = DtypeTracker(self, step.device)
        self.dropout: list[tuple[str, float]] = []
        self._masks: dict[int, str] = {}  # the module of each dropout in forward, by its random value
        self._last = torch.empty(0)

    def on_tensor(self, site: Site, value: Tensor) -> Tensor:
        self.tracker.note_boundary(site, value)
        if value.requires_grad:
            self.recording.differentiable.add(site.key)
        if site not in self.recording.values:
            copy = value.detach().to(CPU, copy=True)
            if not _identical(copy, self._last):  # one module's output is often the next one's input
                self._last = copy
            self.recording.values[site] = self._last
        elif self.in_backward and site.direction == "forward":
            value = self._check_recomputed(site, value)
        return converted_like(self.source.values.get(site), value) if self.source else value

    def _check_recomputed(self, site: Site, value: Tensor) -> Tensor:
        """Returns forward's value if a checkpoint recomputes another, so that later modules are not blamed."""
        first = self.recording.values[site]
        found = difference(first, value.detach().cpu())
        allowed = (
            0 if found.is_integer else math.sqrt(rounding_error(self.tracker.dtype(site.module, "forward")))
        )
        if found.error <= allowed * found.norm or site.module == OUTSIDE:
            return value
        self._add_fault(
            site.module, "recompute", f"a checkpoint recomputes its {site.tensor} with other values"
        )
        return converted_like(first, value)

    def on_dropout(self, call: DropoutCall) -> None:
        module = self.current_module
        if self.in_backward:
            if call.p and call.random_value not in self._masks:
                module = module if module != OUTSIDE else next(reversed(self._masks.values()), OUTSIDE)
                self._add_fault(module, "recompute", "a checkpoint recomputes its dropout with another mask")
            return
        self._masks[call.random_value] = module
        if module != OUTSIDE:
            self.dropout.append((module, call.p))
            self._add_fault(module, "dropout", call.fault())

    def _add_fault(self, module: str, code: str, reason: str | None) -> None:
        if reason and module != OUTSIDE:
            site = Site(module, "backward" if self.in_backward else "forward", code, OUTSIDE, (code,))
            self.recording.faults.append(Fault(len(self.recording.values), site, code, reason))

    def on_parameter_gradient(self, site: Site, gradient: Tensor) -> None:
        self.recording.values[site] = self.recording.values.get(site, 0) + gradient
        self.recording.gradient_sizes[site] = math.prod(site.key[1])

    def on_call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = sorted(non_tensor_arguments(args, kwargs).items())
        text = repr((self.modules[path].training, arguments)) if path in self.modules else ""
        checksums = self.recording.call_checksums
        checksums[path] = zlib.crc32(text.encode(), checksums.get(path, 0))
        self._add_fault(path, "dropout", module_fault(self.modules.get(path), args))

    def never_called(self) -> Iterator[str]:
        """Yields the outermost modules of which nothing ran and no weight was used."""
        reached: set[str] = set()
        for path in [*self.calls, *(path for path, users in self.tracker.consumers.items() if users)]:
            reached |= {path, *ancestors(path)}
        for path, module in self.modules.items():
            parent = path.rpartition(".")[0]
            is_outermost = parent in reached or parent not in self.modules
            if path not in reached and is_outermost and any(map(_computes, module.modules())):
                yield path


def _identical(one: Tensor, other: Tensor) -> bool:
    dense = one.layout == other.layout == torch.strided
    return dense and one.dtype == other.dtype and one.stride() == other.stride() and torch.equal(one, other)


def _computes(module: nn.Module) -> bool:
    if isinstance(module, nn.Identity | nn.Sequential | private.Dropout):
        return False
    return type(module).forward is not nn.Module.forward or bool(module._parameters)


class Comparer(BoundaryHooks):
    """Compares a run with a recording at each boundary, and continues from the recorded value.

    So errors do not propagate, and the difference at a boundary comes from one module's own code.
    """

    def __init__(
        self, model: nn.Module, recording: Recording, substitute: Substitute, ignores_outside: bool = False
    ) -> None:
        super().__init__(model, recording.paths)
        self.ignores_outside = ignores_outside
        self.recording, self.substitute = recording, substitute
        self.dropout: list[tuple[str, float]] = []
        self.unrecorded: set[Key] = set()  # the activations that only this run has
        self._differences: Differences = {}
        self._gradients: dict[Site, Tensor] = {}

    def on_tensor(self, site: Site, value: Tensor) -> Tensor:
        recorded = self.recording.values.get(site)
        if recorded is None:
            if site.direction == "forward" and value.requires_grad:
                self.unrecorded.add(site.key)
            if site.direction == "forward" or site.key not in self.recording.differentiable:
                return value
            recorded = torch.zeros(value.shape, dtype=value.dtype)  # the recorded step gave no gradient here
        if site not in self._differences and site.module != OUTSIDE:
            self._differences[site] = difference(value.detach().clone().cpu(), recorded)
        return self.substitute(site, recorded, value)

    def on_parameter_gradient(self, site: Site, gradient: Tensor) -> None:
        self._gradients[site] = self._gradients.get(site, 0) + gradient

    def on_dropout(self, call: DropoutCall) -> None:
        if not self.in_backward and self.current_module != OUTSIDE:
            self.dropout.append((self.current_module, call.p))

    def needs_backward(self) -> bool:
        """The gradient that reaches a hooked module is replaced, so the code outside need not compute it."""
        is_unused = self.ignores_outside and self.recording.is_self_contained
        return self.current_module != OUTSIDE or not is_unused

    def differences(self) -> Differences:
        """Returns them all, once the run is over and each parameter's gradient is complete."""
        for site, gradient in self._gradients.items():
            if site.key[0] in self.recording.trained:
                recorded = self.recording.values.get(site, torch.zeros_like(gradient))
                self._differences[site] = difference(gradient, recorded, skip_masks=False)
        return self._differences


def rerun(step: CheckedStep, recording: Recording, substitute: Substitute, replay: Replay) -> Differences:
    """Runs the step again on the device under test, and returns how it differs from the recording."""
    comparer = Comparer(step.model, recording, substitute)
    run_hooked(step, "Repeating the step", comparer, replay, Float32Fallback())
    return comparer.differences()
