"""Optimizers and schedulers that were right when they were made, and are not now."""

import pytest
import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler

import nbpkg


def found(*arguments, **options):
    findings = nbpkg.audit(*arguments, **options).verdict.findings
    return {each.code: each.level for each in findings if each.level != "note"}


def step(optimizer, scheduler=None, times=1):
    for _ in range(times):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        if scheduler:
            scheduler.step()


def warm_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.01, total_iters=10),
        lr_scheduler.CosineAnnealingLR(optimizer, 90),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [10])


def test_states_loaded_in_the_wrong_order():
    model = nn.Linear(4, 4)
    scheduler = warm_cosine(saved := torch.optim.SGD(model.parameters(), 1e-3))
    step(saved, scheduler, 45)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    optimizer.load_state_dict(saved.state_dict())
    (resumed := warm_cosine(optimizer)).load_state_dict(scheduler.state_dict())
    assert found(model, optimizer, resumed)["out_of_step"] == "inconclusive"
    optimizer.load_state_dict(saved.state_dict())
    assert not found(model, optimizer, resumed)


def test_updates_are_lost_once_the_peak_is_past():
    model = nn.Linear(64, 64, bias=False).bfloat16()
    scheduler = lr_scheduler.MultiStepLR(optimizer := torch.optim.AdamW(model.parameters(), 1e-3), [5], 0.01)
    assert not found(model, optimizer, scheduler, steps=100)
    step(optimizer, scheduler, 10)
    assert found(model, optimizer, scheduler, steps=100) == {"lost_updates": "fail"}


@pytest.mark.parametrize(
    ("make", "code", "level"),
    [
        (lambda each: lr_scheduler.LinearLR(each, 1.0, 0.0, 100), "ends_early", "fail"),
        (lambda each: lr_scheduler.LinearLR(each, 1.0, 0.0, 800), "ends_early", "warning"),
        (lambda each: lr_scheduler.LinearLR(each, 1.0, 0.0, 1000), "ends_early", None),
        (lambda each: lr_scheduler.StepLR(each, 1, 0.1), "ends_early", "fail"),
        (lambda each: transformers.get_linear_schedule_with_warmup(each, 10, -1), "ends_early", "fail"),
        (
            lambda each: transformers.get_constant_schedule_with_warmup(each, 5000),
            "still_warming_up",
            "warning",
        ),
        (lambda each: transformers.get_constant_schedule_with_warmup(each, 500), "still_warming_up", None),
    ],
)
def test_a_schedule_of_another_length_than_the_run(make, code, level):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    assert found(model, optimizer, make(optimizer), steps=1000).get(code) == level


def test_a_scheduler_that_erases_the_layer_decay():
    model = nn.ModuleDict(
        {"blocks": nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "head": nn.Linear(4, 2)}
    )
    config = {"optimizer": "sgd", "learning_rate": 1e-3, "weight_decay": 0, "layer_decay": 0.5}
    optimizer = nbpkg.create_optimizer(model, {"training": config})
    assert not found(model, optimizer)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=100)
    assert found(model, optimizer, scheduler)["layer_decay_lost"] == "fail"


def test_a_frozen_parameter_with_a_gradient_and_a_model_that_was_cast():
    model = nn.Linear(4, 4)
    step(optimizer := torch.optim.AdamW(model.parameters(), 0.1))
    optimizer.zero_grad(set_to_none=False)
    model.bias.requires_grad_(False)
    assert found(model, optimizer) == {"frozen_with_gradient": "inconclusive"}
    optimizer.zero_grad()
    assert not found(model, optimizer)
    assert found(model.double(), optimizer) == {"stale_state": "fail"}
    with pytest.raises(RuntimeError):
        step(optimizer)


def test_several_optimizers_for_one_model():
    model = nn.Linear(4, 4)
    both = [torch.optim.SGD([model.weight], 0.1), torch.optim.AdamW([model.bias], 0.01)]
    result = nbpkg.audit(model, both)
    assert result.ok and dict(zip(result.table.parameter, result.table.lr, strict=True)) == {
        "weight": 0.1,
        "bias": 0.01,
    }
    assert found(model, [*both, both[0]])["duplicated"] == "fail"
