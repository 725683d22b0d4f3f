"""Text that remembers where it was typed, and what about it is not known."""

import re
from typing import NamedTuple

from nbpkg.errors import Error

UNKNOWN = "\0"  # stands for text that only running the script would tell
MAX_CHARACTERS = 2**18


class Piece(NamedTuple):
    text: str
    origin: int | None = None  # where it stands in the script itself, if it is there word for word
    doubt: str = ""  # why it may be other than `text`, as in "the output of `date` on line 3"
    unset: str = ""  # a variable that was taken to be unset on the way to it
    missing: bool = False  # whether this piece is that variable's value, with no default in its place

    def part(self, start: int, end: int) -> "Piece":
        origin = None if self.origin is None else self.origin + start
        return self._replace(text=self.text[start:end], origin=origin)


Text = tuple[Piece, ...]
Outcome = bool | str  # of a command or a test: whether it succeeds, or else why that is not known


def known(string: str) -> Text:
    return (Piece(string),)


def unknown(doubt: str) -> Text:
    return (Piece(UNKNOWN, doubt=doubt),)


def plain(text: Text) -> str:
    return "".join(piece.text for piece in text)


def doubt_in(*texts: Text) -> str:
    return next((piece.doubt for text in texts for piece in text if piece.doubt), "")


def doubted(text: Text, doubt: str) -> Text:
    return tuple(piece._replace(doubt=piece.doubt or doubt) for piece in text or known(""))


def unset_in(*texts: Text) -> list[str]:
    return [piece.unset for text in texts for piece in text if piece.unset]


def missing_in(*texts: Text) -> str:
    """Returns the doubt that comes of needing an unset variable's value, or "" if these texts do not."""
    names = (piece.unset for text in texts for piece in text if piece.missing)
    return next((f"{name}, which the script does not set" for name in names), "")


def derived(string: str, *sources: Text) -> Text:
    """Returns a string that was worked out from other texts, and is only as certain as they are."""
    if doubt := doubt_in(*sources):
        return unknown(doubt)
    marks = dict.fromkeys(piece for text in sources for piece in text if piece.unset)
    return (Piece(string), *marks)


def joined(texts: list[Text], separator: str = " ") -> Text:
    pieces: list[Piece] = []
    for index, text in enumerate(texts):
        pieces += [Piece(separator), *text] if index else text
    return tuple(pieces)


def cut(text: Text, start: int, end: int) -> Text:
    """Returns the pieces from one character to another, with the empty ones among them."""
    pieces, at = [], 0
    for piece in text:
        length = len(piece.text)
        if (at < end and at + length > start) or (not length and start <= at <= end):
            pieces.append(piece.part(max(start - at, 0), end - at))
        at += length
        if at > end:
            break
    return tuple(pieces)


def within_limit(text: Text) -> Text:
    if len(text) > MAX_CHARACTERS or sum(len(piece.text) for piece in text) > MAX_CHARACTERS:
        raise Error(f"A value in it grows past the limit of {MAX_CHARACTERS // 1024} KiB.")
    return text


def opposite(outcome: Outcome) -> Outcome:
    return outcome if isinstance(outcome, str) else not outcome


def is_name(string: str) -> bool:
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", string) is not None
