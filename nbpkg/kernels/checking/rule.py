"""The pass rule: every element lies where rounding its exact value, give or take its bound, can put it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbpkg.kernels.checking.reference import Expected
from nbpkg.kernels.checking.row import WrongElement

_CHUNK = 2**17  # elements judged at a time, so that the temporaries stay in cache
_WORST = 10


A_FEW_PERCENT = 0.03  # a check that would accept a result this far off could not have failed


@dataclass
class Judgement:
    """What is found in one tensor. It passes if it has neither a `problem` nor a `doubt`."""

    problem: str = ""
    doubt: str = ""  # why the check could not have failed
    max_abs_err: float | None = 0.0
    error: float | None = None
    allowed: float | None = None
    worst: list[WrongElement] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        if self.error is None or self.allowed is None:
            return None
        if not self.allowed:
            return math.inf if self.error else 0.0
        return self.error / self.allowed


def judge(name: str, got: torch.Tensor, expected: Expected) -> Judgement:
    """Compares a result with what is expected. It lies on the CPU, and has the right shape and dtype."""
    (value, bound), dtype = expected, got.dtype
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
    worst = sorted(worst, key=lambda element: -element.error)[:_WORST]
    return Judgement(problem, max_abs_err=largest, worst=worst)


def _chunks(*tensors: Any) -> Iterator[tuple[int, list[Any]]]:
    flat = [tensor if tensor is None else tensor.reshape(-1) for tensor in tensors]
    for start in range(0, tensors[0].numel(), _CHUNK):
        yield start, [tensor if tensor is None else tensor[start : start + _CHUNK] for tensor in flat]
