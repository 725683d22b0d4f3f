"""The paths of modules, and the part of a model that `modules=` names."""

from collections.abc import Container, Sequence
from difflib import get_close_matches

from torch import nn

from nbpkg.errors import Error


def read_part(modules: str | Sequence[str] | None, model: nn.Module) -> list[str]:
    """Returns the paths that `modules` names. A module with several paths gets its first, and the root is ""."""
    if modules is None:
        return [""]
    part = [modules] if isinstance(modules, str) else modules
    if not isinstance(part, list | tuple) or not part or not all(isinstance(path, str) for path in part):
        raise Error("`modules` must be a module's path, such as 'model.layers.0', or a list of paths.")
    known = dict(model.named_modules(remove_duplicate=False))
    for path in part:
        if path not in known:
            raise Error(f"The model has no module {path!r}. The nearest are: {_nearest(path, list(known))}.")
    first_paths = {module: path for path, module in model.named_modules()}
    return [first_paths[known[path]] for path in part]


def recorded_part(held: list[str], part: list[str] | None, known: list[str]) -> list[str]:
    """Returns the modules to compare, which are by default all that a recording holds."""
    for path in part or []:
        if not is_in(path, held):
            raise Error(f"The recording holds only {', '.join(held)}, and not all of {path or 'the model'}.")
    for path in held:
        if path not in known:
            near = _nearest(path, known)
            raise Error(f"The recording is of {path}, which this model lacks. The nearest are: {near}.")
    return part or held


def is_in(path: str, part: list[str]) -> bool:
    return any(outer in ("", path) or path.startswith(f"{outer}.") for outer in part)


def _nearest(path: str, known: list[str]) -> str:
    return ", ".join(filter(None, get_close_matches(path, known, n=5, cutoff=0)))


def ancestors(path: str) -> list[str]:
    """Returns the paths of the modules around a module or a parameter, innermost first."""
    names = path.split(".") if path else []
    return [".".join(names[:length]) for length in reversed(range(len(names)))]


def nearest_in(path: str, paths: Container[str]) -> str | None:
    """Returns the path itself, or else its innermost ancestor, that is among `paths`."""
    return next((each for each in [path, *ancestors(path)] if each in paths), None)
