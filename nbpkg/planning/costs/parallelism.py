"""What context and expert parallelism add to a dry run, which has one rank's tokens and a single expert."""

import math

from nbpkg.planning.costs.config import RankConfig
from nbpkg.planning.costs.cost import Cost
from nbpkg.planning.costs.timing import matmul_ms
from nbpkg.planning.strategy import Group

# The peak of merging two ring steps' outputs in float32, in output sizes. The merge moves three times as much.
_UNFUSED_MERGE = 12
_KERNELS_PER_EXPERT = 4  # in forward; backward has twice as many


def with_context_parallelism(cost: Cost, rank: RankConfig, kernel_ms: list[float]) -> Cost:
    """Adds communication to attention. `kernel_ms` is its kernel's forward and backward time, over all keys."""
    workload, ulysses, ring = rank.workload, rank.ulysses_group.size, rank.ring_group.size
    kv_heads = workload.heads if workload.latent else workload.groups
    query, key = (rank.sharded_bytes(heads * workload.score_width) for heads in (workload.heads, kv_heads))
    repeats_kv = workload.legacy or (ulysses * ring > 1 and rank.options.repeat_kv_heads)
    if workload.flash and key < query and (repeats_kv or kv_heads % (rank.shape.tp * ulysses)):
        copy_ms = rank.hardware.memory_ms(2 * (query + key))
        cost, key = cost.with_saved(2 * (query - key)).with_time(copy_ms, copy_ms), query
    if ulysses > 1:
        cost = _with_ulysses(cost, rank, query, key)
    if ring > 1:
        cost = _with_ring(cost, rank, query, key, kernel_ms)
    return cost


def _with_ulysses(cost: Cost, rank: RankConfig, query: int, key: int) -> Cost:
    """Each pass has an all-to-all for queries, keys, values and the output, which is saved in both layouts."""
    hardware, workspace = rank.hardware, query + 2 * key
    exchange_ms = sum(
        hardware.duration("all_to_all", size, rank.ulysses_group).ms + hardware.memory_ms(2 * size)
        for size in (query, key, key, query)
    )
    return cost.with_saved(query).with_workspace(workspace, workspace).with_time(exchange_ms, exchange_ms)


def _with_ring(cost: Cost, rank: RankConfig, query: int, key: int, kernel_ms: list[float]) -> Cost:
    """Each step's kernel overlaps with sending keys and values, and in backward their gradients too."""
    options, hardware, steps = rank.options, rank.hardware, rank.ring_group.size
    send_ms = hardware.duration("send", 2 * key, rank.ring_group).ms
    send_ms *= 1 if options.overlap_cp_send_recv else 2
    merge, gradients = query * (1 if options.fused_ring_update else _UNFUSED_MERGE), query + 2 * key
    forward_ms = hardware.exposed_ms(send_ms, kernel_ms[0] / steps) + hardware.memory_ms(3 * merge)
    backward_ms = hardware.exposed_ms(2 * send_ms, kernel_ms[1] / steps) + hardware.memory_ms(3 * gradients)
    # Forward has three buffers of keys and values. Backward has six, and the gradients of two steps.
    cost = cost.with_workspace(6 * key + merge, 12 * key + 2 * (query + key))
    return cost.with_time((steps - 1) * forward_ms, (steps - 1) * backward_ms)


def routed_bytes(rank: RankConfig, width: int) -> int:
    """Returns the size of an activation with `width` values for each token that a rank routes to an expert."""
    workload = rank.workload
    routed_tokens = math.ceil(rank.shape.hidden_tokens * workload.top_k * workload.capacity)
    return routed_tokens * width * workload.element_bytes


def with_expert_parallelism(cost: Cost, rank: RankConfig) -> Cost:
    """Adds the token dispatcher and a rank's other experts to a mixture-of-experts block."""
    workload, options = rank.workload, rank.options
    sent, activation = routed_bytes(rank, workload.hidden), routed_bytes(rank, workload.expert_ffn)
    received = sent * rank.shape.etp

    # The dry run saves the received tokens, the activation with its input, and the tokens that came back.
    if options.moe_zero_memory:
        cost = _with_zero_memory(cost.without_saved(sent), rank, sent, activation)
    elif not options.old:  # the router's probabilities are applied inside the expert
        cost = cost.without_saved(sent).with_saved(activation if workload.kernels == "mindspeed" else 0)
    elif options.fused_permute and rank.local_experts > 1 and not options.overlap_dispatch:
        cost = cost.with_saved(sent)
    return _with_other_experts(_with_dispatcher(cost, rank, sent, received), rank)


def _with_zero_memory(cost: Cost, rank: RankConfig, sent: int, activation: int) -> Cost:
    """Backward permutes the tokens and applies the activation again. At level 1, it also repeats fc1."""
    workload, received = rank.workload, sent * rank.shape.etp
    restore_ms = rank.hardware.memory_ms(2 * sent + 3 * activation) + _sort_ms(rank, received)
    cost = cost.without_saved(received + activation, restore_ms)
    if not rank.options.frees_expert_fc1:
        return cost
    output = activation * (2 if workload.gated else 1)
    fc1_ms = matmul_ms(2 * output / workload.element_bytes * workload.hidden, rank)
    return cost.without_saved(output, 0 if rank.options.overlap_passes else fc1_ms)  # which swaps it instead


def _sort_ms(rank: RankConfig, received: int) -> float:
    """Returns the time to sort the received tokens by local expert, or back by sender.

    Unfused, as in MindSpeed, the host waits for the counts and then handles a slice for each sender and expert.
    """
    if rank.local_experts == 1 or rank.options.allgather_dispatcher:
        return 0
    is_fused = rank.options.fused_permute and rank.workload.kernels != "mindspeed"
    slices = 1 if is_fused else rank.workload.experts * rank.shape.etp
    return rank.hardware.memory_ms(2 * received) + slices * rank.hardware.card.launch_us / 1e3


def _with_dispatcher(cost: Cost, rank: RankConfig, sent: int, received: int) -> Cost:
    """Adds dispatch and combine. An overlap flag hides one of the two in each pass, and --moe-fb-overlap both."""
    options, hardware = rank.options, rank.hardware
    if options.allgather_dispatcher:  # each rank gathers all tokens, and selects those for its own experts
        gathered = rank.hidden_bytes * rank.expert_group.span
        if options.old and not options.overlap_dispatch:
            cost = cost.with_saved(gathered + received)
        cost = cost.with_workspace(2 * gathered, gathered)
        one_way_ms, measured = hardware.duration("all_gather", gathered, Group(rank.expert_group.span))
    else:
        one_way_ms, measured = hardware.duration("all_to_all", sent, rank.expert_group)
    forward_ms = backward_ms = 2 * one_way_ms
    again_ms = one_way_ms if options.moe_zero_memory else 0  # backward dispatches the tokens again
    if options.overlap_passes:
        forward_ms = hardware.exposed_ms(forward_ms, cost.forward.ms)
        backward_ms = hardware.exposed_ms(backward_ms + again_ms, cost.backward.ms)
    elif options.overlap_dispatch:
        forward_ms = one_way_ms + hardware.exposed_ms(one_way_ms, cost.forward.ms / 3)
        backward_ms = one_way_ms + hardware.exposed_ms(one_way_ms + again_ms, cost.backward.ms / 3)
    sorts_ms = 2 * _sort_ms(rank, received)
    cost = cost.with_time(forward_ms, backward_ms, measured and not options.overlap_dispatch)
    return cost.with_time(sorts_ms, sorts_ms)


def _with_other_experts(cost: Cost, rank: RankConfig) -> Cost:
    """Adds reading their weights, and either their kernel launches or the workspace of a grouped GEMM."""
    workload, options, others = rank.workload, rank.options, rank.local_experts - 1
    fc2 = workload.expert_ffn // rank.shape.etp * workload.hidden * workload.element_bytes
    fc1 = 2 * fc2 if workload.gated else fc2
    others_ms = rank.hardware.memory_ms(others * (fc1 + fc2))
    if not options.grouped_gemm:
        others_ms += others * _KERNELS_PER_EXPERT * rank.hardware.card.launch_us / 1e3
    elif not workload.lora:  # it allocates the weight gradients of all experts at once
        gradients = fc1 + fc2 if options.overlap_dispatch else fc1
        cost = cost.with_workspace(0, rank.local_experts * gradients - fc1)
    return cost.with_time(others_ms, 2 * others_ms)
