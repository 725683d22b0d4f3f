"""The `cpu` backend: numba kernels on torch's own threads.

Each sum is made by one thread, in the order of the indices, so results do not depend on the thread count.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from nbpkg.errors import Error, Unsupported
from nbpkg.kernels.ops.common import check_range
from nbpkg.kernels.ops.group_points import loops, simd, threads
from nbpkg.kernels.pages import empty_on_huge_pages

_GRAIN = 2**13  # elements that are worth a thread
_READS_WORTH_A_COPY = 6  # reads per point, above which strided features are made contiguous
_SPARSE = 24  # points per index, above which threads split the rows that do not divide among them


class _Tile(NamedTuple):
    """What a tile of this many channels costs, as timed with AVX2, where an element of a row loop costs 1."""

    height: int
    per_index: float
    per_byte: float  # of one channel, to put in the table or take out
    largest_table: float  # in bytes: past this it leaves the cache that made this height worthwhile


# A height of 16 was no faster, nor was prefetching the rows.
_TILES = (_Tile(8, 3.2, 1.0, 2**19), _Tile(4, 1.9, 0.45, math.inf))


def _height(batch: int, channels: int, size: int, count: int, width: int, workers: int) -> int:
    """Returns how many channels to take at a time, so that the busiest thread is done soonest."""
    costs = {1: math.ceil(batch * channels / workers) * float(count)}
    for tile in _TILES:
        point_bytes = tile.height * width
        if point_bytes >= simd.PIECE_BYTES and size * point_bytes <= tile.largest_table:
            rounds = math.ceil(batch * math.ceil(channels / tile.height) / workers)
            costs[tile.height] = rounds * (tile.per_index * count + tile.per_byte * size * width)
    return min(costs, key=costs.__getitem__)


@lru_cache(maxsize=256)
def _job(
    is_forward: bool,
    dtype: torch.dtype,
    index_width: int,
    sizes: tuple[int, ...],
    is_dense: bool,
    max_threads: int,
) -> threads.Job:
    """Returns the loop that suits these sizes, and how to split it among threads."""
    batch, channels, size, count = sizes
    if size >= 2**31:
        raise Unsupported("The cpu backend needs N below 2³¹.")
    width = dtype.itemsize if is_forward else max(4, dtype.itemsize)
    elements = batch * channels * (count if is_forward else count + size)
    workers = max(1, min(max_threads, elements // _GRAIN))
    height = _height(batch, channels, size, count, width, workers) if is_dense else 1
    if height == 1 and is_forward:
        return threads.Job(loops.gather_rows(width, index_width), elements, workers)
    if height == 1 and batch * channels % workers and size > _SPARSE * count:
        kernel = loops.scatter_sparse(dtype, index_width)
        return threads.Job(kernel, batch * channels * size, workers, scratch=width)
    if height == 1:
        return threads.Job(loops.scatter_rows(dtype, index_width), batch * channels, workers)
    if is_forward:
        kernel = loops.gather_tiles(width, index_width, height)
    else:
        kernel = loops.scatter_tiles(dtype, index_width, height)
    return threads.Job(kernel, batch * math.ceil(channels / height), workers, scratch=size * height * width)


def _launch(values: Tensor, indices: Tensor, out: Tensor, size: int, is_forward: bool) -> None:
    """Fills `out` from `values`, which are (B, C, ·) with any strides."""
    if values.is_neg() or indices.is_neg():  # checking is faster than resolving
        values, indices = values.resolve_neg(), indices.resolve_neg()
    points = indices.contiguous()
    (batch, channels, _), width = values.shape, values.element_size()
    batch_step, step, gap = values.stride()
    sizes = (batch, channels, size, points.numel() // batch)
    job = _job(is_forward, values.dtype, points.element_size(), sizes, gap == 1, threads.max_threads())
    addresses = (values.data_ptr(), points.data_ptr(), out.data_ptr())
    if not job.run((*addresses, batch_step * width, step * width, gap * width, *sizes[1:])):
        check_range(indices, size)
        raise Error("The indices changed while group_points was reading them.")


def _require_cpu(tensor: Tensor) -> None:
    if not tensor.is_cpu:
        raise Unsupported(f"The cpu backend cannot run on {tensor.device}.")


def forward(features: Tensor, indices: Tensor) -> Tensor:
    _require_cpu(features)
    (batch, channels, size), (_, npoints, nsample) = features.shape, indices.shape
    out = empty_on_huge_pages((batch, channels, npoints, nsample), features.dtype)
    if not out.numel():
        check_range(indices, size)
        return out
    if npoints * nsample > _READS_WORTH_A_COPY * size and features.stride(2) != 1:
        features = features.contiguous()
    _launch(features, indices, out, size, is_forward=True)
    return out


def backward(gradient: Tensor, indices: Tensor, size: int) -> Tensor:
    _require_cpu(gradient)
    must_upcast = gradient.dtype == torch.float16 and not simd.converts_float16()
    addends = (gradient.float() if must_upcast else gradient).flatten(2)
    wide = torch.float64 if gradient.dtype == torch.float64 else torch.float32
    out = empty_on_huge_pages((*gradient.shape[:2], size), wide)
    _launch(addends, indices, out, size, is_forward=False)
    return out if gradient.dtype == wide else out.to(gradient.dtype)
