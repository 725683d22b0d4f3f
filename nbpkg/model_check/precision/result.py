"""What `nbpkg.precision` returns."""

from typing import TYPE_CHECKING, TypedDict

import pandas as pd

from nbpkg.model_check.precision.meta import PrecisionMeta
from nbpkg.model_check.precision.verdict import verdict, worded
from nbpkg.results import display, plots
from nbpkg.results.base import Result, typed_table
from nbpkg.results.codes import codes_table
from nbpkg.results.verdict import Finding, Verdict

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

COLUMNS = {
    "module": "str",
    "direction": "str",
    "status": "str",
    "error": "float64",
    "allowed": "float64",
    "ratio": "float64",
    "tensor": "str",
    "dtype": "str",
    "reason": "str",
}
_GRAVITY = {"pass": 0, "unchecked": 1, "inconclusive": 2, "fail": 3, "nan": 4}
_LOWEST, _HIGHEST = 1e-4, 1e6  # the ratios that a plot shows


class PrecisionRow(TypedDict):
    """What was found in one tensor."""

    module: str
    direction: str
    status: str
    error: float
    allowed: float
    ratio: float
    tensor: str
    dtype: str
    reason: str
    code: str  # what `reason` says, where the status alone does not


class Precision(Result):
    """Each module's error. `table` has a row for each module and direction, in order, with its worst tensor."""

    meta: PrecisionMeta
    _kind, _columns = "precision", {"table": COLUMNS}
    _compared = ("status", "error", "allowed")

    @classmethod
    def _from_rows(cls, rows: list[PrecisionRow], meta: PrecisionMeta) -> "Precision":
        """Keeps the worst of each module's tensors. A row that fails stands where it first did."""
        worst: dict[tuple[str, str], PrecisionRow] = {}
        places: dict[tuple[str, str], int] = {}
        for place, row in enumerate(rows):
            row["module"] = row["module"] or meta["model"]
            key = (row["module"], row["direction"])
            kept = worst.setdefault(key, row)
            if kept is row or _GRAVITY[kept["status"]] < _GRAVITY["fail"]:
                places[key] = place
            if (_GRAVITY[row["status"]], row["ratio"]) > (_GRAVITY[kept["status"]], kept["ratio"]):
                worst[key] = row
        ordered = [worst[key] for key in sorted(worst, key=places.__getitem__)]
        codes = codes_table(filter(None, [row["code"]]) for row in ordered)
        return cls({"table": typed_table(ordered, [], COLUMNS), "codes": codes}, meta)

    @property
    def failures(self) -> pd.DataFrame:
        """The rows that are known to be wrong."""
        return self.table[self.table.status.isin(["fail", "nan"])]

    @property
    def undecided(self) -> pd.DataFrame:
        """The rows that are known neither to be right nor to be wrong."""
        return self.table[self.table.status.isin(["inconclusive", "unchecked"])]

    @property
    def first_failure(self) -> "pd.Series | None":
        """The first row of `failures`, or None if there is none."""
        return None if self.failures.empty else self.failures.iloc[0]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each module's error over what is allowed, in the order of the step."""
        ax, table = plots.canvas(ax), self.table
        ratios = table.ratio.clip(_LOWEST, _HIGHEST).mask(table.status == "nan", _HIGHEST)
        ratios = ratios[(table.ratio > 0) | (table.status == "nan")].drop(
            self.undecided.index, errors="ignore"
        )
        for direction, marker, color in [("forward", "o", plots.BLUE), ("backward", "^", plots.ORANGE)]:
            shown = ratios[table.direction == direction]
            ax.plot(shown.index, shown, marker, color=color, markersize=4, label=direction)
        if len(rows := self.undecided.index):
            ax.plot(rows, [1] * len(rows), "x", color=plots.GREY, label="cannot tell", zorder=3)
        ax.axhline(1, color=plots.RED, linestyle="--", label="allowed")
        if (first := self.first_failure) is not None:
            side = "right" if first.name > len(table) / 2 else "left"
            label = plots.plain(f"  {first.module}  ")
            ax.annotate(label, (first.name, ratios.get(first.name, 1)), ha=side, va="center")
        ax.set_yscale("log")
        ax.grid(axis="y", alpha=0.3)
        title = f"{self.meta['model']}: error of each module, in {worded(self.meta)}"
        if there := self.meta.get("recording"):
            title += f", against a recording from {there['device']} in {worded(there)}"
        return plots.finish(ax, title, "modules, in the order of the step", "error ÷ allowed", self.meta)

    def explore(self) -> "Explorer":
        from nbpkg.results.explorer import choice, search, table_explorer

        def rows(direction: str, name: str) -> pd.DataFrame:
            table = self.table if direction == "both" else self.table[self.table.direction == direction]
            return table[table.module.str.contains(name.strip(), regex=False)].sort_values(
                "ratio", ascending=False
            )

        controls = {
            "direction": choice("Direction", ["both", "forward", "backward"]),
            "name": search("Module"),
        }
        return table_explorer(
            f"Explorer of {self.meta['model']}'s precision", rows, self.meta, "ratio", **controls
        )

    def _keys(self) -> list[str]:
        return ["module", "direction"]

    def _judge(self, findings: list[Finding]) -> Verdict:
        return verdict(self.table, self._tables.get("codes", codes_table([])), self.meta, findings)

    def _details(self) -> list[str]:
        if self.failures.empty and self.undecided.empty:
            closest = self.table.nlargest(3, "ratio").drop(columns="reason", errors="ignore")
            return [display.note("Closest to their limits:"), display.measured_table(closest)]
        shown = pd.concat([self.failures, self.undecided])
        if self.undecided.empty:
            shown = shown.drop(columns="reason", errors="ignore")
        return [display.table(shown, ["error", "allowed", "ratio", "tensor"], limit=8)] if len(shown) else []
