"""The profile that a plan needs: one layer of each kind at the real width, for each way to shard it."""

from dataclasses import replace
from typing import Any

from nbpkg.runtime.megatron.gpt import start_megatron  # isort: split

import torch
from torch import nn

from nbpkg.errors import Error, suggest
from nbpkg.planning.inputs.reading import read_recipe
from nbpkg.planning.plan import set_dtype
from nbpkg.planning.search import divisors
from nbpkg.planning.tracing import model
from nbpkg.profiling.profile import profile
from nbpkg.profiling.result import Profile
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.files import PathLike, as_path
from nbpkg.runtime.megatron.stand_in import standing_in_for_cuda


class Layers(nn.Module):
    """Has the GPT's blocks discovered. An adapter would put both kinds of layer in one row."""

    def __init__(self, gpt: nn.Module) -> None:
        super().__init__()
        self.gpt = gpt

    def forward(self, **inputs: Any) -> Any:
        return self.gpt(**inputs)


def profile_layers(path: PathLike, grid: dict[str, list[Any]], dtype: str | None, **options: Any) -> Profile:
    """Every rank measures at once, as in training. `options` are those of `profile`."""
    axes = ["tp", "micro_batch", "seq_length"]
    if unknown := [axis for axis in grid if axis not in axes]:
        raise Error(f"There is no axis {unknown[0]!r}. {suggest(unknown[0], axes)}")
    workload = read_recipe(path).workload
    set_dtype(workload, dtype)
    possible = [tp for tp in divisors(ranks.count(), 64) if workload.splits_over(tp)]
    if wrong := [tp for tp in grid.get("tp", []) if tp not in possible]:
        raise Error(
            f"With this model and {ranks.count()} processes, tp can be {possible}, but not {wrong[0]}."
        )
    parts = []
    for tp in grid.get("tp", [tp for tp in possible if tp <= 8]):
        start_megatron(tp)
        for sp in workload.sequence_choices(tp):
            sharding = {
                "tensor_model_parallel_size": tp,
                "sequence_parallel": sp,
                "use_cpu_initialization": True,
            }
            longest = replace(
                workload, tied=False, seq_length=max(grid.get("seq_length", [workload.seq_length]))
            )
            with torch.random.fork_rng([]), standing_in_for_cuda(CPU):
                torch.default_generator.manual_seed(0)
                gpt = model.build(longest, list(dict.fromkeys(workload.kinds)), **sharding)

            def batch(micro_batch: int, seq_length: int, **_: Any) -> dict[str, Any]:
                return model.batch(replace(workload, seq_length=seq_length), micro_batch)

            points = (
                {"micro_batch": [1, 2], "seq_length": [workload.seq_length]} | grid | {"tp": [tp], "sp": [sp]}
            )
            parts.append(profile(Layers(gpt), batch, grid=points, **options))
            parts[-1]._request = None  # which would keep the model
    return Profile._joining(parts, model=as_path(path).name)
