"""The backends of group_points. Each takes the features, or for backward the gradient, with the indices and N."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType

from torch import Tensor

from nbpkg.errors import require
from nbpkg.kernels.ops.common import HALF_OR_SINGLE, check_range, upcast, vendor_module


def gather(features: Tensor, indices: Tensor) -> Tensor:
    flat = features.gather(2, _for_each_channel(indices, features.shape[1]))
    return flat.view(*features.shape[:2], *indices.shape[1:])


def scatter_add(gradient: Tensor, indices: Tensor, size: int) -> Tensor:
    addends = upcast(gradient.flatten(2))
    sums = addends.new_zeros(*addends.shape[:2], size)
    return sums.scatter_add_(2, _for_each_channel(indices, addends.shape[1]), addends).to(gradient.dtype)


def _for_each_channel(indices: Tensor, channels: int) -> Tensor:
    batch, npoints, nsample = indices.shape
    return indices.reshape(batch, 1, npoints * nsample).long().expand(-1, channels, -1)


def portable(values: Tensor, indices: Tensor, size: int, is_forward: bool) -> Tensor:
    check_range(indices, size)
    return gather(values, indices) if is_forward else scatter_add(values, indices, size)


def cpu(values: Tensor, indices: Tensor, size: int, is_forward: bool) -> Tensor:
    """Its kernels check the indices as they read them, to save a pass."""
    kernels = _load("on_cpu")
    return kernels.forward(values, indices) if is_forward else kernels.backward(values, indices, size)


def triton(values: Tensor, indices: Tensor, size: int, is_forward: bool) -> Tensor:
    check_range(indices, size)
    kernels = _load("on_triton")
    return kernels.forward(values, indices) if is_forward else kernels.backward(values, indices, size)


def mx_driving(values: Tensor, indices: Tensor, size: int, is_forward: bool) -> Tensor:
    """Backward sums in float32, since the vendor's kernel accumulates in the dtype that it is given."""
    check_range(indices, size)
    limits = {"at most 1024 channels": values.shape[1] <= 1024}
    vendor = vendor_module("mx_driving", values, limits, HALF_OR_SINGLE, indices)._C
    sizes = (*values.shape[:2], size, *indices.shape[1:])
    if is_forward:
        return vendor.group_points(values, indices.contiguous(), *sizes).contiguous()
    sums = vendor.group_points_backward(values.float(), indices.contiguous(), *sizes)
    return sums.to(values.dtype).contiguous()


@cache
def _load(module: str) -> ModuleType:
    """Imports a backend's kernels on first use, since numba and Triton are optional and slow to import."""
    if module == "on_cpu":
        require("numba", '"nbpkg[cpu]"')
    return import_module(f"{__package__}.{module}")


BACKENDS: dict[str, Callable[..., Tensor]] = {
    "torch": portable,
    "cpu": cpu,
    "triton": triton,
    "mx_driving": mx_driving,
}
