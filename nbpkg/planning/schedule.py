"""Megatron's 1F1B pipeline schedule, with or without interleaving, and the times and peak memory that follow from it.

Model chunks are numbered in model order, and chunk `n` is on stage `n % pp`.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

ChunkTimes = Sequence[tuple[float, float]]  # each chunk's forward and backward time, for one micro-batch


class Pass(NamedTuple):
    """The forward or backward pass of one micro-batch through one chunk."""

    chunk: int
    backward: bool
    micro_batch: int


class TimedPass(NamedTuple):
    stage: int
    chunk: int
    backward: bool
    micro_batch: int
    start: float
    end: float


def stage_schedule(stage: int, pp: int, vpp: int, micro_batches: int) -> list[Pass]:
    """Returns a stage's passes in order: warm-up, steady state and cool-down."""
    order = [  # `pp` micro-batches go through one chunk before any goes through the next
        (virtual, number)
        for first in range(0, micro_batches, pp)
        for virtual in range(vpp)
        for number in range(first, min(first + pp, micro_batches))
    ]
    forward = [Pass(virtual * pp + stage, False, number) for virtual, number in order]
    backward = [Pass((vpp - 1 - virtual) * pp + stage, True, number) for virtual, number in order]
    later_stages = pp - 1 - stage
    warm_up = later_stages if vpp == 1 else 2 * later_stages + (vpp - 1) * pp
    steady = [each for pair in zip(forward[warm_up:], backward, strict=False) for each in pair]
    return forward[:warm_up] + steady + backward[len(steady) // 2 :]


def peak_memory(
    saved: Sequence[int], temporary: Sequence[tuple[int, int]], pp: int, micro_batches: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each stage at its peak, the bytes saved by micro-batches in flight and those of the running pass.

    Each chunk has `saved` bytes for each micro-batch in flight, and `temporary` more during forward and backward.
    """
    vpp, stages = len(saved) // pp, np.arange(pp)
    states = _states(pp, vpp, min(micro_batches, pp if vpp == 1 else 4 * pp))  # later ones repeat these
    in_flight = np.einsum("smv,vs->sm", states[..., 2:], np.array(saved).reshape(vpp, pp))
    running = np.array(temporary)[states[..., 0], states[..., 1]]
    worst = (in_flight + running).argmax(axis=1)
    return in_flight[stages, worst], running[stages, worst]


@lru_cache(maxsize=256)
def _states(pp: int, vpp: int, micro_batches: int) -> np.ndarray:
    """Returns each stage's distinct states: the running chunk, its direction, and each chunk's count in flight."""
    stages = []
    for stage in range(pp):
        in_flight, states = [0] * vpp, set()
        for chunk, backward, _ in stage_schedule(stage, pp, vpp, micro_batches):
            if not backward:
                in_flight[chunk // pp] += 1
            states.add((chunk, backward, *in_flight))
            if backward:
                in_flight[chunk // pp] -= 1
        stages.append(sorted(states))
    most = max(map(len, stages))
    return np.array([states + states[:1] * (most - len(states)) for states in stages])


@lru_cache(maxsize=256)
def _topological_order(pp: int, vpp: int, micro_batches: int) -> list[tuple[Pass, int]]:
    """Returns all stages' passes, each with the position of the earlier one that sends its input, or else -1."""
    queues = [deque(stage_schedule(stage, pp, vpp, micro_batches)) for stage in range(pp)]
    positions: dict[Pass, int] = {}
    ordered: list[tuple[Pass, int]] = []
    ready = [0]
    while ready:
        stage = ready.pop()
        while queues[stage]:
            current = queues[stage][0]
            direction = -1 if current.backward else 1
            sender = Pass(current.chunk - direction, current.backward, current.micro_batch)
            if 0 <= sender.chunk < pp * vpp and sender not in positions:
                break
            positions[queues[stage].popleft()] = len(ordered)
            ordered.append((current, positions.get(sender, -1)))
            ready.append((stage + direction) % pp)
    return ordered


def _simulate(times: np.ndarray, pp: int, micro_batches: int) -> tuple[list[Any], list[Any]]:
    """Returns when each pass of `_topological_order` ends, and when each stage does.

    The dimensions of `times` are the chunk, the direction and, optionally, separate pipelines.
    """
    durations = [list(chunk) for chunk in times]
    ends: list[Any] = []
    free_at: list[Any] = [0.0] * pp
    for (chunk, backward, _), sender in _topological_order(pp, len(times) // pp, micro_batches):
        stage = chunk % pp
        start = free_at[stage] if sender < 0 else np.maximum(free_at[stage], ends[sender])
        free_at[stage] = start + durations[chunk][backward]
        ends.append(free_at[stage])
    return ends, free_at


def timeline(times: ChunkTimes, pp: int, micro_batches: int) -> list[TimedPass]:
    """Returns every pass. Each starts once its stage is free and its input has arrived."""
    order = _topological_order(pp, len(times) // pp, micro_batches)
    ends = map(float, _simulate(np.array(times, float), pp, micro_batches)[0])
    return [
        TimedPass(each.chunk % pp, *each, end - times[each.chunk][each.backward], end)
        for (each, _), end in zip(order, ends, strict=True)
    ]


def finish_times(pipelines: Sequence[tuple[ChunkTimes, int, int]]) -> list[list[float]]:
    """Returns when each stage finishes, for pipelines that are each given as their times, `pp` and micro-batches.

    Only 2 × `pp` micro-batches are simulated, at once for all pipelines with the same schedule. Each further one adds
    the slowest stage's time.
    """
    by_schedule = defaultdict(list)
    for index, (times, pp, micro_batches) in enumerate(pipelines):
        by_schedule[pp, len(times), min(micro_batches, 2 * pp)].append(index)
    finished: dict[int, list[float]] = {}
    for (pp, _, simulated), indices in by_schedule.items():
        table = np.array([pipelines[index][0] for index in indices], float)
        remaining = np.array([pipelines[index][2] for index in indices]) - simulated
        slowest = table.reshape(len(table), -1, pp, 2).sum(axis=(1, 3)).max(axis=1)
        ends = np.array(_simulate(np.ascontiguousarray(table.transpose(1, 2, 0)), pp, simulated)[1])
        finished.update(zip(indices, (ends + remaining * slowest).T.tolist(), strict=True))
    return [finished[index] for index in range(len(pipelines))]
