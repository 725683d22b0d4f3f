"""Commands that only compute: the text utilities, and `test`, `[` and `[[`."""

import operator
import posixpath
import re
from collections.abc import Callable

from nbpkg.planning.inputs.shell import arithmetic
from nbpkg.planning.inputs.shell.shell import Shell
from nbpkg.planning.inputs.shell.state import UNDECLARED, Status, Variable, both, either, negate
from nbpkg.planning.inputs.shell.text import QUOTED, Text, derived, glob_pattern, known, why_unknown
from nbpkg.planning.inputs.shell.variables import calculate, get_variable, unset_marker

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {"=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC}


def utility_output(shell: Shell, name: str, words: list[Text]) -> Text | None:
    """Returns what a utility prints, or None if it, or this use of it, is not supported."""
    stdin = shell.read_stdin() if name in ("tr", "wc", "cut") else Text()
    output = _UTILITIES[name]([word.string for word in words], stdin.string) if name in _UTILITIES else None
    return None if output is None else derived(output, stdin, *words)


def _unescape(string: str) -> str | None:
    if re.search(r"\\[^nt\\]", string.replace("\\\\", "")):
        return None
    return re.sub(r"\\(.)", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), string)


def _printf(words: list[str], _: str) -> str | None:
    if not words or (form := _unescape(words[0])) is None or re.search(r"%[^sd]", form.replace("%%", "")):
        return None
    values, fields = words[1:], re.findall(r"%[sd]", form.replace("%%", ""))
    output = ""
    while True:
        taken = (values + [""] * len(fields))[: len(fields)]
        integers = [each for field, each in zip(fields, taken, strict=True) if field == "%d"]
        if not all(re.fullmatch(r"-?[1-9]\d*|0", each) for each in integers):
            return None
        output += re.sub(r"%[%sd]", lambda found: found[0] if found[0] == "%%" else "%s", form) % tuple(taken)
        values = values[len(fields) :]
        if not values or not fields:
            return output


def _expr(words: list[str], _: str) -> str | None:
    if not words or not all(re.fullmatch(r"-?[1-9]\d*|0|[-+*/%()]", word) for word in words):
        return None
    try:
        return f"{arithmetic.evaluate(' '.join(words), int, lambda *_: None)}\n"
    except arithmetic.CannotEvaluate:
        return None


def _seq(words: list[str], _: str) -> str | None:
    separator = "\n"
    if words and words[0].startswith("-s"):
        separator, words = (words[0][2:], words[1:]) if words[0][2:] else ("".join(words[1:2]), words[2:])
    if not 1 <= len(words) <= 3 or not all(re.fullmatch(r"-?\d{1,4}", word) for word in words):
        return None
    first, last = int(words[0]) if len(words) > 1 else 1, int(words[-1])
    step = int(words[1]) if len(words) == 3 else 1
    numbers = range(first, last + (1 if step > 0 else -1), step or 1)
    return separator.join(map(str, numbers)) + ("\n" if numbers else "") if step else None


def _dirname(words: list[str], _: str) -> str | None:
    paths = [word for word in words if word != "--"]
    return f"{posixpath.dirname(paths[0].rstrip('/') or paths[0]) or '.'}\n" if len(paths) == 1 else None


def _basename(words: list[str], _: str) -> str | None:
    if len(words) not in (1, 2) or words[0].startswith("-"):
        return None
    return f"{posixpath.basename(words[0].rstrip('/')).removesuffix(''.join(words[1:]))}\n"


def _tr(words: list[str], stdin: str) -> str | None:
    sets = [_unescape(word) for word in words]
    if len(sets) != 2 or sets[0] is None or sets[1] is None or re.search(r"\[|.-.", f"{sets[0]}\n{sets[1]}"):
        return None
    if sets[0] == "-d":
        return stdin.translate(dict.fromkeys(map(ord, sets[1])))
    if not sets[1] or (sets[0].startswith("-") and len(sets[0]) > 1):
        return None
    return stdin.translate(str.maketrans(sets[0], sets[1].ljust(len(sets[0]), sets[1][-1])[: len(sets[0])]))


def _wc(words: list[str], stdin: str) -> str | None:
    counts = {"-l": stdin.count("\n"), "-w": len(re.findall(r"[^ \t\n]+", stdin))}
    return f"{counts[words[0]]}\n" if len(words) == 1 and words[0] in counts else None


def _cut(words: list[str], stdin: str) -> str | None:
    if not (found := re.fullmatch(r"-d ?(.) -f ?([1-9]\d*)", " ".join(words))) or stdin.count("\n") != 1:
        return None
    fields = stdin.rstrip("\n").split(found[1])
    return stdin if len(fields) == 1 else "".join(fields[int(found[2]) - 1 : int(found[2])]) + "\n"


# Each takes its arguments and its standard input.
_UTILITIES: dict[str, Callable[[list[str], str], str | None]] = {
    "printf": _printf,
    "expr": _expr,
    "seq": _seq,
    "dirname": _dirname,
    "basename": _basename,
    "tr": _tr,
    "wc": _wc,
    "cut": _cut,
}


def matches(shell: Shell, text: Text, pattern: Text) -> Status:
    """Returns whether a text matches a shell pattern."""
    compiled = glob_pattern(pattern)
    if pattern.string == "*" and compiled and compiled.match(""):
        return True
    shell.assume(text, pattern)
    if compiled is None:
        return f"the pattern on {shell.where}, which is not supported"
    return why_unknown(text, pattern) or bool(compiled.match(text.string))


def evaluate_test(shell: Shell, words: list[Text], double: bool) -> Status:
    """Evaluates what is between single or `double` brackets. A malformed test fails, as in bash."""
    signs = [word.string for word in words]
    if double:  # a quoted word is never an operator
        signs = ["" if any(piece.quoting == QUOTED for piece in word) else word.string for word in words]
    if len(words) == 3 and signs[1] in _BINARY:
        return _binary_test(shell, words[0], signs[1], words[2], double)
    if len(words) == 2 and re.fullmatch(r"-[a-zA-Z]", signs[0]):
        return _unary_test(shell, signs[0], words[1])
    if len(words) == 1:
        return _unary_test(shell, "-n", words[0])
    for connector in ("||", "&&") if double else ("-o", "-a"):
        depth, is_or = 0, connector in ("||", "-o")
        for index, sign in enumerate(signs[:-1]):
            depth += (sign == "(") - (sign == ")")
            if sign == connector and index and not depth:
                if (left := evaluate_test(shell, words[:index], double)) is is_or:
                    return left
                right = evaluate_test(shell, words[index + 1 :], double)
                return either(left, right) if is_or else both(left, right)
    if signs[:1] == ["!"]:
        return negate(evaluate_test(shell, words[1:], double))
    if signs[:1] == ["("] and signs[-1] == ")":
        return evaluate_test(shell, words[1:-1], double)
    if len(words) <= 2 and not double:  # as in `[ $UNSET = x ]`
        return False
    return f"the test on {shell.where}, which is not supported"


def _unary_test(shell: Shell, sign: str, text: Text) -> Status:
    shell.assume(text)
    if sign in ("-n", "-z"):
        nonempty = text.is_nonempty or text.unknown or False
        return nonempty if sign == "-n" else negate(nonempty)
    if sign == "-v" and re.fullmatch(r"\w+", text.string):
        if (variable := get_variable(shell, text.string)) is UNDECLARED:
            shell.assume(unset_marker(shell, text.string))
        return variable.unknown or 0 in variable.items
    if sign in ("-e", "-f", "-r") and shell.find_file(text):
        return True
    return text.unknown or f"the test on {shell.where}, which depends on the machine"


def _binary_test(shell: Shell, left: Text, sign: str, right: Text, double: bool) -> Status:
    if sign in ("=", "==", "!="):
        same = matches(shell, left, right)
        return negate(same) if sign == "!=" else same
    shell.assume(left, right)
    if sign == "=~" and double:
        return _regex_test(shell, left, right)
    if sign in _NUMERIC and double and not why_unknown(left, right):
        left, right = calculate(shell, known(left.string)), calculate(shell, known(right.string))
    if why_unknown(left, right) or sign not in _NUMERIC:
        return why_unknown(left, right) or f"the test on {shell.where}, which depends on the machine"
    are_numbers = all(re.fullmatch(r"\s*[-+]?\d{1,18}\s*", each.string) for each in (left, right))
    return are_numbers and _NUMERIC[sign](int(left.string), int(right.string))


def _regex_test(shell: Shell, text: Text, pattern: Text) -> Status:
    regex = "".join(re.escape(each.string) if each.quoting == QUOTED else each.string for each in pattern)
    reason = why_unknown(text, pattern)
    # Python reads POSIX classes and escapes differently, and is slow on nested or many repetitions.
    is_slow = len(text.string) > 200 or len(re.findall(r"[*+]", regex)) > 4
    if reason or is_slow or re.search(r"\[:|\\[A-Za-z0-9]|\)[*+{]|\(\?", regex):
        shell.state.invalidate("BASH_REMATCH", reason := reason or f"the regular expression on {shell.where}")
        return reason
    try:
        found = re.search(regex, text.string)
    except re.error:
        return False
    groups = [found[0], *found.groups("")] if found else []
    shell.state["BASH_REMATCH"] = Variable.array(list(map(known, groups)))
    return bool(found)
