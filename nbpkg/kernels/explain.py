"""Find the axis values that the failing cases of a sweep have in common."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from nbpkg.kernels.columns import UNJUDGED
from nbpkg.results.tables import varied

_TILES = (8, 16, 4, 32, 2, 64, 128, 256)  # when several fit, the likeliest comes first
_MIN_GAIN = 0.1  # a further condition must rule out this share of the passes that remain
_MAX_CHANCE = 0.01  # and, unless it rules out all of them, must be unlikely to fit by chance
_PRODUCT_PENALTY = 1.05  # a product of sizes must fit somewhat better than a single axis to be preferred


class _Condition(NamedTuple):
    text: str
    holds: np.ndarray  # for each case that ran


def failure_pattern(table: pd.DataFrame, axes: list[str]) -> str:
    """Returns a sentence that is true of every failure, and of as few passes as three conditions allow."""
    ran = table[~table.status.isin(UNJUDGED)]
    failed = (ran.status != "pass").to_numpy()
    if not failed.any():
        return ""
    if failed.all():
        return "Every case that was judged fails."
    conditions = [each for each in _conditions(ran, axes, failed) if each.holds[failed].all()]
    chosen: list[str] = []
    inside = np.ones(len(ran), bool)

    def breadth(condition: _Condition) -> float:
        count = (inside & condition.holds).sum()
        return count * _PRODUCT_PENALTY if "×" in condition.text else count

    while conditions and len(chosen) < 3 and (passes := (inside & ~failed).sum()):
        text, holds = min(conditions, key=breadth)
        passes_left = (inside & holds & ~failed).sum()
        chance = ((inside & holds).sum() / inside.sum()) ** failed.sum()
        gains_little = passes_left > (1 - _MIN_GAIN) * passes
        may_be_chance = chosen and passes_left and chance > _MAX_CHANCE
        if gains_little or may_be_chance:
            break
        chosen.append(text)
        inside &= holds
    if not chosen:
        return "No one value or range of an axis is common to the failures."
    where = " and ".join(chosen)
    if failed[inside].all():
        return f"Fails only where {where} (every such case fails)."
    return f"Fails only where {where} ({failed.sum()} of {inside.sum()} such cases)."


def _conditions(ran: pd.DataFrame, axes: list[str], failed: np.ndarray) -> Iterator[_Condition]:
    axes = varied(ran, axes)
    sizes = [axis for axis in axes if pd.api.types.is_integer_dtype(ran[axis])]
    for axis in axes:
        column = ran[axis].to_numpy()
        failing = ran[axis][failed].unique()
        others = ran[axis][~ran[axis].isin(column[failed])].unique()
        if axis in sizes:
            yield from _of_size(axis, column, failed)
        if len(failing) == 1 or (axis not in sizes and len(failing) <= len(others) + 1):
            yield _Condition(f"{axis} is {' or '.join(map(str, failing))}", np.isin(column, failing))
        elif axis not in sizes and len(others):
            yield _Condition(f"{axis} is not {' or '.join(map(str, others))}", np.isin(column, failing))
    for count in (2, 3):
        for group in itertools.combinations(sizes, count):
            yield from _of_size(" × ".join(group), ran[list(group)].prod(axis=1).to_numpy(), failed)


def _of_size(name: str, column: np.ndarray, failed: np.ndarray) -> Iterator[_Condition]:
    low, high = column[failed].min(), column[failed].max()
    if low == high and "×" not in name:
        yield _Condition(f"{name} is {low}", column == low)
    yield _Condition(f"{name} is at least {low}", column >= low)
    for tile in _TILES:
        yield _Condition(f"{name} is not a multiple of {tile}", column % tile != 0)
    yield _Condition(f"{name} is at most {high}", column <= high)
