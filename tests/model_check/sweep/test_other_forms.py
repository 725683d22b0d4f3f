"""A device may save anything for its backward. Only its outputs and its gradients are judged."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nbpkg
from tests.model_check.sweep.other_forms import FORMS, Applying, OtherForm, aten
from tests.model_check.sweep.test_sweep_model import Spoiling

pytestmark = pytest.mark.slow

X = torch.randn(4, 3, 12, 12, generator=torch.Generator().manual_seed(0))
WEIGHTS = torch.randn(4000, generator=torch.Generator().manual_seed(1))


def around(layer):
    """After ReLU, a pooling's windows are full of ties."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), layer)


def loss(y):
    return (y.float() * WEIGHTS[: y.numel()].view(y.shape)).sum()


def swept(model, **options):
    return nbpkg.sweep_model(model, X, loss=loss, progress=False, **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FORMS)
def test_a_correct_form_passes_and_a_wrong_backward_fails(name, dtype):
    layer, *form = FORMS[name]
    form.append(torch.float32 if "CTC" in name else getattr(torch, dtype))  # it has no half kernel
    with OtherForm(*form):
        result = swept(around(layer()), dtype=dtype)
        assert result.ok and "not judged" not in "".join(result.table.message), result
        assert nbpkg.precision(around(layer()), X, loss=loss, dtype=dtype).ok
    with OtherForm(*form, error=0.05):
        failures = swept(around(layer()), dtype=dtype).failures
        assert failures[["module", "direction"]].to_numpy().tolist() == [["2", "backward"]]
        first = nbpkg.precision(around(layer()), X, loss=loss, dtype=dtype).first_failure
        assert (first.module, first.direction) == ("2", "backward")


@pytest.mark.parametrize("name", [name for name in FORMS if "pooling" in name])
def test_a_recording_compares_across_forms_in_both_directions(name, tmp_path):
    layer, *form = FORMS[name]
    model, path = around(layer()), tmp_path / "step.safetensors"
    nbpkg.record(model, X, path, loss=loss)
    for dtype in (torch.float32, torch.bfloat16):
        with OtherForm(*form, dtype):
            assert nbpkg.precision(model, X, loss=loss, reference=path, dtype=dtype).ok
        with OtherForm(*form, dtype, error=0.05):
            assert (
                nbpkg.precision(model, X, loss=loss, reference=path, dtype=dtype).first_failure.module == "2"
            )
    with OtherForm(*form):
        nbpkg.record(model, X, path, loss=loss)
    assert nbpkg.precision(model, X, loss=loss, reference=path).ok


@pytest.mark.parametrize("gradient", [0, 1, 2])
def test_long_sums_in_half_precision_excuse_no_wrong_gradient_of_a_norm(gradient):
    def spoil(gradients, *_):
        gradients[gradient].mul_(0.95)

    model = around(nn.LayerNorm(10))
    with Spoiling(aten.native_layer_norm_backward.default, spoil, torch.bfloat16):
        failures = swept(model, dtype="bfloat16").failures
    assert failures.operator.tolist() == ["aten.native_layer_norm.default"]


@pytest.mark.parametrize(
    "function",
    [
        torch.linalg.svdvals,
        lambda x: torch.matmul(*torch.linalg.svd(x)[::2]),
        lambda x: torch.linalg.eigh(x + x.mT)[1].square(),
    ],
)
def test_a_singular_vector_may_have_either_sign(function):
    assert swept(nn.Sequential(nn.Linear(12, 12), Applying(function))).failures.empty


def test_the_gradient_is_not_the_users_own_random_input():
    torch.manual_seed(0)
    model, x = nn.BatchNorm1d(3), torch.randn(4, 3, 5, requires_grad=True)
    with Spoiling(aten.native_batch_norm_backward.default, lambda gradients, *_: gradients[0].mul_(1.05)):
        assert len(nbpkg.sweep_model(model, x, loss=loss, progress=False).failures) == 1


def test_a_pooling_that_sends_its_gradient_to_no_maximum_fails():
    layer, forward, backward, *_ = FORMS["max pooling takes the last of equals"]
    with OtherForm(forward, backward, lambda out, *_: (out[0], out[1].roll(1, 1)), lambda named: {}):
        assert swept(around(layer())).failures.direction.tolist() == ["backward"]
        assert nbpkg.precision(around(layer()), X, loss=loss).first_failure.module == "2"


class Kept(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.norm, self.way = nn.BatchNorm2d(8), way

    def forward(self, x):
        with torch.autograd.graph.save_on_cpu(pin_memory=False) if self.way == "offloaded" else nullcontext():
            if self.way.endswith("checkpoint"):
                function = lambda x: functional.batch_norm(x, None, None, training=True)  # noqa: E731
                return checkpoint(function, x, use_reentrant=self.way == "reentrant checkpoint")
            return self.norm(x)


@pytest.mark.parametrize("way", ["offloaded", "checkpoint", "reentrant checkpoint"])
def test_saved_outputs_may_be_offloaded_or_recomputed(way):
    _, *form = FORMS["batch norm saves the variance"]
    with OtherForm(*form):
        assert swept(around(Kept(way))).ok
    with OtherForm(*form, error=0.05):
        assert set(swept(around(Kept(way))).failures.operator) == {"aten.native_batch_norm.default"}


def _unpooled(x):
    return functional.max_unpool2d(*functional.max_pool2d(x, 2, return_indices=True), 2)


def _listed(x):
    y, indices = functional.max_pool2d(x, 2, return_indices=True)
    return y * indices.tolist()[0][0][0][0]


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (_unpooled, "max_pool2d_with_indices"),
        (_listed, "max_pool2d_with_indices"),
        (lambda x: sum(torch.native_layer_norm(x, [10], None, None, 1e-5)), "native_layer_norm"),
    ],
)
def test_an_output_that_the_model_uses_is_judged(function, operator):
    assert swept(around(Applying(function))).ok
    with Spoiling(getattr(aten, operator).default, lambda outputs, *_: outputs[1].zero_()):
        first = swept(around(Applying(function))).failures.iloc[0]
    assert (first.operator, first.direction) == (f"aten.{operator}.default", "forward")


def test_a_used_output_that_no_reference_gives_is_not_a_pass():
    norm = Applying(
        lambda x: x * torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[2][0].detach()
    )
    assert "the model uses outputs that its reference does not give" in repr(swept(around(norm)))


def test_a_wrong_backward_is_exported_with_its_forward(tmp_path):
    layer, *form = FORMS["group norm swaps its statistics"]
    with OtherForm(*form, error=0.05):
        script = swept(around(layer())).export(tmp_path / "case") / "reproduce.py"
    assert subprocess.run([sys.executable, script]).returncode == 0  # torch's own kernel is right
