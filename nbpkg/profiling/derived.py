"""Figures that follow from a Profile's tables: the largest batch that fits, and MFU."""

import math
from bisect import bisect_right
from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.profiling.columns import KINDS, ProfileMeta
from nbpkg.results.display import captioned
from nbpkg.results.grid import at

_HUGE_BATCH = 2**40


class _Largest(NamedTuple):
    source: str
    size: int | None = None
    peak: int | None = None


def _check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise Error(f"`{name}` must be a number above 0. Got {value!r}.")


def mfu(table: pd.DataFrame, totals: pd.DataFrame, meta: ProfileMeta, peak_tflops: float) -> pd.DataFrame:
    _check_positive("peak_tflops", peak_tflops)
    axes, rows = meta["axes"], []
    for step in totals[totals.status == "ok"].to_dict("records"):
        point = {axis: step[axis] for axis in axes}
        blocks = table[at(table, point)]
        if blocks.recompute_flops.isna().any():
            raise Error(
                "This profile was saved before recompute was counted separately. Profile the model again."
            )
        flops = int((blocks.flops - blocks.recompute_flops).sum())
        updated = not pd.isna(step["update_ms"])
        time_ms = step["step_ms"] + step["update_ms"] if updated else step["step_ms"]
        figures = {
            "model_flops": flops,
            "time_ms": time_ms,
            "mfu": flops / (time_ms / 1e3) / (peak_tflops * 1e12),
            "timed": "forward, backward and update" if updated else "forward and backward",
            "uncounted": ", ".join(names_in(blocks.uncounted)),
        }
        rows.append(point | figures)
    caption = f"MFU without recompute, against a stated peak of {peak_tflops:g} TFLOP/s."
    if names_in(table.uncounted):
        caption += " It is too low where an operator is uncounted."
    return captioned(pd.DataFrame(rows), caption, meta)


def names_in(column: pd.Series) -> list[str]:
    """Returns the distinct names in a column of comma-separated ones."""
    return sorted({name for names in column.dropna() if names for name in names.split(", ")})


def largest_batch(
    totals: pd.DataFrame, timeline: pd.DataFrame, meta: ProfileMeta, memory_gib: float, axis: str | None
) -> pd.DataFrame:
    _check_positive("memory_gib", memory_gib)
    if not meta["optimizer"]:
        raise Error("What fits depends on weights and optimizer state. Profile the model with `optimizer=`.")
    axis = _batch_axis(totals, meta["axes"], axis)
    others = [name for name in meta["axes"] if name != axis]
    points = totals[others].drop_duplicates().to_dict("records") if others else [{}]
    rows, limit = [], memory_gib * 2**30
    for point in points:
        found = _largest_at(totals[at(totals, point)], timeline[at(timeline, point)], axis, limit)
        rows.append({**point, axis: found.size, "predicted_peak_bytes": found.peak, "source": found.source})
    table = pd.DataFrame(rows).astype({axis: "Int64", "predicted_peak_bytes": "Int64"})
    caption = f"The largest {axis} whose tensors fit {memory_gib:g} GiB: predicted from the grid, not run."
    return captioned(table, caption, meta)


def _batch_axis(totals: pd.DataFrame, axes: list[str], axis: str | None) -> str:
    if not axes:
        raise Error("This needs a grid with at least two batch sizes, such as `{'micro_batch': [2, 4]}`.")
    if axis is None:
        named = [name for name in axes if "batch" in name.lower()]
        if len(named) != 1:
            raise Error(f"Say which axis is the batch size, with `axis=`. Choose from: {', '.join(axes)}.")
        axis = named[0]
    if axis not in axes:
        raise Error(f"There is no axis {axis!r}. {suggest(axis, axes)}")
    if not pd.api.types.is_integer_dtype(totals[axis]):
        raise Error(f"The axis {axis!r} must have integers, to be a batch size.")
    return axis


def _largest_at(totals: pd.DataFrame, timeline: pd.DataFrame, axis: str, limit: float) -> _Largest:
    """Predicts the largest batch from the rows of grid points that differ only in `axis`."""
    totals = totals.sort_values(axis)
    done = totals[totals.status == "ok"].set_index(axis).training_peak_bytes
    if len(done) < 2:
        return _Largest("cannot tell: fewer than two batch sizes were measured")
    stop = max(int((done <= limit).sum()) + 1, 3)
    near = done.iloc[:stop].tail(3)  # the sizes nearest to the limit
    timelines = [timeline[timeline[axis] == size] for size in near.index]
    if len(near) == 2 and _grows_superlinearly(timelines, near.index[1] / near.index[0]):
        return _Largest("cannot tell: some tensors grow faster than the batch. Measure a third size")
    peak_at = _extrapolate(near, _aligned_bytes(timelines, list(KINDS.values())))
    size = bisect_right(range(1, _HUGE_BATCH), limit, key=peak_at)
    if size == _HUGE_BATCH - 1:
        return _Largest("cannot tell: memory does not grow with this axis")
    source = f"predicted from {axis} {', '.join(map(str, near.index))}"
    failed = totals[axis][(totals.status != "ok") & (totals[axis] <= size)]
    if len(failed):
        size = max([0, *(each for each in done.index if each < failed.min())])
        source = f"the largest measured below {failed.min()}, which ran out of memory"
    if not size:
        return _Largest(f"nothing fits: {source}", 0)
    return _Largest(source, size, round(peak_at(size)))


def _extrapolate(peaks: pd.Series, moments: np.ndarray) -> Callable[[int], float]:
    """Returns the peak as a function of the batch size, from the peaks and timelines of two or three sizes.

    Where the peak falls in the step depends on the batch, so each moment is extrapolated on its own: linearly, or
    quadratically if it is convex. Only tensor sizes are exact enough for that, so the allocator's peak is linear.
    """
    sizes = peaks.index.to_numpy(float)
    held = np.column_stack([moments, peaks.to_numpy(float)])
    slopes = np.diff(held, axis=0) / np.diff(sizes)[:, None]
    curvature = ((slopes[-1] - slopes[0]) / (sizes[-1] - sizes[0])).clip(0)
    curvature[-1] = 0

    def peak_at(size: int) -> float:
        beyond = size - sizes[-1]
        return float((held[-1] + beyond * slopes[-1] + beyond * (size - sizes[-2]) * curvature).max())

    return peak_at


def _grows_superlinearly(timelines: list[pd.DataFrame], growth: float) -> bool:
    """Returns whether a step's own tensors grow faster than its batch, as with a contrastive loss."""
    for column in ("activation_bytes", "temporary_bytes"):
        small, large = _aligned_bytes(timelines, [column])
        if ((large > growth * small) & (small > 0)).any():
            return True
    return False


def _aligned_bytes(timelines: list[pd.DataFrame], columns: list[str]) -> np.ndarray:
    """Returns a row for each timeline, of the bytes held at corresponding moments.

    A block whose operators differ between the timelines contributes only its maximum.
    """
    by_block = []
    for rows in timelines:
        held = rows[columns].sum(axis=1).astype(float)
        by_block.append({key: each.to_numpy() for key, each in held.groupby([rows.block, rows.step_phase])})
    moments: list[list[float]] = [[] for _ in timelines]
    for key in sorted(set.intersection(*map(set, by_block))):
        alike = len({len(each[key]) for each in by_block}) == 1
        for found, each in zip(moments, by_block, strict=True):
            found.extend(each[key] if alike else [each[key].max()])
    return np.array(moments)
