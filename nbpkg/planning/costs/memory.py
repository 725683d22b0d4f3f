"""What one card of a pipeline stage holds: between steps, in the first step, and in every later one."""

import math
from functools import cache, partial
from typing import NamedTuple

from nbpkg.planning.costs.blocks import Blocks
from nbpkg.planning.costs.part import Params
from nbpkg.planning.costs.pipeline import Pipeline
from nbpkg.planning.records import StageMemory
from nbpkg.planning.strategy import Strategy

_COMPRESSED_MASK = 2048**2  # what flash attention takes on Ascend, whatever the length
_CONVERSION_BUFFERS = 192 * 2**20  # in which --reuse-fp32-param exchanges the halves of shared weights


def optimized_params(trained: Params, strategy: Strategy) -> int:
    """Returns the number of parameters whose optimizer state one card keeps."""
    if not strategy.distributed_optimizer:
        return trained.total
    return math.ceil(trained.dense / strategy.replica_group.size) + math.ceil(
        trained.expert / strategy.expert_replica_group.size
    )


class _State(NamedTuple):
    """What a card holds whatever is in flight."""

    weights: int
    gradients: int
    masters: int
    moments: int
    lasting: int
    held: int  # between steps
    update_peak: int


def memory_of(pipeline: Pipeline, strategy: Strategy) -> list[StageMemory]:
    """Returns what a card of each stage holds."""
    found, last = [], strategy.pp - 1
    state_of = cache(partial(_state, pipeline.blocks, strategy))
    for stage, (whole, (activations, passing)) in enumerate(
        zip(pipeline.stages, pipeline.fullest, strict=True)
    ):
        weights, gradients, masters, moments, lasting, held, update_peak = state_of(
            whole.weights, whole.trained, strategy.layers[stage], stage == 0, stage == last
        )
        state = weights + gradients + masters + moments
        passes_peak = state + lasting + activations + passing
        peak = max(passes_peak, update_peak)
        if update_peak > passes_peak:
            activations = 0
        found.append(
            StageMemory(
                weights_bytes=weights,
                gradients_bytes=gradients,
                optimizer_bytes=masters + moments,
                activation_bytes=activations,
                transient_bytes=peak - state - activations,
                peak_bytes=peak,
                held_bytes=held,
                # Adam makes its moments in its first update.
                first_step_peak_bytes=max(passes_peak - moments, update_peak),
            )
        )
    return found


def _state(
    blocks: Blocks, strategy: Strategy, params: Params, trained: Params, layers: int, first: bool, last: bool
) -> _State:
    workload, options = blocks.setting.workload, blocks.setting.options
    optimized = optimized_params(trained, strategy)
    weights = workload.element_bytes * params.total
    gradients = options.gradient_bytes * trained.total
    masters, moments = _master_bytes(blocks) * optimized, options.moment_bytes * optimized
    if options.optimizer_swaps:
        masters = moments = 0
    lasting = _lasting_bytes(blocks, layers)
    # Half-precision gradients are widened for the update, and stay so until the next step begins.
    widened = 4 * optimized if options.gradient_bytes == 2 else 0
    # Each chunk that receives its input goes on holding the last one, with its gradient.
    received = 2 * blocks.setting.hidden_bytes * (strategy.vpp - 1 if first else strategy.vpp)
    held = weights + gradients + masters + moments + lasting + widened + received
    scratch = _update_scratch(blocks, strategy, optimized, first, last)
    return _State(weights, gradients, masters, moments, lasting, held, held + scratch)


def _master_bytes(blocks: Blocks) -> int:
    """Returns what each parameter's float32 copy adds."""
    if blocks.setting.workload.dtype == "float32":
        return 0
    return 2 if blocks.setting.options.master_in_weights else 4


def _lasting_bytes(blocks: Blocks, layers: int) -> int:
    """Returns the size of the buffers, tables and masks that stay from step to step."""
    workload, options = blocks.setting.workload, blocks.setting.options
    lasting = blocks.trace.persistent
    if workload.kernels == "mindspeed" and workload.flash:
        each_has_a_mask = workload.legacy and not 0 < workload.window < workload.seq_length
        lasting += layers * workload.seq_length**2 if each_has_a_mask else _COMPRESSED_MASK
    if workload.kernels == "transformer_engine" and options.fused_accumulation:
        # It keeps one stand-in for a gradient of each shape.
        in_layers = (
            block for name, block in blocks.trace.blocks.items() if name not in ("embedding", "head")
        )
        lasting += workload.element_bytes * sum({size for block in in_layers for size in block.matrices})
    return lasting


def _update_scratch(blocks: Blocks, strategy: Strategy, optimized: int, first: bool, last: bool) -> int:
    """Returns what the update takes for a moment, mostly in copies of the largest matrix that it works on."""
    options = blocks.setting.options
    largest = min(blocks.largest_matrix(first, last), optimized)
    shared = strategy.distributed_optimizer and strategy.replica_group.size > 1
    needs = [0]
    if options.old:  # clipping is not in place
        needs.append(4 * largest)
    if options.moment_bytes == 4:  # both moments are widened, beside one more float32 result
        needs.append(12 * largest)
    if options.master_in_weights:
        needs.append(_CONVERSION_BUFFERS if shared else 4 * largest)
    if options.optimizer_swaps:
        needs.append(12 * max(largest, optimized // options.optimizer_swaps))
    return max(needs)
