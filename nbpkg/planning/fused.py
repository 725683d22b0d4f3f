"""Makes a GPT call torch_npu's fused operators, as it does under MindSpeed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.kernels.ops import rms_norm, swiglu
from nbpkg.kernels.ops.common import vendor_module
from nbpkg.planning.tracing.model import replace_kernels
from nbpkg.planning.workload import Workload

_LEFT_UP_CAUSAL = 2  # torch_npu's `sparse_mode`
_MASK_SIZE = 2048  # in that mode, one causal mask of this size serves for any sequence length
_OPERATORS = {
    "rms_norm": "npu_rms_norm",
    "swiglu": "npu_swiglu",
    "rotary": "npu_rotary_mul",
    "attention": "npu_fusion_attention",
}


@contextmanager
def fused_operators(gpt: nn.Module, workload: Workload, device: torch.device) -> Iterator[list[str]]:
    """Makes `gpt` call the fused operators that `workload` asks for, if `device` is an NPU. Yields their names."""
    kernels = _npu_kernels(workload, device) if device.type == "npu" else {}
    with replace_kernels(gpt, kernels):
        yield [_OPERATORS[name] for name in kernels]


def _npu_kernels(workload: Workload, device: torch.device) -> dict[str, Callable[..., Any]]:
    kernels: dict[str, Callable[..., Any]] = {}
    if workload.fused_norm and workload.rms_norm:
        kernels["rms_norm"] = lambda norm, x: rms_norm.torch_npu(x, norm.weight, norm.eps)
    if workload.fused_activation and workload.gated and not workload.gelu:
        kernels["swiglu"] = lambda x, bias, *_: swiglu.torch_npu(x if bias is None else x + bias)
    if workload.fused_rotary and not workload.learned_positions:
        kernels["rotary"] = _rotary
    if workload.flash:
        mask = torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool, device=device).triu(1)
        kernels["attention"] = partial(_attention, mask)
    return kernels


def _rotary(heads: Tensor, angles: Tensor, config: Any, mscale: float = 1.0, **_: Any) -> Tensor:
    """Rotates the leading channels of `heads`, which is (sequence, batch, heads, channels)."""
    width = angles.shape[-1]
    rotated, rest = heads[..., :width], heads[..., width:]
    if config.multi_latent_attention:  # it interleaves the pairs of channels
        rotated = torch.cat([rotated[..., 0::2], rotated[..., 1::2]], -1)
    cos, sin = ((each * mscale).to(heads.dtype) for each in (angles.cos(), angles.sin()))
    module = vendor_module("torch_npu", heads, {})
    return torch.cat([module.npu_rotary_mul(rotated.contiguous(), cos, sin), rest], -1)


def _attention(mask: Tensor, core: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    heads = query.shape[2]
    query, key, value = (each.flatten(2) for each in (query, key, value))
    module = vendor_module("torch_npu", query, {})
    output = module.npu_fusion_attention(
        query,
        key,
        value,
        heads,
        "SBH",
        atten_mask=mask,
        scale=scale,
        keep_prob=1 - core.dropout,
        sparse_mode=_LEFT_UP_CAUSAL,
    )[0]
    return output.unflatten(2, (heads, -1))
