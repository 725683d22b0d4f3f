"""`$x`, and all the forms of `${x…}`."""

import re
from typing import TYPE_CHECKING, NamedTuple

from nbpkg.planning.inputs.shell.arithmetic import assigned_names
from nbpkg.planning.inputs.shell.state import ARGUMENTS, Variable
from nbpkg.planning.inputs.shell.text import (
    Piece,
    Text,
    derived,
    doubt_in,
    is_name,
    joined,
    known,
    plain,
    unknown,
)
from nbpkg.planning.inputs.shell.variables import assign, calculate, key_of, not_set, variable_named
from nbpkg.planning.inputs.shell.words import (
    BREAK,
    EXPANDED,
    QUOTED,
    TYPED,
    Part,
    as_pattern,
    as_text,
    parts_of,
)

if TYPE_CHECKING:
    from nbpkg.planning.inputs.shell.shell import Shell

_HEAD = re.compile(r"([#!](?=[\w@*]))?([A-Za-z_][A-Za-z0-9_]*|\d+|[-@*#?$!])")
_OPERATOR = re.compile(r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|:")
_LONGEST_SEARCHED = 2000  # characters, in which a pattern is looked for


class _Found(NamedTuple):
    """What a parameter holds."""

    values: list[Text]  # none, if it is unset
    spread: str = ""  # "@" or "*", if it is all the items of an array
    doubt: str = ""  # why it is not known how many values there are
    outside: bool = False  # whether it is unset only if nothing outside the script sets it


def _look_up(shell: "Shell", name: str, subscript: Text | None = None) -> _Found:
    arguments = shell.now.get(ARGUMENTS) or Variable()
    if name == "?":
        status = shell.now.status
        return _Found([known("0") if status is True else unknown(status or f"$? on {shell.where}")])
    if name == "#":
        count = unknown(arguments.doubt) if arguments.doubt else known(str(len(arguments.items)))
        return _Found([count + (not_set(shell, "1", missing=False) if shell.lacks_arguments else ())])
    if name in ("@", "*"):
        return _Found(arguments.values, name, arguments.doubt, shell.lacks_arguments)
    if name.isdecimal() and int(name):
        if arguments.doubt and (doubt_in(*arguments.values[: int(name)]) or int(name) > len(arguments.items)):
            return _Found([unknown(arguments.doubt)], doubt=arguments.doubt)
        return _Found(arguments.values[int(name) - 1 : int(name)], outside=shell.lacks_arguments)
    variable = variable_named(shell, name)
    spread = plain(subscript) if subscript and plain(subscript) in ("@", "*") else ""
    if variable is None:
        return _Found([], spread, outside=True)
    if spread:
        return _Found(variable.values, spread, variable.doubt)
    key = key_of(shell, variable, subscript or known("0"))
    if key is None or (variable.doubt and variable.kind != "scalar"):
        doubt = variable.doubt or doubt_in(subscript or ()) or f"a subscript on {shell.where}"
        return _Found([unknown(doubt)], doubt=doubt)
    return _Found([variable.items[key]] if key in variable.items else [], doubt=variable.doubt)


def _parts(shell: "Shell", name: str, found: _Found, quoted: bool) -> list[Part]:
    mode = QUOTED if quoted else EXPANDED
    if not found.values:
        if "u" in shell.now.options and not found.spread:
            shell.stop(f"needs ${name}, which is not set")
        return parts_of(not_set(shell, name, missing=not found.spread) if found.outside else (), mode)
    if found.spread == "*" and quoted:
        return parts_of(joined(found.values, shell.separators[:1]), mode)
    parts: list[Part] = []
    for index, value in enumerate(found.values):
        if index:
            parts.append(Part(Piece(" "), BREAK))
        parts += parts_of(value or known(""), mode)
    return parts


def parameter(shell: "Shell", name: str, quoted: bool) -> list[Part]:
    return _parts(shell, name, _look_up(shell, name), quoted)


def braced(shell: "Shell", start: int, end: int, quoted: bool) -> list[Part]:
    """Returns the parts of the `${…}` whose inside lies between two offsets."""
    string, mode = shell.source.string, QUOTED if quoted else EXPANDED
    not_understood = parts_of(
        unknown(f"${{{string[start:end]:.30}}} on {shell.where}, which is not understood"), mode
    )
    if not (head := _HEAD.match(string, start, end)):
        return not_understood
    prefix, name, at, subscript = head[1], head[2], head.end(), None
    if string.startswith("[", at, end):
        closing = shell.source.closing(at, end)
        subscript, at = as_text(shell.operand(at + 1, closing)), closing + 1
    found = _look_up(shell, name, subscript)
    if prefix == "!":
        if not (pointed := _pointed_to(shell, name, found)):
            return not_understood
        name, found = pointed
    if prefix == "#":
        return parts_of(_length(shell, name, found), mode) if at == end else not_understood
    if at == end:
        return _parts(shell, name, found, quoted)
    if not (operator := _OPERATOR.match(string, at, end)):
        return not_understood
    if operator[0][-1] in "-=?+":
        return _or_else(shell, name, subscript, found, operator, end, quoted)
    if not found.values:
        return _parts(shell, name, found, quoted)
    changed = (
        _sliced(shell, name, found, operator.end(), end)
        if operator[0] == ":"
        else _edited(shell, found, operator, end)
    )
    return not_understood if changed is None else _parts(shell, name, found._replace(values=changed), quoted)


def _pointed_to(shell: "Shell", name: str, found: _Found) -> tuple[str, _Found] | None:
    """Returns what `${!x}` is about: an array's keys, or the variable that another names."""
    if found.spread and not found.doubt:
        return name, found._replace(
            values=[known(str(key)) for key in (shell.now.get(name) or Variable()).keys]
        )
    target = re.fullmatch(r"(\w+)(?:\[([@*]|\w+)\])?", plain(joined(found.values)))
    if not target or doubt_in(*found.values):
        return None
    shell.assume(*found.values)
    return target[1], _look_up(shell, target[1], known(target[2]) if target[2] else None)


def _length(shell: "Shell", name: str, found: _Found) -> Text:
    string = "".join(map(plain, found.values))
    if found.doubt or (not found.spread and not string.isascii()):
        return unknown(found.doubt or f"a length on {shell.where}, which depends on the locale")
    if not found.values and found.outside:
        return derived("0", not_set(shell, name, missing=False))
    return known(str(len(found.values))) if found.spread else derived(str(len(string)), *found.values)


def _or_else(
    shell: "Shell",
    name: str,
    subscript: Text | None,
    found: _Found,
    operator: re.Match[str],
    end: int,
    quoted: bool,
) -> list[Part]:
    """Returns the parts of `${x:-…}` and its like, which ask whether a parameter is set."""
    mode, sign = QUOTED if quoted else EXPANDED, operator[0][-1]
    surely_filled = any(piece.text and not piece.doubt for value in found.values for piece in value)
    if not surely_filled and (doubt := found.doubt or doubt_in(*found.values)):
        code = shell.source.string[operator.end() : end]
        changed = assigned_names(code) if "((" in code or "$[" in code else []
        for each in changed + re.findall(r"\$\{(\w+):?=", code) + ([name] if sign == "=" else []):
            shell.now.forget(each, doubt)
        return _parts(shell, name, found, quoted) if sign == "?" else parts_of(unknown(doubt), mode)
    is_set = surely_filled if operator[0][0] == ":" else bool(found.values)
    marks = [
        Part(piece._replace(missing=False), mode) for value in found.values for piece in value if piece.unset
    ]
    if not found.values and found.outside:
        marks = parts_of(not_set(shell, name, missing=False), mode)
    if is_set != (sign == "+"):
        return _parts(shell, name, found, quoted) if is_set else marks
    if sign == "?":
        shell.stop(f"needs ${name}, which is not set")
    operand = shell.operand(operator.end(), end, quoted)
    parts = [Part(piece, EXPANDED if typed == TYPED else typed) for piece, typed in operand] + marks
    if sign == "=" and is_name(name):
        assign(shell, name, as_text(parts), subscript)
    return parts


def _sliced(shell: "Shell", name: str, found: _Found, start: int, end: int) -> list[Text] | None:
    """Returns the values of `${x:offset:length}`."""
    bounds = as_text(shell.operand(start, end))
    numbers = [calculate(shell, derived(each, bounds)) for each in plain(bounds).split(":")]
    if len(numbers) > 2 or found.doubt or doubt_in(*numbers):
        return None
    shell.assume(*numbers)
    whole = [known("bash"), *found.values] if name in ("@", "*") else found.values
    size = len(whole) if found.spread else len(plain(whole[0]))
    offset, length = [*(int(plain(each)) for each in numbers), size][:2]
    first = offset if offset >= 0 else size + offset
    chosen = slice(first, first + length if length >= 0 else size + length) if first >= 0 else slice(0)
    return whole[chosen] if found.spread else [derived(plain(whole[0])[chosen], whole[0])]


def _edited(shell: "Shell", found: _Found, operator: re.Match[str], end: int) -> list[Text] | None:
    """Returns the values with a pattern trimmed or replaced, or with their letters in another case."""
    sign, pattern_end, replacement = operator[0], end, known("")
    if sign[0] in "^,":
        change = str.upper if sign[0] == "^" else str.lower
        count = None if len(sign) == 2 else 1
        strings = [
            change(plain(each)[:count]) + plain(each)[count or len(plain(each)) :] for each in found.values
        ]
        simple = operator.end() == end and "".join(strings).isascii()
        return list(map(derived, strings, found.values)) if simple else None
    if sign[0] == "/":
        before_slash = re.compile(r"""(?:\\.|"[^"]*"|'[^']*'|\$\{[^}]*\}|[^/])*""").match(
            shell.source.string, operator.end(), end
        )
        pattern_end = before_slash.end() if before_slash else end
        replacement = as_text(shell.operand(min(pattern_end + 1, end), end))
    parts = shell.operand(operator.end(), pattern_end)
    pattern = as_pattern(parts)
    if pattern is None or "&" in plain(replacement):
        return None
    literal = None if re.search(r"[*?[]", plain(as_text(parts))) else plain(as_text(parts))
    results = []
    for value in found.values:
        string = plain(value)
        if literal and sign in ("/", "//"):
            string = string.replace(literal, plain(replacement), -1 if sign == "//" else 1)
        elif len(string) > _LONGEST_SEARCHED // (10 if sign in ("/", "//") else 1):
            return None
        else:
            shell.charge(len(string) * (len(string) if sign in ("/", "//") else 1) // 10)
            string = _without_match(string, pattern, sign, plain(replacement))
        results.append(derived(string, value, as_text(parts), replacement))
    return results


def _without_match(string: str, pattern: re.Pattern[str], sign: str, replacement: str) -> str:
    shortest_first = range(len(string) + 1)
    if sign in ("/", "//"):
        for start in range(len(string)):
            for stop in range(len(string), start, -1):
                if pattern.match(string[start:stop]):
                    rest = (
                        _without_match(string[stop:], pattern, sign, replacement)
                        if sign == "//"
                        else string[stop:]
                    )
                    return string[:start] + replacement + rest
        return string
    for count in shortest_first if sign in ("#", "%") else reversed(shortest_first):
        if sign[-1] == "#" and pattern.match(string[:count]):
            return replacement + string[count:]
        if sign[-1] == "%" and pattern.match(string[len(string) - count :]):
            return string[: len(string) - count] + replacement
    return string
