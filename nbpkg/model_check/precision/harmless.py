"""Finds differences that reach neither the loss nor a gradient, such as attention's output at padded tokens."""

import torch
from torch import Tensor

from nbpkg.model_check.precision.hooks import LOSS, Site
from nbpkg.model_check.precision.recording import Differences, Recording, rerun
from nbpkg.model_check.precision.rule import Outcome
from nbpkg.model_check.precision.runs import CheckedStep
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime import ranks
from nbpkg.runtime.private import unobserved

_SAME = 1e-5  # the relative change that another order of sums can make


def excuse_harmless(
    step: CheckedStep, outcomes: list[Outcome], recording: Recording, source: Recording
) -> None:
    """Passes the failures in rows that get no gradient, if noise in those rows changes nothing else.

    A zero gradient alone does not show that: a ReLU may be off only because of the fault.
    """
    rows = _rows_without_gradient(outcomes, recording)
    if not any(ranks.all_gather(bool(rows))):
        return

    def with_noise(site: Site, _: Tensor, own: Tensor) -> Tensor:
        if site not in rows:
            return own
        noise = torch.randn(
            own.shape, generator=torch.Generator().manual_seed(site.seed), dtype=torch.float32
        )
        return torch.where(rows[site].to(own.device)[..., None], noise.to(own), own)

    substitutes = [lambda _, __, own: own, lambda _, __, own: own, with_noise]
    plain, again, noisy = (rerun(step, recording, each, source.replay()) for each in substitutes)
    if rows and _agree(plain, again, noisy):
        for outcome in (each for each in outcomes if each.site in rows):
            outcome.mark("pass", "")
            outcome.error = 0
        names = listed(site.module or "the model" for site in rows)
        text = (
            f"Some rows from {names} differ, as padded tokens may, and reach neither the loss nor a gradient."
        )
        recording.findings.append(Finding("harmless_difference", "note", text))


@unobserved()
def _rows_without_gradient(outcomes: list[Outcome], recording: Recording) -> dict[Site, Tensor]:
    """Returns which rows of each failing tensor differ, if none of those has a gradient."""
    gradients = {site.key: site for site in recording.values if site.direction == "backward"}
    found = {}
    for each in outcomes:
        if each.status == "fail" and each.site.direction == "forward" and each.row_errors is not None:
            differs, gradient = ~(each.row_errors <= each.allowed), gradients.get(each.site.key)
            if differs.any() and (gradient is None or not recording.values[gradient][differs].any()):
                found[each.site] = differs
    return found


def _agree(plain: Differences, again: Differences, noisy: Differences) -> bool:
    """Returns whether the loss, gradients and buffers of the noisy run are as near to the first run's as a repeat's."""
    results = [x for x in plain if x.direction == "backward" or x.module == LOSS or x.is_buffer]
    shared = [
        site for site in results if site in again and site in noisy
    ]  # an expert's batch may change its size
    return any(site.direction == "backward" or site.module == LOSS for site in shared) and all(
        noisy[site].finite
        and plain[site].distance(noisy[site])
        <= 4 * plain[site].distance(again[site]) + _SAME * plain[site].norm
        for site in shared
    )
