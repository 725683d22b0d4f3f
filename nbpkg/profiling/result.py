"""What `nbpkg.profile` returns."""

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.profiling import derived, views
from nbpkg.profiling.columns import (
    COLLECTIVES,
    COLUMNS,
    OPERATOR_COLUMNS,
    CollectiveRow,
    Measured,
    OperatorsMeta,
    Point,
    ProfileMeta,
)
from nbpkg.profiling.operators import Operators
from nbpkg.results import display
from nbpkg.results.base import NPU_UNUSABLE, Result, typed_table
from nbpkg.results.frames import captioned
from nbpkg.results.grid import at, cell
from nbpkg.results.verdict import Finding, Verdict, listed, status_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.profiling.profile import ProfileRequest
    from nbpkg.results.explorer import Explorer

_NOT_COUNTED = "Weights and optimizer state are not counted in its memory."
_ENOUGH_REPEATS = 5  # for a spread to be trusted
_NOISY = 0.1  # a spread above this share of the median earns a warning
_EAGER = Finding(
    "compiled",
    "warning",
    "`torch.compile` was switched off, so these figures are those of the eager model.",
    "Time the compiled model's whole step yourself to see what compiling gains.",
)


def _joined(*tables: pd.DataFrame) -> pd.DataFrame:
    """Returns the tables as one. Empty ones are left out, since their axes would lend the rest no type."""
    return pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)


class Profile(Result):
    """Time, memory and arithmetic. `table` has a row for each block at each grid point."""

    _kind, _columns = "profile", COLUMNS | {"collectives": COLLECTIVES}
    _compared = ("forward_ms", "backward_ms", "activation_bytes", "peak_bytes")
    _headline_is_measured = True
    _request: "ProfileRequest | None" = None

    meta: ProfileMeta

    @classmethod
    def _from_points(
        cls, points: list[tuple[Point, Measured]], meta: ProfileMeta, request: "ProfileRequest"
    ) -> "Profile":
        tables = {"collectives": typed_table([], [], COLLECTIVES)}
        for name, columns in COLUMNS.items():
            rows = [place | row for place, measured in points for row in getattr(measured, name)]
            tables[name] = typed_table(rows, meta["axes"], columns)
        profile = cls(tables, meta)
        profile._request = request
        return profile

    @classmethod
    def _joining(cls, parts: list["Profile"], model: str) -> "Profile":
        """Returns profiles that have the same axes as one, under this name."""
        tables = {name: _joined(*(part._tables[name] for part in parts)) for name in cls._columns}
        interrupted = any(part.meta["interrupted"] for part in parts)
        joined = cls(tables, {**parts[0].meta, "interrupted": interrupted, "model": model})
        joined._add_findings(each for part in parts for each in part._kept_findings())
        return joined

    def _add_collectives(self, rows: list[CollectiveRow]) -> None:
        self._tables["collectives"] = typed_table(rows, [], COLLECTIVES)

    @property
    def collectives(self) -> pd.DataFrame:
        """The times of updates, and of transfers among `ranks` over `spread` cards, from `nbpkg profile`."""
        return self._tables["collectives"]

    @property
    def totals(self) -> pd.DataFrame:
        """The uncut model at each grid point. `explained` is the blocks' time over the step's."""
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
        axes, point = self.meta["axes"], self._measured_point(point)
        rows = self.table[at(self.table, point)].set_index("block")
        block = block or (rows.forward_ms + rows.backward_ms).idxmax()
        if block not in rows.index:
            raise Error(f"There is no block {block!r}. {suggest(block, rows.index)}")
        if not at(known := self._tables["operators"], point).any():
            new = typed_table(
                [{**point, **row} for row in self._live().operators_at(point)], axes, COLUMNS["operators"]
            )
            known = self._tables["operators"] = _joined(known, new)
        table = known[at(known, point) & (known.block == block)][list(OPERATOR_COLUMNS)]
        meta = OperatorsMeta(
            device=self.meta["device"],
            device_name=self.meta["device_name"],
            seed=self.meta["seed"],
            versions=self.meta["versions"],
            subject=block,
            point=point,
        )
        result = Operators({"table": table.reset_index(drop=True)}, meta)
        shared = [each for each in self.verdict.findings if each in (_EAGER, NPU_UNUSABLE)]
        result._add_findings([*self._kept_findings(), *shared])
        return result

    def peak_tensors(self, **point: Any) -> pd.DataFrame:
        """Returns what fills the peak, by block and kind, the largest first. By default at the last point.

        Alike tensors share a row. Weights and optimizer state are among them only if there was an `optimizer=`.
        """
        point = self._measured_point(point)
        rows = self._memory_table("peak_tensors", point).rename(
            columns=lambda name: name.removeprefix("tensor_")
        )
        caption = f"What is held at the fullest moment of the step{views.where(point)}."
        if not self.meta["optimizer"]:
            caption += f" {_NOT_COUNTED}"
        return captioned(rows.assign(share=rows["bytes"] / rows["bytes"].sum()), caption, self.meta)

    def largest_batch(self, memory_gib: float, axis: str | None = None) -> pd.DataFrame:
        """Returns the largest batch that is predicted to fit, with a row for each value of the other axes.

        Args:
            memory_gib: What tensors may use. Leave room for the driver, collectives and fragmentation.
            axis: The grid's axis that is the batch size, if its name does not say so.
        """
        return derived.largest_batch(self, memory_gib, axis)

    def mfu(self, peak_tflops: float) -> pd.DataFrame:
        """Returns the share of a device's peak rate that the model's own FLOPs take, without recompute.

        Where `uncounted` names an operator, the true share is higher.
        """
        return derived.mfu(self, peak_tflops)

    def _memory_table(self, name: str, point: Point) -> pd.DataFrame:
        if "optimizer" not in self.meta:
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
        new = self._live().run([{axis: point[axis] for axis in axes}], progress=False)
        place = new.totals.iloc[0][axes].to_dict()
        for name in COLUMNS:
            rest = self._tables[name][~at(self._tables[name], place)]
            new._tables[name] = _joined(rest, new._tables[name])
        new.meta["interrupted"] = self.meta["interrupted"]
        new.meta["sources"] = self.meta["sources"] | new.meta["sources"]
        new._add_findings(self._kept_findings())
        return new

    def _live(self) -> "ProfileRequest":
        if self._request is None:
            raise Error(
                "This profile was loaded from a file, and has no model to run. Profile the model again, "
                "with `operators=True` if you want those saved."
            )
        return self._request

    def compare(self, other: Result) -> pd.DataFrame:
        """Returns two profiles side by side.

        `ratio` is the other's time over this one's. `change` is "faster" or "slower" only where the medians
        differ by more than both spreads together, and by 5%. With under five repeats, whose spreads say little, it
        is 25% over the root of their number.
        """
        both = super().compare(other)
        keys = [key for key in self._keys() if key in both]
        times, spreads, repeats = [], [], []
        for side in (self, other):
            rows = (
                both[keys].astype(object).merge(side.table.astype(dict.fromkeys(keys, object)), "left", keys)
            )
            times.append(rows.forward_ms + rows.backward_ms)
            spreads.append(rows.forward_spread_ms + rows.backward_spread_ms)
            repeats.append(side._tables["totals"].repeats.dropna().to_numpy(float).min(initial=np.inf))
        least = 0.05 if min(repeats) >= _ENOUGH_REPEATS else 0.25 / np.sqrt(min(repeats))
        noise = np.maximum(spreads[0] + spreads[1], least * times[0])
        gap = times[1] - times[0]
        change = np.select([gap.isna(), gap > noise, gap < -noise], ["unpaired", "slower", "faster"], "noise")
        return both.assign(
            ratio=times[1] / times[0], noise_ms=noise, significant=gap.abs() > noise, change=change
        )

    def plot(self, ax: "Axes | None" = None, *, metric: str = "time", **point: Any) -> "Axes":
        """Draws bars of "time", "activation_bytes", "peak_bytes", "flops" or "params".

        The metric "memory" is what is held over the step, by kind, at one point: by default the last.
        """
        if metric == "memory":
            return views.plot_memory(self, ax, self._measured_point(point))
        return views.plot(self, ax, metric, point)

    def explore(self) -> "Explorer":
        """Returns a widget to pick a metric or a point, read a block's source, or measure a new point.

        A point that is measured there is added to this profile.
        """
        return views.explore(self)

    def _keys(self) -> list[str]:
        return [*self.meta["axes"], "block"]

    def _judge(self, findings: list[Finding]) -> Verdict:
        findings = [*findings, *self._about_the_grid()]
        if (point := self._last_point()) is None:
            return Verdict("The model ran out of memory, so nothing was measured.", findings)
        findings += self._about_the_figures()
        opening = "" if status_of(findings) == "pass" else "Provisional: "
        return Verdict(opening + views.headline(self, point), findings)

    def _about_the_grid(self) -> Iterator[Finding]:
        failed = self.totals.status != "ok"
        if failed.any():
            text = f"{failed.sum()} of {display.plural(len(failed), 'grid point')} ran out of memory."
            text = text if self.meta["axes"] else "The step ran out of memory."
            advice = "Try a smaller batch or sequence length. `.totals` has the error message."
            yield Finding("out_of_memory", "fail" if failed.all() else "warning", text, advice)
        if self.meta["interrupted"]:
            text, advice = "Interrupted before the end of the grid.", "Run it again for the other points."
            yield Finding("interrupted", "inconclusive", text, advice)

    def _about_the_figures(self) -> Iterator[Finding]:
        done = self.totals[self.totals.status == "ok"]
        if (
            noise := np.maximum(done.step_spread_ms / done.step_ms, (done.explained - 1).abs()).max()
        ) > _NOISY:
            text = f"Timings of the same step differ by {noise:.0%}."
            yield Finding("noisy", "warning", text, "Pass more `repeats`, on an idle machine.")
        elif (done.repeats == 1).any():
            yield Finding("timed_once", "note", "The step was timed once.", "For a median, pass `repeats=5`.")
        if self.meta["compile_disabled"]:
            yield _EAGER
        if operators := derived.uncounted_operators(self.table):
            short = listed(self.table.block[self.table.uncounted.fillna("") != ""])
            text = f"FLOPs are incomplete in {short}: nothing is counted for {', '.join(operators)}."
            yield Finding("flops_incomplete", "warning", text, "Read FLOPs and MFU as lower bounds.")
        if not self.meta.get("optimizer"):
            yield Finding("no_optimizer", "note", _NOT_COUNTED, "To count them, pass `optimizer=`.")
        source = f" ({self.meta['weights']})" if self.meta["weights"] else ""
        blocks = display.plural(len(self.meta["sources"]), "block")
        yield Finding(
            "proof",
            "note",
            f"{self.meta['model']}{source} was cut into {blocks}, with the same loss and gradients.",
        )

    def _last_point(self) -> Point | None:
        done = self.totals[self.totals.status == "ok"]
        return done[self.meta["axes"]].astype(object).iloc[-1].to_dict() if len(done) else None

    def _details(self) -> list[str]:
        axes, done = self.meta["axes"], self.totals[self.totals.status == "ok"]
        parts = [] if (point := self._last_point()) is None else [views.block_table(self, point)]
        columns = ["step_ms", "step_spread_ms", "cold_ms", "peak_bytes", "explained", "proof"]
        subject = f"The uncut model, in {views.precision_label(self)}"
        if self.meta.get("optimizer"):
            columns[4:4] = ["update_ms", "training_peak_bytes"]
            subject += f", updated by {self.meta['optimizer']}"
        trouble = [] if len(done) == len(self.totals) else ["status"]
        parts += [display.paragraph(f"{escape(subject)}:")]
        parts += [display.table(self.totals[axes + columns + trouble], varying=columns)]
        return parts
