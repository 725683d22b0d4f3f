"""What the sweep of a model says in words."""

from typing import TYPE_CHECKING

import pandas as pd

from nbpkg.kernels.columns import HALF_SUMS, NOT_JUDGED, STATUSES
from nbpkg.results import display

if TYPE_CHECKING:
    from nbpkg.kernels.result import Sweep

_MOST_NAMED = 5


def short(operator: str) -> str:
    """Returns an operator's name as people say it."""
    return operator.split(".")[1] if operator.startswith("aten.") else operator.removesuffix(".default")


def _listed(operators: pd.Series | list[str]) -> str:
    names = list(dict.fromkeys(map(short, operators)))
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def verdict(sweep: "Sweep") -> tuple[str, bool]:
    """Returns the fallbacks and known deviations, then the faults, then all that was not judged."""
    table, about = sweep.table, sweep.meta["model"]
    known = about.get("deviations", [])
    sentences = [_on_an_npu(table, about["torch_npu"])]
    sentences += [f"{_listed(each['operators'])}: {each['text']} {each['remedy']}" for each in known]
    sentences += [_outcome(sweep), *_gaps(sweep), *sweep._reduced_precision(), *about["left_out"]]
    is_placed = not (table.npu.isin(["cpu fallback", "unsupported"]) | (table["dtype"] == "float64")).any()
    return " ".join(sentences), sweep.ok and is_placed


def _on_an_npu(table: pd.DataFrame, source: str | None) -> str:
    if source is None:
        other = "else " if (table.npu == "cpu fallback").any() else ""
        return f"Cannot tell what {other}falls back to the CPU on an NPU: pass a wheel as `torch_npu=`."
    how = f"as read from {source}, and not run"
    fallbacks, unknown = (table.operator[table.npu == place] for place in ("cpu fallback", "unknown"))
    if len(fallbacks):
        text = f"On an NPU, {_listed(fallbacks)} would fall back to the CPU, {how}."
    else:
        text = f"On an NPU, no {'other ' if len(unknown) else ''}operator would fall back to the CPU, {how}."
    if not len(unknown):
        return text
    doubt = f"Cannot tell where an NPU would run {_listed(unknown)}."
    return f"{text} {doubt}" if len(fallbacks) else f"{doubt} {text}"


def _outcome(sweep: "Sweep") -> str:
    table, failures, counts = sweep.table, sweep.failures, sweep.table.status.value_counts()
    tally = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if status in counts)
    calls = display.plural(len(table), "distinct call")
    text = f"Of {sweep.meta['kernel']}'s {calls} on {sweep.meta['device']}, each on the first values that it got:"
    text += f" {tally or 'none'}."
    if failures.empty:
        return text
    first = failures.iloc[0]
    text += f" The first that goes wrong is {short(first.operator)} on {first.shapes or 'no tensor'},"
    text += f" in the {first.direction} of {first.module}."
    others = failures.operator[failures.operator != first.operator]
    return f"{text} Also wrong: {_listed(others)}." if len(others) else text


def _gaps(sweep: "Sweep") -> list[str]:
    table, about, gaps = sweep.table, sweep.meta["model"], []
    if about["stopped"]:
        gaps.append("The step stopped at an error, so later calls were not seen.")
    elif not (table.direction == "backward").any():
        gaps.append("No backward ran.")
    if not about["finite"]:
        gaps.append(
            "The step's loss is not finite, so calls may have been judged on NaN, which shows little."
        )
    if sweep.meta["interrupted"]:
        gaps.append(f"Interrupted, with {sweep.meta['cases'] - len(table):,} to go.")
    skipped = table[table.message.str.startswith(NOT_JUDGED)]
    for why, rows in (
        skipped.groupby(skipped.message.str.removeprefix(NOT_JUDGED).str.partition(" (")[0], sort=False)
        if len(skipped)
        else ()
    ):
        gaps.append(f"Not judged: {_listed(rows.operator)} ({why}).")
    doubted = table[table.status.isin(["inconclusive", "unsupported"])].drop(skipped.index)
    if len(doubted):
        gaps.append(f"Cannot tell for some calls of {_listed(doubted.operator)}.")
    if len(coarse := table.operator[table.message.str.startswith(HALF_SUMS)]):
        gaps.append(f"{_listed(coarse)}: {HALF_SUMS}, as torch's own kernels are.")
    passed = set(table.operator[table.status == "pass"])
    if own := [name for name in about["own_reference"] if name in passed]:
        gaps.append(
            f"{_listed(own)} met only its own code in float64, so a wrong formula would pass: see `references=`."
        )
    return gaps
