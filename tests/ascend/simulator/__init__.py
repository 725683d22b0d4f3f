"""A simulated Atlas A2 with torch_npu 2.13, as a pytest plugin. Importing it makes `npu` a device.

Values are computed at once, on the CPU. Their time is queued on a clock that moves only when the host waits. It
shows placement, which operators are called, what they return and HF32's rounding. It does not show an NPU's speed,
its order of summation, or the last bits of its math functions.

    card.py         the clock, the memory counters and the RNG
    tensor.py       the device's tensor, and `run`, through which every kernel goes
    registry.py     how the files below add a kernel, an operator or a derivative
    kernels.py      torch's operators that return something else than on the CPU
    cube.py         matmuls and convolutions, and HF32
    derivatives.py  torch's operators that arrive whole, with a backward of torch_npu's own
    attention.py    scaled_dot_product_attention and npu_fusion_attention
    fused.py        torch_npu's other fused operators
    refusals.py     the dtypes and memory formats that raise
    autocast.py     the autocast lists
    packages.py     `torch.npu`, `torch_npu` and `mx_driving`

Each difference names its source. `*.cpp` and `*.yaml` are in Ascend/op-plugin 517f2e7d (`X.cpp` is short for
op_plugin/ops/opapi/XKernelNpuOpApi.cpp or a name close to it), `torch_npu/...` is in Ascend/pytorch 9e73e708a, and
`aclnn*.md` are CANN's pages in hicann/ops-nn and ops-math. "Unknown" marks what happens inside CANN, where we had to
choose.

Not simulated, though torch_npu has its own: RNNs, FFTs, `renorm`, `weight_norm`, private storage formats, and
TORCH_NPU_USE_COMPATIBLE_IMPL=1. Any other operator runs the CPU's kernel, and its result is made contiguous.
Unlike a card's, the tensor is a subclass, so autograd replays a view's operator after an in-place change to it.
"""

import nbpkg  # noqa: F401  # before torch

# isort: split
import torch._dynamo  # noqa: F401  # it inspects torch and asks CUDA questions, so it loads before either is patched

# isort: split
from tests.ascend.simulator import attention, autocast, cube, derivatives, fused, kernels  # noqa: F401

# isort: split
from tests.ascend.simulator import packages  # noqa: F401  # last, since it exports what the others define
from tests.ascend.simulator.card import card, generator, queue, synchronize
from tests.ascend.simulator.tensor import NpuTensor, run

__all__ = ["NpuTensor", "card", "generator", "queue", "run", "synchronize"]
