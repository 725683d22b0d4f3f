"""Which code is an installed library, and which library functions are pure enough to cache."""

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

from xxhash import xxh3_128_hexdigest

_PACKAGES = ("numpy", "torch", "torch_npu", "scipy", "einops")
_STANDARD = (
    "abc bisect builtins cmath collections contextlib copy copyreg dataclasses enum fractions functools heapq "
    "itertools json math numbers operator random re reprlib statistics string struct types typing warnings"
)
_PURE = re.compile(
    rf"_?({'|'.join([*_PACKAGES, *_STANDARD.split()])}|nbpkg\.(errors|kernels\.ops))\..*|nbpkg\."
)
# The parts of those libraries that read files, clocks, devices or other code's variables.
_IMPURE = re.compile(
    r"builtins\.(eval|exec|globals|input|id|hash|__import__)"
    r"|(numpy|torch|scipy)\b.*\.(load|loadtxt|load_npz|genfromtxt|fromregex|from_?file|(open_)?memmap|save\w*)"
    r"|numpy\b.*\.(datetime64|DataSource)"
    r"|torch\.(backends|cuda|distributed|hub|jit|_?ops|utils\.(data|cpp_extension))\b.*"
    r"|torch_npu\.npu\..*|scipy\.(io|datasets)\b.*|random\.SystemRandom.*"
    r"|dataclasses\.fields|typing\.get_type_hints"
)
_LIBRARY_FOLDERS = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


def is_library(module: str) -> bool:
    """Returns whether a module is installed. Its code is then identified by name, and not read."""
    package = module.partition(".")[0]
    if package == "nbpkg" or package in _PACKAGES:  # these may be editable installs
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return package in sys.stdlib_module_names
    return module != "__main__" and file.startswith(_LIBRARY_FOLDERS)


def is_pure(name: str) -> bool:
    """Returns whether a library function or class depends only on its arguments, RNGs and global settings.

    A name that ends in a dot stands for a whole module.
    """
    return bool(_PURE.fullmatch(name)) and not _IMPURE.fullmatch(name)


def is_importable(value: Any) -> bool:
    """Returns whether a function or class is found under its own name, unlike one created at run time."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return getattr(found, "__func__", found) is value


def user_source(module: str) -> bytes | None:
    """Returns the source of a module that is not a library, without importing it."""
    top, *rest = module.split(".")
    spec = None if top in sys.modules and not sys.modules[top].__spec__ else find_spec(top)
    if spec is None or not spec.has_location or str(spec.origin).startswith(_LIBRARY_FOLDERS):
        return None
    origin = Path(str(spec.origin))
    below = origin.parent.joinpath(*rest)
    files = [origin, below.with_suffix(".py"), below / "__init__.py"] if rest else [origin]
    return b"".join(file.read_bytes() for file in files if file.is_file())


@cache
def versions() -> str:
    """Identifies Python and the pure libraries. nbpkg counts by its source, which changes between releases."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    found = [sys.version, xxh3_128_hexdigest(b"".join(map(Path.read_bytes, files)))]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return " ".join(found)
