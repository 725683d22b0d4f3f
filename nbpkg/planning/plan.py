"""`nbpkg.plan`: checks its arguments, gets the dry runs, searches the strategies and builds the Plan."""

import math
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from importlib import metadata
from numbers import Real
from typing import TYPE_CHECKING, Any

from nbpkg.errors import Error, check_count
from nbpkg.planning import accuracy, against_log
from nbpkg.planning.assumptions import reversed_peaks
from nbpkg.planning.costs.hardware import Hardware, find_card
from nbpkg.planning.costs.timing import ProfiledTimes
from nbpkg.planning.evaluation import Evaluator
from nbpkg.planning.inputs.flags import Flags
from nbpkg.planning.inputs.from_script import kernels_of, own_strategy, parallel_sizes
from nbpkg.planning.inputs.log import DEFAULTED_FLAGS, Log, check_same_run, read_log
from nbpkg.planning.inputs.recipe import Recipe, read_recipe
from nbpkg.planning.inputs.script import Arguments, Environment
from nbpkg.planning.records import PlanMeta
from nbpkg.planning.result import Plan
from nbpkg.planning.search import Search, shardings
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.tracing.client import get_traces
from nbpkg.planning.tracing.trace import LocalShape
from nbpkg.planning.workload import DTYPE_FLAGS, Lora, Workload
from nbpkg.profiling.result import Profile
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import Provenance
from nbpkg.runtime.files import PathLike, as_path
from nbpkg.runtime.garbage import collection_paused
from nbpkg.version import __version__

if TYPE_CHECKING:  # a plan whose dry runs are in the cache need not wait for torch
    import torch

_MAX_DEVICES = 2**17
_LORA_TARGETS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
# The flags that are assumed for a config.
_CONFIG_FLAGS = {
    "moe-grouped-gemm": "",
    "moe-token-dispatcher-type": "alltoall",
    "no-create-attention-mask-in-dataloader": "",
}


@collection_paused()  # a search makes a million tuples and little garbage, so GC would add a third
def plan(
    path: PathLike | Any,
    *,
    devices: int | None = None,
    memory_gib: float | None = None,
    search: bool = True,
    log: PathLike | None = None,
    env: Environment | None = None,
    args: Arguments | None = None,
    card: str | None = None,
    global_batch: int | None = None,
    seq_length: int | None = None,
    sample_length: int | None = None,
    profile: Profile | PathLike | None = None,
    dtype: "str | torch.dtype | None" = None,
    vocab_size: int | None = None,
    lora: int | None = None,
    megatron: str | None = None,
    hardware: Mapping[str, float] | None = None,
    progress: bool = True,
) -> Plan:
    """Says whether a script will run as it stands, and ranks the other ways to split its model. It needs no card.

    Args:
        path: A Megatron or MindSpeed-LLM launch script, which is never run. Or a Hugging Face config: its file, its
            folder, its hub name or the object.
        devices: How many cards. By default the script's.
        memory_gib: What tensors may use of each. By default 56 of an Ascend card's 64, and 74 of an H100's 80.
        search: With False, the only row is the script's own strategy.
        log: The script's training log. Its arguments, errors, memory and step time outrank the prediction.
        env: The environment variables that the script expects. This process's own are not read.
        args: Its positional arguments, as a list or as they would be typed.
        card: "A2", which is the default, "A3", "H100", or a variant such as "A2-313T-64G".
        global_batch: By default the script's, else 8 for each card.
        seq_length: By default the script's, else the config's limit up to 4096.
        sample_length: The mean tokens of a sample, if the script packs samples or does not pad them. It changes
            only the times. Without it, a finding gives their range.
        profile: Block times at the real width, as `nbpkg profile FILE` measures them. Without, times are estimates.
        dtype: By default the script's, else the profile's, else bfloat16.
        vocab_size: For a script that leaves it to the tokenizer.
        lora: For a config, the rank of LoRA adapters on attention's and the MLP's projections. The rest is frozen.
        megatron: The version under MindSpeed-LLM, such as "0.8" or "0.12". By default it is inferred from the flags.
        hardware: Changes to the card's specification. docs/plan-costs.md lists its keys.
        progress: Whether to show a progress bar.

    Returns:
        A Plan, with a row for each strategy: those that fit by speed, and then the others by memory. Its
        `flags` and `write_script` turn a row into a launch.

    Example:
        >>> plan = nbpkg.plan("data/pretrain_llama2_7b.sh", search=False)
        >>> plan.table[["tp", "pp", "current", "fits"]]
           tp  pp  current  fits
        0   8   1     True  True
        >>> plan.flags()
        '--sequence-parallel --tensor-model-parallel-size 8 ...'
    """
    card_name, spec = find_card(card or "A2", hardware or {})
    memory_gib = spec.memory_gib if memory_gib is None else memory_gib
    if isinstance(memory_gib, bool) or not isinstance(memory_gib, Real) or not 0 < memory_gib < math.inf:
        raise Error(f"`memory_gib` must be a positive number. Got {memory_gib!r}.")
    logged = read_log(log) if log else None
    old, defaults = _release(megatron, logged)
    recipe = read_recipe(path, seq_length, vocab_size, old, env, args, defaults)
    measured = Profile._open(profile) if isinstance(profile, str | os.PathLike) else profile
    if measured is not None and not isinstance(measured, Profile):
        raise Error(f"`profile` must be a Profile or its file, not a {type(profile).__name__}.")
    if not dtype and measured and not recipe.script:
        dtype = measured.meta["dtype"]
    on_cpu = measured is not None and measured.meta["device"] == "cpu"
    recipe.workload = workload = _workload(recipe, dtype, lora, card_name, on_cpu)
    if card is None and "_A3" in recipe.name.upper():
        recipe.assumptions.append('an A2, whatever the script is called (else pass card="A3")')
    devices = _devices(recipe, devices)
    global_batch = _global_batch(recipe, devices, global_batch)
    flags = _flags(recipe, global_batch, bool(dtype), on_cpu)
    own, no_current = _own_strategy(recipe, flags, devices, global_batch)
    if not own and (log or not search):
        raise Error(f"{recipe.name} cannot be predicted as it stands. {no_current}")
    if logged and own:
        check_same_run(logged, workload, own, flags)

    tried = shardings(workload, devices, int(spec.cards_per_node), own) if search else []
    shapes = [LocalShape.of(workload, each) for each in [Strategy((workload.layers,)), *tried, own] if each]
    traces = get_traces(workload, shapes, on_cpu, progress)
    peak_is_known = not measured or card or "tflops" in (hardware or {})
    evaluator = Evaluator(
        recipe,
        flags,
        own,
        traces,
        Hardware(spec, measured.collectives if measured else None),
        ProfiledTimes(measured, workload, traces) if measured else None,
        spec.tflops if peak_is_known else None,
        sample_length,
    )
    limit = float(memory_gib) * 2**30
    memory_error, time_error = accuracy.errors(workload, flags, own, card_name)
    candidates = [evaluator.candidate(own)] if own else []
    too_low = against_log.shortfall(logged, candidates[0].memory, devices, limit) if logged else 0
    searcher = Search(evaluator, global_batch, (1 - memory_error) * limit - too_low)
    with progress_bar(len(tried), "searching", "sharding", progress and search) as bar:
        for sharding in tried:
            candidates += searcher.candidates(sharding, devices)
            bar.update()
        found = evaluator.evaluate(candidates)
    if not found:
        raise Error(f"A global batch of {global_batch} cannot be split over {devices} cards. Use a multiple.")
    varies = flags.on("variable-seq-lengths", "no-pad-to-seq-lengths")
    if logged:
        found = [
            each._replace(row=against_log.correct(each, logged, too_low, devices, varies)) for each in found
        ]
    release_is_open = old is None and not (logged and logged["ranks"])  # else the logged memory settles it
    fits = any(each.row["peak_bytes"] <= limit and not each.broken for each in found)
    meta: PlanMeta = {
        **_provenance(card_name, spec.tflops, measured),
        "model": recipe.name,
        "params": evaluator.count_params(),
        "params_exact": recipe.params_exact,
        "devices": devices,
        "memory_gib": float(memory_gib),
        "global_batch": global_batch,
        "seq_length": workload.seq_length,
        "dtype": workload.dtype,
        "mindspeed": flags.mindspeed,
        "unmodelled": recipe.undecided + recipe.unmodelled,
        "assumptions": recipe.assumptions,
        "hardware": asdict(spec),
        "profiled": measured is not None,
        "devices_needed": None if fits or recipe.undecided else searcher.cards_needed(tried, devices),
        "card": card_name,
        "searched": bool(search),
        "undecided": recipe.undecided,
        "lengths_vary": varies,
        "no_current": no_current if recipe.script else "",
        "log": logged,
        "shape": workload.shape,
        "options": recipe.options,
        "unexplained_bytes": 4 * workload.seq_length**2 if recipe.old else 0,  # see docs/plan-costs.md
        "memory_error": memory_error,
        "time_error": time_error,
        "reversed": reversed_peaks(evaluator, found, limit, release_is_open, on_cpu),
    }
    result = Plan._from_evaluations(found, meta, recipe.script)
    result._add_findings(accuracy.length_findings(evaluator, found, result.table.step_ms[0]))
    files = [each for each in (path, log, profile) if isinstance(each, str | os.PathLike)]
    result._inputs = [as_path(each).absolute() for each in files]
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


def _devices(recipe: Recipe, devices: int | None) -> int:
    devices = recipe.devices if devices is None else devices
    if devices is None:
        raise Error(
            f"{recipe.name} does not say how many cards it is for{recipe.devices_hint}. Pass `devices=`."
        )
    check_count("devices", devices)
    if devices > _MAX_DEVICES:
        raise Error(f"`devices` is over the limit of {_MAX_DEVICES:,}.")
    return int(devices)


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


def _provenance(card: str, tflops: float, profile: Profile | None) -> Provenance:
    """Returns a plan's provenance. Its device is the one that the times are for."""
    device, name = "assumed card", f"{card if card == 'H100' else f'Atlas {card}'}, {tflops:g} TFLOP/s"
    if profile is not None:
        device, name = profile.meta["device"], profile.meta["device_name"]
    versions = {"nbpkg": __version__, "python": platform.python_version(), "torch": metadata.version("torch")}
    return Provenance(device=device, device_name=name, threads=1, ranks=1, seed=None, versions=versions)
