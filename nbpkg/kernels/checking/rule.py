"""The pass rule: every element lies where rounding its exact value, give or take its bound, can put it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbpkg.kernels.checking.reference import Expected
from nbpkg.kernels.checking.row import WrongElement
from nbpkg.runtime.devices import dtype_name

_CHUNK = 2**17  # elements judged at a time, so that the temporaries stay in cache
_WORST = 10


@dataclass
class Judgement:
    """What the rule finds in one tensor. `problem` is empty if it passes."""

    problem: str = ""
    max_abs_err: float | None = 0.0
    worst: list[WrongElement] = field(default_factory=list)


def judge(name: str, got: torch.Tensor | None, expected: Expected, dtype: torch.dtype) -> Judgement:
    """Compares a result, which must lie on the CPU, with what is expected of it."""
    value, bound = expected
    dtype = dtype if value.is_floating_point() else value.dtype
    if got is None:
        problem = f"{name} is missing: is the function differentiable?" if value.any() else ""
        return Judgement(problem, None)
    if got.shape != value.shape:
        return Judgement(f"{name} has shape {tuple(got.shape)}, not {tuple(value.shape)}", None)
    if got.dtype != dtype:
        return Judgement(f"{name} is {dtype_name(got.dtype)}, not {dtype_name(dtype)}", None)

    wrong, nonfinite, largest = 0, 0, 0.0
    worst: list[WrongElement] = []
    for start, (mine, exact, slack) in _chunks(got, value, bound):
        if slack is None and torch.equal(mine, exact.to(dtype)):
            continue
        low, high = (exact, exact) if slack is None else (exact - slack, exact + slack)
        good = (low.to(dtype) <= mine) & (mine <= high.to(dtype))
        distance = (mine.double() - exact).abs_()
        if not good.all() or not distance.max().isfinite():
            alike = (mine == exact) | (mine.isnan() & exact.isnan())
            # Where a partial sum may overflow the bound is infinite, and inf − inf may have followed.
            good |= alike if slack is None else alike | (slack.isinf() & exact.isfinite())
            good &= alike | exact.isfinite()
            distance = distance.nan_to_num(torch.inf, torch.inf).masked_fill(good & ~distance.isfinite(), 0)
            wrong += int((~good).sum())
            nonfinite += int((~good & ~(mine.isfinite() & exact.isfinite())).sum())
            for at in distance.masked_fill(good, -1).topk(min(_WORST, int((~good).sum()))).indices.tolist():
                position = tuple(map(int, np.unravel_index(start + at, got.shape)))
                worst.append(
                    WrongElement(
                        tensor=name,
                        position=position,
                        got=float(mine[at]),
                        expected=float(exact[at]),
                        error=float(distance[at]),
                        allowed=0.0 if slack is None else float(slack[at]),
                    )
                )
        largest = max(largest, float(distance.max()))
    problem = f"{name} is wrong in {wrong:,} of {got.numel():,} elements" if wrong else ""
    if nonfinite:
        problem += f", {nonfinite:,} of them over NaN or inf"
    return Judgement(problem, largest, sorted(worst, key=lambda element: -element.error)[:_WORST])


def _chunks(*tensors: Any) -> Iterator[tuple[int, list[Any]]]:
    flat = [tensor if tensor is None else tensor.reshape(-1) for tensor in tensors]
    for start in range(0, tensors[0].numel(), _CHUNK):
        yield start, [tensor if tensor is None else tensor[start : start + _CHUNK] for tensor in flat]
