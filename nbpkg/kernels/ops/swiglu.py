"""swiglu: `silu(gate) * up`, where gate is the first half of the last dimension, and up the second."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from nbpkg.kernels.inputs import random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import TRAINING_DTYPES, upcast, vendor_module

_GATE_SIZES = {"normal": 1.0, "large": 40.0, "small": 0.01}  # a large gate's exponential overflows float32


def inputs(batch: int, tokens: int, hidden: int, values: str) -> Tensor:
    gate, up = (random_tensor((batch, tokens, hidden), torch.float32) for _ in range(2))
    return torch.cat([gate * _GATE_SIZES[values], up], -1)


def reference(x: Tensor) -> Tensor:
    """May round after each step, the sigmoid too."""
    gate, up = x.chunk(2, -1)
    return gate * gate.sigmoid() * up


def portable(x: Tensor) -> Tensor:
    gate, up = upcast(x).chunk(2, -1)
    return (silu(gate) * up).to(x.dtype)


def torch_npu(x: Tensor) -> Tensor:
    module = vendor_module("torch_npu", x, {"a contiguous tensor": x.is_contiguous()})
    return module.npu_swiglu(x, dim=-1)


KERNEL = Kernel(
    "swiglu",
    inputs=inputs,
    reference=reference,
    axes={
        "batch": [2, 1],
        "tokens": [5, 1, 33],
        "hidden": [64, 1, 7, 129, 344],
        "values": list(_GATE_SIZES),
        "dtype": TRAINING_DTYPES,
    },
    backends={"torch": portable, "torch_npu": torch_npu},
    corners=[
        {"tokens": 2, "hidden": [11_008, 14_336, 29_568], "dtype": TRAINING_DTYPES},
        {"tokens": 4099, "hidden": 16, "dtype": TRAINING_DTYPES},
    ],
)
