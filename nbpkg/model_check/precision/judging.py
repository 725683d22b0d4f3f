"""Records a step and judges it, as often as it takes to leave no fault hidden."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.model_check.precision import matching
from nbpkg.model_check.precision.against_recording import judge_against_recording
from nbpkg.model_check.precision.determinism import DeterminismCheck
from nbpkg.model_check.precision.harmless import excuse_harmless
from nbpkg.model_check.precision.hooks import LOSS, Site
from nbpkg.model_check.precision.new_weights import choose_new_weights, has_zeros, parameters_by_key
from nbpkg.model_check.precision.parts import is_in
from nbpkg.model_check.precision.recording import Recording, record_step
from nbpkg.model_check.precision.recording_file import RecordingFile
from nbpkg.model_check.precision.reference import Float64Reference
from nbpkg.model_check.precision.rule import Outcome, fails_on_any_rank, is_finite, judge
from nbpkg.model_check.precision.runs import CheckedStep
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime import ranks
from nbpkg.runtime.files import DISK_FULL, cannot_write
from nbpkg.runtime.private import unobserved
from nbpkg.step.prepare import prepare
from nbpkg.step.session import open_session
from nbpkg.step.tensors import tensors_of

_IGNORED_LABEL = -100


@dataclass
class Judged:
    """The outcomes of one step."""

    outcomes: list[Outcome]
    recording: Recording  # without its values, which may fill much of the disk
    nondeterminism: str | None
    zeros: set[Site]  # the tensors that are all zero, and so show little


def judge_step(
    step: CheckedStep, paths: list[str], part: list[str], reference: nn.Module | RecordingFile
) -> Judged:
    """Judges the step as it is, and unless that fails, again with other values in a new model's weights.

    The modules in `paths` are hooked, and those in `part` are reported.
    """
    first = _judge_once(step, paths, part, reference)
    has_failed = any(each.status in ("fail", "nan") or each.code == "given_nan" for each in first.outcomes)
    if any(ranks.all_gather(has_failed)):
        _blame_inputs(step, first.outcomes)
        if isinstance(reference, nn.Module) and reference is not step.model:
            first.recording.findings += matching.other_weights(step.model, reference)
        return first
    new, parameters = choose_new_weights(step.model), parameters_by_key(step.model)
    if isinstance(reference, RecordingFile):
        if not reference.second_step or not parameters.keys() >= set(reference.second_step[0].random):
            first.recording.findings += _untried({key: parameters[key] for key in new.random} if new else {})
            return first
        new, reference = reference.second_step[0], replace(reference, recording=reference.second_step[1])
    elif new:
        shared = parameters.keys() & parameters_by_key(reference).keys()
        new = new._replace(random=shared.intersection(new.random), shared=shared)
    if new:
        _merge(first, _judge_once(step.with_weights(new), first.recording.paths, part, reference))
    return first


@unobserved()
def _untried(constants: dict[str, nn.Parameter]) -> Iterator[Finding]:
    """Yields a finding on the constant parameters, by key, for which a recording has no other values."""
    matrices = [key for key, each in constants.items() if each.ndim > 1 and has_zeros(each)]
    if constants:
        modules = listed(key.partition(" ")[0] or "the model" for key in matrices or constants)
        text = f"A fault may hide behind the zeros or ones in {modules}: the recording has no other values for them."
        advice = "Check after a few steps of training, pass the other model as `reference=`, or renew an old recording."
        yield Finding("constant_weights", "inconclusive" if matrices else "warning", text, advice)


def _merge(first: Judged, second: Judged) -> None:
    """Takes the second step's failures, and its outcomes wherever the first had only zeros or rounding errors."""
    unclear = first.zeros | {x.site for x in first.outcomes if x.status == "inconclusive" and not x.code}
    signs = ("nan", "scaled_part")
    taken = {x.site: x for x in second.outcomes if x.status == "fail" or x.code in signs or x.site in unclear}
    if any(each.status in ("fail", "nan") for each in taken.values()):
        text = "This shows only once the model's initial zeros, ones and tiny weights have changed, as in training."
        first.recording.findings.append(Finding("new_weights", "note", text))
    first.outcomes = [taken.pop(each.site, each) for each in first.outcomes] + list(taken.values())
    first.zeros &= second.zeros


def _judge_once(
    step: CheckedStep, paths: list[str], part: list[str], reference: nn.Module | RecordingFile
) -> Judged:
    source = reference.recording if isinstance(reference, RecordingFile) else None
    shared = tensors_of(reference) if isinstance(reference, nn.Module) else reference.recording.weight_dtypes
    here = Recording(paths)
    with reporting_errors_of("The model"):
        record_step(step, here, source, shared)
        determinism = DeterminismCheck(step, here, source, runs=0 if step.new_weights else 1)
    if isinstance(reference, RecordingFile):
        outcomes, there = judge_against_recording(step, here, reference), reference.recording
    else:
        with reporting_errors_of("On the CPU in float64, the reference"):
            outcomes, there = _judge_against_model(step, here, reference)
    outcomes = [each for each in outcomes if is_in(each.site.module, part)]
    if reference is not step.model:
        other = matching.with_other_arguments(outcomes, here, there) if fails_on_any_rank(outcomes) else set()
        if other := set().union(*ranks.all_gather(sorted(other))) & set(paths) - set(part):
            here.values.clear()
            return _judge_once(step, [path for path in paths if path not in other], part, reference)
        outcomes = [each for each in matching.match(outcomes, here, there) if is_in(each.site.module, part)]
    with reporting_errors_of("The model"):
        excuse_harmless(step, outcomes, here, source or here)
        nondeterminism = determinism.review(outcomes)
    for each in outcomes:
        if each.status == "fail" and each.site in here.gradient_sizes:
            _blame_users(each, here.users.get(each.site.module, []))
    with unobserved():
        zeros = {site for site, value in here.values.items() if not value.any()}
    return Judged(outcomes, replace(here, values={}), nondeterminism, zeros)


def _blame_users(outcome: Outcome, users: list[str]) -> None:
    """A module that is never called does not compute its own weight's gradient."""
    if len(users) == 1:
        outcome.site = outcome.site._replace(module=users[0], tensor=outcome.site.key[0])
    elif users:
        outcome.reason += f", and that weight is used in {listed(users)}"


def _judge_against_model(
    step: CheckedStep, here: Recording, trusted: nn.Module
) -> tuple[list[Outcome], Recording]:
    """Returns the outcomes of a recorded step with `trusted` in float64 as its reference, and what that did."""
    with ExitStack() as stack:
        if trusted is not step.model:
            setup = replace(prepare(trusted, loss=step.session.loss, move=False), autocast=None)
            step = step.on(stack.enter_context(open_session(setup, plain=True)))
        reference = Float64Reference(step, here)
        reference.measure()
        compared = {
            site.module for site in reference.differences if site.direction == "forward" and site.is_boundary
        }
        if any(site.is_boundary for site in here.values) and not compared - {LOSS}:
            raise Error(
                "No output could be compared. The modules to check must return tensors, and a reference must "
                "have modules of the same names and output shapes."
            )
        outcomes = reference.confirmed(lambda: judge(here, reference))
    return outcomes, reference.side


@unobserved()
def _blame_inputs(step: CheckedStep, outcomes: list[Outcome]) -> None:
    """Names the batch or a weight as the cause of the first NaN, if the reference has that too."""
    rows = [each for each in outcomes if each.status == "nan" or each.code == "given_nan"]
    if not rows or rows[0].code == "nan":
        return
    batch, weights = step.batch.tensors(), tensors_of(step.model)
    if name := next((name for name, each in batch.items() if not is_finite(each.cpu())), None):
        cause = f"the batch holds NaN or inf, in {name}", "bad_batch"
    elif name := next((name for name, each in weights.items() if not is_finite(each.cpu())), None):
        cause = f"{name} holds NaN or inf before the step", "bad_weight"
    elif name := next((name for name, x in batch.items() if x.numel() and (x == _IGNORED_LABEL).all()), None):
        cause = f"every label in {name} is {_IGNORED_LABEL}, so the loss is a mean of nothing", "bad_batch"
    else:
        return
    for each in rows:
        each.mark("unchecked", *cause)


@contextmanager
def reporting_errors_of(who: str) -> Iterator[None]:
    """Turns an exception from the user's code into an Error that says who raised it."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in DISK_FULL:  # the hooks write while the model runs
            raise cannot_write("this step's tensors", error) from error
        raise Error(f"{who} fails on these inputs, with {describe(error)}") from error
