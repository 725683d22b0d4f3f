"""A table of operators by time: those of one block, or of a trace from Ascend's profiler."""

from typing import TYPE_CHECKING

import pandas as pd

from nbpkg.profiling import trace_time
from nbpkg.profiling.columns import OPERATOR_COLUMNS, OperatorsMeta, TraceTime
from nbpkg.results import display, plots
from nbpkg.results.base import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_KEYS = ["operator", "direction", "shapes", "core"]
_KINDS = [trace_time.COMPUTE, trace_time.COMMUNICATION, trace_time.CONVERSION, trace_time.AI_CPU]


def summed(calls: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each operator and shape, the slowest first, from a row for each call."""
    keys = [key for key in ["block", *_KEYS] if key in calls]
    rows = calls.groupby(keys, as_index=False, sort=False, dropna=False).time_ms.agg(
        calls="size", time_ms="sum"
    )
    rows = rows.assign(**{key: "" for key in _KEYS if key not in keys}).astype(OPERATOR_COLUMNS)
    return rows.sort_values("time_ms", ascending=False, ignore_index=True)


def _amount(ms: float, time: TraceTime) -> str:
    share = ms / (trace_time.total_ms(time) or 1)
    percent = "under 1%" if 0 < share < 0.01 else f"{share:.0%}"
    return f"{display.duration(ms)} ({percent})"


def _division(time: TraceTime) -> str:
    """Returns how a trace's time divides, and what that leaves open."""
    total = display.duration(trace_time.total_ms(time))
    devices = f", summed over {time['devices']} devices" if time["devices"] > 1 else ""
    compute, communication = _amount(time["compute_ms"], time), _amount(time["communication_ms"], time)
    if "idle_ms" not in time:
        return (
            f"Of {total} in kernels{devices}: compute {compute}, communication {communication}. "
            "Idle time and overlap are unknown, as the start times are missing or rounded: "
            "load the file as the profiler wrote it."
        )
    idle = _amount(time["idle_ms"], time)
    text = f"Of {total}{devices}: compute {compute}, communication {communication}, idle {idle}."
    if time["hidden_ms"] >= 0.001:
        text += f" Another {display.duration(time['hidden_ms'])} of communication is hidden behind compute."
    return text


def _remarks(table: pd.DataFrame, time: TraceTime) -> list[str]:
    """Returns a sentence for each thing in a trace that is worth a look."""
    remarks = []
    if "stalled" in time:
        remarks.append(
            f"One call of {time['stalled']} lasts {_amount(time['stalled_ms'], time)}, and probably waits "
            "for another rank: look at that moment in the other ranks' traces."
        )
    if time["has_fused_communication"]:
        remarks.append("Kernels that fuse communication with compute count as compute.")
    if (table.core == "").all():
        remarks.append("The trace names no cores, so time on AI_CPU is unknown: profile at level 1.")
    parts = {
        "Operators on AI_CPU": table[trace_time.kinds(table) == trace_time.AI_CPU],
        "Format conversions": trace_time.conversions(table),
    }
    for what, rows in parts.items():
        if len(rows):
            times = rows.groupby("operator").time_ms.sum().sort_values(ascending=False)
            names = ", ".join(times.index[:3]) + (" and others" if len(times) > 3 else "")
            remarks.append(f"{what} take {_amount(times.sum(), time)}: {names}.")
    return remarks


class Operators(Result):
    """Operators by time. `time_ms` is an operator's own over all its calls, without those that it calls."""

    _kind, _columns = "operators", {"table": OPERATOR_COLUMNS}
    _compared = ("calls", "time_ms")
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
                bars = ax.barh(range(len(names)), times, left=left, label=label, **plots.look(index))
                for bar in bars:
                    bar.sticky_edges.x[:] = [0]  # so that an empty part does not take the margin away
                left = left + times
        ax.set_yticks(range(len(names)), [plots.plain(name[:50]) for name in names])
        ax.grid(axis="x", alpha=0.3)
        return plots.finish(
            ax, f"{self.meta['subject']}: time by operator", "time (ms)", "operator", self.meta
        )

    def explore(self) -> "Explorer":
        from nbpkg.results.explorer import choice, search, table_explorer

        views = {"operator and shapes": self._by(_KEYS), "operator": self._by(["operator"])}
        return table_explorer(
            "Explorer of operators",
            lambda by, name: views[by][
                views[by].operator.str.contains(name.strip(), case=False, regex=False)
            ],
            self.meta,
            "share",
            by=choice("Group by", list(views)),
            name=search("Operator"),
        )

    def _keys(self) -> list[str]:
        return _KEYS

    def _verdict(self) -> tuple[str, bool]:
        if (time := self.meta.get("trace")) is None:
            return "Operators by time.", True
        return " ".join([_division(time), *_remarks(self.table, time)]), True

    def _finding(self) -> str:
        if "trace" in self.meta:
            computing = self.table[trace_time.kinds(self.table) != trace_time.COMMUNICATION]
            times = computing.groupby("operator").time_ms.sum().nlargest(1)
            return "".join(
                f"The slowest operator that computes is {name}, at {display.duration(ms)}."
                for name, ms in times.items()
            )
        top = self._by(["operator"]).head(1)
        return "".join(
            f"In {self.meta['subject']}, {row.operator} takes {row.share:.0%}." for row in top.itertuples()
        )

    def _details(self) -> list[str]:
        parts = [display.measured_table(self._by(_KEYS), bars=["share"], limit=10)]
        if (time := self.meta.get("trace")) is not None:
            text = "A row's share is of all kernels' time added up, which counts overlap and no idle time."
            if (trace_time.kinds(self.table) == trace_time.COMMUNICATION).any():
                text += " A collective's time includes its wait for the other ranks."
            if time["repeated_rows"]:
                text += (
                    f" Left out: {display.plural(time['repeated_rows'], 'task')} of collectives listed here."
                )
            parts.append(display.note(text))
        return parts
