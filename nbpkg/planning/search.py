"""Every strategy for a number of cards, each with its memory and its time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from nbpkg.planning.costs.memory import (
    BYTES,
    Stage,
    Strategy,
    hidden_bytes,
    memory_of,
    optimized_params,
    stages_of,
    word_params,
)
from nbpkg.planning.costs.timing import Cost, Costs
from nbpkg.planning.schedule import finish_times
from nbpkg.planning.tracing.traces import Shard, ShardTrace
from nbpkg.planning.workload import Workload

MICRO_BATCHES, MAX_STAGES = (1, 2, 4, 8), 64
Row = dict[str, Any]
_finish_times = lru_cache(maxsize=64)(finish_times)


def divisors(number: int, limit: int) -> list[int]:
    return [each for each in range(1, min(number, limit) + 1) if number % each == 0]


def shards_of(workload: Workload, devices: int, global_batch: int, cards_per_node: int) -> list[Shard]:
    """With one micro-batch for each `tp` that only more cards would allow, to tell how many are needed."""
    recomputes = ["none", "full"] + ["selective"] * (not workload.flash)  # flash attention keeps no scores
    return [
        Shard(tp, sp, size, recompute)
        for tp in divisors(workload.groups, cards_per_node)
        if workload.splits_over(tp)
        for sp, size, recompute in product(workload.sequence_choices(tp), MICRO_BATCHES, recomputes)
        if global_batch % size == 0 and (size == 1 or devices % tp == 0)
    ]


@dataclass
class Search:
    workload: Workload
    traces: dict[Shard, ShardTrace]
    costs: Costs
    global_batch: int

    def strategies(self, devices: int, shards: list[Shard]) -> Iterator[Strategy]:
        for shard in (shard for shard in shards if devices % shard.tp == 0):
            for pp in divisors(devices // shard.tp, min(self.workload.layers, MAX_STAGES)):
                dp = devices // shard.tp // pp
                count, rest = divmod(self.global_batch, dp * shard.micro_batch)
                eps = [
                    ep for ep in divisors(dp, self.workload.experts or 1) if self.workload.experts % ep == 0
                ]
                for layers, ep in product([] if rest else self._splits(shard, pp), eps):
                    for distributed in (True, False)[dp == 1 :]:
                        yield Strategy(shard, dp, ep, distributed, layers, count)

    def _splits(self, shard: Shard, pp: int) -> list[tuple[int, ...]]:
        """The even one, the best balanced in time, and one that relieves the first stage, which holds the most.

        As in Megatron, only the first stage and the last may differ from the rest.
        """
        total = self.workload.layers
        if pp == 1:
            return [(total,)]
        ms = {
            kind: sum(cost.ms for cost in self.costs.block(shard, kind)) for kind in self.traces[shard].blocks
        }
        layer = ms[self.workload.kinds[-1]]
        splits = [
            (first, *[middle] * (pp - 2), last)
            for middle in range(max(1, total // pp - 1), total // pp + 3)
            for first in range(1, total)
            if (last := total - first - middle * (pp - 2)) > 0
        ]

        def loads(split: tuple[int, ...]) -> list[float]:
            own = [
                split[0] * layer + ms["embedding"],
                split[-1] * layer + ms["head"],
                *(n * layer for n in split[1:-1][:1]),
            ]
            return sorted(own, reverse=True)

        best = min(splits, key=loads)
        lighter = min(
            (split for split in splits if split[0] < min(best[0], total // pp)), key=loads, default=best
        )
        return list(dict.fromkeys([(total // pp,) * pp] * (total % pp == 0) + [best, lighter]))

    def memory(self, strategy: Strategy) -> tuple[list[Stage], list[Row]]:
        trace = self.traces[strategy.shard]
        stages = stages_of(self.workload, trace, strategy.shard.tp, strategy.ep, strategy.layers)
        return stages, [
            memory_of(self.workload, trace, strategy, each, index) for index, each in enumerate(stages)
        ]

    def evaluate(self, strategy: Strategy) -> tuple[Row, list[Row]]:
        """Its row, and those of its stages."""
        (stages, rows), used = self.memory(strategy), list[Cost]()
        times = tuple(self._passes(strategy, stage, used) for stage in stages)
        ends = _finish_times(times, strategy.micro_batches)
        closings = [
            self._closing(strategy, stage, time[1], used) for stage, time in zip(stages, times, strict=True)
        ]
        # Tied weights are summed, and gradients clipped, only once every stage is done.
        step = max(end + reduce for end, (reduce, _) in zip(ends, closings, strict=True)) + max(
            rest for _, rest in closings
        )
        for index, (row, time) in enumerate(zip(rows, times, strict=True)):
            row |= {
                "stage": index,
                "layers": strategy.layers[index],
                "forward_ms": time[0],
                "backward_ms": time[1],
            }
        return strategy.shard._asdict() | {
            **{
                "pp": len(stages),
                "dp": strategy.dp,
                "ep": strategy.ep,
                "micro_batches": strategy.micro_batches,
            },
            **{
                "distributed_optimizer": strategy.distributed_optimizer,
                "layers": ",".join(map(str, strategy.layers)),
            },
            **{"peak_bytes": max(row["peak_bytes"] for row in rows), "step_ms": step},
            "tokens_per_s": self.global_batch * self.workload.seq_length / step * 1e3,
            "measured": all(cost.measured for cost in used),
        }, rows

    def _passes(self, strategy: Strategy, stage: Stage, used: list[Cost]) -> tuple[float, float]:
        shard, workload, transfer = strategy.shard, self.workload, self.costs.transfer
        hidden, cards = hidden_bytes(workload, shard), shard.tp * strategy.dp * len(strategy.layers)
        send = transfer("send", hidden * (cards > shard.tp * strategy.dp), 2, cards)
        routed = transfer("all_to_all", hidden * workload.top_k, strategy.ep, strategy.ep * shard.tp)
        accumulate = transfer("accumulate", 4 * (stage.params + stage.expert_params))
        forward, backward = (
            send.ms * (stage.kinds[-1] != "head"),
            send.ms * (stage.kinds[0] != "embedding") + accumulate.ms,
        )
        for kind, count in Counter(stage.kinds).items():
            used += (costs := self.costs.block(shard, kind))
            exchange = 2 * routed.ms * (kind == "sparse")
            forward += count * (costs[0].ms + exchange)
            backward += count * (costs[1].ms + exchange * (2 if shard.recompute == "full" else 1))
        used += [send, routed, accumulate]
        return forward, backward

    def _closing(
        self, strategy: Strategy, stage: Stage, backward_ms: float, used: list[Cost]
    ) -> tuple[float, float]:
        """The reduction of a stage's gradients, and all that follows it."""
        transfer, (weight, gradient, _), tp = (
            self.costs.transfer,
            BYTES[self.workload.dtype],
            strategy.shard.tp,
        )
        groups = [(stage.params, strategy.dp), (stage.expert_params, strategy.dp // strategy.ep)]
        sharded, spread = strategy.distributed_optimizer, tp * strategy.dp
        reduce = [
            transfer("reduce_scatter" if sharded else "all_reduce", gradient * n, ranks, spread)
            for n, ranks in groups
        ]
        rest = [transfer("all_gather", weight * n * sharded, ranks, spread) for n, ranks in groups]
        tied = self.workload.tied and len(strategy.layers) > 1
        rest.append(
            transfer(
                "all_reduce",
                gradient * word_params(self.workload, tp) * tied,
                2,
                spread * len(strategy.layers),
            )
        )
        rest.append(transfer("optimize", 4 * optimized_params(stage, strategy)))
        used += reduce + rest
        hidden_ms = backward_ms * self.workload.overlap
        return max(0, sum(cost.ms for cost in reduce) - hidden_ms), sum(cost.ms for cost in rest)

    def cards_needed(self, devices: int, limit: float) -> int | None:
        """The fewest that fit, of the powers of two and one and a half times each."""
        leanest = [shard for shard in self.traces if shard.micro_batch == 1 and shard.recompute == "full"]
        for count in sorted(base * 2**power for base in (2, 3) for power in range(16)):
            for strategy in self.strategies(count, leanest) if count > devices else ():
                if max(row["peak_bytes"] for row in self.memory(strategy)[1]) <= limit:
                    return count
        return None
