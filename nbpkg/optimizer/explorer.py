"""An Audit's explorer: what another layer decay or warm-up would give."""

from collections.abc import Mapping
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.optimizer.curves import Curve
from nbpkg.results import display
from nbpkg.results.explorer import Explorer, Field

_MAX_LINES = 24


def explore(trained: pd.DataFrame, schedule: pd.DataFrame, meta: Mapping[str, Any]) -> Explorer:
    """`trained` has the rows of an audit's table whose parameters train."""
    now = _current_lrs(trained, meta)
    base, decay, caveat = _base_and_decay(now, meta)
    curve = Curve(**meta["curve"]) if meta["curve"] else None

    controls = {"layer_decay": Field("Layer decay", decay)}
    if curve:
        controls["warmup"] = Field("Warm-up steps", f"{curve.warmup:.12g}")

    def view(**_: str) -> list[str]:
        layer_decay, warmup = controls["layer_decay"].number(), controls["warmup"].number() if curve else 0
        if not 0 < layer_decay <= 1:
            raise Error(f"Layer decay is {layer_decay:g}. It must be above 0 and at most 1.")
        if curve and not 0 <= warmup <= curve.total:
            raise Error(f"Warm-up steps is {warmup:g}. It must be from 0 to {curve.total:,.0f}.")
        if now.empty:
            return [display.note("The optimizer trains no parameter of the model.")]
        rows = now.assign(new=_decayed_lrs(now, base, layer_decay))
        drawn = rows.iloc[:: -1 - len(rows) // _MAX_LINES]
        about = f"What a layer decay of {layer_decay:g} would give, at the peak learning rates. "
        about += f"The optimizer is not changed. {caveat}"
        if curve:
            chart = _nbpkg_schedule(drawn, replace(curve, warmup=warmup))
        elif len(schedule):
            chart = _other_schedule(drawn, trained, schedule, meta["scheduler"])
        else:
            chart = [display.note("The audit followed no scheduler, so there is no chart by step.")]
        table = rows[["layer", "lr", "new"]].rename(columns={"lr": "lr now", "new": "lr"})
        return [display.note(escape(about.strip())), *chart, display.table(table, bars=["lr"], limit=200)]

    return Explorer(f"Explorer of {meta['model']}'s learning rates", view, **controls)


def _current_lrs(rows: pd.DataFrame, meta: Mapping[str, Any]) -> pd.DataFrame:
    """Returns each distinct learning rate of each layer, with the exponent of the decay that applies to it."""
    owner, powers = rows.layer, meta["powers"]
    if meta["layer_decay"]:  # nbpkg names a group after the layer whose learning rate it has
        named = rows.group.str.removesuffix(" (no decay)")
        owner = named.where(named.isin(powers), rows.layer)
    rows = rows.assign(power=owner.map(powers).astype(int), in_head=owner == "head")
    rows = rows[["depth", "layer", "lr", "power", "in_head"]].drop_duplicates()
    return rows.sort_values(["depth", "layer", "lr"], ignore_index=True)


def _decayed_lrs(now: pd.DataFrame, base: float, decay: float) -> pd.Series:
    return now.lr.where(now.in_head, base * decay ** now.power.astype(float))


def _base_and_decay(now: pd.DataFrame, meta: Mapping[str, Any]) -> tuple[float, float, str]:
    """Returns the base learning rate and the layer decay that fit `now`, and a caveat if they are uncertain."""

    def fits(base: float, decay: float) -> bool:
        return np.allclose(_decayed_lrs(now, base, decay), now.lr, rtol=1e-5, atol=0)

    base, decay = meta["learning_rate"], meta["layer_decay"]
    if base and decay and fits(base, decay):
        return base, decay, ""
    nonzero = now[now.lr > 0]
    below_head = nonzero[~nonzero.in_head]
    for rows, caveat in [
        (below_head[below_head.depth > 0], ""),
        (below_head, ""),
        (nonzero, "Only one layer trains, so its decay was read against the head's learning rate."),
    ]:
        lrs = rows.groupby("power").lr.max()
        if len(lrs) > 1:
            top, bottom = lrs.index[0], lrs.index[-1]
            decay = float(f"{min((lrs[bottom] / lrs[top]) ** (1 / (bottom - top)), 1.0):.12g}")
            base = lrs[top] / decay**top
            if not fits(base, decay):
                caveat = "The current learning rates follow no single decay, so the two columns differ from the start."
            return base, decay, caveat
    base = nonzero.lr.max() if len(nonzero) else 0.0
    return base, 1.0, "One depth cannot show the current decay, so its learning rate is taken as the base."


def _nbpkg_schedule(rows: pd.DataFrame, curve: Curve) -> list[str]:
    steps = sorted({*np.linspace(0, curve.total, 80).astype(int).tolist(), int(curve.warmup)})
    lines = np.outer(rows.new, [curve(step) for step in steps])
    about = (
        f"Under your {curve.shape} schedule of {curve.total:,.0f} steps, with {curve.warmup:g} of warm-up."
    )
    return [display.note(about), display.line_chart(steps, lines, "step", "learning rate")]


def _other_schedule(
    rows: pd.DataFrame, trained: pd.DataFrame, schedule: pd.DataFrame, name: str | None
) -> list[str]:
    followed = schedule.groupby(["layer", "step"]).lr.max().unstack()
    peaks = trained.groupby("layer").lr.max()
    lines = [
        followed.loc[layer].to_numpy() * (new / peaks[layer] if peaks[layer] else 0)
        for layer, new in zip(rows.layer, rows.new, strict=True)
    ]
    steps = [int(step) for step in followed.columns]
    about = (
        f"Under your {name or 'scheduler'}, followed to step {steps[-1]:,}. Each layer's "
        "curve is scaled with its learning rate, so a floor that your scheduler keeps fixed moves here."
    )
    return [display.note(escape(about)), display.line_chart(steps, lines, "step", "learning rate")]
