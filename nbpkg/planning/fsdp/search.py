"""Search FSDP2's strategies. Each row's memory is that of a dry run, and its time is estimated from that run."""

from collections.abc import Iterator
from functools import cache

from nbpkg.errors import Error
from nbpkg.planning import against_log
from nbpkg.planning.costs.hardware import Hardware
from nbpkg.planning.fsdp.job import DryRun, Setting
from nbpkg.planning.fsdp.recipe import read_recipe
from nbpkg.planning.fsdp.settings import (
    DTYPE,
    DTYPES,
    LENGTH,
    MICRO_BATCH,
    MICRO_BATCHES,
    RECOMPUTE,
    SHARD,
    Settings,
)
from nbpkg.planning.inputs.flags import format_flags
from nbpkg.planning.inputs.log import Log, check_arguments
from nbpkg.planning.inputs.recipe import planning
from nbpkg.planning.inputs.script import Script
from nbpkg.planning.records import Evaluation, PlanMeta, StrategyRow
from nbpkg.planning.request import Request
from nbpkg.planning.result import Plan
from nbpkg.planning.strategy import Group, Strategy
from nbpkg.planning.tracing.client import cached_dry_run
from nbpkg.planning.tracing.trace import PassTrace
from nbpkg.results.progress import progress_bar

_MICRO_BATCHES = (1, 2, 4, 8)
_MEMORY_ERROR, _WITH_EXPERTS = 0.05, 0.12  # as for Megatron, of whose runs far more are published
_SHORT_DTYPES = {name: short for short, name in DTYPES.items()}
_NO_REPLICAS = "MindSpeed-LLM's FSDP2 backend has no replicas. Give `fully_shard` a mesh of shape {}."


class Search:
    """The strategies for one job on a number of cards."""

    def __init__(self, request: Request) -> None:
        self.request, self.hardware = request, Hardware(request.spec, None)
        with planning(request.source.name):
            self.recipe = recipe = read_recipe(request)
            settings = self.settings = recipe.settings
            launch = settings and settings.launch
            own_devices = settings[SHARD] if settings and SHARD in settings.given else None
            self.own_devices = launch.devices if launch else own_devices
            per_card = settings[MICRO_BATCH] * settings[MICRO_BATCHES] if settings else 8
            self.options = settings.options if settings else []
            self.own = settings and (settings[RECOMPUTE], settings[MICRO_BATCH])
        self.devices = request.count_devices(self.own_devices, launch.devices_hint if launch else "")
        self.global_batch = int(request.global_batch or per_card * self.devices)
        if self.global_batch % self.devices:
            raise Error(f"A global batch of {self.global_batch} cannot be split over {self.devices} cards.")
        if not (settings or request.global_batch):
            recipe.assumptions.append(f"a global batch of {self.global_batch:,}")
        self.per_card = self.global_batch // self.devices
        self._run = cache(self._dry_run)

    def _dry_run(self, shard: int, recompute: bool, micro_batch: int) -> DryRun:
        setting = Setting(shard, shard < self.devices, recompute, micro_batch, self.per_card > micro_batch)
        with planning(self.request.source.name):
            return DryRun.from_json(cached_dry_run("fsdp", self.recipe.job, setting))

    def plan(self) -> Plan:
        request, job, log = self.request, self.recipe.job, self.request.log
        if (no_current := self._why_no_current()) and (log or not request.search):
            raise Error(f"{request.source.name} cannot be predicted as it stands. {no_current}")
        if log and self.settings:
            self._check_log(log, self.settings)
        shards, found = self._shard_sizes(), []
        with progress_bar(
            len(shards) * 2 * len(_MICRO_BATCHES), "dry runs", "strategy", request.progress
        ) as bar:
            if self.own and not no_current:
                found.append(self._evaluation(self.devices, *self.own, current=True))
            too_low = against_log.shortfall(log, found[0].memory, self.devices, request.limit) if log else 0
            for each in self._searched(shards, request.limit - too_low):
                found += [each] if each else []
                bar.update()
        if log:
            found = [against_log.correct(each, log, too_low, self.devices, job.padded) for each in found]
        row = found[0].row
        run = self._run(row["shard"], row["recompute"] == "full", row["micro_batch"])
        fits = any(each.row["peak_bytes"] <= request.limit for each in found)
        meta: PlanMeta = {
            **request.meta(self.devices, self.global_batch, job.seq_length, job.dtype),
            "backend": "fsdp2",
            "params": run.params,
            "mindspeed": bool(self.settings),
            "unmodelled": self.recipe.undecided,
            "undecided": self.recipe.undecided,
            "assumptions": self.recipe.assumptions + run.assumptions,
            "devices_needed": None
            if fits or self.recipe.undecided or not request.search
            else self._cards_needed(),
            "lengths_vary": job.padded,
            "no_current": no_current if self.settings else "",
            "options": self.options,
            "memory_error": _WITH_EXPERTS if run.has_experts else _MEMORY_ERROR,
        }
        result = Plan._from_evaluations(
            found, meta, request.source if isinstance(request.source, Script) else None
        )
        result._inputs = [self.settings.yaml] if self.settings and self.settings.yaml else []
        return result

    def _check_log(self, log: Log, settings: Settings) -> None:
        job = self.recipe.job
        planned = settings.logged | {"backend": "fsdp2", "global-batch-size": self.global_batch}
        planned |= {SHARD: self.devices, MICRO_BATCHES: self.per_card // settings[MICRO_BATCH]}
        planned |= {LENGTH: job.seq_length - settings["data.packing"], DTYPE: _SHORT_DTYPES[job.dtype]}
        if settings["data.data_manager_type"] == "mg" and not self.recipe.undecided:
            planned["tokens-per-sample"] = job.seq_length
        check_arguments(log, planned)

    def _why_no_current(self) -> str:
        if not (self.settings and self.own):
            return "It has no strategy that can be read. Leave the search on."
        if self.own_devices not in (None, self.devices):
            return f"It is for {self.own_devices} cards."
        if self.per_card % self.own[1]:
            return f"A global batch of {self.global_batch} is no multiple of {self.devices} × {self.own[1]}."
        return ""

    def _shard_sizes(self) -> list[int]:
        """Returns all the cards, and then smaller groups: of whole nodes or, on one node, of a part of it."""
        if not self.request.search or self.settings:  # MindSpeed-LLM has no replicas
            return [self.devices] * self.request.search
        node = int(self.request.spec.cards_per_node)
        sizes = (1, 2, 4, 8) if self.devices <= node else (node, 2 * node, 4 * node, 16 * node)
        return sorted({self.devices, *(size for size in sizes if self.devices % size == 0)}, reverse=True)

    def _searched(self, shards: list[int], limit: float) -> Iterator[Evaluation | None]:
        """Yields each strategy, or None if it must need more memory than one that does not fit."""
        too_large: list[tuple[bool, int]] = []
        for shard in shards:
            for recompute, size in ((a, b) for a in (True, False) for b in _MICRO_BATCHES):
                # A step of one micro-batch holds no gradients in forward, so it may fit where a smaller one does not.
                is_worse = any(
                    recompute <= other
                    and (size == least or least < size < self.per_card or size >= 4 * least)
                    for other, least in too_large
                )
                if is_worse or self.per_card % size:
                    yield None
                    continue
                yield (found := self._evaluation(shard, recompute, size))
                too_large += [(recompute, size)] * (found.row["peak_bytes"] > limit)

    def _cards_needed(self) -> int | None:
        """Returns the first of 2, 4, 8, … times the cards on which the smallest strategy fits with room to spare."""
        limit, memory = (1 - _MEMORY_ERROR) * self.request.limit, self._run(self.devices, True, 1).memory
        factors = [2**power for power in range(1, 9) if memory.held_bytes / 2**power < limit]
        if not factors or self._run(factors[-1] * self.devices, True, 1).memory.peak_bytes > limit:
            return None
        counts = (factor * self.devices for factor in factors)
        return next(count for count in counts if self._run(count, True, 1).memory.peak_bytes <= limit)

    def _pass_ms(self, work: PassTrace, shard: int) -> float:
        """Returns the time of a pass, in which prefetching overlaps the collectives with computation."""
        hardware, card = self.hardware, self.hardware.card
        tflops = card.tflops / (4 if self.recipe.job.dtype == "float32" else 1)
        flops = work.flops / card.efficiency + work.attention_flops / 2 / card.attention_efficiency
        compute_ms = (
            flops / tflops / 1e9 + hardware.memory_ms(work.moved) + work.operators * card.launch_us / 1e3
        )
        replicas = Group(self.devices // shard, stride=shard)
        times = [
            hardware.duration(name, size, replicas if name == "all_reduce" else Group(shard))
            for name, size in work.collectives
        ]
        return compute_ms + hardware.exposed_ms(sum(each.ms for each in times), compute_ms)

    def _evaluation(self, shard: int, recompute: bool, micro_batch: int, current: bool = False) -> Evaluation:
        run, job, count = (
            self._run(shard, recompute, micro_batch),
            self.recipe.job,
            self.per_card // micro_batch,
        )
        passes = self._pass_ms(run.forward, shard), self._pass_ms(run.backward, shard)
        step_ms = count * sum(passes) + self._pass_ms(run.update, shard)
        model_flops = count * (
            run.forward.flops * (2 if job.lora else 3) + run.forward.attention_flops * 3 / 2
        )
        flags = {SHARD: shard, RECOMPUTE: recompute, MICRO_BATCH: micro_batch, MICRO_BATCHES: count}
        words = format_flags(flags | {LENGTH: job.seq_length, DTYPE: _SHORT_DTYPES[job.dtype]})
        row: StrategyRow = {
            **dict.fromkeys(("tp", "pp", "ep", "cp", "vpp"), 1),  # type: ignore[typeddict-item]
            "sp": False,
            "distributed_optimizer": False,
            "cp_algorithm": "none",
            "dp": self.devices,
            "shard": shard,
            "micro_batch": micro_batch,
            "micro_batches": count,
            "recompute": "full" if recompute else "none",
            "recompute_layers": 0,
            "layers": str(run.layers),
            "current": current,
            "held_bytes": run.memory.held_bytes,
            "first_step_peak_bytes": run.memory.first_step_peak_bytes,
            "peak_bytes": run.memory.peak_bytes,
            "step_ms": step_ms,
            "tokens_per_s": self.global_batch * job.seq_length / step_ms * 1e3,
            "mfu": model_flops / step_ms / self.hardware.card.tflops / 1e9,
            "memory_source": "simulated",
            "time_source": "estimated",
            "strategy_flags": " ".join(words),
            "warning": _NO_REPLICAS.format((self.devices // shard, shard)) * (shard < self.devices),
        }
        broken = self.settings.faults if self.settings else []
        # A YAML file alone may leave it to a script.
        if current and self.settings and self.own_devices and self.settings[SHARD] != shard:
            broken.append(f"{SHARD} is {self.settings[SHARD]}, and must equal the number of cards, {shard}")
        return Evaluation(Strategy((run.layers,)), row, [run.layers], [run.memory], [passes], broken, [])
