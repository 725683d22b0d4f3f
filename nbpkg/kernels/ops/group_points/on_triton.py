"""The `triton` backend, for CUDA and for Ascend.

Both kernels see channels as the innermost dimension and move whole rows of them: on Ascend, an index for each
element would compile to a scalar loop.
"""

# Triton reads a kernel's annotations, so only its constants have one.
# ruff: noqa: ANN001

import os
from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Unsupported, require
from nbpkg.runtime.devices import selected

triton: Any = require("triton", "triton-ascend" if hasattr(torch, "npu") else "triton")
tl: Any = triton.language
_TILE = 4096  # elements: a few such tiles fit in the 192 KiB buffer of an Ascend vector core
_MAX_PROGRAMS = 65_535  # Ascend's limit; each program takes tiles in turn
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def move_rows(  # type: ignore[no-untyped-def]
    table,
    indices,
    rows,
    C,
    N,
    K,
    total,
    tiles,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    """Reads `rows` (B·K, C) from `table` (B·N, C), or with ADD adds them to it."""
    across = tl.cdiv(C, CHANNELS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row = (tile // across) * tl.full((), ROWS, tl.int64) + tl.arange(0, ROWS)  # offsets may pass 2³¹
        channel = (tile % across) * CHANNELS + tl.arange(0, CHANNELS)
        point = row // K * N + tl.load(indices + row, mask=row < total, other=0)
        inside = (row < total)[:, None] & (channel < C)[None, :]
        in_table = table + point[:, None] * C + channel[None, :]
        in_rows = rows + row[:, None] * C + channel[None, :]
        if ADD:
            tl.atomic_add(in_table, tl.load(in_rows, mask=inside).to(table.dtype.element_ty), mask=inside)
        else:
            tl.store(in_rows, tl.load(in_table, mask=inside), mask=inside)


def tile_shape(channels: int) -> tuple[int, int]:
    """Returns a tile's height and width.

    It is at least 16 channels wide, since Ascend moves a row of under 32 bytes one element at a time.
    """
    width = min(max(triton.next_power_of_2(channels), 16), 256)
    return _TILE // width, width


def _launch(table: Tensor, indices: Tensor, rows: Tensor, add: bool) -> None:
    if table.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise Unsupported(
            "Triton needs a GPU or an NPU, or its interpreter: set TRITON_INTERPRET=1 before it is imported."
        )
    if rows.numel():
        _, size, channels = table.shape
        height, width = tile_shape(channels)
        tiles = triton.cdiv(indices.numel(), height) * triton.cdiv(channels, width)
        sizes = (channels, size, indices[0].numel(), indices.numel(), tiles)
        grid = (min(tiles, _MAX_PROGRAMS),)
        with selected(table.device):
            move_rows[grid](table, indices.contiguous(), rows, *sizes, height, width, add)


def forward(features: Tensor, indices: Tensor) -> Tensor:
    bits = _BITS[features.element_size()]  # moving data needs no arithmetic, whatever the device supports
    rows = features.new_empty(*indices.shape, features.shape[1])
    _launch(features.transpose(1, 2).contiguous().view(bits), indices, rows.view(bits), add=False)
    return rows.permute(0, 3, 1, 2).contiguous()


def backward(gradient: Tensor, indices: Tensor, size: int) -> Tensor:
    wide = torch.promote_types(gradient.dtype, torch.float32)
    sums = gradient.new_zeros(len(gradient), size, gradient.shape[1], dtype=wide)
    _launch(sums, indices, gradient.permute(0, 2, 3, 1).contiguous(), add=True)
    return sums.transpose(1, 2).to(gradient.dtype).contiguous()
