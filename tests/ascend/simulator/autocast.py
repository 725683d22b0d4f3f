"""The lists of torch_npu/csrc/aten/AutoCastOps.cpp. They are CUDA's of some releases ago, not the CPU's.

Unlike torch, this casts a weight again each time that it is used.
"""

from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.ascend.simulator.registry import aten, by_name, register

LOWER = """_convolution.deprecated _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
conv_transpose3d.input convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul einsum
mm mv linear addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell
gru_cell rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention"""
FLOAT32 = """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm group_norm frobenius_norm.dim nuclear_norm
nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp"""
FLOAT32_RESULT = """prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
linalg_matrix_norm.str_ord sum sum.dim_IntList"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put tensordot scatter_add"
_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


def _is_eligible(x):
    return isinstance(x, torch.Tensor) and x.device.type == "npu" and x.is_floating_point()


def _cast(dtype, operator, args, kwargs):
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs)
    )
    return operator(*args, **kwargs)


def _lower(operator, args, kwargs):
    return _cast(torch.get_autocast_dtype("npu"), operator, args, kwargs)


def _widest(operator, args, kwargs):
    if any(_is_eligible(x) and x.dtype == torch.float32 for x in tree_leaves((args, kwargs))):
        return _cast(torch.float32, operator, args, kwargs)
    return _lower(operator, args, kwargs)


def _float32_result(operator, args, kwargs):
    if _is_eligible(args[0]) and by_name(operator, args, kwargs)["dtype"] is None:
        kwargs = kwargs | {"dtype": torch.float32}
    return operator(*args, **kwargs)


def _banned(operator, args, kwargs):
    raise RuntimeError(
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast."
    )


def _apply(policy, operator, /, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        return policy(operator, args, kwargs)


_others = torch.library.Library("_", "IMPL")
_others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _names, _policy in [
    (LOWER, _lower),
    (FLOAT32, partial(_cast, torch.float32)),
    (FLOAT32_RESULT, _float32_result),
    (WIDEST, _widest),
    ("binary_cross_entropy", _banned),
]:
    for _name in _names.split():
        _packet, _, _overload = _name.partition(".")
        _operator = getattr(getattr(aten, _packet), _overload or "default")
        register(_operator, "AutocastPrivateUse1", partial(_apply, _policy, _operator))
