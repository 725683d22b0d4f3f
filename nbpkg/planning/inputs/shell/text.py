"""Strings that track their position in the script and their unknown parts, and word splitting."""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nbpkg.errors import Error

UNKNOWN = "\0"  # stands for text that only running the script would give
MAX_BYTES = 2**18
BLANKS = " \t\n"
# How a piece of an expanded command was quoted.
QUOTED = "quoted"
LITERAL = "literal"  # typed outside quotes
EXPANDED = "expanded"  # the result of a `$` form outside quotes, so it is split into words
BREAK = "break"  # the space between two words


class Piece(NamedTuple):
    string: str
    origin: int | None = None  # its offset in the script, if it is there verbatim
    unknown: str = ""  # why it may differ from `string`, as in "the output of `date` on line 3"
    unset: str = ""  # in an empty piece: a variable that was assumed to be unset, as in "$TP on line 3"
    missing: bool = False  # whether this piece is that variable's value, with no default in its place
    quoting: str = QUOTED

    def part(self, start: int, end: int) -> "Piece":
        origin = None if self.origin is None else self.origin + start
        return Piece(self.string[start:end], origin, *self[2:])


@dataclass(init=False)
class Text:
    """An immutable sequence of pieces. `+` and slices work as on its `string`."""

    pieces: tuple[Piece, ...]
    string: str
    unknown: str  # why a part of it is unknown, or ""

    def __init__(self, pieces: Iterable[Piece] = ()) -> None:
        self.pieces = tuple(pieces)
        strings = [piece.string for piece in self.pieces]
        if max(len(strings), sum(map(len, strings))) > MAX_BYTES:
            raise Error(f"A value in it grows past the limit of {MAX_BYTES // 1024} KiB.")
        self.string = "".join(strings)
        self.unknown = why_unknown(*self.pieces)

    def __iter__(self) -> Iterator[Piece]:
        return iter(self.pieces)

    def __add__(self, other: "Text") -> "Text":
        return Text(self.pieces + other.pieces)

    def __getitem__(self, span: slice) -> "Text":
        start, end, _ = span.indices(len(self.string))
        pieces, at = [], 0
        for piece in self.pieces:
            length = len(piece.string)
            if (at < end and at + length > start) or (not length and start <= at <= end):
                pieces.append(piece.part(max(start - at, 0), end - at))
            at += length
            if at > end:
                break
        return Text(pieces)

    @property
    def unset(self) -> list[str]:
        """The variables that were assumed to be unset in computing it."""
        return [piece.unset for piece in self.pieces if piece.unset]

    @property
    def missing(self) -> str:
        """Names an unset variable whose value it needs, or is ""."""
        return next((f"{piece.unset}, which the script does not set" for piece in self if piece.missing), "")

    @property
    def is_placeholder(self) -> bool:
        """Whether this word only marks where unset variables stood. bash passes no argument for it."""
        return all(piece.unset for piece in self.pieces)

    @property
    def is_nonempty(self) -> bool:
        """Whether it has characters, whatever its unknown parts are."""
        return any(piece.string and not piece.unknown for piece in self.pieces)

    def with_quoting(self, quoting: str) -> "Text":
        return Text(Piece(*piece[:-1], quoting) for piece in self.pieces)

    def uncertain(self, reason: str) -> "Text":
        """Returns the same characters, marked as unknown."""
        return Text(piece._replace(unknown=piece.unknown or reason) for piece in self.pieces or known(""))


def known(string: str) -> Text:
    return Text([Piece(string)])


def unknown(reason: str) -> Text:
    return Text([Piece(UNKNOWN, unknown=reason)])


def why_unknown(*texts: Text | Piece) -> str:
    return next((text.unknown for text in texts if text.unknown), "")


def derived(string: str, *sources: Text) -> Text:
    """Returns a string that was computed from other texts. It inherits their unknowns and assumptions."""
    if reason := why_unknown(*sources):
        return unknown(reason)
    return Text([Piece(string), *dict.fromkeys(piece for text in sources for piece in text if piece.unset)])


def join(texts: Iterable[Text], separator: str = " ", quoting: str = QUOTED) -> Text:
    pieces = [piece for text in texts for piece in (Piece(separator, quoting=quoting), *text)]
    return Text(pieces[1:])


@lru_cache(maxsize=16)
def field_separator(ifs: str) -> re.Pattern[str]:
    """Returns the pattern at which a value of IFS splits text."""
    blanks = "".join(each for each in ifs if each in BLANKS)
    others = re.escape("".join(each for each in ifs if each not in BLANKS))
    around = f"[{blanks}]*" if blanks else ""
    alternatives = [others and f"{around}[{others}]{around}", blanks and f"[{blanks}]+"]
    return re.compile("|".join(filter(None, alternatives)) or "(?!)")


def split_words(text: Text, ifs: str, where: str) -> list[Text]:
    """Splits expanded code into words, with placeholders among them. `where` names the line."""
    words: list[list[Piece]] = [[]]
    for piece in text:
        if piece.quoting == BREAK:
            words.append([])
        elif piece.quoting != EXPANDED or piece.unset or (piece.unknown and not piece.string):
            words[-1].append(piece)
        else:
            start = 0
            for found in field_separator(ifs).finditer(piece.string):
                if found.start() > start or (found[0].strip(BLANKS) and not words[-1]):  # `a,,b` has 3 fields
                    words[-1].append(piece.part(start, found.start()))
                words.append([])
                start = found.end()
            if start < len(piece.string):
                words[-1].append(piece.part(start, len(piece.string)))
    return [each for word in words if word for each in _expand_braces_and_globs(Text(word), where)]


def _expand_braces_and_globs(word: Text, where: str) -> list[Text]:
    """Expands `{1..8}`. Other braces, and globs, make the word unknown."""
    if not re.search(r"[{*?]", word.string):
        return [word]
    literal = "".join(each.string if each.quoting == LITERAL else "_" * len(each.string) for each in word)
    unquoted = "".join(each.string for each in word if each.quoting != QUOTED)
    if found := re.fullmatch(r"\{(-?[1-9]\d{0,3}|0)\.\.(-?[1-9]\d{0,3}|0)\}", literal):
        first, last = int(found[1]), int(found[2])
        step = 1 if first <= last else -1
        return [known(str(number)) for number in range(first, last + step, step)]
    if re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", literal):
        return [word.uncertain(f"the braces on {where}, which are not expanded")]
    # A glob that matches no file stays as it is, as `[0]*3+[1]*58` does. One that looks like a path may match.
    if re.search(r"[*?]", unquoted) and re.search(r"^[*?].|[/.]", word.string):
        return [word.uncertain(f"the files that {word.string:.30} matches on {where}")]
    return [word]


def glob_pattern(text: Text) -> re.Pattern[str] | None:
    """Returns the regular expression for a shell pattern, or None if it has extglobs, classes or escapes."""
    pattern = ""
    for piece in text:
        if piece.quoting == QUOTED:
            pattern += re.sub(r"[*?[]", r"[\g<0>]", piece.string)
        elif re.search(r"[?*+@!]\(|\[:|\\", piece.string):
            return None
        else:
            pattern += piece.string.replace("[^", "[!")
    return re.compile(fnmatch.translate(pattern))
