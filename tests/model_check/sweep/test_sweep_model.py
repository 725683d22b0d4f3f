"""The operator calls of a model: which are found, and the result of each."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import nbpkg
from nbpkg.cli import main
from nbpkg.model_check.sweep.references import BUILT_IN

WHEELS = sorted(Path(__file__).parents[3].glob("build/ascend-wheels/torch_npu-*.whl"))
X = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))


@torch.library.custom_op("swept::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    """Wrong in its last column, for widths that 8 does not divide, and never in float64."""
    result = x / (1 + x.abs())
    if x.shape[-1] % 8 and x.dtype != torch.float64:
        result[..., -1] = 0
    return result


softsign.register_autograd(
    lambda ctx, gradient: gradient / (1 + ctx.saved_tensors[0].abs()) ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


class Cube(torch.autograd.Function):
    """Its gradient lacks the factor 3, in every dtype."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] ** 2


class InNumpy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(np.tanh(x.detach().numpy())))
    backward = staticmethod(lambda ctx, gradient: gradient)


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net(*functions, widths=(16, 16, 16)):
    torch.manual_seed(0)
    layers = [nn.Linear(*pair) for pair in pairwise(widths)]
    return nn.Sequential(*(each for layer in layers for each in (layer, *map(Then, functions))))


def swept(model, inputs=X, **options):
    return nbpkg.sweep_model(
        model, inputs, loss=lambda y: y.float().square().mean(), progress=False, **options
    )


def codes(result):
    return {each.code for each in result.verdict.findings}


def faulty():
    return net(softsign, widths=(16, 16, 13)), X


def test_repeated_layers_add_only_to_the_counts():
    shallow, deep = (swept(net(torch.tanh, widths=[16] * (depth + 1))) for depth in (2, 20))
    rows = deep.table.set_index("operator")
    assert len(shallow.table) == len(deep.table) and deep.ok
    assert rows.loc["aten.addmm.default", ["module", "shapes", "direction", "calls"]].tolist() == [
        "0",
        "16, 6×16, 16×16",
        "forward",
        20,
    ]
    assert rows.loc["aten.tanh_backward.default", ["module", "direction", "calls"]].tolist() == [
        "39",
        "backward",
        20,
    ]
    held = [
        sum(each.nbytes for call in result._calls.calls.values() for each in call.arguments.tensors)
        for result in (shallow, deep)
    ]
    assert held[0] == held[1]


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}, {"autocast": "bfloat16"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_no_false_alarm(family, options):
    sizes = {
        "llama": {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48},
        "gpt2": {"n_layer": 1, "n_embd": 32},
    }
    model, inputs = nbpkg.example(family, seq_length=16, vocab_size=64, **sizes[family])
    before = {name: each.clone() for name, each in model.state_dict().items()}
    result = nbpkg.sweep_model(model, inputs, progress=False, **options)
    assert result.ok and (result.table.status == "pass").mean() > 0.9, result
    assert not result.table.operator.str.contains("for_cpu").any()
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert all(each.grad is None for each in model.parameters())


def test_a_fault_is_traced_to_its_operator_and_shape_and_can_be_exported(tmp_path):
    result = swept(*faulty())
    assert result.failures[["operator", "module", "shapes"]].to_numpy().tolist() == [
        ["swept.softsign.default", "3", "6×13"]
    ]
    assert "swept.softsign on 6×13, in the forward of 3" in repr(result) and not result.ok
    assert {position[1] for position in result.replay().worst.position} == {12}
    assert result.replay(implementation=functional.softsign).status == "pass"
    script = result.export(tmp_path / "case") / "reproduce.py"
    assert '"torch:ops.swept.softsign.default"' in (tmp_path / "case" / "case.json").read_text()
    assert subprocess.run([sys.executable, script, "torch.nn.functional:softsign"]).returncode == 0

    again = nbpkg.load(result.save(tmp_path / "a.json"))
    assert again == result and set(again.compare(result).change) == {"still passing", "still failing"}
    assert "swept.softsign.default" in [label.get_text() for label in again.plot().get_yticklabels()]
    with pytest.raises(nbpkg.Error, match="holds no tensors"):
        again.replay()


def test_a_call_keeps_its_strides_and_what_it_writes_to():
    result = swept(net(lambda x: x.clone()[:, ::2].mul_(2).repeat(1, 2)))
    (row,) = result.table.index[result.table.operator == "aten.mul_.Tensor"]
    assert result.ok and result.replay(row).inputs[0].stride() == (16, 2)


def test_a_wrong_formula_needs_a_reference_and_the_verdict_says_so():
    assert swept(net(Cube.apply)).verdict.findings[0].code == "no_reference"
    result = swept(net(Cube.apply), references={"Cube": lambda x: x**3})
    assert result.failures[["operator", "direction"]].to_numpy().tolist() == [["Cube", "backward"]]
    with pytest.raises(nbpkg.Error, match="never calls"):
        swept(net(), references={"Cube": abs})


def test_an_attention_operators_argument_named_p_is_not_taken_for_dropout():
    @torch.library.custom_op("swept::attention_values", mutates_args=())
    def attention_values(p: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return p @ v

    model = nn.Sequential(Then(lambda x: attention_values((x @ x.T).softmax(-1), x)), nn.Linear(16, 4))
    result = swept(model, references={"swept.attention_values": torch.matmul})
    assert result.ok and "dropout_off" not in codes(result), result


class Spoiling(TorchDispatchMode):
    """Simulates a device on which one operator is wrong, in one dtype."""

    def __init__(self, operator, spoil, dtype=torch.float32):
        super().__init__()
        self.operator, self.spoil, self.dtype = operator, spoil, dtype

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func is self.operator and args[0].dtype == self.dtype:
            self.spoil(result, *args)
        return result


@pytest.mark.parametrize(
    ("function", "operator", "spoil"),
    [
        (
            lambda x: x + x @ torch.zeros(16, 16),
            "mm",
            lambda y, _, b: y.mul_(-5) if len(y) == 6 and b.is_contiguous() and (b >= 0).all() else 0,
        ),
        (lambda x: x[2:].sin(), "sin", lambda y, x: y.mul_(1.1 if x.storage_offset() else 1)),
        (nn.BatchNorm1d(16), "native_batch_norm", lambda _, x, w, b, mean, *__: mean is None or mean.add_(1)),
    ],
    ids=["behind zeros", "at an offset", "running statistics"],
)
def test_faults_that_the_steps_own_outputs_would_hide(function, operator, spoil):
    assert swept(net(function)).ok
    with Spoiling(getattr(torch.ops.aten, operator).default, spoil):
        result = swept(net(function))
        assert (
            set(result.failures.operator) == {f"aten.{operator}.default"} and result.replay().status == "fail"
        )


def test_a_function_may_return_other_things_and_a_loss_must_be_finite():
    class Labelled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: (x * 2, 3, "a"))
        backward = staticmethod(lambda ctx, gradient, *_: gradient * 2)

    assert swept(net(lambda x: Labelled.apply(x)[0]), references={"Labelled": lambda x: x * 2}).ok
    result = swept(net(torch.log))
    assert not result.ok and "loss_not_finite" in codes(result)


def filled_by_numpy(x):
    blank = torch.empty_like(x)
    blank.numpy()[:] = 1
    return x * blank


@pytest.mark.parametrize(
    ("function", "level", "words"),
    [
        (lambda x: x + torch.randn_like(x), "note", "randn_like"),
        (InNumpy.apply, "inconclusive", "it computes outside torch's operators"),
        (filled_by_numpy, "inconclusive", "an operator reads values that no operator wrote"),
    ],
)
def test_what_cannot_be_judged_is_named(function, level, words):
    result = swept(net(function))
    first = result.verdict.findings[0]
    assert first.level == level and words in first.text and result.failures.empty


def test_ties_batch_norms_and_recurrent_layers():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.lstm = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.LSTM(3, 3)

        def forward(self, x):
            pooled = functional.max_pool2d(self.norm(self.conv(x)).relu(), 2)
            return self.lstm(pooled.flatten(0, 1))[0].relu().topk(2, sorted=False).values.max(-1).values

    torch.manual_seed(0)
    result = swept(Mixed(), torch.randn(2, 1, 8, 8))
    assert result.ok and not result.table.operator.str.contains("mkldnn").any(), result


def test_an_operator_that_raises_is_a_row_and_a_model_that_does_is_an_error():
    result = swept(net(lambda x: x @ torch.ones(16, 16, dtype=torch.float16)))
    assert result.failures.operator.tolist() == ["aten.mm.default"] and "step_stopped" in codes(result)
    with pytest.raises(nbpkg.Error, match=r"The model fails .* ZeroDivisionError"):
        swept(net(lambda x: 1 / 0))


@pytest.mark.skipif(not WHEELS, reason="needs torch_npu's wheels")
def test_the_verdict_warns_of_what_would_fall_back():
    result = swept(net(lambda x: (x.abs() + 1).lgamma().double().cos().float()), torch_npu=WHEELS[0])
    warnings = {each.code: each.text for each in result.verdict.findings if each.level == "warning"}
    assert list(warnings) == ["float64", "cpu_fallback"] and "lgamma, digamma" in warnings["cpu_fallback"]
    assert "wheel" in codes(result) and result.ok
    assert set(result.table.npu[result.table.operator == "aten.addmm.default"]) == {"native"}


@pytest.mark.parametrize("layout", ["BNSD", "BSND", "BSH", "SBH"])
def test_the_vendors_attention_has_a_reference_in_each_layout(layout):
    query, key, value = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)
    expected = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, scale=0.3, enable_gqa=True
    )
    arranged = {
        "BNSD": lambda x: x,
        "BSND": lambda x: x.transpose(1, 2),
        "BSH": lambda x: x.transpose(1, 2).flatten(2),
        "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
    }[layout]
    mask = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
    reference = BUILT_IN["npu.npu_fusion_attention.default"]
    found = reference(
        *map(arranged, (query, key, value)), 4, layout, atten_mask=mask, scale=0.3, sparse_mode=2
    )
    torch.testing.assert_close(found, arranged(expected))


def with_a_loss():
    return nn.Sequential(faulty()[0], Then(torch.sum)), X


def test_the_command_takes_a_model(tmp_path, capsys):
    assert main(["sweep", f"{__name__}:with_a_loss", "-o", str(tmp_path / "a.json")]) == 1
    assert (
        "swept.softsign on 6×13" in capsys.readouterr().out
        and len(nbpkg.load(tmp_path / "a.json").failures) == 1
    )


@pytest.mark.slow
def test_isolation_and_ranks_give_the_same_rows():
    columns = ["operator", "shapes", "status"]
    plain = nbpkg.sweep_model(*with_a_loss(), progress=False).table[columns]
    assert nbpkg.sweep_model(*with_a_loss(), isolate=True, progress=False).table[columns].equals(plain)
    assert nbpkg.launch("sweep", f"{__name__}:with_a_loss", processes=2).table[columns].equals(plain)


def test_it_runs_where_torchs_test_helpers_have_frozen_the_global_flags(monkeypatch):
    monkeypatch.setitem(
        torch.backends.disable_global_flags.__globals__, "__allow_nonbracketed_mutation_flag", False
    )
    assert nbpkg.sweep_model(torch.nn.Linear(4, 4), torch.randn(2, 4), loss=torch.sum).ok
    assert torch.backends.mkldnn.enabled
