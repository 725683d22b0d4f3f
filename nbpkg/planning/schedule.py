"""Megatron's one-forward-one-backward schedule, with or without virtual stages.

`passes` is the schedule. When a step ends, and what a stage holds on the way, are both read from it.
"""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

Times = Sequence[
    tuple[float, float]
]  # each chunk's forward and backward for one micro-batch, in the model's order


class Event(NamedTuple):
    """One pass of one micro-batch through one chunk of the model. Chunk `n` lies on stage `n % pp`."""

    chunk: int
    backward: bool
    micro_batch: int


class Slot(NamedTuple):
    """When a stage works on an event."""

    stage: int
    chunk: int
    backward: bool
    micro_batch: int
    start: float
    end: float


class Moment(NamedTuple):
    """A pass through a stage's `virtual`th chunk, and the micro-batches that each of its chunks holds meanwhile."""

    virtual: int
    backward: bool
    in_flight: tuple[int, ...]  # with the one at work


def passes(stage: int, pp: int, vpp: int, count: int) -> list[Event]:
    """Returns what a stage does with `count` micro-batches, in order."""
    turns = [  # `pp` micro-batches go through one chunk before any goes through the next
        (virtual, number)
        for first in range(0, count, pp)
        for virtual in range(vpp)
        for number in range(first, min(first + pp, count))
    ]
    forward = [Event(virtual * pp + stage, False, number) for virtual, number in turns]
    backward = [Event((vpp - 1 - virtual) * pp + stage, True, number) for virtual, number in turns]
    later_stages = pp - 1 - stage
    warm_up = later_stages if vpp == 1 else 2 * later_stages + (vpp - 1) * pp
    steady = [event for pair in zip(forward[warm_up:], backward, strict=False) for event in pair]
    return forward[:warm_up] + steady + backward[len(steady) // 2 :]


def fullest_moments(stage: int, pp: int, vpp: int, count: int) -> list[Moment]:
    """Returns the moments at which a stage may be at its fullest, whatever its chunks' sizes."""
    in_flight = [0] * vpp
    seen: set[tuple[int, bool, tuple[int, ...]]] = set()
    for chunk, backward, _ in passes(stage, pp, vpp, _telling(pp, vpp, count)):
        virtual = chunk // pp
        if not backward:
            in_flight[virtual] += 1
        seen.add((virtual, backward, tuple(in_flight)))
        if backward:
            in_flight[virtual] -= 1
    return [Moment(*each) for each in sorted(seen)]


def _telling(pp: int, vpp: int, count: int) -> int:
    """Returns how many micro-batches it takes to see every such moment. Later ones repeat these."""
    return min(count, pp if vpp == 1 else 4 * pp)


@lru_cache(maxsize=256)
def _moment_table(pp: int, vpp: int, count: int) -> np.ndarray:
    """Returns (stage, moment, column), where the columns are the chunk, the direction, and what is in flight."""
    stages = [
        [
            (virtual * pp + stage, backward, *held)
            for virtual, backward, held in fullest_moments(stage, pp, vpp, count)
        ]
        for stage in range(pp)
    ]
    most = max(map(len, stages))
    return np.array([moments + moments[:1] * (most - len(moments)) for moments in stages])


def fullest(kept: Sequence[int], added: Sequence[tuple[int, int]], pp: int, count: int) -> tuple[Any, Any]:
    """Returns two arrays: what each stage has in flight at its fullest moment, and what the pass at work adds.

    Each chunk keeps `kept` bytes of a micro-batch, and has `added` more during its forward and its backward.
    """
    vpp, stages = len(kept) // pp, np.arange(pp)
    moments = _moment_table(pp, vpp, _telling(pp, vpp, count))
    in_flight = np.einsum("smv,vs->sm", moments[..., 2:], np.array(kept).reshape(vpp, pp))
    at_work = np.array(added)[moments[..., 0], moments[..., 1]]
    worst = (in_flight + at_work).argmax(axis=1)
    return in_flight[stages, worst], at_work[stages, worst]


@lru_cache(maxsize=256)
def _in_causal_order(pp: int, vpp: int, count: int) -> list[tuple[int, Event, int]]:
    """Returns every stage's events, each with its stage and with the position of the earlier one that feeds it.

    The position is -1 if there is none.
    """
    queues = [deque(passes(stage, pp, vpp, count)) for stage in range(pp)]
    positions: dict[Event, int] = {}
    ordered: list[tuple[int, Event, int]] = []
    woken = [0]
    while woken:
        stage = woken.pop()
        while queues[stage]:
            event = queues[stage][0]
            direction = -1 if event.backward else 1
            giver = Event(event.chunk - direction, event.backward, event.micro_batch)
            if 0 <= giver.chunk < pp * vpp and giver not in positions:
                break
            positions[queues[stage].popleft()] = len(ordered)
            ordered.append((stage, event, positions.get(giver, -1)))
            woken.append((stage + direction) % pp)
    return ordered


def _play(times: np.ndarray, pp: int, count: int) -> tuple[list[Any], list[Any]]:
    """Returns when each event of `_in_causal_order` ends, and when each stage does.

    `times` has a chunk and a direction as its first two dimensions. Any further one is of separate pipelines.
    """
    durations = [list(chunk) for chunk in times]
    ends: list[Any] = []
    free_at: list[Any] = [0.0] * pp
    for stage, (chunk, backward, _), giver in _in_causal_order(pp, len(times) // pp, count):
        start = free_at[stage] if giver < 0 else np.maximum(free_at[stage], ends[giver])
        free_at[stage] = start + durations[chunk][backward]
        ends.append(free_at[stage])
    return ends, free_at


def timeline(times: Times, pp: int, count: int) -> list[Slot]:
    """Returns every pass. Each starts once its stage is free and its neighbour has delivered."""
    events = _in_causal_order(pp, len(times) // pp, count)
    ends = map(float, _play(np.array(times, float), pp, count)[0])
    return [
        Slot(stage, *event, end - times[event.chunk][event.backward], end)
        for (stage, event, _), end in zip(events, ends, strict=True)
    ]


def played(pp: int, count: int) -> int:
    """Returns how many micro-batches fill the pipeline. Each further one adds the slowest stage's time."""
    return min(count, 2 * pp)


def finish_times(times: Sequence[Times], pp: int, counts: Sequence[int]) -> np.ndarray:
    """Returns when each stage is done, in a row for each of several pipelines that have the same `played`."""
    table, filling = np.array(times, float), played(pp, counts[0])
    slowest = table.reshape(len(table), -1, pp, 2).sum(axis=(1, 3)).max(axis=1)
    ends = np.array(_play(np.ascontiguousarray(table.transpose(1, 2, 0)), pp, filling)[1])
    return (ends + (np.array(counts) - filling) * slowest).T
