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

ChunkTimes = Sequence[tuple[float, float]] | np.ndarray  # each chunk's forward and backward time
Pass = tuple[int, bool, int]  # a chunk, whether the pass is its backward, and the micro-batch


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
    forward = [(virtual * pp + stage, False, number) for virtual, number in order]
    backward = [((vpp - 1 - virtual) * pp + stage, True, number) for virtual, number in order]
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
    return [(*kind, number) for kind in order if (number := next(numbers[kind])) < micro_batches]


def peak_memory(
    saved: Sequence[int] | np.ndarray,
    temporary: Sequence[tuple[int, int]] | np.ndarray,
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


def _simulate(
    times: np.ndarray, pp: int, micro_batches: int, dualpipe: bool
) -> tuple[dict[Any, Any], list[Any]]:
    """Returns when each pass ends, and when each stage does.

    The dimensions of `times` are the chunk, the direction and, optionally, separate pipelines.
    """
    vpp, durations = len(times) // pp, [list(chunk) for chunk in times]
    queues = [deque(stage_schedule(stage, pp, vpp, micro_batches, dualpipe)) for stage in range(pp)]
    path = [*range(pp), *(reversed(range(pp, 2 * pp)) if dualpipe else range(pp, vpp * pp))]
    senders = {b: a for a, b in pairwise(path)}, dict(pairwise(path))  # in forward, and in backward
    ends: dict[Any, Any] = {}
    free_at: list[Any] = [0.0] * pp
    ready = [0]
    while ready:
        queue = queues[stage := ready.pop()]
        while queue:
            chunk, backward, number = queue[0]
            start = free_at[stage]
            if (sender := senders[backward].get(chunk)) is not None:
                if (sent_at := ends.get((sender, backward, number))) is None:
                    break
                start = np.maximum(start, sent_at)
            free_at[stage] = ends[queue.popleft()] = start + durations[chunk][backward]
            ready.append(senders[not backward].get(chunk, chunk) % pp)
    return ends, free_at


def timeline(times: ChunkTimes, pp: int, micro_batches: int, dualpipe: bool = False) -> list[TimedPass]:
    """Returns every pass. Each starts once its stage is free and its input has arrived."""
    ends, _ = _simulate(np.array(times, float), pp, micro_batches, dualpipe)
    return [
        TimedPass(chunk % pp, chunk, backward, number, float(end - times[chunk][backward]), float(end))
        for (chunk, backward, number), end in ends.items()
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
