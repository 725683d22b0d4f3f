"""Each module is judged by the dtype that it computed in, if that dtype was expected."""

import copy

import pytest
import torch
from torch import nn

import nbpkg
from tests.model_check.precision.models import Does, around, batch, dtypes, finding, squares, tiny, wrong


def scaled(module, factor):
    """Plants a fault that the float64 reference does not have."""
    module.register_forward_hook(lambda _, __, x: x if x.dtype == torch.float64 else x * factor)


@pytest.mark.parametrize("how", ["passed", "already on", "by Accelerate"])
def test_a_correct_llama_under_autocast(how):
    model, inputs = tiny(layers=1)
    if how == "by Accelerate":
        accelerate = pytest.importorskip("accelerate")
        model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=how == "already on"):
        result = nbpkg.precision(model, inputs, autocast="bfloat16" if how == "passed" else None)
    assert result.ok and "in float32 under bfloat16 autocast" in repr(result)
    assert dtypes(result)["lm_head"] == "bfloat16" and dtypes(result)["model.norm"] == "float32"


def under(enabled):
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            return self.inner(x.float()).float()

    return Does(forward, inner=nn.Linear(16, 16))


def test_autocast_inside_one_module_excuses_no_other():
    model = around(under(enabled=True))
    scaled(model[2], 1.001)
    result = nbpkg.precision(model, batch())
    assert dtypes(result)["1.inner"] == "bfloat16" and set(result.failures.module) == {"2"}


def test_a_region_with_autocast_off_is_judged_in_float32():
    model = around(under(enabled=False))
    assert nbpkg.precision(model, batch(), autocast="bfloat16").ok
    scaled(model[1].inner, 1.001)
    assert set(nbpkg.precision(model, batch(), autocast="bfloat16").failures.module) == {"1.inner"}


def test_a_float32_part_of_a_bfloat16_model():
    model = around(
        Does(lambda self, x: self.inner(x.float()).to(x.dtype), inner=nn.Linear(16, 16))
    ).bfloat16()
    model[1].inner.float()
    result = nbpkg.precision(model, batch().bfloat16())
    assert result.ok and (dtypes(result)["0"], dtypes(result)["1.inner"]) == ("bfloat16", "float32")
    model[1].inner.register_forward_hook(lambda _, __, x: x.bfloat16().to(x.dtype))
    assert nbpkg.precision(model, batch().bfloat16()).first_failure.module == "1.inner"


def test_a_hidden_cast_is_a_fault_even_if_it_leaks_out():
    model = nn.Sequential(nn.Linear(16, 16), Does(lambda _, x: x.bfloat16()), nn.Tanh())
    assert wrong(nbpkg.precision(model, batch())) == [["1", "forward", "fail"]]


def test_half_precision_that_crosses_no_boundary_is_still_known():
    def remember(self, x):
        self.extra = x @ x.T
        return x

    def forward(self, x):
        return self.first(self.norm(x)).square().mean() + squares(self.first.extra)

    model = Does(forward, norm=nn.LayerNorm(16), first=Does(remember))
    assert nbpkg.precision(model, batch(), autocast="bfloat16").ok
    recurrent = Does(lambda self, x: self.gru(x)[0], gru=nn.GRU(16, 16, num_layers=2, dropout=0.5))
    assert nbpkg.precision(recurrent, batch(4, 2, 16), autocast="bfloat16").ok


def frequencies():
    return 10000 ** -torch.linspace(0, 1, 16)


def angles(self, x):
    return torch.arange(len(x))[:, None] * self.frequencies.float()


def rotary(style):
    """Returns a model that rotates its input by position, with the frequencies in the buffer of `table`."""
    if style == "cosines":
        table = Does(lambda self, x: angles(self, x).cos().to(x.dtype), frequencies=frequencies())
        turn = Does(lambda _, x, cosines: x * cosines)
    else:  # as in Megatron
        table = Does(angles, frequencies=frequencies())
        turn = Does(lambda _, x, angles: x * angles.cos().to(x.dtype))
    return around(Does(lambda self, x: self.turn(x, self.table(x)), table=table, turn=turn))


@pytest.mark.parametrize("style", ["cosines", "angles"])
def test_rotary_frequencies_that_a_cast_has_damaged(style):
    model, long = rotary(style), batch(4096, 16)
    result = nbpkg.precision(model, long, dtype="bfloat16")
    assert wrong(result) == [["1.table", "forward", "fail"]]
    assert "frequencies" in finding(result, "rounded_buffer").text
    assert nbpkg.precision(model, batch(), dtype="bfloat16").ok and nbpkg.precision(model, long).ok

    cast = copy.deepcopy(model).bfloat16()
    result = nbpkg.precision(cast, long.bfloat16())
    assert (
        not result.ok
        and list(result.undecided.module) == ["1.table"]
        and "frequencies" in finding(result, "rounded_buffer").text
    )
    assert wrong(nbpkg.precision(cast, long.bfloat16(), reference=model)) == [["1.table", "forward", "fail"]]
    cast[1].table.frequencies = frequencies()
    assert nbpkg.precision(cast, long.bfloat16()).ok


def test_a_llama_at_2048_tokens():
    model, inputs = tiny(layers=1, seq_length=2048, micro_batch=1, num_attention_heads=1)
    result = nbpkg.precision(model, inputs, dtype="bfloat16", modules="model.rotary_emb")
    rotary, positions = model.model.rotary_emb, torch.arange(2048)[None]
    true = rotary(torch.zeros(1), positions)
    damaged = copy.deepcopy(rotary).bfloat16()(torch.zeros(1), positions)
    errors = [float((a - b).norm() / a.norm()) for a, b in zip(true, damaged, strict=True)]
    assert wrong(result) == [["model.rotary_emb", "forward", "fail"]]
    assert result.first_failure.error == pytest.approx(max(errors), rel=0.05)


def test_large_angles_in_float32_are_no_fault():
    timesteps = Does(lambda _, x: x * (torch.arange(4000, 4032)[:, None] * frequencies()).sin())
    assert nbpkg.precision(around(timesteps), batch()).ok


def test_a_tolerance_too_wide_to_catch_a_fault_is_no_pass():
    model = around(Does(lambda _, x: (x * 301).sin()))
    result = nbpkg.precision(model, batch(), dtype="bfloat16")
    assert result.verdict.status == "inconclusive" and result.first_failure is None
    assert set(result.undecided.module) == {"1"} and set(result.undecided.status) == {"inconclusive"}
    assert result.table[result.table.status == "pass"].allowed.max() < 0.07
    assert "cannot tell" in result.plot().get_legend_handles_labels()[1] and "✓" not in result._repr_html_()
    assert nbpkg.precision(model, batch()).ok


def test_gradients_that_underflow_float16():
    model = around(nn.Tanh())
    result = nbpkg.precision(model, batch(), dtype="float16", loss=lambda y: squares(y) * 1e-5)
    assert not result.ok and finding(result, "underflow")
    assert nbpkg.precision(model, batch(), dtype="float16", loss=lambda y: squares(y) * 1024).ok


def test_a_gradient_that_is_mathematically_zero():
    def forward(self, x):
        return (x + self.shift).softmax(0)

    model = around(Does(forward, shift=nn.Parameter(batch(16))))
    for dtype in ("float32", "bfloat16"):
        assert nbpkg.precision(model, batch(), dtype=dtype, loss=lambda y: (y.float() * batch()).sum()).ok
    # This loss pulls all rows alike, which the softmax cancels. What bfloat16 leaves may be too noisy to judge.
    assert nbpkg.precision(model, batch(), dtype="float32", loss=squares).ok
    assert nbpkg.precision(model, batch(), dtype="bfloat16", loss=squares).failures.empty


def test_a_confident_classifier_is_not_blamed():
    logits, labels = batch(8, 32000), torch.arange(8)
    logits[labels, labels] = 19
    result = nbpkg.precision(nn.Identity(), (logits.requires_grad_(), labels), loss=nn.CrossEntropyLoss())
    assert result.failures.empty
    saturated = (batch().abs().add(8).requires_grad_(), torch.ones(32, 16))
    assert nbpkg.precision(nn.Sigmoid(), saturated, loss=nn.BCELoss(), dtype="bfloat16").failures.empty


def test_detr_in_bfloat16():
    pytest.importorskip("scipy")
    transformers = pytest.importorskip("transformers")
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 20}
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1, **sizes)
    labels = [{"class_labels": torch.tensor([0, 1, 1]), "boxes": torch.rand(3, 4) / 3 + 0.2}]
    inputs = {"pixel_values": batch(1, 3, 16, 16), "labels": labels}
    result = nbpkg.precision(transformers.DetrForObjectDetection(config), inputs, dtype="bfloat16")
    assert result.failures.empty and "cdist" in finding(result, "run_in_float32").text
    assert set(result.undecided.module) <= {"DetrForObjectDetection"}  # its box loss is not smooth
