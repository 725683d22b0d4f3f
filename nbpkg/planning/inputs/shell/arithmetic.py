"""bash's integer arithmetic, on an expression whose `$` forms are already expanded."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass

_TOKEN = re.compile(
    r"\s*(\d[\w#]*|[A-Za-z_]\w*(?:\[[^\]]*\])?|\*\*|\+\+|--|(?:<<|>>|[-+*/%&|^<>=!])=|<<|>>|&&|\|\||[-+*/%&|^<>=!~?:(),])"
)
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "<<=", ">>=", "&=", "|=", "^="}
_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %", "**"]
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs.split()}


class CannotEvaluate(Exception):
    """The argument says which unknown value is needed. Without one, the expression itself is invalid."""


def _divide(left: int, right: int) -> int:
    if not right:
        raise CannotEvaluate
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(left: int, right: int) -> int:
    if right < 0:
        raise CannotEvaluate
    return pow(left, right, 2**64)


_OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "||": lambda left, right: bool(left or right),
    "&&": lambda left, right: bool(left and right),
    "|": operator.or_,
    "^": operator.xor,
    "&": operator.and_,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "<<": lambda left, right: left << right % 64,
    ">>": lambda left, right: left >> right % 64,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left - right * _divide(left, right),
    "**": _power,
}


def _wrapped(value: int) -> int:
    return (int(value) + 2**63) % 2**64 - 2**63


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    try:
        if base:
            return int(digits, int(base))
        return int(token, 8) if re.fullmatch(r"0\d+", token) else int(token, 0)
    except ValueError:
        raise CannotEvaluate from None


def assigned_names(expression: str) -> list[str]:
    """Returns the variables that an expression may change."""
    changes = r"(?:\+\+|--)\s*([A-Za-z_]\w*)|([A-Za-z_]\w*)(?:\[[^\]]*\])?\s*(?:\+\+|--|(?:<<|>>|[-+*/%&|^])?=(?!=))"
    return [before or after for before, after in re.findall(changes, expression)]


def evaluate(expression: str, read: Callable[[str], int], write: Callable[[str, int], None]) -> int:
    """Returns an expression's value. `read` and `write` take a variable's name, with its subscript if it has one."""
    tokens = _TOKEN.findall(expression)
    if re.sub(r"\s", "", "".join(tokens)) != re.sub(r"\s", "", expression):
        raise CannotEvaluate
    parser = _Parser(tokens[::-1], read, write)
    value = parser.sequence(live=True) if tokens else 0
    if parser.tokens:
        raise CannotEvaluate
    return value


@dataclass
class _Parser:
    """Parses and evaluates at once. An operand that is short-circuited is parsed with `live` false."""

    tokens: list[str]  # the next one is the last
    read: Callable[[str], int]
    write: Callable[[str, int], None]

    def _accept(self, *signs: str) -> str:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in signs else ""

    def _expect(self, sign: str) -> None:
        if not self._accept(sign):
            raise CannotEvaluate

    def sequence(self, live: bool) -> int:
        value = self._assignment(live)
        while self._accept(","):
            value = self._assignment(live)
        return value

    def _assignment(self, live: bool) -> int:
        if len(self.tokens) < 2 or self.tokens[-2] not in _ASSIGNMENTS:
            return self._ternary(live)
        name, sign = self.tokens.pop(), self.tokens.pop()
        old = self.read(name) if live and sign != "=" else 0
        value = self._assignment(live)
        if live:
            value = value if sign == "=" else _wrapped(_OPERATIONS[sign[:-1]](old, value))
            self.write(name, value)
        return value

    def _ternary(self, live: bool) -> int:
        condition = self._binary(0, live)
        if not self._accept("?"):
            return condition
        if_true = self.sequence(live and bool(condition))
        self._expect(":")
        if_false = self._ternary(live and not condition)
        return if_true if condition else if_false

    def _binary(self, lowest: int, live: bool) -> int:
        left = self._unary(live)
        while self.tokens and _PRECEDENCE.get(self.tokens[-1], -1) >= lowest:
            sign = self.tokens.pop()
            decided = (sign == "||" and left) or (sign == "&&" and not left)
            tighter = _PRECEDENCE[sign] if sign == "**" else _PRECEDENCE[sign] + 1
            right = self._binary(tighter, live and not decided)
            left = _wrapped(_OPERATIONS[sign](left, right)) if live else 0
        return left

    def _unary(self, live: bool) -> int:
        if not self.tokens:
            raise CannotEvaluate
        token = self.tokens.pop()
        if token in ("-", "+", "!", "~"):
            value = self._unary(live)
            return _wrapped({"-": -value, "+": value, "!": not value, "~": ~value}[token])
        if token == "(":
            value = self.sequence(live)
            self._expect(")")
            return value
        if token[0].isdigit():
            return _wrapped(_number(token))
        before = token if token in ("++", "--") and self.tokens else ""
        name = self.tokens.pop() if before else token
        if not re.match(r"[A-Za-z_]", name):
            raise CannotEvaluate
        step = before or self._accept("++", "--")
        old = self.read(name) if live else 0
        new = _wrapped(old + {"++": 1, "--": -1, "": 0}[step])
        if live and step:
            self.write(name, new)
        return new if before else old
