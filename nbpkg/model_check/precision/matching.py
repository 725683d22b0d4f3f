"""Compares two implementations of a model where they differ in their tensors, parameters or dropout calls."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from nbpkg.model_check.precision.difference import MARGIN, coarsest, rounding_error
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE, Site
from nbpkg.model_check.precision.parts import ancestors, nearest_in
from nbpkg.model_check.precision.recording import Recording
from nbpkg.model_check.precision.rule import ONE_SIDED, Outcome
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime.private import unobserved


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
        is_gradient_of_batch = (
            site.direction == "backward" and site.consumer == OUTSIDE and site.module != LOSS
        )
        return is_enclosed and site.key not in keys and not is_gradient_of_batch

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
    return [*_dropout(here, there, other_rng), *kept, *_rearranged_gradients(here, there, kept)]


def with_other_arguments(outcomes: list[Outcome], here: Recording, there: Recording) -> set[str]:
    """Returns the modules that take an activation on only one side, as a norm with a fused residual does.

    Their other tensors may then mean something else too.
    """
    compared = {each.site.key for each in outcomes if each.code != ONE_SIDED and each.site.is_boundary}
    calls, one_sided = {key[:2] for key in compared}, (here.differentiable | there.differentiable) - compared
    return {key[0] for key in one_sided if key[:2] in calls and key[2] == "in"}


@unobserved()
def other_weights(model: nn.Module, reference: nn.Module) -> Iterator[Finding]:
    """Yields a warning if parameters of the same name have other values, which would explain a failure."""
    theirs = dict(reference.named_parameters())
    if names := [
        name
        for name, ours in model.named_parameters()
        if name in theirs and ours.shape == theirs[name].shape
        if not torch.allclose(
            ours.detach().cpu().float(), theirs[name].detach().cpu().float(), 0.01, 1e-7, True
        )
    ]:
        text = f"The reference has other values in {listed(names)}."
        yield Finding("other_weights", "warning", text, "Copy the same weights into both.")


def _rearranged_gradients(here: Recording, there: Recording, others: list[Outcome]) -> Iterator[Outcome]:
    """Compares the gradients of parameters that have other names, such as a fused QKV weight and its three parts."""
    sums: dict[str, list[Tensor]] = defaultdict(lambda: [torch.zeros(3, 1, dtype=torch.float64)] * 2)
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for number, (side, other) in enumerate([(here, there), (there, here)]):
        for name in sorted(side.by_value.keys() - other.weight_dtypes.keys()):
            if (module := nearest_in(name, here.paths)) is not None:
                sums[module][number] = sums[module][number] + side.by_value[name]
                parts[module][name] = side.by_value[name]
    for module, (ours, theirs) in sums.items():
        inside = [
            x
            for side in (here, there)
            for (path, _), x in side.dtypes.items()
            if module in (path, *ancestors(path))
        ]
        outcome = Outcome(Site(module, "backward", "parameters", OUTSIDE, (module,)), coarsest(inside))
        if not torch.equal(ours[2], theirs[2]):
            reason = "its parameters have other names and values on the two sides, so their gradients were not compared"
            outcome.mark("unchecked", reason, "other_parameters")
        else:
            forward = [x.error for x in others if x.site[:2] == (module, "forward") and x.status == "pass"]
            _judge_sums(outcome, ours, theirs, parts[module], max(forward, default=0))
        yield outcome


def _judge_sums(
    outcome: Outcome, ours: Tensor, theirs: Tensor, parts: dict[str, Tensor], forward: float
) -> None:
    """`forward` is the module's rounding error in forward. A large one, as of a sharp softmax, grows in backward."""
    plain, root = (float(torch.dist(ours[n], theirs[n]) / (theirs[n].norm() + 1e-300)) for n in (0, 1))
    rounding = rounding_error(outcome.dtype)
    outcome.error, outcome.allowed = max(plain, root), math.sqrt(rounding)
    if not outcome.error <= max(outcome.allowed, 3 * MARGIN * forward):
        outcome.mark("fail", "the gradients of its parameters differ from those of the other side")
    elif outcome.error > outcome.allowed or plain > MARGIN**2 * rounding:
        outcome.mark(
            "inconclusive", "its parameters' gradients differ a little more than rounding would", "unshared"
        )
    elif scaled := [name for name, part in parts.items() if _is_scaled(part, ours, theirs, rounding)]:
        reason = f"the gradient of {listed(scaled)} seems to have another scale on the two sides"
        outcome.mark("inconclusive", reason, "scaled_part")


def _is_scaled(part: Tensor, ours: Tensor, theirs: Tensor, rounding: float) -> bool:
    """Regresses the difference of two summed sketches on one part's, so that a small part's wrong scale stands out."""
    x, difference = part[1].double(), ours[1] - theirs[1]
    slope = x @ difference / (x @ x)
    standard_error = (x * (difference - slope * x)).norm() / (x @ x)
    has_enough_sums = x @ x > 5 * x.square().max()  # equal weights, as in a new bias, share one
    is_above_noise = part[0].norm() > rounding * theirs[0].norm()  # a key's bias has only rounding error
    return bool(
        has_enough_sums and is_above_noise and slope.abs() > max(MARGIN * rounding, 6 * standard_error)
    )


def _dropout(here: Recording, there: Recording, other_rng: set[str]) -> Iterator[Outcome]:
    """Compares dropout probabilities. `other_rng` has the modules whose other random operators differ."""
    if there.dropout is None or here.dropout is None:  # an older recording
        return
    ours, theirs = (
        list(
            dict.fromkeys(
                (module, p) for path, p in side if (module := nearest_in(path, here.paths)) is not None
            )
        )
        for side in (here.dropout, there.dropout)
    )
    ours, theirs = [x for x in ours if x not in theirs], [x for x in theirs if x not in ours]
    for module, p in list(
        ours
    ):  # fused attention applies the dropout that eager attention leaves to a submodule
        related = [
            x for x in theirs if x[1] == p and (module in ancestors(x[0]) or x[0] in ancestors(module))
        ]
        if related:
            ours.remove((module, p))
            theirs.remove(related[0])
    for module in dict.fromkeys(module for module, p in ours + theirs if p):
        outcome = Outcome(Site(module, "forward", "dropout", OUTSIDE, (module,)), here.dtype(module))
        one, other = (max((p for path, p in side if path == module), default=0) for side in (ours, theirs))
        if other_rng.isdisjoint([module, *ancestors(module)]):
            outcome.mark(
                "fail", f"its dropout has p = {one:g} here, and {other:g} on the other side", "other_dropout"
            )
        else:
            outcome.mark(
                "inconclusive", "one side has its own dropout in it, which is not checked", "other_dropout"
            )
        yield outcome
