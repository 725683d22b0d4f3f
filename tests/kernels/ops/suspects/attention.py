from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.kernels.ops.suspects import parts
from tests.kernels.ops.suspects.parts import BACKWARD, HALVES, by_hand, rounded


def visible(query, key, key_mask, causal, fault=None):
    queries, keys = query.shape[2], key.shape[2]
    own = torch.arange(queries)[:, None] + (
        0 if fault == "lines up the first query and key" else keys - queries
    )
    last = own + 1 if fault == "sees one key ahead" else own
    seen = torch.arange(keys) <= last
    if not causal or fault == "has no causal mask":
        seen = torch.ones_like(seen)
    if fault == "has a window of 4,096 keys":
        seen = seen & (torch.arange(keys) > own - 4096)
    if fault == "skips the last part of a tile":
        seen = parts.whole_tiles(seen, 1, 64)
    if key_mask is None or fault == "ignores padding":
        return seen
    if fault == "assumes all padding is on the right":
        key_mask = torch.arange(keys) < key_mask.sum(1, keepdim=True)
    return seen & key_mask[:, None, None]


def online(scores, value, dtype, block, fault):
    """Returns each row's largest score, its sum of exponentials, and their sum of values."""
    starts = {"starts its maximum at 0": 0.0, "gives NaN after a tile of padding": -torch.inf}
    start = starts.get(fault, torch.finfo(torch.float32).min)
    top, total, output = torch.full((*scores.shape[:-1], 1), start), 0, 0
    for part, values in zip(scores.split(block, -1), value.split(block, -2), strict=True):
        higher = torch.maximum(top, part.amax(-1, keepdim=True))
        if fault == "subtracts no maximum":
            top = higher = torch.zeros_like(top)
        shrink, weights = (top - higher).exp(), (part - higher).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        output = output * (1 if fault == "does not rescale its output" else shrink)
        output, top = output + rounded(weights, dtype) @ values, higher
        if fault == "accumulates in the dtype":
            output, total = rounded(output, dtype), rounded(total, dtype)
    return top, total, output


def flash(query, key, value, key_mask, causal, scale, block=64, splits=1, fault=None):
    """Never stores the probabilities: forward keeps a running softmax, and backward computes them again."""
    dtype, heads, shared = query.dtype, query.shape[1], key.shape[1]
    owner = torch.arange(heads) // (heads // shared)
    if fault == "assigns heads round-robin":
        owner = torch.arange(heads) % shared
    if fault == "has a scale 2% off":
        scale *= 1.02
    if fault == "ignores the scale given":
        scale = query.shape[-1] ** -0.5
    if fault == "accumulates in the dtype":
        block = 16
    seen = visible(query, key, key_mask, causal, fault)

    def for_each_shared_head(gradient):
        sums = torch.zeros(key.shape)
        if fault == "keeps one head's gradient of a group":
            return sums.index_copy(1, owner, gradient)
        return sums.index_add(1, owner, gradient)

    def kernel(q, k, v):
        k, v = k[:, owner], v[:, owner]
        scores = (q @ k.mT * scale).masked_fill(~seen, -1e4 if fault == "masks with -10,000" else -torch.inf)
        shares = zip(scores.chunk(splits, -1), v.chunk(splits, -2), strict=True)
        found = [online(*share, dtype, block, fault) for share in shares]
        tops, totals, outputs = map(torch.stack, zip(*found, strict=True))
        top = tops.amax(0)
        total = (totals * (tops - top).exp()).sum(0)
        if fault != "gives NaN where no key is seen":
            total = total.where(total != 0, 1)
        output = rounded((outputs * (tops - top).exp()).sum(0) / total, dtype)
        if fault == "returns zeros from 8,192 keys on" and k.shape[2] >= 8192:
            output = torch.zeros_like(output)

        def backward(gradient):
            weights = (scores - (top + total.log())).exp()
            mean = (gradient * output).sum(-1, keepdim=True)
            if fault == "treats the softmax's sum as a constant":
                mean = 0
            grad_scores = rounded(weights * (gradient @ v.mT - mean), dtype)
            grad_key = (
                grad_scores.mT @ q * (1 if fault == "forgets the scale in the key's gradient" else scale)
            )
            grad_value = rounded(weights, dtype).mT @ gradient
            return grad_scores @ k * scale, for_each_shared_head(grad_key), for_each_shared_head(grad_value)

        return output, backward

    return by_hand(kernel, query, key, value)


def eager(query, key, value, key_mask, causal, scale):
    """Rounds after each step, as transformers' own attention does."""
    dtype, seen = query.dtype, visible(query, key, key_mask, causal)
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = (query.float() @ key.float().mT).to(dtype) * scale
    weights = scores.masked_fill(~seen, torch.finfo(dtype).min).softmax(-1, dtype=torch.float32).to(dtype)
    return (weights.float() @ value.float()).to(dtype) * seen.any(-1, keepdim=True)


def torchs_own(query, key, value, key_mask, causal, scale):
    seen = visible(query, key, key_mask, causal)
    return scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True)


CORRECT = {
    "online softmax": flash,
    "split keys": partial(flash, splits=4),
    "serial sums": partial(flash, block=4),
    "eager": eager,
    "torch's fused kernel": torchs_own,
}
BROKEN = parts.faults(
    flash,
    {
        "has no causal mask": {},
        "sees one key ahead": {},
        "lines up the first query and key": {"cached": 50},
        "has a window of 4,096 keys": {"cached": 8187},
        "skips the last part of a tile": {"tokens": 65},
        "ignores padding": {"padding": "right"},
        "assumes all padding is on the right": {"padding": "left"},
        "masks with -10,000": {"padding": "left"},
        "gives NaN where no key is seen": {"padding": "left"},
        "gives NaN after a tile of padding": {"padding": "left", "cached": 1000},
        "starts its maximum at 0": {"scores": "large"},
        "subtracts no maximum": {"scores": "large"},
        "does not rescale its output": {"cached": 1000},
        "accumulates in the dtype": {"cached": 8187},
        "assigns heads round-robin": {"group": 3},
        "has a scale 2% off": {"tokens": 1032},
        "ignores the scale given": {"scores": "flat"},
        "returns zeros from 8,192 keys on": {"cached": 8187},
        "keeps one head's gradient of a group": BACKWARD | {"group": 3},
        "treats the softmax's sum as a constant": BACKWARD,
        "forgets the scale in the key's gradient": BACKWARD,
    },
    {"accumulates in the dtype": HALVES},
)
