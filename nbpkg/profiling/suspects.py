"""Which operators may do matrix products, convolutions or attention, to judge by their names."""

import re

# In aten, which can be read from end to end, an operator is free of such work unless its name has one of these.
_ATEN_SUSPECTS = re.compile(
    r"""mm(_|$) | matmul | mv$ | dot | einsum | ^inner$ | linear | conv(?!ert) | attention | transformer
      | rnn | lstm | gru | [cp]dist | euclidean_dist | affine_grid | ^cov$ | corrcoef
      | linalg | matrix_(exp|power) | cholesky | (?<!re)solve | inverse | svd | (?<!s)qr | det$
      | ^_?lu_ | nuclear_norm""",
    re.VERBOSE,
)
_ATEN_LOOKALIKES = re.compile(
    r"""upsample | _thnn_(fused|differentiable)_ | flatten_weight | reorder_conv | slice_inverse | lu_unpack
      | linalg_(vector_norm|_powsum|cross|check_errors|diagonal)""",
    re.VERBOSE,
)

# Anywhere else, an operator is a suspect unless it is named here.
_FREE_NAMESPACES = {
    "c10d",
    "c10d_functional",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "device_mesh",
    "fsdp",
    "prim",
    "profiler",
}
_FREE_ON_ASCEND = re.compile(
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


def may_do_products(name: str) -> bool:
    """Says whether the operator of this name, such as `aten::linalg_qr`, may do work that counts as FLOPs."""
    namespace, _, operator = name.partition("::")
    if namespace in ("aten", "prims"):
        return bool(_ATEN_SUSPECTS.search(operator)) and not _ATEN_LOOKALIKES.search(operator)
    if namespace in ("npu", "mindspeed"):
        return not _FREE_ON_ASCEND.fullmatch(operator)
    return namespace not in _FREE_NAMESPACES
