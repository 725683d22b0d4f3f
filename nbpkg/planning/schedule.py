"""Megatron's one-forward-one-backward schedule, in time."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Times = Sequence[tuple[float, float]]  # each stage's forward and backward, for one micro-batch


class Slot(NamedTuple):
    """One pass of one micro-batch through one stage."""

    stage: int
    backward: bool
    micro_batch: int
    start: float
    end: float


def _order(warmup: int, count: int) -> Iterator[tuple[bool, int]]:
    """Yields a stage's passes in turn, each as whether it is a backward one, and its micro-batch."""
    for number in range(count + warmup):
        if number < count:
            yield False, number
        if number >= warmup:
            yield True, number - warmup


def timeline(times: Times, count: int) -> list[Slot]:
    """Returns every pass. Each starts once its stage is free and its neighbour has delivered."""
    stages = range(len(times))
    queues = [deque(_order(min(stages[-1] - stage, count), count)) for stage in stages]
    ends: dict[tuple[int, bool, int], float] = {}
    free_at = [0.0] * len(stages)
    slots = []
    ready = [0]
    while ready:
        stage = ready.pop()
        forward_time, backward_time = times[stage]
        while queues[stage]:
            backward, number = queues[stage][0]
            giver, taker = (stage + 1, stage - 1) if backward else (stage - 1, stage + 1)
            arrival = ends.get((giver, backward, number)) if giver in stages else 0.0
            if arrival is None:
                break
            queues[stage].popleft()
            start = max(free_at[stage], arrival)
            end = start + (backward_time if backward else forward_time)
            free_at[stage] = ends[stage, backward, number] = end
            slots.append(Slot(stage, backward, number, start, end))
            if taker in stages:
                ready.append(taker)
    return slots


def finish_times(times: Times, count: int) -> list[float]:
    """Returns when each stage is done with `count` micro-batches.

    Once the pipeline is full, each further micro-batch adds the slowest stage's time.
    """
    played = min(count, 2 * len(times))
    ends = {slot.stage: slot.end for slot in timeline(times, played)}
    remainder = (count - played) * max(map(sum, times))
    return [ends[stage] + remainder for stage in range(len(times))]
