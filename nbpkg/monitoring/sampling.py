"""Small statistics of tensors, computed on their device and fetched in one transfer."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nbpkg.monitoring.run_file import HASH_MODULUS, Key
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.step.tensors import local

MAX_SAMPLES = 64
_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16}
_RANDOM = np.random.RandomState(0).randint(2**62, size=MAX_SAMPLES, dtype=np.int64)  # frozen by NumPy


class Named(NamedTuple):
    """A tensor with its name, and where this rank's elements are in it."""

    name: str
    tensor: Tensor
    offset: int  # in the flattened tensor
    numel: int  # of the whole tensor

    def holding(self, tensor: Any) -> "Named":
        """Returns the same for this parameter's gradient or optimizer state."""
        return Named(self.name, tensor, self.offset, self.numel)


def keys_of(kind: str, tensors: list[Named]) -> list[Key]:
    return [_key(kind, name, offset, tensor.dtype) for name, tensor, offset, _ in tensors]


@lru_cache(maxsize=2**16)
def _key(kind: str, name: str, offset: int, dtype: torch.dtype) -> Key:
    return Key(kind, name, offset, dtype_name(dtype))


@lru_cache
def _random_on(device: torch.device) -> Tensor:
    return torch.from_numpy(_RANDOM).to(device, non_blocking=True)


@lru_cache(maxsize=1024)
def _positions(
    width: int, offset: int, numel: int, size: int, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Returns the indices to sample in a shard, and a mask of those that it holds, or None if it holds all."""
    indices = _random_on(device)[:width] % numel - offset
    if size == numel:
        return indices, None
    return indices.clamp(0, size - 1), (indices >= 0) & (indices < size)


def can_sample(tensor: Tensor | None) -> bool:
    """Returns whether this is a dense, real tensor with values."""
    if tensor is None or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    return tensor.dtype in _FLOATS and local(tensor).numel() > 0


def sample(tensor: Tensor, width: int, offset: int = 0, numel: int = 0) -> Tensor:
    """Returns elements at fixed random positions, with 0 for those on other ranks. Needs what `squared_norm` needs."""
    tensor = local(tensor)
    size = tensor.numel()
    indices, mask = _positions(width, offset, numel or size, size, tensor.device)
    values = tensor.take(indices)
    return values if mask is None else values.where(mask, 0)


def _joined(join: Callable[[list[Tensor]], Tensor], parts: list[Tensor]) -> Tensor:
    """Concatenates or stacks, in float32. If parts are on several devices, a card gets them all."""
    if len(devices := {each.device for each in parts}) > 1:
        card = next(each for each in devices if each.type != "cpu")
        parts = [each.to(card, non_blocking=True) for each in parts]
    return join(parts).float()


@torch.no_grad()
def samples(tensors: list[Named], width: int) -> Tensor:
    """Returns a row of samples for each tensor."""
    rows = [sample(tensor, width, offset, numel) for _, tensor, offset, numel in tensors]
    return _joined(torch.cat, rows).view(-1, width) if rows else torch.empty(0, width)


@torch.no_grad()
def squared_norms(tensors: list[Named]) -> Tensor:
    return (
        _joined(torch.stack, [squared_norm(each.tensor) for each in tensors]) if tensors else torch.empty(0)
    )


def squared_norm(tensor: Tensor) -> Tensor:
    """Needs a detached tensor, or `no_grad`."""
    tensor = local(tensor)
    if not tensor.is_contiguous():  # a transposed tensor is read faster in the order of its memory
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous():
        flat = tensor.ravel()
        return flat.dot(flat)  # several times faster than `vector_norm`, and more accurate
    dtype = torch.float32 if tensor.dtype == torch.float16 else None  # whose norm would overflow
    return torch.linalg.vector_norm(tensor, dtype=dtype).float().square()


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
        self._packed: list[tuple[list[tuple[Hashable, torch.Size]], Tensor]] = []
        self._numbers: dict[Any, Any] = {}

    def add(self, key: Hashable, values: Tensor) -> None:
        self._loose.append((key, values))

    def add_numbers(self, key: Hashable, *values: Tensor | float | None) -> None:
        """Adds the present values of numbers that may be tensors, unless one is None."""
        if any(each is None for each in values):
            return
        if any(isinstance(each, Tensor) and not each.is_cpu for each in values):
            tensors = [local(x) if isinstance(x, Tensor) else torch.tensor(x) for x in values]
            self.add(key, _joined(torch.cat, [each.detach().reshape(1) for each in tensors]))
        else:
            self._numbers[key] = np.array([x.item() if isinstance(x, Tensor) else x for x in values], float)

    def extend(self, other: "Pending") -> None:
        """Takes over another's tensors, packed into one for each device."""
        other._pack()
        self._packed += other._packed
        self._numbers |= other._numbers

    def _pack(self) -> None:
        groups = defaultdict(list)
        for key, values in self._loose:
            groups[values.device].append((key, values))
        for group in groups.values():
            shapes = [(key, values.shape) for key, values in group]
            self._packed.append((shapes, torch.cat([values.ravel().float() for _, values in group])))
        self._loose = []

    @np.errstate(all="ignore")
    def fetch(self) -> dict[Any, np.ndarray]:
        """Returns the values by key. It waits once for each device."""
        self._pack()
        found = dict(self._numbers)
        for device in dict.fromkeys(values.device for _, values in self._packed):
            parts = [(shapes, values) for shapes, values in self._packed if values.device == device]
            array, start = torch.cat([values for _, values in parts]).cpu().numpy().astype(float), 0
            for key, shape in (each for shapes, _ in parts for each in shapes):
                part, start = array[start : start + shape.numel()].reshape(shape), start + shape.numel()
                found[key] = found[key] + part if key in found else part
        return found
