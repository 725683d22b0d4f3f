"""Expand quotes, variables, the `${…}` forms, arithmetic and command substitutions."""

import re
from functools import partial
from typing import NamedTuple

from nbpkg.planning.inputs.shell.shell import Shell
from nbpkg.planning.inputs.shell.state import ARGUMENTS, UNDECLARED, Status, Variable
from nbpkg.planning.inputs.shell.syntax import Node
from nbpkg.planning.inputs.shell.text import (
    BLANKS,
    BREAK,
    EXPANDED,
    LITERAL,
    QUOTED,
    Piece,
    Text,
    derived,
    glob_pattern,
    join,
    known,
    split_words,
    unknown,
    why_unknown,
)
from nbpkg.planning.inputs.shell.variables import (
    NAME,
    assign,
    calculate,
    get_item,
    get_variable,
    unset_marker,
)

# The contexts of expansion. Each is the pattern of the characters that are not special in it.
WORDS = re.compile(r"""[^\\$`"' \t\n<>]+""")  # a command
OPERAND = re.compile(r"""[^\\$`"']+""")  # one word, as after `x=` or `${x:-`
STRING = re.compile(r"""[^\\$`"]+""")  # between double quotes
HEREDOC = re.compile(r"[^\\$`]+")

_SIMPLE = re.compile(rf"\$({NAME.pattern}|[-0-9@*#?$!])")
_HEAD = re.compile(rf"([#!](?=[\w@*]))?({NAME.pattern}|\d+|[-@*#?$!])")
_OPERATOR = re.compile(r":?[-=?+]|##?|%%?|/[/#%]?|\^\^?|,,?|:")
_BEFORE_SLASH = re.compile(r"""(?:\\.|"[^"]*"|'[^']*'|\$\{[^}]*\}|[^/])*""")
_HOME = re.compile(r"~(/|\s|$)")
_ANSI_STRING = re.compile(r"\$'((?:\\.|[^'\\])*)'", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}
_MAX_SEARCHED = 2000  # characters, in which a pattern is looked for


def expand(shell: Shell, start: int, end: int, context: re.Pattern[str] = OPERAND) -> Text:
    """Expands the current source between two offsets. The pieces of the result say how they were quoted."""
    with shell.nested():
        text, _ = _scan(shell, start, end, context)
    shell.charge(len(text.pieces) + len(text.string) // 8)
    return text


def expand_words(shell: Shell, start: int, end: int) -> list[Text]:
    words = split_words(expand(shell, start, end, WORDS), shell.ifs, shell.where)
    shell.charge(len(words))
    return words


def _scan(
    shell: Shell, at: int, end: int, context: re.Pattern[str], until_quote: bool = False
) -> tuple[Text, int]:
    code, string, quoted = shell.source.text, shell.source.string, context in (STRING, HEREDOC)
    pieces: list[Piece] = []
    while at < end:
        character, starts_word = string[at], not pieces or pieces[-1].quoting == BREAK
        if context is WORDS and character == "#" and starts_word:
            at = string.index("\n", at)
        elif context is WORDS and character in BLANKS:
            pieces += [] if starts_word else [Piece(character, quoting=BREAK)]
            at += 1
        elif not quoted and starts_word and _HOME.match(string, at, end):
            pieces += unknown(f"the home folder on {shell.source.where(at)}")
            at += 1
        elif run := context.match(string, at, end):
            pieces += code[at : run.end()].with_quoting(QUOTED if quoted else LITERAL)
            at = run.end()
        elif character == "\\":
            is_escape = not quoted or not context.match(string[at + 1])
            if string[at + 1] != "\n":
                pieces += code[at + is_escape : at + 2].with_quoting(QUOTED)
            at += 2
        elif character == '"' and until_quote:
            return Text(pieces), at + 1
        elif character == '"' or (string.startswith('$"', at) and not quoted):
            opening = string.index('"', at) + 1
            inside, at = _scan(shell, opening, end, STRING, until_quote=True)
            is_list = re.fullmatch(r'\$(@|\{!?(@|\w+\[@\])(:[^-=?+].*)?\})"', string[opening:at])
            pieces += inside if is_list else [Piece(""), *inside]  # "" is a word, but "$@" may be none
        elif character == "'" and (closing := string.find("'", at + 1, end)) > 0:
            pieces += [Piece(""), *code[at + 1 : closing].with_quoting(QUOTED)]
            at = closing + 1
        else:
            text, at = _dollar(shell, at, end, QUOTED if quoted else EXPANDED)
            pieces += text
    if until_quote:
        raise shell.error("has a quote that is not understood")
    return Text(pieces), at


def _dollar(shell: Shell, at: int, end: int, quoting: str) -> tuple[Text, int]:
    """Expands the `$` form or the substitution at an offset. Also returns where it ends."""
    source, string = shell.source, shell.source.string
    if found := _SIMPLE.match(string, at, end):
        return _value(shell, _look_up(shell, found[1]), quoting), found.end()
    if string.startswith("${", at):
        closing = source.closing(at + 1, end)
        reason = f"${{{string[at + 2 : closing]:.30}}} on {shell.where}, which is not supported"
        return _braced(shell, at + 2, closing, quoting) or unknown(reason), closing + 1
    if string.startswith(("$((", "$["), at):
        closing, brackets = source.closing(at + 1, end), 1 if string[at + 1] == "[" else 2
        if source.closing(at + brackets, end) == closing + 1 - brackets:  # unlike in `$((a); b)`
            expression = expand(shell, at + 1 + brackets, closing + 1 - brackets, STRING)
            return calculate(shell, expression).with_quoting(quoting), closing + 1
    if string.startswith("``", at):  # which held only a comment
        return Text(), at + 2
    if quoting != QUOTED and (found := _ANSI_STRING.match(string, at, end)):
        if set(re.findall(r"\\(.)", found[1])) - _ESCAPES.keys():
            return unknown(f"an escape on {source.where(at)}"), found.end()
        return known(re.sub(r"\\(.)", lambda escape: _ESCAPES[escape[1]], found[1])), found.end()
    node = source.substitutions.get(at)
    # The grammar takes `a``b` for one substitution.
    if node and not (string[at] == "`" and "`" in string[at + 1 : node.end_byte - 1]):
        return _output_of(shell, node).with_quoting(quoting), node.end_byte
    if string.startswith(("$(", "`"), at):  # one that the grammar missed
        closing = string.index("`", at + 1) if string[at] == "`" else source.closing(at + 1, end)
        return unknown(f"the output of a command on {source.where(at)}"), closing + 1
    return source.text[at : at + 1].with_quoting(QUOTED if quoting == QUOTED else LITERAL), at + 1


def _output_of(shell: Shell, node: Node) -> Text:
    """Returns what a substitution prints, without trailing newlines."""
    if node.type == "process_substitution" or node.child_by_field_name("redirect"):
        return unknown(f"the file that is read on {shell.where}")
    with shell.using(stdout=[], at=shell.at, in_condition=True):
        shell.substitution_status = shell.subshell(partial(shell.execute, node.children))
        text = Text(shell.stdout)
    return text[: len(text.string.rstrip("\n"))]


class _Parameter(NamedTuple):
    name: str
    values: list[Text]  # none, if it is unset
    subscript: Text | None = None
    all_items: str = ""  # "@" or "*", if it is a whole array
    unknown: str = ""  # why the number of values is unknown
    undeclared: bool = False  # whether it is unset only if nothing outside the script sets it


def _look_up(shell: Shell, name: str, subscript: Text | None = None) -> _Parameter:
    arguments, status = shell.state[ARGUMENTS], shell.state.status
    if name == "?":
        return _Parameter(name, [known("0") if status is True else unknown(status or f"$? on {shell.where}")])
    if name == "#":
        return _Parameter(name, [_length(shell, _look_up(shell, "@")._replace(name="1"))])
    if name in ("@", "*"):
        return _Parameter(name, arguments.values, None, name, arguments.unknown, shell.lacks_arguments)
    if name.isdecimal() and (position := int(name)):
        values = arguments.values[:position]
        if arguments.unknown and (why_unknown(*values) or len(values) < position):
            return _Parameter(name, [unknown(arguments.unknown)], unknown=arguments.unknown)
        return _Parameter(name, values[position - 1 :], undeclared=shell.lacks_arguments)
    variable = get_variable(shell, name)
    all_items = subscript.string if subscript and subscript.string in ("@", "*") else ""
    if all_items or variable is UNDECLARED:
        values = _ordered(shell, variable, variable.values)
    else:
        values = [item] if (item := get_item(shell, variable, subscript)) else []
    return _Parameter(name, values, subscript, all_items, variable.unknown, variable is UNDECLARED)


def _ordered(shell: Shell, variable: Variable, texts: list[Text]) -> list[Text]:
    """Returns a variable's keys or values. An associative array's are unknown: bash lists them in hash order."""
    if variable.kind == "map" and len(texts) > 1:
        return [unknown(f"the order of the associative array's items on {shell.where}")] * len(texts)
    return texts


def _value(shell: Shell, parameter: _Parameter, quoting: str) -> Text:
    if not parameter.values:
        if "u" in shell.state.options and not parameter.all_items:
            shell.jump("exit", False, why=f"needs ${parameter.name}, which is not set,")
        marker = unset_marker(shell, parameter.name, missing=not parameter.all_items)
        return marker if parameter.undeclared else Text()
    values = [(each if each.pieces else known("")).with_quoting(quoting) for each in parameter.values]
    if parameter.all_items == "*" and quoting == QUOTED:
        return join(values, shell.ifs[:1])
    return join(values, quoting=BREAK)


def _braced(shell: Shell, start: int, end: int, quoting: str) -> Text | None:
    """Expands the `${…}` whose inside is between two offsets. Returns None if its form is not supported."""
    string = shell.source.string
    if not (head := _HEAD.match(string, start, end)):
        return None
    prefix, at, subscript = head[1], head.end(), None
    if string.startswith("[", at, end):
        closing = shell.source.closing(at, end)
        subscript, at = expand(shell, at + 1, closing), closing + 1
    found = _look_up(shell, head[2], subscript)
    if prefix == "#":
        return _length(shell, found).with_quoting(quoting) if at == end else None
    if not (parameter := _indirect(shell, found) if prefix == "!" else found):
        return None
    if at == end:
        return _value(shell, parameter, quoting)
    if not (operator := _OPERATOR.match(string, at, end)):
        return None
    if operator[0][-1] in "-=?+":
        return _default(shell, parameter, operator[0], operator.end(), end, quoting)
    edit = _slice if operator[0] == ":" else _edit
    values = edit(shell, parameter, operator[0], operator.end(), end) if parameter.values else []
    return None if values is None else _value(shell, parameter._replace(values=values), quoting)


def _indirect(shell: Shell, parameter: _Parameter) -> _Parameter | None:
    """Looks up `${!x}`, the variable that another names, or `${!x[@]}`, an array's keys."""
    if parameter.all_items and not parameter.unknown:
        variable = shell.state[parameter.name]
        keys = [known(str(key)) for key in sorted(variable.items)]
        return parameter._replace(values=_ordered(shell, variable, keys))
    reference = join(parameter.values)
    if reference.unknown or not (found := re.fullmatch(r"(\w+)(?:\[([@*]|\w+)\])?", reference.string)):
        return None
    shell.assume(reference)
    return _look_up(shell, found[1], known(found[2]) if found[2] else None)


def _length(shell: Shell, parameter: _Parameter) -> Text:
    """Expands `${#x}` or `${#x[@]}`."""
    text = join(parameter.values)
    if parameter.unknown or not (parameter.all_items or text.string.isascii()):
        return unknown(parameter.unknown or f"a length on {shell.where}, which depends on the locale")
    if parameter.undeclared and not parameter.values:
        return derived("0", unset_marker(shell, parameter.name))
    return known(str(len(parameter.values))) if parameter.all_items else derived(str(len(text.string)), text)


def _default(shell: Shell, parameter: _Parameter, operator: str, start: int, end: int, quoting: str) -> Text:
    """Expands `${x:-…}`, `${x:=…}`, `${x:?…}` or `${x:+…}`, with or without the colon."""
    sign, value, status = operator[-1], join(parameter.values, ""), shell.state.status
    markers = [piece._replace(missing=False) for piece in value if piece.unset]
    if parameter.undeclared and not parameter.values:
        markers = list(unset_marker(shell, parameter.name))
    result: list[Piece] = []

    def use_operand() -> Status:
        operand = expand(shell, start, end, STRING if quoting == QUOTED else OPERAND)
        for piece in operand:
            result.append(piece._replace(quoting=EXPANDED) if piece.quoting == LITERAL else piece)
        result.extend(markers)
        if sign == "=" and NAME.fullmatch(parameter.name):
            assign(shell, parameter.name, Text(result), parameter.subscript)
        return status

    if not value.is_nonempty and (reason := parameter.unknown or value.unknown):
        if sign == "?":
            return _value(shell, parameter, quoting)
        shell.branch(reason, use_operand, lambda: status)  # for the assignments that it may make
        return unknown(reason)
    is_set = value.is_nonempty if operator[0] == ":" else bool(parameter.values)
    if is_set != (sign == "+"):
        return _value(shell, parameter, quoting) if is_set else Text(markers)
    if sign == "?":
        shell.jump("exit", False, why=f"needs ${parameter.name}, which is not set,")
    use_operand()
    return Text(result)


def _slice(shell: Shell, parameter: _Parameter, _: str, start: int, end: int) -> list[Text] | None:
    """Returns the values of `${x:offset:length}`."""
    bounds = expand(shell, start, end)
    numbers = [calculate(shell, derived(each, bounds)) for each in bounds.string.split(":")]
    if len(numbers) > 2 or parameter.unknown or why_unknown(*numbers):
        return None
    shell.assume(*numbers)
    values = [shell.state["0"].value, *parameter.values] if parameter.name in ("@", "*") else parameter.values
    size = len(values) if parameter.all_items else len(values[0].string)
    offset, length = [*(int(each.string) for each in numbers), size][:2]
    first = offset if offset >= 0 else size + offset
    span = slice(first, first + length if length >= 0 else size + length) if first >= 0 else slice(0)
    return values[span] if parameter.all_items else [derived(values[0].string[span], values[0])]


def _edit(shell: Shell, parameter: _Parameter, operator: str, start: int, end: int) -> list[Text] | None:
    """Returns the values with their case changed, or with a pattern removed or replaced."""
    strings = [each.string for each in parameter.values]
    if operator[0] in "^,":
        change = str.upper if operator[0] == "^" else str.lower
        strings = [change(each) if operator[1:] else change(each[:1]) + each[1:] for each in strings]
        is_supported = start == end and "".join(strings).isascii()
        return list(map(derived, strings, parameter.values)) if is_supported else None
    found = _BEFORE_SLASH.match(shell.source.string, start, end)
    middle = found.end() if found and operator[0] == "/" else end
    old, new = expand(shell, start, middle), expand(shell, middle + 1, end)
    pattern, anywhere = glob_pattern(old), operator in ("/", "//")
    if pattern is None or "&" in new.string:
        return None
    if anywhere and old.string and not re.search(r"[*?[]", old.string):
        strings = [each.replace(old.string, new.string, -1 if operator == "//" else 1) for each in strings]
    elif max(map(len, strings)) > (_MAX_SEARCHED // 10 if anywhere else _MAX_SEARCHED):
        return None
    else:
        shell.charge(sum(len(each) ** (2 if anywhere else 1) for each in strings) // 10)
        strings = [_replace_match(each, pattern, operator, new.string) for each in strings]
    return [derived(each, value, old, new) for each, value in zip(strings, parameter.values, strict=True)]


def _replace_match(string: str, pattern: re.Pattern[str], operator: str, new: str) -> str:
    size = len(string)
    if operator in ("/", "//"):
        spans = ((start, stop) for start in range(size) for stop in range(size, start, -1))
    else:
        shortest_first = operator in ("#", "%")
        lengths = range(size + 1) if shortest_first else range(size, -1, -1)
        spans = ((0, length) if operator[-1] == "#" else (size - length, size) for length in lengths)
    for start, stop in spans:
        if pattern.match(string[start:stop]):
            rest = string[stop:]
            if operator == "//":
                rest = _replace_match(rest, pattern, operator, new)
            return string[:start] + new + rest
    return string
