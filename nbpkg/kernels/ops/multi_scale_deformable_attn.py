"""multi_scale_deformable_attn: weighted sums of bilinear samples from feature maps of several sizes.

The arguments are mmcv's and mx_driving's. A location is (x, y), from 0 to 1 across a map; outside it, samples are zero.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from nbpkg.kernels.inputs import random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import HALF_OR_SINGLE, TRAINING_DTYPES, upcast, vendor_module

_RANGES = {"inside": (0.0, 1.0), "beyond": (-0.25, 1.25), "crowded": (0.4, 0.45)}


def inputs(
    batch: int,
    queries: int,
    heads: int,
    head_dim: int,
    levels: int,
    points: int,
    height: int,
    width: int,
    locations: str,
    dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """Returns maps that are each half as high and as wide as the one before."""
    sizes = [(math.ceil(height / 2**level), math.ceil(width / 2**level)) for level in range(levels)]
    shapes = torch.tensor(sizes)
    areas = shapes.prod(1)
    value = random_tensor((batch, sum(map(math.prod, sizes)), heads, head_dim), torch.float32)
    weights = torch.randn(batch, queries, heads, levels * points).softmax(-1).unflatten(-1, (levels, points))
    xy = _random_locations((*weights.shape, 2), shapes.flip(1)[:, None], locations, dtype)
    return value, shapes, areas.cumsum(0) - areas, xy, weights


def _random_locations(shape: tuple[int, ...], extent: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
    """Returns pixel centres, or else locations clear of them, since the gradient is undefined at a centre."""
    if kind == "centres":
        return ((torch.rand(shape) * extent).floor() + 0.5) / extent
    xy = torch.empty(shape).uniform_(*_RANGES.get(kind, _RANGES["inside"])).to(dtype)
    if kind == "infinite":  # as when a point in the camera's plane is projected
        xy = xy.where(torch.rand(shape) > 0.1, math.inf * torch.randn(shape, dtype=dtype))
    off_centre = (xy.double() * extent % 1 - 0.5).abs()
    return xy.masked_fill(off_centre <= 0.01, 0)


def reference(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """Works in float32 throughout: half precision cannot tell the pixels of a real map apart."""
    batch, _, heads, _ = value.shape
    maps = upcast(value).permute(0, 2, 3, 1).flatten(0, 1)  # (batch × heads, head_dim, keys)
    finite = upcast(locations).clamp(
        -1, 2
    )  # `grid_sample` gives NaN for inf, which is outside like any other
    grids = 2 * finite.transpose(1, 2).flatten(0, 1) - 1
    samples = []
    for level, ((height, width), start) in enumerate(zip(shapes.tolist(), starts.tolist(), strict=True)):
        image = maps[..., start : start + height * width].unflatten(2, (height, width))
        samples.append(grid_sample(image, grids[:, :, level], align_corners=False))
    flat_weights = upcast(weights).transpose(1, 2).flatten(0, 1)[:, None]
    sums = (torch.stack(samples, 3) * flat_weights).sum((3, 4))  # (batch × heads, head_dim, queries)
    return sums.unflatten(0, (batch, heads)).flatten(1, 2).transpose(1, 2).to(value.dtype)


def mx_driving(value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    heads, head_dim = value.shape[2:]
    limits = {
        "at least one point to sample": bool(weights.numel()),
        "at most 8 heads": heads <= 8,
        "a head_dim that is a multiple of 8, up to 256": head_dim % 8 == 0 and head_dim <= 256,
        "levels × points of at most 64": math.prod(weights.shape[3:]) <= 64,
    }
    module = vendor_module("mx_driving", value, limits, HALF_OR_SINGLE)
    return module.multi_scale_deformable_attn(value, shapes, starts, locations, weights)


_NARROW = {"batch": 1, "heads": 1, "head_dim": 8, "dtype": TRAINING_DTYPES}
KERNEL = Kernel(
    "multi_scale_deformable_attn",
    inputs=inputs,
    reference=reference,
    axes={
        "batch": [2, 1],
        "queries": [5, 1, 17],
        "heads": [2, 1, 3],
        "head_dim": [8, 3, 32],
        "levels": [2, 1, 4],
        "points": [4, 1],
        "height": [6, 1],
        "width": [9, 16],
        "locations": list(_RANGES),
        "dtype": TRAINING_DTYPES,
    },
    backends={"torch": reference, "mx_driving": mx_driving},
    corners=[
        _NARROW | {"height": 116, "width": 200, "levels": 4, "queries": 100},
        _NARROW | {"queries": 2500, "levels": 1, "locations": "crowded"},
        _NARROW | {"heads": 8, "head_dim": 64, "levels": 4, "points": 8},
        {"height": 8, "width": 16, "locations": "centres", "direction": "forward", "dtype": TRAINING_DTYPES},
        {"locations": "infinite", "dtype": TRAINING_DTYPES},
    ],
)
