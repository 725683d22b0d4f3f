"""Builds a Workload as a megatron-core GPT, sharded over the current process groups, and swaps in fused kernels."""

import copy
import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from nbpkg.runtime.megatron.gpt import GPTModel, quietly  # isort: split

import torch
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import attention, mlp, multi_latent_attention, transformer_config
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from torch.nn import functional

from nbpkg.errors import Error, describe
from nbpkg.planning.workload import Lora, Workload
from nbpkg.runtime.devices import FLOAT_TYPES

_BIAS_OF = {"linear_qkv": "qkv", "linear_proj": "proj", "linear_fc1": "mlp", "linear_fc2": "mlp"}


class _Norm:
    """Builds one of torch's norms. Megatron's own wrapper for them refuses sequence parallelism."""

    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> Any:
        norm = nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm
        return norm(hidden_size, eps)


class _FlashAttention(nn.Module):
    """Causal core attention on inputs that are (sequence, batch, heads, channels)."""

    def __init__(self, config: Any, workload: Workload, **_: Any) -> None:
        super().__init__()
        self.dropout, self.padded_head = config.attention_dropout, workload.padded_head
        self.needs_contiguous = workload.kernels != "torch"  # fused kernels take no views of the qkv output

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        width, scale = value.shape[-1], query.shape[-1] ** -0.5
        query, key, value = map(self._padded, (query, key, value))
        output = self.attend(query, key, value, scale=scale)
        return (output[..., :width] if output.shape[-1] > width else output).flatten(2)

    def attend(self, *qkv: Tensor, scale: float) -> Tensor:
        query, key, value = map(self.to_bhsd, qkv)
        grouped = key.shape[1] < query.shape[1]
        return functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout, is_causal=True, scale=scale, enable_gqa=grouped
        ).permute(2, 0, 1, 3)

    def to_bhsd(self, heads: Tensor) -> Tensor:
        return (heads.contiguous() if self.needs_contiguous else heads).permute(1, 2, 0, 3)

    def _padded(self, heads: Tensor) -> Tensor:
        missing = self.padded_head - heads.shape[-1]
        return functional.pad(heads, (0, missing)) if missing > 0 else heads


class _BalancedMoE(nn.Module):
    """A mixture of experts under perfectly balanced routing. One expert gets the tokens of all the local ones."""

    def __init__(self, config: Any, submodules: Any, workload: Workload, **_: Any) -> None:
        super().__init__()

        def build_mlp(width: int, is_expert: bool) -> nn.Module:
            own = copy.copy(config)
            own.ffn_hidden_size = own.moe_ffn_hidden_size = width
            own.expert_model_parallel_size = 2  # so that an expert's layers run no collectives
            if "ffn_hidden_size" not in inspect.signature(mlp.MLP).parameters:  # as in 0.12.1
                return mlp.MLP(own, submodules, is_expert=is_expert)
            return mlp.MLP(own, submodules, is_expert=is_expert, ffn_hidden_size=width)

        self.rows_per_token = workload.top_k * workload.capacity
        self.gathers = config.sequence_parallel and config.expert_tensor_parallel_size > 1
        self.router = nn.Linear(workload.hidden, workload.experts, bias=False)
        self.expert = build_mlp(workload.expert_ffn, is_expert=True)
        self.shared = build_mlp(workload.shared_ffn, is_expert=False) if workload.shared_ffn else None
        self.gate = nn.Linear(workload.hidden, 1, bias=False) if workload.shared_gate else None

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        tokens = hidden.flatten(0, 1)
        count = math.ceil(len(tokens) * self.rows_per_token)
        chosen = torch.arange(count, device=tokens.device) % len(tokens)
        weights = self.router(tokens).softmax(-1)[chosen, :1]
        rows = tokens.index_select(0, chosen)
        if self.gathers:
            rows = tensor_parallel.gather_from_sequence_parallel_region(rows)
        rows = self.expert(rows[:, None])[0][:, 0]
        if self.gathers:
            rows = tensor_parallel.reduce_scatter_to_sequence_parallel_region(rows)
        index = chosen[:, None].expand_as(rows)
        output = torch.zeros_like(tokens).scatter_add_(0, index, rows * weights).view_as(hidden)
        if self.shared:
            output = output + self.shared(hidden)[0] * (self.gate(hidden).sigmoid() if self.gate else 1)
        return output, None


def _add_post_norm(module: nn.Module, config: Any) -> None:
    """Appends a norm to attention or to an MLP."""
    module.post_norm = norm = _Norm(config, config.hidden_size)
    module.register_forward_hook(lambda _, __, output: (norm(output[0]), *output[1:]))


def _add_lora_adapter(linear: Any, rank: int) -> None:
    """Adds a LoRA adapter to a tensor-parallel linear layer."""
    outputs, inputs = linear.weight.shape
    linear.lora_a = nn.Linear(inputs, rank, bias=False)
    linear.lora_b = nn.Linear(rank, outputs, bias=False)

    def add_adapter_output(_: nn.Module, args: tuple[Tensor, ...], output: tuple[Tensor, Any]) -> Any:
        low = linear.lora_a(args[0])
        if len(low) < len(output[0]):
            low = tensor_parallel.gather_from_sequence_parallel_region(low)
        elif len(low) > len(output[0]):
            low = tensor_parallel.reduce_scatter_to_sequence_parallel_region(low)
        return output[0] + linear.lora_b(low), output[1]

    linear.register_forward_hook(add_adapter_output)


def _apply_lora(model: Any, lora: Lora) -> None:
    model.requires_grad_(False)
    names = {name.rpartition(".")[2] for name, _ in model.named_modules() if ".linear_" in name}
    if not names.intersection(lora["targets"]):
        raise Error(f"LoRA's targets {lora['targets']} name none of the model's layers.")
    for name, module in list(model.named_modules()):
        if name.rpartition(".")[2] in lora["targets"]:
            _add_lora_adapter(module, lora["rank"])
    if model.pre_process:  # so that the first layer's backward is like any other's
        model.embedding.register_forward_hook(lambda _, __, output: output.requires_grad_())


def _layer_spec(workload: Workload, kind: str) -> Any:
    is_latent = bool(workload.latent)
    spec = get_gpt_layer_local_spec(qk_layernorm=workload.qk_norm, multi_latent_attention=is_latent)
    layer, self_attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = _Norm
    if workload.qk_norm:
        self_attention.q_layernorm = self_attention.k_layernorm = self_attention.kv_layernorm = _Norm
    if workload.flash or is_latent:
        self_attention.core_attention = ModuleSpec(_FlashAttention, {"workload": workload})
    if kind == "sparse":
        layer.mlp = ModuleSpec(_BalancedMoE, {"workload": workload}, layer.mlp.submodules)
    return spec


def _config(workload: Workload, layers: int, options: dict[str, Any]) -> Any:
    dtype = FLOAT_TYPES[workload.dtype]
    settings = {
        "num_layers": layers,
        "hidden_size": workload.hidden,
        "ffn_hidden_size": workload.ffn,
        "kv_channels": workload.head_size,
        "num_attention_heads": workload.heads,
        "num_query_groups": workload.groups,
        "qk_layernorm": workload.qk_norm,
        "gated_linear_unit": workload.gated,
        "activation_func": functional.silu if workload.gated and not workload.gelu else functional.gelu,
        "add_bias_linear": "proj" in workload.biases or "mlp" in workload.biases,
        "add_qkv_bias": "qkv" in workload.biases,
        "hidden_dropout": workload.hidden_dropout,
        "attention_dropout": workload.attention_dropout,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": workload.dtype == "bfloat16",
        "fp16": workload.dtype == "float16",
        "normalization": "RMSNorm" if workload.rms_norm else "LayerNorm",
        "bias_activation_fusion": workload.fused_activation and (workload.gated or "mlp" in workload.biases),
        "attention_softmax_in_fp32": workload.softmax_in_fp32,
        **options,
    }
    if workload.latent:
        return transformer_config.MLATransformerConfig(**settings, **workload.latent, rope_type="rope")
    return transformer_config.TransformerConfig(**settings)


def build(
    workload: Workload, kinds: list[str], *, embedding: bool = True, head: bool = True, **options: Any
) -> Any:
    """Returns a GPT with layers of these `kinds`. `options` are those of Megatron's config."""
    with quietly():
        try:
            config = _config(workload, len(kinds), options)
            model = GPTModel(
                config,
                TransformerBlockSubmodules([_layer_spec(workload, kind) for kind in kinds], _Norm),
                workload.padded_vocab(config.tensor_model_parallel_size),
                max(workload.positions, workload.seq_length),
                pre_process=embedding,
                post_process=head,
                share_embeddings_and_output_weights=workload.tied,
                position_embedding_type="learned_absolute" if workload.learned_positions else "rope",
                rotary_percent=workload.rotary_share,
            )
        except (ValueError, AssertionError) as error:
            raise Error(f"Megatron refuses this model: {describe(error)}") from error
    for name, module in model.named_modules():  # Megatron has one switch for several biases
        bias = _BIAS_OF.get(name.rpartition(".")[2])
        if bias and bias not in workload.biases:
            module.bias = None
    if workload.post_norms:
        for layer in model.decoder.layers:
            _add_post_norm(layer.self_attention, config)
            _add_post_norm(layer.mlp, config)
    if workload.lora:
        _apply_lora(model, workload.lora)
    return model.to(FLOAT_TYPES[workload.dtype])


def batch(workload: Workload, micro_batch: int) -> dict[str, Tensor | None]:
    """Returns the GPT's keyword arguments for one micro-batch of random tokens."""
    length = workload.seq_length
    tokens = torch.randint(workload.vocab, (micro_batch, length))
    mask = None if workload.flash else torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    positions = torch.arange(length).repeat(micro_batch, 1)
    return {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "labels": tokens.clone()}


@contextmanager
def replace_kernels(gpt: nn.Module, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Makes `gpt` call these kernels, in the places where MindSpeed and Transformer Engine put theirs.

    A kernel that replaces a method gets the module as its first argument. The others apply to the whole process.
    """
    targets: dict[str, tuple[str, list[Any]]] = {  # the attribute to replace, and the objects that have it
        "attention": ("attend", [each for each in gpt.modules() if isinstance(each, _FlashAttention)]),
        "rms_norm": ("forward", [each for each in gpt.modules() if isinstance(each, nn.RMSNorm)]),
        "loss": ("compute_language_model_loss", [gpt]),
        "rotary": ("apply_rotary_pos_emb", [attention, multi_latent_attention]),
        "swiglu": ("bias_swiglu_impl", [mlp]),
        "geglu": ("bias_geglu_impl", [mlp]),
        "dropout": ("dropout", [functional]),
    }
    with ExitStack() as stack:
        for name, kernel in kernels.items():
            attribute, owners = targets[name]
            for owner in owners:
                bound = partial(kernel, owner) if isinstance(owner, nn.Module) else kernel
                stack.enter_context(mock.patch.object(owner, attribute, bound))
        yield
