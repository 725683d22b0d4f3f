"""What the pass rule knows of torch's operations. One that is named nowhere here is judged all the same."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their results do not depend on the values of any operand.
FRESH = _names("""
    empty empty_strided zeros ones full eye scalar_tensor empty_like zeros_like ones_like full_like new_empty
    new_zeros new_ones new_full new_empty_strided""")
# They put their operands' elements in other places.
MOVES = _names("""
    clone copy _to_copy cat stack repeat flip roll gather index _unsafe_index index_select embedding take
    scatter index_put _index_put_impl index_copy index_fill masked_fill masked_select masked_scatter fill zero
    where tril triu neg constant_pad_nd slice_scatter select_scatter slice_backward select_backward
    diagonal_backward diag_embed lift_fresh_copy""")
# They choose by comparing values, and round nothing.
CHOICES = _names("""
    sort topk kthvalue median mode max min amax amin aminmax cummax cummin max_pool2d_with_indices abs sign relu
    threshold_backward maximum minimum fmax fmin clamp clamp_min clamp_max floor ceil trunc nan_to_num eq ne
    lt le gt ge isnan isinf argmax argmin any all nonzero searchsorted bucketize _unique2 unique_dim
    unique_consecutive _local_scalar_dense equal""")
SUMS = _names("""
    add sub sum cumsum scatter_add index_add embedding_dense_backward max_pool2d_with_indices_backward""")
ARITHMETIC = _names("add sub rsub mul div")
# They take a mean from their operand, and what that cancels shows only in their parts.
NORMALIZATIONS = _names("""
    native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward""")
_MATRIX_PRODUCTS = _names("mm bmm mv dot addmm baddbmm addmv")
# The position of the argument that says which dimensions they add along.
_ALONG_DIMENSIONS = {
    "sum": 1,
    "mean": 1,
    "cumsum": 1,
    "_softmax": 1,
    "_safe_softmax": 1,
    "_log_softmax": 1,
    "_softmax_backward_data": 2,
    "_log_softmax_backward_data": 2,
}
_LONGEST_GUESS = 2**16


def name_of(func: Any, args: Any, kwargs: dict[str, Any]) -> str:
    """Returns the name that an operation is listed under. Some move or add, depending on an argument."""
    name = func._overloadpacket.__name__.rstrip("_")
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
    """Returns whether an operation is one step on each element. A quotient cut to a whole number is two."""
    return name in ARITHMETIC or (torch.Tag.pointwise in func.tags and name != "floor_divide")


def is_view(func: Any) -> bool:
    return func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the arguments that an operation writes to."""
    if not func._schema.is_mutable:
        return []
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return tensors_in(
        [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    )


def mapped(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Changes each thing of a kind among an operation's arguments, several times faster than torch's trees."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(kind, change, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([mapped(kind, change, each) for each in value])
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(Tensor, found.append, value)
    return found


def may_be_fed_halves(name: str, operands: list[Tensor]) -> bool:
    """Returns whether a sound kernel may round what it has computed in float32 before this operation.

    A matrix unit takes half-precision operands, and attention's backward starts from the output as stored.
    """
    return name == "_softmax_backward_data" or (name in _MATRIX_PRODUCTS and operands[-2].shape[-1] > 1)


def furthest_position(name: str, args: Any) -> int:
    """Returns how large the positions get that a resampling computes in float32, or 0 for another operation."""
    if "upsample" not in name and "grid_sampler" not in name:
        return 0
    sizes = [each.shape for each in tensors_in(args)] + [each for each in args if isinstance(each, list)]
    return max(length for size in sizes for length in size[2 - args[0].ndim :])


def longest_sum(name: str, args: Any, operands: list[Tensor]) -> int:
    """Returns how many numbers an operation may add up for one element. If that is not known, it is generous."""
    if name in _MATRIX_PRODUCTS:
        return operands[-2].shape[-1]
    first = operands[0]
    if name in _ALONG_DIMENSIONS and first.ndim:
        dims = args[_ALONG_DIMENSIONS[name]] if len(args) > _ALONG_DIMENSIONS[name] else None
        dims = [dims] if isinstance(dims, int) else dims or range(first.ndim)
        return math.prod(first.shape[dim] for dim in dims)
    if "scaled_dot_product" in name:
        return max(length for each in operands for length in each.shape)
    return min(max(each.numel() for each in operands), _LONGEST_GUESS)
