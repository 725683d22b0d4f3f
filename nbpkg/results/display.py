"""HTML for notebooks and reports. Functions take plain text and escape it, unless an argument says `html`.

Text that varies from run to run goes through `measured`, so that notebook tests can mask exactly that.
"""

import re
from collections.abc import Collection, Iterable
from html import escape
from typing import Any

import pandas as pd

from nbpkg.results.provenance import Origin
from nbpkg.results.verdict import LEVELS, MARKS, Verdict

_STYLE = """
.nbpkg {color: var(--jp-content-font-color1, #222); font-family: var(--jp-content-font-family, sans-serif)}
.nbpkg {line-height: 1.45}
.nbpkg .flags {user-select: all} .nbpkg.nbpkg .flags code {white-space: nowrap}
.nbpkg .verdict {border-left: 4px solid #0072b2; background: #0072b218; padding: .5em .8em; margin: .3em 0}
.nbpkg .verdict.fail {border-color: #d55e00; background: #d55e0020}
.nbpkg .verdict.inconclusive {border-color: #8e6bbf; background: #8e6bbf24}
.nbpkg.nbpkg .verdict ul {margin: 0; padding-left: 1.2em} .nbpkg .verdict li {margin-top: .3em}
.nbpkg .verdict {overflow-wrap: anywhere} .nbpkg .verdict details {margin-top: .3em; font-size: .9em}
.nbpkg.nbpkg li.fail {list-style: "✗ "} .nbpkg.nbpkg li.inconclusive {list-style: "? "}
.nbpkg.nbpkg li.warning {list-style: "! "} .nbpkg.nbpkg .verdict em code {font-style: normal}
.nbpkg .note {color: var(--jp-content-font-color2, #555); font-size: .9em; margin: .4em 0}
.nbpkg .scroll {overflow-x: auto}
.nbpkg.nbpkg table {border-collapse: collapse; margin: .5em 0; table-layout: auto; font-size: 13px}
.nbpkg.nbpkg th, .nbpkg.nbpkg td {padding: .25em .6em; text-align: right; white-space: nowrap}
.nbpkg.nbpkg th {border-bottom: 1px solid #8888; white-space: normal; vertical-align: bottom}
.nbpkg.nbpkg .text {text-align: left}
.nbpkg.nbpkg td.long {white-space: normal; overflow-wrap: anywhere; min-width: 10em}
.nbpkg.nbpkg td[colspan] {padding: 0 .6em 0 2em; font-style: italic}
.nbpkg i {display: inline-block; height: .8em; margin-right: .4em; background: #56b4e9}
.nbpkg summary {cursor: pointer; display: list-item}
.nbpkg.nbpkg pre {margin: .4em 0; padding: .6em; background: #8881; overflow-x: auto; white-space: pre}
""".replace("\n", "")
_PERCENTAGE = re.compile(r"\d[\d.,e+-]*%")


def measured(text: str) -> str:
    return _masked(escape(" ".join(text.split())))


def _masked(html: str) -> str:
    return f'<span class="measured">{html}</span>'


def panel(html_parts: Iterable[str]) -> str:
    return f'<div class="nbpkg"><style>{_STYLE}</style>{"".join(html_parts)}</div>'


def card(verdict: Verdict, html_parts: Iterable[str] = (), is_measured: bool = False) -> str:
    """Returns a verdict with its notes folded away, and then the parts.

    Notebook tests compare the status, the codes that decide it, and the headline without its percentages.
    They skip the headline if it `is_measured`.
    """
    headline = code_spans(verdict.headline)
    headline = _masked(headline) if is_measured else _PERCENTAGE.sub(lambda x: _masked(x[0]), headline)
    items: dict[str, str] = dict.fromkeys(LEVELS, "")
    for each in verdict.findings:
        text = f"{code_spans(each.text)} <em>{code_spans(each.advice)}</em>"
        text = _masked(text) if each.level in ("fail", "inconclusive") else text
        items[each.level] += f'<li class="{each.level}" title="{escape(each.code)}">{text}</li>'
    count = sum(each.level == "note" for each in verdict.findings)
    notes = folded(plural(count, "note"), f"<ul>{items['note']}</ul>") if count else ""
    deciding = f"<ul>{items['fail']}{items['inconclusive']}</ul>"
    others = _masked(f"<ul>{items['warning']}</ul>{notes}")
    title = f"<b>{MARKS[verdict.status]} {headline}</b>"
    return panel([f'<div class="verdict {verdict.status}">{title}{deciding}{others}</div>', *html_parts])


def code_spans(text: str) -> str:
    """Returns text as HTML, with backticks turned into code spans."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(" ".join(text.split())))


def measured_table(frame: pd.DataFrame, **options: Any) -> str:
    """Returns a table that is masked as a whole, since even its rows depend on a measurement."""
    return _masked(table(frame, **options))


def flags(words: Iterable[str]) -> str:
    """Returns flags as a paragraph that wraps between them and never inside one. A click selects them all."""
    codes = " ".join(f"<code>{escape(word)}</code>" for word in words)
    return f'<p class="flags">{_masked(codes)}</p>'


def paragraph(html: str) -> str:
    return f"<p>{html}</p>"


def note(html: str) -> str:
    return f'<p class="note">{html}</p>'


def measured_note(text: str) -> str:
    return note(measured(text))


def bullets(lines: Iterable[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f"<ul>{items}</ul>" if items else ""


def folded(summary_html: str, html: str) -> str:
    return f"<details><summary>{summary_html}</summary>{html}</details>"


def code(source: str) -> str:
    return f"<pre>{escape(source)}</pre>"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def scaled(value: float, base: int, units: list[str]) -> tuple[float, str]:
    """Returns the size and the name of the largest of `units` that is no more than `value`."""
    power = max((power for power in range(len(units)) if abs(value) >= base**power), default=0)
    return base**power, units[power]


BYTES = (1024, ["B", "KiB", "MiB", "GiB", "TiB"])
COUNTS = (1000, ["", "k", "M", "G", "T", "P"])


def _digits(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def size(value: float) -> str:
    unit, name = scaled(value, *BYTES)
    return f"{_digits(value / unit)} {name}"


def duration(ms: float) -> str:
    """Returns a time in ms, s, min or h."""
    for unit_ms, below, name in ((1, 1000, "ms"), (1e3, 120, "s"), (6e4, 120, "min")):
        if ms < below * unit_ms:
            return f"{_digits(ms / unit_ms)} {name}"
    return f"{_digits(ms / 3.6e6)} h"


def _count(value: float) -> str:
    unit, name = scaled(value, *COUNTS)
    return f"{_digits(value / unit)} {name}".strip()


def _cell_text(column: str, value: Any) -> str:
    """Formats a cell. The suffix of the column's name gives its unit."""
    if pd.isna(value):
        return "–"
    if isinstance(value, str) or pd.api.types.is_bool(value):
        return str(value)
    if column.endswith("bytes"):
        return size(value)
    if column.endswith(("flops", "flops_per_s")):
        return _count(value)
    if column.endswith(("share", "explained")):
        return f"{value:.0%}"
    if column.endswith("mfu"):
        return f"{value:.1%}"
    if column.endswith("params"):
        return f"{value:,.0f}"
    return str(value) if pd.api.types.is_integer(value) else _digits(value)


def _heading(column: str) -> str:
    words = column.removesuffix("_bytes").replace("flops_per_s", "FLOP/s").replace("flops", "FLOPs")
    words = words.removesuffix("_ms").replace("_", " ")
    return f"{words} (ms)" if column.endswith("_ms") else words


def table(
    frame: pd.DataFrame,
    varying: Collection[str] = (),
    bars: Collection[str] = (),
    limit: int = 40,
    whole: pd.DataFrame | None = None,
) -> str:
    """Returns a table of at most `limit` rows. `varying` columns are masked, and `bars` columns get bars.

    If `frame` is one page of a longer table, pass that as `whole` to scale the bars.
    In a wide table, a message or a reason goes below its row, to stay on the screen.
    """
    shown, whole = frame.head(limit), frame if whole is None else whole
    columns: list[list[str]] = []
    heads, below = [], [""] * len(shown)
    for name in frame.columns:
        texts = [_cell_text(name, value) for value in shown[name].tolist()]
        is_text = not pd.api.types.is_numeric_dtype(frame[name])
        is_prose = is_text and name in ("message", "reason", "findings")
        long = is_prose or (is_text and max(map(len, texts), default=0) > 20)
        head_style = ' class="text"' if is_text or name in bars else ""
        style = ' class="text long"' if long else head_style
        cells = [escape(" ".join(text.split())) for text in texts]
        if name in bars:
            widths = (shown[name].astype(float) / whole[name].astype(float).max()).fillna(0) * 9
            cells = [f'<i style="width:{w:.2f}em"></i>{cell}' for w, cell in zip(widths, cells, strict=True)]
        mask = _masked if name in varying else str
        if is_prose and name == frame.columns[-1] and len(columns) >= 8:
            start = f'<tr><td class="text long" colspan="{len(columns)}">'
            below = [f"{start}{mask(cell.removeprefix('–'))}</td></tr>" for cell in cells]
        else:
            heads.append(f"<th{head_style}>{escape(_heading(name))}</th>")
            columns.append([f"<td{style}>{mask(cell)}</td>" for cell in cells])
    body = "".join(f"<tr>{''.join(row)}</tr>{text}" for text, *row in zip(below, *columns, strict=True))
    rest = note(f"… and {plural(len(frame) - limit, 'more row')}.") if len(frame) > limit else ""
    head = f"<thead><tr>{''.join(heads)}</tr></thead>"
    return f'<div class="scroll"><table>{head}<tbody>{body}</tbody></table></div>{rest}'


def device_of(meta: Origin) -> str:
    return f"{meta['device']} ({meta['device_name']})"


def origin(meta: Origin) -> str:
    """Returns the device and the versions, in a line."""
    parts = [device_of(meta)]
    parts += [f"{name} {version}" for name, version in meta["versions"].items()]
    if meta["seed"] is not None:
        parts.append(f"seed {meta['seed']}")
    return " · ".join(parts)


class _Captioned(pd.DataFrame):
    """A DataFrame with a caption. Anything derived from it, even by `head`, is a plain DataFrame again."""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        caption = self.attrs["caption"]
        shown = measured_table(self.drop(columns="device", errors="ignore"), bars=["share"], limit=12)
        parts = [paragraph(escape(caption)), shown, measured_note(self.attrs["origin"])]
        return {"text/plain": caption, "text/html": panel(parts)}


def captioned(frame: pd.DataFrame, caption: str, meta: Origin) -> pd.DataFrame:
    """Returns `frame` with a `device` column. A notebook shows it under its caption, with units."""
    shown = _Captioned(frame.assign(device=meta["device"]))
    shown.attrs = {"caption": caption, "origin": origin(meta)}
    return shown
