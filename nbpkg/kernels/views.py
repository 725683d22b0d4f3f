"""A Sweep's lists of cases, and its explorer."""

from html import escape
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbpkg.kernels import heat
from nbpkg.kernels.columns import STATUSES, UNJUDGED, measure_columns
from nbpkg.results import display

if TYPE_CHECKING:
    from nbpkg.kernels.result import Sweep
    from nbpkg.results.explorer import Explorer


def varied(sweep: "Sweep", rows: pd.DataFrame | None = None) -> list[str]:
    """Returns the axes that have more than one value in `rows`, by default in the whole table."""
    table = sweep.table if rows is None else rows
    return [axis for axis in sweep.meta["axes"] if table[axis].nunique() > 1]


def case_table(sweep: "Sweep", rows: pd.DataFrame, results: list[str], limit: int = 5) -> str:
    """Returns the first rows as HTML. Axes on which they agree are told once, to leave the message room."""
    shown = rows.head(limit)
    apart = varied(sweep, shown)
    same = [f"{axis}={shown[axis].iloc[0]}" for axis in varied(sweep) if axis not in apart and len(shown)]
    if "model" in sweep.meta:
        apart, same = ["operator", "module", "shapes", "dtype", "direction"], []
    frame = rows[apart + results].reset_index(names="case")
    table = display.table(
        frame,
        ["max_abs_err", "time_ms", "message", *measure_columns(sweep.meta["axes"]).values()],
        limit=limit,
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


def explore(sweep: "Sweep", **for_replay: Any) -> "Explorer":
    from nbpkg.results.choosing import ANY, Field, Pager, filters, kept
    from nbpkg.results.explorer import Explorer, choice

    axes = heat.most_telling(sweep)
    failing = "fail or error"
    listed = choice("List", [ANY, failing, *STATUSES], value=failing if len(sweep.failures) else ANY)
    menus = filters(
        sweep.table, ["operator", "dtype", "direction"] if "model" in sweep.meta else varied(sweep)
    )
    pager = Pager(listed, *menus.values())

    def view(x: str, y: str, status: str, page: str, **only: Any) -> list[str]:
        rows = kept(sweep.table, only)
        parts = [display.note("Failing cases, of those judged:"), heat.table(rows, x, y)]
        if status != ANY:
            rows = rows[rows.status.isin(status.split(" or "))]
        shown, count = pager.page(rows)
        cases = case_table(sweep, shown, ["status", "max_abs_err", "time_ms", "message"], len(shown))
        return [*parts, cases, count, display.note(display.measured(display.origin(sweep.meta)))]

    explorer = Explorer(
        f"Explorer of {sweep.meta['kernel']}'s sweep",
        view,
        x=choice("Across", sweep.meta["axes"], value=axes[0]),
        y=choice("Down", sweep.meta["axes"], value=axes[1]),
        status=listed,
        **menus,
        page=pager,
    )
    case = Field("Case", next(iter(sweep.failures.index), 0))

    def replay() -> list[str]:
        return [sweep.replay(case.whole(range(len(sweep.table))), **for_replay)._repr_html_()]

    explorer.add_action("Replay", replay, case)
    return explorer
