"""How long a step takes: the schedule, then the gradients' reduction, then the update."""

from functools import cache, partial

from nbpkg.planning.costs.blocks import Blocks
from nbpkg.planning.costs.memory import optimized_params
from nbpkg.planning.costs.part import Params
from nbpkg.planning.costs.pipeline import Pipeline
from nbpkg.planning.costs.transfers import Cost
from nbpkg.planning.strategy import Strategy


def step_time(pipeline: Pipeline, strategy: Strategy, ends: list[float]) -> Cost:
    """Returns the time of a step whose stages are done with their passes at `ends`."""
    options, measured = pipeline.blocks.setting.options, pipeline.measured
    sync_and_update = cache(partial(_sync_and_update, pipeline.blocks, strategy))
    reduced_at, update_ms = [], []
    for end, stage in zip(ends, pipeline.stages, strict=True):
        reduction, gathering, update = sync_and_update(stage.trained)
        measured = measured and reduction.measured and gathering.measured and update.measured
        hidden_reduction = stage.backward.ms if options.overlaps_gradients else 0
        hidden_gathering = stage.forward.ms if options.overlaps_weights else 0
        reduced_at.append(end + max(0, reduction.ms - hidden_reduction))
        update_ms.append(update.ms + max(0, gathering.ms - hidden_gathering))
    # Tied weights are summed, and gradients clipped, only once every stage is done.
    return Cost(max(reduced_at) + max(update_ms), measured)


def _sync_and_update(blocks: Blocks, strategy: Strategy, trained: Params) -> tuple[Cost, Cost, Cost]:
    """Returns the costs of reducing a stage's gradients, of gathering its new weights, and of the update between."""
    workload, options, transfers = blocks.setting.workload, blocks.setting.options, blocks.setting.transfers

    def among_replicas(operation: str, bytes_each: int) -> Cost:
        dense = transfers.cost(operation, bytes_each * trained.dense, strategy.replica_group)
        return dense.then(
            transfers.cost(operation, bytes_each * trained.expert, strategy.expert_replica_group)
        )

    shared = strategy.distributed_optimizer
    reduction = among_replicas("reduce_scatter" if shared else "all_reduce", options.gradient_bytes)
    gathering = among_replicas("all_gather", workload.element_bytes if shared else 0)
    optimized = optimized_params(trained, strategy)
    update = transfers.cost("optimize", 4 * optimized)
    if options.optimizer_swaps:
        update = update.then(Cost(2 * transfers.host_ms(12 * optimized), measured=False))
    if (workload.tied or workload.mtp_layers) and strategy.pp > 1 and not workload.lora:
        both_ends = strategy.pipeline_group._replace(size=2, stride=strategy.devices // 2)
        update = update.then(
            transfers.cost("all_reduce", options.gradient_bytes * blocks.word_params, both_ends)
        )
    return reduction, gathering, update
