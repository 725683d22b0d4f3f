"""Which attributes of a module, a test or a library's class can matter to some code."""

import unittest
from inspect import isroutine
from types import ModuleType
from typing import Any

from nbpkg.kernels.golden.libraries import is_trusted

# What reads an attribute by a name that is computed.
REFLECTIVE = {
    *(f"builtins.{name}" for name in ("getattr", "hasattr", "setattr", "vars", "dir")),
    "operator.attrgetter",
    "operator.methodcaller",
    "__dict__",
    "__getattribute__",
}
# What Python notes on a class or a module for itself.
BOOKKEEPING = {
    "__annotations__",
    "__builtins__",
    "__cached__",
    "__dataclass_fields__",
    "__dataclass_params__",
    "__doc__",
    "__firstlineno__",
    "__hash__",
    "__loader__",
    "__orig_bases__",
    "__parameters__",
    "__slotnames__",
    "__spec__",
    "__warningregistry__",
    "_abc_impl",
}


def is_test(cls: type) -> bool:
    has_tests = cls.__name__.startswith("Test") and any(name.startswith("test") for name in vars(cls))
    return has_tests or issubclass(cls, unittest.TestCase)


def names_in(namespace: Any, mentioned: set[str], strings: set[str], reflects: bool) -> list[str]:
    """Returns the attributes that code can read, given those that it mentions and the strings that it holds."""
    members = vars(namespace)
    if isinstance(namespace, ModuleType):
        home, names = namespace.__name__, {*members, *dir(namespace)}  # some load on first use
        implicit = {"__getattr__"}
    else:
        home, names = namespace.__module__, set(members)
        implicit = {name for name in members if name.startswith("__") and isroutine(members[name])}
    if is_trusted(home) or home == "unittest.case":
        wanted = mentioned | strings if reflects else mentioned
        names = {name for name in names & wanted if not name.startswith(("__", "assert"))}
    elif not reflects:
        names &= mentioned | implicit
    return sorted(names - (BOOKKEEPING - mentioned))
