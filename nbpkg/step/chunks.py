"""The list that Megatron's `get_model` returns, as one module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.runtime.megatron.shims import is_megatron
from nbpkg.runtime.private import patch_megatron
from nbpkg.step.tensors import tensors_in


def from_chunks(chunks: Sequence[Any]) -> nn.Module:
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        raise Error(
            "The model must be a torch.nn.Module, or the list of them that Megatron's get_model returns."
        )
    if len(chunks) == 1 and getattr(_stage(chunks[0]), "pre_process", True):
        return chunks[0]
    if not all(is_megatron(chunk) and _stage(chunk) is not None for chunk in chunks):
        raise Error("Only Megatron's pipeline chunks can come as a list. Pass one torch.nn.Module.")
    return Chunks(chunks)


def _stage(chunk: nn.Module) -> Any:
    return next((module for module in chunk.modules() if hasattr(module, "pre_process")), None)


class Chunks(nn.ModuleList):
    """One rank's pipeline chunks, each feeding the next. What another rank would send is random."""

    def __init__(self, chunks: Sequence[nn.Module]) -> None:
        super().__init__(chunks)
        self.training = all(chunk.training for chunk in chunks)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = None
        for index, chunk in enumerate(self):
            stage = _stage(chunk)
            if not stage.pre_process:
                stage.set_input_tensor(_received(stage, args, kwargs) if hidden is None else hidden)
            # Before 0.13, Megatron asks this variable which chunk is running.
            with patch_megatron("_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK", index if len(self) > 1 else None):
                hidden = chunk(*args, **kwargs)
        return hidden


def _received(stage: Any, args: Any, kwargs: Any) -> torch.Tensor:
    tokens = [each for each in tensors_in([args, kwargs]) if each.ndim == 2 and not each.is_floating_point()]
    if not tokens:
        raise Error(
            "A later pipeline stage needs `input_ids` or `labels` in its batch, to size its input by."
        )
    (batch, length), config, weight = tokens[0].shape, stage.config, next(stage.parameters())
    if config.sequence_parallel:
        length //= config.tensor_model_parallel_size
    return torch.randn(length, batch, config.hidden_size).to(weight).requires_grad_()
