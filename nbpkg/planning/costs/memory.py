"""What one card of a pipeline stage holds at its fullest."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

from nbpkg.planning.records import StageMemory
from nbpkg.planning.tracing.traces import Pass, Shard, ShardTrace
from nbpkg.planning.workload import Workload
from nbpkg.runtime.meters import Span, peak_of


class ParameterBytes(NamedTuple):
    """The bytes that training holds for each parameter."""

    weight: int
    gradient: int
    optimizer: int  # Adam's moments, with any float32 copies


BYTES = {
    "float32": ParameterBytes(4, 4, 8),
    "bfloat16": ParameterBytes(2, 4, 12),
    "float16": ParameterBytes(2, 2, 16),
}


class Strategy(NamedTuple):
    """One way to split a model and its batch over cards."""

    shard: Shard
    dp: int
    ep: int
    distributed_optimizer: bool
    layers: tuple[int, ...]  # of each stage
    micro_batches: int

    @property
    def pp(self) -> int:
        return len(self.layers)


@dataclass
class Stage:
    """One card's share of the model."""

    kinds: list[str]  # its blocks, in order
    params: int
    expert_params: int


def hidden_bytes(workload: Workload, shard: Shard) -> int:
    """Returns the size of the hidden states that pass between stages."""
    tokens = workload.seq_length * shard.micro_batch
    if shard.sp:
        tokens //= shard.tp
    return tokens * workload.hidden * BYTES[workload.dtype].weight


def word_params(workload: Workload, tp: int) -> int:
    """Returns the parameters in one card's share of the word embedding."""
    return workload.padded_vocab(tp) // tp * workload.hidden


def stages_of(
    workload: Workload, trace: ShardTrace, tp: int, ep: int, layers: tuple[int, ...]
) -> list[Stage]:
    """Returns the stages of a pipeline, given how many layers each has."""
    stages = []
    remaining = iter(workload.kinds)
    for index, count in enumerate(layers):
        kinds = list(islice(remaining, count))
        if index == 0:
            kinds.insert(0, "embedding")
        if index == len(layers) - 1:
            kinds.append("head")
        blocks = [(trace.blocks[kind], times) for kind, times in Counter(kinds).items()]
        params = sum(block.params * times for block, times in blocks)
        if workload.tied and len(layers) == 1:
            params -= word_params(workload, tp)
        one_expert = sum(block.expert_params * times for block, times in blocks)
        stages.append(Stage(kinds, params, one_expert * (workload.experts // ep)))
    return stages


def optimized_params(stage: Stage, strategy: Strategy) -> int:
    """Returns the number of parameters whose optimizer state one card keeps."""
    if not strategy.distributed_optimizer:
        return stage.params + stage.expert_params
    expert_replicas = strategy.dp // strategy.ep
    return math.ceil(stage.params / strategy.dp) + math.ceil(stage.expert_params / expert_replicas)


def _repeated(one: Pass, times: int) -> Span:
    return Span(None, one.net * times, one.peak + max(0, one.net * (times - 1)))


def memory_of(
    workload: Workload, trace: ShardTrace, strategy: Strategy, stage: Stage, index: int
) -> StageMemory:
    """Returns what one card holds at its fullest, in the stage at `index` of the pipeline."""
    runs = [(trace.blocks[kind], len(list(group))) for kind, group in groupby(stage.kinds)]
    forward = [_repeated(block.forward, times) for block, times in runs]
    backward = [_repeated(block.backward, times) for block, times in reversed(runs)]
    hidden = hidden_bytes(workload, strategy.shard)
    per_param = BYTES[workload.dtype]
    first, last = stage.kinds[0] == "embedding", stage.kinds[-1] == "head"
    if not first:  # it receives its input
        forward.insert(0, Span(None, hidden, hidden))
    if not last:  # it frees its output once sent, and keeps the gradient that it receives until backward ends
        forward.append(Span(None, -hidden, 0))
        backward.insert(0, Span(None, 2 * hidden, 2 * hidden))
    if first and last and workload.tied:  # the head's gradient waits for the embedding's
        backward[0].net += word_params(workload, strategy.shard.tp) * per_param.weight
    kept = sum(span.net for span in forward)
    in_flight = min(strategy.pp - index, strategy.micro_batches)
    params = stage.params + stage.expert_params
    return StageMemory(
        weights_bytes=per_param.weight * params,
        gradients_bytes=per_param.gradient * params,
        optimizer_bytes=per_param.optimizer * optimized_params(stage, strategy),
        activation_bytes=kept * in_flight,
        transient_bytes=peak_of(forward + backward) - kept + trace.persistent,
    )
