"""Splits the time of an NPU trace into compute, communication and idle time."""

import numpy as np
import pandas as pd

from nbpkg.profiling.columns import TraceTime

COMPUTE, COMMUNICATION, AI_CPU, CONVERSION = "compute", "communication", "on AI_CPU", "format conversion"

# HCCL writes a row for a collective, and may write another for the task that executes it.
_TASK = r"^aivkernel|(?:reduce|gather|scatter|alltoall|broadcast|send|recv|receive|hccl).*aicpukernel"
_COLLECTIVE = rf"^(?:hcom|lccl|lcoc)|{_TASK}"
_CONVERSION = r"(?:^|_)(?:transdata(?:rnn)?|transposed?|cast)[_\d]*$"
_FUSED = r"allgathermatmul|matmulreducescatter|matmulallreduce|moedistribute"


def _matches(texts: pd.Series, pattern: str) -> pd.Series:
    distinct = texts.drop_duplicates()
    return texts.isin(distinct[distinct.str.contains(pattern, case=False)])


def kinds(rows: pd.DataFrame) -> pd.Series:
    """Returns each row's kind. Work on AI_CPU and conversions are parts of compute."""
    communicates = _matches(rows.operator, _COLLECTIVE) | _matches(rows.core, "^(?:hccl|communication)")
    found = pd.Series(COMPUTE, rows.index).mask(_matches(rows.operator, _CONVERSION), CONVERSION)
    return found.mask(_matches(rows.core, "^ai_?cpu$"), AI_CPU).mask(communicates, COMMUNICATION)


def _has_start_times(kernels: pd.DataFrame) -> bool:
    return bool(kernels.start.notna().all())


def duplicates(kernels: pd.DataFrame) -> pd.Series:
    """Returns which rows are the tasks of a collective that has a row of its own."""
    is_task = _matches(kernels.name, _TASK) | _matches(kernels.operator, _TASK)
    if not is_task.any():
        return is_task
    is_collective = (kinds(kernels) == COMMUNICATION) & ~is_task
    if not _has_start_times(kernels):
        return is_task & bool(is_collective.any())
    is_duplicate = pd.Series(False, kernels.index)
    for device, collectives in kernels[is_collective].groupby("device"):
        tasks = kernels[is_task & (kernels.device == device)]
        starts, ends = _intervals(collectives)
        last = np.searchsorted(starts, tasks.start + tasks.time_ms * 1e3) - 1
        is_duplicate[tasks.index] = (last >= 0) & (ends[last] > tasks.start)
    return is_duplicate


def _intervals(kernels: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start times in order, and for each the latest end so far, in microseconds."""
    ordered = kernels.sort_values("start")
    starts = ordered.start.to_numpy()
    return starts, np.maximum.accumulate(starts + ordered.time_ms.to_numpy() * 1e3)


def _covered_ms(kernels: pd.DataFrame) -> float:
    """Returns how long at least one of the kernels was running, summed over the devices."""
    total = 0.0
    for _, rows in kernels.groupby("device"):
        starts, ends = _intervals(rows)
        gaps = np.maximum(starts[1:] - ends[:-1], 0)
        total += ends[-1] - starts[0] - gaps.sum()
    return float(total) / 1e3


def _span_ms(kernels: pd.DataFrame) -> float:
    ends = (kernels.start + kernels.time_ms * 1e3).groupby(kernels.device).max()
    return float((ends - kernels.groupby("device").start.min()).sum()) / 1e3


def split_time(kernels: pd.DataFrame, is_duplicate: pd.Series) -> TraceTime:
    """Returns the trace's time by kind. Without start times, the durations can only be added up."""
    kind = kinds(kernels).mask(is_duplicate, COMMUNICATION)
    communicates = kind == COMMUNICATION
    collectives, computing = kernels[communicates & ~is_duplicate], kernels[~communicates]
    time = TraceTime(
        devices=kernels.device.nunique(),
        repeated_rows=int(is_duplicate.sum()),
        compute_ms=float(computing.time_ms.sum()),
        communication_ms=float(collectives.time_ms.sum()),
        has_fused_communication=bool(_matches(computing.operator, _FUSED).any()),
    )
    if _has_start_times(kernels):
        busy_ms, time["compute_ms"] = _covered_ms(kernels), _covered_ms(computing)
        time["communication_ms"] = max(busy_ms - time["compute_ms"], 0.0)
        time["hidden_ms"] = max(_covered_ms(kernels[communicates]) - time["communication_ms"], 0.0)
        time["idle_ms"] = max(_span_ms(kernels) - busy_ms, 0.0)
    if len(collectives) > 1:
        longest = collectives.loc[collectives.time_ms.idxmax()]
        is_outlier = longest.time_ms > 10 * collectives.time_ms.drop(longest.name).median()
        if is_outlier and longest.time_ms > total_ms(time) / time["devices"] / 4:
            time["stalled"], time["stalled_ms"] = longest.operator, float(longest.time_ms)
    return time


def total_ms(time: TraceTime) -> float:
    return time["compute_ms"] + time["communication_ms"] + time.get("idle_ms", 0.0)


def conversions(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows that change a layout or a dtype, on whichever core."""
    return table[_matches(table.operator, _CONVERSION)]
