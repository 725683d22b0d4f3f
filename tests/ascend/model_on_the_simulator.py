"""A model's calls on the simulated NPU, with faults that only the device has."""

import pytest
import torch
from torch import nn

import nbpkg
from tests.ascend import simulator

library = torch.library.Library("npu", "FRAGMENT")
library.define("npu_swiglu(Tensor self, int dim=-1) -> Tensor")
library.define("npu_swiglu_backward(Tensor grad_output, Tensor self, int dim=-1) -> Tensor")
library.define("npu_mystery(Tensor self) -> Tensor")
torch.library.register_autograd(
    "npu::npu_swiglu",
    lambda ctx, gradient: torch.ops.npu.npu_swiglu_backward(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    lib=library,
)


def swiglu_backward(gradient, x):
    gate, up = x.chunk(2, -1)
    slope = gate.sigmoid() * (1 + gate * (1 - gate.sigmoid()))
    return torch.cat([gradient * up * slope, gradient * nn.functional.silu(gate)], -1)


KERNELS = {
    "npu.npu_swiglu.default": lambda x: nn.functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "npu.npu_swiglu_backward.default": swiglu_backward,
    "npu.npu_mystery.default": torch.cos,
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 24), nn.Linear(12, 5)

    def forward(self, x):
        gated = torch.ops.npu.npu_swiglu(self.first(torch.ops.npu.npu_mystery(x)))
        return self.second(gated).softmax(-1).square().sum()


@pytest.mark.parametrize(
    ("spoiled", "blamed"),
    [
        (None, []),
        ("aten._softmax.default", [["aten._softmax.default", "6×5", "forward"]]),
        ("npu.npu_swiglu_backward.default", [["npu.npu_swiglu.default", "6×24", "backward"]]),
    ],
)
def test_a_fault_of_the_device_is_traced(monkeypatch, spoiled, blamed):
    run = simulator.run

    def on_the_card(func, args, kwargs):
        result = KERNELS[str(func)](*args) if str(func) in KERNELS else run(func, args, kwargs)
        return result * 1.01 if str(func) == spoiled else result

    monkeypatch.setattr(simulator, "run", on_the_card)
    result = nbpkg.sweep_model(Net(), torch.randn(6, 16), device="npu", progress=False)
    assert result.failures[["operator", "shapes", "direction"]].to_numpy().tolist() == blamed
    assert "Not judged: npu.npu_mystery (it has no float64 form on the CPU" in repr(result)
    assert result.ok == (not blamed) and result.meta["device"] == "npu:0"
