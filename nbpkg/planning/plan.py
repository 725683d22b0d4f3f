"""`nbpkg.plan`."""

import math
import os
from collections.abc import Mapping
from dataclasses import asdict
from numbers import Real
from typing import Any

import torch

from nbpkg.errors import Error, check_count, suggest
from nbpkg.planning.costs.memory import BYTES, stages_of
from nbpkg.planning.costs.timing import Costs, Hardware
from nbpkg.planning.inputs.reading import read_recipe
from nbpkg.planning.result import Plan
from nbpkg.planning.search import Search, shards_of
from nbpkg.planning.tracing.traces import Shard, trace_all
from nbpkg.planning.workload import Recipe, Workload
from nbpkg.profiling.result import Profile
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
    """
    check_count("devices", devices)
    if devices > _MAX_DEVICES:
        raise Error(f"`devices` is over the limit of {_MAX_DEVICES:,}.")
    if isinstance(memory_gib, bool) or not isinstance(memory_gib, Real) or not 0 < memory_gib < math.inf:
        raise Error(f"`memory_gib` must be a positive number. Got {memory_gib!r}.")
    recipe, card = read_recipe(path, seq_length, vocab_size), Hardware.of(hardware or {})
    measured: Any = Profile._open(profile) if isinstance(profile, str | os.PathLike) else profile
    if measured is not None and not isinstance(measured, Profile):
        raise Error(f"`profile` must be a Profile or its file, not a {type(measured).__name__}.")
    workload = recipe.workload
    set_dtype(workload, dtype or (measured.meta["dtype"] if measured and not recipe.is_script else None))
    if global_batch is None and not (global_batch := recipe.global_batch):
        recipe.assumptions.append(f"a global batch of {(global_batch := 8 * devices):,}")
    check_count("global_batch", global_batch)
    devices, global_batch = int(devices), int(global_batch)

    shards = shards_of(workload, devices, global_batch, int(card.cards_per_node))
    traces = trace_all(workload, shards, on_cpu=bool(measured) and measured.meta["device"] == "cpu")
    search = Search(workload, traces, Costs(workload, traces, card, measured), global_batch)
    found = [search.evaluate(strategy) for strategy in search.strategies(devices, shards)]
    if not found:
        raise Error(
            f"A global batch of {global_batch} cannot be shared by {devices} cards. Make it a multiple."
        )
    for row, _ in found:
        row["time_source"] = (
            "measured parts" if row["measured"] else "scaled from profile" if measured else "estimated"
        )
    fits = any(row["peak_bytes"] <= memory_gib * 2**30 for row, _ in found)
    where = {name: measured.meta[name] for name in ("device", "device_name")} if measured else {}
    meta = provenance(CPU, None) | (
        where or {"device": "assumed card", "device_name": f"{card.tflops:g} TFLOP/s"}
    )
    meta |= {
        **{
            "model": as_path(path).resolve().name,
            "params": _params(recipe, traces),
            "params_exact": recipe.params_exact,
        },
        **{"devices": devices, "memory_gib": float(memory_gib), "global_batch": global_batch},
        **{"seq_length": workload.seq_length, "dtype": workload.dtype, "mindspeed": recipe.mindspeed},
        **{"unmodelled": recipe.unmodelled, "assumptions": recipe.assumptions, "hardware": asdict(card)},
        "profiled": bool(measured),
        "devices_needed": None if fits else search.cards_needed(devices, memory_gib * 2**30),
    }
    return Plan._from_rows(found, meta, as_path(path).resolve() if recipe.is_script else None)


def set_dtype(workload: Workload, dtype: Any) -> None:
    workload.dtype = dtype_name(dtype or workload.dtype)
    if workload.dtype not in BYTES:
        raise Error(f"Megatron does not train in {workload.dtype}. {suggest(workload.dtype, BYTES)}")


def _params(recipe: Recipe, traces: dict[Shard, Any]) -> int:
    workload = recipe.workload
    (whole,) = stages_of(workload, traces[Shard(1, False, 1, "none")], 1, 1, (workload.layers,))
    padding = (workload.padded_vocab(recipe.tp) - workload.padded_vocab(1)) * workload.hidden
    return whole.params + whole.expert_params + padding * (1 if workload.tied else 2)
