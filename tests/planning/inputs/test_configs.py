"""Configs, against the models that transformers builds from them."""

import json
import random
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import nbpkg
from nbpkg.planning.inputs.recipe import read_recipe

NEEDS_SIZES = ["llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"]
HAS_DEFAULTS = ["deepseek_v2", "deepseek_v3", "glm", "glm4", "glm4_moe", "gemma", "gemma2", "gemma3_text"]
GEMMA_3_27B = {
    "head_dim": 128,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_hidden_layers": 62,
    "num_key_value_heads": 16,
    "sliding_window": 1024,
}


def read(family, **keys):
    return read_recipe({"model_type": family, **keys})


def built(family, **keys):
    config = transformers.AutoConfig.for_model(family, **keys)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def attention_params(w):
    if latent := w.latent:
        plain, rotary, value = latent["qk_head_dim"], latent["qk_pos_emb_head_dim"], latent["v_head_dim"]
        q_rank, kv_rank, queries = latent["q_lora_rank"], latent["kv_lora_rank"], w.heads * (plain + rotary)
        count = q_rank * (w.hidden + w.qk_norm + queries) if q_rank else w.hidden * queries
        count += w.hidden * (kv_rank + rotary) + kv_rank * (w.qk_norm + w.heads * (plain + value))
        return count + w.heads * value * w.hidden
    count = (w.hidden + ("qkv" in w.biases)) * (w.heads + 2 * w.groups) * w.head_size
    count += (w.heads * w.head_size + ("proj" in w.biases)) * w.hidden
    return count + (2 * w.head_size if w.qk_norm else 0)


def mlp_params(w, width):
    bias = "mlp" in w.biases
    return (w.hidden + bias) * width * (2 if w.gated else 1) + (width + bias) * w.hidden


def params(w):
    norm = w.hidden if w.rms_norm else 2 * w.hidden
    count = w.vocab * w.hidden * (1 if w.tied else 2) + norm
    count += w.positions * w.hidden if w.learned_positions else 0
    count += w.layers * (attention_params(w) + norm * (4 if w.post_norms else 2))
    sparse = w.experts * (w.hidden + mlp_params(w, w.expert_ffn))
    sparse += mlp_params(w, w.shared_ffn) + (w.hidden if w.shared_gate else 0)
    return count + sum(sparse if n in w.sparse_layers else mlp_params(w, w.ffn) for n in range(w.layers))


def windows(model):
    """Returns the window of each layer, or None."""
    config = model.config
    window = getattr(config, "sliding_window", None)
    if kinds := getattr(config, "layer_types", None):
        return [window if kind == "sliding_attention" else None for kind in kinds]
    return [window] * config.num_hidden_layers


def assert_describes(recipe, model):
    w = recipe.workload
    assert recipe.params_exact and not w.mtp_layers
    assert all(key.endswith("softcapping") for key in recipe.undecided)
    assert params(w) == model.num_parameters()
    assert [w.window if n in w.windowed_layers else None for n in range(w.layers)] == windows(model)
    assert w.positions == model.config.max_position_embeddings
    assert w.rotary_share == model.config.rope_parameters.get("partial_rotary_factor", 1)
    assert w.gelu == any("GELU" in type(module).__name__ for module in model.modules())
    if w.sparse_layers:
        assert w.top_k == model.config.num_experts_per_tok


def random_keys(family, seed):
    pick = random.Random(f"{family} {seed}").choice
    keys = {
        "num_hidden_layers": pick([3, 7]),
        "hidden_size": pick([128, 192]),
        "intermediate_size": pick([40, 72]),
        "num_attention_heads": 32,
        "vocab_size": pick([97, 128]),
        "pad_token_id": 0,
    }
    optional = {"tie_word_embeddings": [True, False]}
    if not family.startswith("deepseek"):
        optional |= {"num_key_value_heads": [2, 8], "head_dim": [8, 16], "attention_bias": [True, False]}
    if family == "llama":
        optional["mlp_bias"] = [True]
    if family.startswith(("mi", "qwen", "gemma2", "gemma3")):
        optional |= {"sliding_window": [16, 64], "sliding_window_pattern": [3], "max_window_layers": [0, 2]}
        keys["use_sliding_window"] = pick([True, True, False])
    if family in ("mixtral", "qwen2_moe", "qwen3_moe"):
        keys["num_local_experts" if family == "mixtral" else "num_experts"] = pick([4, 6])
        keys |= {"num_experts_per_tok": 3, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 56}
    if family in ("qwen2_moe", "qwen3_moe"):
        optional |= {"decoder_sparse_step": [2], "mlp_only_layers": [[1]], "qkv_bias": [False]}
    if family in ("deepseek_v2", "deepseek_v3", "glm4_moe"):
        keys["num_experts_per_tok"] = pick([2, 4])
        optional |= {"n_routed_experts": [8, 16], "n_shared_experts": [1, 3], "moe_intermediate_size": [24]}
        optional |= {"first_k_dense_replace": [0, 1, 9], "use_qk_norm": [True]}
    if family.startswith("deepseek"):
        optional |= {"q_lora_rank": [None, 48], "kv_lora_rank": [32], "v_head_dim": [12]}
        optional |= {"qk_nope_head_dim": [20], "qk_rope_head_dim": [8]}
    if family.startswith("glm"):
        optional["partial_rotary_factor"] = [0.25, 1.0]
    return keys | {key: pick(values) for key, values in optional.items() if pick([True, True, False])}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("family", NEEDS_SIZES + HAS_DEFAULTS)
def test_a_random_config_as_typed_and_as_transformers_saves_it(family, seed):
    keys = random_keys(family, seed)
    model = built(family, **keys)
    assert_describes(read(family, **keys), model)
    assert_describes(read_recipe(json.loads(model.config.to_json_string())), model)
    assert_describes(read_recipe(model.config), model)


@pytest.mark.parametrize(
    ("family", "keys", "billions"),
    [
        ("deepseek_v3", {}, 671.0),
        ("deepseek_v2", {"num_experts_per_tok": 6}, None),
        ("glm", {}, 9.4),
        ("glm4", {}, 9.4),
        ("glm4_moe", {}, None),
        ("gemma", {}, 8.5),
        ("gemma2", {}, 2.6),
        ("gemma3_text", {}, None),
        ("gemma3_text", GEMMA_3_27B, 27.0),
    ],
)
def test_real_sizes_and_the_defaults_of_missing_keys(family, keys, billions):
    recipe = read(family, **keys)
    assert_describes(recipe, built(family, **keys))
    assert billions in (None, round(params(recipe.workload) / 1e9, 1))


def test_gpt2():
    assert params(read("gpt2").workload) == built("gpt2").num_parameters() == 124_439_808


def test_glm_4_under_its_original_keys_is_the_same_model():
    keys = {"num_layers": 40, "padded_vocab_size": 151552, "seq_length": 131072, "add_qkv_bias": True}
    recipe = read("chatglm", **keys, multi_query_attention=True, multi_query_group_num=2)
    assert_describes(recipe, built("glm"))


def test_gemma_3_is_its_language_model_and_says_so():
    recipe = read("gemma3", text_config=GEMMA_3_27B, quantization_config={"bits": 4})
    assert params(recipe.workload) == built("gemma3_text", **GEMMA_3_27B).num_parameters()
    assert recipe.undecided == ["quantization_config", "the vision tower"] and not recipe.params_exact


def test_a_null_is_not_a_missing_key():
    keys = random_keys("mistral", 0) | {"sliding_window": None}
    assert_describes(read("mistral", **keys), built("mistral", **keys))
    assert read("deepseek_v3", q_lora_rank=None).workload.latent["q_lora_rank"] is None


def test_unmodelled_options_are_reported():
    recipe = read("deepseek_v3", num_nextn_predict_layers=1, quantization_config={"fmt": "e4m3"})
    assert "multi-token prediction left out" in recipe.assumptions[-1]
    assert recipe.undecided == ["quantization_config"] and recipe.params_exact
    assert read("gemma2").undecided == ["attn_logit_softcapping", "final_logit_softcapping"]


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt2", "add_cross_attention", True),
        ("deepseek_v3", "attention_bias", True),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("chatglm", "pre_seq_len", 128),
        ("chatglm", "post_layer_norm", False),
    ],
)
def test_an_inexact_parameter_count_is_marked(family, key, value):
    recipe = read(family, **{key: value})
    assert not recipe.params_exact and key in recipe.undecided[0]


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gemma_2", {}, "Did you mean 'gemma2'"),
        (["llama"], {}, "cannot be planned"),
        ("llama", {}, "no `num_hidden_layers`"),
        ("deepseek_v2", {}, "no `num_experts_per_tok`"),
        ("deepseek_v3", {"num_hidden_layers": 10**12}, "over the limit"),
        ("gemma2", {"layer_types": ["full_attention"]}, "list of 26"),
        ("gemma3", {"text_config": 1}, "`text_config` is not"),
        ("glm", {"partial_rotary_factor": 2}, "at most 1"),
        ("chatglm", {"inner_hidden_size": 16384}, "first ChatGLM"),
        ("gpt2", {"tie_word_embeddings": "false"}, "must be true or false"),
        ("glm4", {"attention_bias": "no"}, "must be true or false"),
    ],
)
def test_a_bad_config_is_refused(family, keys, message):
    with pytest.raises(nbpkg.Error, match=message):
        read(family, **keys)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub with one model. Returns the files that it was asked for."""
    asked = []

    def download(name, file):
        asked.append((name, file))
        if name != "Owner/Model-2.5":
            raise OSError("404 Client Error.\nRequest ID: 1")
        (tmp_path / file).write_text('{"model_type": "gpt2"}')
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    return asked


def test_a_hub_name_downloads_the_config_alone(hub):
    recipe = read_recipe("Owner/Model-2.5")
    assert recipe.name == "Owner/Model-2.5" and recipe == read("gpt2")
    assert hub == [("Owner/Model-2.5", "config.json")]
    with pytest.raises(nbpkg.Error, match=r"a/b is neither a file nor a model on .* 404 Client Error\.$"):
        read_recipe("a/b")


def test_without_the_hubs_client(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(nbpkg.Error, match=r"neither a file .* pip install huggingface_hub"):
        read_recipe("a/b")


@pytest.mark.parametrize(
    "source",
    ["my/model", "a/b.sh", "a/b.JSON", "./b", "../b", "~/b", "/a/b", "a/b/c", "gpt2", Path("a/b"), 7],
)
def test_a_path_is_not_looked_up_on_the_hub(hub, source):
    Path("my/model").mkdir(parents=True)
    with pytest.raises(nbpkg.Error, match=r"Cannot read|Expected a file's path"):
        read_recipe(source)
    assert not hub


def test_a_dict_is_named_without_its_folder():
    config = {"model_type": "gpt2", "dtype": torch.bfloat16}
    assert read_recipe(config).name == "gpt2"
    assert read_recipe(config | {"_name_or_path": "/home/me/tuned/"}).name == "tuned"
