"""What one card of a pipeline stage holds at its fullest."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from nbpkg.planning.tracing.traces import Pass, Shard, ShardTrace
from nbpkg.planning.workload import Workload
from nbpkg.runtime.meters import Span, peak_of

# For each parameter: its weight, its gradient, and Adam's moments with any float32 copies.
BYTES = {"float32": (4, 4, 8), "bfloat16": (2, 4, 12), "float16": (2, 2, 16)}


class Strategy(NamedTuple):
    shard: Shard
    dp: int
    ep: int
    distributed_optimizer: bool
    layers: tuple[int, ...]  # of each stage
    micro_batches: int


@dataclass
class Stage:
    """One card's share of the model."""

    kinds: list[str]  # its blocks, in order
    params: int
    expert_params: int


def hidden_bytes(workload: Workload, shard: Shard) -> int:
    """Of what passes between stages."""
    tokens = workload.seq_length * shard.micro_batch // (shard.tp if shard.sp else 1)
    return tokens * workload.hidden * BYTES[workload.dtype][0]


def word_params(workload: Workload, tp: int) -> int:
    return workload.padded_vocab(tp) // tp * workload.hidden


def stages_of(
    workload: Workload, trace: ShardTrace, tp: int, ep: int, layers: tuple[int, ...]
) -> list[Stage]:
    stages, kinds = [], iter(workload.kinds)
    for index, count in enumerate(layers):
        own = (
            ["embedding"] * (index == 0)
            + [next(kinds) for _ in range(count)]
            + ["head"] * (index == len(layers) - 1)
        )
        blocks = [(trace.blocks[kind], times) for kind, times in Counter(own).items()]
        shared = word_params(workload, tp) * (workload.tied and len(layers) == 1)
        experts = sum(block.expert_params * times for block, times in blocks) * (workload.experts // ep)
        stages.append(Stage(own, sum(block.params * times for block, times in blocks) - shared, experts))
    return stages


def optimized_params(stage: Stage, strategy: Strategy) -> int:
    """Those whose state this card keeps."""
    ways = (strategy.dp, strategy.dp // strategy.ep) if strategy.distributed_optimizer else (1, 1)
    return -(-stage.params // ways[0]) - (-stage.expert_params // ways[1])


def _repeated(one: Pass, times: int) -> Span:
    return Span(None, one.net * times, one.peak + max(0, one.net * (times - 1)))


def memory_of(
    workload: Workload, trace: ShardTrace, strategy: Strategy, stage: Stage, index: int
) -> dict[str, int]:
    runs = [(trace.blocks[kind], len(list(group))) for kind, group in groupby(stage.kinds)]
    forward = [_repeated(block.forward, times) for block, times in runs]
    backward = [_repeated(block.backward, times) for block, times in reversed(runs)]
    hidden, (weight, gradient, state) = hidden_bytes(workload, strategy.shard), BYTES[workload.dtype]
    first, last = stage.kinds[0] == "embedding", stage.kinds[-1] == "head"
    if not first:  # it receives its input
        forward.insert(0, Span(None, hidden, hidden))
    if not last:  # it frees its output once sent, and keeps the gradient that it receives until backward ends
        forward.append(Span(None, -hidden, 0))
        backward.insert(0, Span(None, 2 * hidden, 2 * hidden))
    if first and last and workload.tied:  # the head's gradient waits for the embedding's
        backward[0].net += word_params(workload, strategy.shard.tp) * weight
    kept = sum(span.net for span in forward)
    parts = {
        "weights_bytes": weight * (stage.params + stage.expert_params),
        "gradients_bytes": gradient * (stage.params + stage.expert_params),
        "optimizer_bytes": state * optimized_params(stage, strategy),
        "activation_bytes": kept * min(len(strategy.layers) - index, strategy.micro_batches),
        "transient_bytes": peak_of(forward + backward) - kept + trace.persistent,
    }
    return parts | {"peak_bytes": sum(parts.values())}
