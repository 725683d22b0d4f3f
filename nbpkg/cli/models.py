"""Loading the models, kernels and functions that are named on the command line."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from nbpkg.errors import Error, describe
from nbpkg.examples.catalog import NAMES, ModelAndInputs, example, open_named, resolve
from nbpkg.kernels.kernel import BUILT_IN, Kernel
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.rng import seed_everything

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


def load(name: str, random_weights: bool) -> ModelAndInputs:
    """Builds a model from a fixed seed, so that its random weights and batch are the same on every machine."""
    seed_everything(0, CPU)
    if name in NAMES and not Path(name).is_dir():  # the other examples always have random weights
        options = {"random_weights": True} if random_weights and name == "distilgpt2" else {}
        return example(name, **options)[0], lambda **sizes: example(name, **options, **sizes)[1]
    return open_named(name, random_weights)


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
