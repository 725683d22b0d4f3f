"""What context parallelism and windows change in attention, beyond the dry run of one card's tokens."""

from nbpkg.planning.costs.part import Part
from nbpkg.planning.costs.setting import Setting

_UNFUSED_MERGE = (
    12  # the peak of merging two steps' outputs in float32, in outputs; it moves three times that
)


def visible_share(length: int, window: int) -> float:
    """Returns the share of the square of scores that a causal kernel computes. A window of 0 is none."""
    seen = min(window or length, length)
    return (seen * length - seen**2 / 2) / length**2


def over_the_context(part: Part, setting: Setting, kernel_ms: tuple[float, float]) -> Part:
    """Returns attention with its exchanges. `kernel_ms` is its kernel's time in each pass, over all keys."""
    workload, ulysses = setting.workload, setting.ulysses.size
    groups = workload.heads if workload.latent else workload.groups
    query, key = (setting.sharded_bytes(count * workload.score_width) for count in (workload.heads, groups))
    split = ulysses * setting.ring.size > 1
    asked_to_repeat = workload.legacy or (split and setting.options.repeats_keys)
    if workload.flash and key < query and (asked_to_repeat or groups % (setting.shard.tp * ulysses)):
        copy_ms = setting.transfers.memory_ms(2 * (query + key))
        part, key = part.keeping(2 * (query - key)).slower(copy_ms, copy_ms), query
    if ulysses > 1:
        part = _exchanging_heads(part, setting, query, key)
    if setting.ring.size > 1:
        part = _round_a_ring(part, setting, query, key, kernel_ms)
    return part


def _exchanging_heads(part: Part, setting: Setting, query: int, key: int) -> Part:
    """Ulysses: queries, keys, values and the output each cross once a pass. The output is kept on both sides."""
    transfers = setting.transfers
    exchange_ms = sum(
        transfers.cost("all_to_all", size, setting.ulysses).ms + transfers.memory_ms(2 * size)
        for size in (query, key, key, query)
    )
    return part.keeping(query).with_scratch(query + 2 * key, query + 2 * key).slower(exchange_ms, exchange_ms)


def _round_a_ring(part: Part, setting: Setting, query: int, key: int, kernel_ms: tuple[float, float]) -> Part:
    """Keys and values go round beside each step's kernel, and in backward their gradients do too."""
    options, transfers, steps = setting.options, setting.transfers, setting.ring.size
    send_ms = transfers.cost("send", 2 * key, setting.ring).ms * (1 if options.duplex_ring else 2)
    merge = query * (1 if options.fused_ring_update else _UNFUSED_MERGE)
    forward_ms = setting.exposed_ms(send_ms, kernel_ms[0] / steps) + transfers.memory_ms(3 * merge)
    backward_ms = setting.exposed_ms(2 * send_ms, kernel_ms[1] / steps) + transfers.memory_ms(
        3 * (query + 2 * key)
    )
    # Forward has three buffers of keys and values. Backward has six, and the gradients of two steps.
    part = part.with_scratch(6 * key + merge, 12 * key + 2 * (query + key))
    return part.slower((steps - 1) * forward_ms, (steps - 1) * backward_ms)
