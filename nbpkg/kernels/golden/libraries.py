"""Which code counts by its name and version, and which no key can stand for."""

import re
import site
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nbpkg.errors import Error

_PACKAGES = ("numpy", "torch", "torch_npu", "scipy", "einops")
_STANDARD = (
    "abc bisect builtins cmath collections contextlib copy copyreg dataclasses enum fractions functools heapq "
    "itertools json math numbers operator random re reprlib statistics string struct types typing warnings"
)
_TRUSTED = re.compile(rf"_?({'|'.join([*_PACKAGES, *_STANDARD.split()])}|nbpkg\.kernels)(\..*)?")
_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_HEAP_TYPE = 1 << 9

# The parts of trusted libraries that look outside, or at other code than the caller's.
_OUTSIDE = re.compile(
    r"builtins\.(eval|exec|globals|input|id|hash|__import__)"
    r"|(numpy|torch|scipy)\b.*\.(load|loadtxt|load_npz|genfromtxt|fromregex|from_?file|(open_)?memmap|save\w*)"
    r"|numpy\b.*\.(datetime64|DataSource)"
    r"|torch\.(backends|cuda|distributed|hub|jit|_?ops|utils\.(data|cpp_extension))\b.*"
    r"|torch_npu\.npu\..*|scipy\.(io|datasets)\b.*|random\.SystemRandom.*"
)


class Unkeyable(Error):
    """A call depends on something that no key can stand for."""


def is_trusted(module: str) -> bool:
    """Returns whether what a module's functions give follows from their arguments and the keyed settings."""
    return module == "nbpkg" or bool(_TRUSTED.fullmatch(module))


def is_installed(module: str) -> bool:
    if module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return is_standard(module) or file.startswith(_FOLDERS) or module.partition(".")[0] == "nbpkg"


def is_at_home(value: Any) -> bool:
    """Returns whether a function or a class is what its name stands for, and not one that was made later."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value


def is_misfiled(cls: type) -> bool:
    """Returns whether a class that was made at run time has got a standard module's name for its own."""
    return (
        cls.__module__ in ("abc", "builtins", "types")
        and bool(cls.__flags__ & _HEAP_TYPE)
        and not is_at_home(cls)
    )


def own_source(module: str) -> bytes | None:
    """Returns the text of a module that is not installed, and imports nothing."""
    top, *rest = module.split(".")
    spec = None if top in sys.modules and not sys.modules[top].__spec__ else find_spec(top)
    if spec is None or not spec.has_location or str(spec.origin).startswith(_FOLDERS):
        return None
    origin = Path(str(spec.origin))
    below = origin.parent.joinpath(*rest)
    files = [origin, below.with_suffix(".py"), below / "__init__.py"] if rest else [origin]
    return b"".join(file.read_bytes() for file in files if file.is_file())


def is_standard(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    return module.partition(".")[0] in sys.stdlib_module_names and (not file or file.startswith(_FOLDERS))


def looks_outside(name: str) -> bool:
    """Returns whether a trusted library's function or module, given by its dotted name, is an exception."""
    return bool(_OUTSIDE.fullmatch(name))


@cache
def versions() -> list[str]:
    found = [sys.version]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found
