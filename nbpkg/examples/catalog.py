"""`nbpkg.example`: a model and a batch, by name."""

import inspect
import pkgutil
import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import torch
from torch import nn

from nbpkg.errors import Error, describe, suggest
from nbpkg.results.verdict import Finding
from nbpkg.runtime.files import PathLike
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
ModelAndInputs = tuple[nn.Module, Any]  # the inputs are a batch, or a function from sizes to a batch
_RANDOM_WEIGHTS = Finding("random_weights", "note", "This example's weights are random.")


@overload
def example(  # type: ignore[overload-overlap]
    name: Literal["megatron-gpt"], *, wrapped: Literal[True], **options: Any
) -> tuple[list[nn.Module], dict[str, torch.Tensor], Any]: ...
@overload
def example(name: PathLike, **options: Any) -> tuple[nn.Module, dict[str, torch.Tensor]]: ...
def example(name: PathLike, **options: Any) -> tuple[Any, ...]:
    """Builds a model on the CPU, and a batch for it. The same call always gives the same weights and batch.

    Args:
        name: "megatron-gpt", "llama", "qwen3-moe", "gpt2", "bert", "t5", "vit", "hiera" or "distilgpt2". Or the
            hub name or folder of a transformers model, or a "FILE.py:FUNCTION" that returns `(model, inputs)`.
        options: The sizes `micro_batch`, `seq_length` and `image_size`, where the batch has them. A built-in with
            random weights also takes its config's options, and a hub name or folder takes `random_weights`.

    Returns:
        `(model, inputs)`. With `wrapped=True`, "megatron-gpt" gives `(chunks, inputs, optimizer)` as Megatron
        trains them, on the default device.

    Example:
        >>> model, inputs = nbpkg.example("llama", num_hidden_layers=1, seq_length=16)
        >>> model(**inputs).logits.shape
        torch.Size([2, 16, 2048])
    """
    builder = _BUILDERS.get(name) if isinstance(name, str) else None
    build = pkgutil.resolve_name(f"nbpkg.examples.{builder}") if builder else partial(_named, str(name))
    try:
        inspect.signature(build).bind(**options)
    except TypeError as error:
        raise Error(f"The example {name!r} {error}.") from None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        built = build(**options)
    for model in built[0] if isinstance(built[0], list) else [built[0]]:
        if builder:
            model.__dict__.setdefault(ORIGIN_FINDINGS, [_RANDOM_WEIGHTS])
    return built


def open_named(name: str, random_weights: bool = False) -> ModelAndInputs:
    """Returns the model of a folder, a hub name or the user's function."""
    if ":" not in name or Path(name).is_dir():
        from nbpkg.examples.pretrained import open_model  # which needs transformers

        try:
            return open_model(name, random_weights=random_weights)
        except Error as error:
            hint = "" if "/" in name else f" Nor is it a built-in example. {suggest(name, NAMES)}"
            raise Error(f"{error}{hint}") from error
    if random_weights:
        raise Error(f"--random-weights is for a folder or a hub name, and {name} builds its own model.")
    found = resolve(name)
    if callable(found) and not isinstance(found, nn.Module):
        found = found()
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise Error(f"{name} must give (model, inputs), and gives a {type(found).__name__}.")
    return found[0], found[1]


def _named(name: str, /, *, random_weights: bool = False, **sizes: Any) -> ModelAndInputs:
    """Passes the common sizes only to a batch that has them, so that one call suits any model."""
    model, inputs = open_named(name, random_weights)
    takes = inspect.signature(inputs).parameters if callable(inputs) else {}
    if not any(each.kind == each.VAR_KEYWORD for each in takes.values()):
        if unknown := [
            size for size in sizes if size not in (*takes, "micro_batch", "seq_length", "image_size")
        ]:
            raise Error(f"This model's batch has no size {unknown[0]!r}. {suggest(unknown[0], takes)}")
        sizes = {size: sizes[size] for size in takes if size in sizes}
    return model, inputs(**sizes) if callable(inputs) else inputs


def resolve(name: str | None) -> Any:
    """Imports `module:name` or `folder/file.py:name`. As with `python -m`, the current folder is searched."""
    if not name:
        return None
    module, _, attribute = name.rpartition(":")
    if not module:
        raise Error(f"Cannot load {name}: write MODULE:FUNCTION or FILE.py:FUNCTION.")
    folder = Path()
    if module.endswith(".py"):
        folder, module = Path(module).parent, Path(module).stem
    if str(folder.resolve()) not in sys.path:
        sys.path.insert(0, str(folder.resolve()))
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:  # importing runs the user's code
        raise Error(f"Cannot load {name}: {describe(error)}") from error
