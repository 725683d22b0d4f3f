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
_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`"}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_HEREDOC = re.compile(r"(?<!<)<<-?\s*['\"]?([A-Za-z_]\w*)['\"]?(.*)\n(?:.*\n)*?\s*\1$", re.MULTILINE)
_OPERATORS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.floordiv, ast.Mod: operator.mod, ast.Pow: pow, ast.LShift: operator.lshift}
_TESTS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _end(text: str, start: int) -> int:
    """Just past the quotation, the brackets or the escape that opens at `start`."""
    opener, at = text[start], start + 1
    if opener == "\\":
        return start + 2
    while at < len(text) and text[at] != _CLOSERS.get(opener, "'"):
        nested = text[at] in "\\`" or (text[at] in "({" and text[at - 1] == "$")
        if opener in "({" and text[at] == "#" and text[at - 1].isspace():
            at = text.find("\n", at) % (len(text) + 1)
        elif opener != "'" and (nested or (opener in "({" and text[at] in "\"'(")):
            at = _end(text, at)
        else:
            at += 1
    if at >= len(text):
        raise Error(f"The {opener} on line {text.count(chr(10), 0, start) + 1} is never closed.")
    return at + 1


def _statements(text: str) -> Iterator[list[str]]:
    """Each as its words, still quoted. One that follows `&&` or `||` starts with that."""
    words, word, at = list[str](), "", 0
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
            word += text[at : (stop := _end(text, at))]
        elif char.isspace() or (char in ";|&" and not word.endswith(">")):
            words, word = words + [word] * bool(word), ""
            if char in "\n;|&" and ("[[" in words) == ("]]" in words):
                yield words
                words = [char * 2] if text[at : at + 2] in ("&&", "||") else []
                stop += len(words)
            elif char in "|&":
                words.append(char)
        else:
            word += char
        at = stop


class _Shell:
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
                result += "" if escaped == "\n" else "\\" * (quoted and escaped not in '$`"\\') + escaped
            elif char in "\"'" and not quoted:
                inside = raw[at + 1 : (stop := _end(raw, at)) - 1]
                result += inside if char == "'" else self.expand(inside, split, quoted=True)
            elif found := re.compile(r"`|\$([({]|[A-Za-z_]\w*|[\d@*#?])").match(raw, at):
                stop = _end(raw, found.end() - 1) if found[0][-1] in "`({" else found.end()
                value = (_SPLIT if split else " ").join(self._values(raw[at:stop]))
                result += re.sub(r"\s+", _SPLIT, value) if split and not quoted else value
            else:
                result += char
            if len(result) > _MAX_CHARACTERS:
                raise Error("A variable grows past the limit of 1 MiB.")
            at = stop
        return result

    def _values(self, text: str) -> list[str]:
        if found := re.fullmatch(r"\$\(\((.*)\)\)|(?:\$\(|`)\s*expr (.*)[)`]", text, re.DOTALL):
            return [self.arithmetic(found[1] or found[2] or "")]
        if not (
            found := re.fullmatch(r"\$\{?(#?)(\w+|[@*])(?:\[(.+?)\])?(?::?([-=+])(.*?))?\}?", text, re.DOTALL)
        ):
            return [UNKNOWN]
        length, name, index, sign, other = found.groups()
        values = self.variables.get(name, [])
        if index not in ("@", "*"):
            position = self.arithmetic(index or "0")
            values = values[int(position) :][:1] if position.isdecimal() else [UNKNOWN]
        if sign and any(values) == (sign == "+"):
            values = [self.expand(other)]
            self.variables |= {name: values} if sign == "=" else {}
        return [str(len(values) if index else len("".join(values)))] if length else values

    def arithmetic(self, text: str) -> str:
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
        if raw.startswith("("):
            new = old * bool(plus) + [
                w for line in _statements(raw[1:-1]) for each in line for w in self.words(each)
            ]
        else:
            new = ["".join(old[:1]) * bool(plus) + (self.arithmetic(raw) if arithmetic else self.expand(raw))]
        if not certain and new != old:
            kept = len(old) if new[: len(old)] == old else 0
            start = len(old[0]) if len(old) == 1 and new[0].startswith(f"{old[0]} ") else 0
            new[kept:] = [
                each[:start] + re.sub(r"\S+", rf"\g<0>{UNKNOWN}", each[start:]) for each in new[kept:]
            ]
        if sum(map(len, new)) > _MAX_CHARACTERS:
            raise Error("A variable grows past the limit of 1 MiB.")
        self.variables[name] = new

    def test(self, words: list[str]) -> bool | None:
        """None unless it is a plain comparison of known values."""
        given = [self.expand(word) for word in words] if words[:1] in (["["], ["[["]) else []
        if UNKNOWN not in "".join(given):
            match given:
                case ["[" | "[[", a, "=" | "==" | "!=" as sign, b, _] if "*" not in b:
                    return (a == b) == (sign != "!=")
                case ["[" | "[[", "-z" | "-n" as sign, a, _]:
                    return bool(a) == (sign == "-n")
                case ["[" | "[[", a, sign, b, _] if sign in _TESTS and re.fullmatch(
                    r"(-?\d+)? -?\d+", f"{a} {b}"
                ):
                    return _TESTS[sign](int(a or 0), int(b))
        return None


def commands(script: str) -> Iterator[list[str]]:
    shell = _Shell()
    branches: list[list[bool | None]] = []  # of each open construct: which of its branches so far are taken
    last: bool | None = None
    in_condition = False
    for words in _statements(_HEREDOC.sub(r"\2", re.sub(r"\\[ \t]+\n", "\\\\\n", script))):
        guard: bool | None = True
        if words[:1] in (["&&"], ["||"]):
            needs_success = words.pop(0) == "&&"
            guard = None if last is None else last == needs_success
            if in_condition:  # a compound one is not worked out
                branches[-1][-1] = None
        in_condition = words[:1] in (["if"], ["elif"]) and (words[0] == "if" or bool(branches))
        while words and words[0] in ("if", "elif", "else", "then", "do", "fi", "done", "esac", "{"):
            keyword = words.pop(0)
            if keyword == "if":
                branches.append([])
            if branches and keyword in ("if", "elif", "else"):
                branches[-1].append(keyword == "else" or shell.test(words))
                words = words if keyword == "else" else []
            elif branches and keyword in ("fi", "done", "esac"):
                branches.pop()
        if words[:1] in (["for"], ["while"], ["until"], ["case"]):
            branches.append([None])
            shell.variables |= {name: [UNKNOWN] for name in words[1:2] if words[0] == "for"}
            continue
        states = [
            guard,
            *(
                state
                for *before, now in branches
                for state in [now, *(b if b is None else not b for b in before)]
            ),
        ]
        last = shell.test(words)
        if False in states or not words:
            continue
        declared = words[0] in ("export", "local", "readonly", "declare", "let") or words[0].endswith(")") > (
            "=" in words[0]
        )
        assignments = [word for word in words if _ASSIGNMENT.fullmatch(word)]
        if declared or assignments == words:
            for word in assignments:
                shell.assign(word, None not in states, words[0] == "let")
        else:
            yield [word for raw in words for word in shell.words(raw)]
