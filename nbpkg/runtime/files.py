"""Writing files so that a failure leaves the old one whole."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbpkg.errors import Error

PathLike = str | os.PathLike[str]
_PATH = re.compile(r"base64,[\w+/=]+|(?<![\w/.<~…)\]])(?:~|/[\w.@+-]+)(?:/([\w.@+-]+))+")


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"Expected a file's path, and got a {type(path).__name__}.")
    return Path(path).expanduser()


def same_file(one: PathLike, other: PathLike) -> bool:
    """Under any name or link, and also if it is yet to be written."""
    one, other = as_path(one), as_path(other)
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


def cache_folder(name: str) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nbpkg"
    return as_path(os.environ.get("NBPKG_CACHE") or default) / name


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a draft to write to, which takes the place of `path` if all goes well."""
    target = as_path(path).resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(target)
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_text(path: PathLike, text: str) -> Path:
    with replacing(path) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))
    return as_path(path)


def read_bytes(path: PathLike, limit: int) -> bytes:
    """A file's content, unless it has more than `limit` bytes."""
    try:
        with as_path(path).open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit
            content = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
    if too_large or len(content) > limit:
        raise Error(f"{path} is larger than the limit of {limit / 2**20:g} MiB.")
    return content


def read_text(path: PathLike, limit: int) -> str:
    """A text file as editors save it: UTF-8, UTF-16 with a byte-order mark, or GB 18030; any line ends."""
    content = read_bytes(path, limit)
    marked = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    for encoding in ["utf-16"] if marked else ["utf-8-sig", "gb18030", "cp1252"]:
        with suppress(UnicodeDecodeError):
            text = content.decode(encoding)
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise Error(f"{path} is not a text file. If it is meant to be one, save it as UTF-8.")


def without_paths(text: str) -> str:
    """Cuts each absolute path in `text` down to its last part, for whatever may be shared."""
    if len(Path.home().parts) > 2:
        text = re.sub(rf"{re.escape(str(Path.home()))}\b", "~", text)
    return _PATH.sub(lambda found: f"…/{found[1]}" if found[1] else found[0], text)
