"""What `nbpkg.precision` returns."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from nbpkg.results import display, plots
from nbpkg.results.base import Result, typed_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

COLUMNS = dict.fromkeys(["module", "direction", "status"], "str")
COLUMNS |= dict.fromkeys(["error", "allowed", "ratio"], "float64") | {"tensor": "str"}
_GRAVITY = {"pass": 0, "unchecked": 1, "fail": 2, "nan": 3}


class Precision(Result):
    """`table` has a row for each module and direction, in the order in which they ran, with its worst tensor."""

    _kind, _columns = "precision", {"table": COLUMNS}
    _compared = ("status", "error", "allowed")

    @classmethod
    def _from_rows(cls, rows: list[dict[str, Any]], meta: dict[str, Any]) -> "Precision":
        worst: dict[tuple[str, str], tuple[Any, int, dict[str, Any]]] = {}
        for order, row in enumerate(rows):
            ratio = row["error"] / row["allowed"] if 0 < row["allowed"] < float("inf") else row["error"]
            row = row | {"module": row["module"] or meta["model"], "ratio": ratio}
            key, rank = (row["module"], row["direction"]), (_GRAVITY[row["status"]], ratio)
            best, first, _ = worst.get(key, ((-1, 0), order, row))
            if rank > best:  # a row that fails stands where it first did
                worst[key] = rank, first if best[0] >= _GRAVITY["fail"] else order, row
        ordered = [row for *_, row in sorted(worst.values(), key=lambda each: each[1])]
        return cls({"table": typed_table(ordered, [], COLUMNS)}, meta)

    @property
    def failures(self) -> pd.DataFrame:
        return self.table[self.table.status.isin(["fail", "nan"])]

    @property
    def ok(self) -> bool:
        return self.failures.empty

    @property
    def first_failure(self) -> "pd.Series | None":
        return None if self.ok else self.failures.iloc[0]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Each module's error over what is allowed, in the order of the step."""
        ax, ratios = plots.canvas(ax), self.table.ratio.clip(1e-4, 1e6).mask(self.table.status == "nan", 1e6)
        ratios = ratios[(self.table.ratio > 0) | (self.table.status == "nan")]
        for direction, marker, color in [("forward", "o", plots.BLUE), ("backward", "^", plots.ORANGE)]:
            shown = ratios[self.table.direction == direction]
            ax.plot(shown.index, shown, marker, color=color, markersize=4, label=direction)
        ax.axhline(1, color=plots.RED, linestyle="--", label="allowed")
        if (first := self.first_failure) is not None:
            side = "right" if first.name > len(self.table) / 2 else "left"
            ax.annotate(
                plots.plain(f"  {first.module}  "), (first.name, ratios[first.name]), ha=side, va="center"
            )
        ax.set_yscale("log")
        ax.grid(axis="y", alpha=0.3)
        title = f"{self.meta['model']}: error of each module, in {self.meta['dtype']}"
        return plots.finish(ax, title, "modules, in the order of the step", "error ÷ allowed", self.meta)

    def explore(self) -> "Explorer":
        from nbpkg.results.explorer import choice, search, table_explorer

        def rows(direction: str, name: str) -> pd.DataFrame:
            table = self.table if direction == "both" else self.table[self.table.direction == direction]
            return table[table.module.str.contains(name, regex=False)].sort_values("ratio", ascending=False)

        controls = {
            "direction": choice("Direction", ["both", "forward", "backward"]),
            "name": search("Module"),
        }
        return table_explorer(
            f"Explorer of {self.meta['model']}'s precision", rows, self.meta, "ratio", **controls
        )

    def _keys(self) -> list[str]:
        return ["module", "direction"]

    def _verdict(self) -> tuple[str, bool]:
        subject = f"{self.meta['model']} in {self.meta['dtype']}"
        if (first := self.first_failure) is None:
            return f"{subject}: every module is within what the dtype allows.", True
        how = "gives NaN or inf" if first.status == "nan" else "errs by more than the dtype allows"
        return f"{subject}: the first to go wrong is {first.module}, whose {first.direction} {how}.", False

    def _details(self) -> list[str]:
        if self.ok:
            return [
                display.note("Closest to their limits:"),
                display.measured_table(self.table.nlargest(3, "ratio")),
            ]
        return [display.table(self.failures, ["error", "allowed", "ratio", "tensor"], limit=8)]
