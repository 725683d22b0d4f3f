"""What one card of a pipeline stage holds: between steps, in the first step, and in every later one."""

import math
from operator import mul

from nbpkg.planning.costs.blocks import Blocks
from nbpkg.planning.costs.part import Params, Part
from nbpkg.planning.records import StageMemory
from nbpkg.planning.schedule import fullest_moments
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


def memory_of(blocks: Blocks, strategy: Strategy, stage: int, chunks: list[Part], whole: Part) -> StageMemory:
    """Returns what a card of `stage` holds. `chunks` are its own, and `whole` is their sum."""
    workload, options = blocks.setting.workload, blocks.setting.options
    optimized = optimized_params(whole.trained, strategy)
    weights = workload.element_bytes * whole.weights.total
    gradients = options.gradient_bytes * whole.trained.total
    masters, moments = _master_bytes(blocks) * optimized, options.moment_bytes * optimized
    if options.optimizer_swaps:
        masters = moments = 0
    lasting = _lasting_bytes(blocks, strategy, stage)
    # Half-precision gradients are widened for the update, and stay so until the next step begins.
    widened = 4 * optimized if options.gradient_bytes == 2 else 0
    state = weights + gradients + masters + moments
    # Each chunk that receives its input goes on holding the last one, with its gradient.
    received = 2 * blocks.setting.hidden_bytes * (strategy.vpp - 1 if stage == 0 else strategy.vpp)
    held = state + lasting + widened + received
    update_peak = held + _update_scratch(blocks, strategy, stage, optimized)

    activations, passing = _fullest_pass(blocks, strategy, stage, chunks)
    passes_peak = state + lasting + activations + passing
    if update_peak > passes_peak:
        activations = 0
    return StageMemory(
        weights_bytes=weights,
        gradients_bytes=gradients,
        optimizer_bytes=masters + moments,
        activation_bytes=activations,
        transient_bytes=max(passes_peak, update_peak) - state - activations,
        peak_bytes=max(passes_peak, update_peak),
        held_bytes=held,
        first_step_peak_bytes=max(
            passes_peak - moments, update_peak
        ),  # Adam makes its moments in its first update
    )


def _master_bytes(blocks: Blocks) -> int:
    """Returns what each parameter's float32 copy adds."""
    if blocks.setting.workload.dtype == "float32":
        return 0
    return 2 if blocks.setting.options.master_in_weights else 4


def _fullest_pass(blocks: Blocks, strategy: Strategy, stage: int, chunks: list[Part]) -> tuple[int, int]:
    """Returns the activations in flight at the schedule's fullest moment, and what the pass at work adds to them."""
    kept = [chunk.forward.net for chunk in chunks]
    fullest = (0, 0)
    for virtual, backward, in_flight in fullest_moments(
        stage, strategy.pp, strategy.vpp, strategy.micro_batches
    ):
        chunk = chunks[virtual]
        passing = chunk.backward.peak if backward else chunk.forward.peak - chunk.forward.net
        fullest = max(fullest, (sum(map(mul, kept, in_flight)), passing), key=sum)
    activations, passing = fullest
    if (
        strategy.vpp > 1
    ):  # the next input and the next gradient arrive early, and the last output is being sent
        passing += 3 * blocks.setting.hidden_bytes
    workload = blocks.setting.workload
    if workload.flash and blocks.setting.options.batch_has_mask:
        passing += strategy.micro_batch * workload.seq_length * blocks.setting.shard.length
    return activations, passing


def _lasting_bytes(blocks: Blocks, strategy: Strategy, stage: int) -> int:
    """Returns the size of the buffers, tables and masks that stay from step to step."""
    workload, options = blocks.setting.workload, blocks.setting.options
    lasting = blocks.trace.persistent
    if workload.kernels == "mindspeed" and workload.flash:
        each_has_a_mask = workload.legacy and not 0 < workload.window < workload.seq_length
        lasting += strategy.layers[stage] * workload.seq_length**2 if each_has_a_mask else _COMPRESSED_MASK
    if workload.kernels == "transformer_engine" and options.fused_accumulation:
        # It keeps one stand-in for a gradient of each shape.
        in_layers = (
            block for name, block in blocks.trace.blocks.items() if name not in ("embedding", "head")
        )
        lasting += workload.element_bytes * sum({size for block in in_layers for size in block.matrices})
    return lasting


def _update_scratch(blocks: Blocks, strategy: Strategy, stage: int, optimized: int) -> int:
    """Returns what the update takes for a moment, mostly in copies of the largest matrix that it works on."""
    options = blocks.setting.options
    absent = {"embedding": stage > 0, "head": stage < strategy.pp - 1}
    sizes = [
        size for name, block in blocks.trace.blocks.items() if not absent.get(name) for size in block.matrices
    ]
    largest = min(max(sizes, default=0), optimized)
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
