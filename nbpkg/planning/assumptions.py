"""Estimate a few strategies again with each assumption reversed, for the verdict to say which ones matter."""

from collections.abc import Iterator
from dataclasses import replace

from nbpkg.planning.evaluation import Evaluator
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.from_script import assumes_fused_attention, kernels_of
from nbpkg.planning.inputs.recipe import Recipe
from nbpkg.planning.records import IMBALANCE, Evaluation, Reversed
from nbpkg.planning.tracing.client import get_traces
from nbpkg.planning.tracing.trace import LocalShape


def reversed_peaks(
    evaluator: Evaluator, found: list[Evaluation], limit: float, release_is_open: bool, on_cpu: bool
) -> list[Reversed]:
    """Returns the peaks of the script's own, the fastest and the smallest strategy, under each other assumption."""
    starting = [each for each in found if not each.broken]
    fitting = [each for each in starting if each.row["peak_bytes"] <= limit]
    chosen = {
        "The script": next((each for each in starting if each.row["current"]), None),
        "The fastest strategy": min(fitting, key=lambda each: each.row["step_ms"], default=None),
        "The smallest strategy": min(starting, key=lambda each: each.row["peak_bytes"], default=None),
    }
    peaks = []
    for code, recipe in _alternatives(evaluator.recipe, evaluator.flags, release_is_open):
        traces = dict(evaluator.traces) if recipe.workload == evaluator.recipe.workload else {}
        other = Evaluator(recipe, evaluator.flags, evaluator.own, traces, evaluator.hardware, None, None)
        for who, each in chosen.items():
            if not each or (code == "even_routing" and each.strategy.expert_group.size == 1):
                continue  # a card that has all the experts gets all its own tokens
            if (shape := LocalShape.of(recipe.workload, each.strategy)) not in traces:
                traces |= get_traces(recipe.workload, [shape], on_cpu, progress=False)
            simulated = max(stage.peak_bytes for stage in each.memory)
            more = other.candidate(each.strategy).peak_bytes - simulated
            # If a log raised the peak, a wrong release may be why, and must not count twice.
            peak = each.row["peak_bytes"] if code == "even_routing" else simulated
            peaks.append(Reversed(code=code, who=who, peak_bytes=peak, more_bytes=more))
    return peaks


def _alternatives(recipe: Recipe, flags: Flags, release_is_open: bool) -> Iterator[tuple[str, Recipe]]:
    """Yields the code of each assumption, and the recipe in which it does not hold."""
    workload = recipe.workload
    if release_is_open and recipe.old:
        yield "release", replace(recipe, old=False)
    if release_is_open and recipe.flags and assumes_fused_attention(flags):
        local = Flags({**flags.given, "transformer-impl": "local"}, flags.mindspeed)
        yield (
            "fused_attention",
            replace(recipe, workload=replace(workload, **kernels_of(local, workload.dtype))),
        )
    factor = flags.real("moe-expert-capacity-factor", -1)
    is_fixed = factor > 0 and (factor <= 1 or flags.on("moe-pad-expert-input-to-capacity"))
    if workload.sparse_layers and not is_fixed:
        yield "even_routing", replace(recipe, workload=replace(workload, capacity=IMBALANCE))
