"""The FLOPs of torch's own operators: matrix products, convolutions and attention, at 2 for a multiply-add.

A formula reads a call's arguments by their names in the operator's schema, and its result as `result`. It raises
where it cannot be certain.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import SimpleNamespace as Call

import torch
from torch import Tensor

from nbpkg.runtime.private import without_modes


@dataclass(frozen=True)
class Work:
    """The FLOPs of one call, the dtype of its operands, and how many of those FLOPs repeat the forward pass."""

    flops: int
    dtype: torch.dtype
    repeated: int = 0

    def times(self, count: int) -> "Work":
        return Work(self.flops * count, self.dtype, self.repeated * count)


Formula = Callable[[Call], Work]


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"The formula holds only for {what}.")


def integers(values: Tensor | Sequence[int]) -> list[int]:
    """Reads offsets or lengths from wherever they lie, out of the sight of every dispatch mode."""
    if not isinstance(values, Tensor):
        return list(values)
    with without_modes():
        return values.cpu().tolist()


def lengths(ends: Tensor | Sequence[int]) -> list[int]:
    """Turns running totals into lengths. Zeros that pad the totals become lengths of zero."""
    return [max(end - start, 0) for start, end in pairwise([0, *integers(ends)])]


def product(left: Tensor, right: Tensor) -> Work:
    """The work of `left @ right`, for vectors, matrices and batches that broadcast."""
    if right.ndim <= 2:
        columns = right.shape[1] if right.ndim == 2 else 1
        return Work(2 * left.numel() * columns, left.dtype)
    batch = math.prod(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    return Work(2 * batch * math.prod(left.shape[-2:]) * right.shape[-1], left.dtype)


def linear(features: Tensor, weight: Tensor) -> Work:
    return Work(2 * math.prod(features.shape[:-1]) * weight.numel(), features.dtype)


def _grouped(left: Tensor, right: Tensor, offsets: Tensor) -> Work:
    """Offsets cut one dimension into groups, and what lies beyond the last offset is never multiplied."""
    if left.ndim == right.ndim == 3:
        return product(left, right)
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    used = sum(lengths(offsets))
    if right.ndim == 3:
        rows = used
    elif left.ndim == 3:
        columns = used
    else:
        inner = used
    return Work(2 * rows * inner * columns, left.dtype)


def _grouped_fallback(call: Call) -> Work:
    return _grouped(call.input, call.weight, call.offs)


def _scaled_v2(call: Call) -> Work:
    require(not call.contraction_dim, "the usual contraction")
    return (
        _grouped(call.self, call.mat2, call.offs) if hasattr(call, "offs") else product(call.self, call.mat2)
    )


def _trilinear(call: Call) -> Work:
    """The kernel multiplies the first two operands, then the third, for one index of `unroll_dim` at a time.

    Each of those two steps is a matrix product if it sums over some other dimension, and elementwise if not.
    """
    every = range(call.i1.ndim + len(call.expand1))
    first, second, third = (
        dict(zip([dim for dim in every if dim not in absent], operand.shape, strict=True))
        for operand, absent in [(call.i1, call.expand1), (call.i2, call.expand2), (call.i3, call.expand3)]
    )
    require(all(dim in every for dim in call.sumdim), "dimensions counted from the front")
    summed = set(call.sumdim) - {call.unroll_dim}
    early, late = summed - set(third), summed & set(third)
    pair = first | second
    triple = {dim: size for dim, size in pair.items() if dim not in early} | third
    steps = [(early, pair), (late, triple)]
    return Work(sum(2 * math.prod(sizes.values()) for sums, sizes in steps if sums), call.i1.dtype)


def _convolution(call: Call, output: Tensor) -> Work:
    """Each element of the output, or of the input if transposed, meets one filter. Padding counts as data."""
    elements = call.input.numel() if call.transposed else output.numel()
    return Work(2 * elements * math.prod(call.weight.shape[1:]), call.input.dtype)


def _convolution_forward(call: Call) -> Work:
    return _convolution(call, call.result)


def _convolution_backward(call: Call) -> Work:
    return _convolution(call, call.grad_output).times(sum(call.output_mask[:2]))


def attention(pairs: int, key_width: int, value_width: int, dtype: torch.dtype, backward: bool) -> Work:
    """Attention over this many pairs of a query and a key, in all heads together. Masks save nothing.

    Forward has two products. Backward has two for each of those, and computes the scores again.
    """
    scores, mixing = 2 * pairs * key_width, 2 * pairs * value_width
    if backward:
        return Work(3 * scores + 2 * mixing, dtype, repeated=scores)
    return Work(scores + mixing, dtype)


def packed_pairs(query_ends: Tensor | Sequence[int], key_ends: Tensor | Sequence[int]) -> int:
    """The pairs of a query and a key in one head, where sequences lie end to end and each attends to itself."""
    return sum(queries * keys for queries, keys in zip(lengths(query_ends), lengths(key_ends), strict=True))


def attention_flops(query: Tensor, key: Tensor, value: Tensor, backward: bool) -> int:
    """The FLOPs of fused attention on tensors laid out as (batch, heads, sequence, width)."""
    return _heads_first(Call(query=query, key=key, value=value), backward).flops


def _heads_first(call: Call, backward: bool) -> Work:
    query = call.query
    pairs = math.prod(query.shape[:-1]) * call.key.shape[-2]
    return attention(pairs, query.shape[-1], call.value.shape[-1], query.dtype, backward)


def _sequence_first(call: Call, backward: bool) -> Work:
    """Tensors are (batch, sequence, heads, width), or packed as (tokens, heads, width) with offsets."""
    given = {name: value for name, value in vars(call).items() if value is not None}
    require(not given.keys() & {"seqused_k", "seqlen_k", "block_table"}, "keys that are all in use")
    query = call.query
    if "cum_seq_q" in given:
        pairs = packed_pairs(call.cum_seq_q, call.cum_seq_k)
    elif "cu_seqlens_q" in given:
        pairs = packed_pairs(call.cu_seqlens_q, call.cu_seqlens_k)
    else:
        require(query.ndim == 4, "four dimensions")
        pairs = query.shape[0] * query.shape[1] * call.key.shape[1]
    return attention(pairs * query.shape[-2], query.shape[-1], call.value.shape[-1], query.dtype, backward)


def _cudnn_attention(call: Call, backward: bool) -> Work:
    is_packed = call.query.ndim == 3
    return _sequence_first(call, backward) if is_packed else _heads_first(call, backward)


def recurrent(sequence: Tensor, weights: Sequence[Tensor]) -> Work:
    """Every token meets every weight matrix once, whatever the cell, layer or direction. Biases are vectors."""
    tokens = math.prod(sequence.shape[:-1])
    return Work(2 * tokens * sum(weight.numel() for weight in weights if weight.ndim == 2), sequence.dtype)


def _cudnn_rnn_backward(call: Call) -> Work:
    """The gradients of the inputs and states are always computed, and those of the weights on request."""
    return recurrent(call.input, call.weight).times(2 if call.output_mask[3] else 1)


# An operator's in-place and `out=` forms share its formula.
FORMULAS: dict[str, Formula] = {
    "aten::mm": lambda call: product(call.self, call.mat2),
    "aten::bmm": lambda call: product(call.self, call.mat2),
    "aten::mv": lambda call: product(call.self, call.vec),
    "aten::dot": lambda call: product(call.self, call.tensor),
    "aten::vdot": lambda call: product(call.self, call.other),
    "aten::addmm": lambda call: product(call.mat1, call.mat2),
    "aten::_addmm_activation": lambda call: product(call.mat1, call.mat2),
    "aten::addmv": lambda call: product(call.mat, call.vec),
    "aten::addbmm": lambda call: product(call.batch1, call.batch2),
    "aten::baddbmm": lambda call: product(call.batch1, call.batch2),
    "aten::_int_mm": lambda call: product(call.self, call.mat2),
    "aten::_scaled_mm": lambda call: product(call.self, call.mat2),
    "aten::_scaled_mm_v2": _scaled_v2,
    "aten::_grouped_mm": lambda call: _grouped(call.self, call.mat2, call.offs),
    "aten::_scaled_grouped_mm": lambda call: _grouped(call.self, call.mat2, call.offs),
    "aten::_scaled_grouped_mm_v2": _scaled_v2,
    "aten::_trilinear": _trilinear,
    # Some devices run these whole, where others break them into `mm` and `bmm`.
    "aten::matmul": lambda call: product(call.self, call.other),
    "aten::matmul_backward": lambda call: product(call.self, call.other).times(sum(call.mask)),
    "aten::linear": lambda call: linear(call.input, call.weight),
    "aten::linear_backward": lambda call: linear(call.self, call.weight).times(sum(call.output_mask[:2])),
    "aten::convolution": _convolution_forward,
    "aten::_convolution": _convolution_forward,
    "aten::convolution_overrideable": _convolution_forward,
    "aten::convolution_backward": _convolution_backward,
    "aten::convolution_backward_overrideable": _convolution_backward,
    "aten::_flash_attention_forward": partial(_sequence_first, backward=False),
    "aten::_flash_attention_backward": partial(_sequence_first, backward=True),
    "aten::_efficient_attention_forward": partial(_sequence_first, backward=False),
    "aten::_efficient_attention_backward": partial(_sequence_first, backward=True),
    "aten::_cudnn_attention_forward": partial(_cudnn_attention, backward=False),
    "aten::_cudnn_attention_backward": partial(_cudnn_attention, backward=True),
    # The other two weights of an mkldnn layer are its biases, or matrices of zeros that stand in for them.
    "aten::mkldnn_rnn_layer": lambda call: recurrent(call.input, [call.weight0, call.weight1]),
    "aten::mkldnn_rnn_layer_backward": lambda call: recurrent(call.input, [call.weight1, call.weight2]).times(
        2
    ),
    "aten::_cudnn_rnn": lambda call: recurrent(call.input, call.weight),
    "aten::_cudnn_rnn_backward": _cudnn_rnn_backward,
    "aten::miopen_rnn": lambda call: recurrent(call.input, call.weight),
    "aten::miopen_rnn_backward": _cudnn_rnn_backward,
    # The experts of transformers use these where torch has no grouped product for the device.
    "transformers::grouped_mm_fallback": _grouped_fallback,
    "transformers::grouped_mm_fallback_backward": lambda call: _grouped_fallback(call).times(2),
}
for _kernel in (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
):
    FORMULAS[f"aten::_scaled_dot_product_{_kernel}"] = partial(_heads_first, backward=False)
    FORMULAS[f"aten::_scaled_dot_product_{_kernel}_backward"] = partial(_heads_first, backward=True)
