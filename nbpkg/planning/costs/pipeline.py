"""The passes of micro-batches through a model's chunks: all of a step that the optimizer has no part in."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache, cached_property

from nbpkg.planning.costs.blocks import Blocks
from nbpkg.planning.costs.part import Part, in_turn
from nbpkg.planning.costs.transfers import Cost
from nbpkg.planning.schedule import finish_times, fullest, played
from nbpkg.planning.strategy import Strategy


@dataclass(eq=False)
class Pipeline:
    """Strategies that differ only in where they keep the optimizer's state share one."""

    blocks: Blocks
    strategy: Strategy
    chunks: list[Part]  # in the model's order

    @cached_property
    def stages(self) -> list[Part]:
        """The sum of each stage's chunks."""
        pp, summed = self.strategy.pp, cache(lambda *chunks: in_turn([*chunks]))
        return self.chunks if self.strategy.vpp == 1 else [summed(*self.chunks[n::pp]) for n in range(pp)]

    @cached_property
    def fullest(self) -> list[tuple[int, int]]:
        """For each stage, the activations in flight at its fullest moment, and what the pass at work adds."""
        strategy, setting = self.strategy, self.blocks.setting
        beside = 0
        if (
            strategy.vpp > 1
        ):  # the next input and the next gradient arrive early, and the last output is being sent
            beside += 3 * setting.hidden_bytes
        if setting.workload.flash and setting.options.batch_has_mask:
            beside += strategy.micro_batch * setting.workload.seq_length * setting.shard.length
        kept = [chunk.forward.net for chunk in self.chunks]
        added = [(chunk.forward.peak - chunk.forward.net, chunk.backward.peak) for chunk in self.chunks]
        activations, passing = fullest(kept, added, strategy.pp, strategy.micro_batches)
        return list(zip(activations.tolist(), (passing + beside).tolist(), strict=True))

    @cached_property
    def _sending(self) -> list[Part]:
        last, with_transfers = len(self.chunks) - 1, cache(self._with_transfers)
        return [with_transfers(chunk, index == 0, index == last) for index, chunk in enumerate(self.chunks)]

    @cached_property
    def passes(self) -> list[tuple[float, float]]:
        """The time of each chunk's forward and backward, with its transfers."""
        return [(chunk.forward.ms, chunk.backward.ms) for chunk in self._sending]

    @cached_property
    def stage_passes(self) -> list[tuple[float, float]]:
        """The same, summed for each stage."""
        pp = self.strategy.pp
        if self.strategy.vpp == 1:
            return self.passes
        forward, backward = zip(*self.passes, strict=True)
        return [(sum(forward[stage::pp]), sum(backward[stage::pp])) for stage in range(pp)]

    @cached_property
    def measured(self) -> bool:
        return all(chunk.measured for chunk in self._sending)

    def _with_transfers(self, chunk: Part, first: bool, last: bool) -> Part:
        """Returns a chunk with its sends to its neighbours, and with adding its gradients to their buffers."""
        setting, strategy = self.blocks.setting, self.strategy
        if not setting.options.fused_accumulation:
            adding = setting.transfers.cost("accumulate", 4 * chunk.trained.total)
            chunk = chunk.slower(0, adding.ms, adding.measured)
        send = setting.transfers.cost("send", setting.hidden_bytes, strategy.pipeline_group)
        if strategy.vpp > 1 and setting.options.overlaps_sends:
            send = Cost(setting.exposed_ms(send.ms, chunk.forward.ms), measured=False)
        return chunk.slower(0 if last else send.ms, 0 if first else send.ms, send.measured)


def when_done(pipelines: set[Pipeline]) -> dict[Pipeline, list[float]]:
    """Returns when each stage of each pipeline is done. Those with the same schedule are played together."""
    alike: dict[tuple[int, int, int], list[Pipeline]] = defaultdict(list)
    for each in pipelines:
        strategy = each.strategy
        alike[strategy.pp, strategy.vpp, played(strategy.pp, strategy.micro_batches)].append(each)
    done: dict[Pipeline, list[float]] = {}
    for (pp, _, _), group in alike.items():
        ends = finish_times(
            [each.passes for each in group], pp, [each.strategy.micro_batches for each in group]
        )
        done.update(zip(group, ends.tolist(), strict=True))
    return done
