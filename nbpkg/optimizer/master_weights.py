"""Half-precision weights: the float32 copies that an optimizer updates for them, and the updates lost without one."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from nbpkg.step.tensors import local

HALF = (torch.bfloat16, torch.float16)
# Where Megatron's and DeepSpeed's wrappers list the model's parameters, group by group.
_WRAPPED = re.compile(r"(float16|model_float16|model_fp32|bit16|bf16|fp16)_groups")
_COMPENSATES = re.compile(r"kahan|stochastic|compensat|master", re.IGNORECASE)
_SAMPLE = 4096


def wrapped_groups(optimizer: Any) -> list[list[list[Tensor]]]:
    return [groups for name, groups in vars(optimizer).items() if _WRAPPED.fullmatch(name)]


def group_indices(parameters: list[Tensor], optimizer: Any) -> tuple[dict[int, list[int]], set[int]]:
    """Returns the groups of each tensor by `id`, and the ids of the parameters that are updated through a copy.

    A copy is not listed itself. A parameter whose copy is on another rank has no group.
    """
    indices, copied, start = defaultdict(list), set(), 0
    owners = {id(p.main_param): p for p in parameters if getattr(p, "main_param", None) is not None}  # type: ignore[attr-defined]
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        groups = [list(group["params"]) for group in part.param_groups]
        if lists := wrapped_groups(part):
            groups = [list(each) for each in getattr(part, "fp32_from_fp32_groups", [[]] * len(groups))]
            for index, members in (pair for each in lists for pair in enumerate(each)):
                groups[getattr(part, "sub_group_to_group_id", {}).get(index, index)] += members
            copied |= {id(p) for each in groups for p in each}
            copied |= {id(p) for buffer in getattr(part, "buffers", []) for p in buffer.params}
        for index, members in enumerate(groups, start):
            for tensor in members:
                indices[id(owners.get(id(tensor), tensor))].append(index)
            copied |= {id(owners[id(tensor)]) for tensor in members if id(tensor) in owners}
        start += len(groups)
    return indices, copied


def is_copy(tensor: Tensor, parameter: Tensor) -> bool:
    """Returns whether a float32 tensor rounds to a half-precision parameter, in a sample of its elements."""
    alike = tensor.dtype == torch.float32 and parameter.dtype in HALF and tensor.shape == parameter.shape
    return alike and torch.equal(_sample(tensor).to(parameter.dtype), _sample(parameter))


def rounding_finding(parameter: Tensor, lr: float | None, group: dict[str, Any], optimizer: Any) -> str:
    """Returns the name of the finding for a half-precision parameter that has no float32 copy, or ""."""
    optimizer = getattr(optimizer, "optim", optimizer)  # of a ZeroRedundancyOptimizer
    names = " ".join(cls.__name__ for cls in type(optimizer).__mro__)
    settings = {names: True, **vars(optimizer), **group, **getattr(optimizer, "state", {}).get(parameter, {})}
    signs = [value for key, value in settings.items() if _COMPENSATES.search(str(key))]
    if any(each is True for each in signs) or (signs and all(each is not False for each in signs)):
        return ""
    if lr is None or parameter.is_meta or not re.search("Adam|Lion|RMSprop|Adagrad", names):
        return "updates may be lost"
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    # Below a gradient of about 0.005 the second moment is 0, and the step is the learning rate × gradient / eps.
    if (
        is_torchs
        and parameter.dtype == torch.float16
        and not group.get("fused")
        and group.get("eps", 1) < 1e-3
    ):
        return "float16 moments"
    weights = _sample(parameter).abs()  # these optimizers move one by about the learning rate at most
    if ((weights.float() - lr).to(weights.dtype) == weights).float().mean() > 0.5:
        return "lost updates" if is_torchs else "updates may be lost"
    return ""


def _sample(tensor: Tensor) -> Tensor:
    values = local(tensor.detach()).reshape(-1)
    return torch.empty(0) if values.is_meta else values[:: len(values) // _SAMPLE | 1].cpu()
