"""FLOP formulas for the operators of torch_npu and MindSpeed, and the C++ extensions of MindSpeed and Megatron."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nbpkg.profiling.formulas import (
    Formula,
    Integers,
    OpCall,
    Work,
    attention,
    integers,
    lengths,
    linear,
    packed_pairs,
    require,
    rnn,
    with_backward,
)

_BY_ROWS, _BY_INNER = 0, 2  # values of `group_type`: the dimension that the groups split
_CUMULATIVE, _SIZES = 0, 1  # values of `group_list_type`: what the list of groups holds


def _fusion_attention(op: OpCall) -> Work:
    """A layout names the dimensions: batch, sequence, N heads of width D, H for both, or T packed tokens."""
    query, key, layout = op.query, op.key, op.input_layout.upper()
    require(layout in ("BSH", "SBH", "BSND", "BNSD", "TND"), "the five known layouts")
    if layout == "TND":
        pairs = packed_pairs(op.actual_seq_qlen, op.actual_seq_kvlen)
    else:
        batch, sequence = layout.index("B"), layout.index("S")
        pairs = query.shape[batch] * query.shape[sequence] * key.shape[sequence]
    width = query.shape[-1] // op.head_num if "H" in layout else query.shape[-1]
    value_width = width * op.value.shape[-1] // key.shape[-1]
    if (rotary := getattr(op, "query_rope", None)) is not None:  # an extra part of each query and key
        width += width * rotary.numel() // query.numel()
    return attention(op, pairs * op.head_num, width, value_width)


def _group_sizes(groups: Integers, list_type: int | None) -> list[int]:
    require(list_type in (None, _CUMULATIVE, _SIZES), "cumulative or plain sizes")
    return integers(groups) if list_type == _SIZES else lengths(groups)


def _gmm(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    groups: Integers | None,
    group_type: int | None = _BY_ROWS,
    list_type: int | None = _CUMULATIVE,
) -> Work:
    """Counts a grouped matmul. Either list holds a tensor for each group, or one tensor for all of them."""
    dtype = inputs[0].dtype
    require(dtype == weights[0].dtype and dtype not in (torch.int32, torch.uint8), "unpacked values")
    if len(inputs) > 1 or groups is None:
        sizes = [each.numel() for each in inputs]
    else:
        unsplit = inputs[0].shape[0] if group_type == _BY_INNER else inputs[0].shape[-1]
        sizes = [size * unsplit for size in _group_sizes(groups, list_type)]
    if len(weights) == 1:
        return Work(2 * sum(sizes) * weights[0].shape[-1], dtype)
    return Work(sum(2 * size * weight.shape[-1] for size, weight in zip(sizes, weights, strict=True)), dtype)


def _grouped_matmul(op: OpCall) -> Work:
    require(getattr(op, "weight_dtype", None) is None, "unpacked values")
    return _gmm(op.x, op.weight, op.group_list, op.group_type, op.group_list_type)


def _grouped_matmul_add(op: OpCall) -> Work:
    require(op.transpose_x and not op.transpose_weight and op.group_type == _BY_INNER, "a weight gradient")
    return _gmm([op.x], [op.weight], op.group_list, list_type=getattr(op, "group_list_type", None))


FORMULAS: dict[str, Formula] = {
    "npu::npu_fusion_attention": _fusion_attention,
    "npu::npu_fusion_attention_v2": _fusion_attention,
    "npu::npu_fusion_attention_v3": _fusion_attention,
    "npu::npu_fusion_attention_grad": _fusion_attention,
    "npu::npu_fusion_attention_grad_v2": _fusion_attention,
    "npu::npu_fusion_attention_grad_v3": _fusion_attention,
    "npu::npu_grouped_matmul": _grouped_matmul,
    "npu::npu_grouped_matmul_add": _grouped_matmul_add,
    "mindspeed::npu_gmm": lambda op: _gmm([op.x], [op.weight], op.group_list, op.group_type),
    "mindspeed::npu_gmm_v2": lambda op: _gmm([op.x], [op.weight], op.group_list, op.group_type, _SIZES),
} | with_backward(
    {
        "npu::npu_linear": lambda op: linear(op.input, op.weight).times(2 if op.is_backward else 1),
        "npu::npu_lstm": lambda op: rnn(op, [op.weight]),
        "npu::npu_lstm_data": lambda op: rnn(op, [op.weight]),
        "npu::npu_lstm_cell": lambda op: rnn(op, [op.w_ih, op.w_hh]),
        "npu::npu_gru": lambda op: rnn(op, [op.weight_input, op.weight_hidden]),
        "npu::_lstm_npu": lambda op: rnn(op, op.params),
        "npu::_gru_npu": lambda op: rnn(op, op.params),
    }
)


def _weight_gradient(first: Tensor, second: Tensor, main_grad: Tensor) -> Work:
    """Counts the matmul of a layer's inputs and its output gradients, which is accumulated into `main_grad`."""
    require(first.shape[:-1] == second.shape[:-1], "the same tokens on both sides")
    return Work(2 * first.numel() * second.shape[-1], first.dtype)


def _gmm_input_gradient(grads: list[Tensor], weights: list[Tensor], groups: Integers, list_type: int) -> Work:
    rows = sum(_group_sizes(groups, list_type))
    return Work(2 * rows * weights[0].shape[-2] * weights[0].shape[-1], grads[0].dtype)


# The functions of C++ extensions have no schema, so these formulas take the same arguments as they do.
EXTENSION_FORMULAS: dict[str, Callable[..., Work]] = {
    "wgrad_gemm_accum_fp32": _weight_gradient,
    "wgrad_gemm_accum_fp16": _weight_gradient,
    "npu_matmul_add_fp32": _weight_gradient,
    "npu_gmm": lambda x, weight, bias, groups, split, kind: _gmm(x, weight, groups, split, kind),
    "npu_gmm_backward": lambda grad, x, w, groups, kind: _gmm(x, w, groups, _BY_ROWS, kind).times(2),
    "npu_gmm_backward_fusion": _gmm_input_gradient,
    "npu_groupmatmul_add_fp32": lambda x, grad, groups, main_grad: _gmm([x], [grad], groups),
}

# Any other operator of torch_npu or MindSpeed that has no formula is reported as uncounted.
FREE_OF_MATMULS = re.compile(
    r"""_?(npu_)?
      ( (add_|gemma_)?rms_norm | (add_)?layer_norm(_eval)? | layernorm | deep_norm | group_norm_(silu|swish)
      | batch_norm_(reduce|gather_stats_update) | dropout_add_layer_norm
      | rotary_mul | rotary_position_embedding | apply_rotary_pos_emb | interleave_rope | mrope
      | (clipped_)?swiglu | geglu | (fast_)?gelu | gelu_mul | silu | mish
      | dropout(_do_mask|_gen_mask|_with_byte_mask|_with_add_softmax)? | scaled_masked_softmax
      | cross_entropy_loss | softmax_cross_entropy_with_logits | binary_cross_entropy_with_logits
      | kl_div(_target)? | l1_loss | ring_attention_update
      | moe_token_(un)?permute(_with_routing_map)? | moe_(init|finalize)_routing | moe_gating_top_k(_softmax)?
      | moe_compute_expert_tokens
      | dtype_cast | format_cast | (unsafe_)?empty_with_format | get_npu_format | get_storage_size
      | copy_memory | change_data_ptr | view_copy | stride_copy | (confusion_)?transpose | reshape | broadcast
      | slice | indexing | pad | gather | scatter | scatter_nd_update | one_hot | min | max
      | repeat_interleave_backward_(int|tensor)
      | (alloc|get|clear)_float_status | silent_check | apply_adam(_w)? | reuse_data_ptr
      )(_backward|_grad)?(_v\d)?""",
    re.VERBOSE,
)
