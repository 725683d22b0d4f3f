"""Figures that follow from a Profile's tables: the largest batch that fits, and MFU."""

import math
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.profiling.columns import KINDS, Point, Row
from nbpkg.results.frames import captioned
from nbpkg.results.grid import at

if TYPE_CHECKING:
    from nbpkg.profiling.result import Profile


def _check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise Error(f"`{name}` must be a number above 0. Got {value!r}.")


def mfu(profile: "Profile", peak_tflops: float) -> pd.DataFrame:
    _check_positive("peak_tflops", peak_tflops)
    axes, rows = profile.meta["axes"], []
    for totals in profile.totals[profile.totals.status == "ok"].to_dict("records"):
        point = {axis: totals[axis] for axis in axes}
        blocks = profile.table[at(profile.table, point)]
        if blocks.recompute_flops.isna().any():
            raise Error("This profile was saved before recompute was counted apart. Profile the model again.")
        flops = int((blocks.flops - blocks.recompute_flops).sum())
        updated = not pd.isna(totals["update_ms"])
        time_ms = totals["step_ms"] + totals["update_ms"] if updated else totals["step_ms"]
        figures = {
            "model_flops": flops,
            "time_ms": time_ms,
            "mfu": flops / (time_ms / 1e3) / (peak_tflops * 1e12),
            "timed": "forward, backward and update" if updated else "forward and backward",
            "uncounted": ", ".join(uncounted_operators(blocks)),
        }
        rows.append(point | figures)
    caption = f"MFU without recompute, against a stated peak of {peak_tflops:g} TFLOP/s."
    if uncounted_operators(profile.table):
        caption += " It is too low where an operator is uncounted."
    return captioned(pd.DataFrame(rows), caption, profile.meta)


def uncounted_operators(blocks: pd.DataFrame) -> list[str]:
    return sorted({name for names in blocks.uncounted.dropna() if names for name in names.split(", ")})


def largest_batch(profile: "Profile", memory_gib: float, axis: str | None) -> pd.DataFrame:
    _check_positive("memory_gib", memory_gib)
    if not profile.meta.get("optimizer"):
        raise Error("What fits depends on weights and optimizer state. Profile the model with `optimizer=`.")
    axis = _batch_axis(profile, axis)
    others = [name for name in profile.meta["axes"] if name != axis]
    places = profile.totals[others].drop_duplicates().to_dict("records") if others else [{}]
    rows = [place | _largest_at(profile, place, axis, memory_gib * 2**30) for place in places]
    table = pd.DataFrame(rows).astype({axis: "Int64", "predicted_peak_bytes": "Int64"})
    caption = (
        f"The largest {axis} whose tensors fit {memory_gib:g} GiB: predicted from the grid, and not run."
    )
    return captioned(table, caption, profile.meta)


def _batch_axis(profile: "Profile", axis: str | None) -> str:
    axes = profile.meta["axes"]
    if not axes:
        raise Error("This needs a grid with at least two batch sizes, such as `{'micro_batch': [2, 4]}`.")
    if axis is None:
        named = [name for name in axes if "batch" in name.lower()]
        if len(named) != 1:
            raise Error(f"Say which axis is the batch size, with `axis=`. Choose from: {', '.join(axes)}.")
        axis = named[0]
    if axis not in axes:
        raise Error(f"There is no axis {axis!r}. {suggest(axis, axes)}")
    if not pd.api.types.is_integer_dtype(profile.totals[axis]):
        raise Error(f"The axis {axis!r} must have whole numbers, to be a batch size.")
    return axis


def _largest_at(profile: "Profile", place: Point, axis: str, limit: float) -> Row:
    """Extends each moment of the step in a line of its own, since the fullest moment changes with the batch."""
    totals = profile.totals[at(profile.totals, place)].sort_values(axis)
    done = totals[totals.status == "ok"].set_index(axis).training_peak_bytes
    unknown = {axis: None, "predicted_peak_bytes": None}
    if len(done) < 2:
        return unknown | {"source": "cannot tell: fewer than two batch sizes were measured"}
    second = min(max(int((done <= limit).sum()), 1), len(done) - 1)  # the two sizes nearest to the limit
    small, large = done.index[second - 1 : second + 1]
    low, high = _moments(profile, place | {axis: small}, place | {axis: large})
    low, high = np.append(low, done[small]), np.append(high, done[large])
    slope = (high - low) / (large - small)
    if not (slope > 0).any():
        return unknown | {"source": "cannot tell: memory does not grow with this axis"}
    size = int(np.floor(small + (limit - low[slope > 0]) / slope[slope > 0]).min())
    source = f"predicted from {axis} {small} and {large}"
    failed = totals[(totals.status != "ok") & (totals[axis] <= size)][axis]
    if len(failed):
        size = max([0, *(each for each in done.index if each < failed.min())])
        source = f"the largest measured below {failed.min()}, which ran out of memory"
    peak = (low + slope * (size - small)).max()
    if size < 1 or peak > limit:
        return {axis: 0, "predicted_peak_bytes": None, "source": f"nothing fits: {source}"}
    return {axis: size, "predicted_peak_bytes": round(peak), "source": source}


def _moments(profile: "Profile", *points: Point) -> list[np.ndarray]:
    """Returns what each point holds at the same moments. A block whose operators differ gives its fullest."""
    timeline, crests = profile._tables["timeline"], []
    for point in points:
        rows = timeline[at(timeline, point)]
        held = rows[list(KINDS.values())].sum(axis=1).astype(float)
        crests.append({key: each.to_numpy() for key, each in held.groupby([rows.block, rows.step_phase])})
    moments: list[list[float]] = [[] for _ in points]
    for key in set.intersection(*map(set, crests)):
        alike = len({len(each[key]) for each in crests}) == 1
        for found, each in zip(moments, crests, strict=True):
            found.extend(each[key] if alike else [each[key].max()])
    return [np.array(found) for found in moments]
