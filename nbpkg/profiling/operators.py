"""`Operators`: time by operator, in a block or an NPU trace. A trace is split into compute, communication and idle."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pandas as pd

from nbpkg.profiling.columns import OPERATOR_COLUMNS, OperatorsMeta, TraceTime
from nbpkg.results import display, plots
from nbpkg.results.base import Result
from nbpkg.results.verdict import Finding, Verdict, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_KEYS = ["operator", "direction", "shapes", "core"]
_NOTABLE = 0.05  # avoidable work gets a warning if it takes at least this share of a trace
COMPUTE, COMMUNICATION, AI_CPU, CONVERSION = "compute", "communication", "on AI_CPU", "format conversion"

# HCCL writes a row for a collective, and may write another for the task that executes it.
_TASK = r"^aivkernel|(?:reduce|gather|scatter|alltoall|broadcast|send|recv|receive|hccl).*aicpukernel"
_COLLECTIVE = rf"^(?:hcom|lccl|lcoc)|{_TASK}"
_CONVERSION = r"(?:^|_)(?:transdata(?:rnn)?|transposed?|cast)[_\d]*$"
_FUSED = r"allgathermatmul|matmulreducescatter|matmulallreduce|moedistribute"


def _matches(texts: pd.Series, pattern: str) -> pd.Series:
    distinct = texts.drop_duplicates()
    return texts.isin(distinct[distinct.str.contains(pattern, case=False)])


def _kinds(rows: pd.DataFrame) -> pd.Series:
    """Returns each row's kind. Work on AI_CPU and conversions are parts of compute."""
    communicates = _matches(rows.operator, _COLLECTIVE) | _matches(rows.core, "^(?:hccl|communication)")
    found = pd.Series(COMPUTE, rows.index).mask(_matches(rows.operator, _CONVERSION), CONVERSION)
    return found.mask(_matches(rows.core, "^ai_?cpu$"), AI_CPU).mask(communicates, COMMUNICATION)


def duplicates(kernels: pd.DataFrame) -> pd.Series:
    """Returns which rows are the tasks of a collective that has a row of its own."""
    is_task = _matches(kernels.name, _TASK) | _matches(kernels.operator, _TASK)
    if not is_task.any():
        return is_task
    is_collective = (_kinds(kernels) == COMMUNICATION) & ~is_task
    if kernels.start.isna().any():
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


def split_time(kernels: pd.DataFrame, is_duplicate: pd.Series) -> TraceTime:
    """Returns the trace's time by kind. Without start times, the durations can only be added up."""
    kind = _kinds(kernels).mask(is_duplicate, COMMUNICATION)
    communicates = kind == COMMUNICATION
    collectives, computing = kernels[communicates & ~is_duplicate], kernels[~communicates]
    time = TraceTime(
        devices=kernels.device.nunique(),
        repeated_rows=int(is_duplicate.sum()),
        compute_ms=float(computing.time_ms.sum()),
        communication_ms=float(collectives.time_ms.sum()),
        has_fused_communication=bool(_matches(computing.operator, _FUSED).any()),
    )
    if kernels.start.notna().all():
        busy_ms, time["compute_ms"] = _covered_ms(kernels), _covered_ms(computing)
        time["communication_ms"] = max(busy_ms - time["compute_ms"], 0.0)
        time["hidden_ms"] = max(_covered_ms(kernels[communicates]) - time["communication_ms"], 0.0)
        ends = (kernels.start + kernels.time_ms * 1e3).groupby(kernels.device).max()
        elapsed_ms = float((ends - kernels.groupby("device").start.min()).sum()) / 1e3
        time["idle_ms"] = max(elapsed_ms - busy_ms, 0.0)
    if len(collectives) > 1:
        longest = collectives.loc[collectives.time_ms.idxmax()]
        is_outlier = longest.time_ms > 10 * collectives.time_ms.drop(longest.name).median()
        if is_outlier and longest.time_ms > _total_ms(time) / time["devices"] / 4:
            time["stalled"], time["stalled_ms"] = longest.operator, float(longest.time_ms)
    return time


def _total_ms(time: TraceTime) -> float:
    return time["compute_ms"] + time["communication_ms"] + time.get("idle_ms", 0.0)


def summed(calls: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each operator and shape, the slowest first, from a row for each call."""
    keys = [key for key in ["block", *_KEYS] if key in calls]
    groups = calls.groupby(keys, as_index=False, sort=False, dropna=False)
    rows = groups.time_ms.agg(calls="size", time_ms="sum")
    rows = rows.assign(**{key: "" for key in _KEYS if key not in keys}).astype(OPERATOR_COLUMNS)
    return rows.sort_values("time_ms", ascending=False, ignore_index=True)


def _with_share(ms: float, time: TraceTime) -> str:
    share = ms / (_total_ms(time) or 1)
    percent = "under 1%" if 0 < share < 0.01 else f"{share:.0%}"
    return f"{display.duration(ms)} ({percent})"


def _breakdown(time: TraceTime) -> str:
    devices = f", summed over {time['devices']} devices" if time["devices"] > 1 else ""
    compute, communication = (_with_share(ms, time) for ms in (time["compute_ms"], time["communication_ms"]))
    parts = f"compute {compute}, communication {communication}"
    total = display.duration(_total_ms(time))
    if "idle_ms" not in time:
        return f"Idle time is unknown; of {total} in kernels{devices}: {parts}."
    return f"Of {total}{devices}: {parts}, idle {_with_share(time['idle_ms'], time)}."


def _trace_findings(table: pd.DataFrame, time: TraceTime) -> Iterator[Finding]:
    kinds = _kinds(table)
    if "idle_ms" not in time:
        text = "Idle time and overlap are unknown, as the start times are missing or rounded."
        yield Finding("no_start_times", "inconclusive", text, "Load the file as the profiler wrote it.")
    elif time["hidden_ms"] >= 0.001:
        text = f"Another {display.duration(time['hidden_ms'])} of communication is hidden behind compute."
        yield Finding("overlap", "note", text)
    if time.get("idle_ms", 0) > _total_ms(time) / 2:
        text = "The card is idle most of the time."
        yield Finding("mostly_idle", "warning", text, "Check the host and the data loader.")
    if time["compute_ms"]:
        times = table[kinds != COMMUNICATION].groupby("operator").time_ms.sum()
        text = f"The slowest operator that computes is {times.idxmax()}, at {display.duration(times.max())}."
        yield Finding("slowest", "note", text)
    else:
        text = "The trace has only communication, so it is not of a whole training step."
        yield Finding("no_compute", "inconclusive", text, "Record a whole step, with all its kernels.")
    if "stalled" in time:
        lasts = _with_share(time["stalled_ms"], time)
        text = f"One call of {time['stalled']} lasts {lasts}, and probably waits for another rank."
        yield Finding("stalled", "warning", text, "Look at that moment in the other ranks' traces.")
    if time["has_fused_communication"]:
        text = "Kernels that fuse communication with compute count as compute."
        yield Finding("fused_communication", "note", text)
    if (table.core == "").all():
        text = "The trace names no cores, so time on AI_CPU is unknown."
        yield Finding("no_cores", "warning", text, "Record it with `ProfilerLevel.Level1`.")
    on_ai_cpu = table[kinds == AI_CPU]
    converting = table[_matches(table.operator, _CONVERSION)]  # on any core
    for code, what, rows, advice in (
        ("ai_cpu", "Operators on AI_CPU", on_ai_cpu, "Try other dtypes, or operators that run on AI Core."),
        ("conversions", "Format conversions", converting, "Keep tensors in one dtype and layout."),
    ):
        if len(rows):
            times = rows.groupby("operator").time_ms.sum().sort_values(ascending=False)
            text = f"{what} take {_with_share(times.sum(), time)}: {listed(times.index)}."
            notable = times.sum() >= _NOTABLE * _total_ms(time)
            yield Finding(code, "warning" if notable else "note", text, advice)


class Operators(Result):
    """Operators by time. `time_ms` is an operator's self time, summed over its calls."""

    _kind = "operators"
    _columns: ClassVar = {"table": OPERATOR_COLUMNS}
    _key_columns = tuple(_KEYS)
    _compared = ("calls", "time_ms")
    _headline_is_measured = True
    meta: OperatorsMeta

    def _by(self, keys: list[str]) -> pd.DataFrame:
        keys = [key for key in keys if key == "operator" or (self.table[key] != "").any()]
        rows = self.table.groupby(keys, as_index=False)[["calls", "time_ms"]].sum()
        return rows.assign(share=rows.time_ms / rows.time_ms.sum()).sort_values("time_ms", ascending=False)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the ten slowest operators. Those of a trace are coloured by their kind."""
        names = self._by(["operator"]).operator.head(10)[::-1]
        ax = plots.canvas(ax, 1.5 + 0.3 * len(names))
        is_trace = "trace" in self.meta
        kinds = _kinds(self.table) if is_trace else pd.Series(COMPUTE, self.table.index)
        left = pd.Series(0.0, names)
        for index, kind in enumerate([COMPUTE, COMMUNICATION, CONVERSION, AI_CPU]):
            times = self.table[kinds == kind].groupby("operator").time_ms.sum().reindex(names, fill_value=0)
            if times.any():
                label = kind if is_trace else None
                bars = ax.barh(range(len(names)), times, left=left, label=label, **plots.bar_style(index))
                for bar in bars:
                    bar.sticky_edges.x[:] = [0]  # so that an empty part does not take the margin away
                left = left + times
        ax.set_yticks(range(len(names)), [plots.literal(name[:50]) for name in names])
        ax.grid(axis="x", alpha=0.3)
        title = f"{self.meta['subject']}: time by operator"
        return plots.finish(ax, title, "time (ms)", "operator", self.meta)

    def explore(self) -> "Explorer":
        """Returns a widget that lists the operators by time, with a filter by name."""
        from nbpkg.results.explorer import choice, search, table_explorer

        views = {"operator and shapes": self._by(_KEYS), "operator": self._by(["operator"])}

        def rows(by: str, name: str) -> pd.DataFrame:
            return views[by][views[by].operator.str.contains(name.strip(), case=False, regex=False)]

        by, name = choice("Group by", list(views)), search("Operator")
        return table_explorer("Explorer of operators", rows, self.meta, "share", by=by, name=name)

    def _judge(self, findings: list[Finding]) -> Verdict:
        if not self.table.time_ms.sum():
            text, advice = "There are no operators, or all their times are 0.", "Record a whole step again."
            nothing = Finding("no_time", "inconclusive", text, advice)
            return Verdict("Cannot tell where the time goes: none was recorded.", [nothing, *findings])
        if (time := self.meta.get("trace")) is not None:
            return Verdict(_breakdown(time), [*findings, *_trace_findings(self.table, time)])
        top = self._by(["operator"]).iloc[0]
        headline = f"{top.operator} takes {top.share:.0%} of the time in {self.meta['subject']}."
        return Verdict(headline, findings)

    def _details(self) -> list[str]:
        parts = [display.measured_table(self._by(_KEYS), bars=["share"], limit=10)]
        if (time := self.meta.get("trace")) is not None:
            text = "A row's share is of all kernels' time added up, which counts overlap and no idle time."
            if (_kinds(self.table) == COMMUNICATION).any():
                text += " A collective's time includes its wait for the other ranks."
            if count := time["repeated_rows"]:
                text += f" Left out: {display.plural(count, 'task')} of collectives listed here."
            parts.append(display.note(text))
        return parts
