"""The `Kernel` of group_points: its inputs, reference and acceptance grid."""

from functools import partial

import torch
from torch import Tensor

from nbpkg.kernels.inputs import PATTERNS, random_indices, random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.group_points.backends import BACKENDS
from nbpkg.kernels.ops.group_points.operator import group_points
from nbpkg.kernels.pages import empty_on_huge_pages

_CHUNK = 2**18  # float64 elements converted at a time, so that they stay in cache


def inputs(
    B: int,
    C: int,
    N: int,
    npoints: int,
    nsample: int,
    pattern: str,
    index_dtype: str,
    values: str,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    features = random_tensor((B, C, N), dtype, values)
    return features, random_indices((B, npoints, nsample), N, pattern, index_dtype)


def reference(features: Tensor, indices: Tensor) -> Tensor:
    batch = torch.arange(len(features))[:, None, None]
    return features.transpose(1, 2)[batch, indices.long()].permute(0, 3, 1, 2)


def backward_sums(gradient: Tensor, features: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns what autograd finds for `reference`, without a float64 copy of the whole gradient."""
    sums, magnitudes = empty_on_huge_pages([2, *features.shape], torch.float64).zero_()
    points = indices.flatten(1).long()[:, None]
    step = max(1, _CHUNK // max(1, points.shape[2]))
    for b in range(len(features)):
        for c in range(0, features.shape[1], step):
            addends = gradient[b, c : c + step].flatten(1).to(torch.float64, copy=True)
            sums[b, c : c + step].scatter_add_(1, points[b].expand_as(addends), addends)
            magnitudes[b, c : c + step].scatter_add_(1, points[b].expand_as(addends), addends.abs_())
    counts = sums.new_zeros(len(features), 1, features.shape[2])
    return sums, magnitudes, counts.scatter_add_(2, points, counts.new_ones(()).expand(points.shape))


_EVERY_DTYPE = ["float32", "float16", "bfloat16", "float64"]
KERNEL = Kernel(
    "group_points",
    inputs=inputs,
    reference=reference,
    axes={
        "B": [2, 1, 3],
        "C": [16, 1, 3, 4, 7, 8, 9, 12, 15, 17, 24, 31, 32, 33, 64, 65],
        "N": [64, 1, 2, 15, 17, 257, 1000],
        "npoints": [16, 1, 7, 17, 33],
        "nsample": [8, 1, 3, 16, 33],
        "pattern": PATTERNS,
        "index_dtype": ["int32", "int64"],
        "values": ["normal", "positive", "extreme"],
    },
    backends={name: partial(group_points, backend=name) for name in BACKENDS},
    corners=[
        {"B": [8, 33, 65], "C": 3},
        {"B": 1, "C": [127, 129, 256, 257, 1024, 1025]},
        {"C": 3, "npoints": [129, 1025], "nsample": [2, 65]},
        {"C": 3, "npoints": 2, "nsample": [64, 129, 257]},
        {"B": 4, "C": 48, "N": 1024, "npoints": 100, "nsample": 50, "pattern": ["uniform", "ball_query"]},
        {
            "C": 3,
            "npoints": 100,
            "nsample": 50,
            "pattern": "same",
            "values": "positive",
            "dtype": _EVERY_DTYPE,
        },
        # Indices that 16 bits cannot hold, and then ones that a float32 cannot.
        {
            "C": 2,
            "N": [2049, 32_769, 70_001],
            "pattern": ["uniform", "ends"],
            "dtype": ["float32", "float16"],
        },
        {"B": 1, "C": 1, "N": 2**24 + 3, "npoints": 4, "nsample": 4, "pattern": "ends"},
        # With one point, even a kernel that multiplies by a one-hot matrix must propagate NaN and inf.
        {"N": 1, "values": "nonfinite", "dtype": _EVERY_DTYPE},
    ],
    backward_sums=backward_sums,
)
# Without numba, a sweep on the CPU defaults to the portable backend.
KERNEL.backends["cpu"].requires = "numba"  # type: ignore[attr-defined]
