"""The disk cache of dry runs, keyed by the request and by the code that would run it."""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from nbpkg.errors import Error
from nbpkg.planning.tracing.worker import search_path
from nbpkg.runtime.cann import AUTOLOAD
from nbpkg.runtime.files import cache_folder
from nbpkg.runtime.tensor_store import DiskCache

_OPTIONAL = ("transformer_engine", "apex", "mindspeed", "triton", "flash_attn")  # Megatron uses what it finds


def _places(package: str) -> list[Path]:
    """Returns every folder that the dry runs could take for a package, editable installs among them."""
    spec = find_spec(package)
    found = [Path(folder, package) for folder in search_path()]
    found += [Path(each).absolute() for each in (spec and spec.submodule_search_locations) or ()]
    return [each for each in dict.fromkeys(found) if os.path.isdir(each)]  # noqa: PTH112, as Path's may raise


@cache
def _code() -> str:
    """Returns a digest of nbpkg's and Megatron's source, of what else is installed, and of torch's settings."""
    files = [place / "version.py" for place in _places("torch")]
    for folder in [Path(__file__).parents[2], *(place / "core" for place in _places("megatron"))]:
        files += sorted(folder.rglob("*.py"))
    source = [xxh3_128_hexdigest(file.read_bytes()) for file in files if file.is_file()]
    folders = [
        Path(each) for each in search_path() if Path(each).name != "_vendor"
    ]  # which setuptools adds on import
    installed = sorted({each.name for folder in folders for each in folder.glob("*.dist-info")})
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith("TORCH_") and item[0] != AUTOLOAD
    )
    optional = [_places(package) for package in _OPTIONAL]
    return xxh3_128_hexdigest(ascii([sys.version, source, installed, variables, optional]).encode())


def read(request: str) -> str | None:
    """Returns the cached answer, or None if it is missing or damaged."""
    entry = DiskCache(cache_folder("dry-runs"), ".trace").read(f"{_code()} {request}")
    return entry[0] if entry else None


def write(request: str, answer: str) -> None:
    """Caches the answer, if the cache is writable."""
    with suppress(Error):
        DiskCache(cache_folder("dry-runs"), ".trace").write(f"{_code()} {request}", answer)
