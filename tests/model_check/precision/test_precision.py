import copy

import pytest
import torch

import nbpkg
from tests.extraction.test_discovered import FAMILIES
from tests.model_check.precision.models import tiny

SHALLOW = {
    "llama": {"num_hidden_layers": 1},
    "qwen3-moe": {"num_hidden_layers": 2},
    "gpt2": {"n_layer": 1},
    "bert": {"num_hidden_layers": 1},
    "t5": {"num_layers": 1},
    "vit": {"num_hidden_layers": 1},
    "hiera": {"depths": [1, 1, 1]},
    "megatron-gpt": {"num_layers": 1},
}


def small(name):
    options = {} if name in ("vit", "hiera") else {"seq_length": 16}
    return nbpkg.example(name, micro_batch=2, **options | SHALLOW.get(name, {}))


@pytest.mark.slow
@pytest.mark.old_torch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", [*FAMILIES, "megatron-gpt"])
def test_no_false_alarm(name, dtype):
    result = nbpkg.precision(*small(name), dtype=dtype)
    assert result.ok and result.first_failure is None, result.failures
    assert set(result.table.status) == {"pass"} and set(result.table.direction) == {"forward", "backward"}


def in_backward(change):
    def fault(x):
        x = x.clone()
        x.register_hook(change)
        return x

    return fault


FAULTS = {
    "scaled": (lambda x: x + 0.05 * x.detach(), "forward", "fail"),
    "a channel lost": (lambda x: x - x.detach() * (torch.arange(64) == 63).to(x), "forward", "fail"),
    "NaN": (lambda x: x + torch.zeros(64).index_fill(0, torch.tensor(3), torch.nan).to(x), "forward", "nan"),
    "scaled gradient": (in_backward(lambda g: g * 1.05), "backward", "fail"),
    "infinite gradient": (in_backward(lambda g: g / 0), "backward", "nan"),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named_and_does_not_spread(fault, dtype):
    (model, inputs), (change, direction, status) = tiny(layers=1), FAULTS[fault]
    trusted = copy.deepcopy(model)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: change(output))
    result = nbpkg.precision(model, inputs, reference=trusted, dtype=dtype)
    assert result.failures[["module", "direction", "status"]].to_numpy().tolist() == [
        ["model.layers.0.mlp", direction, status]
    ]
    assert result.first_failure.module in repr(result) and result.plot().texts


def test_a_hidden_cast_and_an_overflow_need_no_reference():
    model, inputs = tiny("gpt2")
    before = copy.deepcopy(model.state_dict())
    with model.transformer.h[0].ln_2.register_forward_hook(lambda _, __, x: x.half().to(x.dtype)):
        assert nbpkg.precision(model, inputs).first_failure.module == "transformer.h.0.ln_2"
    with model.transformer.h[1].ln_1.register_forward_hook(lambda _, __, x: x * 6e4 / 6e4):
        first = nbpkg.precision(model, inputs, dtype="float16").first_failure
    assert (first.module, first.status) == ("transformer.h.1.ln_1", "nan")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training and all(each.grad is None for each in model.parameters())
