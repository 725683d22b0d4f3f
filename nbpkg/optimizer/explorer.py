"""An Audit's explorer: what another layer decay or warm-up would give."""

from dataclasses import replace
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.optimizer.curves import Curve
from nbpkg.optimizer.views import trained
from nbpkg.results import display
from nbpkg.results.choosing import Field
from nbpkg.results.explorer import Explorer

if TYPE_CHECKING:
    from nbpkg.optimizer.result import Audit

_MAX_LINES = 24


def explore(audit: "Audit") -> Explorer:
    now = _rates_now(audit)
    base, decay, remark = _base_and_decay(audit, now)
    curve = Curve(**audit.meta["curve"]) if audit.meta["curve"] else None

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
        rows = now.assign(new=_rates(now, base, layer_decay))
        drawn = rows.iloc[:: -1 - len(rows) // _MAX_LINES]
        about = f"What a layer decay of {layer_decay:g} would give, at each rate's peak. "
        about += f"The optimizer is not changed. {remark}"
        if curve:
            chart = _our_schedule(drawn, replace(curve, warmup=warmup))
        elif len(audit.schedule):
            chart = _their_schedule(drawn, audit)
        else:
            chart = [display.note("The audit followed no scheduler, so no rates by step are drawn.")]
        table = rows[["layer", "lr", "new"]].rename(columns={"lr": "lr now", "new": "lr"})
        return [display.note(escape(about.strip())), *chart, display.table(table, bars=["lr"], limit=200)]

    return Explorer(f"Explorer of {audit.meta['model']}'s learning rates", view, **controls)


def _rates_now(audit: "Audit") -> pd.DataFrame:
    """Returns each distinct rate of each layer, with the power of the decay that applies to it."""
    rows = trained(audit)
    powers = audit.meta.get("powers") or {
        name: power for power, name in enumerate(reversed(audit.meta["layers"]))
    }
    owner = rows.layer
    if audit.meta.get("layer_decay"):  # our groups are named for the place whose rate they have
        named = rows.group.str.removesuffix(" (no decay)")
        owner = named.where(named.isin(powers), rows.layer)
    rows = rows.assign(power=owner.map(powers).astype(int), in_head=owner == "head")
    rows = rows[["depth", "layer", "lr", "power", "in_head"]].drop_duplicates()
    return rows.sort_values(["depth", "layer", "lr"], ignore_index=True)


def _rates(now: pd.DataFrame, base: float, decay: float) -> pd.Series:
    return now.lr.where(now.in_head, base * decay ** now.power.astype(float))


def _base_and_decay(audit: "Audit", now: pd.DataFrame) -> tuple[float, float, str]:
    """Returns the base rate and the decay behind today's rates, and what is unsure about them."""

    def fits(base: float, decay: float) -> bool:
        return np.allclose(_rates(now, base, decay), now.lr, rtol=1e-5, atol=0)

    base, decay = audit.meta.get("learning_rate"), audit.meta.get("layer_decay")
    if base and decay and fits(base, decay):
        return base, decay, ""
    moving = now[now.lr > 0]
    below_head = moving[~moving.in_head]
    for rows, remark in [
        (below_head[below_head.depth > 0], ""),
        (below_head, ""),
        (moving, "Only one layer trains, so its decay was read against the head's rate."),
    ]:
        rates = rows.groupby("power").lr.max()
        if len(rates) > 1:
            top, bottom = rates.index[0], rates.index[-1]
            decay = float(f"{min((rates[bottom] / rates[top]) ** (1 / (bottom - top)), 1.0):.12g}")
            base = rates[top] / decay**top
            if not fits(base, decay):
                remark = "Today's rates follow no single decay, so the two columns differ from the start."
            return base, decay, remark
    base = moving.lr.max() if len(moving) else 0.0
    return base, 1.0, "Today's decay cannot be told from one depth, so its rate is taken as the base rate."


def _our_schedule(rows: pd.DataFrame, curve: Curve) -> list[str]:
    steps = sorted({*np.linspace(0, curve.total, 80).astype(int).tolist(), int(curve.warmup)})
    lines = np.outer(rows.new, [curve(step) for step in steps])
    about = (
        f"Under your {curve.shape} schedule of {curve.total:,.0f} steps, with {curve.warmup:g} of warm-up."
    )
    return [display.note(about), display.lines(steps, lines, "step", "learning rate")]


def _their_schedule(rows: pd.DataFrame, audit: "Audit") -> list[str]:
    followed = audit.schedule.groupby(["layer", "step"]).lr.max().unstack()
    peaks = trained(audit).groupby("layer").lr.max()
    lines = [
        followed.loc[layer].to_numpy() * (new / peaks[layer] if peaks[layer] else 0)
        for layer, new in zip(rows.layer, rows.new, strict=True)
    ]
    steps = [int(step) for step in followed.columns]
    about = (
        f"Under your {audit.meta.get('scheduler') or 'scheduler'}, followed to step {steps[-1]:,}. Each layer's "
        "curve is scaled with its rate, so a floor that your scheduler keeps fixed moves here."
    )
    return [display.note(escape(about)), display.lines(steps, lines, "step", "learning rate")]
