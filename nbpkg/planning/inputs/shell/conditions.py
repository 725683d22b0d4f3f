"""`[ … ]`, `test` and `[[ … ]]`."""

import operator
import re
from typing import TYPE_CHECKING

from nbpkg.planning.inputs.shell.state import Variable
from nbpkg.planning.inputs.shell.text import Outcome, Text, derived, doubt_in, known, opposite, plain
from nbpkg.planning.inputs.shell.variables import calculate, not_set, variable_named
from nbpkg.planning.inputs.shell.words import QUOTED, Part, as_pattern, as_text, parts_of

if TYPE_CHECKING:
    from nbpkg.planning.inputs.shell.shell import Shell

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}
_CLASSES = {"digit": "0-9", "alpha": "A-Za-z", "alnum": "A-Za-z0-9", "space": " \t\n"}
Operand = list[Part]


def both(one: Outcome, other: Outcome) -> Outcome:
    if one is False or other is False:
        return False
    return other if one is True else one


def matches(shell: "Shell", text: Text, pattern: Operand) -> Outcome:
    compiled = as_pattern(pattern)
    if plain(as_text(pattern)) == "*" and compiled and compiled.match(""):
        return True
    shell.assume(text, as_text(pattern))
    if compiled is None:
        return f"the pattern on {shell.where}, which is not understood"
    return doubt_in(text, as_text(pattern)) or bool(compiled.match(plain(text)))


def test(shell: "Shell", words: list[Text]) -> Outcome:
    """Returns the outcome of `test`. One that bash calls malformed fails, as it does there."""
    return doubt_in(*words) or outcome_of(shell, [parts_of(word, QUOTED) for word in words], double=False)


def outcome_of(shell: "Shell", operands: list[Operand], double: bool) -> Outcome:
    """Returns the outcome of what stands between single or `double` brackets."""
    signs = [
        "" if double and any(part.mode == QUOTED for part in each) else plain(as_text(each))
        for each in operands
    ]
    if len(operands) == 3 and signs[1] in _BINARY:
        return _binary(shell, as_text(operands[0]), signs[1], operands[2], double)
    if len(operands) == 2 and re.fullmatch(r"-[a-zA-Z]", signs[0]):
        return _unary(shell, signs[0], as_text(operands[1]))
    if len(operands) == 1:
        return _unary(shell, "-n", as_text(operands[0]))
    for connector in ("||", "&&") if double else ("-o", "-a"):
        depth = 0
        for index, sign in enumerate(signs):
            depth += (sign == "(") - (sign == ")")
            if sign == connector and not depth and 0 < index < len(signs) - 1:
                is_or, left = connector in ("||", "-o"), outcome_of(shell, operands[:index], double)
                if left is is_or:
                    return left
                right = outcome_of(shell, operands[index + 1 :], double)
                return opposite(both(opposite(left), opposite(right))) if is_or else both(left, right)
    if signs[:1] == ["!"] and (double or len(signs) != 3 or signs[1] not in _BINARY):
        return opposite(outcome_of(shell, operands[1:], double))
    if signs[:1] == ["("] and signs[-1] == ")":
        return outcome_of(shell, operands[1:-1], double)
    if len(operands) <= 2 and not double:  # as in `[ $UNSET = x ]`
        return False
    return f"the test on {shell.where}, which is not understood"


def _unary(shell: "Shell", sign: str, text: Text) -> Outcome:
    shell.assume(text)
    if sign in ("-n", "-z"):
        filled = any(piece.text and not piece.doubt for piece in text) or doubt_in(text) or False
        return filled if sign == "-n" else opposite(filled)
    if sign == "-v" and re.fullmatch(r"\w+", plain(text)):
        variable = variable_named(shell, plain(text))
        if variable is None:
            shell.assume(not_set(shell, plain(text), missing=False))
        return variable is not None and (variable.doubt or 0 in variable.items)
    if sign in ("-e", "-f", "-r") and shell.file_at_hand(text):
        return True
    return doubt_in(text) or f"the test on {shell.where}, which asks about the machine"


def _binary(shell: "Shell", left: Text, sign: str, operand: Operand, double: bool) -> Outcome:
    if sign in ("=", "==", "!="):
        same = matches(shell, left, operand)
        return opposite(same) if sign == "!=" else same
    right = as_text(operand)
    shell.assume(left, right)
    if sign in _NUMERIC and double:
        left, right = (
            calculate(shell, derived(plain(each), tuple(p for p in each if p.doubt)))
            for each in (left, right)
        )
    if doubt := doubt_in(left, right):
        if sign == "=~":
            shell.now.forget("BASH_REMATCH", doubt)
        return doubt
    if sign in _NUMERIC:
        are_numbers = all(re.fullmatch(r"\s*[-+]?\d{1,18}\s*", plain(each)) for each in (left, right))
        return are_numbers and _NUMERIC[sign](int(plain(left)), int(plain(right)))
    if sign == "=~" and double:
        return _search(shell, plain(left), operand)
    return f"the test on {shell.where}, which depends on the machine"


def _search(shell: "Shell", string: str, operand: Operand) -> Outcome:
    expression = "".join(re.escape(piece.text) if mode == QUOTED else piece.text for piece, mode in operand)
    for name, members in _CLASSES.items():
        expression = expression.replace(f"[:{name}:]", members)
    # Python reads other classes and escapes otherwise, and takes long over a repetition of repetitions.
    if (
        re.search(r"\[:|\\[A-Za-z0-9]|\)[*+{]|\(\?", expression)
        or len(string) > 200
        or len(re.findall(r"[*+]", expression)) > 4
    ):
        shell.now.forget("BASH_REMATCH", doubt := f"the regular expression on {shell.where}")
        return doubt
    try:
        found = re.search(expression, string)
    except re.error:
        return False
    groups = [found[0], *found.groups("")] if found else []
    shell.now.put("BASH_REMATCH", Variable.listing(list(map(known, groups))))
    return bool(found)
