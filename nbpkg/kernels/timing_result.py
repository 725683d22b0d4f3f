"""`Timing`, the result of `nbpkg.time_kernel`."""

import textwrap
from collections import Counter
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from nbpkg.errors import Error
from nbpkg.kernels.columns import FAILED
from nbpkg.kernels.result import same_settings
from nbpkg.results import display, plots
from nbpkg.results.base import Result
from nbpkg.results.grid import at, point_name
from nbpkg.results.provenance import Provenance
from nbpkg.results.tables import timing_noise, varied
from nbpkg.results.verdict import Finding, Level, Verdict, listed, status_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

COLUMNS = {
    "implementation": "str",
    "status": "str",
    "time_ms": "float64",  # the median
    "spread_ms": "float64",  # the interquartile range (IQR)
    "relative": "float64",  # to the case's fastest; only for a pass, by an implementation that never fails
    "message": "str",
}
SAMPLE_COLUMNS = {"implementation": "str", "turn": "int64", "time_ms": "float64"}
_MAX_CASES = 24  # that a plot shows
# What each status but a pass means for the verdict: a code, a level, the problem, and advice.
_FINDINGS: dict[str, tuple[str, Level, str, str]] = {
    "fail": ("wrong", "fail", "is wrong", "It is not ranked. Find the fault with `nbpkg.sweep`."),
    "error": ("error", "fail", "raises an error", "It is not ranked. Find the fault with `nbpkg.sweep`."),
    "inconclusive": ("not_judged", "inconclusive", "could not be checked", "Time it on other cases."),
    "unsupported": ("unsupported", "warning", "is unsupported", "Leave those cases out of the grid."),
}


class TimingMeta(Provenance):
    """What was timed, and how."""

    kernel: str
    implementations: list[str]
    axes: list[str]
    accumulate: str
    repeats: int
    warmup: int
    cases: int  # as requested, whether or not they were reached
    interrupted: bool


class Timing(Result):
    """Implementations side by side. `table` has a row for each case and implementation."""

    _kind = "timing"
    _columns: ClassVar = {"table": COLUMNS, "samples": SAMPLE_COLUMNS}
    _key_columns = ("implementation",)
    _compared = ("status", "time_ms", "spread_ms")
    _headline_is_measured = True
    meta: TimingMeta

    @property
    def samples(self) -> pd.DataFrame:
        """Every timed call."""
        return self._tables["samples"]

    def compare(self, other: Result) -> pd.DataFrame:
        """Returns this timing beside another of the same kernel, whose columns end in `_other`."""
        if isinstance(other, Timing):
            same_settings(self.meta, other.meta)
        return super().compare(other)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each median, and a line between its quartiles. A case that did not pass is a cross.

        An implementation that is wrong in any case has hollow markers in the others.
        """
        if self.samples.empty:
            raise Error("Nothing was timed, so there is nothing to plot.")
        names, cases = self.meta["implementations"], self._cases()
        shown = cases[:_MAX_CASES]
        ax = plots.canvas(ax, 1.5 + len(shown) * (0.15 + 0.15 * len(names)))
        for number, name in enumerate(names):
            colour = plots.PALETTE[number % len(plots.PALETTE)]
            wrong = self._wrong().get(name)
            label = f"{name} (wrong in {display.plural(wrong, 'case')})" if wrong else name
            style: dict[str, Any] = {"color": colour, "markerfacecolor": "white" if wrong else colour}
            ax.plot([], [], "o", label=plots.literal(label), **style)
            for place, rows in enumerate(shown):
                self._draw(ax, rows.iloc[number], place + 0.1 + 0.8 * (number + 0.5) / len(names), style)
        ax.set(xscale="log", ylim=(len(shown), 0), xmargin=0.12)
        ax.xaxis.set_major_formatter("{x:g}")
        shortest, longest = ax.get_xlim()
        ax.xaxis.set_minor_formatter("{x:g}" if longest < 10 * shortest else "")
        ax.set_yticks([place + 0.5 for place in range(len(shown))], [self._label(rows) for rows in shown])
        for place in range(1, len(shown)):
            ax.axhline(place, color="#dddddd", linewidth=0.8)
        ax.grid(axis="x", which="both", color="#f0f0f0")
        ax.tick_params(axis="y", length=0, labelsize=9)
        which = f"the first {len(shown)} of {len(cases):,} cases" if len(shown) < len(cases) else ""
        title = f"{self.meta['kernel']}: time of a call"
        return plots.finish(ax, title, "median and quartiles (ms)", which, self.meta)

    def _draw(self, ax: "Axes", row: pd.Series, y: float, style: dict[str, Any]) -> None:
        colour = style["color"]
        if pd.isna(row.time_ms):
            left_edge = ax.get_yaxis_transform()
            ax.text(0.01, y, row.status, transform=left_edge, color=colour, size=8, va="center")
            return
        times = self.samples.time_ms[at(self.samples, row[self._keys()])]
        low, high = times.quantile([0.25, 0.75])
        ax.plot([low, high], [y, y], color=colour)
        ax.plot(row.time_ms, y, "o" if row.status == "pass" else "x", markersize=6, **style)
        if row.status != "pass":
            ax.annotate(row.status, (high, y), (6, 0), textcoords="offset points", size=8, va="center")

    def explore(self) -> "Explorer":
        """Returns a widget that lists the times, with filters for the implementation and the axes."""
        from nbpkg.results.explorer import filtered, filters, table_explorer

        title, table = f"Explorer of {self.meta['kernel']}'s timing", self._shown()
        menus = filters(table, ["implementation", *varied(self.table, self.meta["axes"])])
        return table_explorer(title, lambda **only: filtered(table, only), self.meta, "relative", **menus)

    def _cases(self) -> list[pd.DataFrame]:
        """Returns the rows of each case."""
        step = len(self.meta["implementations"])
        return [self.table.iloc[start : start + step] for start in range(0, len(self.table), step)]

    def _label(self, rows: pd.DataFrame) -> str:
        axes = varied(self.table, self.meta["axes"]) or self.meta["axes"]
        return plots.literal(textwrap.fill(point_name({axis: rows[axis].iloc[0] for axis in axes}), 36))

    def _shown(self) -> pd.DataFrame:
        return self.table[[*varied(self.table, self.meta["axes"]), *COLUMNS]]

    def _wrong(self) -> dict[str, int]:
        """Returns how many cases each implementation gets wrong, if it gets any."""
        return self.table.implementation[self.table.status.isin(FAILED)].value_counts().to_dict()

    def _judge(self, findings: list[Finding]) -> Verdict:
        cases = display.plural(len(self._cases()), "case")
        for (name, status), rows in self.table.groupby(["implementation", "status"], sort=False):
            if status in _FINDINGS:
                code, level, problem, advice = _FINDINGS[status]
                text = f"{name} {problem} in {len(rows):,} of {cases}: {rows.message.iloc[0].rstrip('.')}."
                findings.append(Finding(code, level, text, advice))
        if self.meta["interrupted"]:
            text = f"Interrupted after {cases} of {self.meta['cases']:,}."
            findings.append(Finding("interrupted", "inconclusive", text, "Run it again for the rest."))
        sentences = self._ranking(cases)
        if wrong := self._wrong():
            headline = f"{listed(wrong, 2)} failed the check against the reference for {self.meta['kernel']}."
        elif sentences:
            headline = ("" if status_of(findings) == "pass" else "Provisional: ") + sentences.pop(0)
        else:
            headline = "Cannot tell which implementation is fastest."
            text, advice = "No call was both checked and timed.", "Run cases that an implementation supports."
            findings.append(Finding("nothing_timed", "inconclusive", text, advice))
        return Verdict(headline, [*findings, *(Finding("ranking", "note", text) for text in sentences)])

    def _ranking(self, cases: str) -> list[str]:
        """Counts the wins, the most first. An implementation that is wrong in any case competes in none."""
        wins: Counter[str] = Counter()
        for rows in self._cases():
            ranked = rows[rows.relative.notna()].sort_values("time_ms")
            if len(ranked) < 2:
                continue
            best, others = ranked.iloc[0], ranked.iloc[1:]
            noise = timing_noise(best.time_ms, others.spread_ms + best.spread_ms)
            is_clear = (others.time_ms - best.time_ms > noise).all()
            winner = f"{best.implementation} is fastest" if is_clear else "The fastest are too close to call"
            wins[winner] += 1
        if wins:
            return [f"{what} in {count:,} of {cases}." for what, count in wins.most_common()]
        times = self.table[self.table.relative.notna()].groupby("implementation", sort=False).time_ms
        return [
            f"{name} takes a median of {display.duration(ms)} a call, with nothing to compare it with."
            for name, ms in times.median().items()
        ]

    def _details(self) -> list[str]:
        how = (
            f"Medians of {self.meta['repeats']} calls, interleaved, after {self.meta['warmup']} to warm up. "
            "The spread is the interquartile range. An implementation that fails any case has no relative time."
        )
        table = display.table(self._shown(), ["time_ms", "spread_ms", "relative", "message"])
        return [table, display.note(how)]
