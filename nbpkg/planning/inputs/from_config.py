"""A Hugging Face config.json."""

import json
from typing import Any

from nbpkg.errors import Error, check_count, suggest
from nbpkg.planning.workload import Recipe, Workload

_FAMILIES = ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gpt2")
_GPT2 = {"n_layer": 12, "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
_SEQ_LENGTH = 4096


def read_config(text: str, seq_length: int | None) -> Recipe:
    try:
        config = {key: value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, AttributeError) as error:
        raise Error(f"It is not a JSON object: {error}.") from None
    if (family := config.get("model_type")) not in _FAMILIES:
        raise Error(f"Its model_type, {family!r}, cannot be planned. {suggest(family, _FAMILIES)}")
    fields = _gpt2(_GPT2 | config) if family == "gpt2" else _llama(config, family)
    recipe = Recipe(Workload(**fields, seq_length=seq_length or min(fields["positions"], _SEQ_LENGTH)))
    length = recipe.workload.seq_length
    recipe.assumptions.append("flash attention, with fused norms and activations")
    if not seq_length:
        recipe.assumptions.append(f"sequences of {length:,}")
    if config.get("use_sliding_window", True) and config.get("sliding_window", length) < length:
        recipe.unmodelled.append("sliding_window")
    recipe.unmodelled += [key for key in ("quantization_config", "add_cross_attention") if config.get(key)]
    recipe.params_exact = not config.get("add_cross_attention")
    return recipe


def _size(config: dict[str, Any], key: str, default: int | None = None) -> int:
    if key not in config and default is None:
        raise Error(f"It has no `{key}`.")
    value: Any = config.get(key, default)
    check_count(key, value)
    return value


def _gpt2(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a Workload for GPT-2."""
    layers, hidden, heads, positions, vocab = (_size(config, key) for key in _GPT2)
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "groups": heads,
        "head_size": hidden // heads,
        "ffn": _size(config, "n_inner", 4 * hidden),
        "vocab": vocab,
        "positions": positions,
        "learned_positions": True,
        "gated": False,
        "rms_norm": False,
        "biases": ["qkv", "proj", "mlp"],
        "tied": bool(config.get("tie_word_embeddings", True)),
        "hidden_dropout": float(config.get("resid_pdrop", 0.1)),
        "attention_dropout": float(config.get("attn_pdrop", 0.1)),
    }


def _biases(config: dict[str, Any], family: str) -> list[str]:
    biases = []
    if family.startswith("qwen2") and config.get("qkv_bias", True):
        biases.append("qkv")
    if family in ("llama", "qwen3", "qwen3_moe"):
        if config.get("attention_bias"):
            biases += ["qkv", "proj"]
        if config.get("mlp_bias"):
            biases.append("mlp")
    return biases


def _llama(config: dict[str, Any], family: str) -> dict[str, Any]:
    """Returns the fields of a Workload for Llama, or for a family that is built like it."""
    layers, hidden, heads = (
        _size(config, key) for key in ("num_hidden_layers", "hidden_size", "num_attention_heads")
    )
    fields = {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "ffn": _size(config, "intermediate_size"),
        "groups": _size(config, "num_key_value_heads", 8 if family in ("mistral", "mixtral") else heads),
        "head_size": _size(config, "head_dim", 128 if family == "qwen3" else hidden // heads),
        "vocab": _size(config, "vocab_size"),
        "positions": _size(config, "max_position_embeddings", 2048),
        "tied": bool(config.get("tie_word_embeddings")),
        "qk_norm": family.startswith("qwen3"),
        "biases": _biases(config, family),
        "attention_dropout": float(config.get("attention_dropout", 0)),
    }
    if family != "mixtral" and not family.endswith("moe"):
        return fields
    step, dense = _size(config, "decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    return fields | {
        "sparse_layers": [n for n in range(min(layers, 2**11)) if (n + 1) % step == 0 and n not in dense],
        "experts": _size(config, "num_experts" if "num_experts" in config else "num_local_experts"),
        "top_k": _size(config, "num_experts_per_tok"),
        "expert_ffn": _size(config, "intermediate_size" if family == "mixtral" else "moe_intermediate_size"),
        "shared_ffn": _size(config, "shared_expert_intermediate_size") if family == "qwen2_moe" else 0,
        "shared_gate": family == "qwen2_moe",
    }
