"""The activation memory and the time of a pipeline's model chunks, and the step time that follows from them."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

from nbpkg.planning import schedule
from nbpkg.planning.costs.config import RankConfig
from nbpkg.planning.costs.cost import Cost, Params, sequential
from nbpkg.planning.costs.hardware import Duration
from nbpkg.planning.strategy import Strategy


@dataclass(eq=False)
class Pipeline:
    """The forward and backward passes of a step. Strategies that differ only in their optimizer share one."""

    rank: RankConfig
    strategy: Strategy
    chunks: list[Cost]  # in model order

    @cached_property
    def stages(self) -> list[Cost]:
        """The sum of each stage's chunks."""
        if self.strategy.vpp == 1:
            return self.chunks
        pp, summed = self.strategy.pp, cache(lambda *chunks: sequential([*chunks]))
        return [summed(*self.chunks[stage::pp]) for stage in range(pp)]

    @cached_property
    def peak_activations(self) -> list[tuple[int, int]]:
        """For each stage at its peak, the bytes saved by the micro-batches in flight, and the temporary bytes."""
        strategy, rank, buffers = self.strategy, self.rank, 0
        if (
            strategy.vpp > 1
        ):  # the next input and gradient arrive early, and the last output is still being sent
            buffers += 3 * rank.hidden_bytes
        if rank.workload.flash and rank.options.batch_has_mask:
            buffers += strategy.micro_batch * rank.workload.seq_length * rank.shape.length
        saved = [chunk.forward.net for chunk in self.chunks]
        temporary = [(chunk.forward.peak - chunk.forward.net, chunk.backward.peak) for chunk in self.chunks]
        in_flight, running = schedule.peak_memory(saved, temporary, strategy.pp, strategy.micro_batches)
        return list(zip(in_flight.tolist(), (running + buffers).tolist(), strict=True))

    @cached_property
    def timed_chunks(self) -> list[Cost]:
        """The chunks with the time of their point-to-point sends and of gradient accumulation."""
        rank, hardware, strategy = self.rank, self.rank.hardware, self.strategy

        @cache
        def timed(chunk: Cost, first: bool, last: bool) -> Cost:
            if not rank.options.fused_accumulation:
                chunk = chunk.with_time(0, *hardware.duration("accumulate", 4 * chunk.params.trainable))
            send = hardware.duration("send", rank.hidden_bytes, strategy.pipeline_group)
            if strategy.vpp > 1 and rank.options.overlap_p2p:
                send = Duration(hardware.exposed_ms(send.ms, chunk.forward.ms))
            return chunk.with_time(0 if last else send.ms, 0 if first else send.ms, send.measured)

        last = len(self.chunks) - 1
        return [timed(chunk, index == 0, index == last) for index, chunk in enumerate(self.chunks)]

    @cached_property
    def chunk_ms(self) -> list[tuple[float, float]]:
        """The forward and backward time of each chunk, for one micro-batch."""
        return [(chunk.forward.ms, chunk.backward.ms) for chunk in self.timed_chunks]

    @cached_property
    def stage_ms(self) -> list[tuple[float, float]]:
        """The same, summed for each stage."""
        if self.strategy.vpp == 1:
            return self.chunk_ms
        pp, (forward, backward) = self.strategy.pp, zip(*self.chunk_ms, strict=True)
        return [(sum(forward[stage::pp]), sum(backward[stage::pp])) for stage in range(pp)]

    @cached_property
    def measured(self) -> bool:
        return all(chunk.measured for chunk in self.timed_chunks)


def step_time(pipeline: Pipeline, strategy: Strategy, finish_ms: list[float]) -> Duration:
    """Returns the time of a step whose stages finish their passes at `finish_ms`, then reduce and update."""
    options, measured = pipeline.rank.options, pipeline.measured
    times = {
        each: _update_times(pipeline.rank, strategy, each) for each in {s.params for s in pipeline.stages}
    }
    reduced_at, update_ms = [], []
    for finished_at, stage in zip(finish_ms, pipeline.stages, strict=True):
        reduce, update, gather = times[stage.params]
        measured = measured and reduce.measured and update.measured and gather.measured
        hidden_reduce_ms = stage.backward.ms if options.overlap_grad_reduce else 0
        hidden_gather_ms = stage.forward.ms if options.overlap_param_gather else 0
        reduced_at.append(finished_at + max(0, reduce.ms - hidden_reduce_ms))
        update_ms.append(update.ms + max(0, gather.ms - hidden_gather_ms))
    # Tied weights' gradients are summed, and all are clipped, only once every stage is done.
    return Duration(max(reduced_at) + max(update_ms), measured)


def _update_times(
    rank: RankConfig, strategy: Strategy, params: Params
) -> tuple[Duration, Duration, Duration]:
    """Returns the times of a stage's gradient reduction, optimizer step and parameter all-gather."""
    workload, options, hardware = rank.workload, rank.options, rank.hardware

    def over_replicas(operation: str, bytes_each: int) -> Duration:
        dense = hardware.duration(operation, bytes_each * params.trainable_dense, strategy.replica_group)
        experts = hardware.duration(
            operation, bytes_each * params.trainable_expert, strategy.expert_replica_group
        )
        return dense.then(experts)

    sharded, optimized = strategy.distributed_optimizer, optimizer_params(params, strategy)
    reduce = over_replicas("reduce_scatter" if sharded else "all_reduce", options.gradient_bytes)
    gather = over_replicas("all_gather", workload.element_bytes if sharded else 0)
    update = hardware.duration("optimize", 4 * optimized)
    if options.optimizer_swaps:
        update = update.then(Duration(2 * hardware.host_copy_ms(12 * optimized)))
    if (workload.tied or workload.mtp_layers) and strategy.pp > 1 and not workload.lora:
        size = options.gradient_bytes * rank.word_embedding_params
        update = update.then(hardware.duration("all_reduce", size, strategy.embedding_group))
    return reduce, update, gather


def optimizer_params(params: Params, strategy: Strategy) -> int:
    """Returns the number of parameters whose optimizer state is on one rank."""
    if not strategy.distributed_optimizer:
        return params.trainable
    dense = math.ceil(params.trainable_dense / strategy.replica_group.size)
    return dense + math.ceil(params.trainable_expert / strategy.expert_replica_group.size)
