"""What identifies a call: its code, its arguments, and the values and generators that the code can reach."""

import copyreg
import enum
import os
import random
import site
import sys
import sysconfig
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
import xxhash

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_PLAIN = (
    type(None),
    type(...),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    torch.dtype,
    torch.device,
    np.dtype,
)
_MAX_VISITS = 200_000
_LIBRARIES = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))


@dataclass
class Known:
    """A large value whose `key` has been worked out already."""

    key: Any
    value: Any


def digest(value: Any) -> str:
    """Returns a digest that is equal for equal values, in any process."""
    return Survey().digest(value)


def code_digest(value: Any) -> str:
    """Returns a digest in which whatever cannot be read goes by its type."""
    try:
        return Survey(lenient=True).digest(value)
    except RecursionError:
        return ""


@cache
def own_code() -> str:
    """Returns a digest that changes whenever nbpkg's kernels do, released or not."""
    return digest([file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def raw_bytes(array: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    flat = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def _is_library(owner: Any) -> bool:
    """Returns whether code is installed, and so goes by its name. The user's own goes by what it says."""
    name = owner.__name__ if isinstance(owner, ModuleType) else getattr(owner, "__module__", None) or ""
    module = sys.modules.get(name)
    if module is None or name == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return name.startswith("nbpkg.") or not file or file.startswith(_LIBRARIES)


@cache
def _read(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """Returns a digest that ignores comments and line numbers, and the names that the code mentions."""
    inner = [_read(each) for each in code.co_consts if isinstance(each, CodeType)]
    constants = [None if isinstance(each, CodeType) else each for each in code.co_consts]
    names = sorted({*code.co_names, *(name for _, names in inner for name in names)})
    return digest([code.co_code, constants, code.co_names, code.co_varnames, inner]), tuple(names)


class Survey:
    """Digests values, and collects on the way what else a call may depend on or change.

    Attributes:
        generators: The random generators met.
        arrays: Each array met, with its digest.
    """

    def __init__(self, lenient: bool = False) -> None:
        self._context: list[Callable[[], Any]] = []
        self.generators: list[Any] = []
        self.arrays: list[tuple[Any, str]] = []
        self.lenient = lenient
        self._open: list[int] = []
        self._visits = 0
        self._functions: dict[tuple[int, int], Any] = {}

    def digest(self, value: Any) -> str:
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        if id(value) in self._open:
            return f"cycle {self._open.index(id(value))}"
        self._visits += 1
        if self._visits > _MAX_VISITS:
            raise RecursionError(f"it depends on more than {_MAX_VISITS:,} objects")
        self._open.append(id(value))
        try:
            content = self._content(value)
        except TypeError:
            if not self.lenient:
                raise
            content = ""
        finally:
            self._open.pop()
        return xxhash.xxh3_128_hexdigest(f"{kind}:{content}".encode(errors="backslashreplace"))

    def context_digests(self) -> dict[str, str]:
        """Digests the globals, closure variables and attributes that the code mentions, as they are now."""
        self._visits = 0
        # The list may grow meanwhile, since a value may hold further functions.
        return {f"value {index}": self.digest(read()) for index, read in enumerate(self._context)}

    def _all(self, values: Any) -> str:
        return ",".join(map(self.digest, values))

    def _content(self, value: Any) -> str:
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, (*_PLAIN, enum.Enum, os.PathLike)):
            return repr(value)
        if isinstance(value, tuple | list):
            if set(map(type, value)) <= {int, float}:
                return repr(value)
            return self._all(value)
        if isinstance(value, set | frozenset):
            return ",".join(sorted(map(self.digest, value)))
        if isinstance(value, dict):
            return self._all(value.items())
        if isinstance(value, Known):
            return self.digest(value.key)
        if isinstance(value, GENERATORS):
            self.generators.append(value)
            return ""
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, MethodType):
            if _is_library(value.__func__):  # `self.assertEqual`, `random.random`
                generators = [value.__self__] if isinstance(value.__self__, GENERATORS) else []
                return value.__qualname__ + self._all(generators)
            return self.function(value.__func__, value.__self__)
        if isinstance(value, FunctionType | BuiltinFunctionType | type | np.ufunc):
            if _is_library(value) or isinstance(value, BuiltinFunctionType | np.ufunc):
                return f"{getattr(value, '__module__', '')}.{getattr(value, '__qualname__', value.__name__)}"
            return self._class(value) if isinstance(value, type) else self.function(value)
        if isinstance(value, staticmethod | classmethod | property):
            return self.digest(value.fget if isinstance(value, property) else value.__func__)
        try:  # the protocol by which `copy` takes any object apart
            parts = copyreg.dispatch_table.get(type(value), lambda x: x.__reduce_ex__(4))(value)
        except Exception as error:
            raise TypeError(f"a {type(value).__name__} cannot be told from another") from error
        if isinstance(parts, str):
            return parts + self.digest(getattr(value, "__wrapped__", None))
        return self._all([type(value), *parts[1:3], *(list(items or ()) for items in parts[3:5])])

    def _array(self, array: Any) -> str:
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_meta:
                raise TypeError("only dense tensors with values can be told apart")
            about = f"{array.dtype} {array.device.type} {array.requires_grad}"
        elif array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return self._all([array.shape, array.tolist()])
        else:
            about = str(array.dtype)
        values = raw_bytes(np.asarray(array) if isinstance(array, np.generic) else array)
        content = xxhash.xxh3_128_hexdigest(values.data)
        self.arrays.append((array, content))
        return f"{about} {tuple(array.shape)} {content}"

    def _class(self, cls: type) -> str:
        own = [item for base in cls.__mro__ if not _is_library(base) for item in vars(base).items()]
        kinds = (FunctionType, staticmethod, classmethod, property, *_PLAIN)
        members = [
            (name, each) for name, each in own if isinstance(each, kinds) and name != "__firstlineno__"
        ]
        return cls.__qualname__ + self._all(members)

    def function(self, function: Any, owner: Any = None) -> str:
        """Digests a function and the functions that it mentions. `owner` is its `self`."""
        function = getattr(function, "_uncached", function)
        if not isinstance(function, FunctionType):
            return self._all([function, owner])
        code, names = _read(function.__code__)
        if (id(function), id(owner)) in self._functions:
            return code
        self._functions[id(function), id(owner)] = function, owner  # held, so that no id is used again
        scope = function.__globals__
        readers: list[Callable[[], Any]] = [partial(scope.get, name) for name in names if name in scope]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                _ = cell.cell_contents
                readers.append(partial(getattr, cell, "cell_contents"))
        values = [read() for read in readers]
        holders = [value for value in values if isinstance(value, ModuleType) and not _is_library(value)]
        if owner is not None:
            holders.append(owner)
        for holder in holders:
            readers += [partial(getattr, holder, name, None) for name in names if hasattr(holder, name)]
        parts = [code, self._all([function.__defaults__, function.__kwdefaults__])]
        for read in readers:
            if isinstance(value := read(), FunctionType | MethodType | type):
                parts.append(self.digest(value))
            else:
                self._context.append(read)
        return ",".join(parts)
