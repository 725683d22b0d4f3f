"""The style that every plot shares."""

import textwrap
from functools import partial
from typing import TYPE_CHECKING, Any

from nbpkg.errors import Error
from nbpkg.results.display import device_of
from nbpkg.results.provenance import Origin

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The palette of Okabe and Ito, which is safe for every common kind of colour blindness.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
PINK = "#cc79a7"
SKY = "#56b4e9"
RED = "#d55e00"
YELLOW = "#f0e442"
GREY = "#999999"
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, GREY)


def bar_style(index: int) -> dict[str, Any]:
    """Returns the fill of the nth series of bars, hatched once the colours run out."""
    hatches = ["", "//", "..", "xx"]
    hatch = hatches[index // len(PALETTE) % len(hatches)]
    return {"color": PALETTE[index % len(PALETTE)], "hatch": hatch, "edgecolor": "white", "linewidth": 0.5}


def literal(text: object) -> str:
    """Escapes a name, so that matplotlib neither parses it as math nor hides it from the legend."""
    escaped = str(text).replace("$", r"\$")
    return f"\u200b{escaped}" if escaped.startswith("_") else escaped


def canvas(ax: "Axes | None", height: float = 3.6) -> "Axes":
    """Returns `ax`, or else the Axes of a new figure, in the shared style."""
    if ax is None:
        from matplotlib import pyplot

        size = (8, min(height, 14))
        _, ax = pyplot.subplots(figsize=size, dpi=110, layout="constrained", facecolor="white")
    if not hasattr(ax, "spines"):
        raise Error(
            f"A plot's first argument is the Axes to draw on, not {ax!r:.40}. Say what to draw by keyword, as in "
            '`profile.plot(metric="activation_bytes")` or `plan.plot(view="memory")`.'
        )
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def finish(ax: "Axes", title: str, x: str, y: str, meta: Origin, how: str = "measured on") -> "Axes":
    """Labels the plot and names the device. A notebook shows the plot alone, without the Axes' repr."""
    from nbpkg.results.fonts import cover_cjk  # it imports matplotlib

    ax.set_title(literal(title), loc="left", fontweight="bold", fontsize=11, pad=18)
    where = textwrap.shorten(f"{how} {device_of(meta)}", 100)
    ax.annotate(literal(where), (0, 1), (0, 5), "axes fraction", "offset points", fontsize=8, color="#555555")
    ax.set(xlabel=literal(x), ylabel=literal(y))
    for axis, label in ((ax.xaxis, x), (ax.yaxis, y)):
        if label.endswith(("(ms)", "(s)")):  # never with an exponent
            axis.set_major_formatter("{x:,.10g}")
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
    cover_cjk(ax)
    vars(ax)["_ipython_display_"] = partial(_show, ax)
    return ax


def _show(ax: "Axes") -> None:
    """Displays the figure, unless pyplot still holds it and so will show it at the end of the cell."""
    from IPython.display import display
    from matplotlib import pyplot

    if ax.figure.figure not in map(pyplot.figure, pyplot.get_fignums()):
        display(ax.figure.figure)
