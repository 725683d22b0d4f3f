"""Quotes and `$` forms: what bash makes of a stretch of code before it splits that into words."""

import re
from typing import TYPE_CHECKING

from nbpkg.planning.inputs.shell.parameters import braced, parameter
from nbpkg.planning.inputs.shell.text import Piece, Text, unknown
from nbpkg.planning.inputs.shell.variables import calculate
from nbpkg.planning.inputs.shell.words import BREAK, EXPANDED, QUOTED, TYPED, Part, as_text, parts_of

if TYPE_CHECKING:
    from nbpkg.planning.inputs.shell.shell import Shell

WORDS = "words"  # of a command: blanks part them, and comments and quotes count
OPERAND = "operand"  # of `${x:-…}`: only quotes count
STRING = "string"  # between double quotes
DOCUMENT = "document"  # a here-document, in which quotes are text
_PLAIN = {
    WORDS: re.compile(r"""[^\\$`"' \t\n<>]+"""),
    OPERAND: re.compile(r"""[^\\$`"']+"""),
    STRING: re.compile(r"""[^\\$`"]+"""),
    DOCUMENT: re.compile(r"[^\\$`]+"),
}
_SIMPLE = re.compile(r"\$([A-Za-z_][A-Za-z0-9_]*|[-0-9@*#?$!])")
_ANSI_STRING = re.compile(r"\$'((?:\\.|[^'\\])*)'", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", "'": "'", '"': '"'}


def expand(shell: "Shell", start: int, end: int, context: str = WORDS) -> list[Part]:
    """Returns the parts of the running source from one offset to another."""
    with shell.deeper():
        parts, _ = _expand(shell, start, end, context, until_quote=False)
    shell.charge(len(parts) + sum(len(part.piece.text) for part in parts) // 8)
    return parts


def _expand(shell: "Shell", at: int, end: int, context: str, until_quote: bool) -> tuple[list[Part], int]:
    source, string = shell.source, shell.source.string
    quoted = context in (STRING, DOCUMENT)
    literal = QUOTED if quoted else TYPED
    parts: list[Part] = []
    while at < end:
        character, starts_word = string[at], not parts or parts[-1].mode == BREAK
        if context == WORDS and character == "#" and starts_word:
            at = string.index("\n", at)
        elif context == WORDS and character in " \t\n":
            parts.append(Part(Piece(character), BREAK))
            at += 1
        elif not quoted and starts_word and re.compile(r"~(/|\s|$)").match(string, at, end):
            parts += parts_of(unknown(f"the home folder on {source.where(at)}"), QUOTED)
            at += 1
        elif run := _PLAIN[context].match(string, at, end):
            parts += parts_of(source.cut(at, run.end()), literal)
            at = run.end()
        elif character == "\\":
            keeps_backslash = quoted and string[at + 1] not in ('$`\\"' if context == STRING else "$`\\")
            if string[at + 1] != "\n":
                parts += parts_of(source.cut(at if keeps_backslash else at + 1, at + 2), QUOTED)
            at += 2
        elif character == '"' and until_quote:
            return parts, at + 1
        elif character == '"' or (string.startswith('$"', at) and not quoted):
            opening = string.index('"', at) + 1
            inside, at = _expand(shell, opening, end, STRING, until_quote=True)
            is_list = re.fullmatch(r'\$(@|\{!?(@|\w+\[@\])(:[^-=?+].*)?\})"', string[opening:at])
            parts += inside if is_list else [Part(Piece(""), QUOTED), *inside]  # "$@" may be no word at all
        elif character == "'" and (closing := string.find("'", at + 1, end)) > 0:
            parts += [Part(Piece(""), QUOTED), *parts_of(source.cut(at + 1, closing), QUOTED)]
            at = closing + 1
        else:
            found, at = _dollar(shell, at, end, quoted)
            parts += found
    if until_quote:
        raise shell.refusal("has a quote that is not understood")
    return parts, at


def _dollar(shell: "Shell", at: int, end: int, quoted: bool) -> tuple[list[Part], int]:
    """Returns the parts of the `$` form or the substitution at an offset, and where it ends."""
    source, string = shell.source, shell.source.string
    mode = QUOTED if quoted else EXPANDED
    if found := _SIMPLE.match(string, at, end):
        return parameter(shell, found[1], quoted), found.end()
    if string.startswith("${", at):
        closing = source.closing(at + 1, end)
        return braced(shell, at + 2, closing, quoted), closing + 1
    if string.startswith("$[", at) or (string.startswith("$((", at) and _closes_twice(shell, at + 1, end)):
        closing, brackets = source.closing(at + 1, end), 1 if string[at + 1] == "[" else 2
        expression = as_text(expand(shell, at + 1 + brackets, closing + 1 - brackets, STRING))
        return parts_of(calculate(shell, expression), mode), closing + 1
    if string.startswith("``", at):  # which held only a comment
        return [], at + 2
    if not quoted and (found := _ANSI_STRING.match(string, at, end)):
        return parts_of(_unescaped(found[1], source.where(at)), QUOTED), found.end()
    node = source.substitution_at(at)
    if node and not (
        string[at] == "`" and "`" in string[at + 1 : node.end_byte - 1]
    ):  # it takes `a``b` for one
        if node.type == "process_substitution":
            return parts_of(unknown(f"the process on {source.where(at)}"), QUOTED), node.end_byte
        return parts_of(shell.output_of(node), mode), node.end_byte
    if string.startswith(("$(", "`"), at):  # one that the grammar passed over
        closing = string.index("`", at + 1) if string[at] == "`" else source.closing(at + 1, end)
        return parts_of(unknown(f"the output of a command on {source.where(at)}"), mode), closing + 1
    return parts_of(source.cut(at, at + 1), QUOTED if quoted else TYPED), at + 1


def _closes_twice(shell: "Shell", at: int, end: int) -> bool:
    """Returns whether two brackets that open together close together, as in arithmetic and not in `$((a); b)`."""
    return shell.source.closing(at + 1, end) + 1 == shell.source.closing(at, end)


def _unescaped(string: str, where: str) -> Text:
    if any(letter not in _ESCAPES for letter in re.findall(r"\\(.)", string)):
        return unknown(f"an escape on {where}")
    return (Piece(re.sub(r"\\(.)", lambda found: _ESCAPES[found[1]], string)),)
