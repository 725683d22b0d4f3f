"""The measurements at one grid point."""

import math
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from nbpkg.extraction.blocks import Blocks, Part
from nbpkg.profiling.columns import BlockRow, LayerRow, Measured, SampleRow, TotalsRow
from nbpkg.profiling.flops import FlopCounter
from nbpkg.profiling.ledger import Ledger
from nbpkg.profiling.resident import resident
from nbpkg.profiling.saved import SavedBytes
from nbpkg.runtime import ranks
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.meters import Meters, Span, Stopwatch, memory_meter, peak_of
from nbpkg.step.step import UPDATE, Step

Times = Mapping[Hashable, float]
DIRECTIONS = ("forward", "backward")
_FEWEST, _MOST, _BUDGET_S = 3, 30, 1.5  # by default, as many repeats as fit the budget
_SLOW_MS, _AGREEMENT = 250, 0.05  # a step this long is timed only until the blocks sum to it this closely
_AMONG_STRANGERS = 5  # where a clock must not decide


def measure(step: Step, blocks: Blocks, spans: list[Span], proof_ms: Times, repeats: int | None) -> Measured:
    """Returns the rows of one point. The proof has warmed the model up, and given `spans` and `proof_ms`."""
    owners = {name: part.block for part in blocks.parts for name in part.parameters}
    # Pipeline stages are cut in different ways, and must still take the same steps.
    peak = peak_of(spans) if all(ranks.gather(blocks.runs_original)) else _peak(step, updating=False)
    chained, uncut = _times(step, blocks, repeats)
    totals = TotalsRow(
        step_ms=median(uncut),
        step_spread_ms=_spread(uncut, sum(chained[0].values())),
        cold_ms=sum(blocks.cold_ms.values()),
        peak_bytes=peak,
        repeats=len(uncut),
        proof=blocks.proof,
        status="ok",
    )

    updating = step.session.optimizer is not None
    if updating:
        _peak(step, updating)  # a first update makes the optimizer's state
        held = sum(each.size for each in resident(step, owners))
        totals["training_peak_bytes"] = peak = held + _peak(step, updating)
    counted = _Counted(
        FlopCounter(step.model), SavedBytes(step.model), spans, chained, proof_ms, blocks.cold_ms
    )
    names = {part.label: part.block for part in blocks.parts}
    ledger = Ledger(step, names, owners, resident(step, owners) if updating else [])
    # Entered first, the ledger sees the operators last: a DTensor's local ones, and not the DTensor's own.
    step.run(blocks.chain, Meters(ledger, counted.work, counted.saved), updating)
    if updating:
        updates = [_update_ms(step) for _ in range(max(len(uncut), _FEWEST))]
        totals["update_ms"], totals["update_spread_ms"] = median(updates), _spread(updates)

    groups: dict[str, list[Part]] = {}
    for part in blocks.parts:
        groups.setdefault(part.block, []).append(part)
    table = [counted.row(parts) for parts in groups.values()]
    totals["explained"] = sum(row["forward_ms"] + row["backward_ms"] for row in table) / totals["step_ms"]
    return Measured(
        table=table,
        totals=[totals],
        samples=[sample for parts in groups.values() for sample in counted.samples(parts)],
        layers=[LayerRow(**counted.row([p]), layer=p.label.removesuffix(" (call 1)")) for p in blocks.parts],
        peak_tensors=ledger.at_peak(peak),
        timeline=ledger.timeline(),
    )


@dataclass
class _Counted:
    """All that is known by label."""

    work: FlopCounter
    saved: SavedBytes
    spans: list[Span]
    runs: list[Times]
    proof_ms: Times
    cold_ms: Times

    def samples(self, parts: list[Part]) -> list[SampleRow]:
        return [
            SampleRow(
                block=parts[0].block,
                repeat=repeat,
                forward_ms=_summed(run, parts, "forward"),
                backward_ms=_summed(run, parts, "backward"),
            )
            for repeat, run in enumerate(self.runs)
        ]

    def row(self, parts: list[Part]) -> BlockRow:
        labels = {(part.label, way) for part in parts for way in DIRECTIONS}
        forward, backward = ([_summed(run, parts, way) for run in self.runs] for way in DIRECTIONS)
        flops, seconds = _summed(self.work.flops, parts), (median(forward) + median(backward)) / 1e3
        uncounted = {name for label in labels for name in self.work.uncounted.get(label, ())}
        dtypes = {dtype_name(dtype) for label in labels for dtype in self.work.dtypes.get(label, ())}
        return BlockRow(
            block=parts[0].block,
            count=sum(part.count for part in parts),
            params=sum(sum(part.parameters.values()) for part in parts),
            flops=flops,
            forward_flops=_summed(self.work.flops, parts, "forward"),
            forward_ms=median(forward),
            forward_spread_ms=_spread(forward, _summed(self.proof_ms, parts, "forward")),
            backward_ms=median(backward),
            backward_spread_ms=_spread(backward, _summed(self.proof_ms, parts, "backward")),
            cold_ms=_summed(self.cold_ms, parts),
            flops_per_s=flops / seconds if seconds else math.nan,
            activation_bytes=_summed(self.saved.by_label, parts),
            peak_bytes=peak_of([span for span in self.spans if span.label in labels]),
            status="ok",
            recompute_flops=_summed(self.work.recomputed, parts),
            uncounted=", ".join(sorted(uncounted)),
            computed_in=", ".join(sorted(dtypes)),
        )


def _summed(values: Mapping[Hashable, Any], parts: list[Part], *directions: str) -> Any:
    return sum(values.get((part.label, way), 0) for part in parts for way in directions or DIRECTIONS)


def _peak(step: Step, updating: bool) -> int:
    meter = memory_meter(step.device)
    step.run(step.uncut, meter, updating)
    return peak_of(meter.spans)


def _update_ms(step: Step) -> float:
    ranks.check_in()
    clock = Stopwatch(step.device)
    with clock.running():
        step.update(clock)
    return clock.ms[UPDATE]


def _times(step: Step, blocks: Blocks, repeats: int | None) -> tuple[list[Times], list[float]]:
    """Times the chain and the uncut model in turns, so that a change in the machine's speed touches both."""
    chained: list[Times] = []
    uncut: list[float] = []
    deadline = time.perf_counter() + _BUDGET_S
    while len(uncut) < (repeats or _wanted(deadline, chained, uncut)):
        parts, whole = Stopwatch(step.device), Stopwatch(step.device)
        step.run(blocks.chain, parts)
        step.run(step.uncut, whole)
        chained.append(parts.ms)
        uncut.append(sum(whole.ms.values()))
    return _of_the_slowest_rank(chained, uncut)


def _wanted(deadline: float, chained: list[Times], uncut: list[float]) -> int:
    """Returns how many repeats to take, which is the same on every rank."""
    if ranks.has_other_ranks():
        return _AMONG_STRANGERS
    if uncut and all(ranks.gather(_is_slow_and_steady(chained, uncut))):
        return len(uncut)
    return _MOST if all(ranks.gather(time.perf_counter() < deadline)) else _FEWEST


def _is_slow_and_steady(chained: list[Times], uncut: list[float]) -> bool:
    """A long step averages out brief disturbances, and two timings that agree rule out a long one."""
    blocks_ms, step_ms = median(sum(run.values()) for run in chained), median(uncut)
    return step_ms >= _SLOW_MS and abs(blocks_ms / step_ms - 1) <= _AGREEMENT


def _of_the_slowest_rank(chained: list[Times], uncut: list[float]) -> tuple[list[Times], list[float]]:
    """In training, every rank waits for the slowest. Pipeline stages, whose blocks differ, keep their own times."""
    labels = list(chained[0])
    own = {
        "labels": repr(labels),
        "chained": [[run.get(at, 0) for at in labels] for run in chained],
        "uncut": uncut,
    }
    every = ranks.gather(own)
    if any(each["labels"] != own["labels"] for each in every):
        return chained, uncut
    slowest = max(every, key=lambda each: sum(each["uncut"]))
    return [dict(zip(labels, run, strict=True)) for run in slowest["chained"]], slowest["uncut"]


def _spread(samples: list[float], rougher: float = 0.0) -> float:
    """Returns the interquartile range, or for a lone sample its distance from a `rougher` timing of that work."""
    if len(samples) == 1:
        return abs(samples[0] - rougher)
    low, high = np.percentile(samples, [25, 75])
    return float(high - low)
