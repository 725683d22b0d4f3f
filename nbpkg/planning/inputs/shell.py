"""The commands of a shell script, with their words expanded. Nothing is run, and the environment is not read."""

import ast
import operator
import re
from collections.abc import Iterator
from typing import Any

from nbpkg.errors import Error

UNKNOWN = "\0"  # taints a word that only running the script would tell
_SPLIT = "\1"  # where a word falls apart
_MAX_CHARACTERS = 2**20
_CLOSERS = {"(": ")", "{": "}", '"': '"', "'": "'", "`": "`"}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_HEREDOC = re.compile(r"(?<!<)<<-?\s*['\"]?([A-Za-z_]\w*)['\"]?(.*)\n(?:.*\n)*?\s*\1$", re.MULTILINE)
_SUBSTITUTION = re.compile(r"`|\$([({]|[A-Za-z_]\w*|[\d@*#?])")
_ARITHMETIC = re.compile(r"\$\(\((.*)\)\)|(?:\$\(|`)\s*expr (.*)[)`]", re.DOTALL)
_VARIABLE = re.compile(r"\$\{?(#?)(\w+|[@*])(?:\[(.+?)\])?(?::?([-=+])(.*?))?\}?", re.DOTALL)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: pow,
    ast.LShift: operator.lshift,
}
_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _end(text: str, start: int) -> int:
    """Returns the index just past the quotation, the brackets or the escape that opens at `start`."""
    opener, at = text[start], start + 1
    if opener == "\\":
        return start + 2
    while at < len(text) and text[at] != _CLOSERS[opener]:
        nested = text[at] in "\\`" or (text[at] in "({" and text[at - 1] == "$")
        if opener in "({" and text[at] == "#" and text[at - 1].isspace():
            line_end = text.find("\n", at)
            at = len(text) if line_end == -1 else line_end
        elif opener != "'" and (nested or (opener in "({" and text[at] in "\"'(")):
            at = _end(text, at)
        else:
            at += 1
    if at >= len(text):
        line = text.count("\n", 0, start) + 1
        raise Error(f"The {opener} on line {line} is never closed.")
    return at + 1


def _statements(text: str) -> Iterator[list[str]]:
    """Yields each statement as its words, still quoted. One that follows `&&` or `||` starts with that."""
    words: list[str] = []
    word, at = "", 0
    text += "\n"
    while at < len(text):
        char, stop = text[at], at + 1
        if text.startswith("\\\n", at):
            stop = at + 2
        elif char == "#" and not word:
            stop = text.index("\n", at)
        elif (
            char in "\\'\"`"
            or (char == "(" and word[-1:] in ("$", "="))
            or (char == "{" and word.endswith("$"))
        ):
            stop = _end(text, at)
            word += text[at:stop]
        elif char.isspace() or (char in ";|&" and not word.endswith(">")):
            if word:
                words.append(word)
            word = ""
            brackets = {"[[", "]]"}.intersection(words)
            inside_test = len(brackets) == 1
            if char in "\n;|&" and not inside_test:
                yield words
                words = []
                if text.startswith(("&&", "||"), at):
                    stop = at + 2
                    words.append(text[at:stop])
            elif char in "|&":
                words.append(char)
        else:
            word += char
        at = stop


def _tainted(old: list[str], new: list[str]) -> list[str]:
    """Returns a variable's new values, with each word that was not there before marked as UNKNOWN."""
    same_values = len(old) if new[: len(old)] == old else 0
    same_characters = len(old[0]) if len(old) == 1 and new[0].startswith(f"{old[0]} ") else 0
    return new[:same_values] + [
        value[:same_characters] + re.sub(r"\S+", rf"\g<0>{UNKNOWN}", value[same_characters:])
        for value in new[same_values:]
    ]


class _Shell:
    """The variables of a script so far. Each is a list, as an array is."""

    def __init__(self) -> None:
        self.variables: dict[str, list[str]] = {}

    def words(self, raw: str) -> list[str]:
        return [word for word in self.expand(raw, split=True).split(_SPLIT) if word]

    def expand(self, raw: str, split: bool = False, quoted: bool = False) -> str:
        result, at = "", 0
        while at < len(raw):
            char, stop = raw[at], at + 1
            if char == "\\":
                escaped, stop = raw[at + 1 : at + 2], at + 2
                if escaped != "\n":
                    keeps_backslash = quoted and escaped not in '$`"\\'
                    result += char + escaped if keeps_backslash else escaped
            elif char in "\"'" and not quoted:
                stop = _end(raw, at)
                inside = raw[at + 1 : stop - 1]
                result += inside if char == "'" else self.expand(inside, split, quoted=True)
            elif found := _SUBSTITUTION.match(raw, at):
                stop = _end(raw, found.end() - 1) if found[0][-1] in "`({" else found.end()
                separator = _SPLIT if split else " "
                value = separator.join(self._values(raw[at:stop]))
                result += re.sub(r"\s+", _SPLIT, value) if split and not quoted else value
            else:
                result += char
            if len(result) > _MAX_CHARACTERS:
                raise Error("A variable grows past the limit of 1 MiB.")
            at = stop
        return result

    def _values(self, text: str) -> list[str]:
        """Returns what a substitution stands for: one value, or those of an array."""
        if found := _ARITHMETIC.fullmatch(text):
            return [self.arithmetic(found[1] or found[2] or "")]
        found = _VARIABLE.fullmatch(text)
        if not found:
            return [UNKNOWN]
        wants_length, name, index, sign, alternative = found.groups()
        values = self.variables.get(name, [])
        if index not in ("@", "*"):
            position = self.arithmetic(index or "0")
            values = values[int(position) : int(position) + 1] if position.isdecimal() else [UNKNOWN]
        is_set = any(values)
        if (sign == "+" and is_set) or (sign in ("-", "=") and not is_set):
            values = [self.expand(alternative)]
            if sign == "=":
                self.variables[name] = values
        if wants_length:
            length = len(values) if index else len("".join(values))
            return [str(length)]
        return values

    def arithmetic(self, text: str) -> str:
        """Returns the value of an integer expression, or UNKNOWN."""

        def value(node: Any) -> int:
            match node:
                case ast.Constant(int(number)):
                    return number
                case ast.Name(name):
                    return int(self.variables.get(name, ["0"])[0])
                case ast.UnaryOp(ast.USub(), operand):
                    return -value(operand)
                case ast.BinOp(left, sign, right):
                    a, b = value(left), value(right)
                    if abs(a) < 2**63 and (abs(b) < 64 or not isinstance(sign, ast.Pow | ast.LShift)):
                        return int(_OPERATORS[type(sign)](a, b))
            raise ValueError

        try:
            return str(value(ast.parse(" ".join(self.expand(text).split()), mode="eval").body))
        except (ValueError, SyntaxError, LookupError, ZeroDivisionError):
            return UNKNOWN

    def assign(self, word: str, certain: bool, arithmetic: bool) -> None:
        name, plus, raw = _ASSIGNMENT.findall(word)[0]
        old = self.variables.get(name, [])
        kept = old if plus else []
        if raw.startswith("("):
            items = [item for line in _statements(raw[1:-1]) for item in line]
            new = kept + [value for item in items for value in self.words(item)]
        else:
            value = self.arithmetic(raw) if arithmetic else self.expand(raw)
            new = [kept[0] + value] if kept else [value]
        if not certain and new != old:
            new = _tainted(old, new)
        if sum(map(len, new)) > _MAX_CHARACTERS:
            raise Error("A variable grows past the limit of 1 MiB.")
        self.variables[name] = new

    def test(self, words: list[str]) -> bool | None:
        """Returns the outcome of a plain comparison of known values, and None for any other command."""
        if words[:1] not in (["["], ["[["]):
            return None
        given = [self.expand(word) for word in words]
        if UNKNOWN in "".join(given):
            return None
        match given[1:-1]:
            case [left, "=" | "==", right] if "*" not in right:
                return left == right
            case [left, "!=", right] if "*" not in right:
                return left != right
            case ["-z", text]:
                return text == ""
            case ["-n", text]:
                return text != ""
            case [left, sign, right] if sign in _TESTS:
                if re.fullmatch(r"(-?\d+)? -?\d+", f"{left} {right}"):
                    return _TESTS[sign](int(left or 0), int(right))
        return None


def _negated(outcome: bool | None) -> bool | None:
    return None if outcome is None else not outcome


def _follow_keywords(shell: _Shell, words: list[str], branches: list[list[bool | None]]) -> list[str]:
    """Opens and closes `branches` as a statement's first keywords say, and returns the command that follows."""
    while words and words[0] in ("if", "elif", "else", "then", "do", "fi", "done", "esac", "{"):
        keyword, *words = words
        if keyword == "if":
            branches.append([])
        if not branches:
            continue
        if keyword in ("if", "elif"):
            branches[-1].append(shell.test(words))
            return []
        if keyword == "else":
            branches[-1].append(True)
        elif keyword in ("fi", "done", "esac"):
            branches.pop()
    return words


def commands(script: str, variables: dict[str, list[str]] | None = None) -> Iterator[list[str]]:
    """Yields the expanded words of each command that the script runs, or may run."""
    shell = _Shell()
    if variables is not None:
        shell.variables = variables
    # For each open construct, the outcome of each of its conditions so far. None is an unknown outcome.
    branches: list[list[bool | None]] = []
    last_outcome: bool | None = None
    in_condition = False
    script = re.sub(r"\\[ \t]+\n", "\\\\\n", script)  # spaces after a backslash are forgiven
    for words in _statements(_HEREDOC.sub(r"\2", script)):
        conditions: list[bool | None] = []  # the statement runs if all of them hold
        if words[:1] in (["&&"], ["||"]):
            connector = words.pop(0)
            conditions.append(last_outcome if connector == "&&" else _negated(last_outcome))
            if in_condition:  # a compound one is not worked out
                branches[-1][-1] = None
        in_condition = words[:1] == ["if"] or (words[:1] == ["elif"] and bool(branches))
        words = _follow_keywords(shell, words, branches)
        if words[:1] in (["for"], ["while"], ["until"], ["case"]):
            branches.append([None])
            if words[0] == "for" and len(words) > 1:
                shell.variables[words[1]] = [UNKNOWN]
            continue
        for *earlier, current in branches:
            conditions += [current, *map(_negated, earlier)]
        last_outcome = shell.test(words)
        if False in conditions or not words:
            continue
        is_declaration = words[0] in ("export", "local", "readonly", "declare", "let")
        is_case_label = words[0].endswith(")") and "=" not in words[0]
        assignments = [word for word in words if _ASSIGNMENT.fullmatch(word)]
        if is_declaration or is_case_label or assignments == words:
            for word in assignments:
                shell.assign(word, certain=None not in conditions, arithmetic=words[0] == "let")
        else:
            yield [word for raw in words for word in shell.words(raw)]
