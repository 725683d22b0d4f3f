import re

import pytest
import torch

import nbpkg
from tests.optimizer.models import Classifier, config


def columns(explorer):
    """Returns the texts of the current learning rates, and of those that the controls give."""
    rows = re.findall(r"<tr.*?</tr>", explorer.output.value, re.DOTALL)[1:]
    cells = [[re.sub("<.*?>", "", cell) for cell in re.findall(r"<td.*?</td>", row)] for row in rows]
    assert cells
    return [row[-2] for row in cells], [row[-1] for row in cells]


@pytest.mark.parametrize("trainable", ["", "blocks.1", "blocks.0", "head"])
def test_it_opens_at_the_current_settings(trainable, tmp_path):
    model, settings = Classifier(), config(layer_decay=0.875, warmup_epochs=1.5)
    model.requires_grad_(False).get_submodule(trainable).requires_grad_(True)
    optimizer = nbpkg.create_optimizer(model, settings)
    nbpkg.audit(model, optimizer, nbpkg.create_lr_scheduler(optimizer, settings, 7)).save(tmp_path / "a.json")
    explorer = nbpkg.load(tmp_path / "a.json").explore()
    assert [control.number() for control in explorer.controls.values()] == [0.875, 10.5]
    now, given = columns(explorer)
    assert now == given
    explorer.controls["layer_decay"].value = 75
    assert "Layer decay is 75" in explorer.output.value


def test_it_keeps_the_users_scheduler():
    model = Classifier()
    groups = [{"params": model.blocks[0].parameters(), "lr": 0.25}, {"params": model.head.parameters()}]
    optimizer = torch.optim.SGD(groups, 1.0)
    explorer = nbpkg.audit(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5), steps=9).explore()
    shown = explorer.output.value
    assert "your StepLR, followed to step 9" in shown and "cosine" not in shown
    heights = [point.split(",")[1] for point in re.findall(r'points="(.*?)"', shown)[0].split()]
    assert heights == ["20.0"] * 5 + ["137.0"] * 5
    assert {name: control.number() for name, control in explorer.controls.items()} == {"layer_decay": 0.5}
    without = nbpkg.audit(model, optimizer).explore().output.value
    assert "no scheduler" in without and "<polyline" not in without


def test_learning_rates_that_fit_no_decay_get_a_caveat():
    model = Classifier(3)
    groups = [{"params": b.parameters(), "lr": lr} for b, lr in zip(model.blocks, (1, 5, 4), strict=True)]
    assert "no single decay" in nbpkg.audit(model, torch.optim.SGD(groups)).explore().output.value


@pytest.mark.parametrize("ours", [True, False])
def test_each_line_has_its_own_color_and_a_label(ours):
    model = Classifier(30)
    optimizer = nbpkg.create_optimizer(model, config())
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR
    scheduler = nbpkg.create_lr_scheduler(optimizer, config(), 2) if ours else cosine(optimizer, 9)
    chart = re.search("<svg.*</svg>", nbpkg.audit(model, optimizer, scheduler).explore().output.value)[0]
    colors = re.findall(r'<polyline [^>]*stroke="(.*?)"', chart)
    labels = re.findall(r">(head|stem|blocks\.\d+)</text>", chart)
    assert len(colors) == len(set(colors)) == len(labels) == 8 and (labels[0], labels[-1]) == ("head", "stem")
