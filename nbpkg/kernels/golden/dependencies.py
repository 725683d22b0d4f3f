"""What a function depends on: the names in its code, and which of them are libraries that are safe to cache."""

import dis
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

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

_GLOBAL_OPS = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
_CLOSURE_OPS = ("LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_STACK_OPS = ("COPY", "SWAP", "DUP_", "ROT_", "PUSH_NULL")
# These match a listing in which `$name` is any use of a global or a closure variable.
_VARIABLE = re.compile(r"\$(\w+) ")
_APPEND = re.compile(r"\$(\w+) \.append ")
_INCREMENT = re.compile(
    r"\$(\w+) LOAD_CONST \+= \$\1 "  # calls += 1
    r"|\$\w+ LOAD_CONST BINARY_SUBSCR LOAD_CONST \+= STORE_SUBSCR "  # calls["golden"] += 1
)


class Names(NamedTuple):
    """The names in a function, including the functions and classes defined inside it."""

    globals: set[str]
    attributes: set[str]
    imports: list[str]  # a relative import starts with its dots
    appended: set[str]  # the variables that it calls `append` on
    counters: set[str]  # the variables that it only appends to or increments, and so never reads


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    names, listing = Names(set(), set(), [], set(), set()), ""
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname in _GLOBAL_OPS + _CLOSURE_OPS:
            listing += f"${step.argval} "
            if step.opname in _GLOBAL_OPS and step.argval.isidentifier():  # pytest adds others to `assert`
                names.globals.add(step.argval)
        elif step.opcode in dis.hasname:
            listing += f".{step.argval} "
            names.attributes.update(step.argval.split("."))
            if step.opname == "IMPORT_NAME":
                names.imports.append("." * steps[index - 2].argval + step.argval)
        elif step.opname == "MATCH_CLASS":
            names.attributes.update(steps[index - 1].argval)
        elif not step.opname.startswith(_STACK_OPS):
            listing += "+= " if step.opname == "INPLACE_ADD" or step.argrepr == "+=" else f"{step.opname} "
    read = _VARIABLE.findall(_INCREMENT.sub("", _APPEND.sub("", listing)))
    names.appended.update(_APPEND.findall(listing))
    names.counters.update(set(_VARIABLE.findall(listing)).difference(read))
    return names


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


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
    """Identifies Python and the pure libraries. nbpkg is identified by its source, which may be edited."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    found = [sys.version, xxh3_128_hexdigest(b"".join(map(Path.read_bytes, files)))]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return " ".join(found)
