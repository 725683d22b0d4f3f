"""The audit's curves, against a second optimizer and scheduler that are really stepped."""

import copy
import inspect
import math

import pytest
import torch
import transformers
from torch import nn
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

import nbpkg
from tests.optimizer.test_schedule import run

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
STEPS = 40
TORCH = {
    "LambdaLR": lambda o: lrs.LambdaLR(o, [lambda e: (1 - e / STEPS) ** 0.9, lambda e: 0.9**e]),
    "MultiplicativeLR": lambda o: lrs.MultiplicativeLR(o, lambda e: 0.9),
    "StepLR": lambda o: lrs.StepLR(o, 7),
    "MultiStepLR": lambda o: lrs.MultiStepLR(o, [5, 30]),
    "ConstantLR": lambda o: lrs.ConstantLR(o, total_iters=20),
    "LinearLR": lambda o: lrs.LinearLR(o, 0.3, 0.0, 30),
    "ExponentialLR": lambda o: lrs.ExponentialLR(o, 0.9),
    "PolynomialLR": lambda o: lrs.PolynomialLR(o, STEPS, 2),
    "CosineAnnealingLR": lambda o: lrs.CosineAnnealingLR(o, STEPS),
    "CosineAnnealingWarmRestarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 5, 2),
    "CyclicLR": lambda o: lrs.CyclicLR(o, 0.01, [0.5, 0.7], 6, mode="triangular2"),
    "OneCycleLR": lambda o: lrs.OneCycleLR(o, [0.5, 0.7], STEPS, anneal_strategy="linear"),
    "SequentialLR": lambda o: lrs.SequentialLR(
        o, [lrs.LambdaLR(o, lambda e: e / 20), lrs.CosineAnnealingLR(o, 20)], [20]
    ),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler([lrs.LinearLR(o), lrs.CosineAnnealingLR(o, STEPS)]),
    "ReduceLROnPlateau": lambda o: lrs.ReduceLROnPlateau(o, patience=3),
}
OPTIONS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 10},
}
SCHEDULERS = TORCH | {
    "SWALR": lambda o: SWALR(o, 0.01),
    **{
        kind.value: lambda o, kind=kind.value: transformers.get_scheduler(
            kind, o, 5, STEPS, OPTIONS.get(kind)
        )
        for kind in transformers.SchedulerType
    },
}
BY_METRIC = {"ReduceLROnPlateau", "reduce_lr_on_plateau", "greedy"}
OWN_CODE = {"LambdaLR", "MultiplicativeLR"}
ENDLESS = {
    "StepLR",
    "MultiStepLR",
    "ConstantLR",
    "LinearLR",
    "ExponentialLR",
    "CyclicLR",
    "SWALR",
    "constant",
}
ENDLESS |= {"CosineAnnealingWarmRestarts", "constant_with_warmup", "inverse_sqrt"}


def build(make, at=0, kind=float):
    model = nn.ModuleDict({"stem": nn.Linear(2, 2), "head": nn.Linear(2, 2)})
    groups = [
        {"params": model[name].parameters(), "lr": kind(lr)} for name, lr in [("stem", 0.5), ("head", 0.7)]
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = make(optimizer)
    for _ in range(at):
        scheduler.step(*[1.0] * ("metrics" in inspect.signature(scheduler.step).parameters))
    return model, optimizer, scheduler


def levels(audit):
    return {each.code: each.level for each in audit.verdict.findings if each.code != "layers_guessed"}


def curve(audit, layer="stem"):
    return audit.schedule[audit.schedule.layer == layer].set_index("step").lr.to_dict()


def test_every_scheduler_of_torch_is_listed():
    assert set(TORCH) == set(lrs.__all__) - {"LRScheduler"}


@pytest.mark.slow
@pytest.mark.old_torch
@pytest.mark.parametrize(("at", "kind"), [(0, float), (13, torch.tensor)])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_any_scheduler_at_any_step(name, at, kind):
    if name == "SequentialLR" and kind is torch.tensor and torch.__version__ < "2.8":
        pytest.skip("this torch's SequentialLR overwrites a tensor's `initial_lr` with 0")
    model, optimizer, scheduler = build(SCHEDULERS[name], at, kind)
    before = repr([optimizer.state_dict(), scheduler.state_dict()])
    given, unstated = (nbpkg.audit(model, optimizer, scheduler, steps=steps) for steps in (STEPS, None))
    assert repr([optimizer.state_dict(), scheduler.state_dict()]) == before
    if name in BY_METRIC:
        assert given.schedule.empty and levels(given) == {"schedule_not_followed": "note"}
        return
    _, other, stepped = build(SCHEDULERS[name], kind=kind)
    real = [copy.deepcopy([group["lr"] for group in other.param_groups])]
    for _ in range(STEPS - 1):
        stepped.step()
        real.append([float(group["lr"]) for group in other.param_groups])
    for group, layer in enumerate(["stem", "head"]):
        found = curve(given, layer)
        assert set(found) >= set(range(at, STEPS))
        assert all(found[step] == pytest.approx(float(real[step][group])) for step in found if step < STEPS)
        if not at:
            peaks = given.table.lr[given.table.layer == layer]
            assert peaks.tolist() == pytest.approx([max(each[group] for each in real)] * 2)
    assert levels(given) == ({"ends_early": "warning"} if max(real[-5]) < 1e-9 else {})
    if name in OWN_CODE:
        assert levels(unstated) == {"unknown_length": "inconclusive"} and max(curve(unstated)) == at
    elif name in ENDLESS:
        assert levels(unstated) == {"unknown_length": "note"} and max(curve(unstated)) > at
    else:
        assert unstated == given


@pytest.mark.parametrize("power", [0.9, 2])
def test_a_lambda_is_not_run_past_its_end(power):
    made = build(lambda o: lrs.LambdaLR(o, lambda e: (1 - e / 100) ** power))
    audit = nbpkg.audit(*made)
    assert not audit.ok and "steps=" in repr(audit) and set(audit.table.lr) == {0.5, 0.7}
    with pytest.raises(nbpkg.Error, match="steps="):
        audit.plot(by="step")
    assert nbpkg.audit(*made, steps=100).ok


@pytest.mark.parametrize(
    ("make", "at", "expected"),
    [
        (lambda o: lrs.MultiStepLR(o, [30000, 60000]), 0, {0: 0.5, 30000: 0.05, 60000: 0.005}),
        (lambda o: lrs.StepLR(o, 1000), 1500, {1500: 0.05, 2000: 0.005}),
        (lambda o: transformers.get_linear_schedule_with_warmup(o, 7, 9000), 0, {7: 0.5, 9000: 0}),
    ],
)
def test_a_long_schedule_keeps_its_corners(make, at, expected):
    found = curve(nbpkg.audit(*build(make, at)))
    assert {step: found[step] for step in expected} == pytest.approx(expected) and len(found) < 220


@pytest.mark.parametrize("bad", [-0.1, math.nan, math.inf, (-1) ** 0.9])
@pytest.mark.parametrize("kind", [lrs.LambdaLR, lrs.MultiplicativeLR])
def test_one_bad_learning_rate_fails(kind, bad, tmp_path):
    def make(optimizer):
        return kind(optimizer, lambda step: bad if step == 777 else 1.0)

    audit = nbpkg.load(nbpkg.audit(*build(make), steps=3000).save(tmp_path / "a.json"))
    assert levels(audit) == {"bad_learning_rate": "fail"} and "at step 777" in repr(audit)
    assert "<polyline" in audit.explore().output.value
    model, optimizer, scheduler = build(make, 777)
    for each in (None, scheduler):
        assert levels(nbpkg.audit(model, optimizer, each))["bad_learning_rate"] == "fail"


def test_a_learning_rate_that_overflows():
    assert levels(nbpkg.audit(*build(lambda o: lrs.ExponentialLR(o, 3))))["bad_learning_rate"] == "fail"


@pytest.mark.parametrize("at", [0, STEPS])
def test_one_cycle_past_its_end(at):
    def make(optimizer):
        return lrs.OneCycleLR(optimizer, 0.5, STEPS)

    assert nbpkg.audit(*build(make, at)).ok
    audit = nbpkg.audit(*build(make, at), steps=STEPS + 5)
    assert levels(audit) == {"scheduler_raises": "fail", "past_its_end": "warning"}
    with pytest.raises(ValueError, match="Tried to step"):
        build(make, STEPS + 5)


@pytest.mark.parametrize("name", sorted(set(SCHEDULERS) - BY_METRIC - {"constant", "constant_with_warmup"}))
def test_a_group_that_was_added_later(name):
    model, optimizer, scheduler = build(SCHEDULERS[name], 2)
    model["new"] = nn.Linear(2, 2, bias=False)
    optimizer.add_param_group({"params": model["new"].parameters(), "lr": 0.1})
    audit = nbpkg.audit(model, optimizer, scheduler, steps=STEPS)
    try:
        new = [each[2] for each in run(optimizer, scheduler, STEPS - 2)]
        driven = len(set(new[:10] if name == "SequentialLR" else new)) > 1  # in its warm-up too
    except (ValueError, KeyError, IndexError):
        driven = False
    assert audit.ok == driven and audit.explore().output.value
    assert audit.table.parameter[audit.table.status == "not scheduled"].tolist() == ["new.weight"] * (
        not driven
    )


def test_a_learning_rate_of_zero_everywhere_is_no_pass():
    model, optimizer, scheduler = build(lambda o: lrs.LambdaLR(o, lambda step: step // STEPS // 2))
    assert levels(nbpkg.audit(model, optimizer, scheduler, steps=STEPS))["never_trains"] == "fail"
    unscheduled = torch.optim.SGD([{"params": each.parameters()} for each in model.values()], lr=0)
    assert levels(nbpkg.audit(model, unscheduled))["never_trains"] == "inconclusive"
    unscheduled.param_groups[1]["lr"] = 0.1
    assert nbpkg.audit(model, unscheduled).ok


@pytest.mark.parametrize("name", ["cosine", "CosineAnnealingLR"])
def test_accelerate_steps_its_scheduler_once_for_each_process(name, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    try:
        accelerator = accelerate.Accelerator(cpu=True)
        model, *made = build(SCHEDULERS[name])
        optimizer, scheduler = accelerator.prepare(*made)
        for state in (accelerate.PartialState, accelerate.state.AcceleratorState):
            monkeypatch.setitem(state._shared_state, "num_processes", 4)
        assert levels(nbpkg.audit(model, optimizer, scheduler, steps=STEPS)) == {"past_its_end": "warning"}
        found = curve(nbpkg.audit(model, optimizer, scheduler))
        assert list(found.values()) == [each[0] for each in run(optimizer, scheduler, STEPS // 4 + 1)]
    finally:
        monkeypatch.undo()
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_lambdas_state_and_its_owner_are_left_alone():
    class Counter:
        calls = 0

        def __call__(self, _):
            self.calls += 1
            return 1.0

    class Trainer:
        def __deepcopy__(self, _):
            pytest.fail("This would copy the model")

        def factor(self, _):
            return 1.0

    counter = Counter()
    assert nbpkg.audit(*build(lambda o: lrs.LambdaLR(o, [counter, Trainer().factor])), steps=9).ok
    assert counter.calls == 1


def test_adafactor_sets_its_own_learning_rate():
    model = nn.Linear(2, 2)
    optimizer = transformers.Adafactor(model.parameters())
    assert levels(nbpkg.audit(model, optimizer)) == {}
    scheduler = transformers.optimization.AdafactorSchedule(optimizer)
    assert levels(nbpkg.audit(model, optimizer, scheduler)) == {"schedule_not_followed": "note"}
