"""Models and other objects, as people name them on the command line."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.examples.catalogue import NAMES, example
from nbpkg.kernels.kernel import Kernel
from nbpkg.kernels.request import BUILT_IN

_WEIGHTS = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".gguf",
    ".onnx",
    ".npz",
    ".distcp",
)


def find_object(name: str) -> Any:
    """Imports `module:name` or `folder/file.py:name`. As with `python -m`, the current folder is searched."""
    module, _, attribute = name.rpartition(":")
    folder = Path()
    if module.endswith(".py"):
        folder, module = Path(module).parent, Path(module).stem
    place = str(folder.resolve())
    if place not in sys.path:
        sys.path.insert(0, place)
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:
        raise Error(f"Cannot load {name}: {describe(error)}") from error


def name_or_object(name: str | None) -> Any:
    """Returns the object that `module:name` stands for, and any other name as it is."""
    return find_object(name) if name and ":" in name else name


def named_model(name: str, random_weights: bool = False) -> tuple[nn.Module, Any]:
    """Returns a model as the command line names it, with its batch or a function that makes batches."""
    if name in NAMES and not Path(name).is_dir():  # the other examples always have random weights
        options = {"random_weights": True} if random_weights and name == "distilgpt2" else {}
        return example(name, **options)[0], lambda **point: example(name, **options, **point)[1]
    if ":" not in name or Path(name).is_dir():
        from nbpkg.examples.pretrained import open_model  # which needs transformers

        return open_model(name, random_weights=random_weights)
    if random_weights:
        raise Error(f"--random-weights is for a folder or a hub name, and {name} builds its own model.")
    return _as_a_model(name, find_object(name))


def kernel_or_model(name: str, random_weights: bool = False) -> Any:
    """Returns a Kernel or its name, or else what `named_model` does."""
    if ":" in name and not Path(name).is_dir() and not random_weights:
        found = find_object(name)
        return found if isinstance(found, Kernel | str) else _as_a_model(name, found)
    is_model = name in NAMES or "/" in name or ":" in name or Path(name).is_dir()
    return named_model(name, random_weights) if is_model and name not in BUILT_IN else name


def has_no_weights(name: str) -> bool:
    """Returns whether this is a folder with no file of weights, in any format."""
    folder = Path(name).expanduser()
    return folder.is_dir() and not any(file.suffix in _WEIGHTS for file in folder.iterdir())


def _as_a_model(name: str, found: Any) -> tuple[nn.Module, Any]:
    if callable(found) and not isinstance(found, nn.Module):
        found = found()
    if not isinstance(found, tuple | list) or len(found) != 2:
        raise Error(f"{name} must give (model, inputs), and gives a {type(found).__name__}.")
    return found[0], found[1]
