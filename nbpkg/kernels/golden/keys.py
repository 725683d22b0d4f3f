"""Hash values, and functions together with everything that they can read."""

import copyreg
import os
import re
import sys
import unittest
import uuid
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from importlib.util import resolve_name
from inspect import isgetsetdescriptor, ismemberdescriptor, isroutine
from types import CodeType, FunctionType, MappingProxyType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from nbpkg.errors import Error
from nbpkg.kernels.golden.dependencies import is_importable, is_library, is_pure, names_in, user_source
from nbpkg.runtime.rng import GENERATORS
from nbpkg.runtime.tensor_store import raw_bytes

_SCALARS = {NoneType, type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
_BY_REPR = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo, np.dtype)
_REFLECTION = re.compile(
    r"builtins\.(\w+attr|vars|dir)|operator\.(attrgetter|methodcaller)|__(dict|getattribute)__"
)
_BOOKKEEPING = re.compile(  # Python's internal attributes of classes and modules
    r"__(annotations|builtins|cached|dataclass_\w+|doc|firstlineno|hash|loader|orig_bases|parameters|slotnames"
    r"|spec|warningregistry)__|_abc_impl"
)
_FORMAT_FIELD = re.compile(r"\{\w*\.([\w.]+)")  # as in "{0.scale}".format(self)
_HEAP_TYPE = 1 << 9
_MAX_OBJECTS = 200_000
_CHUNK_BYTES = 2**23


class UncacheableError(Error):
    """A call depends on something that a key cannot capture."""


def digest(value: Any) -> str:
    """Returns a hash that is equal for equal values, in any process. It also seeds a sweep's inputs."""
    return Hasher().run(value)


def code_digest(value: Any) -> str:
    """Returns a best-effort hash, in which an unreadable object contributes only its type.

    Sweeps save it, to be resumed and compared later, so its value must not change between releases.
    """
    try:
        return Hasher(strict=False).run(value)
    except Exception:  # reading objects runs user code
        return uuid.uuid4().hex  # so it always counts as changed


def hash_elements(array: Any) -> str:
    """Hashes an array's bytes. Threads share a large one, in chunks that do not depend on their number."""
    data = raw_bytes(np.asarray(array) if np.isscalar(array) else array).data
    if len(data) <= 2 * _CHUNK_BYTES:
        return xxh3_128_hexdigest(data)
    chunks = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return xxh3_128_hexdigest(b"".join(pool.map(xxh3_128_digest, chunks)))


class Hasher:
    """Hashes a value recursively. If `strict`, it raises UncacheableError at anything impure or unreadable.

    User code is hashed by bytecode, and libraries by name. Namespaces (modules, library classes and test cases)
    hold much that is irrelevant, so only the attributes that the code names are hashed.

    Attributes:
        attributes: The attribute names in the code.
        library_names: The dotted names of the library functions and classes that it reaches.
        variables: The hash of each variable or attribute, by name, innermost first.
        mutables: The mutable objects in the order visited, with repeats, which shows which names are aliases.
    """

    def __init__(self, strict: bool = True) -> None:
        self.attributes: set[str] = set()
        self.library_names: set[str] = set()
        self.variables: dict[str, str] = {}
        self.mutables: list[Any] = []
        self._strict, self._depth = strict, 0
        self._strings: set[str] = set()  # `getattr` may be given any of them
        self._namespaces: list[Any] = []
        self._seen: dict[int, tuple[Any, str]] = {}  # holds each value, so that no id is reused

    def run(self, value: Any) -> str:
        """Hashes a value, and then the namespaces' members until they lead to no more code."""
        root = self.hash(value)
        members: dict[tuple[int, str], str] = {}
        while pending := [
            (index, name)
            for index, namespace in enumerate(self._namespaces)
            for name in self._readable(namespace)
            if (index, name) not in members
        ]:
            for index, name in pending:
                namespace = self._namespaces[index]
                member = vars(namespace)[name] if name in vars(namespace) else getattr(namespace, name)
                members[index, name] = self.hash_named({name: member})
        return self.hash([root, members]) if members else root

    def hash(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            self._strings.add(value)
            for path in _FORMAT_FIELD.findall(value):
                self.attributes.update(path.split("."))
        if kind in _SCALARS:
            return _hash_text(kind, repr(value))
        if isinstance(value, list | dict | set | bytearray) or kind.__dictoffset__:
            self.mutables.append(value)
        if id(value) not in self._seen:
            if len(self._seen) > _MAX_OBJECTS:
                raise UncacheableError(f"it depends on more than {_MAX_OBJECTS:,} objects")
            self._seen[id(value)] = value, f"cycle {self._depth}"
            self._depth += 1
            self._seen[id(value)] = value, _hash_text(kind, self._describe(value))
            self._depth -= 1
        return self._seen[id(value)][1]

    def hash_all(self, values: Iterable[Any]) -> str:
        return ",".join(map(self.hash, values))

    def hash_named(self, values: Mapping[str, Any]) -> str:
        """Hashes variables or attributes. An error says through which of them its cause is reached."""
        parts = []
        for name, value in list(values.items()):
            try:
                parts.append(f"{name}={self.hash(value)}")
            except UncacheableError as error:
                raise UncacheableError(f"{error}, through `{name}`") from None
            self.variables.setdefault(name, parts[-1])
        return ",".join(parts)

    def describe_elements(self, array: Any) -> str:
        return hash_elements(array)

    def describe_rng(self, rng: Any) -> str:
        return ""

    def _refuse(self, what: str) -> str:
        if self._strict:
            raise UncacheableError(f"it uses {what}")
        return ""

    def _readable(self, namespace: Any) -> list[str]:
        """Returns the members of a namespace that the code can read."""
        members = vars(namespace)
        if isinstance(namespace, ModuleType):
            module, names = namespace.__name__, {*members, *dir(namespace)}  # some load lazily
            implicit = {"__getattr__"}
        else:
            module, names = namespace.__module__, set(members)
            implicit = {name for name in members if name.startswith("__") and isroutine(members[name])}
        reflects = any(map(_REFLECTION.fullmatch, self.attributes | self.library_names))
        if (is_library(module) and is_pure(f"{module}.")) or module == "unittest.case":
            names &= self.attributes | self._strings if reflects else self.attributes
            return sorted(name for name in names if not name.startswith(("__", "assert")))
        if not reflects:
            names &= self.attributes | implicit
        return sorted(name for name in names if name in self.attributes or not _BOOKKEEPING.fullmatch(name))

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind in (tuple, list):
            return repr(value) if set(map(type, value)) <= {int, float} else self.hash_all(value)
        if kind in (set, frozenset):
            if self._strict and set(map(type, value)) <= {int, float}:
                return repr(value)  # equal sets can iterate in different orders
            return ",".join(sorted(map(self.hash, sorted(value, key=repr))))
        if kind in (dict, MappingProxyType):
            return self.hash_all(list(value.items()))
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return self._describe_array(value)
        if isinstance(value, _BY_REPR) or (isinstance(value, os.PathLike) and not self._strict):
            return repr(value)
        if isinstance(value, GENERATORS):
            return self.describe_rng(value)
        if isinstance(value, ModuleType):
            if value.__name__ in ("torch.backends", "torch.ops"):
                self._refuse(value.__name__)
            if self._strict or not is_library(value.__name__):
                self._namespaces.append(value)
            return value.__name__
        if isinstance(value, type):
            return self._describe_class(value)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        if isinstance(value, CodeType):  # without comments and line numbers
            signature = [value.co_argcount, value.co_kwonlyargcount, value.co_flags, value.co_varnames]
            handlers = getattr(value, "co_exceptiontable", b"")
            return self.hash_all(
                [value.co_code, value.co_consts, repr([value.co_names, signature]), handlers]
            )
        if isinstance(value, property):
            return self.hash_all([value.fget, value.fset, value.fdel])
        if isinstance(value, cached_property):
            return self.hash(value.func)
        if ismemberdescriptor(value) or isgetsetdescriptor(value):
            return value.__name__
        if isinstance(value, np.ufunc) and "(vectorized)" not in value.__name__:
            return value.__name__
        if hasattr(kind, "__func__"):  # a bound, static or class method
            return self.hash_all([value.__func__, getattr(value, "__self__", None)])
        if hasattr(kind, "cache_info"):
            if not is_library(value.__module__):
                self._refuse(f"the memoized function `{value.__name__}`")
            return self.hash(value.__wrapped__)
        is_descriptor = isinstance(getattr(kind, "__get__", None), FunctionType)
        if isroutine(value) and hasattr(value, "__qualname__") and not is_descriptor:
            return self._describe_builtin(value)
        return self._describe_object(value)

    def _describe_array(self, array: Any) -> str:
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_meta or array.is_quantized or array.is_nested:
                return self._refuse("a tensor that is not dense, or has no values")
            dtype = f"{array.dtype} {array.device.type} {array.requires_grad}"
        elif array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return self.hash_all([array.shape, str(array.dtype), np.asarray(array).tolist(), array.tolist()])
        else:
            dtype = str(array.dtype)
        return f"{dtype} {tuple(array.shape)} {self.describe_elements(array)}"

    def _library_name(self, module: str, name: str) -> str:
        dotted = f"{module}.{name}"
        if not is_pure(dotted):
            self._refuse(dotted)
        self.library_names.add(dotted)
        return dotted

    def _describe_class(self, cls: type) -> str:
        if _is_test_case(cls):
            self._namespaces += cls.__mro__[:-1]
            return cls.__qualname__
        # A class that is created at run time can get the name of the standard module that created it.
        is_dynamic = cls.__module__ in ("abc", "builtins", "types") and cls.__flags__ & _HEAP_TYPE
        if is_library(cls.__module__) and (not is_dynamic or is_importable(cls)):
            if self._strict:
                self._namespaces.append(cls)
            return self._library_name(cls.__module__, cls.__qualname__)
        members = {name: each for name, each in vars(cls).items() if not _BOOKKEEPING.fullmatch(name)}
        return cls.__qualname__ + self.hash_named(members) + self.hash_all([type(cls), *cls.__bases__])

    def _describe_builtin(self, function: Any) -> str:
        owner = getattr(function, "__self__", None)
        owner = None if isinstance(owner, ModuleType) else owner
        cls = getattr(function, "__objclass__", owner if isinstance(owner, type) else type(owner))
        module = getattr(function, "__module__", None) or ("unknown" if cls is NoneType else cls.__module__)
        wrapped = None if is_library(module) else getattr(function, "__wrapped__", None)
        if type(owner).__name__.startswith(("PyCapsule", "pybind11")):
            owner = None
        return self._library_name(module, function.__qualname__) + self.hash_all([owner, wrapped])

    def _describe_function(self, function: Any) -> str:
        scope, code, name = function.__globals__, function.__code__, function.__name__ if self._strict else ""
        module, variables = scope.get("__name__") or "", {}
        is_compiled = module.startswith("torch._dynamo") and not self._strict
        if (module == "nbpkg.kernels.golden.cache" or is_compiled) and hasattr(function, "__wrapped__"):
            return self.hash(function.__wrapped__)
        if is_library(module):  # a library's wrapper or closure is hashed with its variables
            name = self._library_name(module, function.__qualname__)
            if is_library(function.__module__ or "") and is_importable(function):
                return name
        else:
            names, visible = names_in(code), function.__builtins__ | scope
            self.attributes |= names.attributes
            variables = {each: visible[each] for each in sorted(names.globals) if each in visible}
            variables |= {f"import {each}": self._imported(each, scope) for each in names.imports}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                variables[variable] = cell.cell_contents
        # A call counter is not an input. For `resume=`, nor is a log, which differs after any run.
        ignored = {each for each in names_in(code).counters if type(variables.get(each)) in (int, list, dict)}
        ignored |= set() if self._strict else names_in(code).appended
        self.mutables += [
            variables[each] for each in sorted(ignored) if type(variables.get(each)) in (list, dict)
        ]
        inputs = {each: value for each, value in variables.items() if each not in ignored}
        state = [code, function.__defaults__, function.__kwdefaults__, vars(function)]
        return name + self.hash_named(inputs) + self.hash_all(state)

    def _imported(self, name: str, scope: dict[str, Any]) -> Any:
        """Returns the package and the module that an `import` inside a function would give."""
        with suppress(ImportError):
            name = resolve_name(name, scope.get("__package__"))
            if self._strict and is_library(name) and is_pure(f"{name}."):
                import_module(name)
        if is_library(name) and not self._strict:
            return [name, None]
        if name not in sys.modules:
            self._refuse(f"{name}, which is not imported yet")
            return [name, user_source(name)]
        return [sys.modules.get(name.partition(".")[0]), sys.modules[name]]

    def _describe_object(self, value: Any) -> str:
        kind = type(value)
        text, state = self.hash(kind), dict(getattr(value, "__dict__", {}))
        if _is_test_case(kind) and hasattr(value, "__dict__"):
            self._namespaces.append(value)
            return text
        if not self._strict and is_library(kind.__module__):
            is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
            for name in ("__wrapped__", "fn"):  # a JIT compiler's wrapper, whose state changes as it compiles
                if name in state and not is_standard:
                    return text + self.hash(state[name])
            state = {}
        for base in kind.__mro__:
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                if ismemberdescriptor(slot) and hasattr(value, name):
                    state[name] = getattr(value, name)
        text += self.hash_named(state)  # all of it, whatever `__getstate__` leaves out
        try:  # the protocol by which `copy` takes any object apart
            parts = copyreg.dispatch_table.get(kind, lambda x: x.__reduce_ex__(4))(value)
        except Exception:  # it may be user code
            return text + self._refuse(f"a {kind.__name__}, whose state cannot be read")
        if isinstance(parts, str):
            return text + self._library_name(getattr(value, "__module__", kind.__module__), parts)
        return text + self.hash_all([*parts[1:3], *(list(items or ()) for items in parts[3:5])])


def _hash_text(kind: type, text: str) -> str:
    return xxh3_128_hexdigest(
        f"{kind.__module__}.{kind.__qualname__}:{text}".encode(errors="backslashreplace")
    )


def _is_test_case(cls: type) -> bool:
    has_tests = cls.__name__.startswith("Test") and any(name.startswith("test") for name in vars(cls))
    return has_tests or issubclass(cls, unittest.TestCase)
