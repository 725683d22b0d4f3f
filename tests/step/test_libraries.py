"""Wrappers that need no second process."""

import pytest
import torch
from torch import nn

import nbpkg
from tests.step.training import (
    assert_unharmed,
    classifier,
    classifying,
    plain_loop,
    training_peak_ratio,
)

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "vocab_size": 64,
    "seq_length": 8,
}


def bare(**sizes):
    return classifying(*classifier(**sizes))


def lora(**sizes):
    import peft

    model, inputs = nbpkg.example("llama", **sizes or SMALL)
    config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-2)
    return plain_loop(model, optimizer, inputs, lambda: model(**inputs).loss)


def unet(side=8):
    import diffusers

    kinds = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 16], "layers_per_block": 1, "norm_num_groups": 2}
    model = diffusers.UNet2DModel(side, 3, 3, dropout=0.1, **kinds, **sizes)
    noisy, time, noise = torch.randn(2, 3, side, side), torch.tensor([3, 7]), torch.randn(2, 3, side, side)

    def loss(output, target):
        return nn.functional.mse_loss(output.sample, target)

    optimizer = torch.optim.SGD(model.parameters(), 1e-2, momentum=0.9)
    return plain_loop(
        model, optimizer, (noisy, time, noise), lambda: loss(model(noisy, time), noise), loss=loss
    )


def accelerated(**sizes):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    model, x, y = classifier(**sizes)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
    return classifying(model, x, y, optimizer, backward=accelerator.backward)


def compiled():
    model, x, y = classifier()
    return classifying(torch.compile(model, backend="aot_eager"), x, y)


@pytest.mark.slow
@pytest.mark.old_torch
@pytest.mark.parametrize("build", [bare, lora, unet, accelerated, compiled])
def test_training_goes_on_as_if_nothing_had_happened(build):
    assert_unharmed(build)


def test_a_frozen_config_is_untouched():
    training = unet()
    config, before = training.model.config, dict(training.model.config)
    nbpkg.profile(training.model, training.inputs, repeats=1, dtype="bfloat16", **training.options)
    assert training.model.config is config and dict(config) == before and len(before) > 20


def test_accelerates_autocast_is_recognised():
    training = accelerated()
    profile = nbpkg.profile(training.model, training.inputs, repeats=1, **training.options)
    assert set(profile.table.computed_in) == {"bfloat16"}
    assert "bfloat16, with float32 weights" in profile._repr_html_()


def test_lora_around_a_model_in_eval_mode_is_profiled_in_training_mode():
    training, modes = lora(), []
    training.model.base_model.model.eval()
    training.model.base_model.model.model.norm.register_forward_hook(lambda m, *_: modes.append(m.training))
    nbpkg.extract(training.model, training.inputs)
    assert set(modes) == {True} and not training.model.base_model.model.training


@pytest.mark.parametrize(
    "build",
    [
        lambda: bare(width=256, batch=16),  # peaks in the update
        lambda: bare(width=64, batch=2048),  # peaks in backward
        lambda: lora(seq_length=32),
        lambda: unet(32),
        lambda: accelerated(width=128, batch=256),
    ],
)
def test_the_training_peak_is_the_allocators(build):
    build()  # imports
    assert training_peak_ratio(build) == pytest.approx(1, abs=0.02)
