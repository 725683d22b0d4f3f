"""Grids: expanding axes into points, and finding a point in a table."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from nbpkg.errors import Error

MAX_POINTS = 100_000


def expand(grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns every combination, the last axis changing fastest. A single value is an axis of length one."""
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise Error(f"A grid maps axis names to values, as in {{'size': [1, 2]}}. Got {grid!r:.80}.")
    axes = {name: axis_values(name, values) for name, values in grid.items()}
    if math.prod(map(len, axes.values())) > MAX_POINTS:
        raise Error(f"The grid has more than the limit of {MAX_POINTS:,} points.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def axis_values(name: str, given: Any) -> list[Any]:
    """Returns the distinct values of an axis, with NumPy scalars as Python's."""
    many = isinstance(given, Iterable) and not isinstance(given, str)
    values = itertools.islice(given, MAX_POINTS + 1) if many else [given]
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not plain:
        raise Error(f"The grid's axis {name!r} has no values.")
    check_apart(name, plain)
    return list({repr(value): value for value in plain}.values())


def check_apart(axis: str, values: Iterable[Any]) -> None:
    """Rejects distinct values that a table would merge, such as True and 1, or None and "None"."""
    seen: dict[Any, Any] = {}
    for value in values:
        first = seen.setdefault(cell(value), value)
        if first is not value and not _equivalent(first, value):
            raise Error(
                f"The axis {axis!r} has {first!r:.40} and {value!r:.40}, which a table cannot tell apart. "
                "Give them names, and look the values up from those."
            )


def _equivalent(one: Any, other: Any) -> bool:
    """Returns whether two values that make the same cell mean the same, as "float16" and torch.float16 do."""
    if isinstance(getattr(one, "shape", None), tuple):  # arrays print only their first digits
        return type(one) is type(other) and one.shape == other.shape and bool((one == other).all())
    return repr(one) == repr(other) or any(repr(each).startswith("torch.") for each in (one, other))


def cell(value: Any) -> Any:
    """Returns an axis value as a table holds it: a number, a boolean or text."""
    return value if isinstance(value, int | float | str) else str(value).removeprefix("torch.")


def at(table: pd.DataFrame, point: Mapping[str, Any]) -> pd.Series:
    """Returns a mask of the rows that belong to a grid point."""
    matches = pd.Series(True, table.index)
    for axis, value in point.items():
        matches &= table[axis] == value
    return matches


def point_name(point: Mapping[str, Any]) -> str:
    """Returns a point as text, such as "N=8, dtype=float16"."""
    return ", ".join(f"{axis}={cell(value)}" for axis, value in point.items())
