"""Every strategy for a number of cards, each with its memory and its time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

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
from nbpkg.planning.records import Evaluation, StageMemory, StageRow, StrategyRow
from nbpkg.planning.schedule import finish_times
from nbpkg.planning.tracing.traces import Shard, ShardTrace
from nbpkg.planning.workload import Workload

MICRO_BATCHES = (1, 2, 4, 8)
MAX_STAGES = 64
_finish_times = lru_cache(maxsize=64)(finish_times)


def divisors(number: int, limit: int) -> list[int]:
    return [each for each in range(1, min(number, limit) + 1) if number % each == 0]


def shards_of(workload: Workload, devices: int, global_batch: int, cards_per_node: int) -> list[Shard]:
    """Returns the shards to trace.

    A `tp` that only more cards would allow gets one micro-batch, to tell how many cards are needed.
    """
    recomputes = ["none", "full"]
    if not workload.flash:  # flash attention keeps no scores
        recomputes.append("selective")
    return [
        Shard(tp, sp, size, recompute)
        for tp in divisors(workload.groups, cards_per_node)
        if workload.splits_over(tp)
        for sp, size, recompute in product(workload.sequence_choices(tp), MICRO_BATCHES, recomputes)
        if global_batch % size == 0 and (size == 1 or devices % tp == 0)
    ]


@dataclass
class Search:
    """Lists the strategies for one workload and batch, and works out what each costs."""

    workload: Workload
    traces: dict[Shard, ShardTrace]
    costs: Costs
    global_batch: int

    def strategies(self, devices: int, shards: list[Shard]) -> Iterator[Strategy]:
        """Yields every strategy that uses all the cards and shares the global batch evenly among them."""
        experts = self.workload.experts
        for shard in shards:
            if devices % shard.tp:
                continue
            for pp in divisors(devices // shard.tp, min(self.workload.layers, MAX_STAGES)):
                dp = devices // shard.tp // pp
                micro_batches, left_over = divmod(self.global_batch, dp * shard.micro_batch)
                if left_over:
                    continue
                eps = [ep for ep in divisors(dp, experts or 1) if experts % ep == 0]
                optimizers = [False] if dp == 1 else [True, False]
                for layers, ep, distributed in product(self._splits(shard, pp), eps, optimizers):
                    yield Strategy(shard, dp, ep, distributed, layers, micro_batches)

    def _splits(self, shard: Shard, pp: int) -> list[tuple[int, ...]]:
        """Returns up to three ways to deal the layers out to `pp` stages.

        They are the even one, the best balanced in time, and one that relieves the first stage, which holds the
        most. As in Megatron, only the first stage and the last may differ from the rest.
        """
        total = self.workload.layers
        if pp == 1:
            return [(total,)]
        even = total // pp
        splits = []
        for middle, first in product(range(max(1, even - 1), even + 3), range(1, total)):
            between = [middle] * (pp - 2)
            last = total - first - sum(between)
            if last > 0:
                splits.append((first, *between, last))

        layer_ms, embedding_ms, head_ms = (
            sum(cost.ms for cost in self.costs.block(shard, kind))
            for kind in (self.workload.kinds[-1], "embedding", "head")
        )

        def loads(split: tuple[int, ...]) -> list[float]:
            times = [split[0] * layer_ms + embedding_ms, split[-1] * layer_ms + head_ms]
            if pp > 2:
                times.append(split[1] * layer_ms)
            return sorted(times, reverse=True)

        balanced = min(splits, key=loads)
        lighter_first = [split for split in splits if split[0] < min(balanced[0], even)]
        chosen = [balanced, min(lighter_first, key=loads, default=balanced)]
        if total % pp == 0:
            chosen.insert(0, (even,) * pp)
        return list(dict.fromkeys(chosen))

    def _stages(self, strategy: Strategy) -> list[Stage]:
        trace = self.traces[strategy.shard]
        return stages_of(self.workload, trace, strategy.shard.tp, strategy.ep, strategy.layers)

    def _memory(self, strategy: Strategy, stages: list[Stage]) -> list[StageMemory]:
        trace = self.traces[strategy.shard]
        return [memory_of(self.workload, trace, strategy, stage, index) for index, stage in enumerate(stages)]

    def evaluate(self, strategy: Strategy) -> Evaluation:
        """Returns a strategy's row, and those of its stages."""
        stages = self._stages(strategy)
        memory = self._memory(strategy, stages)
        used: list[Cost] = []  # every cost that goes into the step's time, to tell whether all were measured
        times = tuple(self._forward_and_backward_ms(strategy, stage, used) for stage in stages)
        ends = _finish_times(times, strategy.micro_batches)
        synced_at, update_ms, stage_rows = [], [], []
        for index, stage in enumerate(stages):
            forward_ms, backward_ms = times[index]
            synced_at.append(ends[index] + self._grad_sync_ms(strategy, stage, backward_ms, used))
            update_ms.append(self._update_ms(strategy, stage, used))
            stage_rows.append(StageRow(index, strategy.layers[index], memory[index], forward_ms, backward_ms))
        # Tied weights are summed, and gradients clipped, only once every stage is done.
        step_ms = max(synced_at) + max(update_ms)
        row = StrategyRow(
            tp=strategy.shard.tp,
            pp=strategy.pp,
            dp=strategy.dp,
            ep=strategy.ep,
            sp=strategy.shard.sp,
            micro_batch=strategy.shard.micro_batch,
            recompute=strategy.shard.recompute,
            distributed_optimizer=strategy.distributed_optimizer,
            layers=",".join(map(str, strategy.layers)),
            micro_batches=strategy.micro_batches,
            peak_bytes=max(each.peak_bytes for each in memory),
            step_ms=step_ms,
            tokens_per_s=self.global_batch * self.workload.seq_length / step_ms * 1e3,
            time_source=self._time_source(used),
        )
        return Evaluation(row, stage_rows)

    def _time_source(self, used: list[Cost]) -> str:
        if all(cost.measured for cost in used):
            return "measured parts"
        return "scaled from profile" if self.costs.profiled else "estimated"

    def _forward_and_backward_ms(
        self, strategy: Strategy, stage: Stage, used: list[Cost]
    ) -> tuple[float, float]:
        """Returns the times of one micro-batch's two passes through a stage, and adds their costs to `used`."""
        shard, transfer = strategy.shard, self.costs.transfer
        hidden = hidden_bytes(self.workload, shard)
        sent = hidden if strategy.pp > 1 else 0
        send = transfer("send", sent, 2, shard.tp * strategy.dp * strategy.pp)
        route = transfer("all_to_all", hidden * self.workload.top_k, strategy.ep, strategy.ep * shard.tp)
        accumulate = transfer("accumulate", 4 * (stage.params + stage.expert_params))
        used += [send, route, accumulate]

        forward_ms, backward_ms = 0.0, accumulate.ms
        if stage.kinds[-1] != "head":
            forward_ms += send.ms
        if stage.kinds[0] != "embedding":
            backward_ms += send.ms
        for kind, count in Counter(stage.kinds).items():
            block = self.costs.block(shard, kind)
            used += [block.forward, block.backward]
            exchange_ms = 2 * route.ms if kind == "sparse" else 0  # to the experts and back
            exchanges_in_backward = 2 if shard.recompute == "full" else 1
            forward_ms += count * (block.forward.ms + exchange_ms)
            backward_ms += count * (block.backward.ms + exchange_ms * exchanges_in_backward)
        return forward_ms, backward_ms

    def _among_replicas(
        self, operation: str, bytes_per_param: int, strategy: Strategy, stage: Stage
    ) -> list[Cost]:
        """Returns the costs of a data-parallel collective over a stage's own parameters, and over its experts'."""
        transfer, spread = self.costs.transfer, strategy.shard.tp * strategy.dp
        return [
            transfer(operation, bytes_per_param * stage.params, strategy.dp, spread),
            transfer(operation, bytes_per_param * stage.expert_params, strategy.dp // strategy.ep, spread),
        ]

    def _grad_sync_ms(self, strategy: Strategy, stage: Stage, backward_ms: float, used: list[Cost]) -> float:
        """Returns how long a stage's gradients take to reduce after backward, and adds the costs to `used`."""
        operation = "reduce_scatter" if strategy.distributed_optimizer else "all_reduce"
        costs = self._among_replicas(operation, BYTES[self.workload.dtype].gradient, strategy, stage)
        used += costs
        total_ms = sum(cost.ms for cost in costs)
        return max(0, total_ms - backward_ms) if self.workload.overlap else total_ms

    def _update_ms(self, strategy: Strategy, stage: Stage, used: list[Cost]) -> float:
        """Returns the time of all that follows the gradients' reduction, and adds the costs to `used`."""
        tp, per_param = strategy.shard.tp, BYTES[self.workload.dtype]
        costs = []
        if strategy.distributed_optimizer:
            costs += self._among_replicas("all_gather", per_param.weight, strategy, stage)
        if self.workload.tied and strategy.pp > 1:
            size = per_param.gradient * word_params(self.workload, tp)
            costs.append(self.costs.transfer("all_reduce", size, 2, tp * strategy.dp * strategy.pp))
        costs.append(self.costs.transfer("optimize", 4 * optimized_params(stage, strategy)))
        used += costs
        return sum(cost.ms for cost in costs)

    def cards_needed(self, devices: int, limit: float) -> int | None:
        """Returns the fewest cards above `devices` that fit, of the powers of two and one and a half times each."""
        leanest = [shard for shard in self.traces if shard.micro_batch == 1 and shard.recompute == "full"]
        for count in sorted(base * 2**power for base in (2, 3) for power in range(16)):
            if count <= devices:
                continue
            for strategy in self.strategies(count, leanest):
                if all(each.peak_bytes <= limit for each in self._memory(strategy, self._stages(strategy))):
                    return count
        return None
