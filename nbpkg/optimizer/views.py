"""An Audit's summary table and plots."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.results import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.optimizer.result import Audit


def trained(audit: "Audit") -> pd.DataFrame:
    return audit.table[audit.table.status != "frozen"].dropna(subset=["lr", "depth"])


def by_layer(audit: "Audit") -> pd.DataFrame:
    groups = trained(audit).groupby(["depth", "layer", "lr"], as_index=False)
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
        trained(audit)[["depth", "lr"]]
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
        shares_its_depth = audit.meta["layers"][depth] != layer
        label = layer if depth in (0, head) or shares_its_depth else f"layer {depth}"
        for rank, line in rows.groupby(rows.lr.groupby(rows.step).rank("first", ascending=False)):
            color = colormaps["viridis"](0.9 * depth / head)
            ax.plot(
                line.step.astype(int),
                line.lr,
                color=color,
                label=label if rank == 1 and depth in named else None,
            )
