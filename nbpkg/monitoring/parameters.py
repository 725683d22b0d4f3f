"""Names and shards of a job's parameters that do not depend on its wrappers or on the number of ranks."""

import math
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from nbpkg.monitoring.sampling import Named
from nbpkg.runtime import private
from nbpkg.step.tensors import local

_WRAPPERS = re.compile(r"\b(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


@lru_cache(maxsize=2**14)
def clean_name(path: str) -> str:
    return _WRAPPERS.sub("", path).rstrip(".")


def megatron_ranks(*kinds: str) -> str:
    """Returns a suffix such as " (tp 1, pp 0)" with this rank's place in those of Megatron's groups that are split."""
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return ""
    groups = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
    split = [kind for kind in kinds if getattr(state, f"get_{groups[kind]}_model_parallel_world_size")() > 1]
    places = [f"{kind} {getattr(state, f'get_{groups[kind]}_model_parallel_rank')()}" for kind in split]
    return f" ({', '.join(places)})" if places else ""


def describe_tensor(name: str, tensor: Tensor) -> Named:
    """Ranks that hold different values of a tensor get another offset, or if that cannot be found another name."""
    if type(tensor) is nn.Parameter and "megatron.core.parallel_state" not in sys.modules:
        return Named(name, tensor, 0, tensor.numel())
    is_expert = not getattr(tensor, "allreduce", True)
    is_split = is_expert or getattr(tensor, "tensor_model_parallel", not isinstance(tensor, nn.Parameter))
    name += megatron_ranks(*["tp"] * is_split, "pp", *["ep"] * is_expert)
    mesh: Any = getattr(tensor, "device_mesh", None)
    split = [
        (axis, each) for axis, each in enumerate(getattr(tensor, "placements", ())) if not each.is_replicate()
    ]
    if len(split) == 1 and split[0][1].is_shard(0):  # as FSDP2 shards
        axis = split[0][0]
        rows = math.ceil(len(tensor) / mesh.size(axis)) * mesh.get_local_rank(axis)
        return Named(name, tensor, rows * math.prod(tensor.shape[1:]), tensor.numel())
    if split:
        name += f" (shard {', '.join(str(mesh.get_local_rank(axis)) for axis, _ in split)})"
    return Named(name, tensor, 0, local(tensor).numel())


def megatron_parts(optimizer: Any) -> list[Any]:
    """Returns the optimizers in one of Megatron's, each of which wraps one of torch's."""
    return [
        each for each in getattr(optimizer, "chained_optimizers", [optimizer]) if each.optimizer is not None
    ]


def main_parameters(optimizer: Any) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yields each model parameter that Megatron updates through a float32 copy or a shard, with that and its offset."""
    pairs = [
        ("float16_groups", "fp32_from_float16_groups"),
        ("model_float16_groups", "shard_fp32_from_float16_groups"),
        ("model_fp32_groups", "shard_fp32_groups"),
    ]
    for part in megatron_parts(optimizer) if optimizer else ():
        for models, mains in pairs:
            for groups in zip(getattr(part, models, []), getattr(part, mains, []), strict=False):
                for parameter, main in zip(*groups, strict=True):
                    yield parameter, main, private.megatron_shard_offset(part, parameter)
