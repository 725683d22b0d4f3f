"""What the failing cases have in common."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

_TILES = (8, 16, 4, 32, 2, 64, 128, 256)  # when several fit, the likeliest comes first
_MIN_GAIN = 0.1  # a further condition must rule out this share of the passes that remain
_MAX_CHANCE = 0.01  # and, unless it rules out all of them, must be unlikely to fit by luck


def common_ground(table: pd.DataFrame, axes: list[str]) -> str:
    """A sentence that is true of every failure, and of as few passes as three conditions allow."""
    ran = table[table.status != "unsupported"]
    failed = (ran.status != "pass").to_numpy()
    if not failed.any():
        return ""
    if failed.all():
        return "Every case that ran fails."
    conditions = [(text, holds) for text, holds in _conditions(ran, axes, failed) if holds[failed].all()]
    chosen: list[str] = []
    inside = np.ones(len(ran), bool)
    while conditions and len(chosen) < 3 and (passes := (inside & ~failed).sum()):
        text, holds = min(
            conditions, key=lambda each: (inside & each[1]).sum() * (1.05 if "×" in each[0] else 1)
        )
        left = (inside & holds & ~failed).sum()
        chance = ((inside & holds).sum() / inside.sum()) ** failed.sum()
        if left > (1 - _MIN_GAIN) * passes or (chosen and left and chance > _MAX_CHANCE):
            break
        chosen.append(text)
        inside &= holds
    if not chosen:
        return "No one value or range of an axis is common to the failures."
    share = (
        "every such case fails" if failed[inside].all() else f"{failed.sum()} of {inside.sum()} such cases"
    )
    return f"Fails only where {' and '.join(chosen)} ({share})."


def _conditions(ran: pd.DataFrame, axes: list[str], failed: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    varied = [axis for axis in axes if ran[axis].nunique() > 1]
    sizes = [axis for axis in varied if pd.api.types.is_integer_dtype(ran[axis])]
    for axis in varied:
        column = ran[axis].to_numpy()
        seen, others = ran[axis][failed].unique(), ran[axis][~ran[axis].isin(column[failed])].unique()
        if axis in sizes:
            yield from _of_size(axis, column, failed)
        if len(seen) == 1 or (axis not in sizes and len(seen) <= len(others) + 1):
            yield f"{axis} is {' or '.join(map(str, seen))}", np.isin(column, seen)
        elif axis not in sizes and len(others):
            yield f"{axis} is not {' or '.join(map(str, others))}", np.isin(column, seen)
    for group in itertools.chain(*(itertools.combinations(sizes, count) for count in (2, 3))):
        yield from _of_size(" × ".join(group), ran[list(group)].prod(axis=1).to_numpy(), failed)


def _of_size(name: str, column: np.ndarray, failed: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    low, high = column[failed].min(), column[failed].max()
    if low == high and "×" not in name:
        yield f"{name} is {low}", column == low
    yield f"{name} is at least {low}", column >= low
    for tile in _TILES:
        yield f"{name} is not a multiple of {tile}", column % tile != 0
    yield f"{name} is at most {high}", column <= high
