"""`Profile`, the result of `nbpkg.profile`."""

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.profiling import derived, views
from nbpkg.profiling.columns import (
    COLLECTIVES,
    COLUMNS,
    CollectiveRow,
    Measured,
    OperatorRow,
    Point,
    ProfileMeta,
)
from nbpkg.profiling.operators import Operators
from nbpkg.results import display
from nbpkg.results.base import Result
from nbpkg.results.grid import at, cell
from nbpkg.results.provenance import Origin
from nbpkg.results.tables import timing_noise, typed_table
from nbpkg.results.verdict import Finding, Level, Verdict, listed, status_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_ENOUGH_REPEATS = 5  # for an IQR to be trusted
_NOT_COUNTED = "Weights and optimizer state are not counted in its memory."
_NOISY = 0.1  # an IQR above this share of the median gets a warning
_EAGER = Finding(
    "compiled",
    "warning",
    "`torch.compile` was switched off, so these figures are those of the eager model.",
    "Time the compiled model's whole step yourself to see what compiling gains.",
)


class Profiler(Protocol):
    """What a Profile needs to measure more later."""

    points: dict[str, Point]  # those measured so far, with their values as the user gave them

    def run(self, points: list[Point], progress: bool) -> "Profile": ...

    def operators_at(self, point: Point) -> list[OperatorRow]: ...


def _joined(*tables: pd.DataFrame) -> pd.DataFrame:
    """Concatenates tables. Empty ones are skipped, since they would turn the axes' dtypes into `object`."""
    return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


class Profile(Result):
    """Time, memory and FLOPs. `table` has a row for each block at each grid point."""

    _kind = "profile"
    _columns: ClassVar = COLUMNS | {"collectives": COLLECTIVES}
    _key_columns = ("block",)
    _compared = ("forward_ms", "backward_ms", "activation_bytes", "peak_bytes")
    _headline_is_measured = True
    _request: Profiler | None = None  # None after loading
    meta: ProfileMeta

    @classmethod
    def _from_points(
        cls, points: list[tuple[Point, Measured]], meta: ProfileMeta, request: Profiler
    ) -> "Profile":
        tables = {"collectives": typed_table([], COLLECTIVES)}
        for name, columns in COLUMNS.items():
            rows = [point | row for point, measured in points for row in getattr(measured, name)]
            tables[name] = typed_table(rows, columns, meta["axes"])
        profile = cls(tables, meta)
        profile._request = request
        return profile

    @classmethod
    def _joining(cls, parts: list["Profile"], model: str) -> "Profile":
        """Returns profiles that have the same axes as one, under this name."""
        tables = {name: _joined(*(part._tables[name] for part in parts)) for name in cls._columns}
        interrupted = any(part.meta["interrupted"] for part in parts)
        joined = cls(tables, {**parts[0].meta, "interrupted": interrupted, "model": model})
        joined._add_findings(each for part in parts for each in part._run_findings())
        return joined

    def _add_collectives(self, rows: list[CollectiveRow]) -> None:
        self._tables["collectives"] = typed_table(rows, COLLECTIVES)

    @property
    def collectives(self) -> pd.DataFrame:
        """Times from `nbpkg profile`: of optimizer steps, and of collectives among `ranks` that span `spread` cards."""
        return self._tables["collectives"]

    @property
    def totals(self) -> pd.DataFrame:
        """The whole model at each grid point. `explained` is the blocks' time over the step's."""
        return self._tables["totals"]

    @property
    def samples(self) -> pd.DataFrame:
        """Every timing behind the medians."""
        return self._tables["samples"]

    @property
    def layers(self) -> pd.DataFrame:
        """The columns of `table`, with a row for each call of a discovered layer."""
        return self._tables["layers"]

    def operators(self, block: str | None = None, **point: Any) -> Operators:
        """Returns a block's operators by time, with their shapes. By default the slowest block, at the last point.

        Unless they were recorded already, the model runs once more, under the device's profiler.
        """
        axes, known = self.meta["axes"], self._tables["operators"]
        if not (point or self._request or known.empty):  # a loaded profile has them only at some points
            point = known[axes].astype(object).iloc[-1].to_dict()
        point = self._measured_point(point)
        rows = self.table[at(self.table, point)].set_index("block")
        block = block or (rows.forward_ms + rows.backward_ms).idxmax()
        if block not in rows.index:
            raise Error(f"There is no block {block!r}. {suggest(block, rows.index)}")
        if not at(known, point).any():
            new = [{**point, **row} for row in self._profiler().operators_at(point)]
            known = self._tables["operators"] = _joined(known, typed_table(new, COLUMNS["operators"], axes))
        table = known[at(known, point) & (known.block == block)][list(Operators._columns["table"])]
        origin = {key: value for key, value in self.meta.items() if key in Origin.__annotations__}
        meta = origin | {"subject": block, "point": point}
        result = Operators({"table": table.reset_index(drop=True)}, meta)
        shared = [each for each in self.verdict.findings if each.code in ("compiled", "npu_unusable")]
        result._add_findings([*self._run_findings(), *shared])
        return result

    def peak_tensors(self, **point: Any) -> pd.DataFrame:
        """Returns what fills the peak, by block and kind, the largest first. By default at the last point.

        Similar tensors share a row. Weights and optimizer state are among them only if there was an `optimizer=`.
        """
        point = self._measured_point(point)
        rows = self._memory_table("peak_tensors", point)
        rows = rows.rename(columns=lambda name: name.removeprefix("tensor_"))
        caption = f"What is held at the peak of the step{views.where(point)}."
        if not self.meta["optimizer"]:
            caption += f" {_NOT_COUNTED}"
        return display.captioned(rows.assign(share=rows["bytes"] / rows["bytes"].sum()), caption, self.meta)

    def largest_batch(self, memory_gib: float, axis: str | None = None) -> pd.DataFrame:
        """Returns the largest batch that is predicted to fit, with a row for each value of the other axes.

        Args:
            memory_gib: What tensors may use. Leave room for the driver, collectives and fragmentation.
            axis: The grid's axis that is the batch size, if its name does not say so.
        """
        return derived.largest_batch(self.totals, self._tables["timeline"], self.meta, memory_gib, axis)

    def mfu(self, peak_tflops: float) -> pd.DataFrame:
        """Returns the share of a device's peak FLOP/s that the model's own FLOPs reach, without recompute.

        Where `uncounted` names an operator, the true share is higher.
        """
        return derived.mfu(self.table, self.totals, self.meta, peak_tflops)

    def _memory_table(self, name: str, point: Point) -> pd.DataFrame:
        if self._tables["timeline"].empty:
            raise Error("This profile was saved before tensors were traced. Profile the model again.")
        table = self._tables[name]
        return table[at(table, point)][list(COLUMNS[name])].reset_index(drop=True)

    def _measured_point(self, given: Point) -> Point:
        """Returns the last point that was measured, with the values given in place of its own."""
        axes = self.meta["axes"]
        if unknown := [axis for axis in given if axis not in axes]:
            raise Error(f"There is no axis {unknown[0]!r}. {suggest(unknown[0], axes)}")
        point = (self._last_point() or {}) | {axis: cell(value) for axis, value in given.items()}
        if not (at(self.totals, point) & (self.totals.status == "ok")).any():
            raise Error(f"Nothing was measured at {point or 'all'}.")
        return point

    def measure(self, **point: Any) -> "Profile":
        """Returns a new Profile with one more grid point, or with that point measured again."""
        axes = self.meta["axes"]
        if set(point) != set(axes):
            raise Error(f"A point of this grid has the axes {axes}, not {list(point)}.")
        new = self._profiler().run([{axis: point[axis] for axis in axes}], progress=False)
        cells = new.totals.iloc[0][axes].to_dict()
        for name in COLUMNS:
            old, is_kept = self._tables[name], name == "operators" and new._tables[name].empty
            new._tables[name] = _joined(old[~at(old, cells) | is_kept], new._tables[name])
        new.meta["interrupted"] = self.meta["interrupted"]
        new.meta["sources"] = self.meta["sources"] | new.meta["sources"]
        new._add_findings(self._run_findings())
        return new

    def _profiler(self) -> Profiler:
        if self._request is None:
            raise Error(
                "This profile was loaded from a file, and has no model to run. Profile the model again, "
                "with `operators=True` if you want those saved."
            )
        return self._request

    def compare(self, other: Result) -> pd.DataFrame:
        """Returns two profiles side by side.

        `ratio` is the other's time over this one's. `change` is "faster" or "slower" only where the medians
        differ by more than both IQRs together, and by 5%. With n < 5 repeats, whose IQRs say little, that
        threshold is 25% / sqrt(n).
        """
        both = super().compare(other)
        keys = [key for key in self._keys() if key in both]
        times, spreads, repeats = [], [], []
        for side in (self, other):
            table = side.table.astype(dict.fromkeys(keys, object))
            rows = both[keys].astype(object).merge(table, "left", keys)
            times.append(rows.forward_ms + rows.backward_ms)
            spreads.append(rows.forward_spread_ms + rows.backward_spread_ms)
            repeats.append(side._tables["totals"].repeats.dropna().to_numpy(float).min(initial=np.inf))
        least = 0.05 if min(repeats) >= _ENOUGH_REPEATS else 0.25 / np.sqrt(min(repeats))
        noise = timing_noise(times[0], spreads[0] + spreads[1], least)
        gap = times[1] - times[0]
        change = np.select([gap.isna(), gap > noise, gap < -noise], ["unpaired", "slower", "faster"], "noise")
        ratio = times[1] / times[0]
        return both.assign(ratio=ratio, noise_ms=noise, significant=gap.abs() > noise, change=change)

    def plot(self, ax: "Axes | None" = None, *, metric: str = "time", **point: Any) -> "Axes":
        """Draws bars of "time", "activation_bytes", "peak_bytes", "flops" or "params".

        The metric "memory" is what is held over the step, by kind, at one point: by default the last.
        """
        if metric == "memory":
            point = self._measured_point(point)
            return views.plot_memory(ax, self._memory_table("timeline", point), self.totals, point, self.meta)
        if point and metric in views.METRICS:
            raise Error("These bars show every grid point. Only metric='memory' takes one.")
        return views.plot_bars(ax, metric, self.table, self.totals, self.meta)

    def explore(self) -> "Explorer":
        """Returns a widget to pick a metric or a point, read a block's source, or measure a new point.

        A point that is measured there is added to this profile.
        """
        from nbpkg.results.explorer import Explorer, Field, choice

        def points() -> dict[str, Point]:
            return views.points_by_name(self.totals, self.meta["axes"])

        def view(metric: str, point: str, block: str) -> list[str]:
            rows = views.blocks_at(self.table, points()[point]).rename(columns={"time": "time_ms"})
            column = "time_ms" if metric == "time" else metric
            status = ["status"] if (rows.status != "ok").any() else []
            table = display.table(rows[["block", "count", column, *status]], [column], [column], limit=200)
            has_grown = self.totals is not first_totals
            plot = views.bars_html(metric, self.table, self.totals, self.meta) if has_grown else ""
            return [table, display.code(self.meta["sources"][block]) if block else "", plot]

        def measure() -> list[str]:
            given = self._profiler().points.values()
            typed = {axis: field.like([each[axis] for each in given]) for axis, field in fields.items()}
            wider = self.measure(**typed)
            self._tables, self.meta = wider._tables, wider.meta
            point.options = list(points())
            point.value = point.options[-1]
            explorer.refresh()
            if (last := self.totals.iloc[-1]).status != "ok":
                raise Error(f"Out of memory at {point.value}. {last.message}")
            return [display.note("Measured. To include this point, plot or save the profile again.")]

        first_totals = self.totals
        metric = choice("Metric", [(label, name) for name, label in views.METRICS.items()])
        point = choice("Grid point", list(points()))
        block = choice("Source of", [("(no block)", ""), *((name, name) for name in self.meta["sources"])])
        title = f"Explorer of {self.meta['model']}'s profile"
        explorer = Explorer(title, view, self.meta, metric=metric, point=point, block=block)
        fields = {axis: Field(axis, value) for axis, value in list(points().values())[-1].items()}
        if self._request:
            explorer.add_action("Measure", measure, *fields.values())
        return explorer

    def _judge(self, findings: list[Finding]) -> Verdict:
        findings = [*findings, *self._grid_findings()]
        if (point := self._last_point()) is None:
            return Verdict("The model ran out of memory, so nothing was measured.", findings)
        findings += self._measurement_findings()
        opening = "" if status_of(findings) == "pass" else "Provisional: "
        return Verdict(opening + views.headline(views.blocks_at(self.table, point), point), findings)

    def _grid_findings(self) -> Iterator[Finding]:
        if (failed := self.totals.status != "ok").any():
            points = f"{failed.sum()} of {display.plural(len(failed), 'grid point')}"
            subject = points if self.meta["axes"] else "The step"
            advice = "Try a smaller batch or sequence length. `.totals` has the error message."
            level: Level = "fail" if failed.all() else "warning"
            yield Finding("out_of_memory", level, f"{subject} ran out of memory.", advice)
        if self.meta["interrupted"]:
            text, advice = "Interrupted before the end of the grid.", "Run it again for the other points."
            yield Finding("interrupted", "inconclusive", text, advice)

    def _measurement_findings(self) -> Iterator[Finding]:
        table, meta, done = self.table, self.meta, self.totals[self.totals.status == "ok"]
        noise = np.maximum(done.step_spread_ms / done.step_ms, (done.explained - 1).abs()).max()
        if noise > _NOISY:
            text = f"Timings of the same step differ by {noise:.0%}."
            yield Finding("noisy", "warning", text, "Pass more `repeats`, on an idle machine.")
        elif (done.repeats == 1).any():
            yield Finding("timed_once", "note", "The step was timed once.", "For a median, pass `repeats=5`.")
        if meta["compile_disabled"]:
            yield _EAGER
        if operators := derived.names_in(table.uncounted):
            blocks = listed(table.block[table.uncounted.fillna("") != ""])
            text = f"FLOPs are incomplete in {blocks}: nothing is counted for {', '.join(operators)}."
            yield Finding("flops_incomplete", "warning", text, "Read FLOPs and MFU as lower bounds.")
        if not meta["optimizer"]:
            yield Finding("no_optimizer", "note", _NOT_COUNTED, "To count them, pass `optimizer=`.")
        model = f"{meta['model']} ({meta['weights']})" if meta["weights"] else meta["model"]
        count = display.plural(len(meta["sources"]), "block")
        yield Finding("proof", "note", f"{model} was cut into {count}, with the same loss and gradients.")

    def _last_point(self) -> Point | None:
        done = self.totals[self.totals.status == "ok"]
        return done[self.meta["axes"]].astype(object).iloc[-1].to_dict() if len(done) else None

    def _details(self) -> list[str]:
        point = self._last_point()
        blocks = "" if point is None else views.block_table(views.blocks_at(self.table, point))
        columns = ["step_ms", "step_spread_ms", "cold_ms", "peak_bytes", "explained", "proof"]
        subject = f"The uncut model, in {views.precision_label(self.table, self.meta['dtype'])}"
        if self.meta["optimizer"]:
            columns[4:4] = ["update_ms", "training_peak_bytes"]
            subject += f", updated by {self.meta['optimizer']}"
        status = ["status"] if (self.totals.status != "ok").any() else []
        totals = display.table(self.totals[self.meta["axes"] + columns + status], varying=columns)
        return [blocks, display.paragraph(f"{escape(subject)}:"), totals]
