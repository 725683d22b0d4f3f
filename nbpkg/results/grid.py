"""From axes to the points that they span."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nbpkg.errors import Error

MAX_POINTS = 100_000


def expand(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns every combination, the last axis changing fastest. A lone value is an axis of one."""
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise Error(f"A grid maps axis names to values, as in {{'size': [1, 2]}}. Got {grid!r:.80}.")
    axes = {name: axis_values(name, values) for name, values in grid.items()}
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise Error(f"The grid has more than the limit of {MAX_POINTS:,} points.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def axis_values(name: str, given: Any) -> list[Any]:
    many = isinstance(given, Iterable) and not isinstance(given, str)
    values = itertools.islice(given, MAX_POINTS + 1) if many else [given]
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not plain:
        raise Error(f"The grid's axis {name!r} has no values.")
    return list({repr(value): value for value in plain}.values())


def cell(value: Any) -> Any:
    """Returns an axis value as a table holds it: a number, a truth value or text."""
    return value if isinstance(value, int | float | str) else str(value).removeprefix("torch.")


def at(table: pd.DataFrame, point: Mapping[str, Any]) -> pd.Series:
    """Returns which rows of a table belong to a grid point."""
    matches = pd.Series(True, table.index)
    for axis, value in point.items():
        matches &= table[axis] == value
    return matches
