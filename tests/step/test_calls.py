"""Batches, losses and autocast, as training scripts have them."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional

import nbpkg
from nbpkg.step.loss import Objective
from tests.miniature import build, table
from tests.step.training import classifier

FORWARD = 2 * 8 * (6 * 16 + 4 * 16 * 32 + 16 * 3)  # of `classifier`


def profile(*args, **options):
    return nbpkg.profile(*args, repeats=1, **options)


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x,), lambda x: [x], lambda x: {"input": x}])
def test_inputs_may_be_positional(pack):
    model, x, _ = classifier()
    assert profile(model, pack(x)).table.forward_flops.sum() == FORWARD
    blocks = nbpkg.extract(model, pack(x))
    assert torch.equal(blocks["embedding"](input=x[:2]), model[0](x[:2]))


def test_adapters_find_positional_inputs_by_name():
    model, inputs = build()
    assert nbpkg.extract(model, tuple(inputs.values()), adapters=table()).proof == "bit for bit"


@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(torch.rand(3)), functional.cross_entropy])
@pytest.mark.parametrize("pack", [lambda x: x, lambda x: {"input": x}])
def test_a_criterion_over_a_grid(criterion, pack):
    model, x, y = classifier()
    result = profile(
        model, lambda n: (pack(x[:n]), y[:n]), loss=criterion, grid={"n": [4, 8]}, dtype="bfloat16"
    )
    assert result.table.groupby("n").forward_flops.sum().tolist() == [FORWARD // 2, FORWARD]
    assert getattr(criterion, "weight", x).dtype == torch.float32


def test_a_model_that_takes_its_batch_as_one_dict():
    class Detector(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["image"])

    inputs = ({"image": torch.ones(2, 6)}, torch.ones(2, 3))
    assert profile(Detector(6, 3), inputs, loss=nn.MSELoss()).table.forward_flops.sum() == 72


@pytest.mark.parametrize(
    ("pack", "loss", "message"),
    [
        (lambda x: x, nn.CrossEntropyLoss(), r"Pass `\(x, y\)`"),
        (lambda x: {"input": x}, nn.CrossEntropyLoss(), r"Pass `\(x, y\)`"),
        (lambda x: (x, x), nn.CrossEntropyLoss, r"loss=CrossEntropyLoss\(\)"),
        (lambda x: x, "mse", "must be a function"),
    ],
)
def test_a_loss_that_cannot_be_called_says_how(pack, loss, message):
    model, x, _ = classifier()
    with pytest.raises(nbpkg.Error, match=message):
        profile(model, pack(x), loss=loss)


ONE, TWO, MANY = torch.tensor(1.0), torch.tensor(2.0), torch.tensor([3.0, 5.0])


@pytest.mark.parametrize(
    ("output", "total", "name"),
    [
        ({"loss_a": ONE, "loss_b": TWO, "accuracy": TWO}, 3, "loss_a + loss_b"),
        ({"classification": ONE, "bbox_regression": TWO}, 3, "classification + bbox_regression"),
        ({"loss_rpn": [ONE, MANY], "logits": MANY}, 5, "loss_rpn"),
        ({"aux_loss": ONE, "loss": TWO}, 2, "the output's own"),
        ({"logits": MANY, "hidden": MANY * 2}, 4, "the mean of the first of 2 outputs"),
        (namedtuple("Out", "logits loss")(MANY, ONE), 1, "the output's own"),
    ],
)
def test_the_default_loss(output, total, name):
    objective = Objective(None)
    assert (objective(output).item(), objective.name) == (total, name)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.boxes = nn.Linear(6, 3), nn.Linear(6, 4)

    def forward(self, x):
        return {
            "loss_classifier": self.classes(x).square().mean(),
            "loss_box_reg": self.boxes(x).abs().mean(),
        }


def test_a_dict_of_losses_is_summed_and_named():
    x = torch.randn(8, 6)
    for loss in (None, lambda losses: losses):
        result = profile(TwoHeads(), x, loss=loss)
        assert result.table.flops.sum() == 2 * 2 * 8 * 6 * (3 + 4)  # forward, and both weights' gradients
        assert "The loss is loss_classifier + loss_box_reg." in repr(result)
    one = profile(TwoHeads(), x, loss=lambda losses: losses["loss_classifier"])
    assert "2 of 4 trainable parameters got no gradient, such as boxes.weight" in repr(one)
    assert "there was no backward" in repr(profile(TwoHeads().requires_grad_(False), x))


def test_autocast_is_the_same_whether_passed_or_on_already():
    model, x, _ = classifier()
    seen = []
    model[0].weight.register_hook(lambda _: seen.append(torch.is_autocast_enabled("cpu")))
    passed = profile(model, x, autocast="bf16")
    with torch.autocast("cpu", torch.bfloat16):
        already = profile(model, x)
        assert torch.is_autocast_enabled("cpu")
    counted = ["flops", "activation_bytes", "peak_bytes", "computed_in"]
    assert passed.table[counted].equals(already.table[counted]) and set(seen) == {False}
    assert set(passed.table.computed_in) == {"bfloat16"} and passed.meta["dtype"] == "float32"
    assert "in bfloat16, with float32 weights" in passed.plot().get_title("left")
    assert set(already.measure().table.computed_in) == {"bfloat16"}
    assert set(profile(model, x).table.computed_in) == {"float32"}
    with pytest.raises(nbpkg.Error, match="'bfloat16' or 'float16'"):
        profile(model, x, autocast=True)
