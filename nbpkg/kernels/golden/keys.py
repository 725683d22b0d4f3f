"""Digests of values, which follow a function to all that it can reach."""

import copyreg
import os
import random
import sys
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.util import resolve_name
from inspect import isroutine
from pathlib import Path
from types import (
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np
import torch
import xxhash

from nbpkg.kernels.golden import libraries, namespaces
from nbpkg.kernels.golden.libraries import Unkeyable
from nbpkg.kernels.golden.mentions import mentions

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_SCALARS = {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
_PLAIN = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, np.dtype)
_MAX_VISITS = 200_000
_PART = 2**23  # bytes


@dataclass
class Known:
    """A large value whose `key` has been worked out already."""

    key: Any
    value: Any


def digest(value: Any) -> str:
    """Returns a digest that is equal for equal values, in any process."""
    return Survey().whole(value)


def code_digest(value: Any) -> str:
    """Returns a digest in which installed code goes by its name, and whatever cannot be read by its type."""
    try:
        return Survey(lenient=True).whole(value)
    except Exception:
        return uuid.uuid4().hex  # too much or too odd to read, so it is never taken for unchanged


@cache
def own_code() -> str:
    """Returns a digest that changes whenever nbpkg's kernels do, released or not."""
    return digest([file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py"))])


def raw_bytes(array: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    flat = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()


def contents(array: Any) -> str:
    """Returns a digest of an array's bytes. Threads share a large one, in parts that do not depend on their number."""
    data = raw_bytes(np.asarray(array) if np.isscalar(array) else array).data
    if len(data) <= 2 * _PART:
        return xxhash.xxh3_128_hexdigest(data)
    parts = [data[start : start + _PART] for start in range(0, len(data), _PART)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(xxhash.xxh3_128_digest, parts)))


class Survey:
    """Digests values, and raises `Unkeyable` at one that it cannot read, unless it is lenient.

    Objects and classes count whole. Namespaces, which are modules, tests and libraries' classes, hold much that
    is beside the point, so they count by the attributes that any of the code mentions.

    Attributes:
        attributes: The attributes that the code mentions.
        used: The dotted names of the libraries' functions and classes met.
        variables: A digest for each variable or attribute, by name, the innermost first.
    """

    def __init__(self, lenient: bool = False) -> None:
        self.attributes: set[str] = set()
        self.used: set[str] = set()
        self.variables: dict[str, str] = {}
        self._lenient = lenient
        self._depth = 0
        self._strings: set[str] = set()
        self._namespaces: list[Any] = []
        self._seen: dict[int, tuple[Any, str]] = {}  # each value is held, so that no id is used again

    def whole(self, value: Any) -> str:
        """Digests a value, and then the namespaces, until they lead to no more code."""
        first = self.digest(value)
        found: dict[tuple[int, str], str] = {}
        while pending := [
            (place, name)
            for place, namespace in enumerate(self._namespaces)
            for name in namespaces.names_in(namespace, self.attributes, self._strings, self._reflects())
            if (place, name) not in found
        ]:
            for place, name in pending:
                namespace = self._namespaces[place]
                member = getattr(namespace, name) if name not in vars(namespace) else vars(namespace)[name]
                found[place, name] = self._named({name: member})
        return self.digest([first, found]) if found else first

    def _reflects(self) -> bool:
        """Returns whether the code may read an attribute by a name that it computes."""
        return bool((self.attributes | self.used) & namespaces.REFLECTIVE)

    def digest(self, value: Any) -> str:
        kind = type(value)
        if kind in _SCALARS:
            if kind is str:
                self._strings.add(value)
            return self._hashed(kind, repr(value))
        if id(value) not in self._seen:
            if len(self._seen) > _MAX_VISITS:
                raise RecursionError(f"it depends on more than {_MAX_VISITS:,} objects")
            self._seen[id(value)] = value, f"cycle {self._depth}"
            self._depth += 1
            try:
                content = self._content(value)
            except Unkeyable:
                if not self._lenient:
                    raise
                content = ""
            self._depth -= 1
            self._seen[id(value)] = value, self._hashed(kind, content)
        return self._seen[id(value)][1]

    @staticmethod
    def _hashed(kind: type, content: str) -> str:
        text = f"{kind.__module__}.{kind.__qualname__}:{content}"
        return xxhash.xxh3_128_hexdigest(text.encode(errors="backslashreplace"))

    def _all(self, values: Iterable[Any]) -> str:
        return ",".join(map(self.digest, values))

    def _named(self, values: Mapping[str, Any]) -> str:
        """Digests variables or attributes, and names the one through which something unkeyable is reached."""
        parts = []
        for name, value in list(values.items()):
            try:
                parts.append(f"{name}={self.digest(value)}")
                self.variables.setdefault(name, parts[-1])
            except Unkeyable as error:
                raise Unkeyable(f"{error}, through `{name}`") from None
        return ",".join(parts)

    def _content(self, value: Any) -> str:
        kind = type(value)
        if kind in (tuple, list):
            return repr(value) if set(map(type, value)) <= {int, float} else self._all(value)
        if kind in (set, frozenset):
            return ",".join(sorted(map(self.digest, sorted(value, key=repr))))
        if kind in (dict, MappingProxyType):
            return self._all(list(value.items()))
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return self._array(value)
        if isinstance(value, _PLAIN) or (self._lenient and isinstance(value, os.PathLike)):
            return repr(value)
        if isinstance(value, Known):
            return self.digest(value.key)
        if isinstance(value, _GENERATORS):
            return self._generator(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):  # without comments and line numbers
            shape = [value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames]
            handlers = getattr(value, "co_exceptiontable", b"")
            return self._all([value.co_code, value.co_consts, repr([value.co_names, shape]), handlers])
        if isinstance(value, property):
            return self._all([value.fget, value.fset, value.fdel])
        if isinstance(value, cached_property):
            return self.digest(value.func)
        if isinstance(value, MemberDescriptorType | GetSetDescriptorType):
            return value.__name__
        if hasattr(kind, "__func__"):  # a method: bound, static or of a class
            return self._all([value.__func__, getattr(value, "__self__", None)])
        if hasattr(kind, "cache_info"):
            if self._lenient or self._goes_by_name(value.__module__):
                return self.digest(value.__wrapped__)
            raise Unkeyable(f"it uses what `{value.__name__}` remembers")
        if isinstance(value, np.ufunc) and "(vectorized)" not in value.__name__:
            return value.__name__
        is_descriptor = isinstance(getattr(kind, "__get__", None), FunctionType)
        if isroutine(value) and hasattr(value, "__qualname__") and not is_descriptor:
            return self._compiled(value)
        return self._object(value)

    def _array(self, array: Any) -> str:
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_meta or array.is_quantized or array.is_nested:
                raise Unkeyable("it uses a tensor that is not dense, or has no values")
            about = f"{array.dtype} {array.device.type} {array.requires_grad}"
        elif array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return self._all([array.shape, str(array.dtype), np.asarray(array).tolist(), array.tolist()])
        else:
            about = str(array.dtype)
        return f"{about} {tuple(array.shape)} {self._elements(array)}"

    def _elements(self, array: Any) -> str:
        return contents(array)

    def _generator(self, generator: Any) -> str:
        return ""

    def _goes_by_name(self, module: str) -> bool:
        """Returns whether code is left unread. That of other packages than the trusted ones is read."""
        if self._lenient:
            return libraries.is_installed(module)
        return libraries.is_trusted(module) or libraries.is_standard(module)

    def _library_name(self, module: str, name: str) -> str:
        dotted = f"{module}.{name}"
        if not self._lenient and (not libraries.is_trusted(module) or libraries.looks_outside(dotted)):
            raise Unkeyable(f"it uses {dotted}")
        self.used.add(dotted)
        return dotted

    def _module(self, module: ModuleType) -> str:
        if not self._lenient and module.__name__ in ("torch.backends", "torch.ops"):
            raise Unkeyable(f"it uses {module.__name__}")
        if not (self._lenient and self._goes_by_name(module.__name__)):
            self._namespaces.append(module)
        return module.__name__

    def _class(self, cls: type) -> str:
        if (
            self._goes_by_name(cls.__module__)
            and not namespaces.is_test(cls)
            and not libraries.is_misfiled(cls)
        ):
            if not self._lenient:
                self._namespaces.append(cls)
            return self._library_name(cls.__module__, cls.__qualname__)
        if namespaces.is_test(cls):
            self._namespaces += cls.__mro__[:-1]
            return cls.__qualname__
        members = {name: each for name, each in vars(cls).items() if name not in namespaces.BOOKKEEPING}
        return cls.__qualname__ + self._named(members) + self._all([type(cls), *cls.__bases__])

    def _compiled(self, function: Any) -> str:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, ModuleType):
            owner = None
        cls = getattr(function, "__objclass__", owner if isinstance(owner, type) else type(owner))
        module = getattr(function, "__module__", None) or (
            cls.__module__ if cls is not NoneType else "unknown"
        )
        wrapped = None if self._goes_by_name(module) else getattr(function, "__wrapped__", None)
        if type(owner).__name__.startswith(("PyCapsule", "pybind11")):
            owner = None
        return self._library_name(module, function.__qualname__) + self._all([owner, wrapped])

    def _function(self, function: FunctionType) -> str:
        scope, code = function.__globals__, function.__code__
        home = scope.get("__name__") or ""
        if home == "nbpkg.kernels.golden.cache" and hasattr(function, "__wrapped__"):
            return self.digest(function.__wrapped__)
        variables = {}
        if self._goes_by_name(home):
            name = self._library_name(home, function.__qualname__)
            if self._goes_by_name(function.__module__ or "") and libraries.is_at_home(function):
                return name
            if self._lenient and home.startswith("torch._dynamo") and hasattr(function, "__wrapped__"):
                return self.digest(function.__wrapped__)
        else:  # a library's wrapper or closure counts by what it holds, and the user's own by its globals too
            name, found = "", mentions(code)
            self.attributes |= found.attributes
            visible = {**function.__builtins__, **scope}  # type: ignore[attr-defined]
            variables = {each: visible[each] for each in found.globals if each in visible}
            variables |= {f"import {each}": self._imported(each, scope) for each in found.imports}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[variable] = cell.cell_contents
        for tally in mentions(code).tallies & variables.keys():
            if type(variables[tally]) in (int, list, dict):  # a count of calls is no input
                del variables[tally]
        if self._lenient:  # a list that the function adds to is a log, and differs after any run
            variables = {each: variables[each] for each in variables if each not in mentions(code).appended}
        held = [code, function.__defaults__, function.__kwdefaults__, vars(function)]
        return name + self._named(variables) + self._all(held)

    def _imported(self, name: str, scope: dict[str, Any]) -> Any:
        """Returns the package and the module that an `import` inside a function would give."""
        with suppress(ImportError):
            name = resolve_name(name, scope.get("__package__"))
            if not self._lenient and libraries.is_trusted(name):
                import_module(name)
        if self._lenient and (name not in sys.modules or self._goes_by_name(name)):
            return [name, None if self._goes_by_name(name) else libraries.own_source(name)]
        if name not in sys.modules:
            raise Unkeyable(f"it imports {name}, which is not loaded yet")
        return [sys.modules.get(name.partition(".")[0]), sys.modules[name]]

    def _object(self, value: Any) -> str:
        kind = type(value)
        about = self.digest(kind)
        if namespaces.is_test(kind) and hasattr(value, "__dict__"):
            self._namespaces.append(value)
            return about
        state = dict(getattr(value, "__dict__", {}))
        if self._lenient and self._goes_by_name(kind.__module__):
            for name in ("__wrapped__", "fn"):  # a compiler's wrapper, whose state changes as it compiles
                if name in state and not libraries.is_standard(kind.__module__):
                    return about + self.digest(state[name])
            state = {}
        for base in kind.__mro__:
            slots = vars(base).items() if "__slots__" in vars(base) else ()
            for name, slot in slots:
                if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                    state[name] = getattr(value, name)
        about += self._named(state)  # all of it, whatever `__getstate__` leaves out
        try:  # the protocol by which `copy` takes any object apart
            parts = copyreg.dispatch_table.get(kind, lambda x: x.__reduce_ex__(4))(value)
        except Exception:
            if self._lenient:
                return about
            raise Unkeyable(f"it uses a {kind.__name__}, whose state cannot be read") from None
        if isinstance(parts, str):
            return about + self._library_name(getattr(value, "__module__", kind.__module__), parts)
        return about + self._all([*parts[1:3], *(list(items or ()) for items in parts[3:5])])
