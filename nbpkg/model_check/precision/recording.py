"""Records a step at its module boundaries, and measures later runs against that recording."""

import math
import zlib
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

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
from nbpkg.model_check.precision.dtypes import DtypeTracker
from nbpkg.model_check.precision.fingerprints import non_tensor_arguments
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE, BoundaryHooks, Convert, Key, Site
from nbpkg.model_check.precision.replay import Replay, TensorsByKey
from nbpkg.model_check.precision.upcasting import Float32Fallback
from nbpkg.results.provenance import provenance, reduced_precision_findings
from nbpkg.results.verdict import COMPILED, Finding, listed
from nbpkg.runtime import private
from nbpkg.runtime.deviations import DIFFERENT
from nbpkg.runtime.devices import CPU
from nbpkg.step.step import Step
from nbpkg.step.tensors import tensors_of

Differences = dict[Site, Difference]
# Takes a site, its recorded value and the run's own, and returns the one that the run continues with.
Substitute = Callable[[Site, Tensor, Tensor], Tensor]


@dataclass
class Recording:
    """One step, as plain data on the host or on disk."""

    paths: list[str]  # the modules that were hooked
    values: MutableMapping[Site, Tensor] = field(default_factory=dict)  # in the order of the step
    rng_outputs: TensorsByKey = field(default_factory=dict)
    tie_breaks: TensorsByKey = field(default_factory=dict)
    rng_calls: set[Key] = field(default_factory=set)
    gradient_sizes: dict[Site, int] = field(default_factory=dict)  # of parameters, whose values are sketches
    differentiable: set[Key] = field(default_factory=set)  # the tensors for which a gradient is expected
    dtypes: dict[tuple[str, str], DType] = field(default_factory=dict)  # by module and direction
    weight_dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of buffers too
    call_checksums: dict[str, int] = field(default_factory=dict)  # of modes and non-tensor arguments
    findings: list[Finding] = field(default_factory=list)  # on how the step differed from real training
    # A file does not hold the rest.
    trained: set[str] = field(default_factory=set)  # the tensors that require a gradient
    row_sums: set[tuple[str, str]] = field(default_factory=set)  # parameters whose gradient is a sum of rows
    hidden_casts: dict[str, torch.dtype] = field(default_factory=dict)  # by module
    producers: dict[str, list[str]] = field(default_factory=dict)  # as in `DtypeTracker`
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


def run_hooked(
    step: Step,
    hooks: BoundaryHooks,
    replay: Replay,
    *contexts: AbstractContextManager[Any],
    convert: Convert = torch.clone,
    backward: bool = True,
) -> None:
    """Runs a step inside `contexts`, from a fixed seed and with dropout off, and then restores the model.

    `convert` copies each tensor of the batch.
    """

    def hooked_loss(*args: Any) -> Tensor:
        return hooks.call(LOSS, step.objective, args, {})

    batch = step.batch.map(convert)
    with step.isolated(seed=0), ExitStack() as stack:
        for module in step.model.modules():
            if isinstance(module, nn.RMSNorm) and module.eps is None:  # it would depend on the dtype
                module.eps = torch.finfo(torch.float32).eps
        for each in [*contexts, replay.active(hooks), hooks.installed()]:
            stack.enter_context(each)
        loss = step.forward(batch, hooked_loss if "" in hooks.modules else None)  # only with the root module
        hooks.in_backward = True
        if backward:
            step.backward(loss)


def record_step(step: Step, recording: Recording, source: Recording | None = None) -> None:
    """Runs the step under test, and fills an empty recording.

    With a `source` from another machine, the step continues from each boundary with the source's value, and
    replays its RNG outputs and tie breaks.
    """
    tensors = tensors_of(step.model)
    recording.weight_dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    recording.trained = {name for name, tensor in tensors.items() if tensor.requires_grad}
    recorder, fallback = _Recorder(step, recording, source), Float32Fallback()
    tracker = recorder.tracker
    replay = Replay(recording.rng_outputs, recording.tie_breaks)
    if source:
        replay = source.replay(tracker.score_dtype)
    with private.record_compiled_calls() as compiled:
        run_hooked(step, recorder, replay, fallback, tracker.watching())

    recording.rng_calls, recording.autocasts = replay.rng_calls, tracker.autocasts
    for path in [*recording.paths, LOSS]:
        for direction in ("forward", "backward"):
            recording.dtypes[path, direction] = tracker.dtype(path, direction)
        recording.producers[path] = sorted(tracker.producers[path] - {OUTSIDE})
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
    def __init__(self, step: Step, recording: Recording, source: Recording | None) -> None:
        super().__init__(step.model, recording.paths)
        self.recording, self.source = recording, source
        self.tracker = DtypeTracker(self, step.device)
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
        return converted_like(self.source.values.get(site), value) if self.source else value

    def on_parameter_gradient(self, site: Site, gradient: Tensor) -> None:
        self.recording.values[site] = self.recording.values.get(site, 0) + gradient
        self.recording.gradient_sizes[site] = math.prod(site.key[1])

    def on_call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = sorted(non_tensor_arguments(args, kwargs).items())
        text = repr((self.modules[path].training, arguments)) if path in self.modules else ""
        checksums = self.recording.call_checksums
        checksums[path] = zlib.crc32(text.encode(), checksums.get(path, 0))

    def never_called(self) -> Iterator[str]:
        """Yields the outermost modules of which nothing ran and no weight was used."""
        reached: set[str] = set()
        for path in [*self.calls, *(path for path, users in self.tracker.consumers.items() if users)]:
            names = path.split(".")
            reached |= {".".join(names[:length]) for length in range(len(names) + 1)}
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

    def __init__(self, model: nn.Module, recording: Recording, substitute: Substitute) -> None:
        super().__init__(model, recording.paths)
        self.recording, self.substitute = recording, substitute
        self._differences: Differences = {}
        self._gradients: dict[Site, Tensor] = {}

    def on_tensor(self, site: Site, value: Tensor) -> Tensor:
        recorded = self.recording.values.get(site)
        if recorded is None:
            if site.direction == "forward" or site.key not in self.recording.differentiable:
                return value
            recorded = torch.zeros(value.shape, dtype=value.dtype)  # the recorded step gave no gradient here
        if site not in self._differences and site.module != OUTSIDE:
            self._differences[site] = difference(value.detach().clone().cpu(), recorded)
        return self.substitute(site, recorded, value)

    def on_parameter_gradient(self, site: Site, gradient: Tensor) -> None:
        self._gradients[site] = self._gradients.get(site, 0) + gradient

    def differences(self) -> Differences:
        """Returns them all, once the run is over and each parameter's gradient is complete."""
        for site, gradient in self._gradients.items():
            if site.key[0] in self.recording.trained:
                recorded = self.recording.values.get(site, torch.zeros_like(gradient))
                self._differences[site] = difference(gradient, recorded, skip_masks=False)
        return self._differences


def rerun(step: Step, recording: Recording, substitute: Substitute, replay: Replay) -> Differences:
    """Runs the step again on the device under test, and returns how it differs from the recording."""
    comparer = Comparer(step.model, recording, substitute)
    run_hooked(step, comparer, replay, Float32Fallback())
    return comparer.differences()
