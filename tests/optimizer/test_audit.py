import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import nbpkg
from tests.optimizer.models import Classifier, config, setting
from tests.optimizer.test_schedule import run


def test_a_hand_written_optimizer(tmp_path):
    model = Classifier()
    model.cls_token.requires_grad = False
    slow = [*model.patch_embed.parameters(), *model.encoder_norm.parameters()]
    groups = [
        {"params": slow, "lr": 0.01},
        {"params": model.blocks.parameters()},
        {"params": model.head.parameters()},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1)
    model.head = nn.Linear(4, 3)
    audit = nbpkg.audit(model, optimizer, min_lr=0.1)
    findings = audit.table.set_index("parameter").findings
    assert not audit.ok and audit.table.status.iloc[[0, -1]].tolist() == ["left out", "ok"]
    expected = {
        **dict.fromkeys(["pos_embed", "norm.weight", "head.weight"], "left out"),
        "param_groups[2][0]": "not in the model",
        "cls_token": "frozen",
        "encoder_norm.weight": "late layer at the lowest rate; below min_lr; decayed norm",
        "patch_embed.weight": "below min_lr",
        "blocks.0.norm.weight": "decayed norm",
        "blocks.0.multihead_attn.weight": "",
    }
    assert findings[list(expected)].to_dict() == expected
    levels = {each.code: each.level for each in audit.verdict.findings}
    assert levels == {
        **dict.fromkeys(["left_out", "not_in_the_model"], "fail"),
        **dict.fromkeys(["late_layer_at_the_lowest_rate", "below_min_lr", "decayed_norm"], "warning"),
        "frozen": "note",
    }
    document = json.loads(audit.save(tmp_path / "old.json").read_text()) | {"format_version": 3}
    del document["tables"]["codes"], document["tables"]["findings"]
    (tmp_path / "old.json").write_text(json.dumps(document))
    assert nbpkg.load(tmp_path / "old.json").verdict == audit.verdict


def test_a_model_with_nothing_to_train_does_not_pass():
    model = nn.Linear(4, 2).requires_grad_(False)
    verdict = nbpkg.audit(model, torch.optim.SGD(model.parameters())).verdict
    assert (verdict.status, verdict.findings[0].code) == ("inconclusive", "nothing_trainable")


def test_it_shows_peak_learning_rates_during_warm_up():
    model = Classifier()
    optimizer = nbpkg.create_optimizer(model, config(min_lr=0.2))
    peaks = setting(model, optimizer)
    audit = nbpkg.audit(model, optimizer, nbpkg.create_lr_scheduler(optimizer, config(min_lr=0.2), 10))
    rows = audit.table.set_index("parameter")
    assert audit.ok and rows.lr.to_dict() == peaks and rows.status["pos_embed"] == "below min_lr"
    assert audit.plot().lines[0].get_xydata().tolist() == [
        [0, 0.125],
        [1, 0.25],
        [2, 0.125],
        [2, 0.5],
        [3, 1],
    ]
    stem = audit.plot(by="step").lines[0]
    assert (max(stem.get_ydata()), stem.get_xydata()[-1].tolist()) == (0.125, [110, 0.025])
    explorer = audit.explore()
    explorer.controls["layer_decay"].value = 0.9
    assert "0.729" in explorer.output.value


@pytest.mark.parametrize("rate", [0, 0.001])
def test_a_learning_rate_that_the_scheduler_raises(rate):
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD([{"params": [model.weight], "lr": rate}, {"params": [model.bias]}], 1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, eta_min=0.01)
    rows = nbpkg.audit(model, optimizer, scheduler).table.set_index("parameter")
    assert rows.findings.to_dict() == {"weight": "raised by the scheduler", "bias": ""}
    assert rows.lr["weight"] == pytest.approx(0.01) == max(each[0] for each in run(optimizer, scheduler, 11))


def test_a_trainers_wrappers_are_unwrapped():
    accelerate = pytest.importorskip("accelerate")
    model = Classifier()
    optimizer = nbpkg.create_optimizer(model, config(), layers=["blocks.1"])
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 30)
    try:
        wrapped, wrapped_scheduler = accelerate.Accelerator(cpu=True).prepare(optimizer, scheduler)
        for each in (scheduler, wrapped_scheduler):
            audit = nbpkg.audit(model, wrapped, each)
            assert audit.ok and audit.schedule.step.max() == 30
            assert (audit.meta["optimizer"], audit.meta["layers"]) == ("AdamW", ["stem", "blocks.1", "head"])
        with pytest.raises(nbpkg.Error, match="does not drive"):
            nbpkg.audit(model, torch.optim.SGD(model.parameters()), wrapped_scheduler)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_other_settings_show_in_a_comparison(tmp_path):
    model = nn.Linear(4, 2)
    choices = [{}, {"foreach": True}, {"eps": 1e-6, "betas": (0.9, 0.95)}]
    plain, same, other = (
        nbpkg.audit(model, torch.optim.AdamW(model.parameters(), **each)) for each in choices
    )
    assert plain == same != other and "eps=1e-06" in other._repr_html_()
    row = nbpkg.load(plain.save(tmp_path / "a.json")).compare(other).iloc[0]
    assert "betas=[0.9, 0.999]" in row.settings and "eps=1e-08" in row.settings
    assert "betas=[0.9, 0.95]" in row.settings_other and "eps=1e-06" in row.settings_other


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
def test_an_earlier_audit_can_be_compared(version):
    old = nbpkg.load(Path(__file__).parents[1] / "results" / "samples" / version / "audit.json")
    assert old.compare(old).settings.isna().all() and old.explore().output.value


def test_a_whole_stem_goes_to_the_tower_that_it_names():
    def stack(count):
        return torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(count))

    stems = {"a_stem": torch.nn.Linear(2, 2), "b_stem": torch.nn.Linear(2, 2)}
    model = torch.nn.ModuleDict(stems | {"a_layers": stack(4), "b_layers": stack(2)})
    config = {"optimizer": "sgd", "learning_rate": 1.0, "weight_decay": 0.0, "layer_decay": 0.5}
    optimizer = nbpkg.create_optimizer(model, {"training": config}, layers={"a": "a_layers", "b": "b_layers"})
    rate = {id(each): group["lr"] for group in optimizer.param_groups for each in group["params"]}
    found = [rate[id(each)] for stem in stems.values() for each in stem.parameters()]
    assert found == [0.5**5, 0.5**5, 0.5**3, 0.5**3]
