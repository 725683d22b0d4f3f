import pytest
import torch

import nbpkg
from tests.optimizer.models import Classifier, config, setting
from tests.optimizer.test_schedule import pair, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IN_STEPS = {"epochs": None, "warmup_epochs": None, "lr_scheduler": "linear", "min_lr": 0}


def test_the_optimizers_own_settings_reach_every_group():
    adamw, _ = pair(eps="1e-3", amsgrad=True)
    assert {(group["eps"], group["amsgrad"]) for group in adamw.param_groups} == {(1e-3, True)}
    assert adamw.param_groups[-1].keys() == adamw.param_groups[0].keys()
    sgd, _ = pair(optimizer="sgd", betas=None, nesterov=True)
    assert all(group["nesterov"] for group in sgd.param_groups)
    with pytest.raises(nbpkg.Error, match="`nesterov` needs"):
        pair(optimizer="sgd", betas=None, nesterov=True, momentum=0)


@pytest.mark.parametrize(
    ("per_epoch", "keys"),
    [
        (None, {"max_steps": 6, "warmup_steps": 2}),
        (None, {"max_steps": 6, "warmup_steps": 0, "warmup_ratio": 1 / 3}),
        (2, {"max_steps": 6, "warmup_epochs": 1}),
        (2, {"max_steps": -1, "epochs": 3, "warmup_steps": 2}),
    ],
)
def test_schedules_in_steps(per_epoch, keys):
    rates = [head for head, *_ in run(*pair(per_epoch, **IN_STEPS | keys), 7)]
    assert rates == pytest.approx([0, 0.5, 1, 0.75, 0.5, 0.25, 0])


def test_lengths_that_cannot_be_met():
    with pytest.raises(nbpkg.Error, match="`epochs` needs `steps_per_epoch`"):
        pair(None)
    with pytest.raises(nbpkg.Error, match="longer than the run"):
        pair(warmup_epochs=None, warmup_steps=111)


@pytest.mark.parametrize(
    "key",
    [
        *[
            "adam_epsilon",
            "beta2",
            "amsgard",
            "dampening",
            "backbone_lr",
            "max_grad_norm",
            "optimizer_kwargs",
        ],
        *["lr_noise", "filter_bias_and_bn", "clip_mode", "caution", "adafactor", "train_samples", "layers"],
        *[
            "cos_min_ratio",
            "bias_correction",
            "start_factor",
            "custom_keys",
            "gradient_clip_val",
            "trust_ratio",
        ],
        *["warmup_lr", "warmupIters", "total_steps", "T_max", "milestones", "gradient_accumulation_steps"],
    ],
)
def test_no_setting_is_silently_ignored(key):
    with pytest.warns(UserWarning, match=f"Not applied: `training.{key}`"):
        pair(**{key: 1})


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"momentum": 0.5}, "momentum"),
        ({"optimizer": "sgd"}, "betas"),
        ({"max_steps": 50}, "epochs"),
        ({"warmup_steps": 3}, "warmup_epochs"),
        ({"extra": {"eps": 1}}, "training.extra.eps"),
    ],
)
def test_a_key_without_effect_is_named(keys, named):
    with pytest.warns(UserWarning, match=f"Not applied: `{named}`"):
        pair(**keys)


def test_only_settings_are_named():
    pair(batch_size=8, seed=0, bn_momentum=0.1, ema_decay=0.9, save_steps=5, layer_norm_eps=1, reps=2)
    with pytest.warns(UserWarning, match="Not applied: `eps`"):
        nbpkg.create_optimizer(Classifier(), config() | {"eps": 1})


def test_resuming_follows_the_new_length_and_says_so():
    short, long = pair(epochs=2), pair(epochs=10)
    run(*short, 20)
    long[0].load_state_dict(short[0].state_dict())
    with pytest.warns(UserWarning, match="total 20.0 → 100.0"):
        long[1].load_state_dict(short[1].state_dict())
    assert run(*long, 80) == run(*pair(epochs=10), 100)[20:]
    with pytest.warns(UserWarning, match="the checkpoint's are kept"):
        pair(epochs=2, layer_decay=0.9)[1].load_state_dict(short[1].state_dict())


def test_unfreezing_keeps_the_state_and_the_schedule():
    model, settings = Classifier(), config(include_frozen=True)
    late = model.blocks.requires_grad_(False)[0].norm.weight
    optimizer = nbpkg.create_optimizer(model, settings)
    scheduler = nbpkg.create_lr_scheduler(optimizer, settings, 10)

    def train(steps):
        for _ in range(steps):
            sum(parameter.sum() for parameter in model.parameters()).backward()
            run(optimizer, scheduler, 1)
            optimizer.zero_grad()

    train(3)
    assert torch.equal(late, torch.ones(4)) and late not in optimizer.state
    model.requires_grad_(True)
    train(2)
    assert (optimizer.state[model.head.weight]["step"], optimizer.state[late]["step"]) == (5, 2)
    assert setting(model, optimizer)["blocks.0.norm.weight"] == 0.25 * 0.5 and late.max() < 1
    assert nbpkg.audit(model, optimizer, scheduler).ok
    nbpkg.create_optimizer(Classifier(), settings).load_state_dict(optimizer.state_dict())
