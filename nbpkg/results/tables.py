"""Typed tables. A table's columns are declared once, as the TypedDict of its rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, get_origin, get_type_hints

import numpy as np
import pandas as pd

Columns = dict[str, str]  # the pandas dtype of each column
CODE_COLUMNS = {"row": "int64", "code": "str"}
_DTYPES = {int: "int64", bool: "bool", float: "float64", str: "str"}
NULLABLE = {"int64": "Int64", "bool": "boolean"}


def columns_of(row_type: type, *, nullable: bool = True) -> Columns:
    """Returns the columns that a row type declares. Integers and booleans may be missing only if `nullable`."""
    hints = get_type_hints(row_type)
    columns = {name: "str" if get_origin(kind) is Literal else _DTYPES[kind] for name, kind in hints.items()}
    return {name: NULLABLE.get(dtype, dtype) for name, dtype in columns.items()} if nullable else columns


def typed_table(
    rows: Sequence[Mapping[str, Any]], columns: Columns, axes: Sequence[str] = ()
) -> pd.DataFrame:
    """Returns a table of the axes and then the columns, whose dtypes do not depend on which values are missing."""
    series = {axis: pd.Series([row[axis] for row in rows]) for axis in axes}
    for name, dtype in columns.items():
        series[name] = pd.Series([row.get(name, "" if dtype == "str" else None) for row in rows], dtype=dtype)
    return pd.DataFrame(series)


def codes_table(codes_by_row: Iterable[Iterable[str]]) -> pd.DataFrame:
    """Returns a `codes` table, with a line for each code of each row. Verdicts read it in place of messages."""
    pairs = [(row, code) for row, codes in enumerate(codes_by_row) for code in codes]
    return pd.DataFrame(pairs, columns=list(CODE_COLUMNS)).astype(CODE_COLUMNS)


def has_code(table: pd.DataFrame, codes: pd.DataFrame, code: str) -> pd.Series:
    """Returns a mask of the rows that have a code."""
    return pd.Series(table.index.isin(codes.row[codes.code == code]), table.index)


def varied(table: pd.DataFrame, columns: Iterable[str]) -> list[str]:
    """Returns those of the columns that have more than one value."""
    return [column for column in columns if table[column].nunique() > 1]


def timing_noise(median: Any, summed_iqrs: Any, least_share: float = 0.05) -> Any:
    """Returns by how much another median must differ from `median` to count as faster or slower."""
    return np.maximum(summed_iqrs, least_share * median)
