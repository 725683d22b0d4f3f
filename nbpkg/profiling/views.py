"""A Profile's tables, plot and explorer."""

import base64
import io
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.profiling.columns import KINDS, Point
from nbpkg.results import display, plots
from nbpkg.results.grid import at, cell
from nbpkg.results.literals import typed_value

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.profiling.result import Profile
    from nbpkg.results.explorer import Explorer

METRICS = {
    "time": "time",
    "activation_bytes": "saved activations",
    "peak_bytes": "peak memory",
    "flops": "arithmetic",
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


def _points(profile: "Profile") -> dict[str, Point]:
    axes = profile.meta["axes"]
    points = profile.totals[axes].to_dict("records") if axes else [{}]
    return {_name(point) or "the batch": point for point in points}


def _name(point: Point) -> str:
    return ", ".join(f"{axis}={value}" for axis, value in point.items())


def where(point: Point) -> str:
    return f", at {_name(point)}" if point else ""


def _rows(profile: "Profile", point: Point) -> pd.DataFrame:
    rows = profile.table[at(profile.table, point)]
    time = rows.forward_ms + rows.backward_ms
    return rows.assign(time=time, time_share=time / time.sum())


def headline(profile: "Profile", point: Point) -> str:
    rows = _rows(profile, point)
    slowest, fullest = rows.loc[rows.time.idxmax()], rows.loc[rows.activation_bytes.idxmax()]
    text = f"{slowest.block} takes {slowest.time_share:.0%} of the time"
    if saved := rows.activation_bytes.sum():
        who = "and" if fullest.block == slowest.block else f"and {fullest.block}"
        text += f", {who} holds {fullest.activation_bytes / saved:.0%} of the saved activations"
    return f"{text}{where(point) if len(where(point).split()) <= 7 else ', at the last grid point'}."


def block_table(profile: "Profile", point: Point) -> str:
    varying = ["forward_ms", "backward_ms", "time_share", "flops_per_s", "activation_bytes", "peak_bytes"]
    rows = _rows(profile, point)
    if rows.uncounted.fillna("").any():
        varying.append("uncounted")
    rows = rows[["block", "count", "params", "flops", *varying]]
    # Fused kernels change what is counted, so FLOPs too depend on the device.
    return display.table(rows, ["flops", *varying], bars=["time_share"])


def precision_label(profile: "Profile") -> str:
    """Returns the weights' dtype, and those that products ran in if they are others, as under autocast."""
    weights = profile.meta["dtype"]
    ran_in = {name for names in profile.table.computed_in.dropna() if names for name in names.split(", ")}
    if ran_in <= set(weights.split(", ")):
        return weights
    return f"{' and '.join(sorted(ran_in))}, with {weights} weights"


def plot_memory(profile: "Profile", ax: "Axes | None", point: Point) -> "Axes":
    rows = profile._memory_table("timeline", point)
    totals = profile.totals[at(profile.totals, point)].iloc[0]
    peak = totals.training_peak_bytes if profile.meta["optimizer"] else totals.peak_bytes
    scale, unit = display.scaled(peak, *display.BYTES)
    ax, moments = plots.canvas(ax), rows.operators_run.to_numpy(float)
    shown = {
        kind: rows[column].to_numpy(float) / scale for kind, column in KINDS.items() if rows[column].any()
    }
    colors = [_KIND_COLORS[kind] for kind in shown]
    if shown:
        ax.stackplot(moments, *shown.values(), labels=list(shown), colors=colors, linewidth=0)
    ax.axhline(peak / scale, color="black", linestyle="--", linewidth=1, label="allocator's peak")
    starts = rows.groupby("step_phase", sort=False).operators_run.min()
    for phase, start in starts.items():
        ax.axvline(start, color="#555555", linewidth=0.5)
        side = "right" if start > 0.9 * moments[-1] else "left"
        ax.annotate(
            f" {phase} ", (start, 1), xycoords=("data", "axes fraction"), ha=side, va="top", fontsize=8
        )
    ax.margins(x=0)
    ax.set_ylim(0, 1.12 * peak / scale or 1)
    title = f"{profile.meta['model']}: memory over the step{where(point)}"
    counted = "held" if profile.meta["optimizer"] else "beyond weights and optimizer state"
    return plots.finish(ax, title, "operators run", f"{counted} ({unit})", profile.meta)


def plot(profile: "Profile", ax: "Axes | None", metric: str, only: Point) -> "Axes":
    if metric not in METRICS:
        raise Error(f"There is no metric {metric!r}. {suggest(metric, [*METRICS, 'memory'])}")
    if only:
        raise Error("These bars show every grid point. Only metric='memory' takes one.")
    points = _points(profile)
    rows = {name: _rows(profile, point).query("status == 'ok'") for name, point in points.items()}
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
    places, left = pd.Series(range(len(bars)), bars.index, float), 0.0
    for index, name in enumerate(bars):
        widths, label = bars[name].fillna(0) / scale, plots.plain(name) if len(bars.columns) > 1 else None
        height = 0.7 if stacked else 0.8 / len(bars.columns)
        shift = 0 if stacked else (index + 0.5) * height - 0.4
        ax.barh(places + shift, widths, height, left, label=label, **plots.look(index))
        if stacked:
            left = left + widths
    if len(points) > 1 and metric in ("time", "peak_bytes"):
        whole = profile.totals["step_ms" if metric == "time" else metric].astype(float) / scale
        ax.plot(whole, places, "k|", markersize=16, markeredgewidth=1.5, label="uncut model")
    for place in profile.totals.index[profile.totals.status != "ok"]:
        ax.annotate(" out of memory", (0, place), va="center", color=plots.RED)
    ax.set_yticks(places, map(plots.plain, bars.index))
    ax.set_ylim(max(len(bars), 1) - 0.5, -0.5)
    ax.grid(axis="x", alpha=0.3)
    title = f"{profile.meta['model']}: {METRICS[metric]} by block, in {precision_label(profile)}"
    if metric == "flops" and profile.table.uncounted.fillna("").any():
        title += " (incomplete)"
    side = " × ".join(profile.meta["axes"]) if len(points) > 1 else "block"
    across = f"{METRICS[metric]} ({unit})" if unit else METRICS[metric]
    return plots.finish(ax, title, across, side, profile.meta)


def _unit(metric: str, largest: float) -> tuple[float, str]:
    """Returns the size and the name of the unit to draw a metric in."""
    if metric == "time":
        return 1, "ms"
    if metric.endswith("bytes"):
        return display.scaled(largest, *display.BYTES)
    scale, prefix = display.scaled(largest, *display.COUNTS)
    return scale, f"{prefix}FLOP" if metric == "flops" else prefix


def _picture(profile: "Profile", metric: str) -> str:
    """Returns the plot of a metric as HTML. pyplot never hears of it, or it would turn up under another cell."""
    from matplotlib.figure import Figure

    height = max(1.5 + 0.36 * len(profile.totals), 1 + 0.25 * len(profile.meta["sources"]))
    figure, png = Figure((8, height), layout="constrained"), io.BytesIO()
    plot(profile, figure.subplots(), metric, {})
    figure.savefig(png, format="png")
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    return f'<img alt="{METRICS[metric]} by block" style="max-width:100%" src="{source}">'


def explore(profile: "Profile") -> "Explorer":
    from nbpkg.results.choosing import Field
    from nbpkg.results.explorer import Explorer, choice

    def view(metric: str, point: str, block: str | None) -> list[str]:
        rows = _rows(profile, _points(profile)[point]).rename(columns={"time": "time_ms"})
        column = "time_ms" if metric == "time" else metric
        shown = ["block", "count", column]
        if (rows.status != "ok").any():
            shown.append("status")
        table = display.table(rows[shown], [column], [column], limit=200)
        source = display.code(profile.meta["sources"][block]) if block else ""
        return [table, source, display.note(display.measured(display.origin(profile.meta)))]

    explorer = Explorer(
        f"Explorer of {profile.meta['model']}'s profile",
        view,
        metric=choice("Metric", [(label, metric) for metric, label in METRICS.items()]),
        point=choice("Grid point", list(_points(profile))),
        block=choice(
            "Source of", [("(no block)", None), *((name, name) for name in profile.meta["sources"])]
        ),
    )
    *_, last = _points(profile).values()
    fields = {axis: Field(axis, value) for axis, value in last.items()}

    def typed(axis: str) -> Any:
        """Returns a field's value, of the type that the grid gave its axis."""
        field, given = fields[axis], [point[axis] for point in profile._live().points.values()]
        kinds = set(map(type, given))
        if known := [value for value in given if str(cell(value)) == field.value.strip()]:
            return known[0]
        if not field.value.strip():
            raise Error(f"{axis}: the field is empty.")
        if kinds == {bool}:
            return field.truth()
        if kinds <= {int, float}:
            return field.number() if float in kinds else field.whole()
        return field.value.strip() if kinds == {str} else typed_value(field.value)

    def measure() -> list[str]:
        wider = profile.measure(**{axis: typed(axis) for axis in fields})
        profile._tables, profile.meta = wider._tables, wider.meta
        menu = explorer.controls["point"]
        menu.options = list(_points(profile))
        menu.value = menu.options[-1]
        explorer.refresh()
        told = "Measured. The profile now has this point: plot it or save it again to include it."
        return [display.note(told), _picture(profile, explorer.controls["metric"].value)]

    explorer.result = profile
    if profile._request:
        explorer.add_action("Measure", measure, *fields.values())
    return explorer
