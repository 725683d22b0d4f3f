import pytest
import torch

from nbpkg.runtime.float64 import (
    Float64Mode,
    float64_by_default,
    perturb,
    round_scaled,
    selected_values,
    unit_roundoff,
)


def test_the_mode_computes_in_float64_whatever_the_code_asks_for():
    x = torch.tensor([1 + 2**-40], dtype=torch.float64)
    with float64_by_default(), Float64Mode():
        result = x.half().sum(dtype=torch.float32) * torch.ones(1, dtype=torch.bfloat16)
        indices = x.long()
    assert torch.equal(result, x) and indices.dtype == torch.int64
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, "tf32"])
def test_a_perturbation_is_at_most_one_rounding(dtype):
    x, roundoff = torch.randn(1000, dtype=torch.float64), unit_roundoff(dtype)
    for moved in (perturb(x, roundoff), round_scaled(x, roundoff, 0.7)):
        assert roundoff / 2 < (moved / x - 1).abs().max() <= roundoff * (1 + 1e-6)
    torch.testing.assert_close(perturb(x, roundoff) - x, x - perturb(x, -roundoff), rtol=0, atol=1e-14)
    assert round_scaled(x[:1].repeat(9), roundoff, 0.7).unique().numel() == 1


def test_selected_values_invert_an_index_output():
    x = torch.randn(3, 5)
    assert torch.equal(selected_values(x, x.argmax(1), 1), x.amax(1))
    assert torch.equal(selected_values(x, x.topk(2, 0).indices, 0), x.topk(2, 0).values)
    assert selected_values(x, x.argmin(), None) == x.min()
