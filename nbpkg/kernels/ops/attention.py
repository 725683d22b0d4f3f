"""attention: `softmax(scale * query @ key.T) @ value` over the keys that each query may see.

Tensors are (batch, heads, tokens, head_dim), and neighbouring query heads share a head of keys and values.
`key_mask` is (batch, keys), and False for padding. If `causal`, the last query lines up with the last key.
A query that sees no key gives zeros.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from nbpkg.kernels.inputs import random_tensor
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.ops.common import TRAINING_DTYPES, upcast, vendor_module

_RIGHT_DOWN_CAUSAL, _WHOLE_MASK, _NO_MASK = 3, 1, 0  # torch_npu's `sparse_mode`
_CAUSAL_TILE = 2048  # for a causal mask of any size, torch_npu takes a triangular mask of this size


def inputs(
    batch: int,
    kv_heads: int,
    group: int,
    tokens: int,
    cached: int,
    head_dim: int,
    mask: str,
    padding: str,
    scores: str,
) -> tuple[Any, ...]:
    keys = cached + tokens
    query = random_tensor((batch, kv_heads * group, tokens, head_dim), torch.float32)
    key, value = (random_tensor((batch, kv_heads, keys, head_dim), torch.float32) for _ in range(2))
    scale = head_dim**-0.5
    if scores == "flat":
        scale /= 8
    elif scores == "large":
        # The first two queries score near ∓112, whose exponentials float32 cannot hold. Such scores round
        # coarsely, but under a causal mask the first query sees one key, and so has an exact answer.
        key[..., 0] = 1
        query[..., :1, 0], query[..., 1:2, 0] = -112 / scale, 112 / scale
    return query, key, value, _key_mask(batch, keys, padding), mask == "causal", scale


def _key_mask(batch: int, keys: int, padding: str) -> Tensor | None:
    if padding == "none":
        return None
    lengths = (keys * torch.linspace(0.4, 0.9, batch)).ceil()
    valid = torch.arange(keys) < lengths[:, None]
    return valid if padding == "right" else valid.flip(1)


def _attention_mask(query: Tensor, key: Tensor, key_mask: Tensor | None, causal: bool) -> Tensor:
    """Returns which keys each query must not see, as (batch or 1, 1, queries, keys)."""
    queries, keys = query.shape[2], key.shape[2]
    everything = torch.ones(1, 1, queries, keys, dtype=torch.bool, device=query.device)
    masked = everything.triu(keys - queries + 1) if causal else ~everything
    return masked if key_mask is None else masked | ~key_mask[:, None, None]


def _repeat_kv(shared: Tensor, query: Tensor) -> Tensor:
    return shared.repeat_interleave(query.shape[1] // shared.shape[1], 1)


def reference(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    return with_mask(query, key, value, _attention_mask(query, key, key_mask, causal), scale)


def with_mask(query: Tensor, key: Tensor, value: Tensor, masked: Tensor, scale: float) -> Tensor:
    """Takes the softmax in float32, and may round the scores and the probabilities, as eager attention does."""
    fully_masked = masked.all(-1, keepdim=True)
    scores = (query * scale) @ _repeat_kv(key, query).mT
    weights = scores.masked_fill(masked & ~fully_masked, -torch.inf).float().softmax(-1).to(query.dtype)
    return (weights @ _repeat_kv(value, query)).masked_fill(fully_masked, 0)


def portable(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    masked = _attention_mask(query, key, key_mask, causal)
    fully_masked = masked.all(-1, keepdim=True)
    key, value = (_repeat_kv(upcast(each), query) for each in (key, value))
    output = scaled_dot_product_attention(upcast(query), key, value, ~masked | fully_masked, scale=scale)
    return output.masked_fill(fully_masked, 0).to(query.dtype)


def torch_npu(
    query: Tensor, key: Tensor, value: Tensor, key_mask: Tensor | None, causal: bool, scale: float
) -> Tensor:
    batch, heads, _, head_dim = query.shape
    limits = {
        "at most 2,000,000 samples": batch <= 2_000_000,
        "at most 256 query heads": heads <= 256,
        "at most 1,000,000 keys": key.shape[2] <= 1_000_000,
        "a head_dim of at most 768": head_dim <= 768,
    }
    mask, mode = None, _NO_MASK
    if key_mask is not None:
        mask, mode = _attention_mask(query, key, key_mask, causal), _WHOLE_MASK
        limits["a key for each query to see"] = not mask.all(-1).any()
    elif causal:
        tile = torch.ones(_CAUSAL_TILE, _CAUSAL_TILE, dtype=torch.bool, device=query.device)
        mask, mode = tile.triu(1), _RIGHT_DOWN_CAUSAL
    module = vendor_module("torch_npu", query, limits)
    return module.npu_fusion_attention(
        query, key, value, heads, "BNSD", atten_mask=mask, scale=scale, sparse_mode=mode
    )[0]


_ONE_HEAD = {"batch": 1, "kv_heads": 1, "group": 1, "dtype": TRAINING_DTYPES}
KERNEL = Kernel(
    "attention",
    inputs=inputs,
    reference=reference,
    keywords=["key_mask", "causal", "scale"],
    axes={
        "batch": [2, 1],
        "kv_heads": [2, 1],
        "group": [1, 3],
        "tokens": [17, 1, 65],
        "cached": [0, 50],
        "head_dim": [32, 8, 80],
        "mask": ["causal", "full"],
        "padding": ["none", "right", "left"],
        "scores": ["normal", "flat"],
        "dtype": TRAINING_DTYPES,
    },
    backends={"torch": portable, "torch_npu": torch_npu},
    corners=[
        {"scores": "large", "direction": "forward", "dtype": TRAINING_DTYPES},
        _ONE_HEAD | {"tokens": 1032, "head_dim": 128},
        _ONE_HEAD | {"tokens": 2056, "head_dim": 8, "direction": "forward"},
        _ONE_HEAD | {"tokens": 8, "cached": 8187},
        _ONE_HEAD | {"tokens": 8, "cached": 1000, "mask": "full", "padding": ["right", "left"]},
        _ONE_HEAD | {"kv_heads": 8, "group": 4, "head_dim": 128},
    ],
)
