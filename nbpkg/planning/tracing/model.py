"""A Workload as a real megatron-core GPT, sharded as the current process groups say."""

import copy
from typing import Any

from nbpkg.runtime.megatron.gpt import GPTModel, quietly  # isort: split

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import transformer_config
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from torch.nn import functional

from nbpkg.errors import Error, describe
from nbpkg.planning.workload import Workload
from nbpkg.runtime.devices import FLOAT_TYPES

RECOMPUTE: dict[str, dict[str, Any]] = {
    "none": {},
    "selective": {"recompute_granularity": "selective"},
    "full": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


class _Norm:
    """Megatron's own wrapper of torch's norms refuses sequence parallelism."""

    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> Any:
        return (nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm)(hidden_size, eps)


class _FlashAttention(nn.Module):
    def __init__(self, config: Any, **_: Any) -> None:
        super().__init__()
        self.dropout = config.attention_dropout

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        options = {"dropout_p": self.dropout, "is_causal": True, "enable_gqa": key.shape[1] < query.shape[1]}
        return (
            functional.scaled_dot_product_attention(query, key, value, **options)
            .permute(2, 0, 1, 3)
            .flatten(2)
        )


class _EvenExperts(nn.Module):
    """Experts under perfectly even routing. One of Megatron's stands for all of a card's, and gets their tokens."""

    def __init__(self, config: Any, submodules: Any, workload: Workload, **_: Any) -> None:
        super().__init__()

        def mlp(width: int, is_expert: bool) -> nn.Module:
            own = copy.copy(config)
            own.ffn_hidden_size = own.moe_ffn_hidden_size = width
            return MLP(own, submodules, is_expert=is_expert, ffn_hidden_size=width)

        self.top_k, self.gathers = workload.top_k, config.sequence_parallel
        self.router = nn.Linear(workload.hidden, workload.experts, bias=False)
        self.expert = mlp(workload.expert_ffn, is_expert=True)
        self.shared = mlp(workload.shared_ffn, is_expert=False) if workload.shared_ffn else None
        self.gate = nn.Linear(workload.hidden, 1, bias=False) if workload.shared_gate else None

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        weights = self.router(hidden).softmax(-1).topk(self.top_k).values
        tokens = hidden.flatten(0, 1).repeat_interleave(self.top_k, 0)
        tokens = tensor_parallel.gather_from_sequence_parallel_region(tokens) if self.gathers else tokens
        tokens = self.expert(tokens[:, None])[0]
        tokens = (
            tensor_parallel.reduce_scatter_to_sequence_parallel_region(tokens) if self.gathers else tokens
        )
        output = (tokens.view(*weights.shape, -1) * weights[..., None]).sum(2)
        if self.shared:
            output = output + self.shared(hidden)[0] * (self.gate(hidden).sigmoid() if self.gate else 1)
        return output, None


def _layer(workload: Workload, kind: str) -> Any:
    spec = get_gpt_layer_local_spec(
        qk_layernorm=workload.qk_norm, multi_latent_attention=bool(workload.latent)
    )
    parts, attention = spec.submodules, spec.submodules.self_attention.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = _Norm
    if workload.qk_norm:
        attention.q_layernorm = attention.k_layernorm = attention.kv_layernorm = _Norm
    if workload.flash or workload.latent:
        attention.core_attention = _FlashAttention
    if kind == "sparse":
        parts.mlp = ModuleSpec(_EvenExperts, {"workload": workload}, parts.mlp.submodules)
    return spec


def build(
    workload: Workload, kinds: list[str], ends: tuple[bool, bool] = (True, True), **options: Any
) -> Any:
    """With layers of these `kinds`, and with the embedding and the head as `ends` say. `options` are Megatron's."""
    w, dtype = workload, FLOAT_TYPES[workload.dtype]
    settings = {
        **{
            "num_layers": len(kinds),
            "hidden_size": w.hidden,
            "ffn_hidden_size": w.ffn,
            "kv_channels": w.head_size,
        },
        **{"num_attention_heads": w.heads, "num_query_groups": w.groups, "qk_layernorm": w.qk_norm},
        **{"gated_linear_unit": w.gated, "activation_func": functional.silu if w.gated else functional.gelu},
        **{"add_bias_linear": bool({"proj", "mlp"} & {*w.biases}), "add_qkv_bias": "qkv" in w.biases},
        **{"hidden_dropout": w.hidden_dropout, "attention_dropout": w.attention_dropout},
        **{
            "params_dtype": dtype,
            "pipeline_dtype": dtype,
            "bf16": w.dtype == "bfloat16",
            "fp16": w.dtype == "float16",
        },
        "normalization": "RMSNorm" if w.rms_norm else "LayerNorm",
        "bias_activation_fusion": w.fused_activation and (w.gated or "mlp" in w.biases),
        "attention_softmax_in_fp32": w.softmax_in_fp32,
    }
    latent = w.latent and w.latent | {"rope_type": "rope"}
    with quietly():
        try:
            config = getattr(transformer_config, "MLA" * bool(latent) + "TransformerConfig")(
                **settings | latent | options
            )
            model = GPTModel(
                config,
                TransformerBlockSubmodules([_layer(w, kind) for kind in kinds], _Norm),
                w.padded_vocab(config.tensor_model_parallel_size),
                max(w.positions, w.seq_length),
                *ends,
                share_embeddings_and_output_weights=w.tied,
                position_embedding_type="learned_absolute" if w.learned_positions else "rope",
            )
        except (ValueError, AssertionError) as error:
            raise Error(f"Megatron refuses this model: {describe(error)}") from error
    for name, module in model.named_modules():  # Megatron has one switch for several biases
        part = {"linear_qkv": "qkv", "linear_proj": "proj", "linear_fc1": "mlp", "linear_fc2": "mlp"}
        if part.get(name.rpartition(".")[2], "") not in ("", *w.biases):
            module.bias = None
    return model.to(dtype)


def batch(workload: Workload, micro_batch: int) -> dict[str, Any]:
    length = workload.seq_length
    tokens = torch.randint(workload.vocab, (micro_batch, length))
    mask = None if workload.flash else torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    positions = torch.arange(length).repeat(micro_batch, 1)
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "labels": tokens.clone()}
