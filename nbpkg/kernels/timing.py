"""`nbpkg.time_kernel`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbpkg.errors import Error, check_count, describe
from nbpkg.kernels.cases import Case, Grid, axes_of, cases_of
from nbpkg.kernels.checking.check import Checker
from nbpkg.kernels.columns import Code, Status
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.kernels.request import SweepRequest, find_kernel
from nbpkg.kernels.sweep import name_of
from nbpkg.kernels.timing_result import COLUMNS, SAMPLE_COLUMNS, Timing, TimingMeta
from nbpkg.results.base import typed_table
from nbpkg.results.grid import cell
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import Finding
from nbpkg.runtime import devices
from nbpkg.runtime.meters import Stopwatch
from nbpkg.runtime.randomness import save_random_state

Implementations = Mapping[str, str | Function] | Sequence[str | Function]


@dataclass
class _Entry:
    """One implementation on one case."""

    name: str
    status: Status
    message: str
    codes: list[str]
    samples: list[float] = field(default_factory=list)


def time_kernel(
    kernel: str | Kernel,
    implementations: Implementations | None = None,
    *,
    grid: Grid | None = None,
    device: str | torch.device | None = None,
    repeats: int = 20,
    warmup: int = 3,
    seed: int = 0,
    accumulate: str = "float32",
    progress: bool = True,
) -> Timing:
    """Times implementations of an operator side by side, and checks each of them as `sweep` does.

    Args:
        kernel: A built-in's name, or a Kernel.
        implementations: Back ends' names and functions, as a list, or as a dict by the names to show.
            By default, all the kernel's back ends.
        grid: Axes and their values, or a list of such grids. By default, the one plain case.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        repeats: The timed calls of each implementation on each case. The implementations take turns.
        warmup: The calls before those, which are not timed.
        seed: With the case, it alone decides the inputs.
        accumulate: "input" lets half types be summed in their own precision.
        progress: Whether to show a progress bar.

    Returns:
        A Timing, with a row for each case and implementation. After an interrupt, it has the cases so far.

    Example:
        >>> double = nbpkg.Kernel("double", inputs=lambda: torch.randn(64), reference=lambda x: 2 * x, axes={})
        >>> timing = nbpkg.time_kernel(double, {"add": lambda x: x + x, "idle": lambda x: x})
        >>> timing.table[["implementation", "status"]]
          implementation status
        0            add   pass
        1           idle   fail
    """
    check_count("repeats", repeats, least=3)
    check_count("warmup", warmup, least=0)
    record = find_kernel(kernel)
    checkers = {
        name: SweepRequest.of(kernel, implementation, device, seed=seed, accumulate=accumulate).checker
        for name, implementation in _named(record, implementations).items()
    }
    axes, cases = list(axes_of(record)), cases_of(record, {} if grid is None else grid)
    if taken := [axis for axis in axes if axis in COLUMNS | SAMPLE_COLUMNS]:
        raise Error(f"Kernel {record.name!r}: the axis {taken[0]!r} has the name of a result column.")
    chosen = next(iter(checkers.values())).device
    finished = []
    with ExitStack() as stack:
        stack.callback(save_random_state(chosen))
        stack.enter_context(suppress(KeyboardInterrupt))
        bar = stack.enter_context(progress_bar(len(cases), f"timing {record.name}", "case", progress))
        for case in cases:
            finished.append((case, _in_turns(checkers, case, chosen, warmup, repeats)))
            bar.update()
    meta: TimingMeta = {
        **provenance(chosen, int(seed)),
        "kernel": record.name,
        "implementations": list(checkers),
        "axes": axes,
        "accumulate": accumulate,
        "repeats": int(repeats),
        "warmup": int(warmup),
        "cases": len(cases),
        "interrupted": len(finished) < len(cases),
    }
    return _result(finished, meta)


def _named(kernel: Kernel, given: Implementations | None) -> dict[str, str | Function]:
    pairs: list[tuple[str, str | Function]]
    if isinstance(given, Mapping):
        pairs = [(str(name), each) for name, each in given.items()]
    elif given is None:
        pairs = [(name, name) for name in kernel.backends]
    elif isinstance(given, list | tuple):
        pairs = [(each if isinstance(each, str) else name_of(each), each) for each in given]
    else:
        raise Error(f"`implementations` must be a list or a dict, not a {type(given).__name__}.")
    if not pairs:
        raise Error("There is nothing to time. Pass `implementations`, as in {'mine': function}.")
    if len(dict(pairs)) < len(pairs):
        raise Error("Two implementations have the same name. Pass a dict, whose keys name them.")
    return dict(pairs)


def _in_turns(
    checkers: dict[str, Checker], case: Case, device: torch.device, warmup: int, repeats: int
) -> list[_Entry]:
    """Checks each implementation, and then times those that ran. Each turn begins with another of them."""
    rows = {name: checker.check(case) for name, checker in checkers.items()}
    entries = [_Entry(name, row.status, row.message, row.codes) for name, row in rows.items()]
    ran = [entry for entry in entries if rows[entry.name].time_ms is not None]
    timers = {entry.name: _timer(checkers[entry.name], case) for entry in ran}
    with devices.selected(device), torch.inference_mode(False), torch.enable_grad():
        for turn in range(-warmup, repeats):
            first = turn % max(len(ran), 1)
            for entry in ran[first:] + ran[:first]:
                try:
                    with Stopwatch(device).running():
                        time_ms = next(timers[entry.name])
                except Exception as error:
                    entry.status, entry.samples = "error", []
                    entry.message = f"While it was timed: {redact(describe(error))[:500]}"
                    ran.remove(entry)
                else:
                    if turn >= 0:
                        entry.samples.append(time_ms)
    return entries


def _timer(checker: Checker, case: Case) -> Iterator[float]:
    """Yields the milliseconds of one call after another, on inputs that no other implementation can spoil."""
    sample = checker.sample(case)
    placed = checker.on_device(case, sample)
    while True:
        yield placed.run(checker.implementation).time_ms
        if checker.kernel.overwrites:
            placed = checker.on_device(case, sample)


def _result(finished: list[tuple[Case, list[_Entry]]], meta: TimingMeta) -> Timing:
    rows, samples = [], []
    wrong = {entry.name for _, entries in finished for entry in entries if entry.status in ("fail", "error")}
    for case, entries in finished:
        rivals = [entry for entry in entries if entry.status == "pass" and entry.name not in wrong]
        right = {entry.name: np.median(entry.samples) for entry in rivals}
        for entry in entries:
            key = {axis: cell(value) for axis, value in case.items()} | {"implementation": entry.name}
            row: dict[str, Any] = key | {"status": entry.status, "message": entry.message}
            if entry.samples:
                low, median, high = np.percentile(entry.samples, [25, 50, 75])
                row |= {"time_ms": median, "spread_ms": high - low}
            if entry.name in right:
                row["relative"] = right[entry.name] / min(right.values())
            rows.append(row)
            samples += [key | {"turn": turn, "time_ms": ms} for turn, ms in enumerate(entry.samples)]
    tables = {
        "table": typed_table(rows, meta["axes"], COLUMNS),
        "samples": typed_table(samples, meta["axes"], SAMPLE_COLUMNS),
    }
    timing = Timing(tables, meta)
    passes = [entry for _, entries in finished for entry in entries if entry.status == "pass"]
    if passes and all(Code.EMPTY in entry.codes for entry in passes):
        text, advice = "Every result is empty, so no value was checked.", "Time cases that have elements."
        timing._add_findings([Finding("empty", "inconclusive", text, advice)])
    return timing
