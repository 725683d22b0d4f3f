"""A Plan's ranking, plots and explorer."""

from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.planning.inputs.spelling import spelled, unspelled
from nbpkg.planning.schedule import timeline
from nbpkg.planning.verdict import FIGURES, cautions, name, usable
from nbpkg.results import display, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.planning.result import Plan
    from nbpkg.results.explorer import Explorer

PARTS = {
    "weights_bytes": "weights",
    "gradients_bytes": "gradients",
    "optimizer_bytes": "optimizer state",
    "activation_bytes": "activations in flight",
    "transient_bytes": "transient peak",
}
_SHOWN = (
    "current",
    "tp",
    "pp",
    "dp",
    "cp",
    "cp_algorithm",
    "vpp",
    "ep",
    "sp",
    "micro_batch",
    "recompute",
    "recompute_layers",
    "distributed_optimizer",
    "layers",
)
_GIB = 2**30
_MAX_DRAWN = 32  # micro-batches in a timeline
_MAX_SHOWN = 6  # rows in a ranking


class _Labels(NamedTuple):
    title: str
    x: str
    y: str


def ranking(rows: pd.DataFrame) -> str:
    """Returns the first of these rows as an HTML table, and the script's own wherever it is among them."""
    first = rows.head(_MAX_SHOWN)
    return _strategy_table(pd.concat([first, rows[rows.current].drop(first.index, errors="ignore")]))


def _strategy_table(rows: pd.DataFrame) -> str:
    plain = {
        "ep": 1,
        "cp": 1,
        "cp_algorithm": "none",
        "vpp": 1,
        "recompute_layers": 0,
        "current": False,
        "reason": "",
    }
    wanted = [*_SHOWN, "peak_bytes", "step_ms", "time_source", "reason"]
    shown = [key for key in wanted if key in rows and (key not in plain or (rows[key] != plain[key]).any())]
    frame = rows[shown].rename(columns={"peak_bytes": "simulated_peak_bytes"}).reset_index(names="row")
    if "current" in frame:
        frame["current"] = frame.current.map({True: "current", False: ""})
    frame["step_ms"] = frame.step_ms.map(display.duration)
    return display.measured_table(frame.rename(columns={"current": "", "step_ms": "step"}))


def flags(row: pd.Series) -> str:
    """Returns a row's flags, with what else a launch with them has to mind."""
    notes = display.note(display.measured(" ".join(cautions(row))))
    return display.flags(spelled(unspelled(row.strategy_flags))) + notes


def beside_the_log(plan: "Plan") -> str:
    log = plan.meta.get("log")
    where = (
        " on the ranks that logged"
        if log and log["ranks"] and plan.table.pp[plan.table.current].max() > 1
        else ""
    )

    def text(figure: str, value: float) -> str:
        return display.duration(value) if figure == "step_ms" else display.size(value)

    rows = [
        {
            "figure": FIGURES[row.figure] + (where if row.figure != "step_ms" else ""),
            "predicted": text(row.figure, row.predicted),
            "logged": text(row.figure, row.logged),
            "error": f"{row.error:+.1%}",
        }
        for row in plan.against_log.dropna().itertuples()
    ]
    return display.measured_table(pd.DataFrame(rows)) if rows else ""


def _draw_strategies(plan: "Plan", ax: "Axes", row: pd.Series) -> _Labels:
    from matplotlib.ticker import LogFormatter

    table = plan._strategies.assign(x=plan.table.peak_bytes / _GIB, y=plan.table.step_ms / 1e3)
    within = usable(table, plan.meta["memory_gib"])
    ax.plot("x", "y", ".", data=table[~within], color="#bbbbbb", label="too large, or cannot start")
    for index, (recompute, rows) in enumerate(table[within].groupby("recompute")):
        ax.plot(
            rows.x, rows.y, "os^v"[index], color=plots.PALETTE[index], ms=4, label=f"recompute: {recompute}"
        )
    if (current := table[table.current]).size:
        ax.plot(current.x, current.y, "kD", markerfacecolor="none", markersize=10, label="the script's own")
    ax.plot(table.x[row.name], table.y[row.name], "k*", markersize=13, label=f"row {row.name}")
    ax.axvline(plan.meta["memory_gib"], color=plots.RED, linestyle="--", label="memory limit")
    ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    return _Labels(
        f"{len(table):,} strategies on {plan.meta['devices']} cards",
        "peak memory of the fullest card (GiB)",
        "step time (s)",
    )


def _draw_memory(plan: "Plan", ax: "Axes", row: pd.Series) -> _Labels:
    stages = plan.stages[plan.stages.strategy == row.name]
    left = 0.0
    for index, (column, label) in enumerate(PARTS.items()):
        ax.barh(stages.stage, stages[column] / _GIB, 0.7, left, label=label, **plots.look(index))
        left += stages[column] / _GIB
    ax.axvline(plan.meta["memory_gib"], color=plots.RED, linestyle="--", label="memory limit")
    ax.set_yticks(stages.stage, [f"{stage.stage} ({stage.layers} layers)" for stage in stages.itertuples()])
    ax.invert_yaxis()
    return _Labels(name(row), "memory of one card (GiB)", "pipeline stage")


def _draw_timeline(plan: "Plan", ax: "Axes", row: pd.Series) -> _Labels:
    stages = plan.stages[plan.stages.strategy == row.name]
    count = min(int(row.micro_batches), max(_MAX_DRAWN // row.vpp // row.pp, 1) * row.pp)
    seconds = stages[["forward_ms", "backward_ms"]] / 1e3 / row.vpp  # a stage's chunks are drawn alike
    slots = pd.DataFrame(timeline(seconds.to_numpy().tolist() * row.vpp, int(row.pp), int(count)))
    passes = {"forward": slots[~slots.backward], "backward": slots[slots.backward]}
    for index, (label, drawn) in enumerate(passes.items()):
        ax.barh(drawn.stage, drawn.end - drawn.start, 0.7, drawn.start, label=label, **plots.look(index))
    ax.set_yticks(stages.stage)
    ax.invert_yaxis()
    x_label = "time (s)"
    if count < row.micro_batches:
        x_label += f", with {count} of its {row.micro_batches} micro-batches"
    return _Labels(name(row), x_label, "pipeline stage")


def plot(plan: "Plan", ax: "Axes | None", view: str, row: pd.Series) -> "Axes":
    views = {"strategies": _draw_strategies, "memory": _draw_memory, "timeline": _draw_timeline}
    if view not in views:
        raise Error(f"There is no view {view!r}. {suggest(view, views)}")
    ax = plots.canvas(ax, 4 if view == "strategies" else max(2.6, 1.6 + 0.35 * row.pp))
    if plan.meta["profiled"]:
        how = "simulated, with block times from"
    else:
        how = "simulated and estimated, not measured, for an"
    labels = views[view](plan, ax, row)
    undecided = plan.meta.get("undecided")
    title = f"{labels.title}, without {undecided[0]}" if undecided else labels.title
    return plots.finish(ax, title, labels.x, labels.y, plan.meta, how)


def _script_call(plan: "Plan", number: int) -> str:
    """Returns the call that writes a copy of the launch script with this row's strategy, as HTML."""
    script = "" if plan._script else ', script="your_script.sh"'
    call = f'plan.write_script("tuned.sh", row={number}{script})'
    return f'<p class="flags"><code>{display.measured(call)}</code></p>'


def explore(plan: "Plan") -> "Explorer":
    from nbpkg.results.choosing import Field, Pager, filters, kept
    from nbpkg.results.explorer import Explorer

    table = plan._strategies
    limit = Field("Memory (GiB)", f"{plan.meta['memory_gib']:.10g}")
    menus = filters(table, ["tp", "pp", "cp", "vpp", "ep", "micro_batch", "recompute"])
    pager, picked = Pager(limit, *menus.values()), Field("Row", "", "fastest")

    def chosen(number: int) -> list[str]:
        row = table.loc[number]
        problem = "" if row.starts else row.reason
        if not problem and (over := row.peak_bytes - limit.number() * _GIB) > 0:
            problem = f"is {display.size(over)} over the limit"
        advice = f"Row {number} {problem}. Its flags," if problem else f"Row {number}'s flags,"
        return [
            display.note(
                display.measured(f"{advice} and the call that writes them. Click to select either:")
            ),
            flags(row),
            _script_call(plan, number),
        ]

    def view(memory_gib: str, page: str, row: str, **only: Any) -> list[str]:
        if limit.number() < 0:
            raise Error(f"{limit.description}: {memory_gib} is below 0.")
        starting = kept(table[table.starts], only)
        rows = starting[starting.peak_bytes <= limit.number() * _GIB].sort_values("step_ms", kind="stable")
        if starting.empty:
            parts = [display.paragraph("No such strategy can start.")]
        elif rows.empty:
            parts = [
                display.paragraph(
                    f"Nothing fits: the leanest needs {display.size(starting.peak_bytes.min())}."
                )
            ]
        else:
            shown, count = pager.page(rows)
            parts = [_strategy_table(shown.drop(columns="reason")), count]
        if row.strip():
            number = picked.whole(range(len(table)))
            parts += [_strategy_table(table.loc[[number]].drop(columns="reason")), *chosen(number)]
        elif len(rows):
            parts += chosen(rows.index[0])
        if undecided := plan.meta.get("undecided"):
            told = f"Cannot tell what fits: these figures leave out {', '.join(undecided)}."
            parts.insert(0, display.paragraph(escape(told)))
        return [*parts, display.note(display.measured(display.origin(plan.meta)))]

    title = f"Explorer of {plan.meta['model']}'s plan"
    return Explorer(title, view, memory_gib=limit, **menus, page=pager, row=picked)
