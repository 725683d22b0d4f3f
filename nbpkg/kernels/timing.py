"""`nbpkg.time_kernel`, which checks and times several implementations of an operator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nbpkg.errors import Error, check_count, function_name
from nbpkg.kernels.cases import Case, Grid, axes_of, case_cells, cases_of
from nbpkg.kernels.checking.checker import Checker, error_message, make_checker
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.columns import FAILED, Code
from nbpkg.kernels.kernel import Function, Kernel, find_kernel
from nbpkg.kernels.timing_result import COLUMNS, SAMPLE_COLUMNS, Timing, TimingMeta
from nbpkg.results.grid import point_name
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.tables import typed_table
from nbpkg.results.verdict import Finding
from nbpkg.runtime.meters import Stopwatch
from nbpkg.runtime.rng import save_rng_state

Implementations = Mapping[str, str | Function] | Sequence[str | Function]


class _TimedCase(NamedTuple):
    """The outcome and the times of each implementation on one case."""

    case: Case
    rows: dict[str, Row]
    times_ms: dict[str, list[float]]  # only for those that ran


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
        implementations: Backend names and functions, as a list, or as a dict by the names to show.
            By default, all the kernel's backends.
        grid: Axes and their values, or a list of such grids. By default, only the default case.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        repeats: The timed calls of each implementation on each case. Implementations are interleaved.
        warmup: The calls before those, which are not timed.
        seed: The inputs depend only on this and on the case.
        accumulate: "input" allows half-precision dtypes to accumulate in their own precision.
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
    definition = find_kernel(kernel)
    checkers = {
        name: make_checker(kernel, implementation, device, seed, accumulate)
        for name, implementation in _named(definition, implementations).items()
    }
    axes, cases = list(axes_of(definition)), cases_of(definition, {} if grid is None else grid)
    if taken := [axis for axis in axes if axis in COLUMNS | SAMPLE_COLUMNS]:
        raise Error(f"Kernel {definition.name!r}: the axis {taken[0]!r} has the name of a result column.")
    device = next(iter(checkers.values())).device
    finished = []
    with ExitStack() as stack:
        stack.callback(save_rng_state(device))
        stack.enter_context(suppress(KeyboardInterrupt))
        bar = stack.enter_context(progress_bar(len(cases), f"timing {definition.name}", "case", progress))
        for case in cases:
            finished.append(_time_case(checkers, case, warmup, repeats))
            bar.update()
    meta: TimingMeta = {
        **provenance(device, int(seed)),
        "kernel": definition.name,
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
        pairs = [(each if isinstance(each, str) else function_name(each), each) for each in given]
        if len(dict(pairs)) < len(pairs):  # partials of one function differ in their arguments
            pairs = [(name + _bound_arguments(each), each) for name, each in pairs]
    else:
        raise Error(f"`implementations` must be a list or a dict, not a {type(given).__name__}.")
    if not pairs:
        raise Error("There is nothing to time. Pass `implementations`, as in {'mine': function}.")
    if len(dict(pairs)) < len(pairs):
        raise Error("Two implementations have the same name. Pass a dict, whose keys name them.")
    return dict(pairs)


def _bound_arguments(function: object) -> str:
    return f"({point_name(function.keywords):.60})" if isinstance(function, partial) else ""


def _time_case(checkers: dict[str, Checker], case: Case, warmup: int, repeats: int) -> _TimedCase:
    """Checks each implementation, and then times those that ran, in an order that rotates."""
    rows = {name: checker.check(case) for name, checker in checkers.items()}
    times_ms: dict[str, list[float]] = {name: [] for name, row in rows.items() if row.time_ms is not None}
    timers = {name: _timer(checkers[name], case) for name in times_ms}
    shared = next(iter(checkers.values()))  # all have the same device
    with shared.context():
        for turn in range(-warmup, repeats):
            names = list(times_ms)
            first = turn % max(len(names), 1)
            for name in names[first:] + names[:first]:
                try:
                    with Stopwatch(shared.device).running():
                        time_ms = next(timers[name])
                except Exception as error:
                    rows[name] = Row("error", f"While it was timed: {error_message(error)}")
                    del times_ms[name]
                else:
                    if turn >= 0:
                        times_ms[name].append(time_ms)
    return _TimedCase(case, rows, times_ms)


def _timer(checker: Checker, case: Case) -> Iterator[float]:
    """Yields the milliseconds of one call after another, on inputs that no other implementation can modify."""
    sample = checker.sample(case)
    inputs = checker.on_device(case, sample)
    while True:
        yield inputs.run(checker.implementation).time_ms
        if checker.kernel.overwrites:
            inputs = checker.on_device(case, sample)


def _result(finished: list[_TimedCase], meta: TimingMeta) -> Timing:
    rows, samples = [], []
    outcomes = [(name, row) for each in finished for name, row in each.rows.items()]
    wrong = {name for name, row in outcomes if row.status in FAILED}
    for case, checked, times_ms in finished:
        ranked = [name for name, row in checked.items() if row.status == "pass" and name not in wrong]
        medians = {name: np.median(times_ms[name]) for name in ranked}
        for name, outcome in checked.items():
            key = case_cells(case) | {"implementation": name}
            row: dict[str, Any] = key | {"status": outcome.status, "message": outcome.message}
            if name in times_ms:
                low, median, high = np.percentile(times_ms[name], [25, 50, 75])
                row |= {"time_ms": median, "spread_ms": high - low}
                samples += [key | {"turn": turn, "time_ms": ms} for turn, ms in enumerate(times_ms[name])]
            if name in medians:
                row["relative"] = medians[name] / min(medians.values())
            rows.append(row)
    table = typed_table(rows, COLUMNS, meta["axes"])
    timing = Timing({"table": table, "samples": typed_table(samples, SAMPLE_COLUMNS, meta["axes"])}, meta)
    passes = [row for _, row in outcomes if row.status == "pass"]
    if passes and all(Code.EMPTY in row.codes for row in passes):
        text, advice = "Every result is empty, so no value was checked.", "Time cases that have elements."
        timing._add_findings([Finding("empty", "inconclusive", text, advice)])
    return timing
