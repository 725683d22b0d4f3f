"""Patterns in real models that could cause a false pass, a false alarm or blame on the wrong module."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import nbpkg
from tests.model_check.precision.models import Does


def check(*middle, **options):
    model = nn.Sequential(nn.Linear(16, 16), *middle, nn.Linear(16, 4))
    return nbpkg.precision(
        model, (torch.randn(8, 16), torch.randint(4, (8,))), loss=nn.CrossEntropyLoss(), **options
    )


def test_a_constant_made_in_half_precision():
    result = check(Does(lambda _, x: x * torch.tensor(3072**0.5, dtype=torch.bfloat16)))
    assert result.first_failure.module == "1"


@pytest.mark.parametrize("how", ["dtype", "autocast"])
def test_bfloat16_hidden_under_float16(how):
    first = check(Does(lambda _, x: x.bfloat16().to(x.dtype)), **{how: "float16"}).first_failure
    assert first.module == "1" and "bfloat16" in first.reason


def test_timesteps_that_a_cast_rounds():
    def forward(self, x, steps):
        return self.linear(x + self.waves(steps.to(x.dtype))[:, None])

    model = Does(forward, linear=nn.Linear(16, 4), waves=Does(lambda _, steps: steps.sin()))
    x, late, early = torch.randn(8, 16), torch.arange(993, 1001), torch.arange(8)
    result = nbpkg.precision(model, (x, late), dtype="bfloat16")
    assert not result.ok and result.verdict.findings[0].code == "rounded_integers"
    result = nbpkg.precision(model, (x, late.float()), dtype="bfloat16")
    assert any(
        each.code == "rounded_integers" and "inputs[1]" in each.text for each in result.verdict.findings
    )
    assert nbpkg.precision(model, (x, early), dtype="bfloat16").ok


def test_ctc_is_no_false_alarm():
    def loss(scores, labels):
        return functional.ctc_loss(scores.log_softmax(-1), labels, [200, 200], [5, 5])

    assert nbpkg.precision(
        nn.Linear(16, 32), (torch.randn(200, 2, 16), torch.randint(1, 32, (2, 5))), loss=loss
    ).ok


def test_a_pool_whose_ties_rounding_makes():
    model = Does(lambda self, x: functional.max_pool2d(self.conv(x) * 0.7 + 1, 2), conv=nn.Conv2d(3, 8, 3))
    images = torch.randn(4, 3, 16, 16)
    assert nbpkg.precision(
        model, images, loss=lambda x: (x.float() - 0.3).square().mean(), dtype="bfloat16"
    ).ok


def filtered(self, x):
    return torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(self.weight))


def forces(self, x):
    return torch.autograd.grad(self.energy(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Does(filtered, weight=nn.Parameter(torch.randn(9, 2))),
        lambda: Does(forces, energy=nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))),
        lambda: Does(lambda self, x: torch.vmap(self.linear)(x), linear=nn.Linear(16, 16)),
    ],
    ids=["complex view", "gradient in forward", "vmap"],
)
def test_correct_patterns_pass(make):
    result = check(make())
    assert result.ok, result


def test_a_fault_that_travels_inside_an_object_names_its_producer():
    maker = Does(lambda _, x: torch.distributions.Normal(x.bfloat16().float(), 1.0))
    first = check(maker, Does(lambda _, normal: normal.rsample())).first_failure
    assert first.module == "2" and "the fault is in 1," in first.reason
