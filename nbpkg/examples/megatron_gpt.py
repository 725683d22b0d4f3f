"""A real megatron-core GPT that needs no card, no Transformer Engine and no launcher."""

import atexit
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import distributed, nn

from nbpkg.errors import Error
from nbpkg.runtime.devices import CPU, why_absent
from nbpkg.runtime.megatron import standing_in_for_cuda
from nbpkg.runtime.optional import require


@contextmanager
def _quietly() -> Iterator[None]:
    """Megatron warns, with this machine's paths, of each CUDA library that it does without."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


with _quietly():
    require("megatron.core", "megatron-core")
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel as _GPTModel
    from megatron.core.models.gpt import gpt_layer_specs
    from megatron.core.transformer import TransformerConfig


class GPTModel(_GPTModel):
    """Megatron's own, with the stand-in for CUDA around each call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with standing_in_for_cuda(next(self.parameters()).device):
            return super().__call__(*args, **kwargs)


def start_megatron() -> None:
    """Joins a process group of one, unless there is one already. Megatron's layers cannot do without."""
    if not distributed.is_initialized():
        cards = [
            f"{kind}:{name}" for kind, name in [("npu", "hccl"), ("cuda", "nccl")] if not why_absent(kind)
        ]
        backend = ",".join(["cpu:gloo", *cards]) if cards else "gloo"
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel()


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
    **config: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """Further options go to Megatron's TransformerConfig."""
    settings = {"num_layers": 4, "hidden_size": 256, "num_attention_heads": 4, "use_cpu_initialization": True}
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with _quietly(), standing_in_for_cuda(CPU), mock.patch.dict(os.environ, loopback | dict(os.environ)):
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
    return model, {
        "input_ids": tokens[:, :-1].contiguous(),
        "position_ids": torch.arange(seq_length).repeat(micro_batch, 1),
        "attention_mask": torch.ones(1, 1, seq_length, seq_length, dtype=torch.bool).triu(1),
        "labels": tokens[:, 1:].contiguous(),
    }
