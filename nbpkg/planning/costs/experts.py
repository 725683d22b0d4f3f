"""What a card's many experts and their dispatcher add to the dry run, in which one expert gets all the rows."""

import math

from nbpkg.planning.costs.part import Part
from nbpkg.planning.costs.setting import Setting
from nbpkg.planning.strategy import Group

_KERNELS_OF_AN_EXPERT = 4  # in forward; backward has twice as many


def _rows(setting: Setting) -> int:
    """Returns how many rows a card sends to experts."""
    return math.ceil(setting.shard.own_tokens * setting.workload.top_k * setting.workload.capacity)


def activation_bytes(setting: Setting) -> int:
    """Returns the size of the output of a card's experts' activation, however they are split."""
    return _rows(setting) * setting.workload.expert_ffn * setting.workload.element_bytes


def dispatched(part: Part, setting: Setting) -> Part:
    """Returns a layer's experts with their weights' traffic, and with what their dispatcher keeps and sends."""
    workload, options = setting.workload, setting.options
    local = workload.experts // setting.experts.size
    sent = _rows(setting) * workload.hidden * workload.element_bytes
    received, activation = sent * setting.shard.etp, activation_bytes(setting)

    # The dry run keeps the rows received, the activation with its input, and the rows that came back.
    if options.zero_memory:
        part = part.dropping(received + activation + sent, part.forward.ms / 4)
    elif not options.old:  # the router's weights are applied inside the expert
        part = part.dropping(sent).keeping(activation if workload.kernels == "mindspeed" else 0)
    elif options.fused_permute and local > 1 and not options.overlaps_dispatch:
        part = part.keeping(sent)
    if options.dispatcher == "allgather":
        part = _gathering(part, setting, received)
    else:
        exchange = setting.transfers.cost("all_to_all", sent, setting.experts)
        part = _sending(part, setting, exchange.ms, exchange.measured)
    return _with_weights(part, setting, local)


def _gathering(part: Part, setting: Setting, received: int) -> Part:
    """Every card gets the tokens of all the others, and picks those for its own experts."""
    everyone = Group(setting.experts.reach)
    gathered = setting.hidden_bytes * everyone.size
    if setting.options.old and not setting.options.overlaps_dispatch:
        part = part.keeping(gathered + received)
    exchange = setting.transfers.cost("all_gather", gathered, everyone)
    return _sending(part.with_scratch(2 * gathered, gathered), setting, exchange.ms, exchange.measured)


def _sending(part: Part, setting: Setting, one_way_ms: float, measured: bool) -> Part:
    """Adds the way to the experts and back. An overlap flag hides one of the two in each pass."""
    if not setting.options.overlaps_dispatch:
        return part.slower(2 * one_way_ms, 2 * one_way_ms, measured)
    forward_ms, backward_ms = (
        one_way_ms + setting.exposed_ms(one_way_ms, each.ms / 3) for each in (part.forward, part.backward)
    )
    return part.slower(forward_ms, backward_ms)


def _with_weights(part: Part, setting: Setting, local: int) -> Part:
    workload, options = setting.workload, setting.options
    down = workload.expert_ffn // setting.shard.etp * workload.hidden * workload.element_bytes
    up = 2 * down if workload.gated else down
    others_ms = setting.transfers.memory_ms((local - 1) * (up + down))
    if not options.grouped_experts:
        others_ms += (local - 1) * _KERNELS_OF_AN_EXPERT * setting.transfers.card.launch_us / 1e3
    elif not workload.lora:  # a grouped product gives the gradient of all the experts at once
        together = up + down if options.overlaps_dispatch else up
        part = part.with_scratch(0, local * together - up)
    return part.slower(others_ms, 2 * others_ms)
