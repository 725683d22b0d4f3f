"""Turns strategies into the rows of a plan: whether each can start, its memory and its step time."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from nbpkg.errors import Error, check_count
from nbpkg.planning import rules, schedule
from nbpkg.planning.costs.blocks import BlockCosts, Layout, pipeline_layout
from nbpkg.planning.costs.config import Options, RankConfig
from nbpkg.planning.costs.hardware import Hardware
from nbpkg.planning.costs.pipeline import Pipeline, stage_memory, step_time
from nbpkg.planning.costs.timing import ProfiledTimes, unmasked_fraction
from nbpkg.planning.inputs.flags import Flags, format_flags
from nbpkg.planning.inputs.recipe import Recipe
from nbpkg.planning.records import Evaluation, StageMemory, StrategyKey, StrategyRow
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.tracing.trace import LocalShape, Trace

_SAMPLE_LENGTH = 1024  # the tokens that a sample is assumed to have


class Candidate(NamedTuple):
    """A strategy whose memory is known. Times come later, since they are simulated for many at once."""

    strategy: Strategy
    flags: Flags  # that it runs with
    start_up: rules.StartUp
    pipeline: Pipeline
    memory: list[StageMemory]

    @property
    def peak_bytes(self) -> int:
        return max([stage.peak_bytes for stage in self.memory])


@dataclass
class Evaluator:
    """Evaluates the strategies of one plan, and caches what they share."""

    recipe: Recipe
    flags: Flags
    own: Strategy | None  # the script's
    traces: dict[LocalShape, Trace]
    hardware: Hardware
    profile: ProfiledTimes | None
    peak_tflops: float | None  # None if the profile is of a device whose peak is unknown
    sample_length: int | None = None  # the mean, of samples that are packed or not padded

    def __post_init__(self) -> None:
        self.packed = self.flags.on("reset-attention-mask")
        varies = self.flags.on("variable-seq-lengths", "no-pad-to-seq-lengths")
        self.unpadded = varies and self.flags.on("is-instruction-dataset") and not self.packed
        if self.sample_length is not None:
            check_count("sample_length", self.sample_length)
            if not self.packed and not self.unpadded:
                raise Error("`sample_length` is for a script that packs samples, or that does not pad them.")
            if self.sample_length > (limit := self.recipe.workload.seq_length):
                raise Error(f"`sample_length` cannot be more than the sequence length of {limit:,}.")
        self._options: dict[Any, Options] = {}
        self._blocks: dict[Any, BlockCosts] = {}
        self._layouts: dict[Any, Layout] = {}
        self._pipelines: dict[Any, Pipeline] = {}
        self._shortened: dict[RankConfig, BlockCosts] = {}

    @cached_property
    def timed_length(self) -> int:
        """The length of a sample that the times are for."""
        full = self.recipe.workload.seq_length
        default = min(full, _SAMPLE_LENGTH) if self.packed or self.unpadded else full
        return int(self.sample_length or default)

    def candidate(self, strategy: Strategy) -> Candidate:
        """Returns a strategy with its memory, without the flags that the start-up rules drop."""
        workload, flags, searched = self.recipe.workload, self.flags, strategy is not self.own
        if searched:
            changes = strategy.flags(flags.mindspeed) | {"num-layers": str(workload.layers)}
            flags = flags.with_strategy(changes)
        start_up = rules.start_up(flags, strategy, workload, searched, self.recipe.old)
        if start_up.dropped:
            flags = flags.without(start_up.dropped)
        blocks = self.blocks(strategy, *start_up.dropped)
        pipeline = self._pipeline(strategy, blocks, flags.number("recompute-num-layers", 0))
        return Candidate(strategy, flags, start_up, pipeline, stage_memory(pipeline, strategy))

    def blocks(self, strategy: Strategy, *dropped: str) -> BlockCosts:
        """Returns the costs of a strategy's blocks, under the script's flags without those `dropped`."""
        if dropped not in self._options:
            self._options[dropped] = Options(self.flags.without(dropped), self.recipe.old, self.timed_length)
        shape = LocalShape.of(self.recipe.workload, strategy)
        groups = strategy.ulysses_group, strategy.ring_group, strategy.expert_group
        key = (self._options[dropped], shape, *groups)
        if key not in self._blocks:
            rank = RankConfig(self.recipe.workload, self.hardware, self.traces[shape], *key)
            self._blocks[key] = BlockCosts(rank, self.profile)
        return self._blocks[key]

    def _pipeline(self, strategy: Strategy, blocks: BlockCosts, num_layers: int) -> Pipeline:
        options = blocks.rank.options
        if options.dualpipe and strategy.pp > strategy.vpp == 1 and strategy.has_even_stages:
            strategy = replace(strategy, vpp=2, dualpipe=True)
        split = options, strategy.layers, strategy.noop_layers, strategy.vpp, strategy.dualpipe
        recompute = strategy.recompute, num_layers
        if (layout := (split, recompute)) not in self._layouts:
            self._layouts[layout] = pipeline_layout(self.recipe.workload, strategy, options, num_layers)
        key = (blocks, layout, strategy.micro_batches, strategy.cards_per_stage)
        if key not in self._pipelines:
            chunks = [blocks.chunk(*each) for each in self._layouts[layout].chunks]
            self._pipelines[key] = Pipeline(blocks.rank, strategy, self._layouts[layout], chunks)
        return self._pipelines[key]

    def _at_sample_length(self, candidate: Candidate) -> Candidate:
        """Returns it with the times of unpadded samples. Its memory stays that of the longest sequence."""
        if (rank := candidate.pipeline.rank) not in self._shortened:
            self._shortened[rank] = BlockCosts(rank.shortened(self.timed_length), self.profile)
        blocks = self._shortened[rank]
        num_layers = candidate.flags.number("recompute-num-layers", 0)
        return candidate._replace(pipeline=self._pipeline(candidate.strategy, blocks, num_layers))

    def count_params(self) -> int:
        """Returns the parameters of the whole model, with its vocabulary padded for the script's own `tp`."""
        workload = self.recipe.workload
        (whole,) = self.candidate(Strategy((workload.layers,))).pipeline.chunks
        tp = self.own.tp if self.own else self.flags.number("tensor-model-parallel-size") or 1
        padding = (workload.padded_vocab(tp) - workload.padded_vocab(1)) * workload.hidden
        return whole.params.total + padding * (1 if workload.tied else 2)

    def evaluate(self, candidates: list[Candidate]) -> list[Evaluation]:
        """Returns each candidate's row, and those of its stages."""
        if self.unpadded:
            candidates = list(map(self._at_sample_length, candidates))
        pipelines = {
            pipeline: (pipeline.chunk_ms, strategy.pp, strategy.micro_batches, pipeline.strategy.dualpipe)
            for strategy, _, _, pipeline, _ in candidates
        }
        finish_ms = dict(zip(pipelines, schedule.finish_times(list(pipelines.values())), strict=True))
        return [self._evaluation(each, finish_ms[each.pipeline]) for each in candidates]

    def _evaluation(self, candidate: Candidate, finish_ms: list[float]) -> Evaluation:
        strategy, flags, start_up, pipeline, memory = candidate
        length, layers = self.recipe.workload.seq_length, pipeline.strategy.real_layers
        *_, peak, held, first_step_peak = zip(*memory, strict=True)
        step = step_time(pipeline, strategy, finish_ms)
        sequences_per_s = strategy.global_batch / step.ms * 1e3
        peak_flops = (self.peak_tflops or math.nan) * 1e12 * strategy.devices
        time_source = "scaled from profile" if self.profile else "estimated"
        key = cast(StrategyKey, {name: getattr(strategy, name) for name in StrategyKey.__annotations__})
        row: StrategyRow = {
            **key,
            "layers": ",".join(map(str, layers)),
            "current": strategy is self.own,
            "micro_batches": strategy.micro_batches,
            "held_bytes": max(held),
            "first_step_peak_bytes": max(first_step_peak),
            "peak_bytes": max(peak),
            "step_ms": step.ms,
            "tokens_per_s": sequences_per_s * length,
            "mfu": sequences_per_s * self._flops_per_sequence / peak_flops,
            "memory_source": "simulated",
            "time_source": "measured parts" if step.measured else time_source,
            "strategy_flags": " ".join(format_flags(flags.strategy_flags() | {"seq-length": str(length)})),
            "dropped": "; ".join(f"--{name} {why}" for name, why in start_up.dropped.items()),
            "warning": self._warning(flags, strategy),
        }
        broken = self.recipe.faults + start_up.broken
        dropped = [f"--{name}" for name in start_up.dropped]
        return Evaluation(strategy, row, layers, memory, pipeline.stage_ms, broken, dropped)

    def _warning(self, flags: Flags, strategy: Strategy) -> str:
        if self.recipe.flags is None:
            return ""
        warnings = [rules.environment_warning(flags, strategy, self.recipe.variables)]
        if self.own:
            warnings.append(rules.checkpoint_warning(self.flags, self.own, strategy))
        return " ".join(filter(None, warnings))

    @cached_property
    def _flops_per_sequence(self) -> float:
        """The model FLOPs of forward and backward, without recompute and without masked attention scores."""
        workload = self.recipe.workload
        trace = self.traces[LocalShape.of(workload, Strategy((workload.layers,)))]
        kinds = [*workload.kinds, "head", *[workload.kinds[-1], "head"] * workload.mtp_layers]
        total = 0.0
        for index, kind in enumerate(kinds):
            window = workload.window if index in workload.windowed_layers else 0
            unmasked = unmasked_fraction(workload.seq_length, self.timed_length, window)
            for block in trace.blocks_of(kind):
                passes = block.forward, block.backward
                total += sum(each.flops + unmasked * each.attention_flops for each in passes)
        return total * (self.timed_length / workload.seq_length if self.unpadded else 1)
