"""three_interpolate: `out[b, c, n]` sums `weight[b, n, k] * features[b, c, indices[b, n, k]]` over k."""

from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Error
from nbpkg.kernels.inputs import PATTERNS, random_indices, random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import (
    HALF_OR_SINGLE,
    check_backend,
    check_range,
    check_tensors,
    run_backend,
    upcast,
    vendor_module,
)


def inputs(
    B: int, C: int, M: int, N: int, pattern: str, values: str, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    closeness = torch.rand(B, N, 3) + 1e-3
    weight = closeness / closeness.sum(-1, keepdim=True)
    return random_tensor((B, C, M), dtype, values), random_indices((B, N, 3), M, pattern), weight


def reference(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    batch = torch.arange(len(features))[:, None, None]
    neighbours = features.transpose(1, 2)[batch, indices.long()]  # (B, N, 3, C)
    return (neighbours * weight[..., None]).sum(2).transpose(1, 2)


def portable(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    check_range(indices, features.shape[2])
    wide = upcast(features)
    neighbours = wide.gather(2, indices.flatten(1).long()[:, None].expand(-1, wide.shape[1], -1))
    return (neighbours.unflatten(2, indices.shape[1:]) * weight[:, None]).sum(3).to(features.dtype)


def mx_driving(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    limits = {
        "every dimension below 10,000": max(*features.shape, *indices.shape) < 10_000,
        "at most 2²⁴ elements in a tensor": max(features.numel(), indices.numel()) <= 2**24,
    }
    module = vendor_module("mx_driving", features, limits, HALF_OR_SINGLE, indices)
    check_range(indices, features.shape[2])
    return module.three_interpolate(features, indices, weight)


def three_interpolate(
    features: Tensor, indices: Tensor, weight: Tensor, *, backend: str | None = None
) -> Tensor:
    """Gives each point the weighted sum of its three neighbours' features, as mx_driving does.

    Args:
        features: (B, C, M), of any floating-point dtype. Half-precision dtypes sum in float32.
        indices: (B, N, 3), int32 or int64, each in [0, M).
        weight: (B, N, 3), of the features' dtype. It gets no gradient.
        backend: "torch" or "mx_driving". By default, the one for the tensors' device.

    Returns:
        A tensor of shape (B, C, N).

    Example:
        >>> features, weight = torch.tensor([[[10.0, 20.0]]]), torch.tensor([[[0.5, 0.25, 0.25]]])
        >>> nbpkg.three_interpolate(features, torch.tensor([[[0, 1, 1]]]), weight)
        tensor([[[15.]]])
    """
    check_tensors(indices, {"features": features, "weight": weight})
    fits = features.ndim == indices.ndim == 3 and len(features) == len(indices) and indices.shape[2] == 3
    if not fits or weight.shape != indices.shape:
        shapes = ", ".join(str(tuple(each.shape)) for each in (features, indices, weight))
        raise Error(f"features, indices and weight must be (B, C, M), (B, N, 3), (B, N, 3), not {shapes}.")
    check_backend("three_interpolate", KERNEL.backends, backend)
    return run_backend(KERNEL.backends, backend, features, indices, weight.detach())


class ThreeInterpolateFunction(torch.autograd.Function):
    """`three_interpolate` under mx_driving's name and with its contract, so that its tests run as they are."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
        """Returns `three_interpolate(features, indices, weight)`, and saves what backward needs."""
        output = three_interpolate(features, indices, weight)
        ctx.three_interpolate_for_backward = (indices, weight, features.shape[2])
        return output

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        """Returns the gradient of the features, and None for the indices and the weight."""
        indices, weight, size = ctx.three_interpolate_for_backward
        with torch.enable_grad():  # the operator is linear, so any features give the same gradient
            features = grad_out.new_zeros(*grad_out.shape[:2], size, requires_grad=True)
            output = three_interpolate(features, indices, weight.to(grad_out.dtype))
        (gradient,) = torch.autograd.grad(output, features, grad_out, create_graph=grad_out.requires_grad)
        return gradient, None, None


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
