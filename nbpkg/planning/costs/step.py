"""How long a step takes: the schedule, then the gradients' reduction, then the update."""

from functools import lru_cache
from typing import NamedTuple

from nbpkg.planning.costs.blocks import Blocks
from nbpkg.planning.costs.memory import optimized_params
from nbpkg.planning.costs.part import Params, Part
from nbpkg.planning.costs.transfers import Cost
from nbpkg.planning.schedule import finish_times
from nbpkg.planning.strategy import Strategy

_finish_times = lru_cache(maxsize=64)(finish_times)


class StepTime(NamedTuple):
    ms: float
    measured: bool  # whether every part of it is
    passes: tuple[tuple[float, float], ...]  # each chunk's forward and backward, with its transfers


def step_time(blocks: Blocks, strategy: Strategy, chunks: list[Part], stages: list[Part]) -> StepTime:
    """Returns the time of a step through these chunks. `stages` has the sum of each stage's."""
    options, pp = blocks.setting.options, strategy.pp
    sent = [_with_transfers(blocks, strategy, chunk, index) for index, chunk in enumerate(chunks)]
    passes = tuple((chunk.forward.ms, chunk.backward.ms) for chunk in sent)
    ends = _finish_times(passes, pp, strategy.micro_batches)
    measured = all(chunk.measured for chunk in sent)

    closings = {
        trained: _closing(blocks, strategy, trained) for trained in {stage.trained for stage in stages}
    }
    reduced_at, update_ms = [], []
    for end, stage in zip(ends, stages, strict=True):
        reduction, gathering, update = closings[stage.trained]
        measured = measured and reduction.measured and gathering.measured and update.measured
        hidden_reduction = stage.backward.ms if options.overlaps_gradients else 0
        hidden_gathering = stage.forward.ms if options.overlaps_weights else 0
        reduced_at.append(end + max(0, reduction.ms - hidden_reduction))
        update_ms.append(update.ms + max(0, gathering.ms - hidden_gathering))
    # Tied weights are summed, and gradients clipped, only once every stage is done.
    return StepTime(max(reduced_at) + max(update_ms), measured, passes)


def _with_transfers(blocks: Blocks, strategy: Strategy, chunk: Part, index: int) -> Part:
    """Returns a chunk with its sends to its neighbours, and with adding its gradients to their buffers."""
    setting = blocks.setting
    if not setting.options.fused_accumulation:
        adding = setting.transfers.cost("accumulate", 4 * chunk.trained.total)
        chunk = chunk.slower(0, adding.ms, adding.measured)
    send = setting.transfers.cost("send", setting.hidden_bytes, strategy.pipeline_group)
    if strategy.vpp > 1 and setting.options.overlaps_sends:
        send = Cost(setting.exposed_ms(send.ms, chunk.forward.ms), measured=False)
    forward_ms = send.ms if index < len(strategy.chunks) - 1 else 0
    return chunk.slower(forward_ms, send.ms if index > 0 else 0, send.measured)


def _total(costs: list[Cost]) -> Cost:
    return Cost(sum(cost.ms for cost in costs), all(cost.measured for cost in costs))


def _closing(blocks: Blocks, strategy: Strategy, trained: Params) -> tuple[Cost, Cost, Cost]:
    """Returns the costs of reducing a stage's gradients, of gathering its new weights, and of the update between."""
    workload, options, transfers = blocks.setting.workload, blocks.setting.options, blocks.setting.transfers

    def among_replicas(operation: str, bytes_each: int) -> Cost:
        dense = transfers.cost(operation, bytes_each * trained.dense, strategy.replica_group)
        return _total(
            [dense, transfers.cost(operation, bytes_each * trained.expert, strategy.expert_replica_group)]
        )

    shared = strategy.distributed_optimizer
    reduction = among_replicas("reduce_scatter" if shared else "all_reduce", options.gradient_bytes)
    gathering = among_replicas("all_gather", workload.element_bytes if shared else 0)
    optimized = optimized_params(trained, strategy)
    update = [transfers.cost("optimize", 4 * optimized)]
    if options.optimizer_swaps:
        update.append(Cost(2 * transfers.host_ms(12 * optimized), measured=False))
    if (workload.tied or workload.mtp_layers) and strategy.pp > 1 and not workload.lora:
        both_ends = strategy.pipeline_group._replace(size=2, stride=strategy.devices // 2)
        update.append(transfers.cost("all_reduce", options.gradient_bytes * blocks.word_params, both_ends))
    return reduction, gathering, _total(update)
