import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import nbpkg
from tests.optimizer.models import Block, Classifier, config, setting
from tests.optimizer.test_param_groups import learning_rates, staged

pytestmark = pytest.mark.filterwarnings("error::UserWarning:nbpkg")
SMALL = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_hidden_layers": 3}
TOWERS = {"text": "text_model.encoder.layers", "vision": "vision_model.encoder.layers"}


@pytest.mark.parametrize("vision_layers", [3, 5])
def test_towers_have_their_own_depths(vision_layers):
    vision = SMALL | {"num_hidden_layers": vision_layers}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SMALL, vision_config=vision))
    optimizer = nbpkg.create_optimizer(model, config(min_lr=0), layers=TOWERS)
    audit = nbpkg.audit(model, optimizer, nbpkg.create_lr_scheduler(optimizer, config(), 10))
    expected = {
        "text_model.embeddings.token_embedding.weight": [0, 0.0625],
        "text_model.encoder.layers.2.mlp.fc1.weight": [3, 0.5],
        "text_model.final_layer_norm.weight": [3, 0.5],
        "vision_model.pre_layrnorm.weight": [0, 0.5 ** (vision_layers + 1)],
        f"vision_model.encoder.layers.{vision_layers - 1}.mlp.fc1.weight": [vision_layers, 0.5],
        "text_projection.weight": [vision_layers + 1, 1],
        "logit_scale": [vision_layers + 1, 1],
    }
    rows = audit.table.set_index("parameter")[["depth", "lr"]]
    assert {name: rows.loc[name].tolist() for name in expected} == expected
    assert (
        audit.ok and not audit.meta["guesses"] and not audit.table.findings.str.contains("late layer").any()
    )
    assert audit.plot(by="step").lines and "no single decay" not in audit.explore().output.value
    assert "towers" in nbpkg.audit(model, nbpkg.create_optimizer(model, config())).meta["guesses"][0]
    with pytest.raises(nbpkg.Error, match="in the towers a and b"):
        learning_rates(model, {"a": TOWERS["text"], "b": TOWERS["text"]})


def test_a_tower_spread_over_the_top_level_is_a_stated_guess():
    model = nn.ModuleDict({"visual": Classifier(1), "token_embedding": nn.Embedding(2, 4)})
    model.update({"resblocks": nn.Sequential(Block(), Block()), "ln_final": nn.LayerNorm(4)})
    towers = {"vision": "visual.blocks", "text": "resblocks"}
    found = learning_rates(model, towers)
    assert [found[name] for name in ("token_embedding", "ln_final", "visual.patch_embed")] == [
        0.125,
        0.5,
        0.25,
    ]
    assert "guess" in repr(nbpkg.audit(model, nbpkg.create_optimizer(model, config(), layers=towers)))


class EfficientNet(nn.Module):
    """B0's names and its 16 blocks in 7 stages."""

    def __init__(self):
        super().__init__()
        self.conv_stem, self.bn1 = nn.Linear(4, 4), nn.BatchNorm1d(4)
        stages = [nn.Sequential(*(Block() for _ in range(count))) for count in (1, 2, 2, 3, 3, 4, 1)]
        self.blocks = nn.Sequential(*stages)
        self.conv_head, self.bn2, self.classifier = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)

    def group_matcher(self, coarse=False):
        blocks = [(r"^blocks\.(\d+)\.(\d+)", None), (r"conv_head|bn2", (99999,))]
        return {"stem": r"^conv_stem|bn1", "blocks": blocks}


def test_a_group_matcher_gives_timms_learning_rates():
    model = EfficientNet()
    with pytest.warns(UserWarning, match="not timm's.*layers=model.group_matcher"):
        default = nbpkg.create_optimizer(model, config(layer_decay=0.75))
    assert setting(model, default)["conv_stem.weight"] == 0.75**8
    assert "not timm's" in nbpkg.audit(model, default)._repr_html_().replace("&#x27;", "'")
    found = learning_rates(model, model.group_matcher, layer_decay=0.75)
    powers = {
        "conv_stem": 17,
        "bn1": 17,
        "blocks.1.1.norm": 14,
        "blocks.6.0.norm": 1,
        "bn2": 1,
        "classifier": 0,
    }
    assert {name: found[name] for name in powers} == {name: 0.75**power for name, power in powers.items()}
    model.classifier = nn.Identity()
    headless = learning_rates(model, model.group_matcher)
    assert (headless["conv_stem"], headless["conv_head"]) == (0.5**16, 1)
    with pytest.raises(nbpkg.Error, match="without calling it"):
        learning_rates(model, model.group_matcher())


@pytest.mark.slow
def test_the_real_timm_gives_the_same_learning_rates():
    root = Path(__file__).parents[2]
    if not (root / "build/timm").is_dir():
        pytest.skip("`make build/timm` installs timm")
    names = "vit_tiny_patch16_224 efficientnet_b0 resnet18 convnext_atto swin_tiny_patch4_window7_224 hiera_tiny_224"
    command = [sys.executable, "-m", "tests.optimizer.timm_peer", *names.split()]
    path = os.pathsep.join(["build/timm", os.environ.get("PYTHONPATH", "")])
    output = subprocess.check_output(command, cwd=root, env=os.environ | {"PYTHONPATH": path}, text=True)
    assert "6 models" in output and "Differing: none" in output


def test_blocks_that_are_stages_get_a_warning():
    model = nn.ModuleDict({"blocks": EfficientNet().blocks})
    with pytest.warns(UserWarning, match="look like stages"):
        assert learning_rates(model) == learning_rates(model, "blocks")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ConvNext", {"hidden_sizes": [4, 4], "depths": [1, 1], "num_stages": 2}),
        ("Beit", SMALL | {"use_relative_position_bias": True, "use_absolute_position_embeddings": True}),
        ("Dinov2", SMALL),
        ("ViT", SMALL),
    ],
)
def test_only_weight_matrices_decay(family, options):
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**options))
    decays = setting(model, nbpkg.create_optimizer(model, config(no_weight_decay=True)), "weight_decay")
    matrices = {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    assert {name for name, decay in decays.items() if decay} == matrices


def many_stages(count):
    model = staged()
    model.stages = nn.Sequential(*(staged().stages[0] for _ in range(count)))
    return model


def calls_to_create(model):
    count = 0

    def tally(*_):
        nonlocal count
        count += 1

    before = sys.getprofile()
    sys.setprofile(tally)
    try:
        nbpkg.create_optimizer(model, config(no_weight_decay=True))
    finally:
        sys.setprofile(before)
    return count


@pytest.mark.parametrize("make", [Classifier, many_stages])
def test_the_work_is_linear_in_the_depth(make):
    torch.optim.AdamW(Classifier().parameters())  # the first one imports modules
    _, small, medium, large = (calls_to_create(make(depth)) for depth in (2, 20, 40, 60))
    assert large - medium <= 1.01 * (medium - small)
