"""scatter_max: for each group of rows that share an index, each column's largest value and the row it is in.

There are `indices.max() + 1` groups. An empty one gives 0, in the row numbered `len(updates)`.
"""

import torch
from torch import Tensor

from nbpkg.errors import Error
from nbpkg.kernels.inputs import PATTERNS, random_indices
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import check_backend, check_range, check_tensors, run_backend, vendor_module


def inputs(N: int, C: int, groups: int, pattern: str, sign: str) -> tuple[Tensor, Tensor]:
    """Returns columns with no two values equal, since any of several equal maxima would be correct."""
    ranks = torch.rand(N, C).argsort(0) + torch.rand(N, C) / 4 + 0.25
    shift = {"mixed": N // 2, "negative": N + 1}[sign]
    return (ranks - shift) / 8, random_indices((N,), groups, pattern)


def reference(updates: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    rows = torch.full((int(indices.max()) + 1, updates.shape[1]), len(updates))
    for group in indices.unique().tolist():
        members = (indices == group).nonzero().flatten()
        rows[group] = members[updates[members].argmax(0)]
    return torch.cat([updates, updates.new_zeros(1, updates.shape[1])]).gather(0, rows), rows.int()


def portable(updates: Tensor, indices: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count = len(updates)
    groups = max(int(indices.max()) + 1, 1) if out is None else len(out)
    check_range(indices, groups)
    column = (count, *[1] * (updates.ndim - 1))
    values, target = updates.detach(), indices.long().reshape(column).expand_as(updates)
    start = values.new_full((groups, *values.shape[1:]), -torch.inf) if out is None else out.detach()
    largest = start.scatter_reduce(0, target, values, "amax")
    largest = largest.masked_fill(largest == -torch.inf, 0)
    is_largest = (values == largest.gather(0, target)) | values.isnan()
    candidates = torch.arange(count, device=values.device).view(column).where(is_largest, -1)
    rows = candidates.new_full(largest.shape, -1).scatter_reduce(0, target, candidates, "amax")
    is_found = rows >= 0
    result = updates.gather(0, rows.clamp(min=0)).where(is_found, largest)
    if out is not None:
        out.detach().copy_(result.detach())
        result = result if result.requires_grad else out
    return result, rows.where(is_found, count).int()


def mx_driving(updates: Tensor, indices: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
    count, row = len(updates), updates.shape[1:]
    limits = {
        "rows that are a multiple of 32 bytes": row.numel() % 8 == 0,
        "N × (C + 1) below 4,026,531,840": updates.numel() + count < 4_026_531_840,
        "indices below 491,520": bool((indices < 491_520).all()),
        "a contiguous `out`": out is None or out.is_contiguous(),
    }
    module = vendor_module("mx_driving", updates, limits, (torch.float32,), indices)
    check_range(indices, 491_520 if out is None else len(out))
    flat = None if out is None else out.flatten(1)  # its backward takes two dimensions only
    largest, rows = module.scatter_max(updates.flatten(1), indices.flatten(), flat)
    return largest.unflatten(1, row), rows.unflatten(1, row)


def scatter_max(
    updates: Tensor, indices: Tensor, out: Tensor | None = None, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Finds the largest values among the rows that share an index, as mx_driving does.

    Args:
        updates: (N, ...), of any floating-point dtype. Each maximum's gradient goes to its source row.
        indices: (N,) or (N, 1, ...), int32 or int64: the group of each row.
        out: (groups, ...). Its values take part, and it is overwritten with the maxima. It gets no gradient.
        backend: "torch" or "mx_driving". By default, the one for the tensors' device.

    Returns:
        The maxima, and as int32 the row of each: the last if several tie, and N if none holds it. An empty
        group, or a maximum of -inf, gives 0. With no `out` there are `indices.max() + 1` groups.

    Example:
        >>> nbpkg.scatter_max(torch.tensor([1.0, 5.0, 3.0]), torch.tensor([0, 2, 0]))
        (tensor([3., 0., 5.]), tensor([2, 3, 1], dtype=torch.int32))
    """
    check_tensors(indices, {"updates": updates} if out is None else {"updates": updates, "out": out})
    if not updates.ndim or not len(updates):
        raise Error(f"updates must have at least one row, and has the shape {tuple(updates.shape)}.")
    if indices.shape[:1] != updates.shape[:1] or indices.numel() != len(updates):
        count = len(updates)
        raise Error(
            f"indices must have the shape ({count},) or ({count}, 1, ...), not {tuple(indices.shape)}."
        )
    if out is not None and (out.ndim != updates.ndim or out.shape[1:] != updates.shape[1:]):
        raise Error(
            f"out and updates may differ in their first size alone, and are {tuple(out.shape)} and "
            f"{tuple(updates.shape)}."
        )
    check_backend("scatter_max", KERNEL.backends, backend)
    return run_backend(KERNEL.backends, backend, updates, indices, out)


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
        "dtype": ["float32", "float64"],  # half-precision dtypes have too few values to avoid ties
    },
    backends={"torch": portable, "mx_driving": mx_driving},
    corners=[{"N": 70_000, "groups": 3}, {"groups": 70_000}],
)
