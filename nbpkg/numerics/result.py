"""What `nbpkg.precision` returns."""

from typing import TYPE_CHECKING, TypedDict

import pandas as pd

from nbpkg.results import display, plots
from nbpkg.results.base import Result, typed_table
from nbpkg.results.origin import Provenance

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


class Recorded(Provenance):
    """Where and how a recording was made."""

    model: str
    dtype: str
    autocast: str | None
    loss: str
    modules: list[str] | None


class _Compared(TypedDict, total=False):
    recording: Recorded  # only if the reference was one


class PrecisionMeta(Provenance, _Compared):
    """A file from an earlier version has only the first three of these keys."""

    model: str
    reference: str
    dtype: str
    autocast: str | None
    loss: str
    modules: list[str] | None  # the part that was asked for
    never_called: list[str]
    unmatched: list[str]  # the modules that the reference lacks
    unsteady: str | None  # how the model fails to repeat itself
    left_out: list[str]  # sentences on what was not run as in training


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
        return cls({"table": typed_table(ordered, [], COLUMNS)}, meta)

    @property
    def failures(self) -> pd.DataFrame:
        """The rows that are known to be wrong."""
        return self.table[self.table.status.isin(["fail", "nan"])]

    @property
    def undecided(self) -> pd.DataFrame:
        """The rows that are known neither to be right nor to be wrong."""
        return self.table[self.table.status.isin(["inconclusive", "unchecked"])]

    @property
    def ok(self) -> bool:
        """Whether every row passes, and the model repeats itself."""
        return self.failures.empty and self.undecided.empty and not self.meta.get("unsteady")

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
        title = f"{self.meta['model']}: error of each module, in {self._dtypes()}"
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

    def _dtypes(self) -> str:
        own = _worded(self.meta)
        if there := self.meta.get("recording"):
            return f"{own}, against a recording from {there['device']} in {_worded(there)}"
        return own

    def _verdict(self) -> tuple[str, bool]:
        sentences = [f"{self.meta['model']} in {self._dtypes()}: {self._outcome()}.", *self._limits()]
        return " ".join(sentences), self.ok

    def _outcome(self) -> str:
        if (first := self.first_failure) is not None:
            how = "gives NaN or inf" if first.status == "nan" else "errs by more than the dtype allows"
            if isinstance(first.get("reason"), str) and first.reason:
                how = first.reason.removeprefix("it ")
            return f"the first to go wrong is {first.module}, whose {first.direction} {how}"
        if unsteady := self.meta.get("unsteady"):
            return f"cannot tell, because the model does not repeat itself: {unsteady}"
        if not self.ok:
            first = self.undecided.iloc[0]
            rows = display.plural(len(self.undecided), "row")
            return f"cannot tell for {rows}. The first is the {first.direction} of {first.module}: {first.reason}"
        if "left_out" not in self.meta:
            return "no module that ran in eval mode exceeded its allowance"
        if self.meta.get("recording"):
            agrees = "agrees with it, within what the two dtypes explain"
            if part := self.meta["modules"]:
                return f"only {listed(part)} was compared, and all of it that ran {agrees}"
            return f"every module that ran {agrees}"
        if part := self.meta["modules"]:
            return f"only {listed(part)} was checked, and all of it that ran is within what its dtype allows"
        return "every module that ran is within what its dtype allows"

    def _limits(self) -> list[str]:
        """Returns sentences on what the check was made of, and on what it did not cover."""
        meta = self.meta
        if "left_out" not in meta:
            return [
                "An earlier version made this check: allowances had no limit, and what did not run was not noted."
            ]
        sentences = [f"The loss is {meta['loss']}."]
        if meta["modules"] and not self.ok:
            sentences.append(f"Only {listed(meta['modules'])} was checked.")
        if "backward" not in set(self.table.direction):
            sentences.append("Backward was not checked: no gradient arrives.")
        if meta["never_called"]:
            sentences.append(f"Never called, and so not checked: {listed(meta['never_called'])}.")
        if meta["unmatched"]:
            sentences.append(f"Not in the reference, and so with no rows: {listed(meta['unmatched'])}.")
        if not self.failures.empty and not self.undecided.empty:
            sentences.append(f"{display.plural(len(self.undecided), 'more row')} could not be judged.")
        return sentences + meta["left_out"]

    def _details(self) -> list[str]:
        if self.ok:
            closest = self.table.nlargest(3, "ratio").drop(columns="reason", errors="ignore")
            return [display.note("Closest to their limits:"), display.measured_table(closest)]
        shown = pd.concat([self.failures, self.undecided])
        if self.undecided.empty:
            shown = shown.drop(columns="reason", errors="ignore")
        return [display.table(shown, ["error", "allowed", "ratio", "tensor"], limit=8)] if len(shown) else []


def _worded(meta: PrecisionMeta | Recorded) -> str:
    if autocast := meta.get("autocast"):
        return f"{meta['dtype']} under {autocast} autocast"
    return meta["dtype"]


def listed(paths: list[str], between: str = ", ") -> str:
    more = f" and {len(paths) - 3} more" if len(paths) > 3 else ""
    return between.join(paths[:3]) + more
