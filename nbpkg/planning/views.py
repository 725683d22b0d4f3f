"""A Plan's ranking, plots and explorer."""

from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.planning.inputs.launching import flags_of, spelled
from nbpkg.planning.schedule import timeline
from nbpkg.results import display, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.planning.result import Plan
    from nbpkg.results.explorer import Explorer

PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activation_bytes": "activations in flight",
    "transient_bytes": "transient peak",
}
_GIB = 2**30
_MAX_DRAWN = 32  # micro-batches in a timeline
_MAX_SHOWN = 6  # rows in a ranking


class _Labels(NamedTuple):
    title: str
    x: str
    y: str


def name(row: pd.Series) -> str:
    """Returns a strategy in a few words."""
    parts = [f"tp {row.tp} × pp {row.pp} × dp {row.dp}"]
    if row.ep > 1:
        parts.append(f"ep {row.ep}")
    parts.append(f"micro-batch {row.micro_batch}")
    if row.recompute != "none":
        parts.append(f"{row.recompute} recompute")
    return ", ".join(parts)


def ranking(plan: "Plan", rows: pd.DataFrame) -> str:
    """Returns the first of these rows as an HTML table."""
    shown = [key for key in plan._keys() if key != "ep" or plan.table.ep.max() > 1]
    shown += ["peak_bytes", "step_ms", "time_source"]
    if "reason" in rows and not rows.fits.head(_MAX_SHOWN).all():
        shown.append("reason")
    frame = rows[shown].rename(columns={"peak_bytes": "simulated_peak_bytes"}).reset_index(names="row")
    return display.measured_table(frame, limit=_MAX_SHOWN)


def flags(plan: "Plan", row: pd.Series) -> str:
    return display.flags(spelled(flags_of(row, plan.meta)))


def _draw_strategies(plan: "Plan", ax: "Axes", row: pd.Series) -> _Labels:
    from matplotlib.ticker import LogFormatter

    table = plan.table.assign(x=plan.table.peak_bytes / _GIB, y=plan.table.step_ms / 1e3)
    ax.plot("x", "y", ".", data=table[~table.fits], color="#bbbbbb", label="does not fit")
    for index, (recompute, rows) in enumerate(table[table.fits].groupby("recompute")):
        ax.plot(
            rows.x, rows.y, "os^"[index], color=plots.PALETTE[index], ms=4, label=f"recompute: {recompute}"
        )
    ax.plot(table.x[row.name], table.y[row.name], "k*", markersize=13, label=f"row {row.name}")
    ax.axvline(plan.meta["memory_gib"], color=plots.RED, linestyle="--", label="memory limit")
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    return _Labels(
        f"{len(table):,} strategies on {plan.meta['devices']} cards",
        "peak memory of the fullest card (GiB)",
        "step time (s)",
    )


def _draw_memory(plan: "Plan", ax: "Axes", row: pd.Series) -> _Labels:
    stages = plan.stages[plan.stages.strategy == row.name]
    left = 0.0
    for index, (column, label) in enumerate(PARTS.items()):
        ax.barh(stages.stage, stages[column] / _GIB, 0.7, left, label=label, **plots.look(index))
        left += stages[column] / _GIB
    ax.axvline(plan.meta["memory_gib"], color=plots.RED, linestyle="--", label="memory limit")
    ax.set_yticks(stages.stage, [f"{stage.stage} ({stage.layers} layers)" for stage in stages.itertuples()])
    ax.invert_yaxis()
    return _Labels(name(row), "memory of one card (GiB)", "pipeline stage")


def _draw_timeline(plan: "Plan", ax: "Axes", row: pd.Series) -> _Labels:
    stages = plan.stages[plan.stages.strategy == row.name]
    count = min(int(row.micro_batches), _MAX_DRAWN)
    seconds = stages[["forward_ms", "backward_ms"]] / 1e3
    slots = pd.DataFrame(timeline(seconds.to_numpy().tolist(), count))
    passes = {"forward": slots[~slots.backward], "backward": slots[slots.backward]}
    for index, (label, drawn) in enumerate(passes.items()):
        ax.barh(drawn.stage, drawn.end - drawn.start, 0.7, drawn.start, label=label, **plots.look(index))
    ax.set_yticks(stages.stage)
    ax.invert_yaxis()
    x_label = "time (s)"
    if count < row.micro_batches:
        x_label += f", with {count} of its {row.micro_batches} micro-batches"
    return _Labels(name(row), x_label, "pipeline stage")


def plot(plan: "Plan", ax: "Axes | None", view: str, row: pd.Series) -> "Axes":
    views = {"strategies": _draw_strategies, "memory": _draw_memory, "timeline": _draw_timeline}
    if view not in views:
        raise Error(f"There is no view {view!r}. {suggest(view, views)}")
    ax = plots.canvas(ax, 4 if view == "strategies" else max(2.6, 1.6 + 0.35 * row.pp))
    if plan.meta["profiled"]:
        how = "simulated, with block times from"
    else:
        how = "simulated and estimated, not measured, for an"
    labels = views[view](plan, ax, row)
    return plots.finish(ax, labels.title, labels.x, labels.y, plan.meta, how)


def explore(plan: "Plan") -> "Explorer":
    import ipywidgets as widgets

    from nbpkg.results.explorer import Explorer

    def view(memory_gib: float, rank: int) -> list[str]:
        rows = plan.table[plan.table.peak_bytes <= memory_gib * _GIB].sort_values("step_ms", kind="stable")
        if rows.empty:
            leanest = display.size(plan.table.peak_bytes.min())
            return [display.paragraph(f"Nothing fits: the leanest needs {leanest}.")]
        rows = rows.drop(columns="reason").iloc[min(rank, len(rows)) - 1 :]
        advice = display.note("The first row's flags. Click to select them, and copy:")
        return [
            ranking(plan, rows),
            advice,
            flags(plan, rows.iloc[0]),
            display.note(display.measured(display.origin(plan.meta))),
        ]

    limit = plan.meta["memory_gib"]
    return Explorer(
        f"Explorer of {plan.meta['model']}'s plan",
        view,
        memory_gib=widgets.FloatSlider(limit, max=2 * limit, step=limit / 128, description="Memory (GiB)"),
        rank=widgets.BoundedIntText(
            1, min=1, max=len(plan.table), description="From rank", layout={"width": "11em"}
        ),
    )
