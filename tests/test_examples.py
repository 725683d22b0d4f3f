"""`nbpkg.example` on a folder, and on the user's own code."""

import pytest
import torch
import transformers

import nbpkg
from nbpkg.examples import pretrained

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
IMAGES = SIZES | {"image_size": 16, "patch_size": 8}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 1}
HEADS = {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
DECODER = TOKENS | SIZES | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}


@pytest.mark.parametrize(
    ("name", "config", "shapes"),
    [
        ("Dinov2Model", IMAGES, {"pixel_values": (3, 3, 16, 16)}),
        (
            "CLIPModel",
            {"text_config": SIZES | TOKENS, "vision_config": IMAGES},
            {"pixel_values": (3, 3, 16, 16), "input_ids": (3, 5)},
        ),
        (
            "VisionEncoderDecoderModel",
            {"encoder": IMAGES | {"model_type": "vit"}, "decoder": DECODER},
            {"pixel_values": (3, 3, 16, 16), "labels": (3, 5), "decoder_input_ids": (3, 5)},
        ),
        (
            "WhisperForConditionalGeneration",
            TOKENS | SEQ2SEQ | HEADS | {"max_source_positions": 6},
            {"input_features": (3, 80, 12), "labels": (3, 5)},
        ),
    ],
)
def test_a_folders_batch_suits_its_model(tmp_path, name, config, shapes):
    cls = getattr(transformers, name)
    cls(cls.config_class(**config)).save_pretrained(tmp_path)
    model, inputs = nbpkg.example(tmp_path, micro_batch=3, seq_length=5)
    assert type(model) is cls and {key: tuple(each.shape) for key, each in inputs.items()} == shapes
    assert model(**inputs)[0].isfinite().all()
    again = nbpkg.example(str(tmp_path), micro_batch=3, seq_length=5)[1]
    assert all(map(torch.equal, inputs.values(), again.values()))


def test_a_spectrogram_comes_from_the_models_feature_extractor(tmp_path):
    sizes = {"max_length": 32, "num_mel_bins": 16}
    transformers.ASTModel(transformers.ASTConfig(**SIZES, **sizes)).save_pretrained(tmp_path)
    with pytest.raises(nbpkg.Error, match="feature extractor"):
        nbpkg.example(tmp_path)
    transformers.ASTFeatureExtractor(**sizes).save_pretrained(tmp_path)
    model, inputs = nbpkg.example(tmp_path, seq_length=16)
    assert inputs["input_values"].shape == (2, 32, 16) and model(**inputs)[0].isfinite().all()


def test_a_function_gets_the_sizes_that_it_takes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "sized_model.py").write_text(
        "import torch\nbuild = lambda: (torch.nn.Linear(4, 2), lambda micro_batch=1: torch.ones(micro_batch, 4))"
    )
    name = f"{tmp_path / 'sized_model.py'}:build"
    model, inputs = nbpkg.example(name, micro_batch=3, seq_length=9)
    assert inputs.shape == (3, 4)
    assert "random_weights" not in [each.code for each in nbpkg.precision(model, inputs).verdict.findings]
    with pytest.raises(nbpkg.Error, match=r"no size 'micro_bach'\. Did you mean 'micro_batch'"):
        nbpkg.example(name, micro_bach=3)


def test_a_mistyped_name_gets_a_suggestion(monkeypatch):
    monkeypatch.setattr(pretrained, "_hub_name_or_cache", lambda name: 1 / 0)
    with pytest.raises(nbpkg.Error, match=r"Cannot open 'lama'.*Did you mean 'llama'"):
        nbpkg.example("lama")
