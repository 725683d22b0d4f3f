"""Compares two implementations of a model where they differ in their tensors, parameters or dropout calls."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from nbpkg.model_check.precision.difference import coarsest, rounding_error
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE, Site
from nbpkg.model_check.precision.parts import ancestors, nearest_in
from nbpkg.model_check.precision.recording import Recording
from nbpkg.model_check.precision.rule import ONE_SIDED, Outcome
from nbpkg.results.verdict import Finding, listed


def match(outcomes: list[Outcome], here: Recording, there: Recording) -> list[Outcome]:
    """Returns the outcomes at the boundaries that both sides have, and adds to the findings.

    A tensor that only one side has is not replaced, so an error in it shows at the next boundary.
    """
    compared = {each.site for each in outcomes if each.code != ONE_SIDED and each.site.direction == "forward"}
    calls = {site.key[:2] for site in compared if site.is_output}
    modules, keys = {path for path, _ in calls}, {site.key for site in compared}
    unshared = (
        here.by_value.keys() - there.weight_dtypes.keys() | there.by_value.keys() - here.weight_dtypes.keys()
    )

    def shows_later(site: Site) -> bool:
        if not site.is_boundary:
            return site.key[0] in unshared
        is_enclosed = site.key[:2] in calls or not modules.isdisjoint([LOSS, *ancestors(site.key[0])])
        return is_enclosed and site.key not in keys and site.consumer != OUTSIDE

    kept: list[Outcome] = []
    skipped: list[Outcome] = []
    for each in outcomes:
        (skipped if each.code == ONE_SIDED and shows_later(each.site) else kept).append(each)
    if names := [each.site.key[0] or "the model" for each in skipped if each.site.is_boundary]:
        text = f"Some tensors of {listed(names)} are on only one side, and were judged by their effect on later ones."
        here.findings.append(Finding(ONE_SIDED, "note", text))
    other_rng = {key[0] for key in here.rng_calls ^ there.rng_calls}
    for each in kept:
        if each.status == "fail" and each.site.module in other_rng and each.site.is_boundary:
            each.mark("inconclusive", "its RNG calls are not those of the other side")
    return [*_dropout(here, there), *kept, *_rearranged_gradients(here, there)]


def with_other_arguments(outcomes: list[Outcome], here: Recording, there: Recording) -> set[str]:
    """Returns the modules that take an activation on only one side, as a norm with a fused residual does.

    Their other tensors may then mean something else too.
    """
    calls = {each.site.key[:2] for each in outcomes if each.code != ONE_SIDED and each.site.is_boundary}
    differentiable = here.differentiable | there.differentiable
    return {
        site.key[0]
        for site in (each.site for each in outcomes if each.code == ONE_SIDED)
        if site.key[:2] in calls and site.key in differentiable and not site.is_output
    }


def _rearranged_gradients(here: Recording, there: Recording) -> Iterator[Outcome]:
    """Compares the gradients of parameters that have other names, such as a fused QKV weight and its three parts."""
    sums: dict[str, list[Tensor]] = defaultdict(lambda: [torch.zeros(2, 1), torch.zeros(2, 1)])
    for number, (side, other) in enumerate([(here, there), (there, here)]):
        for name in sorted(side.by_value.keys() - other.weight_dtypes.keys()):
            if (module := nearest_in(name, here.paths)) is not None:
                sums[module][number] = sums[module][number] + side.by_value[name]
    for module, (ours, theirs) in sums.items():
        inside = [
            x
            for side in (here, there)
            for (path, _), x in side.dtypes.items()
            if module in (path, *ancestors(path))
        ]
        outcome = Outcome(Site(module, "backward", "parameters", OUTSIDE, (module,)), coarsest(inside))
        if not torch.equal(ours[1], theirs[1]):
            reason = "its parameters have other names and values on the two sides, so their gradients were not compared"
            outcome.mark("unchecked", reason, "other_parameters")
        else:
            outcome.error = float(torch.dist(ours[0], theirs[0]) / (theirs[0].norm() + 1e-300))
            outcome.allowed = math.sqrt(rounding_error(outcome.dtype))
            if not outcome.error <= outcome.allowed:
                outcome.mark("fail", "the gradients of its parameters differ from those of the other side")
        yield outcome


def _dropout(here: Recording, there: Recording) -> Iterator[Outcome]:
    """Compares dropout probabilities. Fused attention applies the one that eager attention leaves to a submodule."""
    if there.dropout is None or here.dropout is None:  # an older recording
        return
    ours, theirs = (
        [(nearest_in(path, here.paths), p) for path, p in side] for side in (here.dropout, there.dropout)
    )
    for is_same in (lambda a, b: a == b, lambda a, b: a in ancestors(b) or b in ancestors(a)):
        for module, p in list(ours):
            if pair := next(
                (x for x in theirs if x[1] == p and x[0] is not None and is_same(module, x[0])), None
            ):
                ours.remove((module, p))
                theirs.remove(pair)
    for module in dict.fromkeys(module for module, p in ours + theirs if p and module is not None):
        outcome = Outcome(Site(module, "forward", "dropout", OUTSIDE, (module,)), here.dtype(module))
        one, other = ([f"{p:g}" for path, p in side if path == module] for side in (ours, theirs))
        if one and other:
            outcome.mark(
                "fail",
                f"its dropout has p = {one[0]} here, and {other[0]} on the other side",
                "other_dropout",
            )
        else:
            outcome.mark(
                "inconclusive", "only one side calls one of torch's dropout functions in it", "other_dropout"
            )
        yield outcome
