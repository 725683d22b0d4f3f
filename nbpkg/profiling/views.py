"""A Profile's headline, HTML table and plots."""

import base64
import io
from typing import TYPE_CHECKING

import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.profiling.columns import KINDS, Point, ProfileMeta
from nbpkg.profiling.derived import names_in
from nbpkg.results import display, plots
from nbpkg.results.grid import at, point_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

METRICS = {
    "time": "time",
    "activation_bytes": "saved activations",
    "peak_bytes": "peak memory",
    "flops": "FLOPs",
    "params": "parameters",
}
_KIND_COLORS = {
    "weight": plots.BLUE,
    "optimizer state": plots.SKY,
    "other": plots.GREY,
    "gradient": plots.GREEN,
    "activation": plots.ORANGE,
    "temporary": plots.PINK,
}


def points_by_name(totals: pd.DataFrame, axes: list[str]) -> dict[str, Point]:
    points = totals[axes].to_dict("records") if axes else [{}]
    return {point_name(point) or "the batch": point for point in points}


def where(point: Point) -> str:
    return f", at {point_name(point)}" if point else ""


def blocks_at(table: pd.DataFrame, point: Point) -> pd.DataFrame:
    """Returns the rows of a grid point, with each block's `time` and `time_share`."""
    rows = table[at(table, point)]
    time = rows.forward_ms + rows.backward_ms
    return rows.assign(time=time, time_share=time / time.sum())


def headline(rows: pd.DataFrame, point: Point) -> str:
    """Names the blocks with the most time and the most saved activations, among the `rows` of a point."""
    slowest, largest = rows.loc[rows.time.idxmax()], rows.loc[rows.activation_bytes.idxmax()]
    text = f"{slowest.block} takes {slowest.time_share:.0%} of the time"
    if saved := rows.activation_bytes.sum():
        who = "and" if largest.block == slowest.block else f"and {largest.block}"
        text += f", {who} holds {largest.activation_bytes / saved:.0%} of the saved activations"
    return f"{text}{where(point) if len(where(point).split()) <= 7 else ', at the last grid point'}."


def block_table(rows: pd.DataFrame) -> str:
    varying = ["forward_ms", "backward_ms", "time_share", "flops_per_s", "activation_bytes", "peak_bytes"]
    if rows.uncounted.fillna("").any():
        varying.append("uncounted")
    rows = rows[["block", "count", "params", "flops", *varying]]
    # Fused kernels change what is counted, so FLOPs too depend on the device.
    return display.table(rows, ["flops", *varying], bars=["time_share"])


def precision_label(table: pd.DataFrame, weights: str) -> str:
    """Returns the weights' dtype, and those that matmuls ran in if they differ, as under autocast."""
    ran_in = names_in(table.computed_in)
    if set(ran_in) <= set(weights.split(", ")):
        return weights
    return f"{' and '.join(ran_in)}, with {weights} weights"


def plot_memory(
    ax: "Axes | None", rows: pd.DataFrame, totals: pd.DataFrame, point: Point, meta: ProfileMeta
) -> "Axes":
    """Draws `rows`, the memory timeline at a grid point."""
    peak = totals[at(totals, point)].iloc[0]["training_peak_bytes" if meta["optimizer"] else "peak_bytes"]
    scale, unit = display.scaled(peak, *display.BYTES)
    ax, moments = plots.canvas(ax), rows.operators_run.to_numpy(float)
    shown = {kind: rows[name].to_numpy(float) / scale for kind, name in KINDS.items() if rows[name].any()}
    colors = [_KIND_COLORS[kind] for kind in shown]
    if shown:
        ax.stackplot(moments, *shown.values(), labels=list(shown), colors=colors, linewidth=0)
    ax.axhline(peak / scale, color="black", linestyle="--", linewidth=1, label="allocator's peak")
    starts = rows.groupby("step_phase", sort=False).operators_run.min()
    for phase, start in starts.items():
        ax.axvline(start, color="#555555", linewidth=0.5)
        side = "right" if start > 0.9 * moments[-1] else "left"
        ax.annotate(f" {phase} ", (start, 1), xycoords=("data", "axes fraction"), ha=side, va="top", size=8)
    ax.margins(x=0)
    ax.set_ylim(0, 1.12 * peak / scale or 1)
    title = f"{meta['model']}: memory over the step{where(point)}"
    counted = "held" if meta["optimizer"] else "beyond weights and optimizer state"
    return plots.finish(ax, title, "operators run", f"{counted} ({unit})", meta)


def plot_bars(
    ax: "Axes | None", metric: str, table: pd.DataFrame, totals: pd.DataFrame, meta: ProfileMeta
) -> "Axes":
    """Draws a bar for each block or, with a grid, for each point."""
    if metric not in METRICS:
        raise Error(f"There is no metric {metric!r}. {suggest(metric, [*METRICS, 'memory'])}")
    points = points_by_name(totals, meta["axes"])
    rows = {name: blocks_at(table, point).query("status == 'ok'") for name, point in points.items()}
    if len(points) == 1:
        columns = ["forward_ms", "backward_ms"] if metric == "time" else [metric]
        bars = next(iter(rows.values())).set_index("block")[columns].astype(float)
        bars.columns = [column.removesuffix("_ms") for column in columns]
    else:
        by_point = [each.set_index("block")[metric].astype(float) for each in rows.values()]
        bars = pd.DataFrame(by_point, [" × ".join(map(str, point.values())) for point in points.values()])
    stacked = metric != "peak_bytes"  # peaks do not add up
    largest = bars.fillna(0).sum(axis=1).max()
    scale, unit = _unit(metric, largest)

    ax = plots.canvas(ax, max(1.5 + 0.36 * len(bars), 1 + 0.25 * len(bars.columns)))
    positions, left = pd.Series(range(len(bars)), bars.index, float), 0.0
    for index, name in enumerate(bars):
        widths, label = bars[name].fillna(0) / scale, plots.literal(name) if len(bars.columns) > 1 else None
        height = 0.7 if stacked else 0.8 / len(bars.columns)
        shift = 0 if stacked else (index + 0.5) * height - 0.4
        ax.barh(positions + shift, widths, height, left, label=label, **plots.bar_style(index))
        if stacked:
            left = left + widths
    if len(points) > 1 and metric in ("time", "peak_bytes"):
        whole = totals["step_ms" if metric == "time" else metric].astype(float) / scale
        ax.plot(whole, positions, "k|", markersize=16, markeredgewidth=1.5, label="uncut model")
    for row in totals.index[totals.status != "ok"]:
        ax.annotate(" out of memory", (0, row), va="center", color=plots.RED)
    ax.set_yticks(positions, map(plots.literal, bars.index))
    ax.set_ylim(max(len(bars), 1) - 0.5, -0.5)
    ax.grid(axis="x", alpha=0.3)
    title = f"{meta['model']}: {METRICS[metric]} by block, in {precision_label(table, meta['dtype'])}"
    if metric == "flops" and table.uncounted.fillna("").any():
        title += " (incomplete)"
    y_label = " × ".join(meta["axes"]) if len(points) > 1 else "block"
    x_label = f"{METRICS[metric]} ({unit})" if unit else METRICS[metric]
    return plots.finish(ax, title, x_label, y_label, meta)


def _unit(metric: str, largest: float) -> tuple[float, str]:
    """Returns the size and the name of the unit to draw a metric in."""
    if metric == "time":
        return 1, "ms"
    if metric.endswith("bytes"):
        return display.scaled(largest, *display.BYTES)
    scale, prefix = display.scaled(largest, *display.COUNTS)
    return scale, f"{prefix}FLOP" if metric == "flops" else prefix


def bars_html(metric: str, table: pd.DataFrame, totals: pd.DataFrame, meta: ProfileMeta) -> str:
    """Returns `plot_bars` as an image. It bypasses pyplot, or the figure would appear under another cell."""
    from matplotlib.figure import Figure

    height = max(1.5 + 0.36 * len(totals), 1 + 0.25 * len(meta["sources"]))
    figure, png = Figure((8, height), layout="constrained"), io.BytesIO()
    plot_bars(figure.subplots(), metric, table, totals, meta)
    figure.savefig(png, format="png")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img alt="{METRICS[metric]} by block" style="max-width:100%" src="{source}">'
