"""`nbpkg.example`: the small models that it can build, by name."""

import inspect
import pkgutil
from typing import Any, Literal, overload

import torch
from torch import nn

from nbpkg.errors import Error, suggest
from nbpkg.results.verdict import Finding
from nbpkg.step.session import ORIGIN_FINDINGS

_BUILDERS = {
    "megatron-gpt": "megatron_gpt:build",
    "distilgpt2": "pretrained:distilgpt2",
    "llama": "families:llama",
    "qwen3-moe": "families:qwen3_moe",
    "gpt2": "families:gpt2",
    "bert": "families:bert",
    "t5": "families:t5",
    "vit": "families:vit",
    "hiera": "families:hiera",
}
NAMES = list(_BUILDERS)


@overload
def example(  # type: ignore[overload-overlap]
    name: Literal["megatron-gpt"], *, wrapped: Literal[True], **options: Any
) -> tuple[list[nn.Module], dict[str, torch.Tensor], Any]: ...
@overload
def example(name: str, **options: Any) -> tuple[nn.Module, dict[str, torch.Tensor]]: ...
def example(name: str, **options: Any) -> tuple[Any, ...]:
    """Builds a small real model on the CPU, and a batch for it. The same call always gives the same weights.

    Args:
        name: "megatron-gpt", "llama", "qwen3-moe", "gpt2", "bert", "t5", "vit", "hiera" or "distilgpt2".
        options: Sizes such as `micro_batch` and `seq_length`, and those of the model's own config.
            docs/results.md lists them.

    Returns:
        `(model, inputs)`. With `wrapped=True`, "megatron-gpt" gives `(chunks, inputs, optimizer)` as Megatron
        trains them, on the default device.

    Example:
        >>> model, inputs = nbpkg.example("llama", num_hidden_layers=1, seq_length=16)
        >>> model(**inputs).logits.shape
        torch.Size([2, 16, 2048])
    """
    if name not in _BUILDERS:
        raise Error(f"There is no example {name!r}. {suggest(name, _BUILDERS)}")
    build = pkgutil.resolve_name(f"nbpkg.examples.{_BUILDERS[name]}")
    try:
        inspect.signature(build).bind(**options)
    except TypeError as error:
        raise Error(f"The example {name!r} {error}.") from None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        built = build(**options)
    for model in built[0] if isinstance(built[0], list) else [built[0]]:
        model.__dict__.setdefault(
            ORIGIN_FINDINGS, [Finding("random_weights", "note", "This example's weights are random.")]
        )
    return built
