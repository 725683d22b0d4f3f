"""Finds differences that reach neither the loss nor a gradient, such as attention's output at padded tokens."""

import torch
from torch import Tensor

from nbpkg.model_check.precision.difference import rounding_error
from nbpkg.model_check.precision.hooks import LOSS, OUTSIDE, Site
from nbpkg.model_check.precision.recording import Differences, Recording, rerun
from nbpkg.model_check.precision.rule import Outcome
from nbpkg.model_check.precision.runs import CheckedStep
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime import ranks
from nbpkg.runtime.private import unobserved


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
    if rows and _agree(plain, again, noisy, recording):
        for outcome in (each for each in outcomes if each.site in rows):
            outcome.mark("pass", "")
            outcome.error, outcome.code = 0, ""
        names = listed(site.module or "the model" for site in rows)
        text = (
            f"In {names}, some positions differ, as padding may, but reach neither the loss nor a gradient."
        )
        recording.findings.append(Finding("harmless_difference", "note", text))


@unobserved()
def _rows_without_gradient(outcomes: list[Outcome], recording: Recording) -> dict[Site, Tensor]:
    """Returns which rows of each failing tensor differ, if none of those has a gradient."""
    gradients = {site.key: site for site in recording.values if site.direction == "backward"}
    found = {}
    for each in outcomes:
        differs = each.status == "fail" or each.code == "wrong_row"
        if differs and each.site.direction == "forward" and each.row_errors is not None:
            rows, gradient = ~(each.row_errors <= each.allowed), gradients.get(each.site.key)
            if rows.any() and (gradient is None or not recording.values[gradient][rows].any()):
                found[each.site] = rows
    return found


def _agree(plain: Differences, again: Differences, noisy: Differences, recording: Recording) -> bool:
    """Returns whether the step's results in the noisy run are as near to the first run's as a repeat's are.

    Inside the step they may differ, since noise can change the order in which an expert gets its tokens.
    """
    results = [x for x in plain if x.module == LOSS or (x.consumer == OUTSIDE and not x.is_output)]
    for site in results:
        by_order_of_sums = (
            max(1e-5, rounding_error(recording.dtype(site.module, site.direction)) / 4) * plain[site].norm
        )
        if site not in again or site not in noisy or not noisy[site].finite:
            return False
        if plain[site].distance(noisy[site]) > 4 * plain[site].distance(again[site]) + by_order_of_sums:
            return False
    return any(not site.is_buffer for site in results)
