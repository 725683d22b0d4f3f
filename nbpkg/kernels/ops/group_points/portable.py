"""The `torch` back end, which runs anywhere."""

import torch
from torch import Tensor


def _for_each_channel(indices: Tensor, channels: int) -> Tensor:
    return indices.flatten(1).long().unsqueeze(1).expand(-1, channels, -1)


def forward(features: Tensor, indices: Tensor) -> Tensor:
    flat = features.gather(2, _for_each_channel(indices, features.shape[1]))
    return flat.view(*features.shape[:2], *indices.shape[1:])


def backward(gradient: Tensor, indices: Tensor, size: int) -> Tensor:
    wide = gradient.flatten(2).to(torch.promote_types(gradient.dtype, torch.float32))
    sums = wide.new_zeros(*wide.shape[:2], size)
    return sums.scatter_add_(2, _for_each_channel(indices, wide.shape[1]), wide).to(gradient.dtype)
