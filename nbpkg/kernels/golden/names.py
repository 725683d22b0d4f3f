"""Find the globals, attributes and modules that a function's code refers to."""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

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
