"""A Plan's ranking, plots and explorer."""

from typing import TYPE_CHECKING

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
_GIB, _MAX_DRAWN = 2**30, 32


def name(row: pd.Series) -> str:
    text = f"tp {row.tp} × pp {row.pp} × dp {row.dp}" + f", ep {row.ep}" * bool(row.ep > 1)
    return f"{text}, micro-batch {row.micro_batch}" + f", {row.recompute} recompute" * (
        row.recompute != "none"
    )


def ranking(plan: "Plan", rows: pd.DataFrame) -> str:
    shown = [key for key in plan._keys() if key != "ep" or plan.table.ep.max() > 1]
    shown += ["peak_bytes", "step_ms", "time_source"] + ["reason"] * (
        "reason" in rows and not rows.fits.head(6).all()
    )
    frame = rows[shown].rename(columns={"peak_bytes": "simulated_peak_bytes"}).reset_index(names="row")
    return display.measured_table(frame, limit=6)


def flags(plan: "Plan", row: pd.Series) -> str:
    return display.flags(spelled(flags_of(row, plan.meta)))


def _strategies(plan: "Plan", ax: "Axes", row: pd.Series) -> tuple[str, str, str]:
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
    return (
        f"{len(table):,} strategies on {plan.meta['devices']} cards",
        "peak memory of the fullest card (GiB)",
        "step time (s)",
    )


def _memory(plan: "Plan", ax: "Axes", row: pd.Series) -> tuple[str, str, str]:
    stages, below = plan.stages[plan.stages.strategy == row.name], 0.0
    for index, (column, label) in enumerate(PARTS.items()):
        ax.barh(stages.stage, stages[column] / _GIB, 0.7, below, label=label, **plots.look(index))
        below += stages[column] / _GIB
    ax.axvline(plan.meta["memory_gib"], color=plots.RED, linestyle="--", label="memory limit")
    ax.set_yticks(stages.stage, [f"{stage.stage} ({stage.layers} layers)" for stage in stages.itertuples()])
    ax.invert_yaxis()
    return name(row), "memory of one card (GiB)", "pipeline stage"


def _timeline(plan: "Plan", ax: "Axes", row: pd.Series) -> tuple[str, str, str]:
    stages, count = plan.stages[plan.stages.strategy == row.name], min(int(row.micro_batches), _MAX_DRAWN)
    slots = pd.DataFrame(timeline((stages[["forward_ms", "backward_ms"]] / 1e3).to_numpy().tolist(), count))
    for backward, drawn in slots.groupby("backward"):
        label = "backward" if backward else "forward"
        ax.barh(
            drawn.stage, drawn.end - drawn.start, 0.7, drawn.start, label=label, **plots.look(int(backward))
        )
    ax.set_yticks(stages.stage)
    ax.invert_yaxis()
    fewer = f", with {count} of its {row.micro_batches} micro-batches" * bool(count < row.micro_batches)
    return name(row), f"time (s){fewer}", "pipeline stage"


def plot(plan: "Plan", ax: "Axes | None", view: str, row: pd.Series) -> "Axes":
    views = {"strategies": _strategies, "memory": _memory, "timeline": _timeline}
    if view not in views:
        raise Error(f"There is no view {view!r}. {suggest(view, views)}")
    ax = plots.canvas(ax, 4 if view == "strategies" else max(2.6, 1.6 + 0.35 * row.pp))
    how = (
        "simulated, with block times from"
        if plan.meta["profiled"]
        else "simulated and estimated, not measured, for an"
    )
    return plots.finish(ax, *views[view](plan, ax, row), plan.meta, how)


def explore(plan: "Plan") -> "Explorer":
    import ipywidgets as widgets

    from nbpkg.results.explorer import Explorer

    def view(memory_gib: float, rank: int) -> list[str]:
        rows = plan.table[plan.table.peak_bytes <= memory_gib * _GIB].sort_values("step_ms", kind="stable")
        if rows.empty:
            return [
                display.paragraph(
                    f"Nothing fits: the leanest needs {display.size(plan.table.peak_bytes.min())}."
                )
            ]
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
