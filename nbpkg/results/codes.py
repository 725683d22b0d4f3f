"""Codes beside a table's rows. They say what a row's message says, in a form that a verdict can rely on."""

from collections.abc import Iterable

import pandas as pd

CODE_COLUMNS = {"row": "int64", "code": "str"}


def codes_table(rows: Iterable[Iterable[str]]) -> pd.DataFrame:
    """Returns a line for each code of each row."""
    pairs = [(number, code) for number, row in enumerate(rows) for code in row]
    return pd.DataFrame(pairs, columns=list(CODE_COLUMNS)).astype(CODE_COLUMNS)


def having(table: pd.DataFrame, codes: pd.DataFrame, *wanted: str) -> pd.Series:
    """Returns which rows have any of the codes."""
    return pd.Series(table.index.isin(codes.row[codes.code.isin(wanted)]), table.index)
