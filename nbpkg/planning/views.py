"""A Plan's HTML tables, plots and explorer. As in `verdict`, tables and rows here have a column `starts`."""

from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.planning.inputs.flags import format_flags, parse_flags
from nbpkg.planning.records import PlanMeta
from nbpkg.planning.schedule import timeline
from nbpkg.planning.verdict import FIGURES, cautions, format_figure, is_fsdp, strategy_name, usable
from nbpkg.results import display, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activation_bytes": "activations in flight",
    "transient_bytes": "transient peak",
}
_SHOWN = ["current", "tp", "pp", "dp", "cp", "cp_algorithm", "vpp", "ep", "sp", "micro_batch", "recompute"]
_SHOWN += ["recompute_layers", "distributed_optimizer", "layers", "peak_bytes", "step_ms", "time_source"]
_FSDP_SHOWN = ["current", "dp", "shard", "micro_batch", "micro_batches", "recompute", *_SHOWN[-3:]]
# A column is hidden if all its rows have this value.
_DEFAULTS = {
    "ep": 1,
    "cp": 1,
    "cp_algorithm": "none",
    "vpp": 1,
    "recompute_layers": 0,
    "current": False,
    "reason": "",
}
_GIB = 2**30
_MAX_DRAWN = 32  # micro-batches in a timeline
_MAX_SHOWN = 6  # rows in a ranking


def ranking(rows: pd.DataFrame) -> str:
    """Returns the first of these rows as an HTML table, and the script's own wherever it is among them."""
    first = rows.head(_MAX_SHOWN)
    own = rows[rows.current].drop(first.index, errors="ignore")
    return _strategy_table(pd.concat([first, own]), "reason")


def _strategy_table(rows: pd.DataFrame, *more: str) -> str:
    columns = _FSDP_SHOWN if is_fsdp(rows.iloc[0]) else _SHOWN
    shown = [key for key in [*columns, *more] if key not in _DEFAULTS or (rows[key] != _DEFAULTS[key]).any()]
    if (rows.memory_source == "simulated").all():
        frame = rows[shown].rename(columns={"peak_bytes": "simulated_peak_bytes"}).reset_index(names="row")
    else:
        frame = rows[[*shown, "memory_source"]].reset_index(names="row")
    if "current" in frame:
        frame["current"] = frame.current.map({True: "current", False: ""})
    frame["step_ms"] = frame.step_ms.map(display.duration)
    return display.measured_table(frame.rename(columns={"current": "", "step_ms": "step"}))


def flags(row: pd.Series) -> str:
    """Returns a row's flags and their caveats as HTML."""
    words = format_flags(parse_flags(row.strategy_flags))
    return display.flags(words) + display.measured_note(" ".join(cautions(row)))


def log_table(against_log: pd.DataFrame, table: pd.DataFrame, meta: PlanMeta) -> str:
    """Returns `Plan.against_log` as HTML."""
    by_rank = meta["log"] and meta["log"]["ranks"] and table.pp[table.current].max() > 1
    where = " on the ranks that logged" if by_rank else ""
    rows = [
        {
            "figure": FIGURES[row.figure] + (where if row.figure != "step_ms" else ""),
            "predicted": format_figure(row.figure, row.predicted),
            "logged": format_figure(row.figure, row.logged),
            "error": f"{row.error:+.1%}",
        }
        for row in against_log.dropna().itertuples()
    ]
    return display.measured_table(pd.DataFrame(rows)) if rows else ""


def plot(
    ax: "Axes | None", view: str, table: pd.DataFrame, stages: pd.DataFrame, row: pd.Series, meta: PlanMeta
) -> "Axes":
    views = ("strategies", "memory", "timeline")
    if view not in views:
        raise Error(f"There is no view {view!r}. {suggest(view, views)}")
    ax = plots.canvas(ax, 4 if view == "strategies" else max(2.6, 1.6 + 0.35 * row.pp))
    title, y, stages = strategy_name(row), "pipeline stage", stages[stages.strategy == row.name]
    if view == "strategies":
        title, y = f"{len(table):,} strategies on {meta['devices']} cards", "step time (s)"
        x = _draw_strategies(ax, table, row, meta["memory_gib"])
    elif view == "memory":
        x = _draw_memory(ax, stages, meta["memory_gib"])
    else:
        x = _draw_timeline(ax, stages, row, "--schedules-method" in meta["options"])
    if meta["undecided"]:
        title += f", without {meta['undecided'][0]}"
    if meta["profiled"]:
        return plots.finish(ax, title, x, y, meta, "simulated, with block times from")
    return plots.finish(ax, title, x, y, meta, "simulated and estimated, not measured, for an")


def _draw_strategies(ax: "Axes", table: pd.DataFrame, row: pd.Series, limit_gib: float) -> str:
    """Like the other views, this returns the label of its x axis."""
    from matplotlib.ticker import LogFormatter

    class PlainLogFormatter(LogFormatter):
        def __call__(self, x: float, pos: int | None = None) -> str:
            return super().__call__(x, pos) and f"{x:g}"

    table = table.assign(x=table.peak_bytes / _GIB, y=table.step_ms / 1e3)
    within = usable(table, limit_gib)
    ax.plot("x", "y", ".", data=table[~within], color="#bbbbbb", label="too large, or cannot start")
    for index, (recompute, rows) in enumerate(table[within].groupby("recompute")):
        label = f"recompute: {recompute}"
        ax.plot(rows.x, rows.y, "os^v"[index], color=plots.PALETTE[index], ms=4, label=label)
    if (current := table[table.current]).size:
        ax.plot(current.x, current.y, "kD", markerfacecolor="none", markersize=10, label="the script's own")
    ax.plot(table.x[row.name], table.y[row.name], "k*", markersize=13, label=f"row {row.name}")
    ax.axvline(limit_gib, color=plots.RED, linestyle="--", label="memory limit")
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(PlainLogFormatter(minor_thresholds=(2, 0.5)))
    return "highest peak memory of any card (GiB)"


def _draw_memory(ax: "Axes", stages: pd.DataFrame, limit_gib: float) -> str:
    left = 0.0
    for index, (column, label) in enumerate(PARTS.items()):
        ax.barh(stages.stage, stages[column] / _GIB, 0.7, left, label=label, **plots.bar_style(index))
        left += stages[column] / _GIB
    ax.axvline(limit_gib, color=plots.RED, linestyle="--", label="memory limit")
    ax.set_yticks(stages.stage, [f"{stage.stage} ({stage.layers} layers)" for stage in stages.itertuples()])
    ax.invert_yaxis()
    return "memory of one card (GiB)"


def _draw_timeline(ax: "Axes", stages: pd.DataFrame, row: pd.Series, has_dualpipe: bool) -> str:
    dualpipe = has_dualpipe and row.pp > row.vpp == 1 and "--schedules-method" not in row.dropped
    chunks = 2 if dualpipe else int(row.vpp)
    count = min(int(row.micro_batches), max(_MAX_DRAWN // chunks // row.pp, 1) * row.pp)
    seconds = stages[["forward_ms", "backward_ms"]] / 1e3 / chunks  # a stage's chunks get equal times
    slots = pd.DataFrame(
        timeline(seconds.to_numpy().tolist() * chunks, int(row.pp), int(count), bool(dualpipe))
    )
    passes = {"forward": slots[~slots.backward], "backward": slots[slots.backward]}
    for index, (label, drawn) in enumerate(passes.items()):
        ax.barh(drawn.stage, drawn.end - drawn.start, 0.7, drawn.start, label=label, **plots.bar_style(index))
    ax.set_yticks(stages.stage)
    ax.invert_yaxis()
    if count < row.micro_batches:
        return f"time (s), with {count} of its {row.micro_batches} micro-batches"
    return "time (s)"


def explore(table: pd.DataFrame, meta: PlanMeta, name: str, has_script: bool) -> "Explorer":
    from nbpkg.results.explorer import Explorer, Field, Pager, filtered, filters

    limit = Field("Memory (GiB)", f"{meta['memory_gib']:.10g}")
    menus = filters(table, ["tp", "pp", "cp", "vpp", "ep", "shard", "micro_batch", "recompute"])
    pager, selected = Pager(limit, *menus.values()), Field("Row", "", "fastest")

    def launch(number: int) -> list[str]:
        """Returns a row's flags, and the call that writes a launch script with them."""
        row = table.loc[number]
        problem = "" if row.starts else row.reason
        if not problem and (over := row.peak_bytes - limit.number() * _GIB) > 0:
            problem = f"is {display.size(over)} over the limit"
        intro = f"Row {number} {problem}. Its flags," if problem else f"Row {number}'s flags,"
        script = "" if has_script else ', script="your_script.sh"'
        suffix = "yaml" if meta["model"].lower().endswith((".yaml", ".yml")) else "sh"
        call = f'{name}.write_script("tuned.{suffix}", row={number}{script})'
        return [
            display.measured_note(f"{intro} and the call that writes them. Click to select either:"),
            flags(row),
            f'<p class="flags"><code>{display.measured(call)}</code></p>',
        ]

    def view(memory_gib: str, page: str, row: str, **chosen: Any) -> list[str]:
        if limit.number() < 0:
            raise Error(f"{limit.description}: {memory_gib} is below 0.")
        parts, starting = [], filtered(table[table.starts], chosen)
        rows = starting[usable(starting, limit.number())].sort_values("step_ms", kind="stable")
        if meta["undecided"]:
            text = f"Cannot tell what fits: these figures leave out {', '.join(meta['undecided'])}."
            parts.append(display.paragraph(escape(text)))
        if starting.empty:
            parts.append(display.paragraph("No such strategy can start."))
        elif rows.empty:
            least = display.size(starting.peak_bytes.min())
            parts.append(display.paragraph(f"Nothing fits: the smallest peak is {least}."))
        else:
            shown, count = pager.page(rows)
            parts += [_strategy_table(shown), count]
        if row.strip():
            number = selected.integer(range(len(table)))
            parts += [_strategy_table(table.loc[[number]]), *launch(number)]
        elif len(rows):
            parts += launch(rows.index[0])
        return parts

    title = f"Explorer of {meta['model']}'s plan"
    return Explorer(title, view, meta, memory_gib=limit, **menus, page=pager, row=selected)
