"""Small, healthy models of the kinds that people bring to a card."""

import pytest
import torch

import nbpkg

_TEXT = {"seq_length": 16, "vocab_size": 64}
_LLAMA = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 48, **_TEXT}


def example(name, **sizes):
    pytest.importorskip("transformers")
    return nbpkg.example(name, **sizes)


def resnet():
    library = pytest.importorskip("transformers")
    config = library.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=5
    )
    inputs = {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 2, 3])}
    return library.ResNetForImageClassification(config).train(), inputs


def unet():
    model = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return model, {"sample": torch.randn(2, 3, 8, 8), "timestep": torch.tensor([3, 7])}


def lora():
    peft, (model, inputs) = pytest.importorskip("peft"), example("llama", **_LLAMA)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    ), inputs


def padded_llama():
    model, inputs = example("llama", **_LLAMA)
    mask = torch.ones_like(inputs["input_ids"])
    mask[0, -5:] = 0
    model.gradient_checkpointing_enable()
    return model, inputs | {"attention_mask": mask}


_BUILDERS = {
    "llama": lambda: example("llama", **_LLAMA),
    "padded llama": padded_llama,
    "gpt2": lambda: example("gpt2", n_layer=1, n_embd=32, **_TEXT),
    "lora": lora,
    "resnet": resnet,
    "unet": unet,
}
HEALTHY = list(_BUILDERS)
_WIDTHS = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48}
FAMILIES = {  # the other examples, with their sizes
    "qwen3-moe": _TEXT | _WIDTHS | {"moe_intermediate_size": 16},
    "bert": _TEXT | _WIDTHS,
    "t5": _TEXT | {"d_model": 32, "d_ff": 48, "num_layers": 1},
    "vit": _WIDTHS | {"image_size": 16},
    "hiera": {"micro_batch": 2},
    "megatron-gpt": _TEXT | {"num_layers": 2, "hidden_size": 32},
}


def healthy(name):
    torch.manual_seed(0)
    return example(name, **FAMILIES[name]) if name in FAMILIES else _BUILDERS[name]()
