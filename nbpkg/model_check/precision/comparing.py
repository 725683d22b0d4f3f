"""Judging a step on this device by a recording from another. docs/recordings.md explains the method."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Error, describe
from nbpkg.model_check.precision.choices import Draws
from nbpkg.model_check.precision.dtypes import MARGIN, MASKED, Row, coarsest, is_inexact, unit
from nbpkg.model_check.precision.fingerprints import fingerprints, other_batch, other_weights
from nbpkg.model_check.precision.following import Follower, Measures, measure
from nbpkg.model_check.precision.judging import Outcome, judge
from nbpkg.model_check.precision.parts import lies_in
from nbpkg.model_check.precision.plain import OBJECT
from nbpkg.model_check.precision.recording import Recording, Trial, fed
from nbpkg.model_check.precision.reference import Reference, refer, shake
from nbpkg.model_check.precision.repeating import blames_anywhere
from nbpkg.model_check.precision.saved import Saved
from nbpkg.model_check.precision.taps import OUTSIDE, Place, Taps, unobserved
from nbpkg.model_check.precision.widening import FillingGaps, shaken, wide
from nbpkg.results.verdict import Finding, listed

_NOISE = 1e-6  # what rounding leaves in float64, at most, as a share of what it leaves in float32


def recorded_part(saved: Saved, part: list[str] | None, known: list[str]) -> list[str]:
    """Returns the modules to compare, which are by default all that were recorded."""
    held = saved.origin["modules"] or [""]
    for path in part or []:
        if not lies_in(path, held):
            raise Error(f"The recording holds only {', '.join(held)}, and not all of {path or 'the model'}.")
    for path in held:
        if path not in known:
            near = ", ".join(filter(None, get_close_matches(path, known, n=3, cutoff=0)))
            raise Error(f"The recording is of {path}, which this model lacks. The nearest are: {near}.")
    return part or held


def refuse_another_start(trial: Trial, saved: Saved) -> None:
    """Raises unless the weights and the batch are those that were recorded."""
    here, sentences = fingerprints(trial.session.model, trial.batch), []
    if found := other_weights(here, saved.fingerprints):
        sentences.append(f"The recording was made with other weights: {listed(found, between='; ')}.")
    if found := other_batch(here, saved.fingerprints):
        sentences.append(f"The recording was made with another batch: {listed(found, between='; ')}.")
    if sentences:
        advice = (
            "Nothing was compared. Copy them from one machine to the other: a seed may not give the same."
        )
        raise Error(" ".join([*sentences, advice]))


def compare(trial: Trial, here: Recording, saved: Saved) -> list[Outcome]:
    """Returns the outcomes on a step that was fed from `saved`, and adds to its `findings`."""
    there = saved.recording
    _count_casts(here, there)
    both = _in_both_dtypes(here, there)
    here.hidden = {
        module: dtype for module, dtype in here.hidden.items() if unit(dtype) > unit(both.dtype(module))
    }
    measures = _measures(here, there)
    here.findings += list(_limits(trial, here, saved))
    try:
        float64 = refer(trial, both)
    except Exception as error:
        float64 = Reference({}, {}, {})
        text = (
            f"The model does not run on the CPU in float64 ({describe(error).splitlines()[0]}), so no module "
            "was allowed more than a few roundings."
        )
        here.findings.append(Finding("no_float64", "note", text))
    for place, exact in float64.exact.items():
        if place.direction == "backward" and place in measures and exact.size < _NOISE * measures[place].size:
            measures[place].size = exact.size  # it is zero on paper, and the recording holds only rounding
    rounded = {  # a buffer that both sides round alike makes no difference between them
        module: buffer
        for module, buffer in float64.rounded.items()
        if len({side.stored.get(f"{module}.{buffer.name}".lstrip(".")) for side in (here, there)}) > 1
    }

    def judged(moved: dict[Place, float]) -> list[Outcome]:
        known = dict.fromkeys(measures, 0.0) | moved | float64.moved
        return judge(here, Reference(measures, known, rounded, there.dtypes))

    outcomes = judged({})
    if blames_anywhere(outcomes):
        if float64.exact:  # a kink, such as a maximum's, may lie on the other side
            shake(trial, both, float64, sign=-1)
            outcomes = judged({})
        if blames_anywhere([outcome for outcome in outcomes if outcome.place not in float64.moved]):
            _spare_the_sensitive(outcomes, judged(_moved_on_the_device(trial, here, both)))
    for outcome in outcomes:
        _explain(outcome, here, saved, float64)
    return outcomes + _only_recorded(here, there)


def _count_casts(here: Recording, there: Recording) -> None:
    """Has a module judged by the dtype that its inputs or weights were rounded to, even if it works in a finer."""

    def coarsen(side: Recording, row: Row, dtype: torch.dtype) -> None:
        if row in side.dtypes:
            side.dtypes[row] = coarsest([side.dtypes[row], dtype])

    for place, value in here.values.items():
        if value.is_floating_point() and place in there.values and place not in here.sketched:
            theirs = there.values[place]
            if not torch.equal(theirs.to(value.dtype).to(theirs.dtype), theirs):
                here.narrowed[place] = value.dtype
                for direction in {place.direction, "backward"}:
                    coarsen(here, (place.taker, direction), value.dtype)
    for name in here.trained | {name for name in here.stored if name.endswith(("weight", "bias"))}:
        for side, other in [(here, there), (there, here)]:
            dtype = side.stored.get(name, torch.int64)
            if dtype.is_floating_point and dtype != other.stored.get(name):
                for direction in ("forward", "backward"):
                    coarsen(side, (name.rpartition(".")[0], direction), dtype)


def _in_both_dtypes(here: Recording, there: Recording) -> Recording:
    """Returns the recorded step as float64 is to follow it, to learn how far the two dtypes move each result."""
    dtypes = {row: coarsest([dtype, there.dtypes.get(row, dtype)]) for row, dtype in here.dtypes.items()}
    stored = dict(here.stored)
    for name, dtype in there.stored.items():
        if name in stored and dtype.is_floating_point and stored[name].is_floating_point:
            stored[name] = coarsest([stored[name], dtype])
    own = {name: getattr(here, name) for name in ("paths", "trained", "narrowed", "findings")}
    return replace(there, dtypes=dtypes, stored=stored, **own)


@unobserved()
def _measures(here: Recording, there: Recording) -> Measures:
    """Measures each recorded value against this step's. A gradient that came on one side only is zero on the other."""
    found = {}
    for place in dict.fromkeys([*there.values, *here.values]):
        own, theirs = here.values.get(place), there.values.get(place)
        if place.module == OUTSIDE:
            continue
        if own is None or theirs is None:
            lacking = here if own is None else there
            if place.direction == "forward" or not _is_reached(place, lacking):
                continue
            own = torch.zeros_like(there.values[place]) if own is None else own
            theirs = torch.zeros_like(own) if theirs is None else theirs
        if theirs.dtype == torch.float16 and own.dtype != torch.float16:  # its masks have a smaller number
            theirs = torch.where((theirs <= MASKED) & (own < -1e30), own.float(), theirs.float())
        found[place] = measure(theirs, own, masks=place not in here.sketched and place not in there.sketched)
    return found


def _is_reached(place: Place, side: Recording) -> bool:
    """Returns whether a step expects this gradient. If not, the cause lies upstream, and shows there."""
    ahead = place.edge in side.attached or place.edge[0] in side.stored  # type: ignore[index]
    return ahead and (place.module, "backward") in side.dtypes


def _only_recorded(here: Recording, there: Recording) -> list[Outcome]:
    reason = "the recording has this tensor, and this step does not compute it"
    return [
        Outcome(place, there.dtype(place.module, place.direction), "unchecked", reason)
        for place in there.values
        if place.module != OUTSIDE and place not in here.values
        if place.direction == "forward" or not _is_reached(place, here)
    ]


def _moved_on_the_device(trial: Trial, here: Recording, both: Recording) -> dict[Place, float]:
    """Returns how far results move here when inputs are shaken. It can excuse a module, but earns no pass."""

    def give(place: Place, _: Tensor, own: Tensor) -> Tensor:
        recorded = both.values.get(place)
        if recorded is not None and is_inexact(recorded):
            by = 2 * unit(both.dtype(place.taker, place.direction))
            recorded = shaken(wide(recorded), by, zlib.crc32(repr(place).encode()))
        return fed(recorded, own)

    follower = Follower(here, give)
    taps = Taps(trial.session.model, here.paths, follower)
    with trial.rewound(), FillingGaps(), Draws(taps, both.draws):
        trial.step(taps, trial.batch.converted(torch.clone), both.picks, both.tie)
    return {place: each.gap for place, each in follower.finish().items()}


def _spare_the_sensitive(outcomes: list[Outcome], lenient: list[Outcome]) -> None:
    failing = {outcome.place for outcome in lenient if outcome.status == "fail"}
    for outcome in outcomes:
        if outcome.status == "fail" and outcome.place not in failing:
            outcome.status = "inconclusive"
            outcome.reason = (
                "it differs from the recording, and only a run in float64 could tell rounding from a fault"
            )


def _explain(outcome: Outcome, here: Recording, saved: Saved, float64: Reference) -> None:
    """Takes back the blame that chance explains, and adds what else differs to the rest."""
    if outcome.status != "fail":
        return
    place, there = outcome.place, saved.recording
    if place.module in _drawing(here.drawn ^ there.drawn):
        outcome.status, outcome.reason = (
            "inconclusive",
            "its random numbers are not drawn as they were recorded",
        )
    elif MARGIN * saved.strays.get(place, 0) >= outcome.error * outcome.scale > 0:
        outcome.status, outcome.reason = "inconclusive", "it was not deterministic where it was recorded"
        outcome.code = "not_deterministic"
    elif place.module in _otherwise_called(here, there):
        outcome.reason += ", but its mode or its arguments other than tensors are not the recorded ones"
        outcome.code = "other_arguments"
    elif place in float64.exact and float64.exact[place].gap > outcome.allowed * outcome.scale:
        outcome.reason = (
            "it differs in float64 too, so the two sides run different code or the recorded side is wrong"
        )
        outcome.code = "differs_in_float64"


def _drawing(serials: set[Any]) -> set[str]:
    return {serial[0] for serial in serials} - {OUTSIDE}


def _otherwise_called(here: Recording, there: Recording) -> list[str]:
    return [
        path for path, settings in here.settings.items() if there.settings.get(path, settings) != settings
    ]


def _limits(trial: Trial, here: Recording, saved: Saved) -> Iterator[Finding]:
    """Yields what the comparison does not cover."""

    def names(paths: list[str]) -> str:
        return listed([path or "the model" for path in paths])

    there = saved.recording
    if drawing := sorted(_drawing(here.drawn | there.drawn)):
        text = f"Random numbers were taken from the recording, and not checked, in {names(drawing)}."
        yield Finding("random", "note", text)
    if called := _otherwise_called(here, there):
        text = f"Called otherwise than recorded, apart from tensors: {names(called)}."
        yield Finding("other_arguments", "warning", text, "Check that this is meant.")
    if objects := [name for name, text in saved.fingerprints["arguments"].items() if text == OBJECT]:
        yield Finding("batch_objects", "note", f"Objects in the batch were not compared: {listed(objects)}.")
    if trial.objective.name != saved.origin["loss"]:
        text = f"The recorded loss was {saved.origin['loss']}."
        yield Finding("other_loss", "warning", text, "Give both sides the same `loss=`.")
    for each in there.findings:
        if each not in here.findings:
            yield replace(each, text=f"In the recording: {each.text}")
