"""What a function's bytecode mentions."""

import dis
import re
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
_FIELD = re.compile(r"\{\w*((?:\.\w+)+)")  # as in "{0.scale}".format(self)
_SHUFFLES = ("COPY", "SWAP", "DUP_", "ROT_", "EXTENDED_ARG", "PUSH_NULL")
_TALLYING = re.compile(
    r"load:\w+ \.append "  # calls.append(...)
    r"|load:(\w+) LOAD_CONST \+= store:\1 "  # calls += 1
    r"|load:\w+ LOAD_CONST BINARY_SUBSCR LOAD_CONST \+= STORE_SUBSCR "  # calls["golden"] += 1
)


class Mentions(NamedTuple):
    """The names in a function, and in the functions and classes that it defines."""

    globals: list[str]
    attributes: set[str]
    imports: list[str]  # a relative one starts with its dots
    appended: set[str]  # the variables that it calls `append` on
    tallies: set[str]  # the variables that it only appends to or counts up, and so never reads


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> Mentions:
    variables, attributes, imports, appended = set(), set(), [], set()
    for each in _within(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for place, step in enumerate(steps):
            if step.opname in _GLOBAL:
                variables.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                imports.append("." * steps[place - 2].argval + step.argval)
                attributes.update(step.argval.split("."))
            elif step.opcode in dis.hasname:
                attributes.add(step.argval)
                if step.argval == "append" and steps[place - 1].opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                    appended.add(steps[place - 1].argval)
            elif step.opname == "MATCH_CLASS":
                attributes.update(steps[place - 1].argval)
            elif isinstance(step.argval, str):
                attributes.update(
                    name for path in _FIELD.findall(step.argval) for name in path[1:].split(".")
                )
    own = sorted(name for name in variables if name.isidentifier())  # pytest adds others to each `assert`
    return Mentions(own, attributes, imports, appended, _tallies(code))


def _tallies(code: CodeType) -> set[str]:
    words = []
    for each in _within(code):
        for step in dis.get_instructions(each):
            if step.opname in (*_GLOBAL, "LOAD_DEREF", "STORE_DEREF", "DELETE_DEREF", "LOAD_CLASSDEREF"):
                words.append(f"{'store' if step.opname.startswith('STORE') else 'load'}:{step.argval}")
            elif step.opname == "INPLACE_ADD" or (step.opname, step.argrepr) == ("BINARY_OP", "+="):
                words.append("+=")
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                words.append(f".{step.argval}")
            elif not step.opname.startswith(_SHUFFLES):
                words.append(step.opname)
    listing = " ".join(words) + " "
    variables = re.compile(r"(?:load|store):(\w+)")
    return set(variables.findall(listing)) - set(variables.findall(_TALLYING.sub("", listing)))


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)
