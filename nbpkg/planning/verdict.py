"""The verdict of a plan. Tables and rows here have one more column than `Plan.table`: whether each `starts`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from nbpkg.planning.records import PlanMeta
from nbpkg.results import display
from nbpkg.results.verdict import Finding, Verdict

MARGIN = 0.05  # of the memory limit: simulated peaks are often off by as much
FIGURES = {
    "held_bytes": "Held after a step",
    "first_step_peak_bytes": "First step's peak",
    "peak_bytes": "Steady peak",
    "step_ms": "Step time",
}
_LOG_TOLERANCE = 0.1  # the relative difference up to which a log agrees with the simulation
_TRY = "Try a few steps on the cards, or choose a strategy that needs less memory."
# By the code of the finding that decides the answer.
_HEADLINES = {
    "log_out_of_memory": "The script ran out of memory in its log.",
    "log_over_limit": "The script does not fit on {cards}, according to its log.",
    "cannot_start": "{subject} cannot start.",
    "not_modelled": "Cannot tell whether the model fits on {cards}: some of its settings are not modelled.",
    "log_differs": "Cannot tell whether the model fits on {cards}: the log contradicts the memory estimate.",
    "long_context": "Cannot tell whether the model fits on {cards}: long sequences may need more than estimated.",
    "lengths_vary": "Cannot tell whether the model fits on {cards}: that depends on the data's sequence lengths.",
    "only_just_fits": "{subject} only just fits on {cards}, by less than the estimate's error.",
    "just_over": "{subject} is just over the limit on {cards}, by less than the estimate's error.",
    "second_step": "{subject} is estimated to run out of memory in step 2, on {cards}.",
    "does_not_fit": "{subject} does not fit on {cards}: it needs an estimated {peak} on one card.",
}


def strategy_name(row: pd.Series) -> str:
    """Returns a strategy in a few words."""
    plain = {"cp": 1, "vpp": 1, "ep": 1, "recompute": "none"}
    keys = ("tp", "pp", "dp", "cp", "vpp", "ep", "micro_batch", "recompute")
    return ", ".join(f"{key}={row[key]}" for key in keys if row[key] != plain.get(key))


def format_figure(figure: str, value: float) -> str:
    return display.duration(value) if figure == "step_ms" else display.size(value)


def usable(table: pd.DataFrame, limit_gib: float) -> pd.Series:
    """Returns which rows start and are within a limit, ignoring what is not modelled."""
    return (table.peak_bytes <= limit_gib * 2**30) & table.starts


def judge(
    table: pd.DataFrame, meta: PlanMeta, against_log: pd.DataFrame, run_findings: list[Finding]
) -> Verdict:
    """Returns whether the script runs as it stands or, after a search, whether any strategy does."""
    current = table[table.current].iloc[0] if table.current.any() else None
    searched = current is None or meta["searched"]
    best, row = table.iloc[0], _safest(table, meta)
    findings = [*_from_log(meta, current, against_log), *_left_out(meta)]
    uncertain = any(each.level == "inconclusive" for each in findings)
    if (problem := _problem(row, meta)) and not (uncertain and row.starts):
        findings.append(problem)
    cards = f"{display.plural(meta['devices'], 'card')} of {meta['memory_gib']:g} GiB"
    peak = display.size(row.peak_bytes)
    codes = {each.code for each in findings if each.level in ("fail", "inconclusive")}
    if code := next((code for code in _HEADLINES if code in codes), None):
        subject = "Even the best strategy" if searched else "The script"
        headline = _HEADLINES[code].format(subject=subject, cards=cards, peak=peak)
    elif not searched:
        headline = f"The script is estimated to fit on {cards}, with a peak of {peak}."
    else:
        how = " after a change" if meta["no_current"] or (table.current & ~table.fits).any() else ""
        fastest = "the script's own strategy" if best.current else strategy_name(best)
        headline = f"The model is estimated to fit on {cards}{how}, fastest with {fastest}."
    for other in (best, current):  # the answer does not depend on these rows, but they are what people launch
        found = other is not None and other.name != row.name and _problem(other, meta)
        if found and found.code == "cannot_start":
            findings.append(replace(found, level="warning"))
        elif found and not uncertain:
            advice = problem.advice if problem else f"Row {row.name} is the fastest with room to spare."
            findings.append(replace(found, level="warning", advice=advice))
    return Verdict(headline, [*run_findings, *findings, *_notes(table, meta, current)])


def _safest(table: pd.DataFrame, meta: PlanMeta) -> pd.Series:
    """Returns the fastest row that fits with room to spare, or else the one that comes closest."""
    limit, fits = meta["memory_gib"] * 2**30, usable(table, meta["memory_gib"])
    if (safe := fits & (table.peak_bytes <= (1 - MARGIN) * limit) & ~_may_be_too_low(table, meta)).any():
        return table[safe].iloc[0]
    rows = next(each for each in (table[fits], table[table.starts], table) if len(each))
    return rows.loc[rows.peak_bytes.idxmin()]


def _may_be_too_low(rows: pd.DataFrame | pd.Series, meta: PlanMeta) -> Any:
    """Returns whether each row would run out of memory if it were off by as much as one published run."""
    return (rows.cp > 1) & (rows.peak_bytes + meta["unexplained_bytes"] > meta["memory_gib"] * 2**30)


def _problem(row: pd.Series, meta: PlanMeta) -> Finding | None:
    """Returns why a row cannot be relied on to run, if there is a reason."""
    limit, who = meta["memory_gib"] * 2**30, "The script" if row.current else f"Row {row.name}"
    if not row.starts:
        return Finding("cannot_start", "fail", f"{who} {row.reason}.", "Fix that in the script.")
    needs = f"{who} needs an estimated {display.size(row.peak_bytes)} of {meta['memory_gib']:g} GiB"
    if row.peak_bytes <= limit and _may_be_too_low(row, meta):
        more = display.size(meta["unexplained_bytes"])
        text = f"{needs}, and context parallelism on MindSpeed-LLM 2.1 or earlier may take {more} more."
        return Finding("long_context", "inconclusive", text, _TRY)
    if row.peak_bytes <= (1 - MARGIN) * limit:
        return None
    if row.peak_bytes <= (1 + MARGIN) * limit:
        code = "only_just_fits" if row.peak_bytes <= limit else "just_over"
        return Finding(code, "inconclusive", f"{needs}, and estimates are often {MARGIN:.0%} off.", _TRY)
    if meta["lengths_vary"] and row.held_bytes <= limit:
        text = f"{needs} at the full {meta['seq_length']:,} tokens, but the data's sequences may be shorter."
        return Finding("lengths_vary", "inconclusive", text, "Pass the longest one's as `seq_length`.")
    if not meta["searched"]:
        advice = "Plan with the search on, or with more cards, to find a strategy with room to spare."
    elif cards := meta["devices_needed"]:
        advice = f"{cards:,} cards would do."
    else:
        advice = "More cards would not help: shorten the sequences."
    if pd.notna(row.first_step_peak_bytes) and row.first_step_peak_bytes <= limit:
        return Finding("second_step", "fail", f"{needs} from step 2 on, once Adam's moments exist.", advice)
    return Finding("does_not_fit", "fail", f"{needs}: {row.reason}.", advice)


def _from_log(meta: PlanMeta, current: pd.Series | None, against_log: pd.DataFrame) -> Iterator[Finding]:
    if not (log := meta["log"]) or current is None:
        return
    limit, memory = meta["memory_gib"] * 2**30, against_log[against_log.figure != "step_ms"]
    if log["out_of_memory"]:
        text, advice = f"{log['name']} ran out of memory", "Use a strategy that fits: row 0 after a search."
        if current.peak_bytes <= limit:
            text += f", though the estimate of {display.size(current.peak_bytes)} leaves room"
            advice = (
                "Check that `memory_gib` is a card's free memory. Lower it until the script does not fit."
            )
        yield Finding("log_out_of_memory", "fail", f"{text}.", advice)
    elif memory.logged.max() > limit >= current.peak_bytes:
        text = f"{log['name']} reached {display.size(memory.logged.max())}, though the estimate is within the limit."
        yield Finding("log_over_limit", "fail", text, "Choose a strategy that needs less memory.")
    for row in against_log.dropna().itertuples():
        predicted, logged = format_figure(row.figure, row.predicted), format_figure(row.figure, row.logged)
        text = f"{FIGURES[row.figure]}: {predicted} estimated, {logged} logged ({row.error:+.0%})."
        is_upper_bound = meta["lengths_vary"] and row.figure != "held_bytes"
        if abs(row.error) <= _LOG_TOLERANCE or (is_upper_bound and row.error > 0):
            yield Finding("log_agrees", "note", text)
        elif row.figure == "step_ms":
            yield Finding("log_time_differs", "warning", text, "For a ranking to rely on, pass `profile`.")
        else:
            advice = "Check that the log is of this exact script. If it is, trust the log."
            yield Finding("log_differs", "inconclusive", text, advice)


def _left_out(meta: PlanMeta) -> Iterator[Finding]:
    if large := meta["undecided"]:
        text = f"The figures leave out {', '.join(large)}, which could change them a lot."
        yield Finding("not_modelled", "inconclusive", text, "Try a few steps on the cards.")
    if small := [each for each in meta["unmodelled"] if each not in large]:
        yield Finding("small_costs", "note", f"The figures leave out the small cost of {', '.join(small)}.")
    if meta["no_current"]:
        text = f"The script's own strategy cannot be used. {meta['no_current']}"
        yield Finding("no_own_strategy", "warning", text, "Launch with one of the table's rows.")
    if meta["device"] == "cpu":
        text = "The profile is of a CPU, so the times and the operators' simulated memory are a CPU's."
        yield Finding("cpu_profile", "warning", text, "Run `nbpkg profile` on the cards.")


def _notes(table: pd.DataFrame, meta: PlanMeta, current: pd.Series | None) -> Iterator[Finding]:
    best, within = table.iloc[0], usable(table, meta["memory_gib"])
    text = f"Row 0 ({strategy_name(best)}) peaks at {display.size(best.peak_bytes)} (simulated), "
    text += f"and a step takes {display.duration(best.step_ms)} ({best.time_source})"
    if current is not None and not best.current and within[current.name]:
        text += f": an estimated {current.step_ms / best.step_ms:.2f}× as fast as the script's own"
    yield Finding("best", "note", f"{text}.")
    if cautioned := " ".join(cautions(best)) if best.starts else "":
        yield Finding("launch", "warning", f"Row 0: {cautioned}", "Address that before you launch it.")
    params = f"{meta['params']:,}" if meta["params_exact"] else f"about {meta['params']:,}"
    yield Finding("model", "note", f"{meta['model']} has {params} parameters.")
    if meta["assumptions"]:
        yield Finding("assumed", "note", f"Assumed: {'; '.join(meta['assumptions'])}.")
    if (table.time_source != "measured parts").any():
        card = f"an {meta['card'] or 'assumed'} card"
        yield Finding("estimated", "note", f"Times that no profile gives are estimated for {card}.")


def cautions(row: pd.Series, copied: bool = False) -> list[str]:
    """Returns the caveats of launching with a row's flags."""
    found = [] if row.starts else [f"It {row.reason}."]
    if row.dropped:
        what = "Left out" if copied else "To be dropped from the script"
        found.append(f"{'Without effect' if row.current else what}: {row.dropped}.")
    return [*found, row.warning] if row.warning else found
