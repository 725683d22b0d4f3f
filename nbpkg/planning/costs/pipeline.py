"""The memory of each pipeline stage and the time of a step, from the costs of the model chunks."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from nbpkg.planning import schedule
from nbpkg.planning.costs.blocks import Layout
from nbpkg.planning.costs.config import RankConfig
from nbpkg.planning.costs.cost import Cost, Params, sequential
from nbpkg.planning.costs.hardware import Duration
from nbpkg.planning.records import StageMemory
from nbpkg.planning.strategy import Group, Strategy

_COMPRESSED_MASK_BYTES = 2048**2  # flash attention's causal mask on Ascend, for any sequence length
_REUSE_BUFFER_BYTES = 192 * 2**20  # in which --reuse-fp32-param exchanges the halves of sharded weights


@dataclass(eq=False)
class Pipeline:
    """The forward and backward passes of a step. Strategies that differ only in their optimizer share one."""

    rank: RankConfig
    strategy: Strategy
    layout: Layout
    chunks: list[Cost]  # those of `layout.chunks`

    @cached_property
    def stages(self) -> list[Cost]:
        """The sum of the chunks of each of `layout.stages`."""
        return [_summed(*[self.chunks[index] for index in stage]) for stage in self.layout.stages]

    @cached_property
    def peak_activations(self) -> list[tuple[int, int]]:
        """For each stage at its peak, the bytes saved by the micro-batches in flight, and the temporary bytes."""
        strategy, rank, buffers = self.strategy, self.rank, 0
        if strategy.vpp > 1:  # the next input and gradient arrive early, and the last output is being sent
            buffers += 3 * rank.hidden_bytes
        if rank.workload.flash and rank.options.batch_has_mask:
            buffers += strategy.micro_batch * rank.workload.seq_length * rank.shape.length
        sizes = [(x.forward.net, x.forward.peak - x.forward.net, x.backward.peak) for x in self.chunks]
        table = np.array(sizes)[self.layout.chunk_indices]
        saved, temporary = table[:, 0], table[:, 1:]
        in_flight, running = schedule.peak_memory(
            saved, temporary, strategy.pp, strategy.micro_batches, strategy.dualpipe
        )
        return list(zip(in_flight.tolist(), (running + buffers).tolist(), strict=True))

    @cached_property
    def timed_chunks(self) -> list[Cost]:
        """The chunks with the time of their point-to-point sends and of gradient accumulation."""
        rank, hardware, strategy = self.rank, self.rank.hardware, self.strategy
        send, timed = hardware.duration("send", rank.hidden_bytes, strategy.pipeline_group), []
        is_overlapped = strategy.vpp > 1 and rank.options.overlap_p2p
        for chunk, (_, first, last) in zip(self.chunks, self.layout.chunks, strict=True):
            if not rank.options.fused_accumulation:
                chunk = chunk.with_time(0, *hardware.duration("accumulate", 4 * chunk.params.trainable))
            ms = hardware.exposed_ms(send.ms, chunk.forward.ms) if is_overlapped else send.ms
            is_measured = send.measured and not is_overlapped
            timed.append(chunk.with_time(0 if last else ms, 0 if first else ms, is_measured))
        return timed

    @cached_property
    def chunk_ms(self) -> np.ndarray:
        """The forward and backward time of each of `Strategy.chunks`, for one micro-batch."""
        times = [(chunk.forward.ms, chunk.backward.ms) for chunk in self.timed_chunks]
        return np.array(times)[self.layout.chunk_indices]

    @cached_property
    def stage_ms(self) -> list[tuple[float, float]]:
        """The same, summed for each stage."""
        stages = ([self.timed_chunks[index] for index in stage] for stage in self.layout.stages)
        sums = [(sum(x.forward.ms for x in stage), sum(x.backward.ms for x in stage)) for stage in stages]
        return [sums[index] for index in self.layout.stage_indices]

    @cached_property
    def measured(self) -> bool:
        return all(chunk.measured for chunk in self.timed_chunks)


@lru_cache(maxsize=4096)
def _summed(*chunks: Cost) -> Cost:
    return sequential([*chunks])


class _Replicas(NamedTuple):
    """The ranks that have the same weights as one rank."""

    dense: Group
    experts: Group
    embedding: Group  # of one rank, if the embedding and the head are on the same stage
    sharded: bool  # whether they shard the optimizer state

    @classmethod
    def of(cls, pipeline: Pipeline, strategy: Strategy) -> "_Replicas":
        embedding = strategy.embedding_group if pipeline.strategy.last_chunk % strategy.pp else Group(1)
        return cls(strategy.dp_group, strategy.expert_dp_group, embedding, strategy.distributed_optimizer)

    def optimized(self, params: Params) -> int:
        """Returns the number of parameters whose optimizer state is on one rank."""
        if not self.sharded:
            return params.trainable
        dense = math.ceil(params.trainable_dense / self.dense.size)
        return dense + math.ceil(params.trainable_expert / self.experts.size)


def step_time(pipeline: Pipeline, strategy: Strategy, finish_ms: list[float]) -> Duration:
    """Returns the time of a step whose stages finish their passes at `finish_ms`, then reduce and update."""
    options, measured, replicas = pipeline.rank.options, pipeline.measured, _Replicas.of(pipeline, strategy)
    reduce_ms, update_ms = [], []
    for stage in pipeline.stages:
        reduce, update, gather = _update_times(pipeline.rank, replicas, stage.params)
        measured = measured and reduce.measured and update.measured and gather.measured
        hidden_reduce_ms = stage.backward.ms if options.overlap_grad_reduce else 0
        hidden_gather_ms = stage.forward.ms if options.overlap_param_gather else 0
        reduce_ms.append(max(0, reduce.ms - hidden_reduce_ms))
        update_ms.append(update.ms + max(0, gather.ms - hidden_gather_ms))
    reduced_at = [ms + reduce_ms[n] for ms, n in zip(finish_ms, pipeline.layout.stage_indices, strict=True)]
    # Tied weights' gradients are summed, and all are clipped, only once every stage is done.
    return Duration(max(reduced_at) + max(update_ms), measured)


@lru_cache(maxsize=256)
def _update_times(rank: RankConfig, replicas: _Replicas, params: Params) -> tuple[Duration, ...]:
    """Returns the times of a stage's gradient reduction, optimizer step and parameter all-gather."""
    workload, options, hardware = rank.workload, rank.options, rank.hardware

    def over_replicas(operation: str, itemsize: int) -> Duration:
        dense = hardware.duration(operation, itemsize * params.trainable_dense, replicas.dense)
        return dense.then(hardware.duration(operation, itemsize * params.trainable_expert, replicas.experts))

    sharded, optimized = replicas.sharded, replicas.optimized(params)
    reduce = over_replicas("reduce_scatter" if sharded else "all_reduce", options.gradient_bytes)
    gather = over_replicas("all_gather", workload.element_bytes if sharded else 0)
    update = hardware.duration("optimize", 4 * optimized)
    if options.optimizer_swaps:
        update = update.then(Duration(2 * hardware.host_copy_ms(12 * optimized)))
    if (workload.tied or workload.mtp_layers) and not workload.lora:
        size = options.gradient_bytes * rank.word_embedding_params
        update = update.then(hardware.duration("all_reduce", size, replicas.embedding))
    return reduce, update, gather


def stage_memory(pipeline: Pipeline, strategy: Strategy) -> list[StageMemory]:
    """Returns the memory of one rank of each stage: between steps, and at the peak of the first and later steps."""
    replicas, layout, static, stages = _Replicas.of(pipeline, strategy), pipeline.layout, [], []
    last = pipeline.strategy.last_chunk % strategy.pp
    for index, cost in enumerate(pipeline.stages):
        stage = layout.stage_indices.index(index)
        place = strategy.layers[stage], pipeline.strategy.vpp, stage == 0, stage == last
        static.append(_static_memory(pipeline.rank, replicas, cost.params, *place))
    for index, (saved, temporary) in zip(layout.stage_indices, pipeline.peak_activations, strict=True):
        weights, gradients, optimizer, moments, buffers, held, update_peak = static[index]
        state = weights + gradients + optimizer
        peak = state + buffers + saved + temporary
        first_peak = max(peak - moments, update_peak)  # Adam allocates its moments in its first update
        if update_peak > peak:
            peak, saved = update_peak, 0
        parts = weights, gradients, optimizer, saved, peak - state - saved, peak, held, first_peak
        stages.append(tuple.__new__(StageMemory, parts))  # much faster than its constructor
    return stages


@lru_cache(maxsize=256)
def _static_memory(
    rank: RankConfig, replicas: _Replicas, params: Params, layers: int, vpp: int, first: bool, last: bool
) -> tuple[int, ...]:
    """Returns the sizes that do not depend on a stage's activations."""
    options, workload, optimized = rank.options, rank.workload, replicas.optimized(params)
    master_bytes = 0 if workload.dtype == "float32" else 2 if options.reuse_fp32_param else 4
    on_device = 0 if options.optimizer_swaps else optimized
    weights, gradients = workload.element_bytes * params.total, options.gradient_bytes * params.trainable
    moments = options.moment_bytes * on_device
    optimizer, buffers = master_bytes * on_device + moments, _buffer_bytes(rank, layers)
    # Half-precision gradients are upcast for the update, and that copy stays until the next step begins.
    upcast = 4 * optimized if options.gradient_bytes == 2 else 0
    # Each chunk that receives its input keeps the last one, with its gradient.
    received = 2 * rank.hidden_bytes * (vpp - first)
    held = weights + gradients + optimizer + buffers + upcast + received
    update_peak = held + _update_workspace(rank, replicas, optimized, first, last)
    return weights, gradients, optimizer, moments, buffers, held, update_peak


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


def _update_workspace(rank: RankConfig, replicas: _Replicas, optimized: int, first: bool, last: bool) -> int:
    """Returns the temporary bytes of the optimizer step, which are mostly copies of the largest matrix."""
    options = rank.options
    largest = min(max(rank.trace.matrix_sizes(embedding=first, head=last), default=0), optimized)
    sizes = [0]
    if options.old:  # gradient clipping is not in place
        sizes.append(4 * largest)
    if options.moment_bytes == 4:  # both moments are upcast, beside one more float32 result
        sizes.append(12 * largest)
    if options.reuse_fp32_param:
        is_sharded = replicas.sharded and replicas.dense.size > 1
        sizes.append(_REUSE_BUFFER_BYTES if is_sharded else 4 * largest)
    if options.optimizer_swaps:
        sizes.append(12 * max(largest, optimized // options.optimizer_swaps))
    return max(sizes)
