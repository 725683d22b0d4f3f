"""Figures that follow from a Profile's tables: the largest batch that fits, and MFU."""

import math
from bisect import bisect_right
from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.profiling.columns import KINDS, Point
from nbpkg.results.frames import captioned
from nbpkg.results.grid import at

if TYPE_CHECKING:
    from nbpkg.profiling.result import Profile

_HUGE_BATCH = 2**40


class _Largest(NamedTuple):
    source: str
    size: int | None = None
    peak: int | None = None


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
    rows = []
    for place in places:
        found = _largest_at(profile, place, axis, memory_gib * 2**30)
        rows.append({**place, axis: found.size, "predicted_peak_bytes": found.peak, "source": found.source})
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


def _largest_at(profile: "Profile", place: Point, axis: str, limit: float) -> _Largest:
    totals = profile.totals[at(profile.totals, place)].sort_values(axis)
    done = totals[totals.status == "ok"].set_index(axis).training_peak_bytes
    if len(done) < 2:
        return _Largest("cannot tell: fewer than two batch sizes were measured")
    stop = max(int((done <= limit).sum()) + 1, 3)
    near = done.iloc[:stop].tail(3)  # the sizes nearest to the limit
    points = [place | {axis: size} for size in near.index]
    if len(near) == 2 and _outgrows_the_batch(profile, points, near.index[1] / near.index[0]):
        return _Largest("cannot tell: some tensors grow faster than the batch. Measure a third size")
    peak_at = _extended(near, _moments(profile, points, list(KINDS.values())))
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


def _extended(peaks: pd.Series, moments: np.ndarray) -> Callable[[int], float]:
    """Returns the peak at any batch size, from the allocator's peaks and the moments of two or three sizes.

    The fullest moment changes with the batch, so each is extended on its own: in a line, or if it bends upward
    in a parabola. Only tensors' sizes are exact enough for that, so the allocator's peak gets a line.
    """
    sizes = peaks.index.to_numpy(float)
    held = np.column_stack([moments, peaks.to_numpy(float)])
    slopes = np.diff(held, axis=0) / np.diff(sizes)[:, None]
    bend = ((slopes[-1] - slopes[0]) / (sizes[-1] - sizes[0])).clip(0)
    bend[-1] = 0

    def peak_at(size: int) -> float:
        beyond = size - sizes[-1]
        return float((held[-1] + beyond * slopes[-1] + beyond * (size - sizes[-2]) * bend).max())

    return peak_at


def _outgrows_the_batch(profile: "Profile", points: list[Point], growth: float) -> bool:
    """Returns whether a step's own tensors grow by more than its batch does, as a contrastive loss has them."""
    for column in ("activation_bytes", "temporary_bytes"):
        small, large = _moments(profile, points, [column])
        if ((large > growth * small) & (small > 0)).any():
            return True
    return False


def _moments(profile: "Profile", points: list[Point], columns: list[str]) -> np.ndarray:
    """Returns a row for each point, of the bytes held at the same moments of its step.

    A block whose operators differ between the points gives only its fullest moment.
    """
    timeline, crests = profile._tables["timeline"], []
    for point in points:
        rows = timeline[at(timeline, point)]
        held = rows[columns].sum(axis=1).astype(float)
        crests.append({key: each.to_numpy() for key, each in held.groupby([rows.block, rows.step_phase])})
    moments: list[list[float]] = [[] for _ in points]
    for key in sorted(set.intersection(*map(set, crests))):
        alike = len({len(each[key]) for each in crests}) == 1
        for found, each in zip(moments, crests, strict=True):
            found.extend(each[key] if alike else [each[key].max()])
    return np.array(moments)
