"""What `nbpkg.plan` returns."""

from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbpkg.errors import Error
from nbpkg.planning import views
from nbpkg.planning.inputs import launching
from nbpkg.planning.inputs.reading import MAX_BYTES
from nbpkg.results import display
from nbpkg.results.base import Result, typed_table
from nbpkg.runtime.files import PathLike, as_path, read_text, same_file, write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_STRATEGY = dict.fromkeys(["tp", "pp", "dp", "ep"], "int64") | {"sp": "bool", "micro_batch": "int64"}
_STRATEGY |= {"recompute": "str", "distributed_optimizer": "bool", "layers": "str"}
COLUMNS = {
    "table": _STRATEGY
    | {"micro_batches": "int64", "peak_bytes": "int64", "step_ms": "float64", "tokens_per_s": "float64"}
    | {"fits": "bool", "reason": "str", "memory_source": "str", "time_source": "str"},
    "stages": dict.fromkeys(["strategy", "stage", "layers", *views.PARTS, "peak_bytes"], "int64")
    | dict.fromkeys(["forward_ms", "backward_ms"], "float64"),
}


class Plan(Result):
    """`table` has a row for each strategy: those that fit by speed, and then the others by memory."""

    _kind, _columns = "plan", COLUMNS
    _compared = ("peak_bytes", "step_ms", "fits")
    _script: Path | None = None

    @classmethod
    def _from_rows(
        cls, found: list[tuple[dict[str, Any], list[Any]]], meta: dict[str, Any], script: Path | None
    ) -> "Plan":
        limit = meta["memory_gib"] * 2**30
        for row, stages in found:
            row |= {"fits": row["peak_bytes"] <= limit, "memory_source": "simulated"}
            if not row["fits"]:
                fullest = max(stages, key=lambda stage: stage["peak_bytes"])
                part = max(views.PARTS, key=fullest.get)
                row["reason"] = (
                    f"stage {fullest['stage']} is {display.size(row['peak_bytes'] - limit)} over, "
                    f"with {display.size(fullest[part])} of {views.PARTS[part]}"
                )
        found.sort(
            key=lambda pair: (
                not pair[0]["fits"],
                pair[0]["step_ms"] * pair[0]["fits"],
                pair[0]["peak_bytes"],
            )
        )
        stages = [stage | {"strategy": rank} for rank, (_, stages) in enumerate(found) for stage in stages]
        rows = {"table": [row for row, _ in found], "stages": stages}
        result = cls({name: typed_table(rows[name], [], columns) for name, columns in COLUMNS.items()}, meta)
        result._script = script
        return result

    @property
    def stages(self) -> pd.DataFrame:
        """One card of each pipeline stage. `strategy` is an index of `table`, and times are a micro-batch's."""
        return self._tables["stages"]

    def _row(self, row: Any) -> pd.Series:
        index = row.name if isinstance(row, pd.Series) else row
        if not pd.api.types.is_integer(index) or index not in self.table.index:
            raise Error(
                f"There is no strategy {index!r}. The table's rows are numbered 0 to {len(self.table) - 1}."
            )
        return self.table.loc[index]

    def flags(self, row: "int | pd.Series" = 0) -> str:
        """The flags for a row of the table, or for its index. By default the best's."""
        return " ".join(launching.spelled(launching.flags_of(self._row(row), self.meta)))

    def write_script(
        self, path: PathLike, row: "int | pd.Series" = 0, *, script: PathLike | None = None
    ) -> Path:
        """Writes a copy of the launch script with a row's strategy. A loaded plan needs `script` again."""
        if not (original := as_path(script) if script else self._script):
            raise Error("This plan holds no launch script. Pass `script=`, or use `.flags()`.")
        text = read_text(original, MAX_BYTES)
        if same_file(path, original):
            raise Error(f"{path} is the original script. Name another file for the copy.")
        written = write_text(path, launching.changed_script(text, self._row(row), self.meta))
        written.chmod(original.stat().st_mode | 0o200)
        return written

    def plot(
        self, ax: "Axes | None" = None, *, view: str = "strategies", row: "int | pd.Series" = 0
    ) -> "Axes":
        """Time against memory for all "strategies", or one row's "memory" by stage, or its "timeline"."""
        return views.plot(self, ax, view, self._row(row))

    def explore(self) -> "Explorer":
        return views.explore(self)

    def _keys(self) -> list[str]:
        return list(_STRATEGY)

    def _verdict(self) -> tuple[str, bool]:
        meta, fitting = self.meta, int(self.table.fits.sum())
        text = f"{meta['model']}, of {'about ' * (not meta['params_exact'])}{meta['params']:,} parameters, "
        cards = f"{display.plural(meta['devices'], 'card')} of {meta['memory_gib']:g} GiB"
        if fitting:
            return text + f"fits on {cards}.", True
        needed = meta["devices_needed"]
        remedy = (
            f"{needed:,} cards would do."
            if needed
            else "No number of them would do, at this batch and length."
        )
        return text + f"does not fit on {cards}. {remedy}", False

    def _finding(self) -> str:
        best = self.table.iloc[0]
        if not best.fits:
            return f"The leanest strategy needs {display.size(best.peak_bytes)} (simulated)."
        return (
            f"Of {self.table.fits.sum():,} strategies that do, the best is {views.name(best)}: "
            f"{best.step_ms / 1e3:.3g} s a step ({best.time_source}), in {display.size(best.peak_bytes)} (simulated)."
        )

    def _remarks(self) -> list[str]:
        """What the figures take for granted, and what they leave out."""
        meta = self.meta
        remarks = [f"Not modelled, though they change the cost: {', '.join(meta['unmodelled'])}."] * bool(
            meta["unmodelled"]
        )
        remarks += [f"Assumed: {'; '.join(meta['assumptions'])}."] * bool(meta["assumptions"])
        if (self.table.time_source != "measured parts").any():
            specification = ", ".join(f"{name} {value:g}" for name, value in meta["hardware"].items())
            remarks.append(f"Times that no profile gives are estimated for: {specification}.")
        return remarks

    def __repr__(self) -> str:
        return " ".join([super().__repr__(), self._finding(), *self._remarks()])

    def _details(self) -> list[str]:
        setting = "In {dtype}, with a global batch of {global_batch:,} × {seq_length:,} tokens. ".format(
            **self.meta
        )
        setting += "Memory counts tensors alone: leave room for CANN, HCCL and fragmentation."
        notes = [display.note(escape(text)) for text in [setting, *self._remarks()]]
        return [
            views.ranking(self, self.table),
            views.flags(self, self.table.iloc[0]),
            *notes,
        ]
