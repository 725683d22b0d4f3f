"""Classifies aten operators by how they round. One that is not listed here gets a conservative default."""

import math
from typing import Any

import torch
from torch import Tensor

from nbpkg.runtime.dispatch import base_name, tensors_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result does not depend on the values of any operand.
FACTORIES = _names("""
    empty empty_strided zeros ones full eye scalar_tensor empty_like zeros_like ones_like full_like new_empty
    new_zeros new_ones new_full new_empty_strided""")
# They only rearrange their operands' elements.
DATA_MOVEMENT = _names("""
    clone copy _to_copy cat stack repeat flip roll gather index _unsafe_index index_select embedding take
    scatter index_put _index_put_impl index_copy index_fill masked_fill masked_select masked_scatter fill zero
    where tril triu neg constant_pad_nd slice_scatter select_scatter slice_backward select_backward
    diagonal_backward diag_embed lift_fresh_copy""")
# They compare or select values, and round nothing.
_COMPARISONS = _names("""
    sort topk kthvalue median mode max min amax amin aminmax cummax cummin max_pool2d_with_indices abs sign relu
    threshold_backward maximum minimum fmax fmin clamp clamp_min clamp_max floor ceil trunc nan_to_num eq ne
    lt le gt ge isnan isinf argmax argmin any all nonzero searchsorted bucketize _unique2 unique_dim
    unique_consecutive _local_scalar_dense equal""")
EXACT = DATA_MOVEMENT | _COMPARISONS
SUMS = _names("""
    add sub sum cumsum scatter_add index_add embedding_dense_backward max_pool2d_with_indices_backward""")
ARITHMETIC = _names("add sub rsub mul div")
# They subtract a mean, and the cancellation shows only in their decompositions.
NORMALIZATIONS = _names("""
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward""")
_MATMULS = _names("mm bmm mv dot addmm baddbmm addmv")
# For reductions, the position of the `dim` argument.
_DIM_ARGUMENT = {
    "sum": 1,
    "mean": 1,
    "cumsum": 1,
    "_softmax": 1,
    "_safe_softmax": 1,
    "_log_softmax": 1,
    "_softmax_backward_data": 2,
    "_log_softmax_backward_data": 2,
}
_MAX_GUESSED_LENGTH = 2**16


def canonical_name(func: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Returns the name that a call is listed under. Some operators copy or add, depending on an argument."""
    name = base_name(func)
    if name in ("index_put", "_index_put_impl") and len(args) > 3 and args[3]:
        return "index_add"
    if name in ("scatter", "scatter_reduce"):
        reduction = args[4] if len(args) > 4 else kwargs.get("reduce")
        listed = {None: "scatter", "sum": "scatter_add", "amax": "amax", "amin": "amin"}
        return listed.get(reduction, "scatter_reduce")
    if name == "div" and kwargs.get("rounding_mode"):
        return "floor_divide"
    if name == "abs" and args[0].is_complex():
        return "hypot"
    return name


def is_pointwise(func: Any, name: str) -> bool:
    """Returns whether an operator is a single step on each element. Floor division is two."""
    return name in ARITHMETIC or (torch.Tag.pointwise in func.tags and name != "floor_divide")


def may_take_half_inputs(name: str, operands: list[Tensor]) -> bool:
    """Returns whether a correct kernel may round float32 intermediates to half precision before this operator.

    Matrix units take half-precision operands, and attention's backward starts from the stored output.
    """
    return name == "_softmax_backward_data" or (name in _MATMULS and operands[-2].shape[-1] > 1)


def largest_coordinate(name: str, args: Any) -> int:
    """Returns the largest coordinate that a resampling operator computes in float32, or 0 for any other."""
    if "upsample" not in name and "grid_sampler" not in name:
        return 0
    sizes = [each.shape for each in tensors_in(args)] + [each for each in args if isinstance(each, list)]
    return max(length for size in sizes for length in size[2 - args[0].ndim :])


def reduction_length(name: str, args: Any, operands: list[Tensor]) -> int:
    """Returns how many terms an operator may sum for one element, or an overestimate if that is unknown."""
    if name in _MATMULS:
        return operands[-2].shape[-1]
    first = operands[0]
    if name in _DIM_ARGUMENT and first.ndim:
        dims = args[_DIM_ARGUMENT[name]] if len(args) > _DIM_ARGUMENT[name] else None
        dims = [dims] if isinstance(dims, int) else dims or range(first.ndim)
        return math.prod(first.shape[dim] for dim in dims)
    if "scaled_dot_product" in name:
        return max(length for each in operands for length in each.shape)
    return min(max(each.numel() for each in operands), _MAX_GUESSED_LENGTH)
