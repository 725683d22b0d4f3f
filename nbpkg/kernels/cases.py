"""Expands a grid into the cases of a sweep."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from nbpkg.errors import Error, suggest
from nbpkg.kernels.columns import COLUMNS
from nbpkg.kernels.inputs import HUGE_STRIDE, LAYOUTS
from nbpkg.kernels.kernel import Kernel
from nbpkg.results.grid import axis_values, cell, check_apart, expand
from nbpkg.results.sharing import redact_label
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name

Case = dict[str, Any]  # a value for each axis; the axes differ from kernel to kernel
Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]
_COMMON = {
    "dtype": ["float32", "float16", "bfloat16", "float64"],
    "direction": ["forward", "backward"],
    "layout": list(LAYOUTS),
    "grad_layout": [*LAYOUTS, "expanded"],
}
_LAYOUT_AXES = ("layout", "grad_layout")
_RANDOM_CASES = 160


def axes_of(kernel: Kernel) -> dict[str, list[Any]]:
    """Returns the values of each axis: the kernel's own, and then those that every kernel has."""
    if taken := [axis for axis in kernel.axes if axis in COLUMNS]:
        raise Error(f"Kernel {kernel.name!r}: the axis {taken[0]!r} has the name of a result column.")
    common = {axis: values for axis, values in _COMMON.items() if axis not in kernel.axes}
    axes = {**kernel.axes, **common}
    if "direction" not in kernel.axes:
        axes["direction"] = list(kernel.directions)
    return {
        axis: [_normalized(axis, value) for value in axis_values(axis, values)]
        for axis, values in axes.items()
    }


def _normalized(axis: str, value: Any) -> Any:
    return dtype_name(value) if axis.endswith("dtype") else value


def cases_of(kernel: Kernel, grid: Grid | None) -> list[Case]:
    """Returns each case of a grid once, with a value for every axis."""
    axes = axes_of(kernel)
    # A value that only a corner uses is left out of the random cases, but may be requested.
    rare = [point for corner in kernel.corners for point in expand(corner)]
    known = {axis: values + [point[axis] for point in rare if axis in point] for axis, values in axes.items()}
    grids: Sequence[Any]  # `expand` rejects anything that is not a grid
    if grid is None:
        grids = _acceptance_grids(kernel, axes)
    elif isinstance(grid, list | tuple):
        grids = grid
    else:
        grids = [grid]
    cases = [_with_defaults(point, known) for each in grids for point in expand(each)]
    for axis in axes:
        check_apart(axis, (case[axis] for case in cases))
    return list({identity(case): case for case in cases}.values())


def case_cells(case: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a case's values as a table stores them."""
    return {axis: cell(value) for axis, value in case.items()}


def identity(case: Mapping[str, Any]) -> str:
    """Returns a key that is the same for a case and for its row in a table, where 1 may have become 1.0."""
    return repr(sorted((axis, float(v) if isinstance(v, int) else v) for axis, v in case_cells(case).items()))


def case_at(kernel: Kernel, point: Mapping[str, Any]) -> Case:
    """Returns the case for a table's row, with the kernel's original axis values in place of their text."""
    axes, grid = axes_of(kernel), {}
    for axis, value in point.items():
        originals = {cell(original): original for original in axes.get(axis, [])}
        originals |= {redact_label(key): each for key, each in originals.items()}  # as a saved table has them
        grid[axis] = [originals.get(cell(value), value)]
    (case,) = cases_of(kernel, grid)
    return case


def _with_defaults(point: Case, axes: dict[str, list[Any]]) -> Case:
    case = {axis: values[0] for axis, values in axes.items()}
    for axis, given in point.items():
        if axis not in axes:
            raise Error(f"There is no axis {axis!r}. {suggest(axis, axes)}")
        value = case[axis] = _normalized(axis, given)
        known = FLOAT_TYPES if axis == "dtype" else _COMMON.get(axis, axes[axis])
        known = [*known, HUGE_STRIDE] if axis in _LAYOUT_AXES else known
        if all(isinstance(each, str) for each in known) and value not in list(known):
            raise Error(f"The axis {axis!r} has no value {given!r}. {suggest(value, known)}")
        if is_size(axes[axis]) and not is_size([value]):
            raise Error(f"The axis {axis!r} takes integers, 0 or more. Got {given!r}.")
    if case["direction"] == "forward":  # there is no gradient to lay out
        case["grad_layout"] = axes["grad_layout"][0]
    return case


def is_size(values: list[Any]) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


def _acceptance_grids(kernel: Kernel, axes: dict[str, list[Any]]) -> list[Mapping[str, Any]]:
    """Returns grids for each value alone, in every dtype and direction, then random cases and corners."""
    always = {axis: axes[axis] for axis in ("dtype", "direction")}
    alone = [{axis: values} | always for axis, values in axes.items()]
    rng = random.Random(0)
    mixed = [{axis: [rng.choice(values)] for axis, values in axes.items()} for _ in range(_RANDOM_CASES)]
    corners = [{"direction": axes["direction"], **corner} for corner in kernel.corners]
    huge = [{axis: [HUGE_STRIDE]} | always for axis in _LAYOUT_AXES if axis not in kernel.axes]
    return [*alone, *mixed, *corners, *huge]
