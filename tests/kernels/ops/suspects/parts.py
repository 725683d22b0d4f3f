"""Building blocks for the correct and broken test kernels."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

DTYPES = ("float32", "float16", "bfloat16")
HALVES = DTYPES[1:]
BACKWARD = {"direction": "backward"}


class Broken(NamedTuple):
    function: Callable
    shows: dict  # part of a case of the acceptance grid that shows it, which spares a test the search
    dtypes: tuple  # those in which it is wrong


def faults(kernel, shown_by, only_in):
    """Returns `kernel` with each fault switched on."""
    assert only_in.keys() <= shown_by.keys()
    return {
        fault: Broken(partial(kernel, fault=fault), shows, only_in.get(fault, DTYPES))
        for fault, shows in shown_by.items()
    }


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx, kernel, *tensors):
        output, ctx.derive = kernel(*(each.float() for each in tensors))
        ctx.dtype = tensors[0].dtype
        return output.to(ctx.dtype, copy=True)

    @staticmethod
    def backward(ctx, gradient):
        return None, *(each.to(ctx.dtype) for each in ctx.derive(gradient.float()))


def by_hand(kernel, *tensors):
    """Runs a kernel that takes float32, and returns its output and its own backward. Results round once."""
    return _ByHand.apply(kernel, *tensors)


def rounded(tensor, dtype):
    return tensor.to(dtype).float()


def serial_sum(tensor, dim):
    """Adds one number after another in float32. torch's own cumsum would add in float64."""
    return torch.from_numpy(np.cumsum(tensor.numpy(), dim, dtype=np.float32)).select(dim, -1)


def split_sum(tensor, dim):
    return sum(part.sum(dim) for part in reversed(tensor.chunk(7, dim)))


def sum_kept_in(dtype, tensor, dim, block=8):
    """Adds blocks to a total that is stored in `dtype`, as atomic additions to the output do."""
    total = 0
    for part in tensor.split(block, dim):
        total = rounded(total + part.sum(dim), dtype)
    return total


def whole_tiles(tensor, dim, tile):
    """Returns the tensor with zeros after its last whole tile, if it has one."""
    size = tensor.shape[dim]
    kept = torch.arange(size) < (size // tile * tile or size)
    return (tensor.movedim(dim, -1) * kept).movedim(-1, dim)
