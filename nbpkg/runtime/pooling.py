"""Recover max pooling's indices on a device that saves something else, such as a mask, for backward."""

import math
from itertools import product
from typing import Any

import torch
from torch import Tensor

from nbpkg.runtime import private

POOLS = {  # the number of pooled dimensions
    "max_pool2d_with_indices": 2,
    "max_pool3d_with_indices": 3,
    "adaptive_max_pool2d": 2,
    "adaptive_max_pool3d": 3,
}


def pooled(x: Tensor, indices: Tensor, dims: int) -> Tensor:
    return x.flatten(-dims).gather(-1, indices.flatten(-dims)).reshape(indices.shape)


def are_same_indices(saved: Tensor, indices: Tensor) -> bool:
    return saved.shape == indices.shape and torch.equal(saved.cpu().long(), indices.long())


def chosen_indices(pool: Any, arguments: dict[str, Any], saved: Tensor) -> Tensor:
    """Returns torch's indices, on the CPU. Among equal maxima, they are those that the device's backward follows.

    Args:
        pool: One of `POOLS`.
        arguments: Those of its call, by name.
        saved: Its second output.
    """
    x, *options = arguments.values()
    dims = POOLS[pool._opname]

    def pool_on_cpu(tensor: Tensor) -> tuple[Tensor, Tensor]:
        with private.without_modes():
            return pool(tensor.detach().cpu().double(), *options)

    maxima, indices = pool_on_cpu(x)
    if are_same_indices(saved, indices):
        return indices
    backward = getattr(torch.ops.aten, f"{pool._opname}_backward").default
    names = [each.name for each in backward._schema.arguments[1:-1]]
    followed, periods = indices.clone(), _periods(arguments, indices.shape[-dims:])
    for starts in product(*map(range, periods)):  # windows that do not overlap are probed together
        slices = [slice(start, None, period) for start, period in zip(starts, periods, strict=True)]
        disjoint: Any = (..., *slices)
        gradient = torch.zeros(indices.shape, dtype=x.dtype)
        gradient[disjoint] = 1
        input_gradient = backward(gradient.to(x.device), *(arguments[name] for name in names), saved)
        followed[disjoint] = pool_on_cpu(input_gradient.abs())[1][disjoint]
    with private.without_modes():
        return followed.where(pooled(x.detach().cpu(), followed, dims) == maxima, indices)


def _periods(arguments: dict[str, Any], size: torch.Size) -> list[int]:
    """Returns how many windows apart, in each dimension, two must be to share no element."""

    def per_dimension(value: Any) -> list[int]:
        return (list(value) * len(size))[: len(size)]

    if "kernel_size" not in arguments:  # adaptive
        input_size = arguments["self"].shape[-len(size) :]
        return [math.ceil(new / old) + 1 for new, old in zip(size, input_size, strict=True)]
    kernels, dilations = per_dimension(arguments["kernel_size"]), per_dimension(arguments["dilation"])
    strides = per_dimension(arguments["stride"] or kernels)
    return [
        math.ceil(((kernel - 1) * dilation + 1) / stride)
        for kernel, dilation, stride in zip(kernels, dilations, strides, strict=True)
    ]
