"""Read the model from a Hugging Face config."""

import json
from typing import Any

from nbpkg.errors import Error, check_count, suggest
from nbpkg.planning.workload import LatentSizes, Workload

Config = dict[str, Any]

_SEQ_LENGTH = 4096
_MAX_LAYERS = 2**11  # above Workload's limit, so that it can refuse them before a long list is made


def _sizes(layers: int, hidden: int, ffn: int, heads: int, vocab: int, positions: int) -> Config:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
    }


def _moe(routed: int, shared: int, ffn: int) -> Config:
    return {"n_routed_experts": routed, "n_shared_experts": shared, "moe_intermediate_size": ffn}


_QWEN: Config = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL: Config = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_LATENT: Config = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_GLM: Config = {
    **_sizes(layers=40, hidden=4096, ffn=13696, heads=32, vocab=151552, positions=131072),
    "num_key_value_heads": 2,
    "head_dim": 128,
    "attention_bias": True,
}
_GEMMA: Config = {
    **_sizes(layers=28, hidden=3072, ffn=24576, heads=16, vocab=256000, positions=8192),
    "num_key_value_heads": 16,
    "head_dim": 256,
    "tie_word_embeddings": True,
}
_GEMMA_2: Config = {
    **_GEMMA,
    **_sizes(layers=26, hidden=2304, ffn=9216, heads=8, vocab=256000, positions=8192),
    "num_key_value_heads": 4,
    "sliding_window": 4096,
}
_GEMMA_3: Config = _GEMMA_2 | {"vocab_size": 262208, "max_position_embeddings": 131072}
# The defaults of each family's config class. They apply to missing keys, not to null ones.
_DEFAULTS: dict[str, Config] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL,
    "qwen2": _QWEN | {"num_key_value_heads": 32},
    "qwen2_moe": _QWEN | {"num_key_value_heads": 16},
    "qwen3": _QWEN | {"num_key_value_heads": 32, "head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4},
    "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257},
    "deepseek_v2": {
        **_LATENT,
        **_sizes(layers=32, hidden=4096, ffn=11008, heads=32, vocab=102400, positions=2048),
        **_moe(routed=64, shared=2, ffn=1407),
    },
    "deepseek_v3": {
        **_LATENT,
        **_sizes(layers=61, hidden=7168, ffn=18432, heads=128, vocab=129280, positions=4096),
        **_moe(routed=256, shared=1, ffn=2048),
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 3,
    },
    "glm": _GLM,
    "glm4": _GLM,
    "glm4_moe": {
        **_sizes(layers=46, hidden=4096, ffn=10944, heads=96, vocab=151552, positions=131072),
        **_moe(routed=128, shared=1, ffn=1408),
        "num_key_value_heads": 8,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 1,
    },
    "chatglm": {
        "num_layers": 28,
        "hidden_size": 4096,
        "ffn_hidden_size": 13696,
        "num_attention_heads": 32,
        "kv_channels": 128,
        "padded_vocab_size": 65024,
        "seq_length": 2048,
    },
    "gemma": _GEMMA,
    "gemma2": _GEMMA_2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    "gemma3_text": _GEMMA_3,
    "gemma3": _GEMMA_3,
}
# Keys that are not modelled, and could change memory or time a lot.
_LARGE_COSTS = (
    "quantization_config",
    "quantization_bit",
    "use_bidirectional_attention",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)
_BOOLEANS = (
    *("tie_word_embeddings", "attention_bias", "mlp_bias", "qkv_bias", "use_qk_norm", "use_sliding_window"),
    *("add_bias_linear", "add_qkv_bias", "multi_query_attention", "rmsnorm", "post_layer_norm"),
)


def read_config(text: str, seq_length: int | None) -> tuple[Workload, list[str], list[str], bool]:
    """Returns the model in a config.json's text, and a Recipe's `assumptions`, `undecided` and `params_exact`."""
    family, config = _parse(text)
    for key in _BOOLEANS:
        if config.get(key) not in (None, True, False):
            raise Error(f"`{key}` must be true or false, without quotes. Got {config[key]!r:.60}.")
    if family == "gpt2":
        fields = _gpt2(config)
    elif family == "chatglm":
        fields = _chatglm(config)
    else:
        fields = _llama(config, family)
    length = seq_length or min(fields["positions"], _SEQ_LENGTH)
    assumptions = ["flash attention, with fused norms and activations"]
    if not seq_length:
        assumptions.append(f"sequences of {length:,}")
    if extra := config.get("num_nextn_predict_layers"):
        assumptions.append(f"multi-token prediction left out (num_nextn_predict_layers is {extra})")
    large_costs, uncounted = [key for key in _LARGE_COSTS if config.get(key)], _uncounted(config, family)
    return Workload(**fields, seq_length=length), assumptions, large_costs + uncounted, not uncounted


def _parse(text: str) -> tuple[str, Config]:
    """Returns the model's family, and its language model's config with defaults filled in and nulls removed."""
    try:
        config = json.loads(text)
        family = config.get("model_type")
    except (ValueError, AttributeError) as error:
        raise Error(f"It is not a JSON object: {error}.") from None
    if not isinstance(family, str) or family not in _DEFAULTS:
        raise Error(f"Its model_type, {family!r}, cannot be planned. {suggest(family, _DEFAULTS)}")
    if family == "gemma3":
        inner = config.get("text_config") or {}
        if not isinstance(inner, dict):
            raise Error("Its `text_config` is not a JSON object.")
        config = config | inner | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
    return family, {key: value for key, value in (_DEFAULTS[family] | config).items() if value is not None}


def _uncounted(config: Config, family: str) -> list[str]:
    """Returns what changes the parameter count in a way that a Workload cannot express."""
    found = [key for key in ("add_cross_attention", "pre_seq_len") if config.get(key)]
    if family == "gemma3" or config.get("vision_config"):
        found.append("the vision tower")
    if family.startswith("deepseek") and config.get("attention_bias"):
        found.append("attention_bias with latent attention")
    if family == "deepseek_v2" and config.get("mlp_bias"):
        found.append("mlp_bias with experts")
    if config.get("moe_layer_freq", 1) != 1:  # transformers ignores it, and DeepSeek's own code does not
        found.append("moe_layer_freq")
    if family == "chatglm" and not config.get("post_layer_norm", True):
        found.append("post_layer_norm turned off")
    return found


def _size(config: Config, key: str, default: int | None = None, least: int = 1) -> int:
    if key not in config and default is None:
        raise Error(f"It has no `{key}`.")
    value: Any = config.get(key, default)
    check_count(key, value, least)
    return value


def _gpt2(config: Config) -> dict[str, Any]:
    """Returns the fields of a Workload for GPT-2."""
    hidden, heads = _size(config, "n_embd"), _size(config, "n_head")
    return {
        "layers": _size(config, "n_layer"),
        "hidden": hidden,
        "heads": heads,
        "groups": heads,
        "head_size": hidden // heads,
        "ffn": _size(config, "n_inner", 4 * hidden),
        "vocab": _size(config, "vocab_size"),
        "positions": _size(config, "n_positions"),
        "learned_positions": True,
        "gated": False,
        "rms_norm": False,
        "biases": ["qkv", "proj", "mlp"],
        "tied": bool(config.get("tie_word_embeddings", True)),
        "hidden_dropout": float(config.get("resid_pdrop", 0.1)),
        "attention_dropout": float(config.get("attn_pdrop", 0.1)),
    }


def _chatglm(config: Config) -> dict[str, Any]:
    """Returns the fields of a Workload for ChatGLM 2 or 3, or GLM-4, under the key names of their original code."""
    if "inner_hidden_size" in config or "position_encoding_2d" in config:
        raise Error("It is the first ChatGLM, whose architecture differs. Only later ones can be planned.")
    heads = _size(config, "num_attention_heads")
    biases = []
    if config.get("add_bias_linear"):
        biases = ["qkv", "proj", "mlp"]
    elif config.get("add_qkv_bias"):
        biases = ["qkv"]
    return {
        "layers": _size(config, "num_layers"),
        "hidden": _size(config, "hidden_size"),
        "heads": heads,
        "groups": _size(config, "multi_query_group_num", 1) if config.get("multi_query_attention") else heads,
        "head_size": _size(config, "kv_channels"),
        "ffn": _size(config, "ffn_hidden_size"),
        "vocab": _size(config, "padded_vocab_size"),
        "positions": _size(config, "seq_length"),
        "rms_norm": bool(config.get("rmsnorm", True)),
        "rotary_share": 0.5,
        "biases": biases,
        "hidden_dropout": float(config.get("hidden_dropout", 0)),
        "attention_dropout": float(config.get("attention_dropout", 0)),
    }


def _llama(config: Config, family: str) -> dict[str, Any]:
    """Returns the fields of a Workload for Llama, or for a family with a similar architecture."""
    layers, hidden = _size(config, "num_hidden_layers"), _size(config, "hidden_size")
    heads = _size(config, "num_attention_heads")
    indices = range(min(layers, _MAX_LAYERS))
    fields = {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "ffn": _size(config, "intermediate_size"),
        "groups": _size(config, "num_key_value_heads", heads),
        "head_size": _size(config, "head_dim", hidden // heads),
        "vocab": _size(config, "vocab_size"),
        "positions": _size(config, "max_position_embeddings"),
        "tied": bool(config.get("tie_word_embeddings")),
        "qk_norm": family.startswith(("qwen3", "gemma3")),
        "post_norms": family.startswith(("gemma2", "gemma3")) or family == "glm4",
        "gelu": family.startswith("gemma") or "gelu" in str(config.get("hidden_act")),
        "biases": _biases(config, family),
        "attention_dropout": float(config.get("attention_dropout", 0)),
    }
    if family.startswith("glm"):
        fields["rotary_share"] = _rotary_share(config)
    if family == "glm4_moe":
        fields["qk_norm"] = bool(config.get("use_qk_norm"))
    if family.startswith("deepseek"):
        latent = _latent(config)
        fields |= {"latent": latent, "groups": heads, "head_size": latent["v_head_dim"], "qk_norm": True}
    if windowed := _windowed_layers(config, family, indices):
        fields |= {"window": _size(config, "sliding_window"), "windowed_layers": windowed}
    return fields | _experts(config, family, indices)


def _biases(config: Config, family: str) -> list[str]:
    if family == "qwen2" or (family == "qwen2_moe" and config.get("qkv_bias", True)):
        return ["qkv"]
    if family.startswith("glm") and config.get("attention_bias"):
        return ["qkv"]
    biases = []
    if family.startswith(("llama", "qwen3", "gemma")) and config.get("attention_bias"):
        biases += ["qkv", "proj"]
    if family == "llama" and config.get("mlp_bias"):
        biases.append("mlp")
    return biases


def _rotary_share(config: Config) -> float:
    share = config.get("partial_rotary_factor", 0.5)
    if isinstance(rope := config.get("rope_parameters"), dict):
        share = rope.get("partial_rotary_factor", share)
    if not isinstance(share, int | float) or not 0 < share <= 1:
        raise Error(f"`partial_rotary_factor` must be above 0 and at most 1. Got {share!r}.")
    return float(share)


def _latent(config: Config) -> LatentSizes:
    return LatentSizes(
        q_lora_rank=_size(config, "q_lora_rank") if "q_lora_rank" in config else None,
        kv_lora_rank=_size(config, "kv_lora_rank"),
        qk_head_dim=_size(config, "qk_nope_head_dim"),
        qk_pos_emb_head_dim=_size(config, "qk_rope_head_dim"),
        v_head_dim=_size(config, "v_head_dim"),
    )


def _windowed_layers(config: Config, family: str, indices: range) -> list[int]:
    if not config.get("sliding_window"):
        return []
    if family.startswith("qwen") and not config.get("use_sliding_window"):
        return []
    if family in ("mistral", "mixtral", "qwen3_moe"):
        return list(indices)
    if not family.startswith(("qwen", "gemma2", "gemma3")):
        return []
    if "layer_types" in config:
        kinds = config["layer_types"]
        if not isinstance(kinds, list) or len(kinds) != config["num_hidden_layers"]:
            raise Error(f"`layer_types` must be a list of {config['num_hidden_layers']}, one for each layer.")
        return [index for index in indices if kinds[index] == "sliding_attention"]
    if family.startswith("gemma"):
        period = 2 if family == "gemma2" else _size(config, "sliding_window_pattern", 6)
        return [index for index in indices if (index + 1) % period]
    boundary = _size(config, "max_window_layers", least=0)
    return list(indices[:boundary:2] if family == "qwen2_moe" else indices[boundary:])


def _experts(config: Config, family: str, indices: range) -> dict[str, Any]:
    """Returns the fields of a Workload that describe its experts, if it has any."""
    if family in ("deepseek_v2", "deepseek_v3", "glm4_moe"):
        sparse = list(indices[_size(config, "first_k_dense_replace", 0, least=0) :])
        if not sparse:
            return {}
        width = _size(config, "moe_intermediate_size")
        return {
            "sparse_layers": sparse,
            "experts": _size(config, "n_routed_experts"),
            "top_k": _size(config, "num_experts_per_tok"),
            "expert_ffn": width,
            "shared_ffn": width * _size(config, "n_shared_experts", 0, least=0),
        }
    if family not in ("mixtral", "qwen2_moe", "qwen3_moe"):
        return {}
    step, dense = _size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    for index in dense:
        check_count("mlp_only_layers", index, least=0)
    return {
        "sparse_layers": [index for index in indices if (index + 1) % step == 0 and index not in dense],
        "experts": _size(config, "num_experts" if "num_experts" in config else "num_local_experts"),
        "top_k": _size(config, "num_experts_per_tok"),
        "expert_ffn": _size(config, "intermediate_size" if family == "mixtral" else "moe_intermediate_size"),
        "shared_ffn": _size(config, "shared_expert_intermediate_size") if family == "qwen2_moe" else 0,
        "shared_gate": family == "qwen2_moe",
    }
