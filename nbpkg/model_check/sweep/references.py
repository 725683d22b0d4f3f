"""References for operators that have no float64 kernel on the CPU. torch_npu's come from the built-in Kernels."""

from collections.abc import Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Error
from nbpkg.kernels.kernel import Function
from nbpkg.kernels.ops import attention, rms_norm, rotary, swiglu, three_interpolate
from nbpkg.kernels.ops.group_points import record as group_points

_UNLIMITED = 2**31 - 1
_DEFAULT_MASK, _WHOLE_MASK, _RIGHT_DOWN_CAUSAL, _BAND = 0, 1, 3, 4  # values of `sparse_mode`; 2 is causal too
# How each layout's dimensions are put in the order batch, heads, tokens, once the heads are split.
_LAYOUTS = {"BNSD": (0, 1, 2), "BSND": (0, 2, 1), "BSH": (0, 2, 1), "SBH": (1, 2, 0)}


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> Tensor:
    return rms_norm.reference(x.flatten(-gamma.ndim), gamma.flatten(), epsilon).view_as(x)


def _swiglu(x: Tensor, dim: int = -1) -> Tensor:
    return swiglu.reference(x.movedim(dim, -1)).movedim(-1, dim)


def _rotary(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Any = None) -> Tensor:
    if rotary_mode not in ("half", "interleave") or rotate is not None:
        raise Error("it supports only the modes half and interleave.")
    return rotary.reference(x, r1, r2, interleaved=rotary_mode == "interleave")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Any = None,
    padding_mask: Any = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _UNLIMITED,
    next_tockens: int = _UNLIMITED,
    inner_precise: int = 0,
    prefix: Any = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    sparse_mode: int = 0,
    *later: Any,
    **named: Any,
) -> Tensor:
    extras = [pse, padding_mask, prefix, actual_seq_qlen, *later, *named.values()]
    has_extras = any(isinstance(each, Tensor | list) for each in extras)
    if keep_prob < 1 or input_layout not in _LAYOUTS or has_extras:
        raise Error("it does not support dropout, a position bias, a sink or packed sequences.")
    heads = [query, key, value]
    if query.ndim == 3:
        kv_heads = key.shape[-1] // (query.shape[-1] // head_num)
        heads = [
            each.unflatten(-1, (n, -1)) for each, n in zip(heads, (head_num, kv_heads, kv_heads), strict=True)
        ]
    order = (*_LAYOUTS[input_layout], 3)
    q, k, v = (each.permute(order) for each in heads)
    queries, keys = q.shape[2], k.shape[2]
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]  # how far each key is after each query
    if sparse_mode in (_RIGHT_DOWN_CAUSAL, _BAND):  # the last query lines up with the last key
        ahead = ahead - (keys - queries)
    outside_band = (ahead > next_tockens) | (ahead < -pre_tockens)
    if atten_mask is None:
        hidden = torch.zeros_like(outside_band)
    elif sparse_mode in (_DEFAULT_MASK, _WHOLE_MASK):
        hidden = atten_mask.bool()
        if sparse_mode == _DEFAULT_MASK and (outside_band & ~hidden).any():
            raise Error("the mask shows keys outside the band, which the kernel may or may not skip.")
    elif sparse_mode <= _BAND:
        hidden = outside_band if sparse_mode == _BAND else ahead > 0
    else:
        raise Error(f"it does not support sparse_mode {sparse_mode}.")
    output = attention.with_mask(q, k, v, hidden, scale).permute([order.index(dim) for dim in range(4)])
    return output.flatten(2) if query.ndim == 3 else output


def _grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Any = None, *_: Any, **__: Any
) -> Tensor:
    """The grouped matmul of experts, whose CPU kernel takes no float64. `offs` has each group's end."""
    if bias is not None:
        raise Error("it does not support a bias.")
    if offs is None:
        return left @ right
    groups = [slice(start, end) for start, end in pairwise([0, *offs.tolist()])]
    if left.ndim == right.ndim:
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if groups[-1].stop != (len(left) if left.ndim == 2 else right.shape[1]):
        raise Error("the rows after the last group are undefined.")
    if left.ndim == 2:
        return torch.cat([left[group] @ matrix for group, matrix in zip(groups, right, strict=True)])
    return torch.cat([matrix @ right[:, group] for group, matrix in zip(groups, left, strict=True)], 1)


def _batch_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Tensor:
    """torch's kernel updates the running statistics where the pass rule cannot see it."""
    if not training:
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[0]
    if mean is not None:
        channels = x.movedim(1, 0).flatten(1).to(mean.dtype)
        mean.mul_(1 - momentum).add_(channels.mean(1) * momentum)
        variance.mul_(1 - momentum).add_(channels.var(1) * momentum)
    return torch.native_batch_norm(x, weight, bias, None, None, True, momentum, eps)[0]


def _softmax(softmax: Function, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return softmax(x.float() if half_to_float else x, dim)


# Each gives the operator's first output. The others are statistics for its backward.
BUILT_IN: dict[str, Function] = {
    "aten._grouped_mm.default": _grouped_mm,
    "aten.native_batch_norm.default": _batch_norm,
    "aten._native_batch_norm_legit.default": _batch_norm,
    "aten.cudnn_batch_norm.default": _batch_norm,
    "aten._softmax.default": partial(_softmax, torch.softmax),
    "aten._log_softmax.default": partial(_softmax, torch.log_softmax),
    "aten.histc.default": lambda x, *options: x.double().histc(*options).to(x.dtype),  # x may hold integers
    "npu._npu_dtype_cast.default": Tensor.to,
    "npu.npu_gelu.default": torch.nn.functional.gelu,
    "npu.npu_rms_norm.default": _rms_norm,
    "npu.npu_swiglu.default": _swiglu,
    "npu.npu_rotary_mul.default": _rotary,
    "npu.npu_fusion_attention.default": _attention,
    "npu.npu_fusion_attention_v3.default": _attention,
    # mx_driving's autograd Functions, and ours of the same names
    "AdsGroupPoints": group_points.reference,
    "ThreeInterpolateFunction": three_interpolate.reference,
}


def reference_for(operator: str, references: Mapping[str, Function]) -> Function | None:
    """Returns the user's reference for an operator, named with or without its overload, or the built-in one."""
    return references.get(operator) or references.get(operator.rpartition(".")[0]) or BUILT_IN.get(operator)


def unfused_attention(*args: Any, **kwargs: Any) -> Tensor:
    """torch's math backend, since its fused CPU kernel is one of those to be judged."""
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
