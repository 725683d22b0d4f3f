"""Saved results: one JSON file each. docs/results.md describes the format."""

import json
import math
import pkgutil
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbpkg.errors import Error, describe
from nbpkg.results.migrations import migrate
from nbpkg.runtime.files import PathLike, as_path, read_text

if TYPE_CHECKING:
    from nbpkg.results.base import Result

FORMAT, VERSION = "nbpkg-result", 2
MAX_BYTES = 512 * 2**20
# These modules import no torch, so a result opens wherever pandas does.
_KINDS = {
    "profile": "nbpkg.profiling.result:Profile",
    "operators": "nbpkg.profiling.operators:Operators",
    "precision": "nbpkg.numerics.result:Precision",
    "plan": "nbpkg.planning.result:Plan",
    "sweep": "nbpkg.kernels.result:Sweep",
    "audit": "nbpkg.optimizer.result:Audit",
}
_DTYPES = {"int64", "Int64", "float64", "bool", "boolean", "str", "object"}


def dumps(kind: str, tables: dict[str, pd.DataFrame], meta: dict[str, Any]) -> str:
    saved = {name: [_column(table[each]) for each in table] for name, table in tables.items()}
    document = {"format": FORMAT, "format_version": VERSION, "kind": kind, "meta": meta, "tables": saved}
    try:
        return json.dumps(document, allow_nan=False, ensure_ascii=False) + "\n"
    except (TypeError, ValueError) as error:
        raise Error(f"This result holds something that JSON cannot: {error}.") from error


def _column(series: pd.Series) -> dict[str, Any]:
    if str(series.dtype) not in _DTYPES:
        raise Error(f"The column {series.name!r} is of type {series.dtype}. Use one of {sorted(_DTYPES)}.")
    values = [None if pd.isna(value) else value for value in series.tolist()]
    if series.dtype == "float64":  # JSON has no infinity
        values = [str(value) if value and math.isinf(value) else value for value in values]
    return {"name": series.name, "dtype": str(series.dtype), "values": values}


def load(path: PathLike) -> "Result":
    """Opens a result that `.save` wrote. It needs no device, and runs nothing that the file holds.

    A `.csv` file is read as the `kernel_details.csv` of Ascend's profiler.
    """
    if as_path(path).suffix.lower() == ".csv":
        return pkgutil.resolve_name("nbpkg.profiling.kernel_details:load_operators")(path)
    text = read_text(path, MAX_BYTES)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        ours = FORMAT in text[:100]
        raise Error(
            f"{path} is {'cut short or damaged' if ours else 'not an nbpkg result'}: {error}."
        ) from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise Error(f"{path} is not an nbpkg result: it is JSON of some other kind.")
    version, kind = document.get("format_version"), document.get("kind")
    if isinstance(version, int) and (version > VERSION or (isinstance(kind, str) and kind not in _KINDS)):
        raise Error(f"{path} was saved by a newer nbpkg (a {kind}, format version {version}). Upgrade nbpkg.")
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"format_version is {version!r}")
        migrate(document)
        tables = {name: _table(columns) for name, columns in document["tables"].items()}
        result: Result = pkgutil.resolve_name(_KINDS[str(kind)])(tables, document["meta"])
        for name, columns in result._columns.items():  # a missing part is better found now than at first use
            tables[name][list(columns)]
        result._repr_html_()
    except Exception as error:
        raise Error(f"{path} is damaged: {describe(error)}.") from error
    return result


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
