"""torch_npu's fused operators, put into a GPT in the places where MindSpeed puts them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from nbpkg.runtime.megatron.gpt import GPTModel  # isort: split

import torch
from megatron.core.transformer import attention, mlp, multi_latent_attention
from torch import Tensor, nn
from torch.nn import functional

from nbpkg.kernels.ops import rms_norm, swiglu
from nbpkg.kernels.ops.contract import vendors_package
from nbpkg.planning.workload import Workload

_LEFT_UP_CAUSAL = 2  # torch_npu's `sparse_mode`
_CAUSAL_TILE = 2048  # in that mode, a triangle of this size stands for a mask of any


@contextmanager
def fused_operators(gpt: GPTModel, workload: Workload, device: torch.device) -> Iterator[list[str]]:
    """Has `gpt` call the fused operators that `workload` asks for, if `device` is an NPU. Yields their names."""
    swaps = _swaps(gpt, workload, device) if device.type == "npu" else {}
    with ExitStack() as stack:
        for places in swaps.values():
            for owner, name, replacement in places:
                stack.enter_context(mock.patch.object(owner, name, replacement))
        yield list(swaps)


def _swaps(gpt: GPTModel, workload: Workload, device: torch.device) -> dict[str, list[tuple[Any, str, Any]]]:
    """Returns, for each operator, the attributes to replace: their owner, their name and what to put there."""
    swaps: dict[str, list[tuple[Any, str, Any]]] = {}
    if workload.fused_norm and workload.rms_norm:
        norms = [module for module in gpt.modules() if isinstance(module, nn.RMSNorm)]
        swaps["npu_rms_norm"] = [(norm, "forward", partial(_rms_norm, norm)) for norm in norms]
    if workload.fused_activation and workload.gated and not workload.gelu:
        swaps["npu_swiglu"] = [(mlp, "bias_swiglu_impl", _swiglu)]
    if workload.fused_rotary and not workload.learned_positions:
        callers = [attention, multi_latent_attention]
        swaps["npu_rotary_mul"] = [(caller, "apply_rotary_pos_emb", _rotary) for caller in callers]
    if workload.flash:
        mask = torch.ones(_CAUSAL_TILE, _CAUSAL_TILE, dtype=torch.bool, device=device).triu(1)
        attend = partial(_attention, workload, mask)
        cores = [layer.self_attention.core_attention for layer in gpt.decoder.layers]
        swaps["npu_fusion_attention"] = [(core, "forward", attend) for core in cores]
    return swaps


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    return rms_norm.torch_npu(x, norm.weight, norm.eps)


def _swiglu(x: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    return swiglu.torch_npu(x if bias is None else x + bias)


def _rotary(heads: Tensor, angles: Tensor, config: Any, mscale: float = 1.0, **_: Any) -> Tensor:
    """Turns the leading channels of `heads`, which is (tokens, batch, heads, channels)."""
    width = angles.shape[-1]
    turned, rest = heads[..., :width], heads[..., width:]
    if config.multi_latent_attention:  # whose pairs are neighbours
        turned = torch.cat([turned[..., 0::2], turned[..., 1::2]], -1)
    cos, sin = ((each * mscale).to(heads.dtype) for each in (angles.cos(), angles.sin()))
    module = vendors_package("torch_npu", heads, {})
    return torch.cat([module.npu_rotary_mul(turned.contiguous(), cos, sin), rest], -1)


def _attention(
    workload: Workload, mask: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> Tensor:
    """Returns (tokens, batch, heads × channels), from inputs that are (tokens, batch, heads, channels)."""
    heads, width = query.shape[2], value.shape[3]
    scale = query.shape[3] ** -0.5
    query, key, value = (_padded(each, workload.padded_head).flatten(2) for each in (query, key, value))
    module = vendors_package("torch_npu", query, {})
    output = module.npu_fusion_attention(
        query,
        key,
        value,
        heads,
        "SBH",
        atten_mask=mask,
        scale=scale,
        keep_prob=1 - workload.attention_dropout,
        sparse_mode=_LEFT_UP_CAUSAL,
    )[0]
    if workload.padded_head > width:
        output = output.unflatten(2, (heads, -1))[..., :width].flatten(2)
    return output


def _padded(heads: Tensor, width: int) -> Tensor:
    return functional.pad(heads, (0, width - heads.shape[-1])) if width > heads.shape[-1] else heads
