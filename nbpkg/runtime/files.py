"""Reading files up to a limit, and writing them so that a failure leaves the old one whole."""

import os
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_dir

from nbpkg.errors import Error

PathLike = str | os.PathLike[str]
ENCODINGS = ["utf-8", "gb18030", "windows-1252"]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"Expected a file's path, and got a {type(path).__name__}.")
    return Path(path).expanduser()


def same_file(one: PathLike, other: PathLike) -> bool:
    """Returns whether two paths are one file, under any name or link, even one that is yet to be written."""
    one, other = as_path(one), as_path(other)
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()


def cache_folder(name: str) -> Path:
    return as_path(os.environ.get("NBPKG_CACHE") or user_cache_dir("nbpkg")) / name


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


def check_writable(path: PathLike) -> None:
    """Refuses a path that a result could not be saved at, before the work that would be lost. It leaves no file."""
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(as_path(path).stat().st_mode):
                raise Error(f"Cannot write {path}: it is a folder or a device, not a file.")
            if not os.access(as_path(path), os.W_OK):
                raise Error(f"Cannot write {path}: it is read-only.")
        folder = next(parent for parent in as_path(path).resolve().parents if parent.exists())
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(b"\n")
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from error


def check_output(
    path: PathLike,
    is_same_kind: Callable[[Path], bool],
    *,
    inputs: Iterable[PathLike | None] = (),
    overwrite: bool = False,
) -> None:
    """The one rule for writing, to call before the work starts. It leaves no file.

    Unless `overwrite` is set, it refuses to replace one of `inputs`, or a file of another kind that is not empty.
    A folder among `inputs` stands for the files in it, except those of the kind being written: an earlier output.
    """
    check_writable(path)
    target, advice = as_path(path), "Name another file, or pass overwrite=True (--force) to replace it."
    if overwrite or not target.exists():
        return
    if any(each and os.path.exists(as_path(each)) and target.samefile(as_path(each)) for each in inputs):  # noqa: PTH110
        raise Error(f"{path} is one of the inputs. {advice}")
    with suppress(
        Error, OSError, ValueError, LookupError, TypeError
    ):  # what cannot be read is of another kind
        if not target.stat().st_size or is_same_kind(target):
            return
    raise Error(f"{path} exists, and is another kind of file than the one to be written. {advice}")


def write_text(path: PathLike, text: str) -> Path:
    with replacing(path) as draft:
        draft.write_bytes(text.encode(errors="backslashreplace"))
    return as_path(path)


def read_bytes(path: PathLike, limit: int) -> bytes:
    """Returns a file's content, unless it has more than `limit` bytes."""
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
    """Returns a text file as editors save it: with a byte-order mark or in one of `ENCODINGS`, with any line ends."""
    return decoded(read_bytes(path, limit), path)


def decoded(content: bytes, path: PathLike) -> str:
    """Returns the text in the bytes of the file at `path`."""
    from bs4 import UnicodeDammit  # only now, since `nbpkg --help` imports this file

    if not content:  # UnicodeDammit takes an empty file for one that it cannot decode
        return ""
    guess = UnicodeDammit(content, user_encodings=ENCODINGS)
    text = guess.unicode_markup
    if text is None or guess.contains_replacement_characters or "\0" in text:
        raise Error(f"{path} is not a text file. If it is meant to be one, save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def starts_with(path: PathLike, text: str) -> bool:
    with suppress(OSError):
        if as_path(path).is_file():  # a pipe can be read only once
            with as_path(path).open("rb") as file:
                return file.read(len(text)) == text.encode()
    return False
