"""Reruns one case of a sweep, and shrinks it to the smallest case that fails in the same way."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from html import escape
from typing import Any, cast

import pandas as pd
import torch

from nbpkg.errors import Error
from nbpkg.kernels.cases import Case, axes_of, case_at, identity, is_size
from nbpkg.kernels.checking.checker import Checker, make_checker
from nbpkg.kernels.checking.isolation import checking
from nbpkg.kernels.checking.row import Row, WrongElement
from nbpkg.kernels.columns import FAILED, Status, SweepMeta
from nbpkg.kernels.kernel import BUILT_IN, Function, Kernel
from nbpkg.results import display
from nbpkg.results.grid import point_name
from nbpkg.results.verdict import Finding, Level, Verdict

_MAX_TRIES, _MAX_SECONDS = 300, 20
_OUTCOMES: dict[str, tuple[str, Level, str]] = {
    "pass": ("This case passes.", "note", ""),
    "fail": ("This case fails.", "fail", "Its arguments are in `.inputs`."),
    "error": ("This case raises an error.", "fail", "Its arguments are in `.inputs`."),
    "unsupported": ("This case is not supported.", "inconclusive", "Try another backend."),
    "inconclusive": ("This case cannot be judged.", "inconclusive", "Try more elements, or float32."),
}


@dataclass
class Replay:
    """One case of a sweep, run again.

    Attributes:
        case: Its value on each axis.
        status: "pass", "fail", "error", "unsupported" or "inconclusive".
        message: What was wrong, if anything.
        inputs: The operator's arguments, on the device and laid out as in the sweep.
        gradients: The incoming gradients, also on the device and laid out as in the sweep.
        worst: The wrong elements with the largest errors.
        smallest: The smallest case found that fails in the same way. None for a pass, or without `shrink`.
        device: Where it ran.
    """

    case: Case
    status: Status
    message: str
    inputs: tuple[Any, ...]
    gradients: tuple[torch.Tensor, ...]
    worst: pd.DataFrame
    smallest: Case | None
    device: str

    def __repr__(self) -> str:
        return f"Replay of {point_name(self.case)}: {self.status}"

    def _repr_html_(self) -> str:
        parts = [display.note(f"{escape(point_name(self.case))}, on {display.measured(self.device)}")]
        if len(self.worst):
            worst = self.worst.head(5).astype({"position": str})
            parts += [display.paragraph("The worst elements:"), display.table(worst, varying=list(worst))]
        if self.smallest:
            smallest = escape(point_name(self.smallest))
            parts.append(display.paragraph(f"The smallest failing case found: {smallest}."))
        headline, level, advice = _OUTCOMES[self.status]
        text = f"{self.message[:1].upper()}{self.message[1:].rstrip('.')}."
        findings = [Finding(self.status, level, text, advice)] if self.message else []
        return display.card(Verdict(headline, findings), parts)


def checker_for(
    meta: SweepMeta,
    original: Checker | None,
    kernel: Kernel | None,
    implementation: str | Function | None,
    device: str | torch.device | None,
) -> Checker:
    """Returns a sweep's checker, with any of its kernel, implementation and device replaced.

    A loaded sweep has no `original`. Its `meta` holds no code, so whatever is not built in must be given again.
    """
    if original:
        if not (kernel or implementation or device):
            return original
        kernel = kernel or original.kernel
        implementation = implementation or original.backend or original.implementation
    if kernel is None and meta["kernel"] not in BUILT_IN:
        raise Error(f"Pass `kernel=`: {meta['kernel']!r} is not built in, and a saved sweep holds no code.")
    if not (implementation or meta["backend"]):
        raise Error(f"Pass `implementation=`: a saved sweep does not hold {meta['implementation']!r}.")
    return make_checker(
        kernel or meta["kernel"],
        implementation or meta["backend"],
        device or meta["device"],
        seed=cast(int, meta["seed"]),  # a sweep always has one
        accumulate=meta["accumulate"],
        rules=meta["rules"],
        deterministic=meta["deterministic"],
        isolate=bool(meta["timeout"]),
        timeout=meta["timeout"] or 1,
    )


def replay(checker: Checker, point: Mapping[str, Any], shrink: bool) -> Replay:
    case = case_at(checker.kernel, point)
    with checking(checker, checker.timeout) as check:
        row = check(case)
        try:
            sample = checker.sample(case)
            on_device = checker.on_device(case, sample)
            inputs = list(sample.arguments.with_tensors(on_device.tensors).values.values())
            gradients = on_device.gradients
        except Exception:  # the same error is in the row's message
            inputs, gradients = [], []
        smallest = None
        if shrink and row.status in FAILED:
            smallest = _shrink(case, axes_of(checker.kernel), check, row.status)
    return Replay(
        case=case,
        status=row.status,
        message=row.message,
        inputs=tuple(inputs),
        gradients=tuple(gradients),
        worst=pd.DataFrame(row.worst, columns=list(WrongElement._fields)),
        smallest=smallest,
        device=str(checker.device),
    )


def _shrink(case: Case, axes: dict[str, list[Any]], check: Callable[[Case], Row], status: Status) -> Case:
    """Lowers one axis at a time, as long as the case keeps failing in the same way."""
    tried, deadline = {identity(case): True}, time.monotonic() + _MAX_SECONDS

    def fails(axis: str, value: Any) -> bool:
        other = case | {axis: value}
        if identity(other) not in tried and len(tried) < _MAX_TRIES and time.monotonic() < deadline:
            tried[identity(other)] = check(other).status == status
        return tried.get(identity(other), False)

    previous = None
    while case != previous:
        previous = case
        for axis, values in axes.items():
            if is_size(values):
                case = case | {axis: _least_failing(case[axis], values, partial(fails, axis))}
            elif fails(axis, values[0]):
                case = case | {axis: values[0]}
    return case


def _least_failing(size: int, usual: list[int], fails: Callable[[int], bool]) -> int:
    """Tries the usual sizes and tile boundaries in ascending order, and bisects below the first that fails."""
    boundaries = {2**power + step for power in range(size.bit_length()) for step in (0, 1)}
    smaller = sorted(value for value in {*boundaries, *usual} if 0 < value < size)
    high = next(filter(fails, smaller), size)
    low = max((value for value in smaller if value < high), default=0)
    while high - low > 1:
        middle = (low + high) // 2
        if fails(middle):
            high = middle
        else:
            low = middle
    return high
