"""`nbpkg.example`."""

import inspect
import pkgutil
from typing import Any

import torch

from nbpkg.errors import Error, suggest

_BUILDERS = {
    "megatron-gpt": "megatron_gpt:build",
    "distilgpt2": "pretrained:distilgpt2",
    **{
        name: f"families:{name.replace('-', '_')}"
        for name in ("llama", "qwen3-moe", "gpt2", "bert", "t5", "vit", "hiera")
    },
}
NAMES = list(_BUILDERS)


def example(name: str, **options: Any) -> tuple[Any, ...]:
    """A small real model on the CPU, and a batch for it. The same call always gives the same weights.

    docs/api.md lists the names and their options.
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
        return build(**options)
