"""One case again: its inputs, its worst elements, and the smallest case that fails like it."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd
import torch

from nbpkg.errors import Error
from nbpkg.kernels.cases import Case, axes_of, cases_of, identity, is_size
from nbpkg.kernels.checking.check import Row
from nbpkg.kernels.record import Function, Kernel
from nbpkg.kernels.sweep import BUILT_IN, Job
from nbpkg.results import display
from nbpkg.results.grid import cell

_MAX_TRIES, _MAX_SECONDS = 300, 20


@dataclass
class Replay:
    """`inputs` and `gradients` lie on the device, laid out as in the sweep. `smallest` is None for a pass."""

    case: Case
    status: str
    message: str
    inputs: tuple[Any, ...]
    gradients: tuple[torch.Tensor, ...]
    worst: pd.DataFrame
    smallest: Case | None
    device: str

    def __repr__(self) -> str:
        return f"Replay of {_spelled(self.case)}: {self.status}"

    def _repr_html_(self) -> str:
        parts = [display.note(f"{escape(_spelled(self.case))}, on {display.measured(self.device)}")]
        if len(self.worst):
            worst = self.worst.head(5).astype({"position": str})
            parts += [display.paragraph("The worst elements:"), display.table(worst, varying=list(worst))]
        if self.smallest:
            parts += [
                display.paragraph(f"The smallest failing case found: {escape(_spelled(self.smallest))}.")
            ]
        verdict = escape(self.status.capitalize()) + (
            f": {display.measured(self.message)}" if self.message else "."
        )
        return display.card(verdict, self.status == "pass", parts)


def _spelled(case: Case) -> str:
    return ", ".join(f"{axis}={cell(value)}" for axis, value in case.items())


def job_from(
    meta: Mapping[str, Any], kernel: Kernel | None, implementation: str | Function | None, device: Any
) -> Job:
    """A saved sweep holds no code, so what is not built in must be given again."""
    if kernel is None and meta["kernel"] not in BUILT_IN:
        raise Error(f"Pass `kernel=`: {meta['kernel']!r} is not built in, and a saved sweep holds no code.")
    if not (implementation or meta["backend"]):
        raise Error(f"Pass `implementation=`: a saved sweep does not hold {meta['implementation']!r}.")
    options = [meta[name] for name in ("seed", "accumulate", "rules", "deterministic")]
    isolation = (bool(meta["timeout"]), meta["timeout"] or 1)
    return Job.of(kernel or meta["kernel"], implementation or meta["backend"], device, *options, *isolation)  # type: ignore[call-arg]


def replay(job: Job, point: Mapping[str, Any], shrink: bool) -> Replay:
    kernel, axes = job.checker.kernel, axes_of(job.checker.kernel)
    # A table holds each value as a number or as text. Go back to what the kernel was given.
    originals = {axis: {cell(value): value for value in values} for axis, values in axes.items()}
    (case,) = cases_of(kernel, {axis: [originals.get(axis, {}).get(cell(v), v)] for axis, v in point.items()})
    with job.checking() as check:
        row = check(case)
        try:
            inputs, gradients = job.checker.on_device(case, job.checker.sample(case))
        except Exception:  # the row says why
            inputs, gradients = [], []
        failed = row["status"] in ("fail", "error")
        smallest = _shrink(case, axes, check, row["status"]) if failed and shrink else None
    worst = pd.DataFrame(
        row.get("worst", []), columns=["tensor", "position", "got", "expected", "error", "allowed"]
    )
    device = str(job.checker.device)
    return Replay(
        case, row["status"], row["message"], tuple(inputs), tuple(gradients), worst, smallest, device
    )


def _shrink(case: Case, axes: dict[str, list[Any]], check: Callable[[Case], Row], status: str) -> Case:
    """Lowers one axis at a time, for as long as the case goes on failing in the same way."""
    tried, deadline = {identity(case): True}, time.monotonic() + _MAX_SECONDS

    def fails(axis: str, value: Any) -> bool:
        other = case | {axis: value}
        if identity(other) not in tried and len(tried) < _MAX_TRIES and time.monotonic() < deadline:
            tried[identity(other)] = check(other)["status"] == status
        return tried.get(identity(other), False)

    previous = None
    while case != previous:
        previous = case
        for axis, values in axes.items():
            if not is_size(values):
                case = case | {axis: values[0]} if fails(axis, values[0]) else case
                continue
            edges = {2**power + step for power in range(case[axis].bit_length()) for step in (0, 1)}
            smaller = sorted(value for value in {*edges, *values} if 0 < value < case[axis])
            high = next((value for value in smaller if fails(axis, value)), case[axis])
            low = max([0, *(value for value in smaller if value < high)])
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (low, middle) if fails(axis, middle) else (middle, high)
            case = case | {axis: high}
    return case
