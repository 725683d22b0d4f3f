"""How far a plan's figures can be trusted. docs/accuracy.md has the published runs behind each error."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from nbpkg.planning.evaluation import Evaluator
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.records import Evaluation, PlanMeta
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload
from nbpkg.results import display
from nbpkg.results.verdict import Finding, Level

_UNCHECKED_TIME_ERROR = 0.25  # the median of published runs of kinds that the model had not been fitted to
_SHORT_SAMPLE = 256  # tokens, as in a chat data set


def errors(workload: Workload, flags: Flags, own: Strategy | None, card: str) -> tuple[float, float | None]:
    """Returns the relative errors in memory and in time of the published runs most like this one, if any is."""
    memory = 0.12 if workload.experts or (own and own.noop_layers) else 0.05
    if card == "H100" or (workload.lora and not workload.experts):
        return memory, None
    if workload.experts:  # a trained router may be far from even on one data set
        return memory, 0.43 if workload.lora or flags.on("is-instruction-dataset") else 0.17
    return memory, 0.1


def time_error(meta: PlanMeta, *rows: pd.Series) -> float:
    """Returns the relative error to allow for in the times of these rows."""
    with_cp = _UNCHECKED_TIME_ERROR if any(row.cp > 1 for row in rows) else 0
    return max(meta["time_error"] or _UNCHECKED_TIME_ERROR, with_cp)


def error_finding(meta: PlanMeta, row: pd.Series) -> Finding:
    text = f"This plan allows for an error of {meta['memory_error']:.0%} in memory"
    text += f" and {time_error(meta, row):.0%} in time."
    if not meta["time_error"] or row.cp_algorithm in ("ring", "hybrid"):
        text += " No published run checks the time of a job like row 0."
    return Finding("error", "note", text)


def length_findings(evaluator: Evaluator, found: list[Evaluation], step_ms: float) -> Iterator[Finding]:
    """Yields the range of row 0's time, which is `step_ms`, if that depends on samples of unknown length."""
    if evaluator.sample_length or not (evaluator.packed or evaluator.unpadded):
        return
    strategy = next(each.strategy for each in found if each.row["step_ms"] == step_ms)
    full = evaluator.recipe.workload.seq_length
    shortest, times = min(_SHORT_SAMPLE, full), []
    for length in (shortest, full):
        other = replace(evaluator, sample_length=length)
        times.append(other.evaluate([other.candidate(strategy)])[0].row["step_ms"])
    text = f"Row 0's step takes from {display.duration(times[0])} with samples of {shortest:,} tokens to "
    text += f"{display.duration(times[1])} with {full:,}. The table assumes {evaluator.timed_length:,}."
    if evaluator.unpadded:
        text += f" `tokens_per_s` counts {full:,} for each, as Huawei's figures do."
    level: Level = "warning" if times[1] > 1.1 * times[0] else "note"
    yield Finding("sample_length", level, text, "Pass the data's mean as `sample_length`.")
