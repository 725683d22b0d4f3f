"""FLOP formulas for torch's matmuls, convolutions, attention and RNNs, at 2 FLOPs for a multiply-add.

A formula raises where it cannot be certain, and the operator is then reported as uncounted.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import Tensor

from nbpkg.runtime.private import FakeTensor, without_modes


@dataclass(frozen=True)
class Work:
    """The FLOPs of one call, the dtype of its operands, and how many of those FLOPs recompute the forward pass."""

    flops: int
    dtype: torch.dtype
    recomputed: int = 0

    def times(self, count: int) -> "Work":
        return Work(self.flops * count, self.dtype, self.recomputed * count)


OpCall = SimpleNamespace  # a call's arguments by their names in the schema, its `result`, and `is_backward`
Formula = Callable[[OpCall], Work]
Integers = Tensor | Sequence[int]


def require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"The formula holds only for {what}.")


def integers(values: Integers) -> list[int]:
    """Reads offsets or lengths from any device, unseen by dispatch modes."""
    with without_modes():
        return values.cpu().tolist() if isinstance(values, Tensor) else list(values)


def lengths(ends: Integers) -> list[int]:
    """Converts cumulative lengths to lengths. Zeros that pad the list become lengths of zero."""
    return [max(end - start, 0) for start, end in pairwise([0, *integers(ends)])]


def _matmul(left: Tensor, right: Tensor) -> Work:
    """Counts `left @ right`, for vectors, matrices and batches that broadcast."""
    if right.ndim <= 2:
        columns = right.shape[1] if right.ndim == 2 else 1
        return Work(2 * left.numel() * columns, left.dtype)
    batch = math.prod(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    return Work(2 * batch * math.prod(left.shape[-2:]) * right.shape[-1], left.dtype)


def linear(features: Tensor, *weights: Tensor) -> Work:
    """Counts the matmul of every token with each of the weights."""
    tokens = math.prod(features.shape[:-1])
    return Work(2 * tokens * sum(weight.numel() for weight in weights), features.dtype)


def rnn(op: OpCall, weights: Sequence[Tensor]) -> Work:
    """Each token is multiplied once by each weight matrix, in any cell, layer or direction. Biases are vectors."""
    return linear(op.input, *(each for each in weights if each.ndim == 2)).times(2 if op.is_backward else 1)


def _cudnn_rnn(op: OpCall) -> Work:
    """Backward always computes the gradients of inputs and states, and those of the weights on request."""
    return rnn(OpCall(input=op.input, is_backward=op.is_backward and op.output_mask[3]), op.weight)


def _grouped_mm(left: Tensor, right: Tensor, offsets: Tensor) -> Work:
    """Offsets split one dimension into groups. Anything beyond the last offset is never multiplied."""
    if left.ndim == right.ndim == 3:
        return _matmul(left, right)
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    if isinstance(offsets, FakeTensor):
        pass  # every row is taken to be in a group
    elif right.ndim == 3:
        rows = sum(lengths(offsets))
    elif left.ndim == 3:
        columns = sum(lengths(offsets))
    else:
        inner = sum(lengths(offsets))
    return Work(2 * rows * inner * columns, left.dtype)


def _grouped_mm_fallback(op: OpCall) -> Work:
    """The experts of transformers use this where torch has no grouped matmul for the device."""
    return _grouped_mm(op.input, op.weight, op.offs).times(2 if op.is_backward else 1)


def _scaled_mm_v2(op: OpCall) -> Work:
    require(not op.contraction_dim, "the usual contraction")
    return _grouped_mm(op.self, op.mat2, op.offs) if hasattr(op, "offs") else _matmul(op.self, op.mat2)


def _trilinear(op: OpCall) -> Work:
    """The kernel multiplies the first two operands, then the third, for one index of `unroll_dim` at a time.

    Each of those two steps is a matmul if it sums over some other dimension, and elementwise if not.
    """
    every = range(op.i1.ndim + len(op.expand1))
    first, second, third = (
        dict(zip([dim for dim in every if dim not in absent], operand.shape, strict=True))
        for operand, absent in [(op.i1, op.expand1), (op.i2, op.expand2), (op.i3, op.expand3)]
    )
    require(all(dim in every for dim in op.sumdim), "dimensions that are not negative")
    summed = set(op.sumdim) - {op.unroll_dim}
    early, late = summed - set(third), summed & set(third)
    pair = first | second
    triple = {dim: size for dim, size in pair.items() if dim not in early} | third
    steps = [(early, pair), (late, triple)]
    return Work(sum(2 * math.prod(sizes.values()) for sums, sizes in steps if sums), op.i1.dtype)


def _convolution(op: OpCall) -> Work:
    """Each element of the output, or of the input if transposed, costs one filter. Padding counts as data."""
    output, passes = (op.grad_output, sum(op.output_mask[:2])) if op.is_backward else (op.result, 1)
    elements = op.input.numel() if op.transposed else output.numel()
    return Work(2 * elements * math.prod(op.weight.shape[1:]) * passes, op.input.dtype)


def attention(op: OpCall, pairs: int, key_width: int, value_width: int) -> Work:
    """Counts attention over this many query-key pairs, summed over heads. A mask does not lower the count.

    Forward has two matmuls. Backward has two for each of those, and recomputes the scores.
    """
    scores, mixing = 2 * pairs * key_width, 2 * pairs * value_width
    if op.is_backward:
        return Work(3 * scores + 2 * mixing, op.query.dtype, recomputed=scores)
    return Work(scores + mixing, op.query.dtype)


def packed_pairs(query_ends: Integers, key_ends: Integers) -> int:
    """Returns the query-key pairs of one head, for packed sequences that each attend only to themselves."""
    return sum(queries * keys for queries, keys in zip(lengths(query_ends), lengths(key_ends), strict=True))


def attention_flops(query: Tensor, key: Tensor, value: Tensor, backward: bool) -> int:
    """Returns the FLOPs of fused attention on tensors laid out as (batch, heads, sequence, width)."""
    return _heads_first(OpCall(query=query, key=key, value=value, is_backward=backward)).flops


def _heads_first(op: OpCall) -> Work:
    pairs = math.prod(op.query.shape[:-1]) * op.key.shape[-2]
    return attention(op, pairs, op.query.shape[-1], op.value.shape[-1])


def _sequence_first(op: OpCall) -> Work:
    """Tensors are (batch, sequence, heads, width), or packed as (tokens, heads, width) with offsets."""
    given = {name for name, value in vars(op).items() if value is not None}
    require(not given & {"seqused_k", "seqlen_k", "block_table"}, "keys that are all in use")
    if "cum_seq_q" in given:
        pairs = packed_pairs(op.cum_seq_q, op.cum_seq_k)
    elif "cu_seqlens_q" in given:
        pairs = packed_pairs(op.cu_seqlens_q, op.cu_seqlens_k)
    else:
        require(op.query.ndim == 4, "four dimensions")
        pairs = op.query.shape[0] * op.query.shape[1] * op.key.shape[1]
    return attention(op, pairs * op.query.shape[-2], op.query.shape[-1], op.value.shape[-1])


def _cudnn_attention(op: OpCall) -> Work:
    is_packed = op.query.ndim == 3
    return _sequence_first(op) if is_packed else _heads_first(op)


def with_backward(formulas: dict[str, Formula]) -> dict[str, Formula]:
    """Registers each formula for its operator's backward too: `x_backward`, for `x` or `x_forward`."""
    return formulas | {f"{name.removesuffix('_forward')}_backward": each for name, each in formulas.items()}


# An operator's in-place and `out=` forms share its formula.
FORMULAS: dict[str, Formula] = {
    "aten::mm": lambda op: _matmul(op.self, op.mat2),
    "aten::bmm": lambda op: _matmul(op.self, op.mat2),
    "aten::mv": lambda op: _matmul(op.self, op.vec),
    "aten::dot": lambda op: _matmul(op.self, op.tensor),
    "aten::vdot": lambda op: _matmul(op.self, op.other),
    "aten::addmm": lambda op: _matmul(op.mat1, op.mat2),
    "aten::_addmm_activation": lambda op: _matmul(op.mat1, op.mat2),
    "aten::addmv": lambda op: _matmul(op.mat, op.vec),
    "aten::addbmm": lambda op: _matmul(op.batch1, op.batch2),
    "aten::baddbmm": lambda op: _matmul(op.batch1, op.batch2),
    "aten::_int_mm": lambda op: _matmul(op.self, op.mat2),
    "aten::_scaled_mm": lambda op: _matmul(op.self, op.mat2),
    "aten::_scaled_mm_v2": _scaled_mm_v2,
    "aten::_grouped_mm": lambda op: _grouped_mm(op.self, op.mat2, op.offs),
    "aten::_scaled_grouped_mm": lambda op: _grouped_mm(op.self, op.mat2, op.offs),
    "aten::_scaled_grouped_mm_v2": _scaled_mm_v2,
    "aten::_trilinear": _trilinear,
    # Some devices run these whole, where others decompose them into `mm` and `bmm`.
    "aten::matmul": lambda op: _matmul(op.self, op.other),
    "aten::matmul_backward": lambda op: _matmul(op.self, op.other).times(sum(op.mask)),
    "aten::linear": lambda op: linear(op.input, op.weight),
    "aten::linear_backward": lambda op: linear(op.self, op.weight).times(sum(op.output_mask[:2])),
    "aten::_convolution": _convolution,
    "aten::convolution_overrideable": _convolution,
    "aten::convolution_backward_overrideable": _convolution,
    # The other two weights of an mkldnn layer are its biases, or zero matrices if it has none.
    "aten::mkldnn_rnn_layer": lambda op: rnn(op, [op.weight0, op.weight1]),
    "aten::mkldnn_rnn_layer_backward": lambda op: rnn(op, [op.weight1, op.weight2]),
} | with_backward(
    {
        "aten::convolution": _convolution,
        "aten::_scaled_dot_product_flash_attention": _heads_first,
        "aten::_scaled_dot_product_flash_attention_for_cpu": _heads_first,
        "aten::_scaled_dot_product_efficient_attention": _heads_first,
        "aten::_scaled_dot_product_cudnn_attention": _heads_first,
        "aten::_scaled_dot_product_fused_attention_overrideable": _heads_first,
        "aten::_flash_attention_forward": _sequence_first,
        "aten::_efficient_attention_forward": _sequence_first,
        "aten::_cudnn_attention_forward": _cudnn_attention,
        "aten::_cudnn_rnn": _cudnn_rnn,
        "aten::miopen_rnn": _cudnn_rnn,
        "transformers::grouped_mm_fallback": _grouped_mm_fallback,
    }
)

# aten is a closed set. Only operators whose names match the first and not the second may need a formula.
MAY_MULTIPLY = re.compile(
    r"""mm(_|$) | matmul | mv$ | dot | einsum | ^inner$ | linear | conv(?!ert) | attention | transformer
      | rnn | lstm | gru | [cp]dist | euclidean_dist | affine_grid | ^cov$ | corrcoef
      | linalg | matrix_(exp|power) | cholesky | (?<!re)solve | inverse | svd | (?<!s)qr | det$
      | ^_?lu_ | nuclear_norm""",
    re.VERBOSE,
)
FALSE_MATCHES = re.compile(
    r"""upsample | _thnn_(fused|differentiable)_ | flatten_weight | reorder_conv | slice_inverse | lu_unpack
      | linalg_(vector_norm|_powsum|cross|check_errors|diagonal)""",
    re.VERBOSE,
)
