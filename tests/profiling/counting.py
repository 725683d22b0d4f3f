"""What the tests of FLOPs share."""

import torch
from torch import nn

from nbpkg.profiling.flops import FlopCounter
from nbpkg.runtime.dispatch import tensors_in

FORWARD, BACKWARD = ("block", "forward"), ("block", "backward")


def count(run, model=None):
    """The counter after `run()` and the backward of all that it returns. With no model, meta tensors count too."""
    counter = FlopCounter(nn.Linear(1, 1, device="meta") if model is None else model)
    with counter.running():
        counter.mark(FORWARD)
        outputs = [tensor for tensor in tensors_in(run()) if tensor.requires_grad]
        counter.mark(BACKWARD)
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        counter.mark(None)
    return counter


def flops(run, model=None):
    """The FLOPs of forward and of backward, which must be complete."""
    counter = count(run, model)
    assert counter.uncounted == {}
    return counter.flops[FORWARD], counter.flops[BACKWARD]


def trained(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def plain_attention(batch, heads, queries, keys, width, value_width):
    """The FLOPs of attention written as two matmuls: forward, backward, and the first matmul alone."""
    query, key = trained(batch, heads, queries, width), trained(batch, heads, width, keys)
    value = trained(batch, heads, keys, value_width)
    return *flops(lambda: (query @ key).softmax(-1) @ value), flops(lambda: query @ key)[0]
