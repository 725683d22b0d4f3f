"""Read files with a size limit, check output paths, and write atomically."""

import codecs
import errno
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_dir

from nbpkg.errors import Error, describe

PathLike = str | os.PathLike[str]
_ARCHIVES = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
}
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"Expected a file's path, and got a {type(path).__name__}.")
    found = Path(path).expanduser()
    # `missing/../a.py` does not exist, yet a write would go to `a.py`.
    return found.resolve() if ".." in found.parts and not os.path.lexists(found) else found


def same_file(one: PathLike, other: PathLike) -> bool:
    """Returns whether two paths are one file, under any name or link, even one that is yet to be written."""
    one, other = as_path(one), as_path(other)
    if one.exists() and other.exists():
        return one.samefile(other)
    return one.resolve() == other.resolve()


def cache_folder(name: str) -> Path:
    return as_path(os.environ.get("NBPKG_CACHE") or user_cache_dir("nbpkg")) / name


def cannot_write(path: PathLike, error: OSError) -> Error:
    cause = "the disk is full" if error.errno in DISK_FULL else error.strerror or error
    return Error(f"Cannot write {path}: {cause}.")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `path` on success."""
    target = as_path(path).resolve()
    temporary = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with suppress(OSError):  # a private file stays private
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def check_writable(path: PathLike) -> None:
    try:
        with suppress(FileNotFoundError):
            if not stat.S_ISREG(as_path(path).stat().st_mode):
                raise Error(f"Cannot write {path}: it is a folder or a device, not a file.")
            if not os.access(as_path(path), os.W_OK):
                raise Error(f"Cannot write {path}: it is read-only.")
        folder = next(parent for parent in as_path(path).resolve().parents if parent.exists())
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        raise cannot_write(path, error) from error


def check_output(
    path: PathLike,
    is_same_kind: Callable[[Path], bool],
    *,
    inputs: Iterable[PathLike | None] = (),
    overwrite: bool = False,
) -> None:
    """Raises if `path` must not be written. Call it before the work starts. It creates no file.

    Unless `overwrite` is set, it refuses to replace one of `inputs`, or a file of another kind that is not empty.
    A folder among `inputs` stands for the files in it, except those of the kind being written: an earlier output.
    """
    check_writable(path)
    target, advice = as_path(path), "Name another file, or pass overwrite=True (--force) to replace it."
    if overwrite or not target.exists():
        return
    given = [as_path(each) for each in inputs if each and os.path.exists(as_path(each))]  # noqa: PTH110
    if any(map(target.samefile, given)):
        raise Error(f"{path} is one of the inputs. {advice}")
    is_among_inputs = any(each.resolve() in target.resolve().parents for each in given)
    with suppress(Error, OSError, ValueError, LookupError, TypeError):  # unreadable, so of another kind
        if not (target.stat().st_size or is_among_inputs) or is_same_kind(target):
            return
    raise Error(f"{path} exists, and is another kind of file than the one to be written. {advice}")


def write_text(path: PathLike, text: str) -> Path:
    with atomic_write(path) as temporary:
        temporary.write_bytes(text.encode(errors="backslashreplace"))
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
    for magic, what in _ARCHIVES.items():
        if content.startswith(magic):
            raise Error(f"{path} is {what}.")
    return content


def read_text(path: PathLike, limit: int) -> str:
    """Returns a text file as editors save it: in UTF-8, UTF-16 or GB2312, with any line ends."""
    return decode_text(read_bytes(path, limit), path)


def decode_text(content: bytes, path: PathLike) -> str:
    """Returns the text in the bytes of the file at `path`."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Not all of GBK, and not Windows-1252: either would accept the other's bytes, and give wrong text.
    for encoding in ["utf-16"] if is_utf16 else ["utf-8", "gb2312"]:
        with suppress(UnicodeDecodeError):
            text = content.removeprefix(codecs.BOM_UTF8).decode(encoding)
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n")
    raise Error(f"{path} is not a text file, or is in an encoding such as Windows-1252. Save it as UTF-8.")


def read_prefix(path: PathLike, size: int) -> bytes:
    """Returns a file's first bytes, or none if it cannot be read."""
    with suppress(OSError):
        if as_path(path).is_file():  # a pipe can be read only once
            with as_path(path).open("rb") as file:
                return file.read(size)
    return b""


def starts_with(path: PathLike, text: str) -> bool:
    return read_prefix(path, len(text)) == text.encode()


@contextmanager
def damage_in(path: PathLike) -> Iterator[None]:
    """Reports any exception as damage to the file, whose content can be anything."""
    try:
        yield
    except Exception as error:
        raise Error(f"{path} is damaged: {describe(error)}.") from error
