"""An Audit's summary table, plots and explorer."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.optimizer.curves import Curve
from nbpkg.results import display, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.optimizer.result import Audit
    from nbpkg.results.explorer import Explorer


def _trained(audit: "Audit") -> pd.DataFrame:
    return audit.table[audit.table.status != "frozen"].dropna(subset=["lr", "depth"])


def by_layer(audit: "Audit") -> pd.DataFrame:
    groups = _trained(audit).groupby(["depth", "layer", "lr"], as_index=False)
    rows = groups.agg(tensors=("size", "size"), params=("size", "sum"), weight_decay=("weight_decay", "max"))
    return rows[["layer", "tensors", "params", "weight_decay", "lr"]]


def plot(audit: "Audit", ax: "Axes | None", by: str) -> "Axes":
    if by not in ("depth", "step"):
        raise Error(f"An audit plots by 'depth' or by 'step', not by {by!r}.")
    if by == "step" and audit.schedule.empty:
        raise Error("To plot by step, pass the scheduler: audit(model, optimizer, scheduler).")
    ax = plots.canvas(ax)
    if by == "depth":
        _by_depth(audit, ax)
    else:
        _by_step(audit, ax)
    ax.grid(alpha=0.3)
    x = "depth" if by == "depth" else "optimizer step"
    return plots.finish(
        ax, f"{audit.meta['model']}: learning rate by {by}", x, "learning rate", audit.meta, "on"
    )


def _by_depth(audit: "Audit", ax: "Axes") -> None:
    rates = (
        _trained(audit)[["depth", "lr"]]
        .astype(float)
        .query("lr > 0")
        .value_counts()
        .sort_index()
        .reset_index()
    )
    ax.plot(rates.depth, rates.lr, "o", color=plots.BLUE, label="peak rate")
    ax.set_yscale("log" if len(rates) else "linear")
    if audit.meta["min_lr"]:
        ax.axhline(audit.meta["min_lr"], color=plots.GREY, linestyle="--", label="min_lr")
    for status, marker, color in [("left out", "X", plots.RED), ("frozen", "s", plots.SKY)]:
        depths = audit.table.depth[audit.table.status == status].dropna().unique()
        if len(depths):
            style: dict[str, Any] = {
                "transform": ax.get_xaxis_transform(),
                "clip_on": False,
                "markersize": 9,
                "zorder": 3,
            }
            ax.plot(list(depths), [0] * len(depths), marker, color=color, label=f"some {status}", **style)
    head = len(audit.meta["layers"]) - 1
    stride = 1 + head // 16
    ticks = [0, *range(stride, head - stride + 1, stride), head]
    ax.set_xticks(ticks, ["stem", *map(str, ticks[1:-1]), "head"])


def _by_step(audit: "Audit", ax: "Axes") -> None:
    from matplotlib import colormaps

    head = len(audit.meta["layers"]) - 1
    named = {round(depth) for depth in np.linspace(0, head, 10)}
    for (depth, layer), rows in audit.schedule.groupby(["depth", "layer"]):
        label = layer if depth in (0, head) else f"layer {depth}"
        for rank, line in rows.groupby(rows.lr.groupby(rows.step).rank("first", ascending=False)):
            color = colormaps["viridis"](0.9 * depth / head)
            ax.plot(
                line.step.astype(int),
                line.lr,
                color=color,
                label=label if rank == 1 and depth in named else None,
            )


def _base_and_decay(rates: pd.Series, head: int) -> tuple[float, float]:
    """Returns the base rate and the layer decay that fit the first and last layers' rates, given by depth."""
    layers = rates[(rates.index > 0) & (rates.index < head) & (rates > 0)]
    if layers.empty:
        return rates.max(), 1.0
    first, last = layers.index[0], layers.index[-1]
    decay = 1.0
    if last > first:
        decay = min((layers[first] / layers[last]) ** (1 / (last - first)), 1.0)
    return layers[last] / decay ** (head - last), decay


def explore(audit: "Audit") -> "Explorer":
    import ipywidgets as widgets

    from nbpkg.results.explorer import Explorer

    names = audit.meta["layers"]
    head = len(names) - 1
    now = _trained(audit).groupby("depth").lr.max()
    base, decay = _base_and_decay(now, head)
    curve = Curve(**audit.meta["curve"]) if audit.meta["curve"] else Curve("cosine", 0, 1000, 0)

    def view(layer_decay: float, warmup: int) -> list[str]:
        rates = [now[depth] if depth == head else base * layer_decay ** (head - depth) for depth in now.index]
        rows = pd.DataFrame(
            {"layer": [names[depth] for depth in now.index], "lr now": now.to_numpy(), "lr": rates}
        )
        factor = Curve(curve.shape, warmup, curve.total, curve.floor)
        steps = sorted({*np.linspace(0, curve.total, 80).astype(int).tolist(), warmup})
        lines = np.outer(rates[:: 1 + len(rates) // 24], [factor(step) for step in steps])
        about = (
            f"What these settings would give, under a {curve.shape} schedule. The optimizer is not changed."
        )
        table = display.table(rows, bars=["lr"], limit=200)
        return [display.note(about), display.lines(steps, lines, "step", "learning rate"), table]

    return Explorer(
        f"Explorer of {audit.meta['model']}'s learning rates",
        view,
        layer_decay=widgets.FloatSlider(
            round(decay, 6), min=0.01, max=1, step=0.01, description="Layer decay"
        ),
        warmup=widgets.IntSlider(int(curve.warmup), max=int(curve.total), description="Warm-up steps"),
    )
