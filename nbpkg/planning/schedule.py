"""Pipeline schedules, and the times and peak memory that follow from them.

They are Megatron's 1F1B, with or without interleaving, and MindSpeed's DualPipeV. Chunk `n` is on stage `n % pp`.
Chunks are numbered in model order, except that under DualPipeV a micro-batch passes the second `pp` in reverse.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import count, pairwise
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


def stage_schedule(stage: int, pp: int, vpp: int, micro_batches: int, dualpipe: bool) -> list[Pass]:
    """Returns a stage's passes in order: warm-up, steady state and cool-down."""
    if dualpipe:
        return _dualpipe_schedule(stage, pp, micro_batches)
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


def _dualpipe_schedule(stage: int, pp: int, micro_batches: int) -> list[Pass]:
    """Returns a stage's passes under DualPipeV. Weight gradients are not deferred."""
    f0, f1, b0, b1 = ((chunk, backward) for backward in (False, True) for chunk in (stage, pp + stage))
    later = pp - 1 - stage
    order = [f0] * 2 * later + [f0, f1] * (stage + 1) + [b1, f1] * later + [f0, b1, f1, b0] * micro_batches
    numbers = {kind: count() for kind in (f0, f1, b0, b1)}
    return [Pass(*kind, number) for kind in order if (number := next(numbers[kind])) < micro_batches]


def peak_memory(
    saved: Sequence[int],
    temporary: Sequence[tuple[int, int]],
    pp: int,
    micro_batches: int,
    dualpipe: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each stage at its peak, the bytes saved by micro-batches in flight and those of the running pass.

    Each chunk has `saved` bytes for each micro-batch in flight, and `temporary` more during forward and backward.
    """
    vpp, stages = len(saved) // pp, np.arange(pp)
    distinct = min(micro_batches, pp if vpp == 1 else 4 * pp)  # later micro-batches repeat their states
    states = _states(pp, vpp, distinct, dualpipe)
    in_flight = np.einsum("smv,vs->sm", states[..., 2:], np.array(saved).reshape(vpp, pp))
    running = np.array(temporary)[states[..., 0], states[..., 1]]
    worst = (in_flight + running).argmax(axis=1)
    return in_flight[stages, worst], running[stages, worst]


@lru_cache(maxsize=256)
def _states(pp: int, vpp: int, micro_batches: int, dualpipe: bool) -> np.ndarray:
    """Returns each stage's distinct states: the running chunk, its direction, and each chunk's count in flight."""
    stages = []
    for stage in range(pp):
        in_flight, states = [0] * vpp, set()
        for chunk, backward, _ in stage_schedule(stage, pp, vpp, micro_batches, dualpipe):
            if not backward:
                in_flight[chunk // pp] += 1
            states.add((chunk, backward, *in_flight))
            if backward:
                in_flight[chunk // pp] -= 1
        stages.append(sorted(states))
    most = max(map(len, stages))
    return np.array([states + states[:1] * (most - len(states)) for states in stages])


@lru_cache(maxsize=256)
def _topological_order(pp: int, vpp: int, micro_batches: int, dualpipe: bool) -> list[tuple[Pass, int]]:
    """Returns all stages' passes, each with the position of the earlier one that sends its input, or else -1."""
    queues = [deque(stage_schedule(stage, pp, vpp, micro_batches, dualpipe)) for stage in range(pp)]
    path = [*range(pp), *(reversed(range(pp, 2 * pp)) if dualpipe else range(pp, vpp * pp))]
    before, after = {b: a for a, b in pairwise(path)}, dict(pairwise(path))
    positions: dict[tuple[int | None, bool, int], int] = {}
    ordered: list[tuple[Pass, int]] = []
    ready = [0]
    while ready:
        queue = queues[ready.pop()]
        while queue:
            chunk, backward, number = current = queue[0]
            senders, receivers = (after, before) if backward else (before, after)
            sender = positions.get((senders.get(chunk), backward, number), -1)
            if sender < 0 and chunk in senders:
                break
            positions[queue.popleft()] = len(ordered)
            ordered.append((current, sender))
            ready.append(receivers.get(chunk, chunk) % pp)
    return ordered


def _simulate(times: np.ndarray, pp: int, micro_batches: int, dualpipe: bool) -> tuple[list[Any], list[Any]]:
    """Returns when each pass of `_topological_order` ends, and when each stage does.

    The dimensions of `times` are the chunk, the direction and, optionally, separate pipelines.
    """
    durations = [list(chunk) for chunk in times]
    ends: list[Any] = []
    free_at: list[Any] = [0.0] * pp
    for (chunk, backward, _), sender in _topological_order(pp, len(times) // pp, micro_batches, dualpipe):
        stage = chunk % pp
        start = free_at[stage] if sender < 0 else np.maximum(free_at[stage], ends[sender])
        free_at[stage] = start + durations[chunk][backward]
        ends.append(free_at[stage])
    return ends, free_at


def timeline(times: ChunkTimes, pp: int, micro_batches: int, dualpipe: bool = False) -> list[TimedPass]:
    """Returns every pass. Each starts once its stage is free and its input has arrived."""
    order = _topological_order(pp, len(times) // pp, micro_batches, dualpipe)
    ends = map(float, _simulate(np.array(times, float), pp, micro_batches, dualpipe)[0])
    return [
        TimedPass(each.chunk % pp, *each, end - times[each.chunk][each.backward], end)
        for (each, _), end in zip(order, ends, strict=True)
    ]


def finish_times(pipelines: Sequence[tuple[ChunkTimes, int, int, bool]]) -> list[list[float]]:
    """Returns when each stage finishes, for pipelines that are each given as `timeline`'s arguments.

    Only 2 × `pp` micro-batches are simulated, at once for all pipelines with the same schedule. Each further one adds
    the slowest stage's time.
    """
    by_schedule = defaultdict(list)
    for index, (times, pp, micro_batches, dualpipe) in enumerate(pipelines):
        by_schedule[pp, len(times), min(micro_batches, 2 * pp), dualpipe].append(index)
    finished: dict[int, list[float]] = {}
    for (pp, _, simulated, dualpipe), indices in by_schedule.items():
        table = np.array([pipelines[index][0] for index in indices], float)
        remaining = np.array([pipelines[index][2] for index in indices]) - simulated
        slowest = table.reshape(len(table), -1, pp, 2).sum(axis=(1, 3)).max(axis=1)
        ends = np.array(_simulate(np.ascontiguousarray(table.transpose(1, 2, 0)), pp, simulated, dualpipe)[1])
        finished.update(zip(indices, (ends + remaining * slowest).T.tolist(), strict=True))
    return [finished[index] for index in range(len(pipelines))]
