"""The verdict of a plan. Tables and rows here have one more column than `Plan.table`: whether each `starts`."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd

from nbpkg.planning import accuracy
from nbpkg.planning.records import FROM_LOG, IMBALANCE, PlanMeta
from nbpkg.results import display
from nbpkg.results.verdict import Finding, Level, Verdict

FIGURES = {
    "held_bytes": "Held after a step",
    "first_step_peak_bytes": "First step's peak",
    "peak_bytes": "Steady peak",
    "step_ms": "Step time",
}
_LOG_TOLERANCE = 0.1  # the relative difference up to which a log agrees with the simulation
_TOO_HIGH = 0.05  # the fraction by which a simulated peak may be above the real one
_SMALL_COSTS = 0.05  # of the limit: what the flags whose cost is guessed to be small may add
_TRY = "Try a few steps on the cards, or choose a strategy that needs less memory."
# By the code of each assumption: what it is, its alternative, and how to settle it.
_ASSUMPTIONS = {
    "fused_attention": (
        "Attention is assumed to be fused, as by default since Megatron 0.6.",
        "with unfused attention",
        'Give --transformer-impl or --use-flash-attn in the script, or pass its version, as in megatron="0.12".',
    ),
    "release": (
        "MindSpeed-LLM 2.1 or earlier is assumed, as the script has no newer flag.",
        "on a later release",
        'Pass megatron="0.8" or "0.12".',
    ),
}
# By the code of the finding that decides the answer.
_HEADLINES = {
    "log_out_of_memory": "The script ran out of memory in its log.",
    "log_over_limit": "The script does not fit on {cards}, according to its log.",
    "cannot_start": "{subject} cannot start.",
    "log_error": "Cannot tell whether the script runs on {cards}: its log shows a failure.",
    "not_modelled": "Cannot tell whether the model fits on {cards}: some of its settings are not modelled.",
    "log_differs": "Cannot tell whether the model fits on {cards}: the log contradicts the memory estimate.",
    "fused_attention": "Cannot tell whether the model fits on {cards}: that depends on whether attention is fused.",
    "release": "Cannot tell whether the model fits on {cards}: that depends on MindSpeed-LLM's release.",
    "long_context": "Cannot tell whether the model fits on {cards}: long sequences may need more than estimated.",
    "lengths_vary": "Cannot tell whether the model fits on {cards}: that depends on the data's sequence lengths.",
    "only_just_fits": "{subject} only just fits on {cards}, by less than the estimate's error.",
    "just_over": "{subject} is just over the limit on {cards}, by less than the estimate's error.",
    "second_step": "{subject} is estimated to run out of memory in step 2, on {cards}.",
    "does_not_fit": "{subject} does not fit on {cards}: it needs an estimated {peak} on one card.",
    "gain_unknown": "The model is estimated to fit on {cards}, but the log's time contradicts the ranking.",
}


def is_fsdp(row: pd.Series) -> bool:
    return "--parallel.fsdp_size" in row.strategy_flags


def settled_by_log(row: Any, meta: PlanMeta) -> bool:
    """Returns whether a row's peak is from an FSDP2 log whose arguments, modelled or not, are the recipe's."""
    return row["memory_source"] == FROM_LOG and bool(meta["log"] and "fsdp_size" in meta["log"]["arguments"])


def strategy_name(row: pd.Series) -> str:
    """Returns a strategy in a few words."""
    plain = {"cp": 1, "vpp": 1, "ep": 1, "recompute": "none"}
    keys = ["tp", "pp", "dp", "cp", "vpp", "ep", "micro_batch", "recompute"]
    if is_fsdp(row):
        keys = ["shard", "micro_batch", "recompute"]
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
    findings = [
        *_from_log(meta, current, against_log),
        *_left_out(row, meta),
        *_assumed(meta),
        *_routing(meta),
    ]
    uncertain = any(each.level == "inconclusive" for each in findings)
    if (problem := _problem(row, meta)) and not (uncertain and row.starts):
        findings.append(problem)
    gain = _gain(table, meta, against_log)
    findings += [gain] if gain else []
    cards = f"{display.plural(meta['devices'], 'card')} of {meta['memory_gib']:g} GiB"
    peak = display.size(row.peak_bytes)
    codes = {each.code for each in findings if each.level in ("fail", "inconclusive")}
    if code := next((code for code in _HEADLINES if code in codes), None):
        subject = "Even the best strategy" if searched else "The script"
        headline = _HEADLINES[code].format(subject=subject, cards=cards, peak=peak)
    elif not searched and row.memory_source == FROM_LOG:
        headline = f"The script fits on {cards} according to its log, with a peak of {peak}."
    elif not searched:
        headline = f"The script is estimated to fit on {cards}, with a peak of {peak}."
    elif gain and gain.code == "small_gain":
        headline = f"The model is estimated to fit on {cards}, and no strategy is clearly faster than the script's own."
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
    return Verdict(headline, [*run_findings, *findings, *_notes(table, meta)])


def _safest(table: pd.DataFrame, meta: PlanMeta) -> pd.Series:
    """Returns the fastest row that fits with room to spare, or else the one that comes closest."""
    fits = usable(table, meta["memory_gib"])
    has_room = (table.peak_bytes <= _safe_bytes(meta)) & ~_may_be_too_low(table, meta)
    if (safe := fits & (has_room | (table.memory_source == FROM_LOG))).any():
        return table[safe].iloc[0]
    rows = next(each for each in (table[fits], table[table.starts], table) if len(each))
    return rows.loc[rows.peak_bytes.idxmin()]


def _safe_bytes(meta: PlanMeta) -> float:
    """Returns the highest estimated peak that leaves room for the estimate's error."""
    return (1 - meta["memory_error"]) * meta["memory_gib"] * 2**30


def _may_be_too_low(rows: pd.DataFrame | pd.Series, meta: PlanMeta) -> Any:
    """Returns whether each row would run out of memory if it were off by as much as one published run."""
    return (rows.cp > 1) & (rows.peak_bytes + meta["unexplained_bytes"] > meta["memory_gib"] * 2**30)


def _problem(row: pd.Series, meta: PlanMeta) -> Finding | None:
    """Returns why a row cannot be relied on to run, if there is a reason."""
    limit, who = meta["memory_gib"] * 2**30, "The script" if row.current else f"Row {row.name}"
    if not row.starts:
        return Finding("cannot_start", "fail", f"{who} {row.reason}.", "Fix that in the script.")
    if row.memory_source == FROM_LOG or (row.current and meta["log"] and meta["log"]["out_of_memory"]):
        return None  # the log's own findings judge it
    needs = f"{who} needs an estimated {display.size(row.peak_bytes)} of {meta['memory_gib']:g} GiB"
    if row.peak_bytes <= limit and _may_be_too_low(row, meta):
        more = display.size(meta["unexplained_bytes"])
        text = f"{needs}, and context parallelism on MindSpeed-LLM 2.1 or earlier may take {more} more."
        return Finding("long_context", "inconclusive", text, _TRY)
    if row.peak_bytes <= _safe_bytes(meta):
        return None
    if row.peak_bytes <= (1 + _TOO_HIGH) * limit:
        code = "only_just_fits" if row.peak_bytes <= limit else "just_over"
        text = f"{needs}, and estimates for such models have been {meta['memory_error']:.0%} off."
        return Finding(code, "inconclusive", text, _TRY)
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
        text, advice = f"{log['name']} ran out of memory", "Search for a strategy with room to spare."
        if memory.predicted.max() <= limit:
            text += ", though the simulation leaves room"
            advice = f"Check that `memory_gib` is a card's free memory. {advice}"
        yield Finding("log_out_of_memory", "fail", f"{text}.", advice)
    elif memory.logged.max() > limit:
        text = f"{log['name']} reached {display.size(memory.logged.max())} of {meta['memory_gib']:g} GiB."
        yield Finding("log_over_limit", "fail", text, "Choose a strategy that needs less memory.")
    elif current.peak_bytes > limit and log["steps"] > 1 and not log.get("error") and not meta["searched"]:
        text = f"{log['name']} ran beyond step 1, though the estimate is over the limit."
        yield Finding("log_differs", "inconclusive", text, "Its cards may have more than `memory_gib`.")
    if log.get("error"):
        yield Finding(
            "log_error", "inconclusive", f"{log['name']} {log['error']}.", "Find the cause in the log."
        )
    for row in against_log.dropna().itertuples():
        predicted, logged = format_figure(row.figure, row.predicted), format_figure(row.figure, row.logged)
        text = f"{FIGURES[row.figure]}: {predicted} estimated, {logged} logged ({row.error:+.0%})."
        # Megatron's times are for samples of a typical length, and FSDP2's for the longest.
        at_full_length = row.figure.endswith("peak_bytes") or meta["backend"] == "fsdp2"
        is_upper_bound = meta["lengths_vary"] and at_full_length
        if abs(row.error) <= _LOG_TOLERANCE or (is_upper_bound and row.error > 0):
            yield Finding("log_agrees", "note", text)
        elif row.figure == "step_ms":
            yield Finding("log_time_differs", "warning", text, _time_advice(meta))
        elif settled_by_log(current, meta) or (
            row.error > 0 and current.memory_source == FROM_LOG and "hidden-size" in log["arguments"]
        ):
            yield Finding("log_differs", "warning", text, "Other rows' estimates may be as far off.")
        else:
            advice = "Check that the log is of this exact script. If it is, trust the log."
            yield Finding("log_differs", "inconclusive", text, advice)


def _time_advice(meta: PlanMeta) -> str:
    return f"Time the best rows on the cards{', or pass `profile`' * (meta['backend'] == 'megatron')}."


def _gain(table: pd.DataFrame, meta: PlanMeta, against_log: pd.DataFrame) -> Finding | None:
    """Returns how much faster row 0 is than the script's own, if that is more than the error in time."""
    best, own = table.iloc[0], table[table.current & usable(table, meta["memory_gib"])]
    if own.empty or best.current:
        return None
    gain, error = own.step_ms.item() / best.step_ms, accuracy.time_error(meta, best, own.iloc[0])
    ratios = 1 + against_log.error[against_log.figure == "step_ms"].dropna()
    off_by = max([1, *ratios, *(1 / ratios)])
    if off_by > max(gain, 1 / (1 - error)):
        text = f"Cannot tell whether row 0 is faster: the estimated time is {off_by:.1f}× off the log's."
        return Finding("gain_unknown", "inconclusive", text, _time_advice(meta))
    if gain <= 1 / (1 - error):
        text = f"Row 0 saves an estimated {1 - 1 / gain:.0%} of the time, which is within the error of {error:.0%}."
        return Finding("small_gain", "note", text)
    return Finding("gain", "note", f"Row 0 is an estimated {gain:.2f}× as fast as the script's own.")


def _assumed(meta: PlanMeta) -> Iterator[Finding]:
    """Yields each assumption. It is inconclusive if it decides whether the script, or any strategy, fits."""
    thresholds = [_safe_bytes(meta), (1 + _TOO_HIGH) * meta["memory_gib"] * 2**30]
    for code, (text, otherwise, advice) in _ASSUMPTIONS.items():
        if not (rows := [row for row in meta["reversed"] if row["code"] == code]):
            continue
        # For each row: 0 if it fits, 1 if it is too close to tell, and 2 if it does not fit.
        now = [bisect_left(thresholds, row["peak_bytes"]) for row in rows]
        then = [bisect_left(thresholds, row["peak_bytes"] + row["more_bytes"]) for row in rows]
        changed = [row for row, a, b in zip(rows, now, then, strict=True) if a != b]
        level: Level = "warning" if changed else "note"
        if min(now) != min(then) or (rows[0]["who"] == "The script" and (now[0], then[0]) == (0, 2)):
            level = "inconclusive"
        row = (changed or rows)[0]
        peak = display.size(row["peak_bytes"] + row["more_bytes"])
        yield Finding(code, level, f"{text} {row['who']} would need {peak} {otherwise}.", advice)


def _routing(meta: PlanMeta) -> Iterator[Finding]:
    """Yields how much imbalance among experts would fit, on the strategy with the least room for it."""
    limit = meta["memory_gib"] * 2**30
    room = {
        row["who"]: min((limit - row["peak_bytes"]) / row["more_bytes"], 1)
        for row in meta["reversed"]
        if row["code"] == "even_routing" and row["peak_bytes"] <= limit and row["more_bytes"] > 0
    }
    if room:
        who = min(room, key=room.__getitem__)
        text = f"Routing is assumed to be even. {who} would still fit if one card's experts got "
        text += f"{room[who] * (IMBALANCE - 1):.0%} more tokens than their share."
        advice = "Leave more room, or drop tokens with --moe-expert-capacity-factor." if room[who] < 1 else ""
        yield Finding("even_routing", "warning" if advice else "note", text, advice)


def _left_out(row: pd.Series, meta: PlanMeta) -> Iterator[Finding]:
    if large := meta["undecided"]:
        text = f"The figures leave out {', '.join(large)}, which could change them a lot."
        level: Level = "note" if settled_by_log(row, meta) else "inconclusive"
        yield Finding("not_modelled", level, text, "Try a few steps on the cards." * (level != "note"))
    if small := [each for each in meta["unmodelled"] if each not in large]:
        text = f"The figures leave out {', '.join(small)}, whose cost is only guessed to be small."
        matters = 0 <= _safe_bytes(meta) - row.peak_bytes < _SMALL_COSTS * meta["memory_gib"] * 2**30
        yield Finding("small_costs", "warning" if matters else "note", text, _TRY if matters else "")
    if meta["no_current"]:
        text = f"The script's own strategy cannot be used. {meta['no_current']}"
        yield Finding("no_own_strategy", "warning", text, "Launch with one of the table's rows.")
    if meta["device"] == "cpu":
        text = "The profile is of a CPU, so the times and the operators' simulated memory are a CPU's."
        yield Finding("cpu_profile", "warning", text, "Run `nbpkg profile` on the cards.")


def _notes(table: pd.DataFrame, meta: PlanMeta) -> Iterator[Finding]:
    best = table.iloc[0]
    text = f"Row 0 ({strategy_name(best)}) peaks at {display.size(best.peak_bytes)} ({best.memory_source}), "
    text += f"and a step takes {display.duration(best.step_ms)} ({best.time_source})"
    yield Finding("best", "note", f"{text}.")
    yield accuracy.error_finding(meta, best)
    if cautioned := " ".join(cautions(best)) if best.starts else "":
        yield Finding("launch", "warning", f"Row 0: {cautioned}", "Address that before you launch it.")
    params = f"{meta['params']:,}" if meta["params_exact"] else f"about {meta['params']:,}"
    yield Finding("model", "note", f"{meta['model']} has {params} parameters.")
    if meta["assumptions"]:
        yield Finding("assumed", "note", f"Assumed: {'; '.join(meta['assumptions'])}.")
    if (table.time_source != "measured parts").any():
        card = f"an {meta['card'] or 'assumed'} card"
        yield Finding("estimated", "note", f"Times that no profile gives are estimated for {card}.")


def cautions(row: pd.Series, copied: bool = False, if_unfit: bool = False) -> list[str]:
    """Returns the caveats of launching with a row's flags. With `if_unfit`, one is that it may not fit."""
    found = [] if row.starts else [f"It {row.reason}."]
    if if_unfit and row.starts and not row.fits:
        found.append(f"It needs an estimated {display.size(row.peak_bytes)}, and may not fit: {row.reason}.")
    if row.dropped:
        what = "Left out" if copied else "To be dropped from the script"
        found.append(f"{'Without effect' if row.current else what}: {row.dropped}.")
    return [*found, row.warning] if row.warning else found
