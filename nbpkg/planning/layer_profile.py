"""`nbpkg profile FILE`: times one layer of each kind at the real width, for each way to shard it."""

from dataclasses import replace
from typing import Any

from nbpkg.runtime.megatron.gpt import start_megatron  # isort: split

import torch
from torch import nn

from nbpkg.errors import Error, suggest
from nbpkg.planning.fused import fused_operators
from nbpkg.planning.inputs.recipe import read_recipe
from nbpkg.planning.inputs.script import Arguments, Environment
from nbpkg.planning.search import divisors
from nbpkg.planning.tracing import model
from nbpkg.planning.workload import Workload
from nbpkg.profiling.profile import profile
from nbpkg.profiling.result import Profile
from nbpkg.results.verdict import Finding
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import CPU, choose_device
from nbpkg.runtime.files import PathLike, as_path
from nbpkg.runtime.megatron.shims import cuda_shims


class SampleLayers(nn.Module):
    """Hides a GPT from its adapter, which would put both kinds of layer in one row, so that blocks are discovered."""

    def __init__(self, gpt: Any) -> None:
        super().__init__()
        self.gpt = gpt

    def forward(self, **inputs: Any) -> Any:
        return self.gpt(**inputs)


def profile_layers(
    path: PathLike,
    grid: dict[str, list[Any]],
    dtype: str | None,
    env: Environment | None = None,
    args: Arguments | None = None,
    **options: Any,
) -> Profile:
    """Returns a profile of the model in a script or a config, with one layer of each kind.

    Every rank measures at once, as in training. On an NPU, the layers call the fused operators that the file asks
    for. `options` are those of `profile`.
    """
    axes = ["tp", "micro_batch", "seq_length"]
    if unknown := [axis for axis in grid if axis not in axes]:
        raise Error(f"There is no axis {unknown[0]!r}. {suggest(unknown[0], axes)}")
    workload = read_recipe(path, env=env, args=args).workload.with_dtype(dtype)
    possible = [tp for tp in divisors(ranks.world_size(), 64) if workload.splits_over(tp)]
    if wrong := [tp for tp in grid.get("tp", []) if tp not in possible]:
        raise Error(
            f"With this model and {ranks.world_size()} processes, tp can be {possible}, but not {wrong[0]}."
        )
    points = {"micro_batch": [1, 2], "seq_length": [workload.seq_length], **grid}

    def batch(micro_batch: int, seq_length: int, **_: Any) -> dict[str, torch.Tensor | None]:
        return model.batch(replace(workload, seq_length=seq_length), micro_batch)

    device, profiles = choose_device(options.get("device")), []
    for tp in grid.get("tp", [tp for tp in possible if tp <= 8]):
        start_megatron(tp)
        for sp in workload.sp_choices(tp):
            longest = replace(workload, tied=False, seq_length=max(points["seq_length"]))
            layers = _seeded_layers(longest, tp, sp)
            with fused_operators(layers.gpt, workload, device) as fused:
                result = profile(layers, batch, grid={**points, "tp": [tp], "sp": [sp]}, **options)
            if device.type == "npu":
                text = f"Fused operators: {', '.join(fused) or 'none were asked for'}."
                result._add_findings([Finding("fused_operators", "note", text)])
            result._request = None  # which would keep the model alive
            profiles.append(result)
    return Profile._joining(profiles, model=as_path(path).name)


def _seeded_layers(workload: Workload, tp: int, sp: bool) -> SampleLayers:
    with torch.random.fork_rng([]), cuda_shims(CPU):
        torch.default_generator.manual_seed(0)
        gpt = model.build(
            workload,
            workload.distinct_kinds,
            tensor_model_parallel_size=tp,
            sequence_parallel=sp,
            use_cpu_initialization=True,
        )
    return SampleLayers(gpt)
