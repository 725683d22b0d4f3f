"""Megatron's one-forward-one-backward schedule, in time."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

Times = Sequence[tuple[float, float]]  # each stage's forward and backward, for one micro-batch


class Slot(NamedTuple):
    stage: int
    backward: bool
    micro_batch: int
    start: float
    end: float


def _order(warmup: int, count: int) -> Iterator[tuple[bool, int]]:
    for number in range(count + warmup):
        yield from [(False, number)] * (number < count) + [(True, number - warmup)] * (number >= warmup)


def timeline(times: Times, count: int) -> list[Slot]:
    """Each pass starts once its stage is free and its neighbour has delivered."""
    last = len(times) - 1
    queues = [list(_order(min(last - stage, count), count))[::-1] for stage in range(last + 1)]
    ends: dict[tuple[int, bool, int], float] = {}
    free, slots, ready = [0.0] * (last + 1), [], [0]
    while ready:
        stage = ready.pop()
        while queues[stage]:
            backward, number = queues[stage][-1]
            giver, taker = (stage + 1, stage - 1) if backward else (stage - 1, stage + 1)
            if (arrival := ends.get((giver, backward, number)) if 0 <= giver <= last else 0.0) is None:
                break
            queues[stage].pop()
            start = max(free[stage], arrival)
            free[stage] = ends[stage, backward, number] = start + times[stage][backward]
            slots.append(Slot(stage, backward, number, start, free[stage]))
            ready += [taker] * (0 <= taker <= last)
    return slots


def finish_times(times: Times, count: int) -> list[float]:
    """Of each stage. Once the pipeline is full, each further micro-batch adds the slowest stage's time."""
    played = min(count, 2 * len(times))
    ends = {slot.stage: slot.end for slot in timeline(times, played)}
    return [ends[stage] + (count - played) * max(map(sum, times)) for stage in range(len(times))]
