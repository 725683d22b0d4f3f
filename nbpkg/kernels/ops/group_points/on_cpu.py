"""The `cpu` back end: numba kernels on torch's own threads.

An item of work is HEIGHT channels of one batch entry. A *table* holds them side by side, point by point, so
that one vector load or addition serves them all. Tiles are transposed in registers on their way in and out.

Each sum is made by one thread, in the order of the indices, so results do not depend on the thread count.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Unsupported
from nbpkg.kernels.ops.group_points import simd, threads
from nbpkg.kernels.ops.group_points.simd import HEIGHT, LANES
from nbpkg.kernels.pages import empty_on_huge_pages
from nbpkg.runtime.devices import dtype_name

_GRAIN = 2**15  # elements that are worth a thread


def _rows(tensor: Tensor) -> Tensor:
    """Returns the tensor as (B, C, ·), dense in its last dimension. Repeats along B or C are not copied."""
    if tensor.device.type != "cpu":
        raise Unsupported(f"The cpu back end cannot run on {tensor.device}.")
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor.flatten(2)
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:2])]
    dense = empty_on_huge_pages(distinct.shape, tensor.dtype).copy_(distinct)
    return dense.flatten(2).expand(*tensor.shape[:2], -1)


def _launch(kernel: Any, rows: Tensor, indices: Tensor, out: Tensor, size: int) -> None:
    if size >= 2**31:
        raise Unsupported("The cpu back end needs N below 2³¹.")
    points, width = indices.to(torch.int32).contiguous(), rows.element_size()
    batch, channels, _ = rows.shape
    batch_step, step, _ = rows.stride()
    count = points.numel() // batch
    arguments = (
        rows.data_ptr(),
        points.data_ptr(),
        out.data_ptr(),
        batch_step * width,
        step * width,
        channels,
        size,
        count,
    )
    worthwhile = batch * channels * max(size, count) // _GRAIN
    items = batch * math.ceil(channels / HEIGHT)
    table_bytes = size * HEIGHT * out.element_size()
    threads.run(kernel, arguments, items, worthwhile, table_bytes)


def forward(features: Tensor, indices: Tensor) -> Tensor:
    rows = _rows(features)
    out = empty_on_huge_pages((*features.shape[:2], *indices.shape[1:]), features.dtype)
    if out.numel():
        _launch(_gather(8 * features.element_size()), rows, indices, out, features.shape[2])
    return out


def backward(gradient: Tensor, indices: Tensor, size: int) -> Tensor:
    must_widen = gradient.dtype == torch.float16 and not simd.converts_float16()
    rows = _rows(gradient.float() if must_widen else gradient)
    out = empty_on_huge_pages((*gradient.shape[:2], size), torch.promote_types(gradient.dtype, torch.float32))
    _launch(_scatter(rows.dtype), rows, indices, out, size)
    return out.to(gradient.dtype)


@cache
def _gather(bits: int) -> Any:
    width, point_bytes = bits // 8, HEIGHT * bits // 8

    def kernel(task: Any) -> None:
        first, stop, table, arguments = threads.claim(task)
        source, indices, out, batch_step, step, channels, size, count = arguments
        groups = (channels + HEIGHT - 1) // HEIGHT
        tiled = count - count % LANES if 4 * count > size else 0  # a few reads do not repay making the table
        for item in range(first, stop):
            b, c = item // groups, item % groups * HEIGHT
            points, rows = indices + 4 * b * count, min(HEIGHT, channels - c)
            read, write = source + b * batch_step + c * step, out + (b * channels + c) * count * width
            if tiled:
                for n in range(0, size - size % LANES, LANES):
                    simd.rows_to_table(bits, read + n * width, step, rows, table + n * point_bytes)
                for n in range(size - size % LANES, size):
                    simd.move_column(bits, read + n * width, step, rows, table + n * point_bytes, width)
                for k in range(0, tiled, LANES):
                    simd.gather_tile(bits, table, points + 4 * k, write + k * width, count * width, rows)
            for k in range(tiled, count):
                simd.move_column(
                    bits, read + simd.index(points, k) * width, step, rows, write + k * width, count * width
                )

    return threads.compile_kernel(kernel, f"gather_{bits}")


@cache
def _scatter(kind: torch.dtype) -> Any:
    dtype, width, sum_width = dtype_name(kind), kind.itemsize, max(4, kind.itemsize)
    bits, point_bytes = 8 * sum_width, HEIGHT * sum_width

    def kernel(task: Any) -> None:
        first, stop, table, arguments = threads.claim(task)
        source, indices, out, batch_step, step, channels, size, count = arguments
        groups = (channels + HEIGHT - 1) // HEIGHT
        for item in range(first, stop):
            b, c = item // groups, item % groups * HEIGHT
            points, rows = indices + 4 * b * count, min(HEIGHT, channels - c)
            read, write = source + b * batch_step + c * step, out + (b * channels + c) * size * sum_width
            simd.clear(table, size * point_bytes)
            for k in range(0, count - count % LANES, LANES):
                simd.add_tile(dtype, read + k * width, step, rows, points + 4 * k, table)
            for k in range(count - count % LANES, count):
                simd.add_column(
                    dtype, read + k * width, step, rows, table + simd.index(points, k) * point_bytes
                )
            for n in range(0, size - size % LANES, LANES):
                simd.table_to_rows(
                    bits, table + n * point_bytes, write + n * sum_width, size * sum_width, rows
                )
            for n in range(size - size % LANES, size):
                simd.move_column(
                    bits, table + n * point_bytes, sum_width, rows, write + n * sum_width, size * sum_width
                )

    return threads.compile_kernel(kernel, f"scatter_{dtype}")
