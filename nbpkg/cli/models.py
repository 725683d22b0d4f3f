"""Loading the models, kernels and functions that are named on the command line."""

import pkgutil
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.examples.catalog import NAMES, example
from nbpkg.kernels.kernel import BUILT_IN, Kernel
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.rng import seed_everything

ModelAndInputs = tuple[nn.Module, Any]  # the inputs are a batch, or a function from sizes to a batch
_WEIGHT_SUFFIXES = {
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "h5",
    "msgpack",
    "gguf",
    "onnx",
    "npz",
    "distcp",
}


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


def load(name: str, random_weights: bool) -> ModelAndInputs:
    """Builds a model from a fixed seed, so that its random weights and batch are the same on every machine."""
    seed_everything(0, CPU)
    if name in NAMES and not Path(name).is_dir():  # the other examples always have random weights
        options = {"random_weights": True} if random_weights and name == "distilgpt2" else {}
        return example(name, **options)[0], lambda **sizes: example(name, **options, **sizes)[1]
    if ":" not in name or Path(name).is_dir():
        from nbpkg.examples.pretrained import open_model  # which needs transformers

        return open_model(name, random_weights=random_weights)
    if random_weights:
        raise Error(f"--random-weights is for a folder or a hub name, and {name} builds its own model.")
    found = resolve(name)
    if callable(found) and not isinstance(found, nn.Module):
        found = found()
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise Error(f"{name} must give (model, inputs), and gives a {type(found).__name__}.")
    return found[0], found[1]


def load_kernel_or_model(name: str, random_weights: bool) -> Kernel | str | ModelAndInputs:
    """Returns a Kernel or its name, or else what `load` does."""
    if ":" in name and not Path(name).is_dir():
        seed_everything(0, CPU)  # a module may build its model as it is imported
        if isinstance(found := resolve(name), Kernel | str):
            return found
    is_model = name in NAMES or "/" in name or ":" in name or Path(name).is_dir()
    return load(name, random_weights) if is_model and name not in BUILT_IN else name


def with_batch_sizes(loaded: ModelAndInputs, args: Namespace) -> ModelAndInputs:
    """Applies `--batch` to the function that makes a model's batches."""
    model, inputs = loaded
    if not args.batch:
        return loaded
    if not callable(inputs):
        raise Error("This model has one fixed batch. For --batch, return (model, a function of the sizes).")
    return model, partial(call_with_sizes, inputs, **args.batch)


def call_with_sizes(inputs: Any, /, **sizes: Any) -> Any:
    """Returns a batch, from a function of its sizes or as it is."""
    try:
        return inputs(**sizes) if callable(inputs) else inputs
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"Cannot make a batch for this model: {describe(error)}") from error


def has_no_weights(name: str) -> bool:
    """Returns whether this is a folder with no file of weights, in any format."""
    folder = Path(name).expanduser()
    return folder.is_dir() and not any(file.suffix[1:] in _WEIGHT_SUFFIXES for file in folder.iterdir())
