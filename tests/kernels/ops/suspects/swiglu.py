import math
from functools import partial

import torch

from tests.kernels.ops.suspects import parts
from tests.kernels.ops.suspects.parts import BACKWARD, by_hand, rounded
from tests.kernels.suspects import as_if_dense

SIGMOIDS = {
    "divides one exponential by another": lambda x: x.exp() / (1 + x.exp()),
    "has a hard sigmoid": torch.nn.functional.hardsigmoid,
    "has quick GELU's sigmoid": lambda x: (1.702 * x).sigmoid(),
    "has a sigmoid from a table": lambda x: ((x * 8).round() / 8).sigmoid(),
}


def fused(x, sigmoid=torch.sigmoid, fault=None):
    sigmoid = SIGMOIDS.get(fault, sigmoid)

    def kernel(wide):
        gate, up = (as_if_dense(x).float() if fault == "ignores strides" else wide).chunk(2, -1)
        if fault == "swaps the halves":
            gate, up = up, gate
        if fault == "clamps the gate":
            gate = gate.clamp(-20, 20)
        share = sigmoid(gate)
        if fault == "keeps the sigmoid in bfloat16":
            share = rounded(share, torch.bfloat16)
        output = gate * share * up * (1.01 if fault == "is 1% too large" else 1)
        if fault == "skips the last part of a tile":
            output = parts.whole_tiles(output, -1, 128)
        if fault == "writes 16,384 channels at most":
            output[..., 16_384:] = 0

        def backward(incoming):
            slope = share + gate * share * (1 - share)
            if fault == "treats the sigmoid as a constant":
                slope = share
            grad_up = incoming * (gate if fault == "forgets the sigmoid in up's gradient" else gate * share)
            return [torch.cat([incoming * up * slope, grad_up], -1)]

        return output, backward

    return by_hand(kernel, x)


def eager(x):
    gate, up = x.chunk(2, -1)
    return up * torch.nn.functional.silu(gate)


def stepwise(x):
    gate, up = x.chunk(2, -1)
    return gate.sigmoid() * (gate * up)


CORRECT = {
    "fused": fused,
    "by powers of two": partial(fused, sigmoid=lambda x: 1 / (1 + torch.exp2(-x * math.log2(math.e)))),
    "rounds before the product": eager,
    "rounds every step": stepwise,
}
BROKEN = parts.faults(
    fused,
    {
        "divides one exponential by another": {"values": "large"},
        "has a hard sigmoid": {},
        "has quick GELU's sigmoid": {},
        "has a sigmoid from a table": {},
        "ignores strides": {"layout": "padded"},
        "swaps the halves": {},
        "clamps the gate": {"values": "large"},
        "keeps the sigmoid in bfloat16": {},
        "is 1% too large": {},
        "skips the last part of a tile": {"hidden": 129},
        "writes 16,384 channels at most": {"hidden": 29_568},
        "treats the sigmoid as a constant": BACKWARD,
        "forgets the sigmoid in up's gradient": BACKWARD,
    },
    {"keeps the sigmoid in bfloat16": ("float32", "float16")},
)
