"""What one block holds, computes and sends, as a run on tensors with no data has shown."""

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from nbpkg.planning.strategy import Strategy
from nbpkg.planning.tracing import kept, worker
from nbpkg.planning.workload import Workload
from nbpkg.results.progress import progress_bar


class Shard(NamedTuple):
    """All that changes a block's shapes or its work."""

    tp: int
    etp: int
    sp: bool
    selective: bool  # whether attention's scores are recomputed
    micro_batch: int
    length: int  # one card's share of a sequence

    @classmethod
    def of(cls, workload: Workload, strategy: Strategy) -> "Shard":
        selective = strategy.recompute == "selective" and not workload.flash  # which keeps no scores
        length = math.ceil(workload.seq_length / strategy.cp)
        return cls(strategy.tp, strategy.etp, strategy.sp, selective, strategy.micro_batch, length)

    @classmethod
    def whole(cls, workload: Workload) -> "Shard":
        return cls.of(workload, Strategy((workload.layers,)))

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.length

    @property
    def own_tokens(self) -> int:
        """Those that one card holds between layers."""
        return self.tokens // self.tp if self.sp else self.tokens


@dataclass
class Pass:
    """One direction of one block. Memory is counted from the start of the pass."""

    net: int = 0
    peak: int = 0
    flops: int = 0  # but for flash attention's
    attention_flops: int = 0  # of flash attention, were there no mask
    moved: int = 0  # bytes read and written by operators that are not matrix products
    operators: int = 0
    collectives: list[tuple[str, int]] = field(default_factory=list)


@dataclass
class TracedBlock:
    """One card's share of the embedding, of half a layer or of the head."""

    forward: Pass
    backward: Pass
    params: int = 0  # without the experts'
    expert_params: int = 0  # of one expert
    trained: int = 0  # those of `params` that are not frozen
    expert_trained: int = 0
    matrices: list[int] = field(default_factory=list)  # the size of each that is trained


@dataclass
class ShardTrace:
    """What a dry run of one shard has shown.

    `blocks` has "embedding", "attention", "dense" or "sparse" or both for the rest of a layer, and "head", which
    has a weight of its own.
    """

    blocks: dict[str, TracedBlock]
    persistent: int  # bytes of scratch buffers, tables and the batch


def trace_all(
    workload: Workload, shards: Iterable[Shard], on_cpu: bool, progress: bool
) -> dict[Shard, ShardTrace]:
    """Returns the trace of each shard. With `on_cpu`, the kernels are the CPU's, and not a card's."""
    subject = {"workload": asdict(workload), "on_cpu": on_cpu}

    def question(*about: Shard) -> str:
        return json.dumps(subject | {"shards": about})

    shards = sorted(set(shards))
    answers = {shard: answer for shard in shards if (answer := kept.read(question(shard)))}
    missing = [shard for shard in shards if shard not in answers]
    waiting = iter(missing)
    # The bar opens even if none is missing, so that a cell's outputs, which nbval compares, owe nothing to the cache.
    with progress_bar(len(missing), "dry runs", "sharding", progress) as bar:

        def take(answer: str) -> None:
            shard = next(waiting)
            answers[shard] = answer
            kept.write(question(shard), answer)
            bar.update()

        if missing:
            worker.ask(question(*missing), take)
    return {shard: _from_json(json.loads(answers[shard])) for shard in shards}


def _from_json(trace: dict[str, Any]) -> ShardTrace:
    blocks = {
        kind: TracedBlock(**block | {way: Pass(**block[way]) for way in ("forward", "backward")})
        for kind, block in trace["blocks"].items()
    }
    return ShardTrace(blocks, trace["persistent"])
