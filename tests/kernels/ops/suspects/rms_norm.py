from functools import partial

import torch

from tests.kernels.ops.suspects import parts
from tests.kernels.ops.suspects.parts import BACKWARD, HALVES, by_hand, rounded
from tests.kernels.suspects import as_if_dense


def fused(x, weight, eps, total=torch.sum, fault=None):
    dtype, hidden = x.dtype, x.shape[-1]

    def kernel(wide, weight):
        if fault == "ignores strides":
            wide = as_if_dense(x).float()
        squares = wide.square()
        if fault == "squares in float16":
            squares = rounded(squares, torch.float16)
        if fault == "skips the last part of a tile":
            squares = parts.whole_tiles(squares, -1, 128)
        if fault == "reads 8,192 channels at most":
            squares = squares[..., :8192]
        add = partial(parts.sum_kept_in, dtype) if fault == "sums squares in the dtype" else total
        mean = add(squares, -1)[..., None] / (hidden - 1 if fault == "divides by n - 1" else hidden)
        inverse = (mean + (1e-6 if fault == "has a fixed eps" else eps)).rsqrt()
        if fault == "adds eps outside the root":
            inverse = 1 / (mean.sqrt() + eps)
        normed = wide * inverse

        def backward(gradient):
            weighted = gradient * weight
            along = total(weighted * normed, -1)[..., None] / hidden
            if fault == "treats the norm as a constant":
                along = 0
            rows = (gradient * normed).flatten(0, 1)
            if fault == "leaves the last rows out of the weight's gradient":
                rows = parts.whole_tiles(rows, 0, 64)
            in_dtype = fault == "sums the weight's gradient in the dtype"
            grad_weight = parts.sum_kept_in(dtype, rows, 0) if in_dtype else total(rows, 0)
            if fault == "has a weight's gradient 10% too small":
                grad_weight = grad_weight * 0.9
            return (weighted - normed * along) * inverse, grad_weight

        return normed * weight * (1.01 if fault == "is 1% too large" else 1), backward

    return by_hand(kernel, x, weight)


def as_llama(x, weight, eps):
    wide = x.float()
    return weight * (wide / (wide.pow(2).mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype)


CORRECT = {
    "fused": fused,
    "serial sums": partial(fused, total=parts.serial_sum),
    "split sums": partial(fused, total=parts.split_sum),
    "rounds before the weight": as_llama,
}
BROKEN = parts.faults(
    fused,
    {
        "ignores strides": {"layout": "transposed"},
        "squares in float16": {"values": "large"},
        "skips the last part of a tile": {"hidden": 129},
        "reads 8,192 channels at most": {"hidden": 16_384},
        "sums squares in the dtype": {"hidden": 16_384},
        "divides by n - 1": {"hidden": 7},
        "has a fixed eps": {"eps": 1e-5, "values": "small"},
        "adds eps outside the root": {"values": "small"},
        "is 1% too large": {},
        "treats the norm as a constant": BACKWARD,
        "leaves the last rows out of the weight's gradient": BACKWARD | {"tokens": 33},
        "sums the weight's gradient in the dtype": BACKWARD | {"tokens": 4099},
        "has a weight's gradient 10% too small": BACKWARD | {"tokens": 4099},
    },
    {"sums squares in the dtype": HALVES, "sums the weight's gradient in the dtype": HALVES},
)
