"""`Operators`, a table of operators by time: those of one block, or of a trace from Ascend's profiler."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import pandas as pd

from nbpkg.profiling import trace_time
from nbpkg.profiling.columns import OPERATOR_COLUMNS, OperatorsMeta, TraceTime
from nbpkg.results import display, plots
from nbpkg.results.base import Result
from nbpkg.results.verdict import Finding, Verdict, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_KEYS = ["operator", "direction", "shapes", "core"]
_KINDS = [trace_time.COMPUTE, trace_time.COMMUNICATION, trace_time.CONVERSION, trace_time.AI_CPU]
_NOTABLE = 0.05  # of a trace's time, from which avoidable work earns a warning


def summed(calls: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each operator and shape, the slowest first, from a row for each call."""
    keys = [key for key in ["block", *_KEYS] if key in calls]
    groups = calls.groupby(keys, as_index=False, sort=False, dropna=False)
    rows = groups.time_ms.agg(calls="size", time_ms="sum")
    rows = rows.assign(**{key: "" for key in _KEYS if key not in keys}).astype(OPERATOR_COLUMNS)
    return rows.sort_values("time_ms", ascending=False, ignore_index=True)


def _with_share(ms: float, time: TraceTime) -> str:
    share = ms / (trace_time.total_ms(time) or 1)
    percent = "under 1%" if 0 < share < 0.01 else f"{share:.0%}"
    return f"{display.duration(ms)} ({percent})"


def _breakdown(time: TraceTime) -> str:
    devices = f", summed over {time['devices']} devices" if time["devices"] > 1 else ""
    compute, communication = (_with_share(ms, time) for ms in (time["compute_ms"], time["communication_ms"]))
    parts = f"compute {compute}, communication {communication}"
    total = display.duration(trace_time.total_ms(time))
    if "idle_ms" not in time:
        return f"Idle time is unknown; of {total} in kernels{devices}: {parts}."
    return f"Of {total}{devices}: {parts}, idle {_with_share(time['idle_ms'], time)}."


def _trace_findings(table: pd.DataFrame, time: TraceTime) -> Iterator[Finding]:
    kinds = trace_time.kinds(table)
    if "idle_ms" not in time:
        text = "Idle time and overlap are unknown, as the start times are missing or rounded."
        yield Finding("no_start_times", "inconclusive", text, "Load the file as the profiler wrote it.")
    elif time["hidden_ms"] >= 0.001:
        text = f"Another {display.duration(time['hidden_ms'])} of communication is hidden behind compute."
        yield Finding("overlap", "note", text)
    if time.get("idle_ms", 0) > trace_time.total_ms(time) / 2:
        text = "The card is idle most of the time."
        yield Finding("mostly_idle", "warning", text, "Check the host and the data loader.")
    if time["compute_ms"]:
        times = table[kinds != trace_time.COMMUNICATION].groupby("operator").time_ms.sum()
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
    on_ai_cpu, converting = table[kinds == trace_time.AI_CPU], trace_time.conversions(table)
    for code, what, rows, advice in (
        ("ai_cpu", "Operators on AI_CPU", on_ai_cpu, "Try other dtypes, or operators that run on AI Core."),
        ("conversions", "Format conversions", converting, "Keep tensors in one dtype and layout."),
    ):
        if len(rows):
            times = rows.groupby("operator").time_ms.sum().sort_values(ascending=False)
            text = f"{what} take {_with_share(times.sum(), time)}: {listed(times.index)}."
            notable = times.sum() >= _NOTABLE * trace_time.total_ms(time)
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
        kinds = trace_time.kinds(self.table) if is_trace else pd.Series(trace_time.COMPUTE, self.table.index)
        left = pd.Series(0.0, names)
        for index, kind in enumerate(_KINDS):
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
            if (trace_time.kinds(self.table) == trace_time.COMMUNICATION).any():
                text += " A collective's time includes its wait for the other ranks."
            if count := time["repeated_rows"]:
                text += f" Left out: {display.plural(count, 'task')} of collectives listed here."
            parts.append(display.note(text))
        return parts
