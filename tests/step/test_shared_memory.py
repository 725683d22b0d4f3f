"""Distinct storages on the same memory, and what a custom Function finds on its saved tensors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbpkg
from nbpkg.step.prepare import prepare
from nbpkg.step.session import open_session
from nbpkg.step.tensors import AddressRanges


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 12))))
def test_each_byte_counts_once(pieces):
    memory, ranges, seen = torch.zeros(32), AddressRanges(), set()
    for start, size in pieces:
        new = set(range(start, start + size)) - seen
        assert ranges.add(torch.from_dlpack(memory[start : start + size])) == 4 * len(new)
        seen |= new


@pytest.mark.parametrize("plain", [True, False])
def test_overlapping_weights_are_restored(plain):
    memory = torch.arange(8.0)
    model = nn.ParameterList([torch.from_dlpack(memory[:6]), torch.from_dlpack(memory[2:])])
    with open_session(prepare(model), plain=plain), torch.no_grad():
        for weight in model:
            weight.add_(100)
        assert memory[3] == 203
    assert memory.tolist() == list(range(8))


class Aliased(nn.Linear):
    def forward(self, x):
        return super().forward(x) @ torch.from_dlpack(self.weight.detach())


def test_a_weight_under_another_storage_is_no_activation():
    x = torch.randn(2, 64)
    assert nbpkg.profile(Aliased(64, 64), x, repeats=1).table.activation_bytes.sum() == x.nbytes


class InnerGraph(torch.autograd.Function):
    """Keeps a graph of its own and runs it in backward, as MindSpeed's overlapped MoE layers do."""

    @staticmethod
    def forward(ctx, x, weight):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            output = leaf.sin()
        ctx.save_for_backward(x, None, weight, leaf, output)
        ctx.weight = weight
        return output.detach()

    @staticmethod
    def backward(ctx, gradient):
        x, _, weight, leaf, output = ctx.saved_tensors
        assert weight is ctx.weight
        output.backward(gradient)
        return leaf.grad * x.scale, None


class Layer(nn.Linear):
    def forward(self, x):
        x = checkpoint(super().forward, x, use_reentrant=False)
        x.scale = 2
        return InnerGraph.apply(x, self.weight)


def test_saved_tensors_keep_their_identity_attributes_and_gradients():
    x = torch.randn(4, 8)
    profile = nbpkg.profile(nn.Sequential(Layer(8, 8), Layer(8, 8)), x, repeats=1)
    assert profile.table.activation_bytes.sum() == 5 * x.nbytes  # the input, and two tensors of each layer


class WithInnerGradient(nn.Linear):
    def forward(self, x):
        slope = torch.func.grad(lambda y: torch.func.grad(torch.sin)(y.sum()))(x.detach())
        return super().forward(slope).exp()


def test_torch_func_runs_though_it_refuses_saved_tensor_hooks():
    x = torch.randn(4, 8)
    profile = nbpkg.profile(WithInnerGradient(8, 8), x, repeats=1)
    assert (
        profile.table.activation_bytes.sum() == x[0, 0].nbytes + x.nbytes
    )  # the slope is one number, expanded
