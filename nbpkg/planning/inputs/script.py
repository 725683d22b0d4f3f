"""A launch script's file, with the environment and the arguments that it is started with."""

import codecs
import re
import shlex
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nbpkg.errors import Error
from nbpkg.planning.inputs.shell.text import MAX_BYTES
from nbpkg.runtime.files import PathLike, as_path, read_bytes

Environment = Mapping[str, object]
Arguments = Sequence[object] | str
_UTF_16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass(frozen=True)
class Script:
    """A launch script. It is held as bytes, as bash reads it, so that a copy keeps the original's encoding."""

    path: Path
    body: bytes  # after its byte-order mark. UTF-16 is held as UTF-8
    bom: bytes
    environment: Mapping[str, str]
    arguments: tuple[str, ...] | None  # None if the user gave none

    @classmethod
    def open(cls, path: PathLike, env: Environment | None = None, args: Arguments | None = None) -> "Script":
        content = read_bytes(path, MAX_BYTES)
        bom = next((each for each in (codecs.BOM_UTF8, *_UTF_16) if content.startswith(each)), b"")
        body = content.removeprefix(bom)
        if bom in _UTF_16:
            body = body.decode(_UTF_16[bom], errors="replace").encode()
        if b"\0" in body:
            raise Error(f"{path} is not a text file. If it is meant to be one, save it as UTF-8.")
        return cls(as_path(path).absolute(), body, bom, _checked_environment(env), _checked_arguments(args))

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def content(self) -> bytes:
        """The bytes of its file."""
        body = self.body.decode().encode(_UTF_16[self.bom]) if self.bom in _UTF_16 else self.body
        return self.bom + body

    @cached_property
    def code(self) -> str:
        """Its bytes as characters, with LF line endings, and with two spaces for each non-breaking one."""
        return re.sub("\r\n?", "\n", self.body.decode("latin-1")).replace("\xc2\xa0", "  ")

    def edited(self, start: int, end: int, new: str) -> "Script":
        """Returns this script with a range of its `code` replaced."""
        dropped = [found.start() - index for index, found in enumerate(re.finditer(b"\r\n", self.body))]
        first, last = (at + bisect_left(dropped, at) for at in (start, end))
        line_end = re.search(b"\r\n|\n|\r", self.body)
        added = new.encode("latin-1").replace(b"\n", line_end[0] if line_end else b"\n")
        return replace(self, body=self.body[:first] + added + self.body[last:])


def _checked_environment(env: Environment | None) -> dict[str, str]:
    if env is not None and not isinstance(env, Mapping):
        raise Error(f"`env` must be a dict of names and values. Got {env!r:.60}.")
    return {str(name): _as_word(value, "env") for name, value in (env or {}).items()}


def _checked_arguments(args: Arguments | None) -> tuple[str, ...] | None:
    if args is None:
        return None
    if not isinstance(args, Sequence):
        raise Error(f"`args` must be a list, or a string as it would be typed. Got {args!r:.60}.")
    try:
        words = shlex.split(args) if isinstance(args, str) else args
    except ValueError as error:
        raise Error(f"`args` cannot be split into words: {error}.") from None
    return tuple(_as_word(each, "args") for each in words)


def _as_word(value: object, argument: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path) or "\0" in str(value):
        raise Error(f"`{argument}` takes text, numbers and paths. Got {value!r:.60}.")
    return str(value)
