"""Reading and assigning variables, and the arithmetic that does both."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING

from nbpkg.planning.inputs.shell import arithmetic
from nbpkg.planning.inputs.shell.state import Key, Variable
from nbpkg.planning.inputs.shell.text import (
    Piece,
    Text,
    derived,
    doubt_in,
    known,
    missing_in,
    plain,
    unknown,
    within_limit,
)

if TYPE_CHECKING:
    from nbpkg.planning.inputs.shell.shell import Shell

# bash or a login sets these, whatever else the environment has.
_ALWAYS_SET = re.compile(
    r"HOME|PATH|USER|LOGNAME|SHELL|HOSTNAME|OLDPWD|S?RANDOM|SECONDS|LINENO|FUNCNAME|PIPESTATUS|E?UID|PPID|SHLVL"
    r"|OSTYPE|MACHTYPE|HOSTTYPE|EPOCH\w+|BASH\w*|[-$!_]"
)


def variable_named(shell: "Shell", name: str) -> Variable | None:
    variable = shell.now.get(name)
    if variable is None and _ALWAYS_SET.fullmatch(name):
        return Variable().forgotten(f"${name} on {shell.where}, which is the machine's")
    return variable


def not_set(shell: "Shell", name: str, missing: bool) -> Text:
    """Returns the mark of taking a variable to be unset, when the environment might set it."""
    return (Piece("", unset=f"${name} on {shell.where}", missing=missing),)


def key_of(shell: "Shell", variable: Variable, subscript: Text) -> Key | None:
    """Returns the key that a subscript names, or None if that is not known."""
    if variable.kind != "map":
        subscript = calculate(shell, subscript)
    if doubt_in(subscript):
        return None
    shell.assume(subscript)
    if variable.kind == "map":
        return plain(subscript)
    index = int(plain(subscript))
    return index if index >= 0 else index + max(map(int, variable.items), default=-1) + 1


def assign(
    shell: "Shell", name: str, value: Text, subscript: Text | None = None, append: bool = False
) -> None:
    """Sets a scalar, or one item of an array or a map."""
    variable = variable_named(shell, name) if append or subscript is not None else shell.now.get(name)
    variable = variable or Variable()
    if variable.readonly:
        raise shell.refusal(f"assigns to {name}, which is read-only")
    key = key_of(shell, variable, known("0") if subscript is None else subscript)
    if key is None or (variable.doubt and subscript is not None):
        shell.now.forget(name, variable.doubt or doubt_in(subscript or ()) or f"a subscript on {shell.where}")
        return
    old = variable.items.get(key, ()) if append else ()
    if variable.integer:
        value = calculate(shell, (*old, Piece("+("), *value, Piece(")")) if old else value)
    else:
        value = within_limit(old + value)
    shell.charge(len(value) + len(variable.items))
    kind = "array" if subscript is not None and variable.kind == "scalar" else variable.kind
    exported = variable.exported or "a" in shell.now.options
    doubt = variable.doubt if kind != "scalar" or append else ""
    shell.now.put(
        name,
        replace(variable, items={**variable.items, key: value}, kind=kind, exported=exported, doubt=doubt),
    )


def calculate(shell: "Shell", expression: Text) -> Text:
    """Returns the value of an arithmetic expression, and makes its assignments."""
    used = [expression]

    def split(name: str) -> tuple[str, Text | None]:
        base, bracket, subscript = name.partition("[")
        return base, known(subscript[:-1]) if bracket else None

    def read(name: str) -> int:
        base, subscript = split(name)
        variable = variable_named(shell, base)
        if variable is None:  # a counter starts at 0, but a name in capitals is meant to come from outside
            used.append(not_set(shell, base, missing=base.isupper()))
            variable = Variable()
        key = key_of(shell, variable, subscript or known("0")) if subscript or variable.kind == "map" else 0
        used.append(
            variable.items.get(key, ()) if key is not None else unknown(f"a subscript on {shell.where}")
        )
        if doubt := variable.doubt or doubt_in(*used[-2:]) or missing_in(*used[-2:]):
            raise arithmetic.NotKnown(doubt)
        with shell.deeper():
            return arithmetic.value_of(plain(used[-1]), read, write)

    def write(name: str, value: int) -> None:
        base, subscript = split(name)
        assign(shell, base, derived(str(value), *used), subscript)

    try:
        if doubt := doubt_in(expression) or missing_in(expression):
            raise arithmetic.NotKnown(doubt)
        if re.fullmatch(r"0|[1-9]\d{0,17}", plain(expression)):
            return expression
        return derived(str(arithmetic.value_of(plain(expression), read, write)), *used)
    except arithmetic.NotKnown as error:
        doubt = str(error) or f"the arithmetic on {shell.where}, which fails"
        for name in arithmetic.assigned_names(plain(expression)):
            shell.now.forget(name, doubt)
        return unknown(doubt)
