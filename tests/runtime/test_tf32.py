"""TF32: reading CUDA's settings, and judging by them. The NPU's HF32 is tested on the simulator."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import nbpkg
from nbpkg.runtime import tf32

aten = torch.ops.aten
# torch's settings cannot all be put back, so they are changed in a process of their own.
_READING = """
import json, sys, nbpkg, torch
from nbpkg.runtime import tf32
card, found = torch.device("cuda:0"), []
torch.cuda.get_device_capability = lambda device: (7, 0)
found.append(tf32.allowed_formats(card))
torch.cuda.get_device_capability = lambda device: (8, 0)
for line in sys.argv[1:]:
    exec(line)
    found.append(tf32.allowed_formats(card))
print(json.dumps(found))
"""


def test_cudas_settings_are_read_and_the_lines_switch_them_off():
    off = "[exec(tf32.switching_off(card, kind)) for kind in ('matmul', 'convolution')]"
    both = {"matmul": "tf32", "convolution": "tf32"}
    steps = [
        ("pass", {"convolution": "tf32"}),
        ("torch.backends.cuda.matmul.allow_tf32 = True", both),
        (off, {}),
        ("torch.set_float32_matmul_precision('high')", {"matmul": "tf32"}),
        (f"tf32.allow_formats(card, {both})", both),
        ("tf32.allow_formats(card, {})", {}),
    ]
    if hasattr(torch.backends, "fp32_precision"):
        newer = (
            "torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = 'tf32'"
        )
        steps += [(newer, both), (off, {})]
    command = [sys.executable, "-c", _READING, *(line for line, _ in steps)]
    found = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert found == [{}, *(expected for _, expected in steps)]  # a V100 has no TF32


def test_cudnns_default_does_not_loosen_the_cpu():
    assert torch.backends.cudnn.allow_tf32 and tf32.allowed_formats(torch.device("cpu")) == {}


def rounded(x, bits, truncates):
    dropped = 23 - bits
    pattern = x.contiguous().view(torch.int32) + (0 if truncates else 1 << (dropped - 1))
    return (pattern >> dropped << dropped).view(torch.float32)


class TensorCores(TorchDispatchMode):
    """Keeps `bits` of the mantissa of each float32 operand of a matmul or a convolution."""

    def __init__(self, bits=10, truncates=False):
        super().__init__()
        self.bits, self.truncates = bits, truncates

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operands = {
            aten.convolution: (0, 1),
            aten.convolution_backward: (0, 1, 2),
            aten.mm: (0, 1),
            aten.addmm: (1, 2),
        }
        args = [
            rounded(each, self.bits, self.truncates)
            if place in operands.get(func._overloadpacket, ()) and each.dtype == torch.float32
            else each
            for place, each in enumerate(args)
        ]
        return func(*args, **kwargs or {})


@pytest.fixture
def allowed(monkeypatch):
    monkeypatch.setattr(tf32, "allowed_formats", lambda device: {"matmul": "tf32", "convolution": "tf32"})


def net(seed, positive):
    """With one sign throughout, truncation's errors add up."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(16, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(288, 5))
    x = torch.randn(3, 16, 8, 8)
    for each in [*model.parameters(), x] if positive else ():
        each.data.abs_()
    return model, x


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("truncates", [False, True])
def test_tf32_passes_where_it_is_allowed(allowed, truncates, positive):
    for seed in range(3):
        with TensorCores(truncates=truncates):
            result = nbpkg.sweep_model(*net(seed, positive), progress=False)
            assert set(result.table.status) == {"pass"}, result
            assert nbpkg.precision(*net(seed, positive)).ok
    assert "may use TF32" in repr(result) and "allow_tf32 = False" in repr(result)


def test_tf32_fails_where_it_is_not():
    with TensorCores():
        assert "aten.convolution.default" in set(
            nbpkg.sweep_model(*net(0, False), progress=False).failures.operator
        )
        assert nbpkg.precision(*net(0, False)).first_failure.module == "0"


def test_a_kernels_sweep_allows_tf32_and_not_bfloat16(monkeypatch, request, tmp_path):
    kernel = nbpkg.Kernel(
        "conv",
        inputs=lambda: (torch.randn(2, 16, 9, 9), torch.randn(8, 16, 3, 3)),
        reference=functional.conv2d,
        axes={},
    )
    options = {
        "implementation": functional.conv2d,
        "grid": {"direction": ["forward", "backward"]},
        "progress": False,
    }
    strict = nbpkg.sweep(kernel, **options)
    request.getfixturevalue("allowed")
    with TensorCores():
        assert nbpkg.sweep(kernel, **options).table.status.tolist() == ["pass", "pass"]
    with TensorCores(bits=7):
        assert nbpkg.sweep(kernel, **options).table.status.tolist() == ["fail", "fail"]
    with pytest.raises(nbpkg.Error, match="reduced_precision"):
        nbpkg.sweep(kernel, resume=strict, **options)


def test_other_operators_are_held_to_float32(allowed):
    result = nbpkg.sweep("rms_norm", grid={}, progress=False)
    assert result.ok and "TF32" not in repr(result) and len(result.meta["reduced_precision"]) == 2
