"""What `nbpkg.plan` returns."""

import stat
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from nbpkg.errors import Error
from nbpkg.planning import views
from nbpkg.planning.inputs import launching
from nbpkg.planning.inputs.reading import MAX_BYTES
from nbpkg.planning.records import Evaluation, PlanMeta, StageRow
from nbpkg.results import display
from nbpkg.results.base import Result, typed_table
from nbpkg.runtime.files import PathLike, as_path, read_text, same_file, write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_STRATEGY = {
    "tp": "int64",
    "pp": "int64",
    "dp": "int64",
    "ep": "int64",
    "sp": "bool",
    "micro_batch": "int64",
    "recompute": "str",
    "distributed_optimizer": "bool",
    "layers": "str",
}
COLUMNS = {
    "table": {
        **_STRATEGY,
        "micro_batches": "int64",
        "peak_bytes": "int64",
        "step_ms": "float64",
        "tokens_per_s": "float64",
        "fits": "bool",
        "reason": "str",
        "memory_source": "str",
        "time_source": "str",
    },
    "stages": {
        "strategy": "int64",
        "stage": "int64",
        "layers": "int64",
        **dict.fromkeys(views.PARTS, "int64"),
        "peak_bytes": "int64",
        "forward_ms": "float64",
        "backward_ms": "float64",
    },
}


def _why_it_does_not_fit(stages: list[StageRow], limit: float) -> str:
    fullest = max(stages, key=lambda stage: stage.memory.peak_bytes)
    parts = fullest.memory._asdict()
    largest = max(parts, key=lambda part: parts[part])
    return (
        f"stage {fullest.stage} is {display.size(fullest.memory.peak_bytes - limit)} over, "
        f"with {display.size(parts[largest])} of {views.PARTS[largest]}"
    )


class Plan(Result):
    """The ways to split a model over cards, with the memory and the time of each.

    `table` has a row for each strategy: those that fit by speed, and then the others by memory.
    """

    meta: PlanMeta
    _kind = "plan"
    _columns = COLUMNS
    _compared = ("peak_bytes", "step_ms", "fits")
    _script: Path | None = None

    @classmethod
    def _from_evaluations(cls, found: list[Evaluation], meta: PlanMeta, script: Path | None) -> "Plan":
        limit = meta["memory_gib"] * 2**30
        fitting = [each for each in found if each.row["peak_bytes"] <= limit]
        fitting.sort(key=lambda each: (each.row["step_ms"], each.row["peak_bytes"]))
        too_large = [each for each in found if each.row["peak_bytes"] > limit]
        too_large.sort(key=lambda each: each.row["peak_bytes"])

        rows: dict[str, list[dict[str, object]]] = {"table": [], "stages": []}
        for rank, (row, stages) in enumerate(fitting + too_large):
            fits = rank < len(fitting)
            reason = "" if fits else _why_it_does_not_fit(stages, limit)
            rows["table"].append({**row, "fits": fits, "reason": reason, "memory_source": "simulated"})
            rows["stages"] += [
                {
                    "strategy": rank,
                    **stage._asdict(),
                    **stage.memory._asdict(),
                    "peak_bytes": stage.memory.peak_bytes,
                }
                for stage in stages
            ]
        result = cls({name: typed_table(rows[name], [], columns) for name, columns in COLUMNS.items()}, meta)
        result._script = script
        return result

    @property
    def stages(self) -> pd.DataFrame:
        """A table with a row for one card of each pipeline stage of each strategy.

        `strategy` is an index of `table`, and times are those of one micro-batch.
        """
        return self._tables["stages"]

    def _row(self, row: "int | pd.Series") -> pd.Series:
        index = row.name if isinstance(row, pd.Series) else row
        if not pd.api.types.is_integer(index) or index not in self.table.index:
            raise Error(
                f"There is no strategy {index!r}. The table's rows are numbered 0 to {len(self.table) - 1}."
            )
        return self.table.loc[index]

    def flags(self, row: "int | pd.Series" = 0) -> str:
        """Returns Megatron's flags for a row of the table, or for its index. The default is the best row."""
        return " ".join(launching.spelled(launching.flags_of(self._row(row), self.meta)))

    def write_script(
        self, path: PathLike, row: "int | pd.Series" = 0, *, script: PathLike | None = None
    ) -> Path:
        """Writes a copy of the launch script with a row's strategy. A loaded plan needs `script` again."""
        original = as_path(script) if script else self._script
        if original is None:
            raise Error("This plan holds no launch script. Pass `script=`, or use `.flags()`.")
        text = read_text(original, MAX_BYTES)
        if same_file(path, original):
            raise Error(f"{path} is the original script. Name another file for the copy.")
        written = write_text(path, launching.changed_script(text, self._row(row), self.meta))
        written.chmod(original.stat().st_mode | stat.S_IWUSR)
        return written

    def plot(
        self, ax: "Axes | None" = None, *, view: str = "strategies", row: "int | pd.Series" = 0
    ) -> "Axes":
        """Draws time against memory for all "strategies", or one row's "memory" by stage, or its "timeline"."""
        return views.plot(self, ax, view, self._row(row))

    def explore(self) -> "Explorer":
        """Returns a widget that ranks the strategies under any memory limit, and gives their flags."""
        return views.explore(self)

    def _keys(self) -> list[str]:
        return list(_STRATEGY)

    def _verdict(self) -> tuple[str, bool]:
        meta = self.meta
        params = f"{meta['params']:,}" if meta["params_exact"] else f"about {meta['params']:,}"
        model = f"{meta['model']}, of {params} parameters,"
        cards = f"{display.plural(meta['devices'], 'card')} of {meta['memory_gib']:g} GiB"
        if self.table.fits.any():
            return f"{model} fits on {cards}.", True
        if needed := meta["devices_needed"]:
            remedy = f"{needed:,} cards would do."
        else:
            remedy = "No number of them would do, at this batch and length."
        return f"{model} does not fit on {cards}. {remedy}", False

    def _finding(self) -> str:
        best = self.table.iloc[0]
        if not best.fits:
            return f"The leanest strategy needs {display.size(best.peak_bytes)} (simulated)."
        return (
            f"Of {self.table.fits.sum():,} strategies that do, the best is {views.name(best)}: "
            f"{best.step_ms / 1e3:.3g} s a step ({best.time_source}), in {display.size(best.peak_bytes)} (simulated)."
        )

    def _remarks(self) -> list[str]:
        """Returns sentences on what the figures take for granted, and what they leave out."""
        meta = self.meta
        remarks = []
        if meta["unmodelled"]:
            remarks.append(f"Not modelled, though they change the cost: {', '.join(meta['unmodelled'])}.")
        if meta["assumptions"]:
            remarks.append(f"Assumed: {'; '.join(meta['assumptions'])}.")
        if (self.table.time_source != "measured parts").any():
            specification = ", ".join(f"{name} {value:g}" for name, value in meta["hardware"].items())
            remarks.append(f"Times that no profile gives are estimated for: {specification}.")
        return remarks

    def __repr__(self) -> str:
        return " ".join([super().__repr__(), self._finding(), *self._remarks()])

    def _details(self) -> list[str]:
        meta = self.meta
        setting = (
            f"In {meta['dtype']}, with a global batch of {meta['global_batch']:,} × {meta['seq_length']:,} tokens. "
            "Memory counts tensors alone: leave room for CANN, HCCL and fragmentation."
        )
        notes = [display.note(escape(text)) for text in [setting, *self._remarks()]]
        return [
            views.ranking(self, self.table),
            views.flags(self, self.table.iloc[0]),
            *notes,
        ]
