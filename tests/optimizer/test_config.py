import json

import pytest
import yaml

import nbpkg
from tests.optimizer.models import Classifier, config

CLEAN = {"optimizer": "adamw", "learning_rate": 1e-4, "weight_decay": 0.05, "betas": [0.9, 0.999]}
YAML = "training:\n  optimizer: AdamW\n  learning_rate: 1e-4\n  weight_decay: 0.05\n  betas: [0.9, 0.999]\n"
TOML = '[training]\noptimizer = "ADAMW"\nlearning_rate = 1e-4\nweight_decay = "0.05"\nbetas = [0.9, 0.999]\n'
BOMB = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def load(tmp_path, text, suffix="yaml", encoding="utf-8"):
    (path := tmp_path / f"a.{suffix}").write_bytes(text.encode(encoding))
    return nbpkg.load_config(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("yaml", "# 训练配置：学习率\n" + YAML.replace("\n", "\r\n")),
        ("yml", YAML.replace("1e-4", "'1E-4'").replace("[0.9, 0.999]", "(0.9，0.999)") + "---\n"),
        ("yaml", YAML.replace("training:", "base: &base") + "training:\n  <<: *base\n  weight_decay: .05\n"),
        ("yaml", yaml.dump({"training": CLEAN | {"betas": (0.9, 0.999)}})),
        ("json", json.dumps({"training": CLEAN, "url": "a//b"}).replace("]", ",] // 注释\n")),
        ("TOML", "# 注释\r\n" + TOML),
    ],
)
def test_common_file_variants_are_read(tmp_path, suffix, text, encoding):
    assert load(tmp_path, text, suffix, encoding)["training"] == CLEAN


def test_other_keys_and_sections_are_kept(tmp_path):
    others = "  clip_grad: 1e0\n  use_amp: true\n  warmup_lr: 0\n  bn_momentum: 3\nmodel: {layers: 010}\n"
    loaded = load(tmp_path, YAML + others)
    assert (loaded["model"], loaded["training"]["clip_grad"]) == ({"layers": 10}, 1.0)
    with pytest.warns(UserWarning, match="Not applied: `training.clip_grad`"):
        assert nbpkg.create_optimizer(Classifier(), tmp_path / "a.yaml").defaults["lr"] == 1e-4


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("yaml", YAML.replace("  weight_decay: 0.05\n", ""), "missing `weight_decay`. Add it"),
        ("yaml", YAML + "  learning_rate: 1\n", "'learning_rate' is given twice. Keep only one"),
        ("json", '{"training": {"epochs": 1, "epochs": 2}}', "'epochs' is given twice"),
        ("toml", TOML + "learning_rate = 1\n", "learning_rate = 1. Keep only one"),
        ("yaml", YAML + "  layer_decay: 75\n", "`layer_decay` is 75. It must be .* at most 1"),
        ("yaml", YAML + "  layer_decy: 0.7\n", "Rename it to `layer_decay`"),
        ("yaml", YAML + "  Head-LR: 0.7\n", "Rename it to `head_lr`"),
        ("yaml", YAML + "layer_decay: 0.7\n", "Indent it"),
        ("yaml", YAML + "  min_lr: 1e-3\n", "at most `learning_rate`"),
        ("yaml", YAML + "  lr_scheduler: cosine\n", "missing `epochs`"),
        ("yaml", YAML.replace("learning_rate", "lr"), "Rename it to `learning_rate`"),
        ("yaml", YAML.replace("training", "Training"), "Rename `Training`"),
        ("yaml", YAML.replace("0.05", "0,05"), "`weight_decay` is '0,05'"),
        ("yaml", YAML.replace("1e-4", ".nan"), "`learning_rate` is nan"),
        ("yaml", YAML.replace("1e-4", "yes"), "`learning_rate` is True"),
        ("yaml", YAML.replace("  ", "\t"), "spaces, not tabs"),
        ("yaml", YAML.replace("rate: ", "rate："), "ASCII colons"),
        ("yaml", YAML + "x: !!python/object/apply:os.getcwd []\n", "python/object"),
        ("yaml", YAML + BOMB, "limit of 100,000"),
        ("yaml", YAML + "a: &a [*a]", "holds itself"),
        ("yaml", "#" * 10**6, "larger than the limit"),
        ("yaml", "", "must map keys"),
    ],
    ids=lambda value: value[-20:],
)
def test_mistakes_are_named_with_their_fix(tmp_path, suffix, text, message):
    with pytest.raises(nbpkg.Error, match=message):
        load(tmp_path, text, suffix)


def test_unknown_names_are_value_errors():
    with pytest.raises(ValueError, match=r"Unsupported optimizer: Adam .*'adamw'") as raised:
        nbpkg.create_optimizer(Classifier(), config(optimizer="Adam"))
    assert isinstance(raised.value, nbpkg.Error)
    with pytest.raises(ValueError, match="Unsupported scheduler: step"):
        nbpkg.create_lr_scheduler(None, config(lr_scheduler="step"), 1)
