"""The memory of each pipeline stage and the time of a step, from the costs of the model chunks."""

import math
from dataclasses import dataclass
from functools import cache, cached_property

from nbpkg.planning import schedule
from nbpkg.planning.costs.config import RankConfig
from nbpkg.planning.costs.cost import Cost, Params, sequential
from nbpkg.planning.costs.hardware import Duration
from nbpkg.planning.records import StageMemory
from nbpkg.planning.strategy import Strategy

_COMPRESSED_MASK_BYTES = 2048**2  # flash attention's causal mask on Ascend, for any sequence length
_REUSE_BUFFER_BYTES = 192 * 2**20  # in which --reuse-fp32-param exchanges the halves of sharded weights


@dataclass(eq=False)
class Pipeline:
    """The forward and backward passes of a step. Strategies that differ only in their optimizer share one."""

    rank: RankConfig
    strategy: Strategy
    chunks: list[Cost]  # in the order of `Strategy.chunks`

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
        if strategy.vpp > 1:  # the next input and gradient arrive early, and the last output is being sent
            buffers += 3 * rank.hidden_bytes
        if rank.workload.flash and rank.options.batch_has_mask:
            buffers += strategy.micro_batch * rank.workload.seq_length * rank.shape.length
        saved = [chunk.forward.net for chunk in self.chunks]
        temporary = [(chunk.forward.peak - chunk.forward.net, chunk.backward.peak) for chunk in self.chunks]
        in_flight, running = schedule.peak_memory(
            saved, temporary, strategy.pp, strategy.micro_batches, strategy.dualpipe
        )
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

        last = strategy.last_chunk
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
    distinct = {stage.params for stage in pipeline.stages}
    times = {params: _update_times(pipeline, strategy, params) for params in distinct}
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


def _update_times(pipeline: Pipeline, strategy: Strategy, params: Params) -> tuple[Duration, ...]:
    """Returns the times of a stage's gradient reduction, optimizer step and parameter all-gather."""
    rank = pipeline.rank
    workload, options, hardware = rank.workload, rank.options, rank.hardware

    def over_replicas(operation: str, itemsize: int) -> Duration:
        dense = hardware.duration(operation, itemsize * params.trainable_dense, strategy.dp_group)
        experts = hardware.duration(operation, itemsize * params.trainable_expert, strategy.expert_dp_group)
        return dense.then(experts)

    sharded, optimized = strategy.distributed_optimizer, _optimizer_params(params, strategy)
    reduce = over_replicas("reduce_scatter" if sharded else "all_reduce", options.gradient_bytes)
    gather = over_replicas("all_gather", workload.element_bytes if sharded else 0)
    update = hardware.duration("optimize", 4 * optimized)
    if options.optimizer_swaps:
        update = update.then(Duration(2 * hardware.host_copy_ms(12 * optimized)))
    if (
        (workload.tied or workload.mtp_layers)
        and pipeline.strategy.last_chunk % strategy.pp
        and not workload.lora
    ):
        size = options.gradient_bytes * rank.word_embedding_params
        update = update.then(hardware.duration("all_reduce", size, strategy.embedding_group))
    return reduce, update, gather


def _optimizer_params(params: Params, strategy: Strategy) -> int:
    """Returns the number of parameters whose optimizer state is on one rank."""
    if not strategy.distributed_optimizer:
        return params.trainable
    dense = math.ceil(params.trainable_dense / strategy.dp_group.size)
    return dense + math.ceil(params.trainable_expert / strategy.expert_dp_group.size)


def stage_memory(pipeline: Pipeline, strategy: Strategy) -> list[StageMemory]:
    """Returns the memory of one rank of each stage: between steps, and at the peak of the first and later steps."""
    rank, options, workload = pipeline.rank, pipeline.rank.options, pipeline.rank.workload
    master_bytes = 0 if workload.dtype == "float32" else 2 if options.reuse_fp32_param else 4

    @cache  # most stages differ only in their activations
    def static_memory(params: Params, layers: int, first: bool, last: bool) -> tuple[int, ...]:
        optimized = _optimizer_params(params, strategy)
        on_device = 0 if options.optimizer_swaps else optimized
        weights, gradients = workload.element_bytes * params.total, options.gradient_bytes * params.trainable
        moments = options.moment_bytes * on_device
        optimizer, buffers = master_bytes * on_device + moments, _buffer_bytes(rank, layers)
        # Half-precision gradients are upcast for the update, and that copy stays until the next step begins.
        upcast = 4 * optimized if options.gradient_bytes == 2 else 0
        # Each chunk that receives its input keeps the last one, with its gradient.
        received = 2 * rank.hidden_bytes * (pipeline.strategy.vpp - first)
        held = weights + gradients + optimizer + buffers + upcast + received
        update_peak = held + _update_workspace(rank, strategy, optimized, first, last)
        return weights, gradients, optimizer, moments, buffers, held, update_peak

    stages, last = [], pipeline.strategy.last_chunk % strategy.pp
    for index, (activations, temporary) in enumerate(pipeline.peak_activations):
        weights, gradients, optimizer, moments, buffers, held, update_peak = static_memory(
            pipeline.stages[index].params, strategy.layers[index], index == 0, index == last
        )
        state = weights + gradients + optimizer
        passes_peak = state + buffers + activations + temporary
        peak = max(passes_peak, update_peak)
        if update_peak > passes_peak:
            activations = 0
        stages.append(
            StageMemory(
                weights_bytes=weights,
                gradients_bytes=gradients,
                optimizer_bytes=optimizer,
                activation_bytes=activations,
                transient_bytes=peak - state - activations,
                peak_bytes=peak,
                held_bytes=held,
                # Adam allocates its moments in its first update.
                first_step_peak_bytes=max(passes_peak - moments, update_peak),
            )
        )
    return stages


def _buffer_bytes(rank: RankConfig, layers: int) -> int:
    """Returns the size of the buffers, rotary tables and masks that stay from step to step."""
    workload, size = rank.workload, rank.trace.persistent
    if workload.kernels == "mindspeed" and workload.flash:
        has_mask_per_layer = workload.legacy and not 0 < workload.window < workload.seq_length
        size += layers * workload.seq_length**2 if has_mask_per_layer else _COMPRESSED_MASK_BYTES
    if workload.kernels == "transformer_engine" and rank.options.fused_accumulation:
        # It keeps one dummy weight gradient of each shape.
        size += workload.element_bytes * sum(rank.trace.matrix_sizes(embedding=False, head=False))
    return size


def _update_workspace(rank: RankConfig, strategy: Strategy, optimized: int, first: bool, last: bool) -> int:
    """Returns the temporary bytes of the optimizer step, which are mostly copies of the largest matrix."""
    options = rank.options
    largest = min(max(rank.trace.matrix_sizes(embedding=first, head=last), default=0), optimized)
    sizes = [0]
    if options.old:  # gradient clipping is not in place
        sizes.append(4 * largest)
    if options.moment_bytes == 4:  # both moments are upcast, beside one more float32 result
        sizes.append(12 * largest)
    if options.reuse_fp32_param:
        is_sharded = strategy.distributed_optimizer and strategy.dp_group.size > 1
        sizes.append(_REUSE_BUFFER_BYTES if is_sharded else 4 * largest)
    if options.optimizer_swaps:
        sizes.append(12 * max(largest, optimized // options.optimizer_swaps))
    return max(sizes)
