"""`nbpkg.example`."""

import inspect
import pkgutil
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error, suggest
from nbpkg.runtime.naming import find_object

_BUILDERS = {
    "megatron-gpt": "megatron_gpt:build",
    "distilgpt2": "pretrained:distilgpt2",
    **{
        name: f"families:{name.replace('-', '_')}"
        for name in ("llama", "qwen3-moe", "gpt2", "bert", "t5", "vit", "hiera")
    },
}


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


def named_model(name: str) -> tuple[nn.Module, Any]:
    """A model as the command line names it, with its batch or a function that makes batches."""
    if name in _BUILDERS and not Path(name).is_dir():
        return example(name)[0], lambda **point: example(name, **point)[1]
    if ":" not in name or Path(name).is_dir():
        return pkgutil.resolve_name("nbpkg.examples.pretrained:open_model")(name)
    found = find_object(name)
    found = found() if callable(found) and not isinstance(found, nn.Module) else found
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise Error(f"{name} must give (model, inputs), and gives a {type(found).__name__}.")
    return found[0], found[1]
