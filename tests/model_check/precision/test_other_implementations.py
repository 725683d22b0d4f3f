"""A fused or patched model against the plain one, with `reference=` and through a recording."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

import nbpkg
from tests.model_check.precision.models import Does, around, batch, codes, squares, tiny, wrong
from tests.model_check.precision.recorded_models import Skewed

pytestmark = pytest.mark.slow


def variable_length(module, query, key, value, mask, scaling, factor=1, **_):
    """Attends within each row's real tokens, and gives zeros at its padding, as flash attention does."""
    output = torch.zeros_like(query)
    for row, is_real in enumerate(mask.bool()):
        parts = [each[row : row + 1, :, is_real] for each in (query, key, value)]
        output[row, :, is_real] = functional.scaled_dot_product_attention(
            *parts, is_causal=True, scale=scaling * factor
        )[0]
    return output.transpose(1, 2), None


for name, function in [("varlen", variable_length), ("wrong_scale", partial(variable_length, factor=2))]:
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, lambda attention_mask=None, **_: attention_mask)


def padded(attention, side="left"):
    model, inputs = tiny(layers=1, attn_implementation=attention, initializer_range=0.1)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, slice(5) if side == "left" else slice(11, None)] = 0
    labels = inputs["labels"].masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    return model, inputs | {"attention_mask": mask, "labels": labels}


@pytest.mark.parametrize(
    ("here", "there", "side", "dtype"),
    [
        ("sdpa", "eager", "left", None),
        ("eager", "varlen", "right", None),
        ("varlen", "sdpa", "left", "bfloat16"),
    ],
)
def test_attention_implementations_agree(here, there, side, dtype, compare):
    model, inputs = padded(here, side)
    result = compare(model, padded(there, side)[0], inputs, dtype=dtype)
    assert result.ok, result


def test_a_wrong_scale_is_named_and_so_is_padding_that_reaches_the_loss(compare):
    (model, inputs), trusted = padded("wrong_scale"), padded("eager")[0]
    assert wrong(compare(model, trusted, inputs)) == [
        ["model.layers.0.self_attn", x, "fail"] for x in ("forward", "backward")
    ]
    result = compare(padded("varlen")[0], trusted, inputs | {"labels": inputs["input_ids"]})
    assert result.first_failure.module == "model.layers.0.self_attn"


def test_rows_that_have_no_gradient_only_because_of_the_fault(compare):
    trusted = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))
    model = copy.deepcopy(trusted)
    model[0].register_forward_hook(lambda _, __, y: torch.cat([y[:-1], y[-1:] - y[-1:].detach()]))
    assert wrong(compare(model, trusted, batch())) == [["0", "forward", "fail"]]


def test_checkpointing_on_one_side(compare):
    model, inputs = tiny("gpt2", layers=1)
    model.gradient_checkpointing_enable()
    assert compare(model, tiny("gpt2", layers=1, attn_implementation="eager")[0], inputs).ok


def plain_mlp(self, x):
    return self.down(self.act(self.gate(x)) * self.up(x))


def fused_mlp(self, x):
    weight = Skewed.apply(self.gate_up, 1, self.gradient_factor)
    gate, up = (x @ weight).chunk(2, -1) if self.splits_features else (x @ weight).view(2, -1, 16)
    return self.down(functional.silu(gate) * up)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fused_module_in_place_of_several(dtype, compare):
    linears = {name: nn.Linear(16, 16, bias=False) for name in ("gate", "up", "down")}
    trusted = around(Does(plain_mlp, act=nn.SiLU(), **linears))
    model, joined = copy.deepcopy(trusted), torch.cat([linears["gate"].weight, linears["up"].weight])
    model[1] = Does(fused_mlp, down=model[1].down, gate_up=nn.Parameter(joined.detach().t().contiguous()))
    model[1].splits_features, model[1].gradient_factor = True, 1
    check = partial(compare, model, trusted, batch(), dtype=dtype, loss=squares)
    assert check().ok
    model[1].gradient_factor = 1.1
    assert wrong(check()) == [["1", "backward", "fail"]]
    model[1].splits_features = False  # as a SwiGLU that splits on the first dimension
    assert wrong(check())[0] == ["1", "forward", "fail"]


@pytest.mark.parametrize(("dtype", "factor"), [("float32", 1.1), ("bfloat16", 0)])
def test_the_small_gradient_of_one_part_of_a_fused_weight(dtype, factor, compare):
    trusted = around(
        Does(lambda self, x: self.q(x) / 100 + self.v(x), q=nn.Linear(16, 16), v=nn.Linear(16, 16))
    )
    parts = {
        name: torch.cat([getattr(each, name) for each in trusted[1].children()])
        for name in ("weight", "bias")
    }
    model = copy.deepcopy(trusted)
    model[1] = Does(lambda self, x: (y := self.qv(x))[:, :16] / 100 + y[:, 16:], qv=nn.Linear(16, 32))
    model[1].qv.load_state_dict(parts)
    assert compare(model, trusted, batch(), dtype=dtype, loss=squares).ok
    model[1].qv.weight.register_hook(lambda gradient: torch.cat([gradient[:16] * factor, gradient[16:]]))
    assert wrong(compare(model, trusted, batch(), dtype=dtype, loss=squares)) == [["1", "backward", "fail"]]


def attention(self, x):
    parts = self.qkv(x).chunk(3, -1) if hasattr(self, "qkv") else (self.q(x), self.k(x), self.v(x))
    return functional.scaled_dot_product_attention(*(each[None] for each in parts))[0]


def fused_and_plain_attention(gain=1):
    torch.manual_seed(0)
    linears = {name: nn.Linear(16, 16) for name in "qkv"}
    for name in "qk":
        linears[name].weight.data *= gain
    trusted, fused = around(Does(attention, **linears)), nn.Linear(16, 48)
    fused.load_state_dict(
        {x: torch.cat([getattr(y, x) for y in linears.values()]) for x in ("weight", "bias")}
    )
    model = copy.deepcopy(trusted)
    model[1] = Does(attention, qkv=fused)
    return model, trusted


def test_a_sharp_softmax_in_a_fused_module_is_no_fault(compare):
    result = compare(*fused_and_plain_attention(32), batch(), dtype="bfloat16", loss=squares)
    assert result.first_failure is None and codes(result) & {"unshared", "scaled_part"}, result


def test_a_tenth_too_much_in_the_keys_part_of_a_fused_weight_in_bfloat16(compare):
    """The key's bias has a gradient that is all rounding error, and must raise no alarm."""
    model, trusted = fused_and_plain_attention()
    check = partial(compare, model, trusted, batch(), dtype="bfloat16", loss=squares)
    assert check().ok
    model[1].qkv.weight.register_hook(lambda x: torch.cat([x[:16], 1.1 * x[16:32], x[32:]]))
    assert "1.k.weight" in str(result := check()) and not result.ok, result


def test_a_renamed_weight_of_ones_that_is_ignored(compare):
    trusted = around(Does(lambda self, x: x * self.weight, weight=nn.Parameter(torch.ones(16))))
    model = copy.deepcopy(trusted)
    model[1] = Does(
        lambda self, x: x * (1 + self.gamma - self.gamma.detach()), gamma=nn.Parameter(torch.ones(16))
    )
    assert compare(model, trusted, batch(), loss=squares).first_failure.module == "1"


def test_a_module_that_detaches_its_output_is_named_and_not_its_caller(compare):
    trusted = around(Does(lambda self, x: x + self.inner(x), inner=Does(lambda _, x: x.sin())))
    model = copy.deepcopy(trusted)
    model[1].inner.function = lambda _, x: x.sin().detach()
    assert compare(model, trusted, batch()).first_failure.module == "1.inner"


def test_padded_tokens_may_go_to_other_experts(compare):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 1, "num_key_value_heads": 2}
    model, trusted = (
        nbpkg.example(
            "qwen3-moe", seq_length=16, vocab_size=64, mlp_only_layers=[], attn_implementation=each, **sizes
        )[0]
        for each in ("sdpa", "eager")
    )
    result = compare(model, trusted, padded("eager")[1])
    assert result.ok and "harmless_difference" in codes(result), result


def test_a_norm_with_a_fused_residual(compare):
    norm = Does(lambda _, x, residual=0: functional.rms_norm(x + residual, [16], eps=1e-6))
    trusted = around(Does(lambda self, x: self.norm(self.inner(x) + x), inner=nn.Linear(16, 16), norm=norm))
    model = copy.deepcopy(trusted)
    model[1].function = lambda self, x: self.norm(self.inner(x), x)
    result = compare(model, trusted, batch(), loss=squares)
    assert result.ok and "unmatched" in codes(result), result
    assert compare(trusted, model, batch(), loss=squares).ok
    model[1].function = lambda self, x: self.norm(self.inner(x), x / 2)
    assert compare(model, trusted, batch(), loss=squares).first_failure.module == "1"


def rms_norm(self, x, guesses=False):
    return functional.rms_norm(x, [16], eps=1e-6) * (
        self.weight + (guesses and bool(self.weight.mean() < 0.5))
    )


def experts(self, x, selects=True):
    weights = self.router(x).softmax(-1)
    chosen, indices = weights.topk(2)
    outputs = torch.einsum("ti,tkio->tko", x, self.weight[indices])
    return (outputs * (chosen if selects else weights[:, :2])[..., None]).sum(1)


def packed_attention(_, x, batch_first=True):
    x = x.view(8, 4, 16)  # sequence first
    rows = (x.transpose(0, 1) if batch_first else x).reshape(4, 8, 16)
    return functional.scaled_dot_product_attention(rows, rows, rows).transpose(0, 1).reshape(32, 16)


# Each is modelled on a public fix: the function, the option that plants the fault, and the module's parts.
FAULTS = {
    "1 + weight": (rms_norm, {"guesses": True}, lambda: {"weight": nn.Parameter(torch.rand(16) / 4)}),
    "all routing weights": (
        experts,
        {"selects": False},
        lambda: {"router": nn.Linear(16, 4), "weight": nn.Parameter(torch.randn(4, 16, 16))},
    ),
    "flattened as (s b)": (packed_attention, {"batch_first": False}, dict),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_of_real_fused_modules(name, compare):
    function, fault, parts = FAULTS[name]
    trusted = around(Does(function, **parts()))
    model = copy.deepcopy(trusted)
    assert compare(model, trusted, batch(), dtype="bfloat16", loss=squares).ok
    model[1].function = partial(function, **fault)
    assert wrong(compare(model, trusted, batch(), dtype="bfloat16", loss=squares))[0] == [
        "1",
        "forward",
        "fail",
    ]
