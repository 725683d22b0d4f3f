"""A Sweep's heat map and explorer."""

from html import escape
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.kernels.columns import STATUSES, UNJUDGED, measure_columns
from nbpkg.results import display, plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.kernels.result import Sweep
    from nbpkg.results.explorer import Explorer


class _Metric(NamedTuple):
    label: str
    aggregate: str  # how the cases of one cell are combined


_METRICS = {
    "status": _Metric("share failing", "mean"),
    "max_abs_err": _Metric("largest error", "max"),
    "time_ms": _Metric("median time (ms)", "median"),
}
_MAX_ROWS = 5
_MAX_SIDE = 40  # values of an axis that a heat map shows


def varied(sweep: "Sweep", rows: pd.DataFrame | None = None) -> list[str]:
    """Returns the axes that have more than one value in `rows`, by default in the whole table."""
    table = sweep.table if rows is None else rows
    return [axis for axis in sweep.meta["axes"] if table[axis].nunique() > 1]


def case_table(sweep: "Sweep", rows: pd.DataFrame, results: list[str]) -> str:
    """Returns the first rows as HTML. Axes on which they agree are told once, to leave the message room."""
    shown = rows.head(_MAX_ROWS)
    apart = varied(sweep, shown)
    same = [f"{axis}={shown[axis].iloc[0]}" for axis in varied(sweep) if axis not in apart and len(shown)]
    if "model" in sweep.meta:
        apart, same = ["operator", "module", "shapes", "dtype", "direction"], []
    frame = rows[apart + results].reset_index(names="case")
    table = display.table(
        frame,
        ["max_abs_err", "time_ms", "message", *measure_columns(sweep.meta["axes"]).values()],
        limit=_MAX_ROWS,
    )
    if not same:
        return table
    return display.note(escape(f"With {', '.join(same)}:")) + table


def calls_to_mind(sweep: "Sweep") -> str:
    """Returns a model's operators that an NPU may not run itself, or that were not judged, as HTML."""
    table = sweep.table
    is_placed = table.npu.isin(["native", "decomposed"]) | (sweep.meta["model"]["torch_npu"] is None)
    rows = table[~is_placed | (table["dtype"] == "float64") | table.status.isin(UNJUDGED)]
    frame = rows.drop_duplicates("operator")[["operator", "module", "dtype", "npu", "status", "message"]]
    return display.measured_table(frame.reset_index(names="case"), limit=10) if len(frame) else ""


def _ran(sweep: "Sweep") -> pd.DataFrame:
    """Returns the cases that were judged, with `status` as whether each failed."""
    ran = sweep.table[~sweep.table.status.isin(UNJUDGED)]
    return ran.assign(status=ran.status != "pass")


def _most_telling(sweep: "Sweep") -> list[str]:
    """Returns the axes by how much of the failures they explain, and then by how many values they have."""
    ran = _ran(sweep)

    def merit(axis: str) -> tuple[float, int]:
        spread = ran.groupby(axis).status.transform("mean").var() if len(ran) > 1 else 0
        return round(spread, 9), sweep.table[axis].nunique()

    if "model" in sweep.meta:
        return ["direction", "operator", "dtype", "shapes", "arguments"]
    return sorted(sweep.meta["axes"], key=merit, reverse=True)


def _cells(sweep: "Sweep", x: str, y: str, column: str, aggregate: str) -> pd.DataFrame:
    ran = _ran(sweep)
    cells = ran[column].groupby([ran[y].rename("y"), ran[x].rename("x")]).agg(aggregate).unstack()
    return cells.reindex(index=_side(sweep, y), columns=_side(sweep, x)).astype(float)


def _side(sweep: "Sweep", axis: str) -> pd.Series:
    """Returns the values of an axis that a heat map shows, in order."""
    values = sweep.table[axis].drop_duplicates()
    if pd.api.types.is_numeric_dtype(values):
        values = values.sort_values()
    return values.head(_MAX_SIDE)


def plot(sweep: "Sweep", ax: "Axes | None", x: str | None, y: str | None, metric: str) -> "Axes":
    from matplotlib import colors

    for name, known in [(x, sweep.meta["axes"]), (y, sweep.meta["axes"]), (metric, _METRICS)]:
        if name is not None and name not in known:
            raise Error(f"Cannot plot {name!r}. {suggest(name, known)}")
    if sweep.table.empty:
        raise Error("This sweep has no cases to plot.")
    spare = (axis for axis in _most_telling(sweep) if axis not in (x, y))
    x, y = x or next(spare), y or next(spare)
    cells = _cells(sweep, x, y, metric, _METRICS[metric].aggregate)
    if metric == "status":
        # The least failure must stand out from none, so the scale jumps just above zero.
        palette = colors.LinearSegmentedColormap.from_list(
            "", [(0, "#d5e9f5"), (0.001, "#fbd9a5"), (1, plots.RED)], 2048
        )
        norm, counts = colors.Normalize(0, 1), _cells(sweep, x, y, metric, "size")
        labels = (cells * counts).map("{:.0f}".format) + "/" + counts.map("{:.0f}".format)
    else:
        palette = colors.LinearSegmentedColormap.from_list("", ["#f4f9fc", plots.SKY])
        finite = cells.where((cells > 0) & (cells < float("inf"))).stack().dropna()
        low, high = (finite.min(), finite.max()) if len(finite) else (1, 10)
        norm = colors.LogNorm(low, high, clip=True)
        labels = cells.map("{:.2g}".format)

    crowded = cells.shape[1] > 12  # the labels then stand upright
    ax = plots.canvas(ax, 1.6 + (0.6 if crowded else 0.42) * len(cells))
    mesh = ax.pcolormesh(cells, cmap=palette, norm=norm, edgecolors="white", linewidth=1.5)
    style = {
        "ha": "center",
        "va": "center",
        "fontsize": 8 if crowded else 9,
        "rotation": 90 if crowded else 0,
    }
    for row, column in zip(*cells.notna().to_numpy().nonzero(), strict=True):
        ax.text(column + 0.5, row + 0.5, labels.iloc[row, column], style)
    too_wide = sum(len(str(value)) + 2 for value in cells.columns) > 80
    centres = [n + 0.5 for n in range(cells.shape[1])]
    ax.set_xticks(centres, map(plots.plain, cells.columns), rotation=90 if too_wide else 0)
    ax.set_yticks([n + 0.5 for n in range(len(cells))], map(plots.plain, cells.index))
    ax.invert_yaxis()
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    bar = ax.figure.colorbar(mesh, ax=ax, label=_METRICS[metric].label, format="%.2g")
    bar.minorticks_off()
    what = "failing cases, of those judged" if metric == "status" else _METRICS[metric].label
    return plots.finish(ax, f"{sweep.meta['kernel']}: {what}", x, y, sweep.meta)


def _heat_table(sweep: "Sweep", x: str, y: str) -> str:
    failed = _cells(sweep, x, y, "status", "sum")
    counts = _cells(sweep, x, y, "status", "size")
    headings = "".join(f"<th>{escape(str(value))}</th>" for value in failed.columns)
    html = f"<tr><th>{escape(y)} ╲ {escape(x)}</th>{headings}</tr>"
    for value, failures, totals in zip(failed.index, failed.to_numpy(), counts.to_numpy(), strict=True):
        cells = "".join(map(_heat_cell, failures, totals))
        html += f"<tr><th>{escape(str(value))}</th>{cells}</tr>"
    return f'<div class="scroll"><table>{html}</table></div>'


def _heat_cell(failed: float, total: float) -> str:
    if pd.isna(total):  # no such case ran
        return "<td></td>"
    shade = f"rgba(213,94,0,{0.25 + 0.6 * failed / total:.2f})" if failed > 0 else "rgba(86,180,233,.25)"
    return f'<td style="background:{shade}">{failed:.0f}/{total:.0f}</td>'


def explore(sweep: "Sweep") -> "Explorer":
    import ipywidgets as widgets

    from nbpkg.results.explorer import Explorer, choice

    axes = _most_telling(sweep)

    def view(x: str, y: str, status: str) -> list[str]:
        rows = sweep.table if status == "any" else sweep.table[sweep.table.status == status]
        heat = _heat_table(sweep, x, y) if len(sweep.table) else ""
        cases = case_table(sweep, rows, ["status", "max_abs_err", "time_ms", "message"])
        origin = display.note(display.measured(display.origin(sweep.meta)))
        return [display.note("Failing cases, of those judged:"), heat, cases, origin]

    explorer = Explorer(
        f"Explorer of {sweep.meta['kernel']}'s sweep",
        view,
        x=choice("Across", sweep.meta["axes"], value=axes[0]),
        y=choice("Down", sweep.meta["axes"], value=axes[1]),
        status=choice("List", ["any", *STATUSES], value=next(iter(sweep.failures.status), "any")),
    )
    first = int(next(iter(sweep.failures.index), 0))
    case = widgets.BoundedIntText(
        first, max=max(len(sweep.table) - 1, 0), description="Case", layout={"width": "9em"}
    )
    explorer.add_action("Replay", lambda: [sweep.replay(case.value)._repr_html_()], case)
    return explorer
