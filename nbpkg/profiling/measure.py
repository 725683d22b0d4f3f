"""The measurements at one grid point."""

import time
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from nbpkg.extraction.blocks import Blocks, Part
from nbpkg.profiling.counters import Counters
from nbpkg.runtime import ranks
from nbpkg.runtime.meters import Span, Stopwatch, memory_meter, peak_of
from nbpkg.stepping.step import Forward, Step

Row = dict[str, Any]
Times = Mapping[Hashable, float]
DIRECTIONS = ("forward", "backward")
_REPEATS, _BUDGET_S = range(3, 31), 1.5  # by default, as many repeats as fit the budget


def measure(step: Step, blocks: Blocks, spans: list[Span], repeats: int | None) -> dict[str, list[Row]]:
    """Rows for the tables of a Profile. The proof has warmed the model up, and measured the chain's `spans`."""
    counters = Counters(step.model)
    step.run(blocks.chain, counters)
    whole_spans = spans if blocks.in_place else _memory(step, step.uncut)
    chained, uncut = _times(step, blocks, repeats)

    def summed(values: Mapping[Hashable, Any], parts: list[Part], *directions: str) -> Any:
        return sum(values.get((part.label, way), 0) for part in parts for way in directions or DIRECTIONS)

    def row(parts: list[Part]) -> Row:
        labels = {(part.label, way) for part in parts for way in DIRECTIONS}
        times = {way: [summed(run, parts, way) for run in chained] for way in DIRECTIONS}
        flops, seconds = summed(counters.flops, parts), sum(np.median(list(times.values()), axis=1)) / 1e3
        return {
            "block": parts[0].block,
            "count": sum(part.count for part in parts),
            "params": sum(sum(part.parameters.values()) for part in parts),
            "flops": flops,
            "flops_per_s": flops / seconds if seconds else None,
            "forward_flops": summed(counters.flops, parts, "forward"),
            **_statistics("forward", times["forward"]),
            **_statistics("backward", times["backward"]),
            "cold_ms": summed(blocks.cold_ms, parts),
            "activation_bytes": summed(counters.saved_bytes, parts),
            "peak_bytes": peak_of([span for span in spans if span.label in labels]),
        }

    groups: dict[str, list[Part]] = {}
    for part in blocks.parts:
        groups.setdefault(part.block, []).append(part)
    layers = [row([part]) | {"layer": part.label.removesuffix(" (call 1)")} for part in blocks.parts]
    table = [row(parts) for parts in groups.values()]
    totals: Row = _statistics("step", uncut) | {"cold_ms": sum(blocks.cold_ms.values())}
    explained = sum(each["forward_ms"] + each["backward_ms"] for each in table) / totals["step_ms"]
    samples = [
        {"block": block, "repeat": repeat} | {f"{way}_ms": summed(run, parts, way) for way in DIRECTIONS}
        for block, parts in groups.items()
        for repeat, run in enumerate(chained)
    ]
    more = {"peak_bytes": peak_of(whole_spans), "explained": explained, "repeats": len(uncut)}
    totals |= more | {"proof": blocks.proof}
    return {"table": table, "layers": layers, "totals": [totals], "samples": samples}


def _memory(step: Step, forward: Forward) -> list[Span]:
    meter = memory_meter(step.device)
    step.run(forward, meter)
    return meter.spans


def _times(step: Step, blocks: Blocks, repeats: int | None) -> tuple[list[Times], list[float]]:
    """The chain and the uncut model take turns, so that a change in the machine's speed touches both."""
    chained: list[Times] = []
    uncut: list[float] = []
    deadline = time.perf_counter() + _BUDGET_S
    # Ranks that share a model must take the same number of steps.
    while len(uncut) < (repeats or _REPEATS[-all(ranks.gather(time.perf_counter() < deadline))]):
        parts, whole = Stopwatch(step.device), Stopwatch(step.device)
        step.run(blocks.chain, parts)
        step.run(step.uncut, whole)
        chained.append(parts.ms)
        uncut.append(sum(whole.ms.values()))
    # In training, every rank waits for the slowest.
    return max(ranks.gather((chained, uncut)), key=lambda times: sum(times[1]))


def _statistics(name: str, samples: list[float]) -> dict[str, float]:
    low, median, high = map(float, np.percentile(samples, [25, 50, 75]))
    return {f"{name}_ms": median, f"{name}_spread_ms": high - low}
