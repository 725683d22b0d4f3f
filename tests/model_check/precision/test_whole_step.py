"""Faults that a plain comparison of one step would miss: behind zeros, in choices, dropout, recompute and buffers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nbpkg
from nbpkg.model_check.precision import needs, storage
from tests.model_check.precision.models import Does, around, batch, codes, finding, squares, tiny, wrong
from tests.model_check.precision.recorded_models import Skewed, skew


def new_lora():
    parts = {"base": nn.Linear(16, 16), "a": nn.Linear(16, 4, bias=False), "b": nn.Linear(4, 16, bias=False)}
    nn.init.zeros_(parts["b"].weight)
    return around(Does(lambda self, x: self.base(x) + self.b(self.a(x)), **parts))


@pytest.mark.parametrize(
    ("fault", "direction"), [({"forward": 2}, "forward"), ({"backward": -1}, "backward")]
)
def test_a_new_lora_hides_no_fault(fault, direction, compare):
    trusted = new_lora()
    model = copy.deepcopy(trusted)
    assert compare(model, trusted, batch(), dtype="bfloat16").ok
    skew(model[1].a if direction == "backward" else model[1].b, **fault)
    result = compare(model, trusted, batch(), dtype="bfloat16")
    assert wrong(result) == [["1.a" if direction == "backward" else "1.b", direction, "fail"]]
    assert not model[1].b.weight.any()


@pytest.mark.parametrize("check", [nbpkg.precision, nbpkg.sweep_model])
def test_a_new_models_weights_are_left_as_found(check):
    model = new_lora()
    model[0].requires_grad_(False)
    for parameter in model.parameters():
        parameter.data /= 64
    before = copy.deepcopy(model.state_dict())
    assert check(model, batch()).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_norm_whose_backward_forgets_its_weight_of_ones():
    def norm(self, x):
        if x.dtype == torch.float64:
            return x * self.weight
        return x.detach() * self.weight + (x - x.detach())

    result = nbpkg.precision(around(Does(norm, weight=nn.Parameter(torch.ones(16)))), batch())
    assert wrong(result) == [["1", "backward", "fail"]] and "new_weights" in codes(result)


def test_a_fault_in_the_scores_of_attention_that_tiny_weights_make_uniform(compare):
    (model, inputs), trusted = tiny(layers=1, hidden_size=16), tiny(layers=1, hidden_size=16)[0]
    model.model.layers[0].self_attn.scaling *= 1.5
    assert (
        compare(model, trusted, inputs, dtype="bfloat16").first_failure.module == "model.layers.0.self_attn"
    )


def test_one_wrong_token_of_many_and_a_buffer_that_its_dtype_keeps_from_changing():
    lose_one = Does(
        lambda _, x: x if x.dtype == torch.float64 else torch.cat([x[:-1], x[-1:] - x[-1:].detach()])
    )
    result = nbpkg.precision(around(lose_one), batch(8192, 16), dtype="bfloat16", modules="1")
    assert not result.ok and "wrong_row" in codes(result)
    average = Does(
        lambda self, x: x + 0 * self.mean.lerp_(x.detach().mean(0), 1e-4), mean=torch.full([16], 3.0)
    )
    assert "stuck_buffer" in codes(nbpkg.precision(around(average), batch(), dtype="bfloat16"))


def test_a_model_that_ends_in_a_new_layer_norm_passes_with_the_default_loss():
    assert nbpkg.precision(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), batch()).ok


def router(bias, dtype=torch.float32):
    def route(self, x):
        scores = self.gate(x).to(dtype or x.dtype).sigmoid()
        chosen = (scores + self.bias).topk(8).indices
        return self.out(scores * torch.zeros_like(scores).scatter(1, chosen, 1)).to(x.dtype)

    return Does(route, gate=nn.Linear(16, 256), bias=bias, out=nn.Identity())


@pytest.mark.parametrize("scores", [torch.float32, None])
def test_a_router_whose_bias_is_cast(scores, tmp_path):
    model = router(torch.empty(256).uniform_(6.82, 7.06), scores)
    result = nbpkg.precision(model, batch(128, 16), dtype="bfloat16", loss=squares)
    assert wrong(result) == [["Does", "forward", "fail"]] and "buffer bias" in result.first_failure.reason
    path = nbpkg.record(model, batch(128, 16), tmp_path / "step", loss=squares)
    result = nbpkg.precision(model, batch(128, 16), reference=path, dtype="bfloat16", loss=squares)
    assert "buffer bias" in result.first_failure.reason
    assert nbpkg.precision(model, batch(128, 16), autocast="bfloat16", loss=squares).ok
    assert not nbpkg.precision(model.bfloat16(), batch(128, 16).bfloat16(), loss=squares).ok
    assert nbpkg.precision(router(torch.randn(256) / 100), batch(128, 16), dtype="bfloat16", loss=squares).ok


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("noise", [nn.Dropout(0.1), Does(lambda _, x: x * (torch.rand_like(x) > 0.3))])
def test_a_checkpoint_must_preserve_the_rng(noise, reentrant):
    def run(self, x):
        return checkpoint(self.block, x, use_reentrant=reentrant, preserve_rng_state=self.preserves)

    model = around(Does(run, block=around(noise), preserves=True))
    assert nbpkg.precision(model, batch()).ok
    model[1].preserves = False
    result = nbpkg.precision(model, batch())
    assert result.first_failure.module == "1.block.1" and "recompute" in codes(result)


def test_a_recompute_that_uses_another_layers_indices():
    def attend(self, x):
        scores = self.scores(x)
        if not self.cache.get("is_forward_over"):
            self.cache["indices"] = scores.detach().topk(4).indices
        return x * scores.gather(1, self.cache["indices"]).sum(1, keepdim=True).tanh()

    def run(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        cache["is_forward_over"] = True
        return x

    cache = {}
    layers = nn.ModuleList(Does(attend, scores=nn.Linear(16, 16), cache=cache) for _ in range(2))
    result = nbpkg.precision(Does(run, layers=layers), batch())
    assert result.first_failure.module == "layers.0" and "recompute" in codes(result)


class Unscaled(nn.Dropout):
    def forward(self, x):
        return super().forward(x) * (1 - self.p)


@pytest.mark.parametrize("kernel", ["subclass", "no scale", "no scale in backward", "another p"])
def test_dropout_is_judged_given_its_mask(kernel, monkeypatch):
    def dropout(x, p=0.5, training=True, inplace=False):
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(dropout, (x,), x, p=p, training=training)
        factors = {"no scale": (1 - p, 1 - p), "no scale in backward": (1, 1 - p)}.get(kernel, (1, 1))
        return Skewed.apply(torch.dropout(x, 3 * p if kernel == "another p" else p, training), *factors)

    monkeypatch.setattr(functional, "dropout", dropout)
    layer = Unscaled(0.1) if kernel == "subclass" else Does(lambda _, x: functional.dropout(x, 0.1))
    result = nbpkg.precision(around(layer), batch(), dtype="bfloat16")
    assert wrong(result) == [["1", "forward", "fail"]] and "dropout" in result.verdict.headline


def test_another_dropout_probability(compare):
    trusted = around(nn.Dropout(0.1))
    model = copy.deepcopy(trusted)
    model[1].p = 0.6
    assert "p = 0.6 here, and 0.1" in compare(model, trusted, batch()).verdict.headline


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"autocast": "bfloat16"}])
def test_buffers_are_compared_after_the_step(options, compare):
    trusted = around(nn.BatchNorm1d(16))
    model = copy.deepcopy(trusted)
    assert compare(model, trusted, batch(), loss=squares, **options).ok
    for model[1].momentum in (0.9, 0.0, 0.11):
        result = compare(model, trusted, batch(), loss=squares, **options)
        assert wrong(result) == [["1", "forward", "fail"]] and "buffer running_" in result.verdict.headline


def test_a_weight_or_a_batch_is_blamed_for_its_nan():
    model, inputs = tiny(layers=1)
    result = nbpkg.precision(model, inputs | {"labels": torch.full_like(inputs["labels"], -100)})
    assert "every label" in finding(result, "bad_batch").text and result.verdict.status == "fail"
    model.model.layers[0].mlp.up_proj.weight.data[1, 2] = torch.nan
    result = nbpkg.precision(model, inputs)
    assert "mlp.up_proj.weight holds NaN" in result.verdict.headline and result.failures.empty


@pytest.mark.slow
@pytest.mark.old_torch
def test_a_step_on_disk_gives_the_same_answer(monkeypatch):
    model, inputs = tiny(layers=2)
    skew(model.model.layers[0].mlp.act_fn, backward=1.5)
    trusted = tiny(layers=2)[0]
    options = [{"reference": trusted}, {"modules": "model.layers.0"}]
    in_memory = [nbpkg.precision(model, inputs, **each).table for each in options]
    for module, name in [(needs, "_SMALL"), (needs, "IN_MEMORY"), (storage, "IN_MEMORY")]:
        monkeypatch.setattr(module, name, -1)
    for each, expected in zip(options, in_memory, strict=True):
        table = nbpkg.precision(model, inputs, **each).table
        assert table.status.tolist() == expected.status.tolist()
        assert table.error.tolist() == pytest.approx(expected.error.tolist(), abs=1e-6)
    without_parameters = Does(lambda _, x: functional.rrelu(x, training=True))
    assert nbpkg.precision(without_parameters, batch().requires_grad_(), loss=squares).ok


def test_a_step_that_cannot_fit_is_refused_with_advice_that_works(monkeypatch, tmp_path, capsys):
    model, inputs = tiny(layers=4)
    monkeypatch.setattr(needs, "_SMALL", 0)
    monkeypatch.setattr(needs, "_LONG", 0)
    whole = nbpkg.record(model, inputs, tmp_path / "step").stat().st_size
    assert "this needs about" in capsys.readouterr().err
    with pytest.raises(nbpkg.Error, match=r'max_gib.* from 16 to \d+ tokens.*modules="model.layers.0"'):
        nbpkg.record(model, inputs, tmp_path / "step", max_gib=whole / 3 / 2**30)
    nbpkg.record(model, inputs, tmp_path / "step", max_gib=whole / 3 / 2**30, modules="model.layers.0")
    monkeypatch.setattr(needs, "free_bytes", lambda _: 2**18)
    with pytest.raises(nbpkg.Error, match=r"of host memory, and 256 KiB is free\. Shorten"):
        nbpkg.precision(model, inputs)
