"""three_interpolate: `out[b, c, n]` sums `weight[b, n, k] * features[b, c, indices[b, n, k]]` over k."""

import torch
from torch import Tensor

from nbpkg.kernels.checking.drawing import PATTERNS, draw, draw_indices
from nbpkg.kernels.ops.contract import HALF_OR_SINGLE, check_range, vendor
from nbpkg.kernels.record import Kernel


def inputs(
    B: int, C: int, M: int, N: int, pattern: str, values: str, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    closeness = torch.rand(B, N, 3) + 1e-3
    weight = closeness / closeness.sum(-1, keepdim=True)
    return draw((B, C, M), dtype, values), draw_indices((B, N, 3), M, pattern), weight


def reference(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    batch = torch.arange(len(features))[:, None, None]
    neighbours = features.transpose(1, 2)[batch, indices.long()]  # (B, N, 3, C)
    return (neighbours * weight[..., None]).sum(2).transpose(1, 2)


def portable(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    check_range(indices, features.shape[2])
    wide = features.to(torch.promote_types(features.dtype, torch.float32))
    neighbours = wide.gather(2, indices.flatten(1).long()[:, None].expand(-1, wide.shape[1], -1))
    return (neighbours.unflatten(2, indices.shape[1:]) * weight[:, None]).sum(3).to(features.dtype)


def mx_driving(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    limits = {
        "every dimension below 10,000": max(*features.shape, *indices.shape) < 10_000,
        "at most 2²⁴ elements in a tensor": max(features.numel(), indices.numel()) <= 2**24,
    }
    module = vendor(features, HALF_OR_SINGLE, indices, limits)
    check_range(indices, features.shape[2])
    return module.three_interpolate(features, indices, weight)


KERNEL = Kernel(
    "three_interpolate",
    inputs=inputs,
    reference=reference,
    axes={
        "B": [2, 1, 5],
        "C": [16, 1, 3, 7, 8, 9, 31, 33, 65],
        "M": [32, 1, 2, 17, 257],
        "N": [64, 1, 7, 63, 65, 500],
        "pattern": PATTERNS,
        "values": ["normal", "positive", "extreme"],
    },
    backends={"torch": portable, "mx_driving": mx_driving},
    differentiable=[0],
    corners=[{"B": 1, "C": 2, "M": [9_999, 70_000], "pattern": ["uniform", "ends"]}],
)
