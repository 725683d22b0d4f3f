"""What one strategy costs, and whether it can start."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from nbpkg.planning import rules
from nbpkg.planning.costs.attention import visible_share
from nbpkg.planning.costs.blocks import Blocks, Layer, Repeated, in_runs
from nbpkg.planning.costs.memory import memory_of
from nbpkg.planning.costs.options import Options
from nbpkg.planning.costs.pipeline import Pipeline, when_done
from nbpkg.planning.costs.profiled import ProfiledTimes, traced_parts
from nbpkg.planning.costs.recompute import treatments
from nbpkg.planning.costs.setting import Setting
from nbpkg.planning.costs.step import step_time
from nbpkg.planning.costs.transfers import Transfers
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.recipe import Recipe
from nbpkg.planning.inputs.spelling import run_flags, spelled
from nbpkg.planning.records import Evaluation, StageMemory, StrategyRow
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.tracing.traces import Shard, ShardTrace


class Costed(NamedTuple):
    """A strategy's pipeline and its memory, with what they were worked out from."""

    strategy: Strategy
    flags: Flags  # that it runs with
    start_up: rules.StartUp
    pipeline: Pipeline
    memory: list[StageMemory]

    @property
    def peak_bytes(self) -> int:
        return max(stage.peak_bytes for stage in self.memory)


@dataclass
class Evaluator:
    """Works out the rows of one plan, and keeps what they have in common."""

    recipe: Recipe
    flags: Flags
    own: Strategy | None  # the script's
    traces: dict[Shard, ShardTrace]
    transfers: Transfers
    profile: ProfiledTimes | None
    peak_tflops: float | None  # None if the times are of a device whose peak is not known
    _blocks: dict[tuple[object, ...], Blocks] = field(default_factory=dict)
    _layouts: dict[tuple[object, ...], list[tuple[Repeated, ...]]] = field(default_factory=dict)
    _options: dict[tuple[object, ...], Options] = field(default_factory=dict)
    _pipelines: dict[tuple[object, ...], Pipeline] = field(default_factory=dict)

    def cost(self, strategy: Strategy) -> Costed:
        """Returns what a strategy holds, under the flags that its start-up rules leave it."""
        workload, flags, is_own = self.recipe.workload, self.flags, strategy is self.own
        if not is_own:
            flags = flags.with_strategy(
                strategy.flags(flags.mindspeed) | {"num-layers": str(workload.layers)}
            )
        start_up = rules.start_up(flags, strategy, workload, may_drop=not is_own, old=self.recipe.old)
        if start_up.dropped:
            flags = flags.without(start_up.dropped)
        asked = (is_own, strategy.recompute_layers, *start_up.dropped)  # all that the options depend on
        if asked not in self._options:
            self._options[asked] = self.options(flags)
        pipeline = self._pipeline(strategy, self._options[asked])
        return Costed(strategy, flags, start_up, pipeline, memory_of(pipeline, strategy))

    def _pipeline(self, strategy: Strategy, options: Options) -> Pipeline:
        blocks = self.blocks(strategy, options)
        shape = (strategy.layers, strategy.empty_layers, strategy.vpp, strategy.recompute)
        key = (blocks, shape, strategy.micro_batches, strategy.cards_per_stage)
        if key not in self._pipelines:
            if (options, shape) not in self._layouts:
                self._layouts[options, shape] = self._layout(strategy, options)
            layout = self._layouts[options, shape]
            last = len(layout) - 1
            chunks = [blocks.chunk(runs, at == 0, at == last, last == 0) for at, runs in enumerate(layout)]
            self._pipelines[key] = Pipeline(blocks, strategy, chunks)
        return self._pipelines[key]

    def options(self, flags: Flags) -> Options:
        return _options(flags.with_strategy(_recompute_count(flags)), self.recipe.old)

    def count_params(self) -> int:
        """Returns the parameters of the whole model, with its vocabulary padded for the script's own `tp`."""
        workload = self.recipe.workload
        (whole,) = self.cost(Strategy((workload.layers,))).pipeline.chunks
        tp = self.own.tp if self.own else self.flags.number("tensor-model-parallel-size") or 1
        padding = (workload.padded_vocab(tp) - workload.padded_vocab(1)) * workload.hidden
        return whole.weights.total + padding * (1 if workload.tied else 2)

    def blocks(self, strategy: Strategy, options: Options) -> Blocks:
        workload = self.recipe.workload
        shard = Shard.of(workload, strategy)
        key = (options, shard, strategy.ulysses_group, strategy.ring_group, strategy.expert_group)
        if key not in self._blocks:
            self._blocks[key] = Blocks(
                Setting(workload, self.transfers, *key), self.traces[shard], self.profile
            )
        return self._blocks[key]

    def _layout(self, strategy: Strategy, options: Options) -> list[tuple[Repeated, ...]]:
        """Returns the layers of each chunk."""
        workload = self.recipe.workload
        real = ((kind, index in workload.windowed_layers) for index, kind in enumerate(workload.kinds))
        return [
            in_runs(
                Layer("empty", False, treatment)
                if number in strategy.empty_layers
                else Layer(*next(real), treatment)
                for number, treatment in zip(chunk, treatments(strategy, options, index), strict=True)
            )
            for index, chunk in enumerate(strategy.chunks)
        ]

    def evaluate(self, candidates: list[Costed]) -> list[Evaluation]:
        """Returns each strategy's row, and those of its stages."""
        ends = when_done({each.pipeline for each in candidates})
        return [self._evaluation(each, ends[each.pipeline]) for each in candidates]

    def _evaluation(self, costed: Costed, ends: list[float]) -> Evaluation:
        strategy, flags, start_up, pipeline, _ = costed
        workload, layers = self.recipe.workload, strategy.real_layers
        step = step_time(pipeline, strategy, ends)
        sequences_per_s = strategy.global_batch / step.ms * 1e3
        peak_flops = (self.peak_tflops or math.nan) * 1e12 * strategy.devices
        time_source = "scaled from profile" if self.profile else "estimated"
        row = StrategyRow(
            tp=strategy.tp,
            pp=strategy.pp,
            dp=strategy.dp,
            ep=strategy.ep,
            sp=strategy.sp,
            micro_batch=strategy.micro_batch,
            recompute=strategy.recompute,
            distributed_optimizer=strategy.distributed_optimizer,
            layers=",".join(map(str, layers)),
            cp=strategy.cp,
            cp_algorithm=strategy.cp_algorithm,
            vpp=strategy.vpp,
            recompute_layers=strategy.recompute_layers,
            current=strategy is self.own,
            micro_batches=strategy.micro_batches,
            held_bytes=max(stage.held_bytes for stage in costed.memory),
            first_step_peak_bytes=max(stage.first_step_peak_bytes for stage in costed.memory),
            peak_bytes=costed.peak_bytes,
            step_ms=step.ms,
            tokens_per_s=sequences_per_s * workload.seq_length,
            mfu=sequences_per_s * self._flops_per_sequence / peak_flops,
            time_source="measured parts" if step.measured else time_source,
            strategy_flags=" ".join(spelled(run_flags(flags, workload.seq_length))),
            dropped="; ".join(f"--{name} {why}" for name, why in start_up.dropped.items()),
            warning=self._warning(flags, strategy),
        )
        broken = self.recipe.faults + start_up.broken
        return Evaluation(row, layers, costed.memory, pipeline.stage_passes, broken, list(start_up.dropped))

    def _warning(self, flags: Flags, strategy: Strategy) -> str:
        if self.recipe.flags is None:
            return ""
        warnings = [rules.environment_warning(flags, strategy, self.recipe.variables)]
        if self.own:
            warnings.append(rules.checkpoint_warning(self.flags, self.own, strategy))
        return " ".join(filter(None, warnings))

    @cached_property
    def _flops_per_sequence(self) -> float:
        """The arithmetic that training needs, with no recomputation and no masked scores."""
        workload = self.recipe.workload
        trace = self.traces[Shard.whole(workload)]
        rows = [*workload.kinds, "head", *[workload.kinds[-1], "head"] * workload.mtp_layers]
        total = 0.0
        for index, row in enumerate(rows):
            share = visible_share(
                workload.seq_length, workload.window if index in workload.windowed_layers else 0
            )
            for block in traced_parts(trace, row):
                total += sum(
                    way.flops + share * way.attention_flops for way in (block.forward, block.backward)
                )
        return total


def _recompute_count(flags: Flags) -> dict[str, str]:
    """Returns the one flag of a strategy that its options depend on."""
    return {"recompute-num-layers": str(flags.number("recompute-num-layers", 0))}


_options = lru_cache(maxsize=256)(Options.of)
