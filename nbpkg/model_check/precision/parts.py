"""What `precision` and `record` both ask of a model: which part is meant, and whether it can take the step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

from torch import nn

from nbpkg.errors import Error, describe
from nbpkg.runtime.files import DISK_FULL, cannot_write


def read_part(modules: str | Sequence[str] | None, model: nn.Module) -> list[str]:
    """Returns the paths that `modules` names, each as the model first lists its module."""
    if modules is None:
        return [""]
    part = [modules] if isinstance(modules, str) else modules
    if not isinstance(part, list | tuple) or not part or not all(isinstance(path, str) for path in part):
        raise Error("`modules` must be a module's path, such as 'model.layers.0', or a list of paths.")
    known = dict(model.named_modules(remove_duplicate=False))
    for path in part:
        if path not in known:
            near = get_close_matches(path, known, n=5, cutoff=0)
            raise Error(
                f"The model has no module {path!r}. The nearest are: {', '.join(filter(None, near))}."
            )
    first_names = {module: path for path, module in model.named_modules()}
    return [first_names[known[path]] for path in part]


def lies_in(path: str, part: list[str]) -> bool:
    return any(outer in ("", path) or path.startswith(f"{outer}.") for outer in part)


def refuse_split_layers(model: nn.Module) -> None:
    sizes = ("tensor_model_parallel_size", "context_parallel_size", "expert_model_parallel_size")
    configs = [vars(module).get("config") for module in model.modules()]
    split = any((getattr(config, size, 1) or 1) > 1 for config in configs for size in sizes)
    if split or any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise Error("A model whose layers are split over ranks cannot be checked. Build it on one rank.")


@contextmanager
def blaming(who: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Error):
            raise
        if isinstance(error, OSError) and error.errno in DISK_FULL:  # the hooks write as the model runs
            raise cannot_write("this step's tensors", error) from error
        raise Error(f"{who} fails on these inputs, with {describe(error)}") from error
