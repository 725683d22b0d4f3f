"""Reads torch_npu's `kernel_details.csv` and msprof's `op_summary_*.csv`, also after a spreadsheet saved them."""

import csv
import io
import re
import warnings

import pandas as pd

from nbpkg.errors import Error
from nbpkg.profiling.columns import OPERATOR_COLUMNS, OperatorsMeta
from nbpkg.profiling.operators import Operators, duplicates, split_time, summed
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
    is_duplicate = duplicates(kernels)
    meta = OperatorsMeta(
        device="npu",
        device_name="as recorded by Ascend's profiler",
        seed=None,
        versions={"nbpkg": __version__},
        subject=as_path(path).name,
        trace=split_time(kernels, is_duplicate),
    )
    return Operators({"table": summed(kernels[~is_duplicate])[list(OPERATOR_COLUMNS)]}, meta)


def read_kernels(path: PathLike) -> pd.DataFrame:
    """Returns a row for each kernel that ran, and one for each collective."""
    kernels = _read_rows(path)
    return kernels[~duplicates(kernels)].drop(columns=["name", "device"])


def _read_rows(path: PathLike) -> pd.DataFrame:
    text = read_text(path, _MAX_BYTES)
    skipped, separator, names = _find_header(text[: 2**16], path)
    wanted = {index: _HEADINGS[name] for index, name in enumerate(names) if name in _HEADINGS}
    if len(set(wanted.values())) < len(wanted):
        raise Error(f"{path} has two columns of the same name.")
    truncated, lacks_newline = _truncated_line(text, separator, wanted), not text.endswith("\n")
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
        raise Error(f"{path} is truncated or damaged: {error}") from error
    rows.columns = list(wanted.values())
    # A kernel has a name, a type and a core, even if that is "N/A". A spreadsheet's total has one label at most.
    is_unlabelled = (rows.filter(["name", "operator", "core"]) != "").sum(axis=1) <= 1
    rows = rows.assign(**{name: "" for name in ("operator", "core", "device", "start") if name not in rows})
    for name in rows.columns.difference(["start", "duration"]):
        cleaned = {value: value.strip().strip('"').replace("N/A", "") for value in rows[name].unique()}
        rows[name] = rows[name].map(cleaned).astype(str)
    rows["operator"] = rows.operator.where(rows.operator != "", rows.name)
    rows = rows[(rows.operator != "") | (rows.duration.str.strip() != "")]
    maybe_headers = rows.duration[rows.name.str.lower().isin(["name", "op name"])]  # of concatenated files
    rows = rows.drop(
        [row for row, text in maybe_headers.items() if _HEADINGS.get(_normalized(text)) == "duration"]
    )
    has_start = rows.start.str.contains(r"\d")
    rows = rows[has_start | ~is_unlabelled[rows.index]] if has_start.any() else rows
    if truncated and (lacks_newline or truncated - skipped - 2 in rows.index):
        raise Error(
            f"Line {truncated} of {path} seems truncated. Copy the file again, or end or delete that line."
        )
    durations = _parse_numbers(rows.duration, separator)
    totals = _total_rows(rows, durations, is_unlabelled[rows.index], path)
    rows, durations = rows[~totals], durations[~totals]
    if rows.empty:
        raise Error(f"{path} has a header, and no kernels.")
    if len(wrong := rows.index[~durations.between(0, 1e15)]):
        raise Error(
            f"Line {wrong[0] + skipped + 2} of {path} has the duration {rows.duration[wrong[0]]!r:.40}, "
            "which is not a number of microseconds."
        )
    return rows.drop(columns="duration").assign(
        start=_start_times(rows.start, separator), time_ms=durations / 1e3
    )


def _truncated_line(text: str, separator: str, wanted: dict[int, str]) -> int | None:
    """Returns the last line's number if it has fewer cells than those above, or may end within one that is read."""
    *above, last = csv.reader(text[-(2**16) :].rstrip("\n").split("\n")[-3:], delimiter=separator)
    is_open = len(last) - 1 in wanted and not text.endswith(("\n", '"', "N/A"))
    is_truncated = above and (is_open or len(last) < min(map(len, above)))
    return text.rstrip("\n").count("\n") + 1 if is_truncated else None


def _total_rows(
    rows: pd.DataFrame, durations: pd.Series, is_unlabelled: pd.Series, path: PathLike
) -> pd.Series:
    """Returns which rows are a spreadsheet's totals, in any language. If names are all it has, it does not guess."""
    totals = is_unlabelled & rows.operator.str.lower().isin(_TOTALS)
    if not is_unlabelled.all():
        for total in durations[~is_unlabelled].agg(["sum", "mean"]):
            totals |= is_unlabelled & durations.between(0.999 * total, 1.001 * total)
        return totals
    rest = durations[~totals]
    is_sum = ((2 * rest - rest.cumsum()).abs() < 1e-4 * rest) & ~rows.name[~totals].duplicated(keep=False)
    if len(sums := is_sum[lambda each: each].index.intersection(rest.index[2:][-5:])):
        raise Error(
            f"The row {rows.name[sums[0]]!r:.40} of {path} is the sum of those above. Delete the totals."
        )
    return totals


def _start_times(texts: pd.Series, separator: str) -> pd.Series:
    """Returns microseconds since the first kernel, or NaN throughout if any start is missing or rounded."""
    unknown = pd.Series(float("nan"), texts.index)
    texts = texts.str.strip()
    try:
        starts = _parse_numbers(texts, separator).astype(float)
    except Error:
        return unknown
    # A spreadsheet writes 1.735E+15, or at best 15 digits, which is to ten microseconds.
    is_rounded = texts.head(100).str.contains(r"^\d[.,]?\d{0,13}[eE]").any() or (
        starts.min() >= 1e15 and (starts % 10 == 0).all()
    )
    return unknown if is_rounded or not starts.between(0, 1e17).all() else starts - starts.min()


def _normalized(heading: str) -> str:
    return re.sub(r"[^a-z]", "", heading.lower().replace("µ", "u").replace("μ", "u"))


def _find_header(head: str, path: PathLike) -> tuple[int, str, list[str]]:
    """Returns the header's line, which may be below a title, its separator, and the columns' names."""
    for number, line in enumerate(head.split("\n")[:30]):
        for separator in ",;\t|":
            names = [_normalized(name) for name in next(csv.reader([line], delimiter=separator), [])]
            if {"name", "duration"} <= {_HEADINGS.get(name) for name in names}:
                return number, separator, names
    raise Error(
        f"{path} is not an nbpkg result, a kernel_details.csv or an op_summary: it has no header with "
        "`Name` and `Duration(us)`, or with `Op Name` and `Task Duration(us)`. "
        "What `.to_csv` writes is for spreadsheets: use `.save` for a file that opens again."
    )


def _parse_numbers(texts: pd.Series, separator: str) -> pd.Series:
    """Returns the numbers, with NaN for other text. One decimal mark holds for the whole column."""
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
