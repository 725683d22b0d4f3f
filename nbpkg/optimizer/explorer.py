"""An Audit's explorer: what another layer decay or warm-up would give."""

from collections.abc import Mapping
from dataclasses import replace
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.optimizer.curves import Curve
from nbpkg.results import display, plots
from nbpkg.results.explorer import Explorer, Field

_MAX_LINES = len(plots.PALETTE)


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
        drawn = rows.drop_duplicates("layer", keep="last")
        drawn = drawn.iloc[np.unique(np.linspace(0, len(drawn) - 1, _MAX_LINES).round().astype(int))[::-1]]
        about = f"What a layer decay of {layer_decay:g} would give, at the peak learning rates. "
        about += f"The optimizer is not changed. {caveat}"
        if curve:
            chart = _nbpkg_schedule(drawn, replace(curve, warmup=warmup))
        elif schedule.step.nunique() > 1:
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
    return [display.note(about), _line_chart(steps, lines, rows.layer)]


def _other_schedule(
    rows: pd.DataFrame, trained: pd.DataFrame, schedule: pd.DataFrame, name: str | None
) -> list[str]:
    followed = schedule.groupby(["layer", "step"]).lr.max().unstack().dropna(axis="columns")
    rows = rows[rows.layer.isin(followed.index)]
    scales = rows.new.to_numpy() / trained.groupby("layer").lr.max().replace(0, np.inf)[rows.layer].to_numpy()
    lines = followed.loc[rows.layer].to_numpy() * scales[:, None]
    steps = [int(step) for step in followed.columns]
    about = (
        f"Under your {name or 'scheduler'}, followed to step {steps[-1]:,}. Each layer's "
        "curve is scaled with its learning rate, so a floor that your scheduler keeps fixed moves here."
    )
    return [display.note(escape(about)), _line_chart(steps, lines, rows.layer)]


def _line_chart(steps: list[int], lines: np.ndarray, names: pd.Series) -> str:
    """Returns an SVG with a labelled line per row. Unlike matplotlib, it keeps up with typing and follows the theme."""
    top = lines.max(initial=0) or 1
    xs = 60 + 400 * (np.array(steps) - steps[0]) / max(steps[-1] - steps[0], 1)
    parts = ['<path d="M60 20V150H460" fill="none" stroke="#888"/>']
    labels = [(55, 24, "end", f"{top:.2g}"), (55, 154, "end", "0"), (60, 12, "start", "learning rate")]
    labels += [(60, 166, "start", f"step {steps[0]:,}"), (460, 166, "end", f"{steps[-1]:,}")]
    for index, (name, line, color) in enumerate(zip(names, lines, plots.PALETTE, strict=False)):
        points = " ".join(f"{x:.0f},{150 - 130 * lr / top:.1f}" for x, lr in zip(xs, line, strict=True))
        parts.append(f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="2"/>')
        parts.append(f'<path d="M472 {24 + 17 * index}h16" stroke="{color}" stroke-width="3"/>')
        labels.append((493, 28 + 17 * index, "start", name if len(name) < 27 else f"…{name[-25:]}"))
    parts += [
        f'<text x="{x}" y="{y}" text-anchor="{side}">{escape(text)}</text>' for x, y, side, text in labels
    ]
    box = 'viewBox="0 0 680 172" width="680" style="max-width:100%"'
    return f'<svg {box} font-size="12" fill="currentColor">{"".join(parts)}</svg>'
