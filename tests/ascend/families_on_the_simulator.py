"""Whole models on the simulated NPU, beside the CPU. test_simulated.py runs these, in a process of their own."""

import copy

import pytest
import torch
from torch.nn import functional

import nbpkg
from tests.ascend.models import FAMILIES, HEALTHY, healthy

EVERY = [*HEALTHY, *FAMILIES]


def loss_of(output):
    if isinstance(output, torch.Tensor):
        return output.mean()
    return output.loss if "loss" in output else output[0].square().mean()


def gradients(model, inputs, device):
    model = copy.deepcopy(model).to(device)
    loss_of(model(**{name: x.to(device) for name, x in inputs.items()})).backward()
    return torch.cat([each.grad.cpu().flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("name", [name for name in EVERY if name != "megatron-gpt"])  # it cannot be copied
def test_gradients_are_the_cpus_but_for_hf32_and_gelu(monkeypatch, name):
    model, inputs = healthy(name)
    model.train(name == "resnet")  # the others would draw dropout masks
    monkeypatch.setattr(torch.npu.conv, "allow_hf32", False)
    for module in model.modules():
        if getattr(module, "act", None) is functional.gelu:
            module.act = torch.nn.GELU("tanh")
    there, here = gradients(model, inputs, "npu"), gradients(model, inputs, "cpu")
    assert (there - here).norm() < 1e-5 * here.norm()


@pytest.mark.parametrize("name", EVERY)
def test_a_profile_counts_the_cpus_flops(name):
    model, inputs = healthy(name)
    there, here = (
        nbpkg.profile(model, inputs, loss=loss_of, device=device, repeats=1, progress=False).table
        for device in ("npu", "cpu")
    )
    assert set(there.uncounted) == {""} and there.forward_flops.tolist() == here.forward_flops.tolist()
    # Fused attention computes its scores again in backward, and the CPU fuses it only without dropout.
    assert (there.flops - there.recompute_flops).tolist() == (here.flops - here.recompute_flops).tolist()
    assert there.flops.sum() > 0
