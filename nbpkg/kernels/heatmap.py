"""A Sweep's heat map over two axes, as a plot and as HTML. Every judged case is in one of its cells."""

import math
from html import escape
from typing import TYPE_CHECKING

import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.kernels.columns import UNJUDGED, SweepMeta
from nbpkg.results import plots

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.collections import QuadMesh

_METRICS = {  # the label of each, and how the cases of one cell are combined
    "status": ("share failing", "mean"),
    "max_abs_err": ("largest error", "max"),
    "time_ms": ("median time (ms)", "median"),
}
_MAX_ACROSS, _MAX_DOWN = 40, 64  # with more values than this, neighbours share a cell
_LINE_LENGTH = 120  # the characters that fit across a notebook on a laptop
_BANDS = {  # of a cell's failure rate: the upper limit of each, and its colour
    "none": (0, "#d5e9f5"),
    "up to 25%": (0.25, "#fbd9a5"),
    "up to 50%": (0.5, "#f2ba7c"),
    "over 50%": (math.nextafter(1, 0), "#e8985a"),
    "all": (1, plots.RED),
}


def _judged(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the cases that were judged, with `status` as whether each failed."""
    judged = rows[~rows.status.isin(UNJUDGED)]
    return judged.assign(status=judged.status != "pass")


def rank_axes(table: pd.DataFrame, axes: list[str]) -> list[str]:
    """Sorts axes by how much of the failures' variance they explain, and then by their number of values."""
    judged = _judged(table)

    def score(axis: str) -> tuple[float, int]:
        variance = judged.groupby(axis, dropna=False).status.transform("mean").var() if len(judged) > 1 else 0
        return round(variance, 9), table[axis].nunique()

    return sorted(axes, key=score, reverse=True)


def _bins(values: pd.Series, most: int) -> tuple[pd.Series, list[str]]:
    """Returns each case's bin along one side of the map, and the label of each bin."""
    has_numbers = any(isinstance(value, int | float) for value in values.drop_duplicates().tolist())
    indices, distinct = pd.factorize(values, sort=has_numbers, use_na_sentinel=False)
    each = math.ceil(len(distinct) / most)
    groups = [distinct[start : start + each] for start in range(0, len(distinct), each)]
    labels = [f"{group[0]} to {group[-1]}" if len(group) > 1 else str(group[0]) for group in groups]
    return pd.Series(indices // each, values.index), labels


def _cells(rows: pd.DataFrame, x: str, y: str, column: str, aggregate: str) -> pd.DataFrame:
    (across, columns), (down, index) = _bins(rows[x], _MAX_ACROSS), _bins(rows[y], _MAX_DOWN)
    judged = _judged(rows)
    cells = judged[column].groupby([down[judged.index], across[judged.index]]).agg(aggregate).unstack()
    cells = cells.reindex(index=range(len(index)), columns=range(len(columns))).astype(float)
    return cells.set_axis(index).set_axis(columns, axis="columns")


def _draw_failure_rates(ax: "Axes", cells: pd.DataFrame, label: str) -> "QuadMesh":
    from matplotlib import colors

    tops, shades = zip(*_BANDS.values(), strict=True)
    bands = cells.apply(pd.cut, bins=[-1, *tops], labels=False).astype(float)
    mesh = ax.pcolormesh(bands, cmap=colors.ListedColormap(shades), vmin=-0.5, vmax=len(tops) - 0.5)
    ax.figure.colorbar(mesh, ax=ax, label=label).set_ticks(range(len(tops)), labels=list(_BANDS))
    return mesh


def _number(value: float) -> str:
    return f"{value:,.0f}" if 10 <= value < 1e7 else f"{value:.2g}"


def _draw_values(ax: "Axes", cells: pd.DataFrame, label: str) -> "QuadMesh":
    """Draws on a logarithmic scale. Zero and infinity, which are off it, get the colorbar's extensions."""
    from matplotlib import colors, ticker

    palette = colors.LinearSegmentedColormap.from_list("", ["#e3f1fa", plots.SKY])
    finite = cells.where((cells > 0) & (cells < math.inf)).stack().dropna()
    low, high = (finite.min() / 1.1, finite.max() * 1.1) if len(finite) else (1, 10)
    mesh = ax.pcolormesh(
        cells.clip(low / 10, high * 10),
        cmap=palette.with_extremes(under="#f4f4f4", over=plots.RED),
        norm=colors.LogNorm(low, high),
    )
    extend = "both" if (cells == math.inf).any(axis=None) else "min"
    formatter = ticker.FuncFormatter(lambda value, _: _number(value))
    ax.figure.colorbar(mesh, ax=ax, label=label, format=formatter, extend=extend).minorticks_off()
    return mesh


def _tick(label: str) -> str:
    return plots.literal(label if len(label) <= 44 else f"{label[:21]}…{label[-21:]}")


def plot(
    ax: "Axes | None",
    rows: pd.DataFrame,
    meta: SweepMeta,
    axes: list[str],
    x: str | None,
    y: str | None,
    metric: str,
) -> "Axes":
    """Draws the heat map. Where `x` or `y` is None, it takes the first unused one of `axes`."""
    for name, known in [(x, meta["axes"]), (y, meta["axes"]), (metric, _METRICS)]:
        if name is not None and name not in known:
            raise Error(f"Cannot plot {name!r}. {suggest(name, known)}")
    if rows.empty:
        raise Error("This sweep has no cases to plot.")
    unused = (axis for axis in axes if axis not in (x, y))
    x, y = x or next(unused), y or next(unused)
    label, aggregate = _METRICS[metric]
    cells = _cells(rows, x, y, metric, aggregate)
    crowded = cells.shape[1] > 12  # the texts are then rotated
    too_wide = sum(len(name) + 2 for name in cells.columns) > 80  # and so are the labels below
    below = 0.08 * max(len(_tick(name)) for name in cells.columns) * too_wide  # in inches
    ax = plots.canvas(ax, max(1.6 + (0.6 if crowded else 0.42) * len(cells), 2.8) + below)
    if metric == "status":
        mesh, counts = _draw_failure_rates(ax, cells, label), _cells(rows, x, y, metric, "size")
        texts = (cells * counts).map("{:.0f}".format) + "/" + counts.map("{:.0f}".format)
    else:
        mesh, texts = _draw_values(ax, cells, label), cells.map(_number)
    mesh.set(edgecolor="white", linewidth=1.5)

    size, angle = (8, 90) if crowded else (9, 0)
    for row, column in zip(*cells.notna().to_numpy().nonzero(), strict=True):
        text = texts.iloc[row, column]
        ax.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=size, rotation=angle)
    centres = [n + 0.5 for n in range(cells.shape[1])]
    ax.set_xticks(centres, map(_tick, cells.columns), rotation=90 if too_wide else 0)
    ax.set_yticks([n + 0.5 for n in range(len(cells))], map(_tick, cells.index))
    ax.invert_yaxis()
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    what = "failing cases, of those judged" if metric == "status" else label
    return plots.finish(ax, f"{meta['kernel']}: {what}", x, y, meta)


def html(rows: pd.DataFrame, x: str, y: str) -> str:
    """Returns how many of these cases fail in each cell, as HTML. A wide map continues in further tables."""
    if rows.empty:
        return ""
    failed, counts = (_cells(rows, x, y, "status", aggregate) for aggregate in ("sum", "size"))
    widest_cell = f"{counts.max(axis=None):.0f}/{counts.max(axis=None):.0f}"
    room = _LINE_LENGTH - _width([x, y, *failed.index])
    across, tables = max(room // _width([widest_cell, *failed.columns]), 1), ""
    for start in range(0, failed.shape[1], across):
        part = slice(start, start + across)
        headings = "".join(f"<th>{escape(label)}</th>" for label in failed.columns[part])
        body = f"<tr><th>{escape(y)} ╲ {escape(x)}</th>{headings}</tr>"
        for label, failures, totals in zip(failed.index, failed.to_numpy(), counts.to_numpy(), strict=True):
            body += f"<tr><th>{escape(label)}</th>{''.join(map(_cell, failures[part], totals[part]))}</tr>"
        tables += f"<table>{body}</table>"
    return f'<div class="scroll">{tables}</div>'


def _width(texts: list[str]) -> int:
    """Returns a column's least width in characters: its longest word, and the padding."""
    return max(map(len, " ".join(texts).split())) + 3


def _cell(failed: float, total: float) -> str:
    if pd.isna(total):  # no such case ran
        return "<td></td>"
    shade = f"rgba(213,94,0,{0.25 + 0.6 * failed / total:.2f})" if failed > 0 else "rgba(86,180,233,.25)"
    return f'<td style="background:{shade}">{failed:.0f}/{total:.0f}</td>'
