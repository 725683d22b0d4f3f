"""rotary: rotates each pair of a head's channels by an angle, given as tables of its cosine and sine.

Channel i pairs with i + head_dim / 2, or with its neighbour if `interleaved`. The tables get no gradient.
"""

import torch
from torch import Tensor

from nbpkg.errors import Error
from nbpkg.kernels.inputs import random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import TRAINING_DTYPES, upcast, vendor_module


def inputs(
    batch: int, heads: int, tokens: int, head_dim: int, pairs: str, positions: str
) -> tuple[Tensor, Tensor, Tensor, bool]:
    if head_dim % 2:
        raise Error(f"`head_dim` must be even, since channels rotate in pairs. Got {head_dim}.")
    first = torch.zeros(1, 1) if positions == "shared" else torch.randint(100_000, (batch, 1))
    frequencies = 10_000 ** -(torch.arange(0, head_dim, 2) / head_dim)
    angles = (first + torch.arange(tokens))[:, None, :, None] * frequencies
    interleaved = pairs == "interleaved"
    angles = angles.repeat_interleave(2, -1) if interleaved else torch.cat([angles, angles], -1)
    x = random_tensor((batch, heads, tokens, head_dim), torch.float32)
    return x, angles.cos(), angles.sin(), interleaved


def reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        rotated = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        first, second = x.chunk(2, -1)
        rotated = torch.cat([-second, first], -1)
    return x * cos + rotated * sin


def portable(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return reference(upcast(x), upcast(cos), upcast(sin), interleaved).to(x.dtype)


def torch_npu(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    batch, heads, _, head_dim = x.shape
    limits = {
        "a head_dim below 896": head_dim < 896,
        "fewer than 1,000 samples, and heads": max(batch, heads) < 1000,
    }
    if interleaved:
        limits["batch × heads below 1,000 for interleaved pairs"] = batch * heads < 1000
        limits["shared positions for interleaved pairs"] = len(cos) == 1
    module = vendor_module("torch_npu", x, limits)
    return module.npu_rotary_mul(x, cos, sin, rotary_mode="interleave" if interleaved else "half")


KERNEL = Kernel(
    "rotary",
    inputs=inputs,
    reference=reference,
    keywords=["interleaved"],
    axes={
        "batch": [2, 1],
        "heads": [3, 1, 8],
        "tokens": [9, 1, 33],
        "head_dim": [64, 2, 80, 128],
        "pairs": ["halves", "interleaved"],
        "positions": ["shared", "per_sample"],
        "dtype": TRAINING_DTYPES,
    },
    backends={"torch": portable, "torch_npu": torch_npu},
    differentiable=[0],
    corners=[
        {
            "batch": 1,
            "heads": 1,
            "tokens": 8195,
            "head_dim": 16,
            "pairs": ["halves", "interleaved"],
            "dtype": TRAINING_DTYPES,
        },
        {"heads": 40, "tokens": 3, "head_dim": 256, "dtype": TRAINING_DTYPES},
    ],
)
