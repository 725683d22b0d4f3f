"""rms_norm: each vector along the last dimension, divided by its root mean square, times a weight."""

import torch
from torch import Tensor

from nbpkg.kernels.inputs import random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import TRAINING_DTYPES, upcast, vendor_module

# Large values have squares that overflow float16. With small ones, `eps` matters.
_SIZES = {"normal": 1.0, "positive": 1.0, "large": 300.0, "small": 1e-3}


def inputs(batch: int, tokens: int, hidden: int, eps: float, values: str) -> tuple[Tensor, Tensor, float]:
    distribution = "positive" if values == "positive" else "normal"
    x = random_tensor((batch, tokens, hidden), torch.float32, distribution)
    return x * _SIZES[values], 1 + torch.randn(hidden) / 2, eps


def reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises in float32, and may round before the weight, as Llama does."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def portable(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch.nn.functional.rms_norm(upcast(x), weight.shape, upcast(weight), eps).to(x.dtype)


def torch_npu(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    module = vendor_module("torch_npu", x, {})
    return module.npu_rms_norm(x, weight, epsilon=eps)[0]


KERNEL = Kernel(
    "rms_norm",
    inputs=inputs,
    reference=reference,
    keywords=["eps"],
    axes={
        "batch": [2, 1],
        "tokens": [5, 1, 33],
        "hidden": [64, 7, 129, 320],
        "eps": [1e-6, 1e-5],
        "values": list(_SIZES),
        "dtype": TRAINING_DTYPES,
    },
    backends={"torch": portable, "torch_npu": torch_npu},
    corners=[
        {"hidden": [4096, 5120, 16_384], "dtype": TRAINING_DTYPES},
        {
            "batch": 1,
            "tokens": 4099,
            "hidden": 48,
            "values": ["normal", "positive"],
            "dtype": TRAINING_DTYPES,
        },
    ],
)
