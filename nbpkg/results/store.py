"""Read and write saved results, one JSON file each. docs/development.md describes the format."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from nbpkg.errors import Error
from nbpkg.results.sharing import redact, redact_label
from nbpkg.runtime.files import PathLike, as_path, check_output, damage_in, read_prefix, read_text

FORMAT, VERSION = "nbpkg-result", 4
JOURNAL_OPENING = '{"format": "nbpkg-unfinished-sweep", "meta": '
_KIND = re.compile(rb'\W*"format":\s*"nbpkg-result",\s*"format_version":\s*\d+,\s*"kind":\s*"(\w+)"')
MAX_BYTES = 512 * 2**20
_DTYPES = {"int64", "Int64", "float64", "bool", "boolean", "str", "object"}


def dumps(
    kind: str, tables: dict[str, pd.DataFrame], meta: Mapping[str, Any], keys: Collection[str] = ()
) -> str:
    """Returns the text of a result's file. `keys` are the columns that identify a row."""
    saved = {
        name: [_column(each) for _, each in redacted(table, keys).items()] for name, table in tables.items()
    }
    document = {
        "format": FORMAT,
        "format_version": VERSION,
        "kind": kind,
        "meta": redact(meta),
        "tables": saved,
    }
    try:
        return json.dumps(document, allow_nan=False, ensure_ascii=False) + "\n"
    except (TypeError, ValueError) as error:
        raise Error(f"This result holds something that JSON cannot: {error}.") from error


def redacted(table: pd.DataFrame, keys: Collection[str]) -> pd.DataFrame:
    """Returns a copy without paths and credentials, in which distinct keys stay distinct."""
    table = table.copy()
    for name, column in list(table.items()):
        if str(column.dtype) in ("str", "object"):
            values = map(redact_label if name in keys else redact, column)
            table[name] = pd.Series(values, table.index, column.dtype)
    return table


def _column(series: pd.Series) -> dict[str, Any]:
    if str(series.dtype) not in _DTYPES:
        raise Error(f"The column {series.name!r} is of type {series.dtype}. Use one of {sorted(_DTYPES)}.")
    values = [None if pd.isna(value) else value for value in series.tolist()]
    if series.dtype == "float64":  # JSON has no infinity
        values = [str(value) if value and math.isinf(value) else value for value in values]
    return {"name": series.name, "dtype": str(series.dtype), "values": values}


class Saved(NamedTuple):
    """The content of a file."""

    kind: str
    version: int
    tables: dict[str, pd.DataFrame]
    meta: dict[str, Any]


def kind_in(path: PathLike) -> str | None:
    """Returns the kind of the result that a file holds, finished or not, if it holds one."""
    start = read_prefix(path, 200)
    if start.startswith(JOURNAL_OPENING.encode()):
        return "sweep"
    return found[1].decode() if (found := _KIND.match(start)) else None


def check_target(path: PathLike, kind: str, overwrite: bool, inputs: Iterable[PathLike | None] = ()) -> None:
    """Raises unless a result of this kind may be written to `path`."""
    check_output(path, lambda file: kind_in(file) == kind, inputs=inputs, overwrite=overwrite)


def unfinished_path(path: PathLike) -> Path:
    """Returns where to save an unfinished result: at `path`, or beside it if that holds a finished one."""
    target = as_path(path)
    with suppress(Error, ValueError, LookupError):
        is_result = _KIND.match(read_prefix(target, 200))  # and not a journal
        if is_result and not json.loads(read_text(target, MAX_BYTES))["meta"].get("interrupted"):
            return unfinished_path(target.with_suffix(f".unfinished{target.suffix}"))
    return target


def read(path: PathLike) -> Saved:
    """Returns a file's content as it was saved, before any migration."""
    text = read_text(path, MAX_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = "cut short or damaged" if FORMAT in text[:100] else "not an nbpkg result"
        raise Error(f"{path} is {problem}: {error}.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Error(f"{path} is not an nbpkg result: it is JSON of some other kind.")
    version, kind = document.get("format_version"), document.get("kind")
    if isinstance(version, int) and version > VERSION:
        raise Error(f"{path} was saved by a newer nbpkg (a {kind}, format version {version}). Upgrade nbpkg.")
    with damage_in(path):
        if type(version) is not int or version < 1 or not isinstance(kind, str):
            raise ValueError(f"format_version is {version!r}, and kind is {kind!r}")
        tables = {name: _table(columns) for name, columns in document["tables"].items()}
        return Saved(kind, version, tables, dict(document["meta"]))


def _table(columns: list[dict[str, Any]]) -> pd.DataFrame:
    if len({len(column["values"]) for column in columns}) > 1:
        raise ValueError("a table's columns differ in length")
    series = {}
    for column in columns:
        if column["dtype"] not in _DTYPES:
            raise ValueError(f"unknown column type {column['dtype']!r}")
        values = pd.Series(column["values"], dtype=object)
        typed = values.astype(column["dtype"])
        # Before pandas 3, "str" turns a missing value into the text "None".
        series[column["name"]] = typed.mask(values.isna()) if column["dtype"] == "str" else typed
    return pd.DataFrame(series)
