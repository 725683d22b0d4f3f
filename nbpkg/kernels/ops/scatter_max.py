"""scatter_max: for each group of rows that share an index, each column's largest value and the row it is in.

There are `indices.max() + 1` groups. An empty one gives 0, in the row numbered `len(updates)`.
"""

import torch
from torch import Tensor

from nbpkg.kernels.checking.drawing import PATTERNS, draw_indices
from nbpkg.kernels.ops.contract import check_range, vendor
from nbpkg.kernels.record import Kernel


def inputs(N: int, C: int, groups: int, pattern: str, sign: str) -> tuple[Tensor, Tensor]:
    """Draws columns with no two values equal, since any of several equal maxima would be right."""
    ranks = torch.rand(N, C).argsort(0) + torch.rand(N, C) / 4 + 0.25
    shift = {"mixed": N // 2, "negative": N + 1}[sign]
    return (ranks - shift) / 8, draw_indices((N,), groups, pattern)


def reference(updates: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    rows = torch.full((int(indices.max()) + 1, updates.shape[1]), len(updates))
    for group in indices.unique().tolist():
        members = (indices == group).nonzero().flatten()
        rows[group] = members[updates[members].argmax(0)]
    return _picked(updates, rows)


def _picked(updates: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([updates, updates.new_zeros(1, updates.shape[1])]).gather(0, rows), rows.int()


def portable(updates: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    count, groups = len(updates), int(indices.max()) + 1
    check_range(indices, groups)
    values, target = updates.detach(), indices.long()[:, None].expand_as(updates)
    largest = values.new_full((groups, values.shape[1]), -torch.inf).scatter_reduce(0, target, values, "amax")
    is_largest = values == largest.gather(0, target)
    candidates = torch.arange(count, device=values.device)[:, None].where(is_largest, count)
    rows = candidates.new_full(largest.shape, count).scatter_reduce(0, target, candidates, "amin")
    return _picked(updates, rows)


def mx_driving(updates: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    limits = {
        "rows that are a multiple of 32 bytes": updates.shape[1] % 8 == 0,
        "N × (C + 1) below 4,026,531,840": updates.numel() + len(updates) < 4_026_531_840,
        "indices below 491,520": bool((indices < 491_520).all()),
    }
    module = vendor(updates, (torch.float32,), indices, limits)
    check_range(indices, 491_520)
    return module.scatter_max(updates, indices)


KERNEL = Kernel(
    "scatter_max",
    inputs=inputs,
    reference=reference,
    axes={
        "N": [100, 1, 2, 63, 64, 65, 1000],
        "C": [8, 1, 3, 16, 31, 40, 256],
        "groups": [10, 1, 2, 33, 200],
        "pattern": PATTERNS,
        "sign": ["mixed", "negative"],
        "dtype": ["float32", "float64"],  # the half types have too few values to avoid ties
    },
    backends={"torch": portable, "mx_driving": mx_driving},
    corners=[{"N": 70_000, "groups": 3}, {"groups": 70_000}],
)
