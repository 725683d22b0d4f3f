"""From the expanded parts of a stretch of code to its words, to one string or to a pattern."""

import fnmatch
import re
from typing import NamedTuple

from nbpkg.planning.inputs.shell.text import Piece, Text, doubted, plain, within_limit

TYPED = "typed"  # outside quotes
QUOTED = "quoted"
EXPANDED = "expanded"  # outside quotes, and so to be split
BREAK = "break"  # between words
BLANKS = " \t\n"


class Part(NamedTuple):
    piece: Piece
    mode: str


def parts_of(text: Text, mode: str) -> list[Part]:
    return [Part(piece, mode) for piece in text]


def as_text(parts: list[Part]) -> Text:
    return within_limit(tuple(part.piece for part in parts))


def is_ghost(word: Text) -> bool:
    """Returns whether a word is only the trace of unset variables. A command never gets such a word."""
    return all(piece.unset for piece in word)


def split_words(parts: list[Part], separators: str, where: str) -> list[Text]:
    """Returns the words, with ghosts among them. `separators` is IFS. `where` is for a doubt's reason."""
    blanks = "".join(each for each in separators if each in BLANKS)
    others = re.escape("".join(each for each in separators if each not in BLANKS))
    around = f"[{blanks}]*" if blanks else ""
    between = "|".join(filter(None, [others and f"{around}[{others}]{around}", blanks and f"[{blanks}]+"]))
    words: list[list[Part]] = [[]]
    for piece, mode in parts:
        if mode == BREAK:
            words.append([])
        elif mode != EXPANDED or not between:
            words[-1].append(Part(piece, mode))
        else:
            start = 0
            for found in re.finditer(between, piece.text):
                if found.start() > start or (found[0].strip(blanks) and not words[-1]):
                    words[-1].append(
                        Part(piece.part(start, found.start()), QUOTED if found.start() == start else mode)
                    )
                words.append([])
                start = found.end()
            if start < len(piece.text) or not piece.text:
                words[-1].append(Part(piece.part(start, len(piece.text)), mode))
    return [text for word in words if _is_there(word) for text in _with_braces_and_globs(word, where)]


def _is_there(word: list[Part]) -> bool:
    return any(piece.text or piece.doubt or piece.unset or mode == QUOTED for piece, mode in word)


def _with_braces_and_globs(word: list[Part], where: str) -> list[Text]:
    text = as_text(word)
    typed = "".join(piece.text if mode == TYPED else "_" * len(piece.text) for piece, mode in word)
    bare = "".join("_" * len(piece.text) if mode == QUOTED else piece.text for piece, mode in word)
    if found := re.fullmatch(r"\{(-?[1-9]\d{0,3}|0)\.\.(-?[1-9]\d{0,3}|0)\}", typed):
        first, last = int(found[1]), int(found[2])
        step = 1 if first <= last else -1
        return [(Piece(str(number)),) for number in range(first, last + step, step)]
    if re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", typed):
        return [doubted(text, f"the braces on {where}, which are not expanded")]
    # A pattern that names no file stays as it is, as `[0]*3+[1]*58` does. One that looks like a path may name some.
    if re.search(r"[*?]", bare) and re.search(r"^[*?].|[/.]", plain(text)):
        return [doubted(text, f"the files that {plain(text):.30} names on {where}")]
    return [text]


def as_pattern(parts: list[Part]) -> re.Pattern[str] | None:
    """Returns the regular expression of a shell pattern, or None for one with extended forms."""
    pattern = ""
    for piece, mode in parts:
        pattern += (
            re.sub(r"[*?[]", r"[\g<0>]", piece.text) if mode == QUOTED else piece.text.replace("[^", "[!")
        )
    if any(mode != QUOTED and re.search(r"[?*+@!]\(|\[:|\\", piece.text) for piece, mode in parts):
        return None
    return re.compile(fnmatch.translate(pattern))
