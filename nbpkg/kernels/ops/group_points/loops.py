"""The loops of the `cpu` backend, which numba compiles for each dtype, index type and height.

The tiled loops take `height` channels of one batch entry at a time. A *table* holds them side by side, point by
point, so that one vector load or addition serves them all. Tiles are transposed in registers on their way in and
out. Where channels or indices are too few to be worth a table, the row loops take one channel at a time. They
also serve channels whose elements are `gap` bytes apart, as in a transposed tensor.

A thread checks indices just before it uses them, and aborts if one is out of range. Widths are in bytes.
"""

from functools import cache
from typing import Any

import torch

from nbpkg.kernels.ops.group_points import simd, threads
from nbpkg.kernels.ops.group_points.simd import LANES
from nbpkg.runtime.dtypes import dtype_name


@cache
def gather_tiles(width: int, index_width: int, height: int) -> Any:
    bits, index_bits, point_bytes = 8 * width, 8 * index_width, height * width

    def kernel(task: Any) -> None:
        first, stop, table, arguments = threads.claim(task)
        source, indices, out, batch_step, step, _, channels, size, count = arguments
        groups, out_step = (channels + height - 1) // height, count * width
        tiled = count - count % LANES
        for item in range(first, stop):
            b, c = item // groups, item % groups * height
            points, rows = indices + b * count * index_width, min(height, channels - c)
            if (item == first or c == 0) and simd.any_outside(index_bits, points, count, size):
                threads.abort(task)
                return
            read, write = source + b * batch_step + c * step, out + (b * channels + c) * out_step
            for n in range(0, size - size % LANES, LANES):
                simd.rows_to_table(bits, height, read + n * width, step, rows, table + n * point_bytes)
            for n in range(size - size % LANES, size):
                simd.move_column(bits, height, read + n * width, step, rows, table + n * point_bytes, width)
            for k in range(0, tiled, LANES):
                tile_indices, tile = points + k * index_width, write + k * width
                simd.gather_tile(bits, index_bits, height, table, tile_indices, tile, out_step, rows)
            for k in range(tiled, count):
                column = read + simd.index(index_bits, points, k) * width
                simd.move_column(bits, height, column, step, rows, write + k * width, out_step)

    return threads.compile_kernel(kernel, f"gather_{bits}_{index_bits}_{height}")


@cache
def scatter_tiles(kind: torch.dtype, index_width: int, height: int) -> Any:
    dtype, width, sum_width = dtype_name(kind), kind.itemsize, max(4, kind.itemsize)
    bits, index_bits, point_bytes = 8 * sum_width, 8 * index_width, height * sum_width

    def kernel(task: Any) -> None:
        first, stop, table, arguments = threads.claim(task)
        source, indices, out, batch_step, step, _, channels, size, count = arguments
        groups, out_step = (channels + height - 1) // height, size * sum_width
        tiled = count - count % LANES
        for item in range(first, stop):
            b, c = item // groups, item % groups * height
            points, rows = indices + b * count * index_width, min(height, channels - c)
            if (item == first or c == 0) and simd.any_outside(index_bits, points, count, size):
                threads.abort(task)
                return
            read, write = source + b * batch_step + c * step, out + (b * channels + c) * out_step
            simd.clear(table, size * point_bytes)
            for k in range(0, tiled, LANES):
                tile_indices, tile = points + k * index_width, read + k * width
                simd.add_tile(dtype, index_bits, height, tile, step, rows, tile_indices, table)
            for k in range(tiled, count):
                sums = table + simd.index(index_bits, points, k) * point_bytes
                simd.add_column(dtype, height, read + k * width, step, rows, sums)
            for n in range(0, size - size % LANES, LANES):
                simd.table_to_rows(
                    bits, height, table + n * point_bytes, write + n * sum_width, out_step, rows
                )
            for n in range(size - size % LANES, size):
                sums = table + n * point_bytes
                simd.move_column(bits, height, sums, sum_width, rows, write + n * sum_width, out_step)

    return threads.compile_kernel(kernel, f"scatter_{dtype}_{index_bits}_{height}")


@cache
def gather_rows(width: int, index_width: int) -> Any:
    """An item is one element of the output, so that threads can share a row."""
    bits, index_bits = 8 * width, 8 * index_width

    def kernel(task: Any) -> None:
        first, stop, _, arguments = threads.claim(task)
        source, indices, out, batch_step, step, gap, channels, size, count = arguments
        for row in range(first // count, (stop + count - 1) // count):
            b, c = row // channels, row % channels
            points, start = indices + b * count * index_width, row * count
            read, write = source + b * batch_step + c * step, out + start * width
            begin, end = max(0, first - start), min(count, stop - start)
            tiled = end - (end - begin) % LANES
            for k in range(begin, tiled, LANES):
                tile_indices = points + k * index_width
                if simd.tile_outside(index_bits, tile_indices, size):
                    threads.abort(task)
                    return
                simd.gather_row(bits, index_bits, read, gap, tile_indices, write + k * width)
            for k in range(tiled, end):
                point = simd.index(index_bits, points, k)
                if not 0 <= point < size:
                    threads.abort(task)
                    return
                simd.move_column(bits, 1, read + point * gap, 0, 1, write + k * width, 0)

    return threads.compile_kernel(kernel, f"gather_{bits}_{index_bits}")


@cache
def scatter_rows(kind: torch.dtype, index_width: int) -> Any:
    """An item is one row."""
    dtype, sum_width, index_bits = dtype_name(kind), max(4, kind.itemsize), 8 * index_width

    def kernel(task: Any) -> None:
        first, stop, _, arguments = threads.claim(task)
        source, indices, out, batch_step, step, gap, channels, size, count = arguments
        for row in range(first, stop):
            b, c = row // channels, row % channels
            points = indices + b * count * index_width
            read, write = source + b * batch_step + c * step, out + row * size * sum_width
            simd.clear(write, size * sum_width)
            tiled = count - count % LANES
            for k in range(0, tiled, LANES):
                tile_indices = points + k * index_width
                if simd.tile_outside(index_bits, tile_indices, size):
                    threads.abort(task)
                    return
                simd.add_row(dtype, index_bits, read + k * gap, gap, tile_indices, write)
            for k in range(tiled, count):
                point = simd.index(index_bits, points, k)
                if not 0 <= point < size:
                    threads.abort(task)
                    return
                simd.add_column(dtype, 1, read + k * gap, 0, 1, write + point * sum_width)

    return threads.compile_kernel(kernel, f"scatter_{dtype}_{index_bits}")


@cache
def scatter_sparse(kind: torch.dtype, index_width: int) -> Any:
    """For few indices among many points, where clearing the output is most of the work.

    An item is one element of the output, so that threads can share a row. Each reads all of that row's indices.
    """
    dtype, sum_width, index_bits = dtype_name(kind), max(4, kind.itemsize), 8 * index_width

    def kernel(task: Any) -> None:
        first, stop, dummy, arguments = threads.claim(task)
        source, indices, out, batch_step, step, gap, channels, size, count = arguments
        for row in range(first // size, (stop + size - 1) // size):
            b, c = row // channels, row % channels
            points, start = indices + b * count * index_width, row * size
            read, write = source + b * batch_step + c * step, out + start * sum_width
            begin, end = max(0, first - start), min(size, stop - start)
            if simd.any_outside(index_bits, points, count, size):
                threads.abort(task)
                return
            simd.clear(write + begin * sum_width, (end - begin) * sum_width)
            simd.clear(dummy, sum_width)
            for k in range(count):
                point = simd.index(index_bits, points, k)
                # Another thread's points go to a dummy sum, which is quicker than a branch that cannot be predicted.
                target = write + point * sum_width if begin <= point < end else dummy
                simd.add_column(dtype, 1, read + k * gap, 0, 1, target)

    return threads.compile_kernel(kernel, f"scatter_sparse_{dtype}_{index_bits}")
