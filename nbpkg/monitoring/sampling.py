"""Small statistics of tensors, computed on their device and fetched in one transfer."""

import math
from collections import defaultdict
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbpkg.monitoring.run_file import HASH_MODULUS
from nbpkg.step.tensors import local

MAX_SAMPLES = 64
_RANDOM = np.random.RandomState(0).randint(2**62, size=MAX_SAMPLES, dtype=np.int64)  # frozen by NumPy


class Shard(NamedTuple):
    """Where a rank's elements are in a flattened tensor."""

    offset: int
    numel: int  # of the whole tensor


@lru_cache
def _random_on(device: torch.device) -> Tensor:
    return torch.from_numpy(_RANDOM).to(device, non_blocking=True)


@lru_cache(maxsize=1024)
def _positions(width: int, shard: Shard, size: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Returns the indices to sample in a shard, and a mask of those that it holds, or None if it holds all."""
    indices = _random_on(device)[:width] % shard.numel - shard.offset
    if size == shard.numel:
        return indices, None
    return indices.clamp(0, size - 1), (indices >= 0) & (indices < size)


def can_sample(tensor: Tensor | None) -> bool:
    """Returns whether this is a dense, real tensor with values."""
    if tensor is None or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.itemsize > 1 and local(tensor).numel() > 0


def sample(tensor: Tensor, width: int, shard: Shard | None = None) -> Tensor:
    """Returns elements at fixed random positions, with 0 for those on other ranks."""
    tensor = local(tensor)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    size = tensor.numel()
    indices, mask = _positions(width, shard or Shard(0, size), size, tensor.device)
    values = tensor.take(indices)
    return values if mask is None else values.where(mask, 0)


def squared_norm(tensor: Tensor) -> Tensor:
    tensor = local(tensor).detach()
    if not tensor.is_contiguous():  # a transposed tensor is read faster in the order of its memory
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
        flat = tensor.view(-1)
        return flat.dot(flat).view(1)  # several times faster than `vector_norm`, and more accurate
    dtype = torch.float32 if tensor.dtype == torch.float16 else None  # whose norm would overflow
    return torch.linalg.vector_norm(tensor, dtype=dtype).float().square().view(1)


@lru_cache(maxsize=16)
def _column_weights(columns: int, device: torch.device) -> Tensor:
    """Returns pseudo-random integers of at most 32,760 in size."""
    column = torch.arange(1, columns + 1, device=device) % 65_521
    return (column * column * 40_503 + column * 9_973) % 65_521 - 32_760


def batch_hashes(tensor: Tensor) -> Tensor:
    """Returns two weighted sums of a batch's elements. The first ignores the order of its rows.

    They add up over micro-batches and ranks. Those of floats are about as large as the norm.
    """
    tensor = local(tensor).detach()
    rows = tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
    weights, order = _column_weights(rows.shape[1], rows.device), _column_weights(len(rows), rows.device)
    if rows.is_floating_point():
        unit = math.sqrt(3) / 32_760
        sums = (rows.float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9) * (weights * unit)).sum(
            1
        )  # a mask may be -inf
        return torch.stack([sums.sum(), (sums * (order * unit)).sum()])
    sums = (rows.long() % HASH_MODULUS * weights).sum(1) % HASH_MODULUS
    sums = (sums * sums + sums) % HASH_MODULUS  # not linear, so that the rows 1 and 4 differ from 2 and 3
    return torch.stack([sums.sum(), (sums * order).sum()]) % HASH_MODULUS


class Pending:
    """Small tensors that are still on their devices. The values of one key are added up when they are fetched."""

    def __init__(self) -> None:
        self._loose: list[tuple[Hashable, Tensor]] = []
        self._packed: list[tuple[list[tuple[Hashable, int]], Tensor]] = []
        self._numbers: dict[Any, np.ndarray] = {}

    def add(self, key: Hashable, values: Tensor) -> None:
        self._loose.append((key, values))

    def add_scalar(self, key: Hashable, value: Tensor | float | None) -> None:
        """Adds the present value of a number that may be a tensor, unless it is None."""
        if isinstance(value, Tensor) and not value.is_cpu:
            self.add(key, local(value).detach().reshape(1).clone())
        elif value is not None:
            self._numbers[key] = np.array([value.item() if isinstance(value, Tensor) else value], float)

    def extend(self, other: "Pending") -> None:
        """Takes over another's tensors, packed into one for each device and dtype."""
        other._pack()
        self._packed += other._packed
        self._numbers |= other._numbers

    def _pack(self) -> None:
        groups = defaultdict(list)
        for key, values in self._loose:
            groups[values.device, values.dtype].append((key, values))
        for group in groups.values():
            sizes = [(key, values.numel()) for key, values in group]
            self._packed.append((sizes, torch.cat([values for _, values in group]).float()))
        self._loose = []

    def fetch(self) -> dict[Any, np.ndarray]:
        """Returns the values by key. It waits once for each device."""
        self._pack()
        found = dict(self._numbers)
        for device in dict.fromkeys(values.device for _, values in self._packed):
            parts = [(sizes, values) for sizes, values in self._packed if values.device == device]
            array, start = torch.cat([values for _, values in parts]).cpu().numpy().astype(float), 0
            for key, size in (each for sizes, _ in parts for each in sizes):
                part, start = array[start : start + size], start + size
                found[key] = found[key] + part if key in found else part
        return found
