"""`nbpkg.plan`: checks its arguments, and passes them to the backend's search."""

import math
import os
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from nbpkg.errors import Error, suggest
from nbpkg.planning.costs.hardware import find_card
from nbpkg.planning.fsdp.search import Search
from nbpkg.planning.fsdp.settings import is_recipe
from nbpkg.planning.inputs.log import read_log
from nbpkg.planning.inputs.recipe import Config, open_source, planning
from nbpkg.planning.inputs.script import Arguments, Environment, Script
from nbpkg.planning.megatron import plan_megatron
from nbpkg.planning.request import Request
from nbpkg.planning.result import Plan
from nbpkg.profiling.result import Profile
from nbpkg.runtime.files import PathLike, as_path
from nbpkg.runtime.garbage import collection_paused

if TYPE_CHECKING:  # a plan whose dry runs are in the cache need not wait for torch
    import torch

_BACKENDS = ("megatron", "fsdp2")


@collection_paused()  # a search makes a million tuples and little garbage, so GC would add a third
def plan(
    path: PathLike | Any,
    *,
    backend: str | None = None,
    model: PathLike | Any = None,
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
        path: A Megatron or MindSpeed-LLM launch script, which is never run; MindSpeed-LLM's FSDP2 YAML file; or a
            Hugging Face config: its file, its folder, its hub name or the object.
        backend: "megatron" or "fsdp2". By default as the script says, and "megatron" for a config.
        model: For an FSDP2 recipe, the config of a model whose path is not on this machine.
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
        hardware: Changes to the card's specification, by the fields of `nbpkg.planning.costs.hardware.Card`.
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
    source = open_source(path, env, args)
    request = Request(
        source=source,
        model=model,
        devices=devices,
        memory_gib=float(memory_gib),
        search=bool(search),
        log=read_log(log) if log else None,
        card=card_name,
        spec=spec,
        global_batch=global_batch,
        seq_length=seq_length,
        dtype=dtype,
        lora=lora,
        progress=progress,
    )
    others = {
        "profile": profile,
        "vocab_size": vocab_size,
        "megatron": megatron,
        "sample_length": sample_length,
    }
    if _backend(source, backend) == "fsdp2":
        if given := [name for name, value in others.items() if value is not None]:
            raise Error(f"`{given[0]}` is for Megatron's backend, and not for FSDP2.")
        result = Search(request).plan()
    elif model is not None:
        raise Error(
            f"`model` is for a YAML file, or a script that starts train_fsdp2.py. {source.name} is neither."
        )
    else:
        is_peak_given = bool(card) or "tflops" in (hardware or {})
        result = plan_megatron(
            request, profile, vocab_size, megatron, sample_length, card is None, is_peak_given
        )
    if isinstance(source, Config) and backend is None:
        result.meta["assumptions"].insert(0, 'Megatron as the backend (else pass backend="fsdp2")')
    files = [each for each in (path, model, log, profile) if isinstance(each, str | os.PathLike)]
    result._inputs = [*result._inputs, *(as_path(each).absolute() for each in files)]
    return result


def _backend(source: Script | Config, backend: str | None) -> str:
    if backend is not None and backend not in _BACKENDS:
        raise Error(f"There is no backend {backend!r}. {suggest(backend, _BACKENDS)}")
    if isinstance(source, Config):
        return backend or "megatron"
    with planning(source.name):
        own = "fsdp2" if is_recipe(source) else "megatron"
    if backend not in (None, own):
        raise Error(f"{source.name} is not for the backend {backend!r}. To compare, plan the model's config.")
    return own
