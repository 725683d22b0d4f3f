"""Known deviations of an NPU. The cases on either side of each limit are from op-plugin's source and CANN's pages."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import backend_registration

import nbpkg
from nbpkg.runtime.deviations import DEVIATIONS, deviation_of

X = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))
INDEX = torch.tensor([[0, 1, 1, 3]])


def wheel(version):
    found = list(Path(__file__).parents[3].glob(f"build/ascend-wheels/torch_npu-{version}*.whl"))
    return found[0] if found else pytest.skip(f"`make build/ascend-wheels` downloads torch_npu {version}")


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        x = self.linear(x)
        return x.square().sum() + self.function(x).float().square().sum()


def swept(function, version=None):
    given = version and wheel(version)
    return nbpkg.sweep_model(Net(function), X, device="cpu", loss=torch.sum, torch_npu=given, progress=False)


@pytest.fixture(autouse=True)
def no_installed_torch_npu(monkeypatch):
    monkeypatch.setattr("nbpkg.model_check.sweep.npu_support.find_spec", lambda name: None)


def resized(mode, before, after=None, **options):
    def resize(x):
        image = x.flatten().repeat(before)[: 2 * before].view(1, 1, 2, before)
        return functional.interpolate(image, after and (2, after), mode=mode, antialias=True, **options)

    return resize


def scattered(reduce, **options):
    return lambda x: x.scatter_reduce(0, INDEX, x[:1] * 2, reduce, **options)


def as_complex(x):
    return torch.view_as_complex(x.view(4, 2, 2))


def bag(x):
    return functional.embedding_bag(INDEX, x, mode="sum", per_sample_weights=x[:1])


# The code, what the `npu` column says even without a wheel, and a call.
CASES = {
    "gelu": ("gelu_tanh", None, functional.gelu),
    "int64 mm": ("integer_matmul", "unsupported", lambda x: x.long() @ x.long()),
    "int32 bmm": ("integer_matmul", "unsupported", lambda x: x.int()[None] @ x.int()[None]),
    "complex mm": ("complex", "unsupported", lambda x: (as_complex(x) @ as_complex(x).T).real),
    "complex tanh": ("complex", "unsupported", lambda x: as_complex(x).tanh().real),
    "to float8": ("float8_cast", "unsupported", lambda x: x.detach().to(torch.float8_e4m3fn)),
    "bicubic": ("antialias_scale", "cpu fallback", resized("bicubic", 102, 2)),
    "bilinear": ("antialias_scale", "cpu fallback", resized("bilinear", 102, 2)),
    "by a factor": ("antialias_scale", "cpu fallback", resized("bicubic", 100, scale_factor=(1, 0.01))),
    "bilinear up": ("bilinear_backward_scale", "cpu fallback", resized("bilinear", 2, 102)),
    "bicubic up": ("bicubic_backward_scale", "cpu fallback", resized("bicubic", 2, 68)),
    "bicubic wide": ("bicubic_backward_scale", "cpu fallback", resized("bicubic", 4100, 8193)),
    "std": ("fractional_correction", "cpu fallback", lambda x: x.std(0, correction=0.5)),
    "var_mean": ("fractional_correction", "cpu fallback", lambda x: torch.var_mean(x, correction=1.5)[0]),
    "amax": ("scatter_reduce", "cpu fallback", scattered("amax")),
    "sum without self": ("scatter_reduce", "cpu fallback", scattered("sum", include_self=False)),
    "bag": ("per_sample_weights", "cpu fallback", bag),
    "sum": ("conditional_kernel", None, scattered("sum")),
    "logit": ("conditional_kernel", None, lambda x: x.sigmoid().logit()),
    "float64": ("float64", None, lambda x: x.double().cos()),
}
HEALTHY = {
    "tanh gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "integer arithmetic": lambda x: x.long() * 2,
    "complex rotary": lambda x: torch.view_as_real(as_complex(x) * torch.polar(X[:, :2].abs(), X[:, 2:])),
    "bfloat16": lambda x: x.bfloat16() @ x.bfloat16(),
    "shrunk 50 times": resized("bicubic", 100, 2),
    "bilinear up 50 times": resized("bilinear", 2, 100),
    "bicubic up 33 times": resized("bicubic", 2, 66),
    "std": lambda x: x.std(0) + x.std(0, correction=2.0) + x.var(0, unbiased=False),
}


def test_every_deviation_has_a_case():
    assert {code for code, _, _ in CASES.values()} == {each.code for each in DEVIATIONS}


@pytest.mark.parametrize("version", [None, "2.13"])
@pytest.mark.parametrize("case", CASES)
def test_a_deviation_is_named_with_its_remedy(case, version):
    code, place, function = CASES[case]
    result = swept(function, version)
    (found,) = result.meta["model"]["deviations"]
    (finding,) = (each for each in result.verdict.findings if each.code == code)
    assert found["code"] == code and found["text"] in finding.text and finding.advice == found["remedy"]
    assert finding.level == "warning"
    if place:
        assert place in set(result.table.npu[result.table.operator.isin(found["operators"])])


@pytest.mark.parametrize("case", HEALTHY)
def test_a_call_within_the_limits_is_left_alone(case):
    result = swept(HEALTHY[case], "2.13")
    assert result.meta["model"]["deviations"] == []
    assert set(result.table.npu) <= {"native", "decomposed"}


def test_gelu_is_a_warning_that_survives_saving(tmp_path):
    result = swept(functional.gelu)
    assert result.ok and "npu_gelu" in repr(result) and "Likely cause" not in "".join(result.table.message)
    result.save(tmp_path / "sweep.json")
    assert repr(nbpkg.load(tmp_path / "sweep.json")) == repr(result)
    del result.meta["model"]["deviations"]  # as in older files
    result.save(tmp_path / "older.json")
    assert nbpkg.load(tmp_path / "older.json").ok


def test_the_size_of_gelus_error_is_as_stated():
    x = torch.linspace(-8, 8, 10_001, dtype=torch.float64)
    assert 4e-4 < (functional.gelu(x) - functional.gelu(x, approximate="tanh")).abs().max() < 5e-4
    assert "5e-4" in deviation_of(torch.ops.aten.gelu.default, (x,)).text


def test_gelu_is_exact_once_torch_npu_says_that_it_is_compatible(monkeypatch):
    monkeypatch.setattr(
        torch, "npu", SimpleNamespace(are_compatible_impl_enabled=lambda: True), raising=False
    )
    assert deviation_of("aten.gelu.default", (X,)) is None


def test_without_arguments_or_a_schema_only_certain_deviations_are_reported():
    assert deviation_of("aten.gelu.default") is None
    assert (
        deviation_of("aten._embedding_bag_per_sample_weights_backward.default").code == "per_sample_weights"
    )
    assert deviation_of("mylib.gelu.default", (X,)) is deviation_of("aten.gelu.nothing", (X,)) is None
    assert deviation_of("MyFunction", ([X.double()],)).code == "float64"


ON_THE_SIMULATOR = """
import tests.ascend.simulator, json, nbpkg, torch, torch_npu
from tests.model_check.sweep.test_deviations import Net, X
for gelu in (torch.nn.functional.gelu, torch_npu.npu_gelu):
    result = nbpkg.sweep_model(Net(gelu), 3 * X, device="npu", loss=torch.sum, progress=False)
    print(json.dumps([result.failures[["operator", "message"]].values.tolist(), repr(result)]))
"""


@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a device in Python",
)
def test_on_an_npu_a_failing_gelu_says_its_cause_and_the_remedy_works():
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command, root = [sys.executable, "-c", ON_THE_SIMULATOR], Path(__file__).parents[3]
    done = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    (failures, verdict), (after, verdict_after) = map(json.loads, done.stdout.splitlines()[-2:])
    assert len(failures) == 2 and "npu_gelu" in verdict
    for operator, message in failures:
        assert operator.startswith("aten.gelu") and "with tanh" in message and "npu_gelu" in message
    assert after == [] and "with tanh" not in verdict_after
