"""The verdict of a profile."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from nbpkg.profiling.columns import Point, ProfileMeta
from nbpkg.profiling.derived import uncounted_operators
from nbpkg.profiling.views import blocks_at, where
from nbpkg.results.display import plural
from nbpkg.results.verdict import Finding, Level, Verdict, listed, status_of

NOT_COUNTED = "Weights and optimizer state are not counted in its memory."
_NOISY = 0.1  # an IQR above this share of the median gets a warning
_EAGER = Finding(
    "compiled",
    "warning",
    "`torch.compile` was switched off, so these figures are those of the eager model.",
    "Time the compiled model's whole step yourself to see what compiling gains.",
)


def verdict(
    table: pd.DataFrame, totals: pd.DataFrame, meta: ProfileMeta, point: Point | None, findings: list[Finding]
) -> Verdict:
    """The headline is about `point`, which is None if nothing was measured."""
    findings = [*findings, *_grid_findings(totals, meta)]
    if point is None:
        return Verdict("The model ran out of memory, so nothing was measured.", findings)
    findings += _measurement_findings(table, totals[totals.status == "ok"], meta)
    opening = "" if status_of(findings) == "pass" else "Provisional: "
    return Verdict(opening + _headline(blocks_at(table, point), point), findings)


def _headline(rows: pd.DataFrame, point: Point) -> str:
    slowest, largest = rows.loc[rows.time.idxmax()], rows.loc[rows.activation_bytes.idxmax()]
    text = f"{slowest.block} takes {slowest.time_share:.0%} of the time"
    if saved := rows.activation_bytes.sum():
        who = "and" if largest.block == slowest.block else f"and {largest.block}"
        text += f", {who} holds {largest.activation_bytes / saved:.0%} of the saved activations"
    return f"{text}{where(point) if len(where(point).split()) <= 7 else ', at the last grid point'}."


def _grid_findings(totals: pd.DataFrame, meta: ProfileMeta) -> Iterator[Finding]:
    if (failed := totals.status != "ok").any():
        subject = f"{failed.sum()} of {plural(len(failed), 'grid point')}" if meta["axes"] else "The step"
        advice = "Try a smaller batch or sequence length. `.totals` has the error message."
        level: Level = "fail" if failed.all() else "warning"
        yield Finding("out_of_memory", level, f"{subject} ran out of memory.", advice)
    if meta["interrupted"]:
        text, advice = "Interrupted before the end of the grid.", "Run it again for the other points."
        yield Finding("interrupted", "inconclusive", text, advice)


def _measurement_findings(table: pd.DataFrame, done: pd.DataFrame, meta: ProfileMeta) -> Iterator[Finding]:
    noise = np.maximum(done.step_spread_ms / done.step_ms, (done.explained - 1).abs()).max()
    if noise > _NOISY:
        text = f"Timings of the same step differ by {noise:.0%}."
        yield Finding("noisy", "warning", text, "Pass more `repeats`, on an idle machine.")
    elif (done.repeats == 1).any():
        yield Finding("timed_once", "note", "The step was timed once.", "For a median, pass `repeats=5`.")
    if meta["compile_disabled"]:
        yield _EAGER
    if operators := uncounted_operators(table):
        blocks = listed(table.block[table.uncounted.fillna("") != ""])
        text = f"FLOPs are incomplete in {blocks}: nothing is counted for {', '.join(operators)}."
        yield Finding("flops_incomplete", "warning", text, "Read FLOPs and MFU as lower bounds.")
    if not meta["optimizer"]:
        yield Finding("no_optimizer", "note", NOT_COUNTED, "To count them, pass `optimizer=`.")
    model = f"{meta['model']} ({meta['weights']})" if meta["weights"] else meta["model"]
    text = f"{model} was cut into {plural(len(meta['sources']), 'block')}, with the same loss and gradients."
    yield Finding("proof", "note", text)
