"""The memory of one rank of each pipeline stage: between steps, and at the peak of the first and of later steps."""

from functools import cache

from nbpkg.planning.costs.config import RankConfig
from nbpkg.planning.costs.cost import Params
from nbpkg.planning.costs.pipeline import Pipeline, optimizer_params
from nbpkg.planning.records import StageMemory
from nbpkg.planning.strategy import Strategy

_COMPRESSED_MASK_BYTES = 2048**2  # flash attention's causal mask on Ascend, for any sequence length
_REUSE_BUFFER_BYTES = 192 * 2**20  # in which --reuse-fp32-param exchanges the halves of sharded weights


def stage_memory(pipeline: Pipeline, strategy: Strategy) -> list[StageMemory]:
    """Returns the memory of one rank of each stage."""
    rank, options, workload = pipeline.rank, pipeline.rank.options, pipeline.rank.workload
    master_bytes = 0 if workload.dtype == "float32" else 2 if options.reuse_fp32_param else 4

    @cache  # most stages are alike, but for their activations
    def static_memory(params: Params, layers: int, first: bool, last: bool) -> tuple[int, ...]:
        optimized = optimizer_params(params, strategy)
        on_device = 0 if options.optimizer_swaps else optimized
        weights, gradients = workload.element_bytes * params.total, options.gradient_bytes * params.trainable
        moments = options.moment_bytes * on_device
        optimizer, buffers = master_bytes * on_device + moments, _buffer_bytes(rank, layers)
        # Half-precision gradients are upcast for the update, and that copy stays until the next step begins.
        upcast = 4 * optimized if options.gradient_bytes == 2 else 0
        # Each chunk that receives its input keeps the last one, with its gradient.
        received = 2 * rank.hidden_bytes * (strategy.vpp - 1 if first else strategy.vpp)
        held = weights + gradients + optimizer + buffers + upcast + received
        update_peak = held + _update_workspace(rank, strategy, optimized, first, last)
        return weights, gradients, optimizer, moments, buffers, held, update_peak

    stages, last = [], strategy.pp - 1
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
        is_sharded = strategy.distributed_optimizer and strategy.replica_group.size > 1
        sizes.append(_REUSE_BUFFER_BYTES if is_sharded else 4 * largest)
    if options.optimizer_swaps:
        sizes.append(12 * max(largest, optimized // options.optimizer_swaps))
    return max(sizes)
