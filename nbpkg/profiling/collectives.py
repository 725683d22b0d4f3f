"""Benchmarks the work of a step outside its blocks: collectives, gradient accumulation and the optimizer."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import distributed

from nbpkg.profiling.columns import CollectiveRow
from nbpkg.runtime import ranks
from nbpkg.runtime.meters import Stopwatch

_SIZES, _REPEATS = [2**12, 2**17, 2**20, 2**23, 2**26], 7  # bytes


def _adamw_step(weight: torch.Tensor, gradient: torch.Tensor) -> Callable[[], Any]:
    """Returns one fused update. On an NPU it is MindSpeed's call, which counts steps in an integer on the device."""
    if weight.device.type != "npu":
        weight.grad = gradient
        return torch.optim.AdamW([weight], fused=True).step
    mean, square = torch.zeros_like(weight), torch.zeros_like(weight)
    step = torch.ones((), dtype=torch.int64, device=weight.device)
    return lambda: torch.ops.aten._fused_adamw_(
        [weight],
        [gradient],
        [mean],
        [square],
        [],
        [step],
        lr=1e-3,
        beta1=0.9,
        beta2=0.999,
        weight_decay=0.01,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )


def _local(data: torch.Tensor) -> dict[str, Callable[[], Any]]:
    gradient = torch.zeros_like(data)
    update = _adamw_step(torch.zeros_like(data), gradient)
    return {
        "accumulate": lambda: gradient.add_(data),
        "optimize": lambda: (update(), gradient.zero_()),
    }


def _collectives(group: Any, members: list[int], data: torch.Tensor) -> dict[str, Callable[[], Any]]:
    whole = data[: len(data) // len(members) * len(members)]
    shard, other = whole[: len(whole) // len(members)].clone(), torch.empty_like(whole)

    def send() -> None:
        """Sends both ways at once, as between pipeline stages."""
        peer = members[1 - members.index(ranks.rank())]
        pair = [
            distributed.P2POp(distributed.isend, whole, peer, group),
            distributed.P2POp(distributed.irecv, other, peer, group),
        ]
        for request in distributed.batch_isend_irecv(pair):
            request.wait()

    calls = {
        "all_reduce": lambda: distributed.all_reduce(whole, group=group),
        "all_gather": lambda: distributed.all_gather_into_tensor(other, shard, group),
        "reduce_scatter": lambda: distributed.reduce_scatter_tensor(shard, whole, group=group),
        "all_to_all": lambda: distributed.all_to_all_single(other, whole, group=group),
    }
    if len(members) == 2:
        calls["send"] = send
    return calls


def _layouts() -> Iterator[list[list[int]]]:
    """Yields, for each size, groups of adjacent ranks, and groups with the largest stride."""
    world = ranks.world_size()
    for size in (size for size in range(2, world + 1) if world % size == 0):
        yield [list(range(start, start + size)) for start in range(0, world, size)]
        if size < world:
            yield [list(range(start, world, world // size)) for start in range(world // size)]


def measure_collectives(device: torch.device) -> list[CollectiveRow]:
    rows = _benchmark(_local, device, members=1, spread=1)
    for layout in _layouts():
        members = next(each for each in layout if ranks.rank() in each)
        group = distributed.new_subgroups_by_enumeration(layout)[0]
        spread = len(members) * (members[1] - members[0])
        rows += _benchmark(partial(_collectives, group, members), device, len(members), spread)
    return rows


def _benchmark(
    calls_on: Callable[[torch.Tensor], dict[str, Callable[[], Any]]],
    device: torch.device,
    members: int,
    spread: int,
) -> list[CollectiveRow]:
    rows = []
    for size in _SIZES:
        for operation, call in calls_on(torch.zeros(size // 4, device=device)).items():
            clock = Stopwatch(device)
            for repeat in range(1 + _REPEATS):
                ranks.all_gather(None)  # a barrier, so that no rank's timing includes waiting
                clock.mark(repeat)
                call()
                clock.mark(None)
            time_ms = statistics.median(list(clock.ms.values())[1:])
            rows.append(
                CollectiveRow(operation=operation, ranks=members, spread=spread, bytes=size, time_ms=time_ms)
            )
    return rows
