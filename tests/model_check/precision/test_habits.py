"""Habits of real models that could earn a wrong tick, a false alarm or the wrong blame."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import nbpkg


class Doing(nn.Module):
    def __init__(self, action, **parts):
        super().__init__()
        self.action = action
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.action(self, *args)


def check(*middle, **options):
    model = nn.Sequential(nn.Linear(16, 16), *middle, nn.Linear(16, 4))
    return nbpkg.precision(
        model, (torch.randn(8, 16), torch.randint(4, (8,))), loss=nn.CrossEntropyLoss(), **options
    )


def test_a_constant_made_in_half_precision():
    result = check(Doing(lambda _, x: x * torch.tensor(3072**0.5, dtype=torch.bfloat16)))
    assert result.first_failure.module == "1"


@pytest.mark.parametrize("how", ["dtype", "autocast"])
def test_bfloat16_hidden_under_float16(how):
    first = check(Doing(lambda _, x: x.bfloat16().to(x.dtype)), **{how: "float16"}).first_failure
    assert first.module == "1" and "bfloat16" in first.reason


def test_timesteps_that_a_cast_rounds():
    def forward(self, x, steps):
        return self.linear(x + self.waves(steps.to(x.dtype))[:, None])

    model = Doing(forward, linear=nn.Linear(16, 4), waves=Doing(lambda _, steps: steps.sin()))
    x, late, early = torch.randn(8, 16), torch.arange(993, 1001), torch.arange(8)
    result = nbpkg.precision(model, (x, late), dtype="bfloat16")
    assert not result.ok and result.verdict.findings[0].code == "rounded_integers"
    assert "integers in inputs[1]" in repr(nbpkg.precision(model, (x, late.float()), dtype="bfloat16"))
    assert nbpkg.precision(model, (x, early), dtype="bfloat16").ok


def test_ctc_is_no_false_alarm():
    def loss(scores, labels):
        return functional.ctc_loss(scores.log_softmax(-1), labels, [200, 200], [5, 5])

    assert nbpkg.precision(
        nn.Linear(16, 32), (torch.randn(200, 2, 16), torch.randint(1, 32, (2, 5))), loss=loss
    ).ok


def test_a_pool_whose_ties_rounding_makes():
    model = Doing(lambda self, x: functional.max_pool2d(self.conv(x) * 0.7 + 1, 2), conv=nn.Conv2d(3, 8, 3))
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
        lambda: Doing(filtered, weight=nn.Parameter(torch.randn(9, 2))),
        lambda: Doing(forces, energy=nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))),
        lambda: Doing(lambda self, x: torch.vmap(self.linear)(x), linear=nn.Linear(16, 16)),
    ],
    ids=["complex view", "gradient in forward", "vmap"],
)
def test_healthy_habits(make):
    result = check(make())
    assert result.ok, result


def test_a_fault_that_travels_inside_an_object_names_its_maker():
    maker = Doing(lambda _, x: torch.distributions.Normal(x.bfloat16().float(), 1.0))
    assert "or else that of 1 does" in repr(check(maker, Doing(lambda _, normal: normal.rsample())))
