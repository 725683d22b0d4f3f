"""Compare the script's own strategy with its training log, and correct the estimated peaks by it."""

import math

import pandas as pd

from nbpkg.planning.inputs.log import Log
from nbpkg.planning.records import FROM_LOG, Evaluation, StageMemory
from nbpkg.results.tables import typed_table

_MEMORY_FIGURES = ["held_bytes", "first_step_peak_bytes", "peak_bytes"]


def compare(log: Log | None, stages: pd.DataFrame, step_ms: float, devices: int) -> pd.DataFrame:
    """Returns `Plan.against_log`, from the simulated `stages` of the script's strategy."""
    rows = []
    if log:
        stages = stages.iloc[_logged_stages(log, len(stages), devices) or slice(None)]
        memory = stages[_MEMORY_FIGURES]
        if log["resumed"]:  # Adam's moments were loaded
            memory = memory.assign(first_step_peak_bytes=stages.peak_bytes)
        moments = stages.optimizer_bytes * 8 // 12  # in float16, where steps may be skipped
        # Only the last rank's node logs its skipped steps. On the others, the memory itself has to tell.
        may_skip = log["arguments"].get("fp16") == "True" and not log["steps"] and log["held_bytes"]
        if log.get("before_update") or (
            may_skip and log["held_bytes"] < (stages.held_bytes - moments / 2).max()
        ):
            memory = memory.assign(first_step_peak_bytes=stages.peak_bytes).sub(moments, axis=0)
        for figure, value in (memory.max().to_dict() | {"step_ms": step_ms}).items():
            rows.append({"figure": figure, "predicted": value, "logged": log.get(figure)})
    table = typed_table(rows, {"figure": "str", "predicted": "float64", "logged": "float64"})
    return table.assign(error=table.predicted / table.logged.where(table.logged > 0) - 1)


def shortfall(log: Log, memory: list[StageMemory], devices: int, limit: float) -> int:
    """Returns at least how many bytes the log shows the estimated peak to be too low by."""
    table = compare(log, pd.DataFrame(memory), math.nan, devices)
    gaps = [0, *(table.logged - table.predicted).dropna()]
    if log["out_of_memory"]:
        gaps.append(limit + 1 - max(stage.peak_bytes for stage in memory))
    return math.ceil(max(gaps))


def correct(found: Evaluation, log: Log, too_low_bytes: int, devices: int, lengths_vary: bool) -> Evaluation:
    """Returns it with the peak that the log measured on every stage, or else with the estimate's shortfall."""
    row = found.row.copy()
    is_complete = len(_logged_stages(log, row["pp"], devices)) == row["pp"] and not lengths_vary
    is_steady = log["steps"] and not (log["out_of_memory"] or log["before_update"])
    if row["current"] and log["peak_bytes"] and is_complete and is_steady:
        row["peak_bytes"], row["memory_source"] = log["peak_bytes"], FROM_LOG
        row["first_step_peak_bytes"] = min(row["first_step_peak_bytes"] + too_low_bytes, log["peak_bytes"])
    elif too_low_bytes:
        row["peak_bytes"] += too_low_bytes
        row["first_step_peak_bytes"] += too_low_bytes
        row["memory_source"] = "simulated, and raised by the log"
    return found._replace(row=row)


def _logged_stages(log: Log, pp: int, devices: int) -> list[int]:
    return sorted({rank * pp // devices for rank in log["ranks"] if rank < devices})
