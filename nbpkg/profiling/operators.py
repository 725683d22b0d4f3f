"""A table of operators by time: those of one block, or of a trace from Ascend's profiler."""

from typing import TYPE_CHECKING

import pandas as pd

from nbpkg.profiling.columns import OPERATOR_COLUMNS, OperatorsMeta
from nbpkg.results import display, plots
from nbpkg.results.base import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_KEYS = ["operator", "direction", "shapes", "core"]


def summed(calls: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each operator and shape, the slowest first, from a row for each call."""
    keys = [key for key in ["block", *_KEYS] if key in calls]
    rows = calls.groupby(keys, as_index=False, sort=False, dropna=False).time_ms.agg(
        calls="size", time_ms="sum"
    )
    rows = rows.assign(**{key: "" for key in _KEYS if key not in keys}).astype(OPERATOR_COLUMNS)
    return rows.sort_values("time_ms", ascending=False, ignore_index=True)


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
        """Draws the ten slowest operators."""
        rows = self._by(["operator"]).head(10)[::-1]
        ax = plots.canvas(ax, 1.5 + 0.3 * len(rows))
        ax.barh([plots.plain(name[:50]) for name in rows.operator], rows.time_ms, **plots.look(0))
        ax.grid(axis="x", alpha=0.3)
        return plots.finish(
            ax, f"{self.meta['subject']}: time by operator", "time (ms)", "operator", self.meta
        )

    def explore(self) -> "Explorer":
        from nbpkg.results.explorer import choice, search, table_explorer

        views = {"operator and shapes": self._by(_KEYS), "operator": self._by(["operator"])}
        return table_explorer(
            "Explorer of operators",
            lambda by, name: views[by][views[by].operator.str.contains(name, case=False, regex=False)],
            self.meta,
            "share",
            by=choice("Group by", list(views)),
            name=search("Operator"),
        )

    def _keys(self) -> list[str]:
        return _KEYS

    def _verdict(self) -> tuple[str, bool]:
        return "Operators by time.", True

    def _finding(self) -> str:
        top = self._by(["operator"]).head(1)
        return "".join(
            f"In {self.meta['subject']}, {row.operator} takes {row.share:.0%}." for row in top.itertuples()
        )

    def _details(self) -> list[str]:
        return [display.measured_table(self._by(_KEYS), bars=["share"], limit=10)]
