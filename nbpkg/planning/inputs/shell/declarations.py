"""Assignments, and `declare` with its kin."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from nbpkg.planning.inputs.shell.source import Node
from nbpkg.planning.inputs.shell.state import Function, Variable
from nbpkg.planning.inputs.shell.text import Text, cut, doubt_in, is_name, plain
from nbpkg.planning.inputs.shell.variables import assign, key_of, variable_named
from nbpkg.planning.inputs.shell.words import as_text, is_ghost

if TYPE_CHECKING:
    from nbpkg.planning.inputs.shell.shell import Shell

_KEYED_ITEM = re.compile(r"\[([^\]]*)\]=")
_ATTRIBUTES = {"export": "x", "readonly": "r"}


class Assignment(NamedTuple):
    """One whose words are expanded, and which is yet to be made."""

    name: str
    value: Text | None = None  # None for an array, and for a declaration without a value
    subscript: Text | None = None
    append: bool = False
    items: list[Text] | None = None


def expanded(shell: "Shell", node: Node) -> Assignment:
    source, target = shell.source, node.child_by_field_name("name")
    name, bracket, _ = source.of(target).partition("[")
    subscript = (
        as_text(shell.operand(target.start_byte + len(name) + 1, target.end_byte - 1)) if bracket else None
    )
    append = source.string[target.end_byte] == "+"
    start = source.string.index("=", target.end_byte) + 1
    if source.string[start] in " \t\n;":  # the grammar may take the next word for the value of `A= B`
        if start < node.end_byte:
            raise shell.refusal("has an empty assignment that is not understood")
        return Assignment(name, (), subscript, append)
    if source.string[start] == "(":
        return Assignment(name, None, subscript, append, shell.words(start + 1, node.end_byte - 1))
    return Assignment(name, as_text(shell.operand(start, node.end_byte)), subscript, append)


def make(shell: "Shell", assignment: Assignment) -> None:
    name, value, subscript, append, items = assignment
    if value is not None:
        assign(shell, name, value, subscript, append)
    if items is None:
        return
    old = shell.now.get(name) or Variable()
    kind = "map" if old.kind == "map" else "array"
    variable = replace(old, kind=kind) if append else replace(old, items={}, kind=kind, doubt="")
    shell.now.put(name, variable)
    shell.assume(*filter(is_ghost, items))
    added, following = (
        dict(variable.items),
        max(map(int, variable.items), default=-1) + 1 if kind == "array" else 0,
    )
    for item in (each for each in items if not is_ghost(each)):
        keyed = _KEYED_ITEM.match(plain(item))
        key = key_of(shell, variable, cut(item, 1, keyed.end() - 2)) if keyed else following
        if key is None or (kind == "map" and not keyed) or variable.integer:
            shell.now.forget(name, doubt_in(item) or f"the array on {shell.where}, which is not understood")
            return
        added[key] = cut(item, keyed.end(), len(plain(item))) if keyed else item
        following = key + 1 if isinstance(key, int) else 0
    shell.charge(len(added))
    # An unknown word may stand for any number of them.
    doubt = variable.doubt or (doubt_in(*items) if kind == "array" else "")
    shell.now.put(name, replace(variable, items=added, doubt=doubt))


def from_word(shell: "Shell", word: Text) -> Assignment:
    """Returns what an argument of `declare` means that is an assignment only once expanded, as in `export "$pair"`."""
    name, equals, _ = plain(word).partition("=")
    if not is_name(name) or doubt_in(cut(word, 0, len(name))) or plain(word).startswith(f"{name}=("):
        shell.now.forget_all(doubt_in(word) or f"the declaration on {shell.where}, which is not understood")
        return Assignment("_")
    return Assignment(name, cut(word, len(name) + 1, len(plain(word))) if equals else None)


def declare(shell: "Shell", keyword: str, options: str, assignments: list[Assignment]) -> None:
    """Does what `declare`, `typeset`, `local`, `export` or `readonly` does, with the letters of its options."""
    state, options = shell.now, options + _ATTRIBUTES.get(keyword, "")
    if "f" in options or "F" in options or "p" in options:
        for name, *_ in assignments:
            if isinstance(function := state.functions.get(name), Function) and "x" in options:
                state.functions[name] = function._replace(exported=True)
        return
    if strange := set(options) - set("aAgirx"):
        raise shell.refusal(f"has `{keyword} -{strange.pop()}`, which is not understood")
    is_local = keyword not in _ATTRIBUTES and "g" not in options and len(state.scopes) > 1
    for assignment in assignments:
        name = assignment.name
        if is_local and name not in state.scopes[-1]:
            state.scopes[-1][name] = Variable(exported=(state.get(name) or Variable()).exported)
        variable = variable_named(shell, name)
        if variable is None and assignment == Assignment(name) and keyword in _ATTRIBUTES:
            continue  # it is the environment's, if it is anything
        variable = variable or Variable()
        kind = "map" if "A" in options else "array" if "a" in options else variable.kind
        exported, integer = variable.exported or "x" in options, variable.integer or "i" in options
        state.put(name, replace(variable, kind=kind, exported=exported, integer=integer))
        make(shell, assignment)
        if "r" in options:
            state.put(name, replace(state.get(name) or variable, readonly=True))
