"""What a plan says in words."""

from typing import Any, NamedTuple

import pandas as pd

from nbpkg.planning.records import FullMeta
from nbpkg.results import display

MARGIN = 0.05  # of the memory limit: simulated peaks are often off by as much
_FAR = 0.1  # how far a log may be from the simulation before it is doubted


class Verdict(NamedTuple):
    text: str
    good: bool


def name(row: pd.Series) -> str:
    """Returns a strategy in a few words."""
    parts = [f"tp {row.tp} × pp {row.pp} × dp {row.dp}"]
    if row.cp > 1:
        parts[0] += f" × cp {row.cp} ({row.cp_algorithm})"
    if row.vpp > 1:
        parts.append(f"{row.vpp} virtual stages")
    if row.ep > 1:
        parts.append(f"ep {row.ep}")
    parts.append(f"micro-batch {row.micro_batch}")
    if row.recompute == "block":
        parts.append(f"{display.plural(row.recompute_layers, 'layer')} recomputed")
    elif row.recompute != "none":
        parts.append(f"{row.recompute} recompute")
    return ", ".join(parts)


def usable(table: pd.DataFrame, limit_gib: float) -> pd.Series:
    """Returns which rows start and are within a limit, leaving aside what is not modelled."""
    return (table.peak_bytes <= limit_gib * 2**30) & ~table.reason.str.startswith("cannot start")


def _current(table: pd.DataFrame) -> pd.Series | None:
    rows = table[table.current]
    return rows.iloc[0] if len(rows) else None


def verdict(table: pd.DataFrame, meta: FullMeta, against_log: pd.DataFrame) -> Verdict:
    """Returns whether the script runs as it stands and, after a search, whether any strategy does."""
    params = f"{meta['params']:,}" if meta["params_exact"] else f"about {meta['params']:,}"
    model = f"{meta['model']}, of {params} parameters,"
    cards = f"{display.plural(meta['devices'], 'card')} of {meta['memory_gib']:g} GiB"
    current = _current(table)
    if undecided := meta.get("undecided"):
        text = f"Cannot tell what {model} needs of {cards}. "
        text += f"Not modelled, and could change it much: {', '.join(undecided)}."
        if current is not None and current.reason.startswith("cannot start"):
            text += f" As it stands, it {current.reason}."
        return Verdict(text, False)
    if doubt := _doubt_from_log(meta, current, against_log):
        return Verdict(f"Cannot tell what {model} needs of {cards}: {doubt}.", False)

    if current is not None and not meta.get("searched"):
        answer, good = _as_it_stands(current, meta, f" on {cards}")
        text = f"As it stands, {model} {answer}."
    else:
        text, good = _in_any_way(table, meta, model, cards)
        if current is not None:
            text += f" As it stands, it {_as_it_stands(current, meta, '').text}."
        elif meta.get("no_current"):
            text += f" The script's own strategy cannot be used. {meta['no_current']}"
    if meta["unmodelled"] and "undecided" in meta:
        text += f" The figures leave out the small cost of {', '.join(meta['unmodelled'])}."
    return Verdict(text, good)


def _in_any_way(table: pd.DataFrame, meta: FullMeta, model: str, cards: str) -> Verdict:
    limit = meta["memory_gib"] * 2**30
    if table.fits.any():
        if table.peak_bytes[table.fits].min() > (1 - MARGIN) * limit:
            return Verdict(f"{model} only just fits on {cards}, by less than the simulation's error.", False)
        if _may_be_too_low(table, meta)[table.fits].all():
            return Verdict(f"{model} fits on {cards} {_long_context(meta)}.", False)
        how = " with another strategy" if (table.current & ~table.fits).any() else ""
        return Verdict(f"{model} fits on {cards}{how}.", True)
    if (table.peak_bytes <= limit).any():
        reason = table.reason[table.peak_bytes <= limit].iloc[0]
        return Verdict(
            f"{model} has no strategy that is small enough for {cards} and starts. One {reason}.", False
        )
    if meta.get("lengths_vary"):
        return Verdict(f"Cannot tell what {model} needs of {cards}: it {_depends_on_data(meta)}.", False)
    if needed := meta["devices_needed"]:
        remedy = f"{needed:,} cards would do."
    else:
        remedy = "No number of them would do, at this batch and length."
    return Verdict(f"{model} does not fit on {cards}. {remedy}", False)


def _may_be_too_low(rows: pd.DataFrame | pd.Series, meta: FullMeta) -> Any:
    """Returns whether each row would run out of memory if it erred as one published run did."""
    return (rows.cp > 1) & (rows.peak_bytes + meta.get("unexplained_bytes", 0) > meta["memory_gib"] * 2**30)


def _long_context(meta: FullMeta) -> str:
    return (
        "in the simulation, but we cannot tell: with context parallelism on this old release, "
        f"a long sequence may take {display.size(meta['unexplained_bytes'])} more"
    )


def _depends_on_data(meta: FullMeta) -> str:
    return f"would run out of memory at the full {meta['seq_length']:,} tokens, and the data's sequences may be shorter"


def _as_it_stands(row: pd.Series, meta: FullMeta, where: str) -> Verdict:
    """Returns what the script does, as the end of a sentence."""
    limit = meta["memory_gib"] * 2**30
    if row.reason.startswith("cannot start"):
        return Verdict(row.reason, False)
    if row.fits and _may_be_too_low(row, meta):
        return Verdict(f"fits{where} {_long_context(meta)}", False)
    if row.peak_bytes <= (1 - MARGIN) * limit:
        return Verdict(f"fits{where}", True)
    if row.fits:
        return Verdict(f"only just fits{where}, by less than the simulation's error", False)
    if meta.get("lengths_vary") and row.held_bytes <= limit:
        return Verdict(f"{_depends_on_data(meta)}, so we cannot tell", False)
    if row.first_step_peak_bytes <= limit:
        return Verdict(
            f"would pass step 1{where} and run out of memory in step 2, once Adam's moments exist", False
        )
    if row.peak_bytes <= (1 + MARGIN) * limit:
        return Verdict(f"is just over the limit{where}, by less than the simulation's error", False)
    return Verdict(f"does not fit{where}" if where else "runs out of memory", False)


def _doubt_from_log(meta: FullMeta, current: pd.Series | None, against_log: pd.DataFrame) -> str:
    """Returns how a log contradicts the simulation, if it does."""
    if not (log := meta.get("log")) or current is None:
        return ""
    if log["out_of_memory"] and current.fits:
        return f"{log['name']} ran out of memory, though the simulation leaves room"
    memory = against_log[against_log.figure.str.endswith("bytes")].dropna()
    if meta.get("lengths_vary"):  # the simulated peaks are then upper bounds
        memory = memory[(memory.figure == "held_bytes") | (memory.error < 0)]
    far = memory[memory.error.abs() > _FAR]
    if far.empty:
        return ""
    worst = far.loc[far.error.abs().idxmax()]
    return f"its simulated {display.heading_of(worst.figure)} memory is {worst.error:+.0%} from that in {log['name']}"


def finding(table: pd.DataFrame, meta: FullMeta) -> str:
    """Returns the figures behind the verdict."""
    best, current = table.iloc[0], _current(table)
    opening = "Without that: " if meta.get("undecided") else ""
    if current is not None and not meta.get("searched"):
        held, first, steady = map(
            display.size, current[["held_bytes", "first_step_peak_bytes", "peak_bytes"]]
        )
        return (
            f"{opening}{held} held after a step, {first} at the first step's peak, and {steady} at the steady peak "
            f"(simulated). {_speed(current)}."
        )
    within = usable(table, meta["memory_gib"])
    if not within.any():
        return f"{opening}The leanest strategy needs {display.size(table.peak_bytes.min())} (simulated)."
    text = f"{opening}The best of {within.sum():,} usable strategies is {name(best)}"
    if best.current:
        text += ", which is the script's own"
    elif current is not None and within[current.name]:
        text += f", {current.step_ms / best.step_ms:.2f}× as fast as the script's own"
    text += f". {_speed(best)}, in {display.size(best.peak_bytes)} (simulated)"
    if best.peak_bytes > (1 - MARGIN) * meta["memory_gib"] * 2**30:
        text += ", which is closer to the limit than the simulation's error"
    elif _may_be_too_low(best, meta):
        text += f". It fits {_long_context(meta)}"
    return f"{text}."


def cautions(row: pd.Series, copied: bool = False) -> list[str]:
    """Returns what a launch with a row's flags has to mind."""
    found = [f"It {row.reason}."] if row.get("reason", "").startswith("cannot start") else []
    if row.dropped and copied and not row.current:
        found.append(f"Left out: {row.dropped}.")
    elif row.dropped:
        found.append(
            f"{'Without effect' if row.current else 'To be dropped from the script'}: {row.dropped}."
        )
    return [*found, row.warning] if row.warning else found


def _speed(row: pd.Series) -> str:
    return f"A step takes {display.duration(row.step_ms)} ({row.time_source})"


def remarks(table: pd.DataFrame, meta: FullMeta) -> list[str]:
    """Returns sentences on what the figures take for granted, and what they leave out."""
    found = []
    if meta["unmodelled"] and "undecided" not in meta:
        found.append(f"Not modelled, though they change the cost: {', '.join(meta['unmodelled'])}.")
    if meta["assumptions"]:
        found.append(f"Assumed: {'; '.join(meta['assumptions'])}.")
    if (table.time_source != "measured parts").any():
        card = f"the card {meta['card']}" if "card" in meta else "an assumed card"
        found.append(
            f"Times that no profile gives are estimated for {card}, as meta['hardware'] describes it."
        )
    return found
