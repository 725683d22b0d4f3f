"""The `mx_driving` back end: the vendor's kernel for Ascend."""

from typing import Any

from torch import Tensor

from nbpkg.kernels.ops.contract import HALF_OR_SINGLE, vendor


def _kernels(values: Tensor, indices: Tensor) -> Any:
    return vendor(values, HALF_OR_SINGLE, indices, {"at most 1024 channels": values.shape[1] <= 1024})._C


def forward(features: Tensor, indices: Tensor) -> Tensor:
    sizes = (*features.shape, *indices.shape[1:])
    return _kernels(features, indices).group_points(features, indices.contiguous(), *sizes).contiguous()


def backward(gradient: Tensor, indices: Tensor, size: int) -> Tensor:
    """Sums the gradient in float32, since the vendor's kernel adds in the dtype that it is given."""
    sizes = (*gradient.shape[:2], size, *indices.shape[1:])
    sums = _kernels(gradient, indices).group_points_backward(gradient.float(), indices.contiguous(), *sizes)
    return sums.to(gradient.dtype).contiguous()
