"""The strategies that are worth trying for a number of cards."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import product

from nbpkg.planning.costs.blocks import Layer
from nbpkg.planning.costs.recompute import Treatment
from nbpkg.planning.evaluation import Costed, Evaluator
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.verdict import MARGIN
from nbpkg.planning.workload import Workload

MICRO_BATCHES = (1, 2, 4, 8)
MAX_STAGES, MAX_VIRTUAL, MAX_CONTEXT = 64, 10, 128
_SHORTEST_SHARE = 1024  # of a sequence, for which more than two cards would be used


def divisors(number: int, limit: int) -> list[int]:
    return [each for each in range(1, min(number, limit) + 1) if number % each == 0]


def shardings(workload: Workload, devices: int, cards_per_node: int, own: Strategy | None) -> list[Strategy]:
    """Returns the ways to shard one layer and one micro-batch, each as a strategy of one stage and one replica.

    Some need more cards than `devices`, to tell how many would do. Experts are split as the script splits them.
    """
    found = []
    for tp in filter(workload.splits_over, divisors(workload.groups, cards_per_node)):
        whole_experts = bool(workload.experts and own and own.etp < own.tp)
        base = Strategy(
            (workload.layers,),
            tp=tp,
            etp=1 if whole_experts else tp,
            tp_extends_ep=bool(own and own.tp_extends_ep and tp > 1),
        )
        sizes = MICRO_BATCHES if devices % tp == 0 else (1,)
        found += [
            replace(base, sp=sp, micro_batch=size)
            for sp, size in product(workload.sequence_choices(tp), sizes)
        ]
        for cp in _context_sizes(workload, tp, devices):
            degrees = _ulysses_degrees(workload, tp, cp, cards_per_node)
            found += [replace(base, sp=tp > 1, cp=cp, ulysses=degree) for degree in degrees]
    if not workload.flash:  # flash attention keeps no scores
        found += [replace(each, recompute="selective") for each in found]
    return found


def _context_sizes(workload: Workload, tp: int, devices: int) -> list[int]:
    if not workload.flash:
        return []
    most = min(max(2, workload.seq_length // _SHORTEST_SHARE), MAX_CONTEXT)
    sizes = {*divisors(devices, most), *divisors(MAX_CONTEXT, most)} - {1}
    return [cp for cp in sorted(sizes) if workload.seq_length % (2 * cp * tp) == 0]


def _ulysses_degrees(workload: Workload, tp: int, cp: int, cards_per_node: int) -> list[int]:
    """Returns those of a ring, of Ulysses alone, and of the hybrid that exchanges heads within a node."""
    possible = [degree for degree in divisors(cp, cp) if workload.heads % (tp * degree) == 0]
    hybrid = max(
        degree for degree in possible if degree == 1 or (degree < cp and tp * degree <= cards_per_node)
    )
    return sorted({1, hybrid, cp}.intersection(possible))


@dataclass
class Search:
    """Spreads each sharding over the cards."""

    evaluator: Evaluator
    shardings: list[Strategy]
    global_batch: int
    limit: float  # of a card's memory, in bytes

    def strategies(self, sharding: Strategy, devices: int) -> Iterator[Costed]:
        """Yields every strategy that uses all the cards and shares the global batch evenly among them."""
        for plain in map(self.evaluator.cost, self._spread(sharding, devices)):
            yield plain
            if sharding.recompute == "none":
                yield from self._recomputing(plain)

    def _spread(self, sharding: Strategy, devices: int) -> Iterator[Strategy]:
        workload, flags = self.evaluator.recipe.workload, self.evaluator.flags
        stacks, left_over = divmod(devices, sharding.cards_per_stage)
        if left_over:
            return
        for pp in divisors(stacks, min(workload.layers, MAX_STAGES)):
            dp = stacks // pp
            micro_batches, left_over = divmod(self.global_batch, dp * sharding.micro_batch)
            if left_over:
                continue
            sets = dp * sharding.cards_per_stage // sharding.expert_group.reach  # of experts, at ep 1
            dealt_already = sharding.expert_group.size
            eps = [
                ep
                for ep in divisors(sets, workload.experts or 1)
                if workload.experts % (ep * dealt_already) == 0
            ]
            # With one replica it changes nothing, but other flags may need it.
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

    def _pipelines(
        self, sharding: Strategy, pp: int, micro_batches: int
    ) -> list[tuple[tuple[int, ...], int]]:
        """Returns ways to deal the layers out to `pp` stages, each with its number of virtual stages."""
        workload = self.evaluator.recipe.workload
        blocks = self.evaluator.blocks(sharding, self.evaluator.options(self.evaluator.flags))
        parts = [
            blocks.chunk((), True, False, False),
            blocks.layer(Layer(workload.kinds[-1], False, Treatment())),
            blocks.chunk((), False, True, False),
        ]
        embedding_ms, layer_ms, head_ms = (part.forward.ms + part.backward.ms for part in parts)
        splits = _splits(workload.layers, pp, round(embedding_ms / layer_ms, 1), round(head_ms / layer_ms, 1))
        pipelines = [(split, 1) for split in splits]
        each, left_over = divmod(workload.layers, pp)
        if pp > 1 and not left_over and micro_batches % pp == 0:
            pipelines += [((each,) * pp, vpp) for vpp in divisors(each, MAX_VIRTUAL)[1:]]
        return pipelines

    def _fits(self, costed: Costed) -> bool:
        """Returns whether it fits with room for the simulation's error."""
        return costed.peak_bytes <= (1 - MARGIN) * self.limit

    def _recomputed(self, plain: Strategy, method: str, layers: int) -> Costed:
        return self.evaluator.cost(replace(plain, recompute=method, recompute_layers=layers))

    def _recomputing(self, plain: Costed) -> Iterator[Costed]:
        """Yields a strategy with every layer recomputed and, if that is what makes it fit, with the fewest that do."""
        strategy = plain.strategy
        full = self._recomputed(strategy, "full", 1)
        yield full
        if self._fits(plain) or not self._fits(full):
            return
        per_stage = self.evaluator.options(self.evaluator.flags).per_stage_priority
        counts = range(1, max(strategy.layers) // (1 if per_stage else strategy.vpp))
        partly = cache(partial(self._recomputed, strategy, "block"))
        fewest = bisect_left(counts, True, key=lambda count: self._fits(partly(count)))
        if fewest < len(counts):
            yield partly(counts[fewest])

    def cards_needed(self, devices: int) -> int | None:
        """Returns the fewest cards above `devices` that fit, of the powers of two and one and a half times each."""
        leanest = [each for each in self.shardings if each.micro_batch == 1 and each.recompute == "none"]
        for count in sorted(base * 2**power for base in (2, 3) for power in range(16)):
            for sharding in leanest if count > devices else ():
                plain = (each for each in self._spread(sharding, count) if each.vpp == 1)
                for full in (self._recomputed(each, "full", 1) for each in plain):
                    if self._fits(full) and not full.start_up.broken:
                        return count
        return None


@lru_cache(maxsize=1024)
def _splits(total: int, pp: int, embedding: float, head: float) -> list[tuple[int, ...]]:
    """Returns up to three ways to deal layers out, where the embedding and the head take so many layers' time.

    They are the even one, the best balanced in time, and one that relieves the first stage, which holds the
    most. As in Megatron, only the first stage and the last may differ from the rest.
    """
    if pp == 1:
        return [(total,)]
    even = total // pp
    splits = []
    for middle, first in product(range(max(1, even - 1), even + 3), range(1, total)):
        between = [middle] * (pp - 2)
        last = total - first - sum(between)
        if last > 0:
            splits.append((first, *between, last))

    def loads(split: tuple[int, ...]) -> list[float]:
        return sorted([split[0] + embedding, split[-1] + head, *split[1:-1][:1]], reverse=True)

    balanced = min(splits, key=loads)
    lighter_first = [split for split in splits if split[0] < min(balanced[0], even)]
    chosen = [balanced, min(lighter_first, key=loads, default=balanced)]
    if total % pp == 0:
        chosen.insert(0, (even,) * pp)
    return list(dict.fromkeys(chosen))
