"""One small model of each transformers family, with random weights."""

from functools import partial
from typing import Any

import torch
from torch import nn

from nbpkg.errors import require

transformers = require("transformers", "transformers")
Example = tuple[nn.Module, dict[str, Any]]
_WIDTHS = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0]}
_GPT2 = {"n_embd": 256, "n_layer": 4, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
_T5 = {"d_model": 256, "d_ff": 688, "num_layers": 3, "num_heads": 4, "decoder_start_token_id": 0}


def _built(model: str, config: dict[str, Any]) -> Any:
    cls = getattr(transformers, model)
    return cls(cls.config_class(**config))


def _text_model(
    name: str, sizes: dict[str, Any], /, *, micro_batch: int = 2, seq_length: int = 128, **config: Any
) -> Example:
    model = _built(name, {"vocab_size": 2048} | sizes | config)
    if name == "GPT2LMHeadModel":
        model.loss_type = "ForCausalLM"  # else transformers warns that it has to assume so
    tokens = torch.randint(model.config.vocab_size, (micro_batch, seq_length))
    return model, {"input_ids": tokens, "labels": tokens.clone()}


llama = partial(_text_model, "LlamaForCausalLM", _WIDTHS)
qwen3_moe = partial(_text_model, "Qwen3MoeForCausalLM", _WIDTHS | _EXPERTS)
gpt2 = partial(_text_model, "GPT2LMHeadModel", _GPT2)
bert = partial(_text_model, "BertForMaskedLM", _WIDTHS)
t5 = partial(_text_model, "T5ForConditionalGeneration", _T5)


def _images(model: Any, micro_batch: int, side: int) -> Example:
    pixels = torch.randn(micro_batch, model.config.num_channels, side, side)
    return model, {"pixel_values": pixels, "labels": torch.randint(model.config.num_labels, (micro_batch,))}


def vit(*, micro_batch: int = 4, image_size: int = 64, **config: Any) -> Example:
    sizes = {"image_size": image_size, "patch_size": 8, "num_labels": 10}
    return _images(_built("ViTForImageClassification", _WIDTHS | sizes | config), micro_batch, image_size)


def hiera(*, micro_batch: int = 32, image_size: int = 8, **config: Any) -> Example:
    """Returns a Hiera that is sized for the 8 × 8 grey digits in data/."""
    sizes = {
        "image_size": [image_size, image_size],
        "num_channels": 1,
        "patch_size": [3, 3],
        "patch_stride": [1, 1],
        "patch_padding": [1, 1],
        "embed_dim": 16,
        "depths": [1, 3, 2],
        "num_heads": [1, 2, 4],
        "num_query_pool": 2,
        "masked_unit_size": [4, 4],
        "masked_unit_attention": [True, False, False],
        "num_labels": 10,
    }
    return _images(_built("HieraForImageClassification", sizes | config), micro_batch, image_size)
