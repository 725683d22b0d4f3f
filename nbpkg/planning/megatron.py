"""Plans for Megatron's backend: gets the dry runs, searches the strategies and builds the Plan."""

import os
import re
from dataclasses import replace
from typing import Any

from nbpkg.errors import Error, check_count
from nbpkg.planning import accuracy, against_log
from nbpkg.planning.assumptions import reversed_peaks
from nbpkg.planning.costs.hardware import Hardware
from nbpkg.planning.costs.timing import ProfiledTimes
from nbpkg.planning.evaluation import Evaluator
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.from_script import kernels_of, own_strategy, parallel_sizes
from nbpkg.planning.inputs.log import DEFAULTED_FLAGS, Log, check_same_run
from nbpkg.planning.inputs.recipe import Recipe, read_recipe
from nbpkg.planning.records import PlanMeta
from nbpkg.planning.request import Request
from nbpkg.planning.result import Plan
from nbpkg.planning.search import Search, shardings
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.tracing.client import get_traces
from nbpkg.planning.tracing.trace import LocalShape
from nbpkg.planning.workload import DTYPE_FLAGS, Lora, Workload
from nbpkg.profiling.result import Profile
from nbpkg.results.progress import progress_bar
from nbpkg.runtime.files import PathLike

_LORA_TARGETS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
# The flags that are assumed for a config.
_CONFIG_FLAGS = {
    "moe-grouped-gemm": "",
    "moe-token-dispatcher-type": "alltoall",
    "no-create-attention-mask-in-dataloader": "",
}


def plan_megatron(
    request: Request,
    profile: Profile | PathLike | None,
    vocab_size: int | None,
    release: str | None,
    sample_length: int | None,
    is_card_assumed: bool,
    is_peak_given: bool,
) -> Plan:
    logged, dtype, search, spec = request.log, request.dtype, request.search, request.spec
    old, defaults = _release(release, logged)
    recipe = read_recipe(request.source, request.seq_length, vocab_size, old, defaults=defaults)
    measured = Profile._open(profile) if isinstance(profile, str | os.PathLike) else profile
    if measured is not None and not isinstance(measured, Profile):
        raise Error(f"`profile` must be a Profile or its file, not a {type(profile).__name__}.")
    if not dtype and measured and not recipe.script:
        dtype = measured.meta["dtype"]
    on_cpu = measured is not None and measured.meta["device"] == "cpu"
    recipe.workload = workload = _workload(recipe, dtype, request.lora, request.card, on_cpu)
    if is_card_assumed and "_A3" in recipe.name.upper():
        recipe.assumptions.append('an A2, whatever the script is called (else pass card="A3")')
    devices = request.count_devices(recipe.devices, recipe.devices_hint)
    global_batch = _global_batch(recipe, devices, request.global_batch)
    flags = _flags(recipe, global_batch, bool(dtype), on_cpu)
    own, no_current = _own_strategy(recipe, flags, devices, global_batch)
    if not own and (logged or not search):
        raise Error(f"{recipe.name} cannot be predicted as it stands. {no_current}")
    if logged and own:
        check_same_run(logged, workload, own, flags)

    tried = shardings(workload, devices, int(spec.cards_per_node), own) if search else []
    shapes = [LocalShape.of(workload, each) for each in [Strategy((workload.layers,)), *tried, own] if each]
    traces = get_traces(workload, shapes, on_cpu, request.progress)
    evaluator = Evaluator(
        recipe,
        flags,
        own,
        traces,
        Hardware(spec, measured.collectives if measured else None),
        ProfiledTimes(measured, workload, traces) if measured else None,
        spec.tflops if is_peak_given or not measured else None,
        sample_length,
    )
    limit = request.limit
    memory_error, time_error = accuracy.errors(workload, flags, own, request.card)
    candidates = [evaluator.candidate(own)] if own else []
    too_low = against_log.shortfall(logged, candidates[0].memory, devices, limit) if logged else 0
    searcher = Search(evaluator, global_batch, (1 - memory_error) * limit - too_low)
    with progress_bar(len(tried), "searching", "sharding", request.progress and search) as bar:
        for sharding in tried:
            candidates += searcher.candidates(sharding, devices)
            bar.update()
        found = evaluator.evaluate(candidates)
    if not found:
        raise Error(f"A global batch of {global_batch} cannot be split over {devices} cards. Use a multiple.")
    varies = flags.on("variable-seq-lengths", "no-pad-to-seq-lengths")
    if logged:
        found = [against_log.correct(each, logged, too_low, devices, varies) for each in found]
    release_is_open = old is None and not (logged and logged["ranks"])  # else the logged memory settles it
    fits = any(each.row["peak_bytes"] <= limit and not each.broken for each in found)
    meta: PlanMeta = {
        **request.meta(devices, global_batch, workload.seq_length, workload.dtype),
        "params": evaluator.count_params(),
        "params_exact": recipe.params_exact,
        "mindspeed": flags.mindspeed,
        "unmodelled": recipe.undecided + recipe.unmodelled,
        "assumptions": recipe.assumptions,
        "profiled": measured is not None,
        "devices_needed": None if fits or recipe.undecided else searcher.cards_needed(tried, devices),
        "undecided": recipe.undecided,
        "lengths_vary": varies,
        "no_current": no_current if recipe.script else "",
        "shape": workload.shape,
        "options": recipe.options,
        "unexplained_bytes": 4 * workload.seq_length**2 if recipe.old else 0,  # see docs/accuracy.md
        "memory_error": memory_error,
        "time_error": time_error,
        "reversed": reversed_peaks(evaluator, found, limit, release_is_open, on_cpu),
    }
    if measured:
        meta["device"], meta["device_name"] = measured.meta["device"], measured.meta["device_name"]
    result = Plan._from_evaluations(found, meta, recipe.script)
    result._add_findings(accuracy.length_findings(evaluator, found, result.table.step_ms[0]))
    return result


def _release(megatron: str | None, log: Log | None) -> tuple[bool | None, dict[str, str]]:
    """Returns whether Megatron is 0.8 or earlier, if that is known, and the defaults that its release decides."""
    defaults = {
        name: value for name, value in (log["arguments"] if log else {}).items() if name in DEFAULTED_FLAGS
    }
    if megatron is None:
        return (False if "attention-backend" in defaults else None), defaults  # a flag that came after 0.8
    if not isinstance(megatron, str) or not (found := re.fullmatch(r"0\.(\d+)(\.\d+)?", megatron)):
        raise Error(f'`megatron` must be a version, such as "0.8" or "0.12.1". Got {megatron!r}.')
    return int(found[1]) <= 8, ({"transformer-impl": "local"} if int(found[1]) < 6 else {}) | defaults


def _workload(recipe: Recipe, dtype: Any, lora: int | None, card: str, on_cpu: bool) -> Workload:
    """Returns a recipe's workload with the dtype, the LoRA adapters and the kernels that were asked for."""
    workload = recipe.workload.with_dtype(dtype)
    changes: dict[str, Any] = {"kernels": "transformer_engine" if card == "H100" else "mindspeed"}
    if recipe.flags:
        changes = kernels_of(recipe.flags, workload.dtype)
    if recipe.flags and recipe.flags.mindspeed and card == "H100":
        raise Error(f"{recipe.name} has MindSpeed's flags, which are for Ascend cards only.")
    if on_cpu:
        changes |= {"kernels": "torch", "fused_loss": False}
    if lora is not None:
        if recipe.flags:
            raise Error("`lora` is for a config. In a script, give --lora-r and --lora-target-modules.")
        check_count("lora", lora)
        changes["lora"] = Lora(rank=int(lora), targets=_LORA_TARGETS)
    return replace(workload, **changes)


def _global_batch(recipe: Recipe, devices: int, global_batch: int | None) -> int:
    flags = recipe.flags
    if global_batch is None and flags and flags.on("global-batch-size"):
        global_batch = flags.number("global-batch-size")
    elif global_batch is None and flags and flags.on("micro-batch-size") and devices == recipe.devices:
        *_, dp = parallel_sizes(flags, devices)
        global_batch = dp * flags.number("micro-batch-size")
        recipe.assumptions.append(f"Megatron's default global batch, of {global_batch:,}")
    elif global_batch is None:
        global_batch = 8 * devices
        recipe.assumptions.append(f"a global batch of {global_batch:,}")
    check_count("global_batch", global_batch)
    return int(global_batch)


def _flags(recipe: Recipe, global_batch: int, dtype_changed: bool, on_cpu: bool) -> Flags:
    """Returns the flags of the run that is planned: the script's, with what the arguments change."""
    workload, flags = recipe.workload, recipe.flags or Flags(_CONFIG_FLAGS)
    changes = {"seq-length": str(workload.seq_length), "global-batch-size": str(global_batch)}
    if flags.given.get("seq-length") != str(workload.seq_length):  # as in a copy of the script
        changes["max-position-embeddings"] = str(max(workload.positions, workload.seq_length))
    if on_cpu:
        changes["no-gradient-accumulation-fusion"] = ""
    if dtype_changed:
        flags = flags.without(["bf16", "fp16"])
    return Flags({**flags.given, **changes, **DTYPE_FLAGS[workload.dtype]}, flags.mindspeed)


def _own_strategy(
    recipe: Recipe, flags: Flags, devices: int, global_batch: int
) -> tuple[Strategy | None, str]:
    """Returns the script's own strategy, or else why there is none."""
    if not recipe.flags:
        return None, "A config has no strategy of its own."
    workload = recipe.workload
    try:
        own = own_strategy(flags, devices, global_batch, recipe.old)
    except Error as error:
        return None, str(error)
    if not workload.splits_over(own.tp) or workload.expert_ffn % own.etp:
        return None, f"Its key-value heads and its widths cannot all be split over tp {own.tp}."
    if workload.experts % own.expert_group.size:
        return None, f"{workload.experts} experts cannot be divided among {own.expert_group.size} cards."
    if own.sp and workload.seq_length % (own.tp * own.cp):
        return None, f"Sequences of {workload.seq_length} cannot be split over tp {own.tp} × cp {own.cp}."
    return own, ""
