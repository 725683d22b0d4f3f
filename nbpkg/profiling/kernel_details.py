"""torch_npu's `kernel_details.csv` and msprof's `op_summary_*.csv`, also as a spreadsheet saves them."""

import csv
import io
import re
import warnings

import pandas as pd

from nbpkg.errors import Error
from nbpkg.profiling.columns import OPERATOR_COLUMNS, OperatorsMeta
from nbpkg.profiling.operators import Operators, summed
from nbpkg.profiling.trace_time import divide_time, repeats
from nbpkg.runtime.files import PathLike, as_path, read_text
from nbpkg.version import __version__

_MAX_BYTES = 2 * 2**30
_COLUMNS = {
    "name": "name",
    "type": "operator",
    "acceleratorcore": "core",
    "inputshapes": "shapes",
    "starttimeus": "start",
    "durationus": "duration",
}
_MSPROF_COLUMNS = {
    "opname": "name",
    "optype": "operator",
    "tasktype": "core",
    "taskstarttimeus": "start",
    "taskdurationus": "duration",
}
_HEADINGS = _COLUMNS | _MSPROF_COLUMNS | {"deviceid": "device"}
_TOTALS = ["", "total", "sum", "grand total", "average", "mean", "合计", "总计", "求和", "平均值"]


def load_operators(path: PathLike) -> Operators:
    kernels = _read_rows(path)
    repeated = repeats(kernels)
    meta = OperatorsMeta(
        device="npu",
        device_name="as recorded by Ascend's profiler",
        seed=None,
        versions={"nbpkg": __version__},
        subject=as_path(path).name,
        trace=divide_time(kernels, repeated),
    )
    return Operators({"table": summed(kernels[~repeated])[list(OPERATOR_COLUMNS)]}, meta)


def read_kernels(path: PathLike) -> pd.DataFrame:
    """Returns a row for each kernel that ran, and one for each collective."""
    kernels = _read_rows(path)
    return kernels[~repeats(kernels)].drop(columns=["name", "device"])


def _read_rows(path: PathLike) -> pd.DataFrame:
    text = read_text(path, _MAX_BYTES)
    skipped, separator, names = _header(text[: 2**16], path)
    wanted = {index: _HEADINGS[name] for index, name in enumerate(names) if name in _HEADINGS}
    if len(set(wanted.values())) < len(wanted):
        raise Error(f"{path} has two columns of the same name.")
    cut_line, is_unended = _cut_line(text, separator, wanted), not text.endswith("\n")
    source = io.BytesIO(text.encode())
    del text
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
            rows = pd.read_csv(
                source, sep=separator, skiprows=skipped, usecols=list(wanted), index_col=False, **options
            )
    except ValueError as error:
        raise Error(f"{path} is cut short or damaged: {error}") from error
    rows.columns = list(wanted.values())
    # A kernel has a name, a type and a core, even if that is "N/A". A spreadsheet's total has one label at most.
    is_bare = (rows.filter(["name", "operator", "core"]) != "").sum(axis=1) <= 1
    rows = rows.assign(**{name: "" for name in ("core", "device", "start") if name not in rows})
    for name in rows.columns.difference(["start", "duration"]):
        cleaned = {value: value.strip().strip('"').replace("N/A", "") for value in rows[name].unique()}
        rows[name] = rows[name].map(cleaned).astype(str)
    rows["operator"] = (
        rows.operator.where(rows.operator != "", rows.name) if "operator" in rows else rows.name
    )
    rows = rows[(rows.operator != "") | (rows.duration.str.strip() != "")]
    maybe_headers = rows.duration[rows.name.str.lower().isin(["name", "op name"])]  # of files joined together
    rows = rows.drop(
        [row for row, text in maybe_headers.items() if _HEADINGS.get(_plain(text)) == "duration"]
    )
    has_start = rows.start.str.contains(r"\d")
    rows = rows[has_start | ~is_bare[rows.index]] if has_start.any() else rows
    if cut_line and (is_unended or cut_line - skipped - 2 in rows.index):
        raise Error(
            f"Line {cut_line} of {path} seems cut short. Copy the file again, or end or delete that line."
        )
    durations = _numbers(rows.duration, separator)
    totals = _totals(rows, durations, is_bare[rows.index], path)
    rows, durations = rows[~totals], durations[~totals]
    if rows.empty:
        raise Error(f"{path} has a header, and no kernels.")
    if len(wrong := rows.index[~durations.between(0, 1e15)]):
        raise Error(
            f"Line {wrong[0] + skipped + 2} of {path} has the duration {rows.duration[wrong[0]]!r:.40}, "
            "which is not a number of microseconds."
        )
    return rows.drop(columns="duration").assign(start=_starts(rows.start, separator), time_ms=durations / 1e3)


def _cut_line(text: str, separator: str, wanted: dict[int, str]) -> int | None:
    """Returns the last line's number if it has fewer cells than those above, or may end within one that is read."""
    *above, last = csv.reader(text[-(2**16) :].rstrip("\n").split("\n")[-3:], delimiter=separator)
    is_open = len(last) - 1 in wanted and not text.endswith(("\n", '"', "N/A"))
    is_cut = above and (is_open or len(last) < min(map(len, above)))
    return text.rstrip("\n").count("\n") + 1 if is_cut else None


def _totals(rows: pd.DataFrame, durations: pd.Series, is_bare: pd.Series, path: PathLike) -> pd.Series:
    """Returns which rows sum up the others, in any language. With only names to go by, it refuses to guess."""
    totals = is_bare & rows.operator.str.lower().isin(_TOTALS)
    if not is_bare.all():
        for figure in durations[~is_bare].agg(["sum", "mean"]):
            totals |= is_bare & durations.between(0.999 * figure, 1.001 * figure)
        return totals
    rest = durations[~totals]
    is_sum = ((2 * rest - rest.cumsum()).abs() < 1e-4 * rest) & ~rows.name[~totals].duplicated(keep=False)
    if len(sums := is_sum[lambda each: each].index.intersection(rest.index[2:][-5:])):
        raise Error(
            f"The row {rows.name[sums[0]]!r:.40} of {path} is the sum of those above. Delete the totals."
        )
    return totals


def _starts(texts: pd.Series, separator: str) -> pd.Series:
    """Returns microseconds since the first kernel, or NaN throughout if any start is missing or rounded."""
    unknown = pd.Series(float("nan"), texts.index)
    texts = texts.str.strip()
    try:
        starts = _numbers(texts, separator).astype(float)
    except Error:
        return unknown
    # A spreadsheet writes 1.735E+15, or at best 15 digits, which is to ten microseconds.
    is_rounded = texts.head(100).str.contains(r"^\d[.,]?\d{0,13}[eE]").any() or (
        starts.min() >= 1e15 and (starts % 10 == 0).all()
    )
    return unknown if is_rounded or not starts.between(0, 1e17).all() else starts - starts.min()


def _plain(heading: str) -> str:
    return re.sub(r"[^a-z]", "", heading.lower().replace("µ", "u").replace("μ", "u"))


def _header(opening: str, path: PathLike) -> tuple[int, str, list[str]]:
    """Returns the header's line, which may lie below a title, its separator, and the columns' names."""
    for number, line in enumerate(opening.split("\n")[:30]):
        for separator in ",;\t|":
            names = [_plain(name) for name in next(csv.reader([line], delimiter=separator), [])]
            if {"name", "duration"} <= {_HEADINGS.get(name) for name in names}:
                return number, separator, names
    raise Error(
        f"{path} is not an nbpkg result, a kernel_details.csv or an op_summary: it has no header with "
        "`Name` and `Duration(us)`, or with `Op Name` and `Task Duration(us)`. "
        "What `.to_csv` writes is for spreadsheets: use `.save` for a file that opens again."
    )


def _numbers(texts: pd.Series, separator: str) -> pd.Series:
    """Returns the numbers, with NaN where a text is none. One decimal mark holds for the whole column."""
    plain = pd.to_numeric(texts, errors="coerce")
    if plain.notna().all():
        return plain
    texts = texts.str.replace(r"[\s\xa0\u202f'’]", "", regex=True)
    fits = {
        mark: texts.str.fullmatch(rf"(\d*|[1-9]\d{{0,2}}(\{group}\d{{3}})+)(\{mark}\d*)?([eE][-+]?\d+)?")
        for mark, group in (".,", ",.")
    }
    if texts.str.contains(",").any() and fits["."].all() and fits[","].all() and separator == "\t":
        example = texts[texts.str.contains(",")].iloc[0]
        raise Error(
            f"The duration {example!r} may have a decimal comma or a thousands separator. Save it with neither."
        )
    # Where both fit, the separator tells: a spreadsheet uses semicolons where commas are decimal.
    mark = max(",." if separator == ";" else ".,", key=lambda mark: fits[mark].sum())
    cleaned = texts.str.replace(".,".replace(mark, ""), "").str.replace(mark, ".")
    return pd.to_numeric(cleaned.where(fits[mark]), errors="coerce")
