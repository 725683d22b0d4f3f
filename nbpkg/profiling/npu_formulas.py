"""The FLOPs of torch_npu's and MindSpeed's operators, and of the C++ extensions that Megatron and MindSpeed call."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace as Call
from typing import Any

import torch
from torch import Tensor

from nbpkg.profiling.formulas import (
    Formula,
    Work,
    attention,
    integers,
    lengths,
    linear,
    packed_pairs,
    recurrent,
    require,
)

Groups = Tensor | Sequence[int]
_BY_ROWS, _BY_INNER = 0, 2  # values of `group_type`: the dimension that the groups cut
_TOTALS, _SIZES = 0, 1  # values of `group_list_type`: what the list of groups holds


def _fusion_attention(call: Call, backward: bool) -> Work:
    """A layout names the dimensions: batch, sequence, N heads of width D, H for both, or T packed tokens."""
    query, key, layout = call.query, call.key, call.input_layout.upper()
    require(layout in ("BSH", "SBH", "BSND", "BNSD", "TND"), "the five known layouts")
    if layout == "TND":
        pairs = packed_pairs(call.actual_seq_qlen, call.actual_seq_kvlen)
    else:
        batch, sequence = layout.index("B"), layout.index("S")
        pairs = query.shape[batch] * query.shape[sequence] * key.shape[sequence]
    width = query.shape[-1] // call.head_num if "H" in layout else query.shape[-1]
    value_width = width * call.value.shape[-1] // key.shape[-1]
    if (rotary := getattr(call, "query_rope", None)) is not None:  # a further part of each query and key
        width += width * rotary.numel() // query.numel()
    return attention(pairs * call.head_num, width, value_width, query.dtype, backward)


def _group_sizes(groups: Groups, list_type: int | None) -> list[int]:
    require(list_type in (None, _TOTALS, _SIZES), "running totals or sizes")
    return integers(groups) if list_type == _SIZES else lengths(groups)


def _grouped(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    groups: Groups | None,
    group_type: int | None,
    list_type: int | None,
) -> Work:
    """Either list holds a tensor for each group, or one tensor for all of them."""
    dtype = inputs[0].dtype
    require(
        dtype == weights[0].dtype and dtype not in (torch.int32, torch.uint8), "values that are not packed"
    )
    if len(inputs) > 1 or groups is None:
        sizes = [each.numel() for each in inputs]
    else:
        uncut = inputs[0].shape[0] if group_type == _BY_INNER else inputs[0].shape[-1]
        sizes = [size * uncut for size in _group_sizes(groups, list_type)]
    if len(weights) == 1:
        return Work(2 * sum(sizes) * weights[0].shape[-1], dtype)
    return Work(sum(2 * size * weight.shape[-1] for size, weight in zip(sizes, weights, strict=True)), dtype)


def _grouped_matmul(call: Call) -> Work:
    require(getattr(call, "weight_dtype", None) is None, "values that are not packed")
    return _grouped(call.x, call.weight, call.group_list, call.group_type, call.group_list_type)


def _grouped_matmul_add(call: Call) -> Work:
    require(
        call.transpose_x and not call.transpose_weight and call.group_type == _BY_INNER, "a weight gradient"
    )
    return _grouped(
        [call.x], [call.weight], call.group_list, _BY_ROWS, getattr(call, "group_list_type", None)
    )


def _gmm(call: Call, list_type: int) -> Work:
    return _grouped([call.x], [call.weight], call.group_list, call.group_type, list_type)


FORMULAS: dict[str, Formula] = {
    "npu::npu_fusion_attention": partial(_fusion_attention, backward=False),
    "npu::npu_fusion_attention_v2": partial(_fusion_attention, backward=False),
    "npu::npu_fusion_attention_v3": partial(_fusion_attention, backward=False),
    "npu::npu_fusion_attention_grad": partial(_fusion_attention, backward=True),
    "npu::npu_fusion_attention_grad_v2": partial(_fusion_attention, backward=True),
    "npu::npu_fusion_attention_grad_v3": partial(_fusion_attention, backward=True),
    "npu::npu_grouped_matmul": _grouped_matmul,
    "npu::npu_grouped_matmul_add": _grouped_matmul_add,
    "npu::npu_linear": lambda call: linear(call.input, call.weight),
    "npu::npu_linear_backward": lambda call: linear(call.input, call.weight).times(2),
    "mindspeed::npu_gmm": partial(_gmm, list_type=_TOTALS),
    "mindspeed::npu_gmm_v2": partial(_gmm, list_type=_SIZES),
}


def _recurrent(call: Call, weights: tuple[str, ...], passes: int) -> Work:
    matrices = call.params if weights == ("params",) else [getattr(call, name) for name in weights]
    return recurrent(call.input, matrices).times(passes)


for _name, _weights in {
    "npu::npu_lstm": ("weight",),
    "npu::npu_lstm_data": ("weight",),
    "npu::npu_lstm_cell": ("w_ih", "w_hh"),
    "npu::npu_gru": ("weight_input", "weight_hidden"),
    "npu::_lstm_npu": ("params",),
    "npu::_gru_npu": ("params",),
}.items():
    FORMULAS[_name] = partial(_recurrent, weights=_weights, passes=1)
    FORMULAS[f"{_name}_backward"] = partial(_recurrent, weights=_weights, passes=2)


def _weight_gradient(first: Tensor, second: Tensor, total: Tensor) -> Work:
    """Adds the product of a layer's inputs and its output's gradients, summed over tokens, to `total`."""
    require(first.shape[:-1] == second.shape[:-1], "the same tokens on both sides")
    return Work(2 * first.numel() * second.shape[-1], first.dtype)


def _gmm_forward(
    inputs: Any, weights: Any, bias: Any, groups: Groups, group_type: int, list_type: int
) -> Work:
    return _grouped(inputs, weights, groups, group_type, list_type)


def _gmm_backward(gradients: Any, inputs: Any, weights: Any, groups: Groups, list_type: int) -> Work:
    return _grouped(inputs, weights, groups, _BY_ROWS, list_type).times(2)


def _gmm_input_gradient(gradients: Any, weights: Any, groups: Groups, list_type: int) -> Work:
    rows = sum(_group_sizes(groups, list_type))
    return Work(2 * rows * weights[0].shape[-2] * weights[0].shape[-1], gradients[0].dtype)


def _gmm_weight_gradient(inputs: Tensor, gradients: Tensor, groups: Groups, total: Tensor) -> Work:
    return _grouped([inputs], [gradients], groups, _BY_ROWS, _TOTALS)


# The functions of C++ extensions have no schema, so these formulas take the same arguments as they do.
EXTENSION_FORMULAS: dict[str, Callable[..., Work]] = {
    "wgrad_gemm_accum_fp32": _weight_gradient,
    "wgrad_gemm_accum_fp16": _weight_gradient,
    "npu_matmul_add_fp32": _weight_gradient,
    "npu_gmm": _gmm_forward,
    "npu_gmm_backward": _gmm_backward,
    "npu_gmm_backward_fusion": _gmm_input_gradient,
    "npu_groupmatmul_add_fp32": _gmm_weight_gradient,
}
