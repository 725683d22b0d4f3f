"""How long a traced block takes: by the card's specification, or at the pace that a profile measured."""

from typing import NamedTuple

from nbpkg.planning.costs.attention import visible_share
from nbpkg.planning.costs.profiled import ProfiledTimes, traced_parts
from nbpkg.planning.costs.setting import Setting
from nbpkg.planning.strategy import Group
from nbpkg.planning.tracing.traces import Pass, ShardTrace, TracedBlock

_USUAL_HEAD = 128  # the size for which a card's `attention_efficiency` holds


class Timed(NamedTuple):
    """A block's time in forward and in backward."""

    ms: tuple[float, float]
    attention_ms: tuple[float, float]  # the part of that in flash attention's kernel
    measured: bool


def timed(
    block: TracedBlock,
    row: str,
    setting: Setting,
    trace: ShardTrace,
    profile: ProfiledTimes | None,
    window: int,
) -> Timed:
    """Returns a block's times. In a profile it is part of the embedding, of the head or of a `row` kind of layer."""
    workload, shard = setting.workload, setting.shard
    keys_per_query = visible_share(workload.seq_length, window) * workload.seq_length / shard.length
    paces, exact = (1.0, 1.0), False
    if profile:
        paces, exact = _paces(row, setting, trace, profile)
        exact = exact and keys_per_query == 0.5 and not (setting.options.fused_collectives and shard.tp > 1)
    totals, kernels = [], []
    for work, backward, pace in zip((block.forward, block.backward), (False, True), paces, strict=True):
        attention_ms = _attention_ms(work, setting) * keys_per_query
        collectives_ms = _collectives_ms(work, setting, backward, setting.options.fused_collectives)
        totals.append(pace * (_local_ms(work, setting) + attention_ms + collectives_ms))
        kernels.append(pace * attention_ms)
    return Timed((totals[0], totals[1]), (kernels[0], kernels[1]), exact)


def _paces(
    row: str, setting: Setting, trace: ShardTrace, profile: ProfiledTimes
) -> tuple[tuple[float, float], bool]:
    """Returns a profile's times as multiples of the estimates of the same work, and whether they are of this shard."""
    measured = profile.of(setting.shard, row)
    blocks = traced_parts(trace, row)

    def estimate_ms(works: list[Pass], backward: bool) -> float:
        total = sum(_local_ms(work, setting) + _attention_ms(work, setting) / 2 for work in works)
        if measured.with_collectives:
            total += sum(_collectives_ms(work, setting, backward, fused=False) for work in works)
        return total or 1.0

    forward = measured.forward_ms / estimate_ms([block.forward for block in blocks], backward=False)
    backward = measured.backward_ms / estimate_ms([block.backward for block in blocks], backward=True)
    return (forward, backward), measured.exact and not setting.shard.selective


def _flops_ms(flops: float, efficiency: float, setting: Setting) -> float:
    peak_tflops = setting.transfers.card.tflops / (4 if setting.workload.dtype == "float32" else 1)
    return flops / (peak_tflops * efficiency) / 1e9


def _products_ms(work: Pass, setting: Setting) -> float:
    return _flops_ms(work.flops, setting.transfers.card.efficiency, setting)


def _attention_ms(work: Pass, setting: Setting) -> float:
    """Returns the time of flash attention's products, and of its softmax, which is the same for a head of any size."""
    card = setting.transfers.card
    products_ms = _flops_ms(work.attention_flops, card.efficiency, setting)
    softmax_ms = _flops_ms(work.attention_flops, card.attention_efficiency, setting) - products_ms
    return products_ms + max(softmax_ms, 0) * _USUAL_HEAD / setting.workload.score_width


def _local_ms(work: Pass, setting: Setting) -> float:
    """Returns the time of all but flash attention and the collectives."""
    launches_ms = work.operators * setting.transfers.card.launch_us / 1e3
    return _products_ms(work, setting) + setting.transfers.memory_ms(work.moved) + launches_ms


def _collectives_ms(work: Pass, setting: Setting, backward: bool, fused: bool) -> float:
    """Returns what the tensor-parallel collectives add to a pass.

    Megatron runs those of a column's backward beside its products: a reduction, and with sequence parallelism
    a gather too. MC2 and its like do the same for all the others.
    """
    group = Group(setting.shard.tp)
    costs = [
        (operation, setting.transfers.cost(operation, size, group).ms) for operation, size in work.collectives
    ]
    total_ms = sum(ms for _, ms in costs)
    if fused:
        beside_ms = total_ms
    elif backward:
        beside_ms = sum(
            {"all_reduce": 1, "reduce_scatter": 2}.get(operation, 0) * ms for operation, ms in costs
        )
    else:
        beside_ms = 0
    beside_ms = min(beside_ms, total_ms)
    return total_ms - beside_ms + setting.exposed_ms(beside_ms, _products_ms(work, setting))
