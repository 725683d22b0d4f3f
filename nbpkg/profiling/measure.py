"""Measures one grid point: time, memory, FLOPs and operators, for each block and for the whole step."""

import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.profiler.profiler import profile  # `transfer_to_npu` replaces `torch.profiler.profile`

from nbpkg.errors import Error
from nbpkg.extraction.blocks import Blocks, Part
from nbpkg.profiling.columns import BlockRow, LayerRow, Measured, OperatorRow, SampleRow, TotalsRow
from nbpkg.profiling.flops import FlopCounter
from nbpkg.profiling.kernel_details import read_kernels
from nbpkg.profiling.memory import MemoryTimeline, SavedBytes, resident_memory
from nbpkg.profiling.operators import summed
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import npu_profiler, original_profiler_activities, synchronize
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.meters import Meter, Meters, Span, Stopwatch, memory_meter, peak_of, quiet_profiler
from nbpkg.step.step import UPDATE, Step

Times = Mapping[Hashable, float]  # milliseconds by part and direction
_DIRECTIONS = ("forward", "backward")
_MIN_REPEATS, _MAX_REPEATS, _BUDGET_S = 3, 30, 1.5  # by default, as many repeats as fit the budget
_SLOW_MS, _AGREEMENT = 250, 0.05  # a step this long is timed only until the blocks sum to it this closely
_FIXED_REPEATS = 5  # where other ranks, which cannot be asked, must take as many steps
_MARK = "nbpkg.mark"


def measure(step: Step, blocks: Blocks, spans: list[Span], check_ms: Times, repeats: int | None) -> Measured:
    """Returns the rows of one point. The equivalence check was the warm-up, and gave `spans` and `check_ms`."""
    owners = {name: part.block for part in blocks.parts for name in part.parameters}
    # Pipeline stages are cut in different ways, and must still take the same steps.
    peak = peak_of(spans) if all(ranks.all_gather(blocks.runs_original)) else _peak(step, updating=False)
    block_ms, step_ms = _time_steps(step, blocks, repeats)
    totals = TotalsRow(
        step_ms=median(step_ms),
        step_spread_ms=_iqr(step_ms, sum(block_ms[0].values())),
        cold_ms=sum(blocks.cold_ms.values()),
        peak_bytes=peak,
        repeats=len(step_ms),
        proof=blocks.proof,
        status="ok",
    )

    updating = step.session.optimizer is not None
    if updating:
        _peak(step, updating)  # the first update creates the optimizer's state
        resident = sum(each.size for each in resident_memory(step, owners))
        totals["training_peak_bytes"] = peak = resident + _peak(step, updating)
    flops, saved = FlopCounter(step.model), SavedBytes(step.model)
    names = {part.label: part.block for part in blocks.parts}
    timeline = MemoryTimeline(step, names, owners, resident_memory(step, owners) if updating else [])
    # Entered first, the timeline sees operators last: a DTensor's local ones, and not the DTensor's own.
    step.run(blocks.chain, Meters(timeline, flops, saved), updating)
    if updating:
        updates = [_time_update(step) for _ in range(max(len(step_ms), _MIN_REPEATS))]
        totals["update_ms"], totals["update_spread_ms"] = median(updates), _iqr(updates)

    groups = defaultdict(list)
    for part in blocks.parts:
        groups[part.block].append(part)
    figures = _Figures(flops, saved, spans, block_ms, check_ms, blocks.cold_ms)
    table = [figures.row(parts) for parts in groups.values()]
    totals["explained"] = sum(row["forward_ms"] + row["backward_ms"] for row in table) / totals["step_ms"]
    return Measured(
        table=table,
        totals=[totals],
        samples=[sample for parts in groups.values() for sample in figures.samples(parts)],
        layers=[LayerRow(**figures.row([p]), layer=p.label.removesuffix(" (call 1)")) for p in blocks.parts],
        peak_tensors=timeline.peak_rows(peak),
        timeline=timeline.rows(),
    )


@dataclass
class _Figures:
    """Every measurement, by part and direction. Rows sum them over some parts."""

    counter: FlopCounter
    saved: SavedBytes
    spans: list[Span]
    runs: list[Times]
    check_ms: Times
    cold_ms: Times

    def samples(self, parts: list[Part]) -> list[SampleRow]:
        return [
            SampleRow(
                block=parts[0].block,
                repeat=repeat,
                forward_ms=_total(run, parts, "forward"),
                backward_ms=_total(run, parts, "backward"),
            )
            for repeat, run in enumerate(self.runs)
        ]

    def row(self, parts: list[Part]) -> BlockRow:
        labels = {(part.label, direction) for part in parts for direction in _DIRECTIONS}
        forward, backward = ([_total(run, parts, each) for run in self.runs] for each in _DIRECTIONS)
        flops, seconds = _total(self.counter.flops, parts), (median(forward) + median(backward)) / 1e3
        uncounted = {name for label in labels for name in self.counter.uncounted[label]}
        dtypes = {dtype_name(dtype) for label in labels for dtype in self.counter.dtypes[label]}
        return BlockRow(
            block=parts[0].block,
            count=sum(part.count for part in parts),
            params=sum(sum(part.parameters.values()) for part in parts),
            flops=flops,
            forward_flops=_total(self.counter.flops, parts, "forward"),
            forward_ms=median(forward),
            forward_spread_ms=_iqr(forward, _total(self.check_ms, parts, "forward")),
            backward_ms=median(backward),
            backward_spread_ms=_iqr(backward, _total(self.check_ms, parts, "backward")),
            cold_ms=_total(self.cold_ms, parts),
            flops_per_s=flops / seconds if seconds else math.nan,
            activation_bytes=_total(self.saved.by_label, parts),
            peak_bytes=peak_of([span for span in self.spans if span.label in labels]),
            status="ok",
            recompute_flops=_total(self.counter.recomputed, parts),
            uncounted=", ".join(sorted(uncounted)),
            computed_in=", ".join(sorted(dtypes)),
        )


def _total(values: Mapping[Hashable, Any], parts: list[Part], *directions: str) -> Any:
    return sum(values.get((part.label, each), 0) for part in parts for each in directions or _DIRECTIONS)


def _iqr(samples: list[float], estimate: float = 0.0) -> float:
    """Returns the interquartile range, or for a single sample its distance from a rougher `estimate`."""
    if len(samples) == 1:
        return abs(samples[0] - estimate)
    low, high = np.percentile(samples, [25, 75])
    return float(high - low)


def _peak(step: Step, updating: bool) -> int:
    meter = memory_meter(step.device)
    step.run(step.call_model, meter, updating)
    return peak_of(meter.spans)


def _time_update(step: Step) -> float:
    ranks.barrier()
    clock = Stopwatch(step.device)
    with clock.running():
        step.update(clock)
    return clock.ms[UPDATE]


def _time_steps(step: Step, blocks: Blocks, repeats: int | None) -> tuple[list[Times], list[float]]:
    """Times the blocks and the original model alternately, so that a change in machine speed affects both."""
    block_ms: list[Times] = []
    step_ms: list[float] = []
    deadline = time.perf_counter() + _BUDGET_S
    while len(step_ms) < (repeats or _default_repeats(deadline, block_ms, step_ms)):
        by_block, whole = Stopwatch(step.device), Stopwatch(step.device)
        step.run(blocks.chain, by_block)
        step.run(step.call_model, whole)
        block_ms.append(by_block.ms)
        step_ms.append(sum(whole.ms.values()))
    return _slowest_rank(block_ms, step_ms)


def _default_repeats(deadline: float, block_ms: list[Times], step_ms: list[float]) -> int:
    """Returns how many repeats to take, given those so far. It is the same on every rank."""
    if ranks.has_other_ranks():
        return _FIXED_REPEATS
    if step_ms:
        # A long step averages out brief disturbances, and two timings that agree rule out a long one.
        summed, whole = median(sum(run.values()) for run in block_ms), median(step_ms)
        if all(ranks.all_gather(whole >= _SLOW_MS and abs(summed / whole - 1) <= _AGREEMENT)):
            return len(step_ms)
    return _MAX_REPEATS if all(ranks.all_gather(time.perf_counter() < deadline)) else _MIN_REPEATS


def _slowest_rank(block_ms: list[Times], step_ms: list[float]) -> tuple[list[Times], list[float]]:
    """In training, every rank waits for the slowest. Pipeline stages, whose blocks differ, keep their own times."""
    labels = list(block_ms[0])
    every = ranks.all_gather(
        [repr(labels), [[run.get(each, 0) for each in labels] for run in block_ms], step_ms]
    )
    if any(theirs != repr(labels) for theirs, _, _ in every):
        return block_ms, step_ms
    _, runs, step_ms = max(every, key=lambda each: sum(each[2]))
    return [dict(zip(labels, run, strict=True)) for run in runs], step_ms


def operator_rows(step: Step, blocks: Blocks) -> list[OperatorRow]:
    """Returns the operators that each block runs, from one step under the device's own profiler."""
    tracer = (_NpuTracer if step.device.type == "npu" else _Tracer)(step.device)
    step.run(blocks.chain, tracer)
    calls, marks = tracer.calls, tracer.calls.operator == _MARK
    if marks.sum() != len(tracer.labels):
        raise Error(
            f"The profiler recorded {marks.sum()} of {len(tracer.labels)} block boundaries, "
            "so operators cannot be assigned to blocks."
        )
    names = {part.label: part.block for part in blocks.parts}
    spans = pd.DataFrame([(names[at[0]], at[1]) if at else (None, None) for at in [None, *tracer.labels]])
    calls[["block", "direction"]] = spans.iloc[marks.cumsum()].to_numpy()
    return summed(calls[~marks & calls.block.notna() & (calls.time_ms > 0)]).to_dict("records")


class _Tracer(Meter):
    """Emits a marker in the trace at each mark. `calls` has the markers and the operators, in order."""

    calls: pd.DataFrame

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.labels: list[Any] = []

    def mark(self, label: Any) -> None:
        self.labels.append(label)
        self._emit_marker()

    def _emit_marker(self) -> None:
        with torch.profiler.record_function(_MARK):
            pass

    @contextmanager
    def running(self) -> Iterator[None]:
        with quiet_profiler(), original_profiler_activities(), profile(record_shapes=True) as profiler:
            yield
            synchronize(self.device)
        events = [
            event for event in profiler.events() or [] if event.device_type == torch.autograd.DeviceType.CPU
        ]
        self_time = "self_cpu_time_total" if self.device.type == "cpu" else "self_device_time_total"
        rows = [
            (
                event.name,
                ";".join(",".join(map(str, shape)) for shape in event.input_shapes if shape),
                getattr(event, self_time) / 1e3,
            )
            for event in sorted(events, key=lambda event: event.time_range.start)
            if not event.name.startswith("autograd::engine")
        ]
        self.calls = pd.DataFrame(rows, columns=["operator", "shapes", "time_ms"])


class _NpuTracer(_Tracer):
    """Marks with a kernel that no model uses, since an NPU's trace lists only kernels, on the device's clock."""

    def _emit_marker(self) -> None:
        synchronize(self.device)
        torch.acosh(self._one)
        synchronize(self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._one = torch.ones(1).to(self.device)
        with tempfile.TemporaryDirectory() as folder:
            with npu_profiler(folder):
                yield
            files = list(Path(folder).glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"))
            if not files:
                raise Error("torch_npu.profiler wrote no kernel_details.csv. Is CANN's msprof on the PATH?")
            self.calls = read_kernels(files[0]).sort_values("start", kind="stable", ignore_index=True)
        self.calls["operator"] = self.calls.operator.mask(self.calls.operator.str.lower() == "acosh", _MARK)
