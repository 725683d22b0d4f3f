"""Judges a step on this device against a recording from another machine. docs/accuracy.md has the method.

`here` is the step on this device, which was fed the recorded values, and `there` is the recorded step.
A module whose RNG calls are not the recorded ones, or that was not deterministic when recorded, is inconclusive if
it differs. If the model cannot run in float64 on the CPU, a pass is within a few roundings, a failure is larger than
what perturbed inputs cause on this device, and anything in between is inconclusive.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from nbpkg.errors import describe
from nbpkg.model_check.precision.difference import MARGIN, MASKED, DType, coarsest, difference, rounding_error
from nbpkg.model_check.precision.fingerprints import OPAQUE
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE, Key, Site
from nbpkg.model_check.precision.parts import nearest_in
from nbpkg.model_check.precision.recording import Differences, Fault, Recording, converted_like, rerun
from nbpkg.model_check.precision.recording_file import RecordingFile
from nbpkg.model_check.precision.reference import Float64Reference
from nbpkg.model_check.precision.rule import ONE_SIDED, Outcome, Reference, fails_on_any_rank, judge
from nbpkg.model_check.precision.runs import CheckedStep
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime.float64 import is_inexact, perturb, to_float64
from nbpkg.runtime.private import unobserved

_FLOAT64_NOISE = 1e-6  # float64's rounding noise is at most this fraction of float32's


def judge_against_recording(step: CheckedStep, here: Recording, file: RecordingFile) -> list[Outcome]:
    """Returns the outcomes of a step, and adds to its findings."""
    there = file.recording
    _account_for_casts(here, there)
    both = _in_coarser_dtypes(here, there)
    here.hidden_casts = {
        module: dtype
        for module, dtype in here.hidden_casts.items()
        if rounding_error(dtype) > rounding_error(both.dtype(module))
    }
    differences = _differences(here, there)
    here.faults += _detached_outputs(here, there)
    here.findings += list(_limits(step, here, file))

    float64 = _float64_if_possible(step, both)  # only to learn how far rounding moves each result
    for site, exact in float64.differences.items():
        found = differences.get(site)
        if found and site.direction == "backward" and exact.norm < _FLOAT64_NOISE * found.norm:
            found.norm = exact.norm  # it is mathematically zero, and the recording holds only rounding noise
    buffers = {  # one that both sides round alike makes no difference between them
        module: buffer
        for module, buffer in float64.rounded_buffers.items()
        if len({side.weight_dtypes.get(f"{module}.{buffer.name}".lstrip(".")) for side in (here, there)}) > 1
    }

    def judge_with(fallback: dict[Site, float]) -> list[Outcome]:
        sensitivity = dict.fromkeys(differences, 0.0) | fallback | float64.sensitivity
        return judge(here, Reference(differences, sensitivity, buffers, there))

    outcomes = float64.confirmed(lambda: judge_with({}))
    if fails_on_any_rank([outcome for outcome in outcomes if outcome.site not in float64.sensitivity]):
        # The device's own sensitivity can make a failure inconclusive, but never a pass.
        lenient = judge_with(_sensitivity_on_device(step, here, both))
        failing = {outcome.site for outcome in lenient if outcome.status == "fail"}
        for outcome in outcomes:
            if outcome.status == "fail" and outcome.site not in failing:
                outcome.mark("inconclusive", "it differs, and only float64 could tell rounding from a fault")
    for outcome in outcomes:
        if outcome.status == "fail" and not outcome.code:
            _explain_failure(outcome, here, file, float64)
    return outcomes + _only_recorded(here, there)


def _account_for_casts(here: Recording, there: Recording) -> None:
    """Lowers a module's dtype to the one that its inputs or weights were rounded to, if that is less precise."""

    def coarsen(side: Recording, module: str, directions: set[str], dtype: DType) -> None:
        for row in side.dtypes.keys() & {(module, direction) for direction in directions}:
            side.dtypes[row] = coarsest([side.dtypes[row], dtype])

    hooked = {*here.paths, LOSS}
    for (path, direction), inner in list(there.dtypes.items()):
        if (
            path not in hooked and (outer := nearest_in(path, hooked)) is not None
        ):  # it is that module's code here
            coarsen(there, outer, {direction}, inner)
    for site, value in here.values.items():
        if value.is_floating_point() and site in there.values and site not in here.gradient_sizes:
            theirs = there.values[site]
            if not torch.equal(theirs.to(value.dtype).to(theirs.dtype), theirs):
                here.downcast[site] = value.dtype
                coarsen(here, site.consumer, {site.direction, "backward"}, value.dtype)
    for name in here.trained | {name for name in here.weight_dtypes if name.endswith(("weight", "bias"))}:
        for side, other in [(here, there), (there, here)]:
            dtype = side.weight_dtypes.get(name)
            if dtype and dtype.is_floating_point and dtype != other.weight_dtypes.get(name):
                coarsen(side, name.rpartition(".")[0], {"forward", "backward"}, dtype)


def _in_coarser_dtypes(here: Recording, there: Recording) -> Recording:
    """Returns the recorded step with the coarser of the two sides' dtypes. It shares `here.findings`."""
    dtypes = {row: coarsest([dtype, there.dtypes.get(row, dtype)]) for row, dtype in here.dtypes.items()}
    weights = dict(here.weight_dtypes)
    for name, dtype in there.weight_dtypes.items():
        if name in weights and dtype.is_floating_point and weights[name].is_floating_point:
            weights[name] = coarsest([weights[name], dtype])
    ours = {
        name: getattr(here, name)
        for name in ("paths", "trained", "downcast", "findings", "changed_choices", "is_self_contained")
    }
    return replace(there, dtypes=dtypes, weight_dtypes=weights, **ours)


@unobserved()
def _differences(here: Recording, there: Recording) -> Differences:
    """Compares the two sides' values. A gradient that only one side has is zero on the other."""
    found = {}
    for site in dict.fromkeys([*there.values, *here.values]):
        if site.module == OUTSIDE:
            continue
        ours, theirs = here.values.get(site), there.values.get(site)
        if ours is None or theirs is None:
            if not _expects_gradient(here if ours is None else there, site):
                continue
            ours = torch.zeros_like(there.values[site]) if ours is None else ours
            theirs = torch.zeros_like(ours) if theirs is None else theirs
        if theirs.dtype == torch.float16 and ours.dtype != torch.float16:  # its masks hold a smaller number
            theirs = torch.where((theirs <= MASKED) & (ours < -1e30), ours.float(), theirs.float())
        is_sketch = site in here.gradient_sizes or site in there.gradient_sizes
        found[site] = difference(theirs, ours, skip_masks=not is_sketch)
    return found


def _detached_outputs(here: Recording, there: Recording) -> Iterator[Fault]:
    """Yields the first module that detaches its output on one side. Its caller's gradient would be blamed otherwise."""
    gradients = {site.key: (n, site) for n, site in enumerate(here.values) if site.direction == "backward"}
    recorded = {site.key: site for site in there.values if site.direction == "backward"}
    trained = {name.rpartition(".")[0] for name in here.trained}
    calls = {key[:2] for key in here.differentiable & there.differentiable if key[2] == "in"}
    for site in (
        each
        for each in here.values
        if each.is_output and each.direction == "forward" and each in there.values
    ):
        if site.key[:2] not in calls and site.module not in trained:
            continue
        ours, theirs = (site.key in side.differentiable for side in (here, there))
        if theirs and not ours and site.key in recorded and there.values[recorded[site.key]].any():
            reason = "it gives no gradient, where the recording gives one"
        elif ours and not theirs and site.key in gradients and here.values[gradients[site.key][1]].any():
            reason = "it gives a gradient, where the recording gives none"
        else:
            continue
        start_of_backward = min((position for position, _ in gradients.values()), default=len(here.values))
        yield Fault(start_of_backward, site._replace(direction="backward"), "missing_gradient", reason)
        return


def _expects_gradient(side: Recording, site: Site) -> bool:
    """Returns whether a site is a gradient that a step should give. If not, the cause shows upstream."""
    is_differentiable = site.key in side.differentiable or site.key[0] in side.weight_dtypes
    return site.direction == "backward" and is_differentiable and (site.module, "backward") in side.dtypes


def _only_recorded(here: Recording, there: Recording) -> list[Outcome]:
    reason = "the recording has this tensor, and this step does not compute it"
    return [
        Outcome(site, there.dtype(site.module, site.direction), "unchecked", reason, ONE_SIDED)
        for site in there.values
        if site not in here.values and not _expects_gradient(here, site) and not site.is_buffer
        if site.module != OUTSIDE
    ]


def _float64_if_possible(step: CheckedStep, both: Recording) -> Float64Reference:
    """Returns an empty reference, and adds a finding, if the model does not run on the CPU in float64."""
    reference = Float64Reference(step, both)
    try:
        reference.measure()
    except Exception as error:  # the model's own code may raise anything
        cause = describe(error).splitlines()[0]
        text = f"The model does not run on the CPU in float64 ({cause}), so tolerances are a few roundings."
        both.findings.append(Finding("no_float64", "note", text))
        return Float64Reference(step, both)
    return reference


def _sensitivity_on_device(step: CheckedStep, here: Recording, both: Recording) -> dict[Site, float]:
    """Returns how far results move on this device when their modules' inputs are perturbed."""

    def substitute(site: Site, _: Tensor, own: Tensor) -> Tensor:
        recorded = both.values.get(site)
        if recorded is not None and is_inexact(recorded):
            by = 2 * rounding_error(both.dtype(site.consumer, site.direction))
            recorded = perturb(to_float64(recorded), by, site.seed)
        return converted_like(recorded, own)

    return {site: found.error for site, found in rerun(step, here, substitute, both.replay()).items()}


def _explain_failure(outcome: Outcome, here: Recording, file: RecordingFile, float64: Reference) -> None:
    """Makes a failure inconclusive if nondeterminism explains it, and otherwise adds what else differs."""
    site, there = outcome.site, file.recording
    if MARGIN * file.rerun_errors.get(site, 0) >= outcome.error * outcome.scale > 0:
        outcome.mark("inconclusive", "it was not deterministic where it was recorded", "not_deterministic")
    elif site.module in _called_differently(here, there):
        reason = f"{outcome.reason}, but its mode or its non-tensor arguments are not the recorded ones"
        outcome.mark("fail", reason, "other_arguments")
    elif site in float64.differences and float64.differences[site].error > outcome.allowed * outcome.scale:
        reason = (
            "it differs in float64 too, so the two sides compute different things, and either may be wrong"
        )
        outcome.mark("fail", reason, "differs_in_float64")
    elif site in float64.differences:
        outcome.mark("fail", f"{outcome.reason}, and in float64 it agrees, so the fault is on this side")


def _modules_of(keys: set[Key]) -> set[str]:
    return {key[0] for key in keys} - {OUTSIDE}


def _called_differently(here: Recording, there: Recording) -> list[str]:
    recorded = there.call_checksums
    return [path for path, ours in here.call_checksums.items() if recorded.get(path, ours) != ours]


def _limits(step: CheckedStep, here: Recording, file: RecordingFile) -> Iterator[Finding]:
    """Yields what the comparison does not cover."""

    def names(paths: list[str]) -> str:
        return listed([path or "the model" for path in paths])

    there = file.recording
    if random := sorted(_modules_of(here.rng_calls | there.rng_calls)):
        text = f"Random numbers were taken from the recording, and not checked, in {names(random)}."
        yield Finding("random", "note", text)
    if called := _called_differently(here, there):
        text = f"Called in another mode, or with other non-tensor arguments, than recorded: {names(called)}."
        yield Finding("other_arguments", "warning", text, "Check that this is intended.")
    if objects := [name for name, text in file.fingerprints["arguments"].items() if text == OPAQUE]:
        yield Finding("batch_objects", "note", f"Objects in the batch were not compared: {listed(objects)}.")
    if step.objective.name != file.origin["loss"]:
        text = f"The recorded loss was {file.origin['loss']}."
        yield Finding("other_loss", "warning", text, "Give both sides the same `loss=`.")
    for each in there.findings:
        if each not in here.findings:
            yield replace(each, text=f"In the recording: {each.text}")
