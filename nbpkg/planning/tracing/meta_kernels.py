"""Stubs of a card's fused kernels for the meta device. They save, allocate and access what the real ones do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nbpkg.planning.tracing.tracker import MetaTensorTracker
from nbpkg.planning.workload import Workload
from nbpkg.profiling.formulas import attention_flops


class _RowWise(torch.autograd.Function):
    """A kernel that reads its inputs once, and returns `width` values for each row of the first."""

    @staticmethod
    def forward(ctx: Any, tracker: MetaTensorTracker, width: int, saves: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs if saves else ())
        ctx.tracker, ctx.shapes = tracker, [each.shape if each.requires_grad else None for each in inputs]
        output = inputs[0].new_empty(*inputs[0].shape[:-1], width)
        tracker.count_kernel(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        gradients = [shape and gradient.new_empty(shape) for shape in ctx.shapes]
        ctx.tracker.count_kernel(
            gradient, *ctx.saved_tensors, *(each for each in gradients if each is not None)
        )
        return None, None, None, *gradients


class _FlashAttention(torch.autograd.Function):
    """Saves its inputs, its output, and `stats` float32 softmax statistics for each query."""

    @staticmethod
    def forward(ctx: Any, tracker: MetaTensorTracker, stats: int, *qkv: Tensor) -> Tensor:
        query, key, value = qkv
        batch, heads, length, _ = query.shape
        output = query.new_empty(length, batch, heads, value.shape[-1]).permute(1, 2, 0, 3)
        ctx.save_for_backward(*qkv, output, query.new_empty(batch, heads, length, stats, dtype=torch.float32))
        ctx.tracker = tracker
        tracker.count_kernel(attention_flops=attention_flops(query, key, value, backward=False))
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        query, key, value, *_rest = ctx.saved_tensors
        ctx.tracker.count_kernel(attention_flops=attention_flops(query, key, value, backward=True))
        return None, None, *map(torch.empty_like, (query, key, value))


class _InPlaceCrossEntropy(torch.autograd.Function):
    """Transformer Engine's loss, which overwrites the logits with their gradient."""

    @staticmethod
    def forward(ctx: Any, tracker: MetaTensorTracker, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        ctx.tracker = tracker
        tracker.count_kernel(logits, logits, logits)
        return logits.new_empty(logits.shape[:-1], dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        (logits,) = ctx.saved_tensors
        ctx.tracker.count_kernel(logits, logits)
        return None, logits


def meta_kernels(
    workload: Workload, tracker: MetaTensorTracker, on_cpu: bool
) -> dict[str, Callable[..., Any]]:
    """Returns the stubs for `model.replace_kernels`. With `on_cpu`, only those of attention and the loss."""
    on_ascend, row_wise = workload.kernels == "mindspeed", partial(_RowWise.apply, tracker)

    def attention(module: Any, *qkv: Tensor, scale: float) -> Tensor:
        output = _FlashAttention.apply(tracker, 16 if on_ascend else 1, *map(module.to_bhsd, qkv))
        return output.permute(2, 0, 1, 3)

    def rms_norm(module: nn.RMSNorm, hidden: Tensor) -> Tensor:
        if workload.fused_norm:
            return row_wise(hidden.shape[-1], True, hidden, module.weight)
        upcast = hidden.float()
        return (upcast * upcast.pow(2).mean(-1, keepdim=True).rsqrt()).type_as(hidden) * module.weight

    def glu(hidden: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
        hidden = hidden if bias is None else hidden + bias
        if workload.fused_activation:
            return row_wise(hidden.shape[-1] // 2, True, hidden)
        gate, values = hidden.chunk(2, -1)
        return functional.silu(gate) * values

    def dropout(hidden: Tensor, p: float = 0.5, *_: Any, **__: Any) -> Tensor:
        return torch.native_dropout(hidden, p, True)[0] if p else hidden

    def rotary(heads: Tensor, angles: Tensor, *_: Any, **__: Any) -> Tensor:
        width, head_size = angles.shape[-1], heads.shape[-1]
        if not on_ascend:  # Transformer Engine's saves no activation
            return row_wise(head_size, False, heads)
        # npu_rotary_mul saves its input and its tables. The mcore model copies both that input and the result.
        if workload.legacy and width == head_size:
            return row_wise(width, True, heads, angles.cos(), angles.sin())
        rotated, rest = heads.split([width, head_size - width], -1)
        tables = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        return torch.cat([row_wise(width, True, rotated.contiguous(), *tables), rest], -1)

    kernels: dict[str, Callable[..., Any]] = {"attention": attention}
    if not on_cpu:
        kernels |= {"rms_norm": rms_norm, "swiglu": glu, "geglu": glu, "dropout": dropout}
    if workload.fused_rotary and not on_cpu:
        kernels["rotary"] = rotary
    if workload.fused_loss:
        kernels["loss"] = lambda _, labels, logits: _InPlaceCrossEntropy.apply(tracker, logits)
    return kernels
