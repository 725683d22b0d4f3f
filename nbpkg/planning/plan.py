"""`nbpkg.plan`."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict
from numbers import Real

import torch

from nbpkg.errors import Error, check_count, suggest
from nbpkg.planning.costs.memory import BYTES, stages_of
from nbpkg.planning.costs.timing import Costs, Hardware
from nbpkg.planning.inputs.reading import read_recipe
from nbpkg.planning.records import PlanMeta
from nbpkg.planning.result import Plan
from nbpkg.planning.search import Search, shards_of
from nbpkg.planning.tracing.traces import Shard, ShardTrace, trace_all
from nbpkg.planning.workload import Recipe, Workload
from nbpkg.profiling.result import Profile
from nbpkg.results.origin import Provenance
from nbpkg.results.provenance import provenance
from nbpkg.runtime.devices import CPU, dtype_name
from nbpkg.runtime.files import PathLike, as_path

_MAX_DEVICES = 2**17


def plan(
    path: PathLike,
    *,
    devices: int,
    memory_gib: float,
    global_batch: int | None = None,
    seq_length: int | None = None,
    profile: Profile | PathLike | None = None,
    dtype: str | torch.dtype | None = None,
    vocab_size: int | None = None,
    hardware: Mapping[str, float] | None = None,
) -> Plan:
    """Ranks the ways to split a model over cards. It needs no card.

    Args:
        path: A Hugging Face config.json, or a Megatron or MindSpeed-LLM launch script, which is never run.
        devices: How many cards.
        memory_gib: What tensors may use of each. CANN, HCCL and fragmentation take about 8 GiB of 64.
        global_batch: By default the script's, else 8 for each card.
        seq_length: By default the script's, else the config's limit up to 4096.
        profile: Block times at the real width, as `nbpkg profile FILE` measures them. Without, times are estimates.
        dtype: By default the script's, else the profile's, else bfloat16.
        vocab_size: For a script that leaves it to the tokenizer.
        hardware: Changes to the specification behind estimates. docs/planning.md lists its keys.

    Returns:
        A Plan, with a row for each strategy: those that fit by speed, and then the others by memory. Its
        `flags` and `write_script` turn a row into a launch.

    Example:
        >>> plan = nbpkg.plan("data/pretrain_tiny_gpt.sh", devices=1, memory_gib=1, global_batch=1)
        >>> plan.table[["recompute", "fits"]]
           recompute  fits
        0       none  True
        1  selective  True
        2       full  True
        >>> plan.flags()
        '--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --micro-batch-size 1 ...'
    """
    check_count("devices", devices)
    if devices > _MAX_DEVICES:
        raise Error(f"`devices` is over the limit of {_MAX_DEVICES:,}.")
    if isinstance(memory_gib, bool) or not isinstance(memory_gib, Real) or not 0 < memory_gib < math.inf:
        raise Error(f"`memory_gib` must be a positive number. Got {memory_gib!r}.")
    recipe = read_recipe(path, seq_length, vocab_size)
    card = Hardware.of(hardware or {})
    measured = _opened(profile)
    workload = recipe.workload
    if not dtype and measured and not recipe.is_script:
        dtype = measured.meta["dtype"]
    set_dtype(workload, dtype)
    if global_batch is None:
        global_batch = recipe.global_batch
    if global_batch is None:
        global_batch = 8 * devices
        recipe.assumptions.append(f"a global batch of {global_batch:,}")
    check_count("global_batch", global_batch)
    devices, global_batch = int(devices), int(global_batch)

    shards = shards_of(workload, devices, global_batch, int(card.cards_per_node))
    traces = trace_all(workload, shards, on_cpu=measured is not None and measured.meta["device"] == "cpu")
    search = Search(workload, traces, Costs(workload, traces, card, measured), global_batch)
    found = [search.evaluate(strategy) for strategy in search.strategies(devices, shards)]
    if not found:
        raise Error(
            f"A global batch of {global_batch} cannot be shared by {devices} cards. Make it a multiple."
        )
    limit = memory_gib * 2**30
    fits = any(each.row["peak_bytes"] <= limit for each in found)
    file = as_path(path).resolve()
    meta: PlanMeta = {
        **_provenance(card, measured),
        "model": file.name,
        "params": _count_params(recipe, traces),
        "params_exact": recipe.params_exact,
        "devices": devices,
        "memory_gib": float(memory_gib),
        "global_batch": global_batch,
        "seq_length": workload.seq_length,
        "dtype": workload.dtype,
        "mindspeed": recipe.mindspeed,
        "unmodelled": recipe.unmodelled,
        "assumptions": recipe.assumptions,
        "hardware": asdict(card),
        "profiled": measured is not None,
        "devices_needed": None if fits else search.cards_needed(devices, limit),
    }
    return Plan._from_evaluations(found, meta, file if recipe.is_script else None)


def set_dtype(workload: Workload, dtype: str | torch.dtype | None) -> None:
    """Gives a workload another dtype, if one is given, and checks that Megatron trains in it."""
    workload.dtype = dtype_name(dtype or workload.dtype)
    if workload.dtype not in BYTES:
        raise Error(f"Megatron does not train in {workload.dtype}. {suggest(workload.dtype, BYTES)}")


def _opened(profile: Profile | PathLike | None) -> Profile | None:
    if isinstance(profile, str | os.PathLike):
        return Profile._open(profile)
    if profile is not None and not isinstance(profile, Profile):
        raise Error(f"`profile` must be a Profile or its file, not a {type(profile).__name__}.")
    return profile


def _provenance(card: Hardware, profile: Profile | None) -> Provenance:
    """Returns a plan's origin, in which the device is the one that its times are for."""
    origin = provenance(CPU, None)
    if profile is None:
        origin["device"] = "assumed card"
        origin["device_name"] = f"{card.tflops:g} TFLOP/s"
    else:
        origin["device"] = profile.meta["device"]
        origin["device_name"] = profile.meta["device_name"]
    return origin


def _count_params(recipe: Recipe, traces: dict[Shard, ShardTrace]) -> int:
    """Returns the parameters of the whole model, with its vocabulary padded for the script's own `tp`."""
    workload = recipe.workload
    unsharded = traces[Shard(tp=1, sp=False, micro_batch=1, recompute="none")]
    (whole,) = stages_of(workload, unsharded, tp=1, ep=1, layers=(workload.layers,))
    padding = (workload.padded_vocab(recipe.tp) - workload.padded_vocab(1)) * workload.hidden
    word_matrices = 1 if workload.tied else 2
    return whole.params + whole.expert_params + padding * word_matrices
