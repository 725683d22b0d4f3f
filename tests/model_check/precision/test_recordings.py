"""Recording a step, and comparing another with it."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbpkg
from tests.model_check.precision.models import Does, around, batch, codes, finding, squares, tiny, wrong
from tests.model_check.precision.recorded_models import correct, skew

BF16, FP16, AUTOCAST = {"dtype": "bfloat16"}, {"dtype": "float16"}, {"autocast": "bfloat16"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "step.safetensors"


def against(there, here, inputs, path, **options):
    return nbpkg.precision(here, inputs, reference=nbpkg.record(there, inputs, path, **options), **options)


@pytest.mark.parametrize(("there", "here"), [({}, BF16), (AUTOCAST, {}), (FP16, BF16)])
def test_a_correct_model_agrees_and_a_fault_is_named(path, there, here):
    model, inputs = correct()
    nbpkg.record(model, inputs, path, loss=squares, **there)
    result = nbpkg.precision(model, inputs, reference=path, loss=squares, **here)
    assert result.ok, result
    for fault, direction in [({"forward": 1.2}, "forward"), ({"backward": 1.2}, "backward")]:
        with skew(model[6], **fault):
            result = nbpkg.precision(model, inputs, reference=path, loss=squares, **here)
        assert wrong(result) == [["6", direction, "fail"]]


def test_a_transformer_with_masks_and_tied_weights(path):
    model, inputs = tiny("gpt2", layers=1, attn_implementation="eager")
    result = nbpkg.precision(model, inputs, reference=nbpkg.record(model, inputs, path), **BF16)
    assert result.ok and "in bfloat16, with dropout off, against a recording from cpu in float32" in repr(
        result
    )
    assert nbpkg.load(result.save(path.with_suffix(".json"))) == result


def test_the_verdict_names_randomness_and_the_model_is_left_as_found(path):
    model, inputs = correct()
    model.eval()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = against(model, model, inputs, path, **BF16)
    assert "dropout off" in finding(result, "scope").text and finding(result, "random").text.endswith(" 4.")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_other_weights_and_another_batch_are_not_blamed_on_a_module(path):
    model, x = around(nn.Linear(16, 16)), batch()
    nbpkg.record(model, x, path)
    assert nbpkg.precision(copy.deepcopy(model).bfloat16(), x.bfloat16(), reference=path).ok
    with pytest.raises(nbpkg.Error, match=r"another batch: inputs\[0\] has other values"):
        nbpkg.precision(model, x.flip(0), reference=path, **BF16)
    with pytest.raises(nbpkg.Error, match=r"0\.weight requires a gradient only in the recording"):
        nbpkg.precision(copy.deepcopy(model).requires_grad_(False), x, reference=path)
    model[1].weight.data[3, 3] += 0.02
    for options in ({}, BF16):
        with pytest.raises(
            nbpkg.Error, match=r"other weights: 1.weight has other values, about (0\.\d|1)% apart\. Nothing"
        ):
            nbpkg.precision(model, x, reference=path, **options)


def test_arguments_that_are_not_tensors(path):
    model = Does(
        lambda self, x, by, _: self.inner(x, by * self.more), inner=Does(lambda _, x, by: x * by), more=1
    )
    inputs = (batch().requires_grad_(), 2, object())
    assert "inputs[2]" in finding(against(model, model, inputs, path), "batch_objects").text
    with pytest.raises(nbpkg.Error, match=r"inputs\[1\] is 3, and was 2"):
        nbpkg.precision(model, (inputs[0], 3, inputs[2]), reference=path)
    model.more = 2
    assert finding(nbpkg.precision(model, inputs, reference=path), "other_arguments").level == "fail"


def test_a_part_is_named_and_never_taken_for_the_whole(path):
    model, inputs = correct()
    whole = nbpkg.record(model, inputs, path.with_name("whole"))
    assert nbpkg.record(model, inputs, path, modules="1").stat().st_size < whole.stat().st_size
    with skew(model[0], forward=2), skew(model[6], backward=2):
        for options in ({"reference": path}, {"reference": whole, "modules": "1"}):
            result = nbpkg.precision(model, inputs, **options)
            assert (
                result.ok
                and set(result.table.module) == {"1"}
                and "the checked part (1)" in result.verdict.headline
            )
    with pytest.raises(nbpkg.Error, match="holds only 1, and not all of 5"):
        nbpkg.precision(model, inputs, reference=path, modules="5")


def test_each_call_of_a_module_is_compared_and_a_missing_one_is_no_pass(path):
    def calls(count, faulty=None):
        def run(self, x):
            for self.inner.turn in range(count):
                x = checkpoint(self.inner, x, use_reentrant=False)
            return x

        return Does(run, inner=Does(lambda self, x: x.sin() * (1.01 if self.turn == faulty else 1)))

    x = batch().requires_grad_()
    assert against(calls(3), calls(3), x, path).ok
    assert nbpkg.precision(calls(3, faulty=1), x, reference=path).first_failure.module == "inner"
    for count in (2, 4):
        assert not nbpkg.precision(calls(count), x, reference=path, modules="inner").ok


def test_what_a_module_writes_to_its_argument_is_compared(path):
    def model(by):
        writer = Does(lambda _, x: x.mul_(by).new_zeros(()))
        return Does(lambda self, x: self.writer(x) + x, writer=writer)

    result = against(model(2), model(3), batch(), path, modules="writer")
    assert wrong(result) == [["writer", "forward", "fail"]]


def test_a_gradient_that_only_one_side_has(path):
    passing, stopping = around(Does(lambda _, x: x * 1)), around(Does(lambda _, x: x.detach()))
    stopping.load_state_dict(passing.state_dict())
    assert against(passing, stopping, batch(), path).first_failure.module == "1"
    assert against(stopping, passing, batch(), path).first_failure.module == "1"


def test_a_gradient_that_is_mathematically_zero(path):
    model = around(Does(lambda self, x: (x * self.scale + self.shift).softmax(0)))
    model[1].scale, model[1].shift = nn.Parameter(torch.ones(16)), nn.Parameter(torch.ones(16))
    nbpkg.record(model, batch(), path, loss=squares, **BF16)
    assert nbpkg.precision(model, batch(), reference=path, loss=squares).failures.empty


def test_rng_calls_that_cannot_be_replayed_are_not_a_fault(path):
    there, here = (
        Does(lambda _, x: x + torch.randn_like(x)),
        Does(lambda _, x: x + torch.randn(x.t().shape).t()),
    )
    result = against(there, here, batch(), path)
    assert not result.ok and result.failures.empty and "RNG" in result.undecided.reason.iloc[0]


def test_nan_in_the_recording_is_not_blamed_on_this_device(path):
    model = around(nn.Tanh())
    with skew(model[0], forward=float("nan")):
        nbpkg.record(model, batch(), path)
    result = nbpkg.precision(model, batch(), reference=path)
    assert not result.ok and result.failures.empty


def test_a_fault_on_the_recorded_side_is_pointed_out(path):
    model = around(nn.Tanh())
    with skew(model[1], forward=1.1):
        nbpkg.record(model, batch(), path)
    assert "differs_in_float64" in codes(nbpkg.precision(model, batch(), reference=path))


def test_a_kernel_with_no_float64_form(path):
    def kernel(_, x):
        assert x.dtype != torch.float64
        return x.sin()

    model = around(Does(kernel))
    result = against(model, model, batch(), path)
    assert result.ok and "no_float64" in codes(result)
    with skew(model[1], forward=1.01):
        assert nbpkg.precision(model, batch(), reference=path).first_failure.module == "1"


def test_layouts_complex_numbers_and_empty_tensors_survive(path):
    def run(self, x):
        turned, _ = self.inner(torch.view_as_complex(x.view(32, 8, 2)).t(), x[:0])
        return turned.t().view(-1).abs()

    model = Does(run, inner=Does(lambda _, z, empty: (z * z, empty)))
    result = against(model, model, batch().requires_grad_(), path)
    assert result.ok and "float64" not in repr(result)
