"""A card's fused kernels, as far as a dry run needs them: what each keeps, allocates and moves."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from nbpkg.runtime.megatron.gpt import GPTModel  # isort: split

import torch
from megatron.core.transformer import attention, mlp, multi_latent_attention
from torch import Tensor
from torch.nn import functional

from nbpkg.planning.tracing.ledger import Ledger
from nbpkg.planning.workload import Workload
from nbpkg.profiling.formulas import attention_flops


def _charge(*moved: Tensor, attention_flops: int = 0) -> None:
    work = Ledger.current.current_pass
    work.operators += 1
    work.moved += sum(tensor.nbytes for tensor in moved)
    work.attention_flops += attention_flops


class _Pointwise(torch.autograd.Function):
    """A kernel that reads its inputs once, and gives `width` values for each row of the first."""

    @staticmethod
    def forward(ctx: Any, width: int, keeps_inputs: bool, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs if keeps_inputs else ())
        ctx.shapes = [each.shape if each.requires_grad else None for each in inputs]
        output = inputs[0].new_empty(*inputs[0].shape[:-1], width)
        _charge(*inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        gradients = [shape and gradient.new_empty(shape) for shape in ctx.shapes]
        _charge(gradient, *ctx.saved_tensors, *(each for each in gradients if each is not None))
        return None, None, *gradients


class _FlashAttention(torch.autograd.Function):
    """Keeps its inputs, its output, and `statistics` float32 values for each row."""

    @staticmethod
    def forward(ctx: Any, statistics: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, length, _ = query.shape
        output = query.new_empty(length, batch, heads, value.shape[-1]).permute(1, 2, 0, 3)
        of_rows = query.new_empty(batch, heads, length, statistics, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, of_rows)
        _charge(attention_flops=attention_flops(query, key, value, backward=False))
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        query, key, value, *_rest = ctx.saved_tensors
        _charge(attention_flops=attention_flops(query, key, value, backward=True))
        return None, *map(torch.empty_like, (query, key, value))


class _InPlaceLoss(torch.autograd.Function):
    """Transformer Engine's cross entropy, which turns the logits into their own gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        _charge(logits, logits, logits)
        return logits.new_empty(logits.shape[:-1], dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Tensor:  # type: ignore[override]
        (logits,) = ctx.saved_tensors
        _charge(logits, logits)
        return logits


def _fused_rms_norm(hidden: Tensor, shape: Sequence[int], weight: Tensor, *_: Any) -> Tensor:
    return _Pointwise.apply(hidden.shape[-1], True, hidden, weight)


def _plain_rms_norm(hidden: Tensor, shape: Sequence[int], weight: Tensor, *_: Any) -> Tensor:
    wide = hidden.float()
    return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).type_as(hidden) * weight


def _fused_dropout(hidden: Tensor, p: float = 0.5, *_: Any, **__: Any) -> Tensor:
    return torch.native_dropout(hidden, p, True)[0] if p else hidden


def _fused_gate(both: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    return _Pointwise.apply(both.shape[-1] // 2, True, both if bias is None else both + bias)


def _plain_gate(both: Tensor, bias: Tensor | None, *_: Any) -> Tensor:
    gate, values = (both if bias is None else both + bias).chunk(2, -1)
    return functional.silu(gate) * values


def _engines_rotary(heads: Tensor, *_: Any, **__: Any) -> Tensor:
    return _Pointwise.apply(heads.shape[-1], False, heads)


def _ascends_rotary(legacy: bool, heads: Tensor, angles: Tensor, *_: Any, **__: Any) -> Tensor:
    """npu_rotary_mul keeps its input and its tables. The newer model copies both that input and the result."""
    width = angles.shape[-1]
    if legacy and width == heads.shape[-1]:
        return _Pointwise.apply(width, True, heads, angles.cos(), angles.sin())
    turned, rest = heads.split([width, heads.shape[-1] - width], -1)
    tables = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([_Pointwise.apply(width, True, turned.contiguous(), *tables), rest], -1)


@contextmanager
def a_cards_kernels(workload: Workload, on_cpu: bool) -> Iterator[None]:
    """Replaces torch's and Megatron's functions in the whole process. With `on_cpu`, only attention."""
    on_ascend = workload.kernels == "mindspeed"
    statistics = 16 if on_ascend else 1

    def flash_attention(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        return _FlashAttention.apply(statistics, query, key, value)

    with ExitStack() as stack:

        def put(owner: Any, **functions: Any) -> None:
            stack.enter_context(mock.patch.multiple(owner, **functions))

        put(functional, scaled_dot_product_attention=flash_attention)
        if not on_cpu:
            norm = _fused_rms_norm if workload.fused_norm else _plain_rms_norm
            gate = _fused_gate if workload.fused_activation else _plain_gate
            put(functional, dropout=_fused_dropout, rms_norm=norm)
            put(mlp, bias_swiglu_impl=gate, bias_geglu_impl=gate)
        if workload.fused_rotary and not on_cpu:
            rotary = partial(_ascends_rotary, workload.legacy) if on_ascend else _engines_rotary
            put(attention, apply_rotary_pos_emb=rotary)
            put(multi_latent_attention, apply_rotary_pos_emb=rotary)
        if workload.fused_loss:
            put(GPTModel, compute_language_model_loss=lambda _, labels, logits: _InPlaceLoss.apply(logits))
        yield
