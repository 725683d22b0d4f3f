"""The models that a dry run builds, against transformers and against counts by hand."""

import pytest
import torch
import transformers

import nbpkg
from tests.planning.files import TINY, llama

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "vocab_size": 101, "max_position_embeddings": 16, "pad_token_id": 0}
CONFIGS = {
    "llama": SIZES | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen2_moe": SIZES | {"num_experts": 4, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "qwen3": SIZES,
    "mixtral": SIZES,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16},
    "glm4": {},
    "gemma": SIZES,
    "gemma2": {},
    "gemma3_text": SIZES,
    "deepseek_v3": {},
}


def counted_by_transformers(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.slow
@pytest.mark.old_torch
@pytest.mark.parametrize("family", CONFIGS)
def test_the_parameters_are_those_of_transformers(family):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    found = nbpkg.plan(
        config, devices=2, memory_gib=2**14, global_batch=1, seq_length=16, hardware={"cards_per_node": 2}
    )
    assert (
        found.meta["params"] == counted_by_transformers(config).num_parameters()
        and found.meta["params_exact"]
    )
    assert set(found.table.ep) == ({1, 2} if family in ("mixtral", "qwen2_moe", "deepseek_v3") else {1})


def test_latent_attention(tmp_path):
    latent = "--multi-latent-attention --q-lora-rank 16 --kv-lora-rank 8 --qk-head-dim 4"
    latent += (
        " --qk-pos-emb-head-dim 2 --v-head-dim 6 --disable-bias-linear --qk-layernorm --normalization RMSNorm"
    )
    (tmp_path / "a.sh").write_text(TINY.read_text().replace("--mic", f"{latent} --mic"))
    attention = 256 * 16 + 16 + 16 * 4 * 6 + 256 * 10 + 8 + 8 * 4 * 10 + 4 * 6 * 256
    expected = 4 * (attention + 2 * 256 + 8 * 256**2) + 256 + 2 * 2048 * 256
    found = nbpkg.plan(tmp_path / "a.sh", devices=4, memory_gib=1, global_batch=1)
    assert found.meta["params"] == expected
    assert set(found.table.tp) == {1, 2}  # the latent width of 8 + 2 cannot be split four ways


def test_lora_trains_its_adapters_alone(tmp_path):
    config = transformers.AutoConfig.for_model("llama", **SIZES)
    found = nbpkg.plan(config, devices=1, global_batch=1, lora=4)
    adapters = 3 * 4 * ((32 + 64) + (32 + 32) + (32 + 96) + (48 + 32))  # qkv, proj, fc1 and fc2
    stage = found.stages.iloc[0]
    assert found.meta["params"] == counted_by_transformers(config).num_parameters() + adapters
    assert (stage.gradients_bytes, stage.optimizer_bytes) == (4 * adapters, 12 * adapters)
    with pytest.raises(nbpkg.Error, match="is for a config"):
        nbpkg.plan(llama(tmp_path), lora=4)


def test_experts_that_tensor_parallelism_does_not_shard(tmp_path):
    flags = (
        "--num-experts 8 --expert-tensor-parallel-size 1 --sequence-parallel --num-layers 1 --vocab-size 2"
    )
    found = nbpkg.plan(llama(tmp_path, flags, tp=2, ep=4), search=False)
    assert found.stages.weights_bytes[0] == 2 * 4096 * (2 * 3 * 11008 + 4 * 4096 // 2 + 8 + 3 + 2)


def test_multi_token_prediction_adds_a_layer_for_each_depth_and_an_embedding(tmp_path):
    without, with_one = (
        nbpkg.plan(llama(tmp_path, more, pp=2), search=False) for more in ("", "--mtp-num-layers 1")
    )
    added = (4 * 4096**2 + 3 * 4096 * 11008 + 2 * 4096) + 2 * 4096**2 + 3 * 4096
    assert with_one.meta["params"] - without.meta["params"] == added
    assert (with_one.stages.weights_bytes - without.stages.weights_bytes).tolist() == [
        0,
        2 * (added + 32000 * 4096),
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tokenizer-type NullTokenizer --make-vocab-size-divisible-by 128", 32256),  # 32,001, to 128 × tp
        ("--tokenizer-type GPT2BPETokenizer", 50258),
        ("--tokenizer-type SentencePieceTokenizer --vocab-extra-ids 100", 32100),
        (
            "--tokenizer-type PretrainedFromHF --padded-vocab-size 32064 --make-vocab-size-divisible-by 128",
            32064,
        ),
    ],
)
def test_each_tokenizer_has_its_own_vocabulary(tmp_path, flags, words):
    found = nbpkg.plan(llama(tmp_path, flags, tp=2), search=False)
    assert found.meta["params"] == 6_738_415_616 + 2 * 4096 * (words - 32000)
