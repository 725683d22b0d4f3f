"""Enumerates the strategies that are worth evaluating on a number of cards."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import product

from nbpkg.planning.costs.blocks import Layer
from nbpkg.planning.evaluation import Candidate, Evaluator
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload

MICRO_BATCHES = (1, 2, 4, 8)
MAX_PP, MAX_VPP, MAX_CP = 64, 10, 128
MIN_LOCAL_LENGTH = 1024  # the fewest tokens of a sequence on one rank, when cp > 2
Split = tuple[int, ...]  # the number of layers in each stage


def divisors(number: int, limit: int) -> list[int]:
    return [each for each in range(1, min(number, limit) + 1) if number % each == 0]


def shardings(workload: Workload, devices: int, cards_per_node: int, own: Strategy | None) -> list[Strategy]:
    """Returns the ways to shard one layer and one micro-batch, each as a strategy with pp = dp = 1.

    Some need more cards than `devices`, for `Search.cards_needed`. Experts are sharded as in the script.
    """
    found = []
    for tp in filter(workload.splits_over, divisors(workload.groups, cards_per_node)):
        unsharded_experts = bool(workload.experts and own and own.etp < own.tp)
        base = Strategy(
            (workload.layers,),
            tp=tp,
            etp=1 if unsharded_experts else tp,
            tp_extends_ep=bool(own and own.tp_extends_ep and tp > 1),
        )
        sizes = MICRO_BATCHES if devices % tp == 0 else (1,)
        found += [replace(base, sp=sp, micro_batch=size) for sp in workload.sp_choices(tp) for size in sizes]
        for cp in _cp_sizes(workload, tp, devices):
            degrees = _ulysses_degrees(workload, tp, cp, cards_per_node)
            found += [replace(base, sp=tp > 1, cp=cp, ulysses=degree) for degree in degrees]
    if not workload.flash:  # flash attention saves no scores
        found += [replace(each, recompute="selective") for each in found]
    return found


def _cp_sizes(workload: Workload, tp: int, devices: int) -> list[int]:
    if not workload.flash:
        return []
    most = min(max(2, workload.seq_length // MIN_LOCAL_LENGTH), MAX_CP)
    sizes = {*divisors(devices, most), *divisors(MAX_CP, most)} - {1}
    return [cp for cp in sorted(sizes) if workload.seq_length % (2 * cp * tp) == 0]


def _ulysses_degrees(workload: Workload, tp: int, cp: int, cards_per_node: int) -> list[int]:
    """Returns the degrees of ring attention, of the hybrid whose all-to-all stays within a node, and of Ulysses."""
    possible = [degree for degree in divisors(cp, cp) if workload.heads % (tp * degree) == 0]
    hybrid = max((degree for degree in possible if degree < cp and tp * degree <= cards_per_node), default=1)
    return sorted({1, hybrid, cp}.intersection(possible))


@dataclass
class Search:
    """Combines each sharding with pipeline, data and expert parallelism, and with recompute."""

    evaluator: Evaluator
    global_batch: int
    limit_bytes: float  # of a card's memory, less a margin for the simulation's error

    def candidates(self, sharding: Strategy, devices: int) -> Iterator[Candidate]:
        """Yields every strategy that uses all the cards and divides the global batch evenly among them."""
        for plain in map(self.evaluator.candidate, self._strategies(sharding, devices)):
            yield plain
            if sharding.recompute == "none":
                yield from self._recompute_variants(plain)

    def cards_needed(self, shardings: list[Strategy], devices: int) -> int | None:
        """Returns the first of 2, 3, 4, 6, 8, 12, … cards that is above `devices` and on which some strategy fits."""
        smallest = [each for each in shardings if each.micro_batch == 1 and each.recompute == "none"]
        counts = sorted(base * 2**power for base in (2, 3) for power in range(16))
        for count, sharding in product([each for each in counts if each > devices], smallest):
            for plain in (each for each in self._strategies(sharding, count) if each.vpp == 1):
                full = self._with_recompute(plain, "full", 1)
                if self._fits(full) and not full.start_up.broken:
                    return count
        return None

    def _strategies(self, sharding: Strategy, devices: int) -> Iterator[Strategy]:
        workload, flags = self.evaluator.recipe.workload, self.evaluator.flags
        pp_times_dp, remainder = divmod(devices, sharding.cards_per_stage)
        if remainder:
            return
        for pp in divisors(pp_times_dp, min(workload.layers, MAX_PP)):
            dp = pp_times_dp // pp
            micro_batches, remainder = divmod(self.global_batch, dp * sharding.micro_batch)
            if remainder:
                continue
            experts = sharding.expert_group  # at ep 1, which --moe-tp-extend-ep makes larger than one rank
            eps = divisors(dp * sharding.cards_per_stage // experts.span, workload.experts or 1)
            eps = [ep for ep in eps if workload.experts % (ep * experts.size) == 0]
            # With one replica the distributed optimizer changes nothing, but other flags may need it.
            optimizers = [True, False] if dp * sharding.cp > 1 else [flags.on("use-distributed-optimizer")]
            pipelines = self._pipelines(sharding, pp, micro_batches)
            for (layers, vpp), ep, distributed in product(pipelines, eps, optimizers):
                yield replace(
                    sharding,
                    layers=layers,
                    vpp=vpp,
                    dp=dp,
                    ep=ep,
                    micro_batches=micro_batches,
                    distributed_optimizer=distributed,
                )

    def _pipelines(self, sharding: Strategy, pp: int, micro_batches: int) -> list[tuple[Split, int]]:
        """Returns ways to split the layers over `pp` stages, each with its number of virtual stages."""
        workload, blocks = self.evaluator.recipe.workload, self.evaluator.blocks(sharding)
        costs = blocks.embedding, blocks.layers(Layer(workload.kinds[-1])), blocks.post_process(False)
        embedding_ms, layer_ms, head_ms = (cost.forward.ms + cost.backward.ms for cost in costs)
        splits = _splits(workload.layers, pp, round(embedding_ms / layer_ms, 1), round(head_ms / layer_ms, 1))
        pipelines = [(split, 1) for split in splits]
        per_stage, remainder = divmod(workload.layers, pp)
        if pp > 1 and not remainder and micro_batches % pp == 0:
            pipelines += [((per_stage,) * pp, vpp) for vpp in divisors(per_stage, MAX_VPP)[1:]]
        return pipelines

    def _fits(self, candidate: Candidate) -> bool:
        return candidate.peak_bytes <= self.limit_bytes

    def _with_recompute(self, plain: Strategy, method: str, layers: int) -> Candidate:
        return self.evaluator.candidate(replace(plain, recompute=method, recompute_layers=layers))

    def _recompute_variants(self, plain: Candidate) -> Iterator[Candidate]:
        """Yields it with full recompute and, if only that makes it fit, with the fewest recomputed layers that do."""
        strategy = plain.strategy
        yield (full := self._with_recompute(strategy, "full", 1))
        if self._fits(plain) or not self._fits(full):
            return
        per_stage = self.evaluator.blocks(strategy).rank.options.layers_per_pp_rank
        counts = range(1, max(strategy.layers) // (1 if per_stage else strategy.vpp))
        block = cache(partial(self._with_recompute, strategy, "block"))
        fewest = bisect_left(counts, True, key=lambda count: self._fits(block(count)))
        if fewest < len(counts):
            yield block(counts[fewest])


@lru_cache(maxsize=1024)
def _splits(total: int, pp: int, embedding: float, head: float) -> list[Split]:
    """Returns up to three splits of `total` layers, given the times of the `embedding` and the `head` in layers.

    They are the even one, the one best balanced in time, and one with a shorter first stage, which has the most
    micro-batches in flight. As in Megatron, only the first and the last stage may differ from the rest.
    """
    if pp == 1:
        return [(total,)]
    even = total // pp
    splits = []
    for middle, first in product(range(max(1, even - 1), even + 3), range(1, total)):
        if (last := total - first - middle * (pp - 2)) > 0:
            splits.append((first, *[middle] * (pp - 2), last))

    def loads(split: Split) -> list[float]:
        return sorted([split[0] + embedding, split[-1] + head, *split[1:-1][:1]], reverse=True)

    balanced = min(splits, key=loads)
    shorter_first = [split for split in splits if split[0] < min(balanced[0], even)]
    chosen = [balanced, min(shorter_first, key=loads, default=balanced)]
    if total % pp == 0:
        chosen.insert(0, (even,) * pp)
    return list(dict.fromkeys(chosen))
