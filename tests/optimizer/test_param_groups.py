import math
from collections import OrderedDict

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nbpkg
from nbpkg import create_optimizer
from tests.optimizer.models import Block, Classifier, config, setting


def learning_rates(model, layers=None, **changes):
    found = setting(model, create_optimizer(model, config(**changes), layers=layers))
    return {name.removesuffix(".weight"): rate for name, rate in found.items() if not name.endswith("bias")}


def test_known_learning_rates():
    assert learning_rates(Classifier(), head_lr=3) == {
        **dict.fromkeys(["pos_embed", "cls_token", "patch_embed", "encoder_norm"], 0.125),
        **dict.fromkeys(["blocks.0.norm", "blocks.0.multihead_attn"], 0.25),
        **dict.fromkeys(["blocks.1.norm", "blocks.1.multihead_attn", "norm"], 0.5),
        "head": 3,
    }


def test_plain_optimizers_with_named_groups_and_defaults():
    adamw = create_optimizer(Classifier(), config(learning_rate=2))
    assert type(adamw) is torch.optim.AdamW and (adamw.defaults["lr"], adamw.defaults["betas"]) == (
        2,
        (0.9, 0.99),
    )
    assert [group["name"] for group in adamw.param_groups] == ["head", "blocks.0", "blocks.1", "stem"]
    sgd = create_optimizer(Classifier(), config(optimizer="SGD", betas=None, layer_decay=None))
    assert type(sgd) is torch.optim.SGD and sgd.defaults["momentum"] == 0.9
    assert [group["lr"] for group in sgd.param_groups] == pytest.approx([1, 0.64, 0.8, 0.512])


@given(st.integers(0, 6), st.floats(0.1, 1), st.randoms())
def test_freezing_and_tying_lose_and_shift_nothing(depth, decay, random):
    model = Classifier(depth)
    model.decoder = nn.Linear(4, 4)
    model.decoder.weight = model.patch_embed.weight
    before = learning_rates(model, layer_decay=decay)
    for parameter in list(model.parameters())[1:]:
        parameter.requires_grad = random.random() < 0.5
    assert learning_rates(model, layer_decay=decay).items() <= before.items()
    assert [before[f"blocks.{i}.norm"] for i in range(depth)] == [decay ** (depth - i) for i in range(depth)]


def test_options():
    model = Classifier()
    decays = setting(model, create_optimizer(model, config(no_weight_decay=True)), "weight_decay")
    decayed = ["cls_token", "patch_embed", "blocks.0.multihead_attn", "blocks.1.multihead_attn", "head"]
    assert [name.removesuffix(".weight") for name, decay in decays.items() if decay] == decayed
    mae = learning_rates(model, mae_assignment=True, head_lr=3)
    assert (mae["norm"], mae["encoder_norm"], mae["blocks.1.norm"]) == (3, 3, 0.5)
    assert create_optimizer(model, config(fused=True)).defaults["fused"]
    with pytest.warns(UserWarning, match="no fused adamw"):
        assert not create_optimizer(model.to("meta"), config(fused=True)).defaults["fused"]


def swin():
    return transformers.SwinForImageClassification(
        transformers.SwinConfig(embed_dim=8, depths=[1, 2], num_heads=[1, 1])
    )


def staged():
    def stage():
        blocks = nn.Sequential(Block(), Block())
        return nn.ModuleDict(
            {"downsample": nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)), "blocks": blocks}
        )

    stages = nn.Sequential(stage(), stage())
    return nn.Sequential(OrderedDict(stem=nn.Linear(4, 4), stages=stages, head=nn.Linear(4, 2)))


# The number of layers, and the depth of some parameters.
FAMILIES = {
    "hiera": (6, {"position_emb": 0, "stages.1.layers.2": 4, "pooler": 6, "classifier": 7}),
    "vit": (4, {"cls_token": 0, ".2.": 3, "vit.layernorm": 4, "classifier": 5}),
    "bert": (4, {"embeddings": 0, "layer.0": 1, "cls.": 5}),
    "llama": (4, {"embed_tokens": 0, "layers.3": 4, "model.norm": 4, "lm_head": 5}),
    "qwen3-moe": (4, {"layers.2": 3}),
    "gpt2": (4, {"wte": 0, "wpe": 0, "h.1": 2, "ln_f": 4}),
    swin: (3, {"embeddings": 0, "downsample": 1, "layers.1.blocks.1": 3, "swin.layernorm": 3}),
    staged: (4, {"stem": 0, "0.downsample": 1, "1.downsample": 3, "1.blocks.1": 4, "head": 5}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_depth_without_blocks(family):
    model = family() if callable(family) else nbpkg.example(family)[0]
    (layers, expected), found = FAMILIES[family], learning_rates(model)
    for part, depth in expected.items():
        assert {
            layers + 1 + math.log2(rate)
            for name, rate in found.items()
            if part in name.replace("multihead", "")
        } == {depth}, part
    assert not nbpkg.audit(model, create_optimizer(model, config())).meta["guesses"]


def test_wrappers_change_nothing():
    nbpkg.example("megatron-gpt", num_layers=1, hidden_size=8)  # for its process group
    model = Classifier()
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
    assert list(learning_rates(wrapped).values()) == list(learning_rates(model).values())


def test_a_guess_is_reported_and_can_be_overridden():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    assert list(learning_rates(model).values()) == [0.125, 0.25, 0.5, 1]
    assert "guess" in repr(nbpkg.audit(model, create_optimizer(model, config())))
    for layers in (["0", "1", "2"], list(model)[:3]):
        assert list(learning_rates(model, layers).values()) == [0.125, 0.25, 0.5, 1]
    t5, _ = nbpkg.example("t5")
    assert "guess" in repr(nbpkg.audit(t5, create_optimizer(t5, config())))
    stated = create_optimizer(t5, config(), layers=["encoder.block", "decoder.block"])
    assert "guess" not in repr(nbpkg.audit(t5, stated))
    with pytest.raises(nbpkg.Error, match=r"Did you mean 'encoder\.block'"):
        learning_rates(t5, "encoder.blocks")


@pytest.mark.parametrize("remedy", [None, "include_frozen", "add_param_group"])
def test_a_layer_that_is_unfrozen_later_trains_or_is_named(remedy, recwarn):
    model = Classifier()
    layer = model.blocks[0].multihead_attn.requires_grad_(False)
    optimizer = create_optimizer(model, config(include_frozen=remedy == "include_frozen"))
    optimizer.step()
    before = layer.requires_grad_(True).weight.clone()
    if remedy == "add_param_group":
        optimizer.add_param_group({"params": layer.parameters()})
    for _ in range(2):
        layer(torch.ones(4)).sum().backward()
        optimizer.step()
    said = [each for each in recwarn if "blocks.0.multihead_attn.weight" in str(each.message)]
    assert (len(said), torch.equal(layer.weight, before)) == ((0, False) if remedy else (1, True))
