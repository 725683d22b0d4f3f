"""Reading, assigning and declaring variables, and the arithmetic that reads and assigns them."""

import re
from dataclasses import replace
from typing import NamedTuple

from nbpkg.planning.inputs.shell import arithmetic
from nbpkg.planning.inputs.shell.shell import Shell
from nbpkg.planning.inputs.shell.state import UNDECLARED, Function, Key, Variable
from nbpkg.planning.inputs.shell.text import Piece, Text, derived, known, unknown, why_unknown

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# bash or a login sets these, whatever else the environment has.
_ALWAYS_SET = re.compile(
    r"HOME|PATH|USER|LOGNAME|SHELL|HOSTNAME|OLDPWD|S?RANDOM|SECONDS|LINENO|FUNCNAME|PIPESTATUS|E?UID|PPID|SHLVL"
    r"|OSTYPE|MACHTYPE|HOSTTYPE|EPOCH\w+|BASH\w*|[-$!_]"
)
_IMPLIED_OPTIONS = {"export": "x", "readonly": "r"}


class Assignment(NamedTuple):
    """`name[subscript]+=value`, after expansion."""

    name: str
    value: Text | list[Text] | None  # a list for `(…)`, and None in a declaration without a value
    subscript: Text | None = None
    append: bool = False


def get_variable(shell: Shell, name: str) -> Variable:
    variable = shell.state[name]
    if variable is UNDECLARED and _ALWAYS_SET.fullmatch(name):
        return variable.as_unknown(f"${name} on {shell.where}, which depends on the machine")
    return variable


def unset_marker(shell: Shell, name: str, missing: bool = False) -> Text:
    """Returns an empty text that records the assumption that the environment does not set a variable."""
    return Text([Piece("", unset=f"${name} on {shell.where}", missing=missing)])


def key_of(shell: Shell, variable: Variable, subscript: Text | None) -> Key | None:
    """Returns the key that a subscript names, or None if it is unknown."""
    if subscript is None:
        return "0" if variable.kind == "map" else 0
    if variable.kind != "map":
        subscript = calculate(shell, subscript)
    if subscript.unknown:
        return None
    shell.assume(subscript)
    if variable.kind == "map":
        return subscript.string
    index = int(subscript.string)
    return index if index >= 0 else index + variable.next_index


def get_item(shell: Shell, variable: Variable, subscript: Text | None) -> Text | None:
    """Returns a scalar's value, or one item of an array or a map. Returns None if that is unset."""
    key = key_of(shell, variable, subscript)
    if key is None or (variable.unknown and variable.kind != "scalar"):
        return unknown(variable.unknown or (subscript or Text()).unknown or f"a subscript on {shell.where}")
    return variable.items.get(key)


def assign(
    shell: Shell, name: str, value: Text | list[Text], subscript: Text | None = None, append: bool = False
) -> None:
    """Sets a scalar, one item of an array or a map, or with a list all of its items."""
    variable = get_variable(shell, name)
    if variable.readonly:
        raise shell.error(f"assigns to {name}, which is read-only")
    if isinstance(value, list):
        shell.state[name] = _with_items(shell, variable, value, append)
        return
    key = key_of(shell, variable, subscript)
    if subscript and (key is None or variable.unknown):
        shell.state.invalidate(name, variable.unknown or subscript.unknown or f"a subscript on {shell.where}")
        return
    assert key is not None
    old = variable.items.get(key, Text()) if append else Text()
    if variable.integer:
        value = calculate(shell, old + known("+(") + value + known(")") if old.pieces else value)
    elif append:
        value = old + value
    shell.charge(len(value.pieces) + len(variable.items))
    kind = "array" if subscript and variable.kind == "scalar" else variable.kind
    shell.state[name] = replace(
        variable,
        items={**variable.items, key: value},
        kind=kind,
        exported=variable.exported or "a" in shell.state.options,
        unknown=variable.unknown if kind != "scalar" or append else "",
    )


def _with_items(shell: Shell, variable: Variable, words: list[Text], append: bool) -> Variable:
    """Returns a variable after `=(…)` or `+=(…)`."""
    is_map = variable.kind == "map"
    variable = replace(variable, kind="map" if is_map else "array")
    if not append:
        variable = replace(variable, items={}, unknown="")
    shell.assume(*(word for word in words if word.is_placeholder))
    items, index = dict(variable.items), variable.next_index
    for word in (each for each in words if not each.is_placeholder):
        keyed = re.match(r"\[([^\]]*)\]=", word.string)
        key = key_of(shell, variable, word[1 : keyed.end(1)]) if keyed else index
        if key is None or (is_map and not keyed) or variable.integer:
            return variable.as_unknown(word.unknown or f"the array on {shell.where}, which is not supported")
        items[key] = word[keyed.end() :] if keyed else word
        index = key + 1 if isinstance(key, int) else 0
    shell.charge(len(items))
    # In an array, an unknown word may stand for any number of words.
    return replace(variable, items=items, unknown=variable.unknown or ("" if is_map else why_unknown(*words)))


def declare(shell: Shell, keyword: str, options: str, assignments: list[Assignment]) -> None:
    """Interprets `declare`, `typeset`, `local`, `export` or `readonly`. `options` holds the letters of its options."""
    options += _IMPLIED_OPTIONS.get(keyword, "")
    if set(options) & set("fFp"):  # these print, or are about functions
        for name, *_ in assignments:
            if isinstance(function := shell.state.functions.get(name), Function) and "x" in options:
                shell.state.functions[name] = function._replace(exported=True)
        return
    if unsupported := set(options) - set("aAgirx"):
        raise shell.error(f"has `{keyword} -{unsupported.pop()}`, which is not supported")
    is_local = keyword not in _IMPLIED_OPTIONS and "g" not in options and len(shell.state.scopes) > 1
    for name, value, subscript, append in assignments:
        if is_local:
            shell.state.scopes[-1].setdefault(name, Variable(exported=shell.state[name].exported))
        variable = get_variable(shell, name)
        if variable is UNDECLARED and value is None and keyword in _IMPLIED_OPTIONS:
            continue  # its value, if any, is the environment's
        kind = "map" if "A" in options else "array" if "a" in options else variable.kind
        exported, integer = variable.exported or "x" in options, variable.integer or "i" in options
        shell.state[name] = replace(variable, kind=kind, exported=exported, integer=integer)
        if value is not None:
            assign(shell, name, value, subscript, append)
        if "r" in options:
            shell.state[name] = replace(shell.state[name], readonly=True)


def split_subscript(reference: str) -> tuple[str, Text | None]:
    """Splits `name[subscript]`."""
    name, bracket, subscript = reference.partition("[")
    return name, known(subscript[:-1]) if bracket else None


def calculate(shell: Shell, expression: Text) -> Text:
    """Returns the value of an arithmetic expression, and makes its assignments."""
    used: list[Text] = []

    def evaluate(text: Text, reason: str = "") -> int:
        used.append(text)
        if reason := reason or text.unknown or text.missing:
            raise arithmetic.CannotEvaluate(reason)
        with shell.nested():
            return arithmetic.evaluate(text.string, read, write)

    def read(reference: str) -> int:
        name, subscript = split_subscript(reference)
        variable = get_variable(shell, name)
        if variable is UNDECLARED:  # a counter starts at 0, but a name in capitals is meant to be an input
            return evaluate(unset_marker(shell, name, missing=name.isupper()))
        return evaluate(get_item(shell, variable, subscript) or Text(), variable.unknown)

    def write(reference: str, value: int) -> None:
        name, subscript = split_subscript(reference)
        assign(shell, name, derived(str(value), *used), subscript)

    try:
        result = str(evaluate(expression))
    except arithmetic.CannotEvaluate as error:
        reason = str(error) or f"the arithmetic on {shell.where}, which fails"
        for name in arithmetic.assigned_names(expression.string):
            shell.state.invalidate(name, reason)
        return unknown(reason)
    return expression if result == expression.string else derived(result, *used)  # a number keeps its origin
