"""A small real megatron-core GPT."""

from typing import Any

from nbpkg.runtime.megatron.gpt import GPTModel, quietly, start_megatron  # isort: split

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import TransformerConfig
from torch import nn

from nbpkg.errors import Error
from nbpkg.runtime.devices import CPU, choose_device
from nbpkg.runtime.megatron.shims import cuda_shims, optimizer_shims


def build(
    *,
    micro_batch: int = 2,
    seq_length: int = 128,
    max_seq_length: int = 512,
    vocab_size: int = 4096,
    tied: bool = True,
    positions: str = "rope",
    pre_process: bool = True,
    post_process: bool = True,
    wrapped: bool = False,
    **config: Any,
) -> tuple[Any, ...]:
    """Returns the model and a batch, and if it is `wrapped` its optimizer. `config` goes to TransformerConfig."""
    settings = {"num_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "use_cpu_initialization": True}
    with quietly(), cuda_shims(CPU):
        start_megatron()
        try:
            chosen = TransformerConfig(**settings | config)
        except (TypeError, ValueError, AssertionError) as error:
            raise Error(f"Megatron refuses these options: {error}") from error
        layer = gpt_layer_specs.get_gpt_layer_local_spec(
            chosen.num_moe_experts, normalization=chosen.normalization
        )
        model = GPTModel(
            chosen,
            layer,
            vocab_size,
            max(max_seq_length, seq_length),
            pre_process=pre_process,
            post_process=post_process,
            share_embeddings_and_output_weights=tied,
            position_embedding_type=positions,
        )
    tokens = torch.randint(vocab_size, (micro_batch, seq_length + 1))
    inputs = {
        "input_ids": tokens[:, :-1].contiguous(),
        "position_ids": torch.arange(seq_length).repeat(micro_batch, 1),
        "attention_mask": torch.ones(1, 1, seq_length, seq_length, dtype=torch.bool).triu(1),
        "labels": tokens[:, 1:].contiguous(),
    }
    if not wrapped:
        return model, inputs
    chunks, optimizer = _as_in_training(model)
    return chunks, inputs, optimizer


def _as_in_training(model: Any) -> tuple[list[nn.Module], Any]:
    """Returns what Megatron's training script would make of the model, on the default device."""
    device, config = choose_device(), model.config
    with quietly(), cuda_shims(device), optimizer_shims(device):
        from megatron.core import distributed, optimizer
        from megatron.core.transformer.module import Float16Module

        model.to(device)
        if config.bf16 or config.fp16:
            model = Float16Module(config, model)
        buffers = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        chunks = [distributed.DistributedDataParallel(config, buffers, model)]
        settings = optimizer.OptimizerConfig(lr=1e-4, bf16=config.bf16, fp16=config.fp16)
        return chunks, optimizer.get_megatron_optimizer(settings, chunks, use_gloo_process_groups=False)
