"""A sweep's output while it runs: a line for its `meta`, and then one for each finished case.

A row is appended as soon as it is known, so no signal needs a handler, and a long sweep pays the same for each case.
"""

import fcntl
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbpkg.errors import Error
from nbpkg.results import store
from nbpkg.runtime.files import PathLike, as_path, read_bytes, starts_with, write_text

Cells = dict[str, Any]  # one row of a sweep's table, by column
_OPENING = '{"format": "nbpkg-unfinished-sweep", "meta": '


def begin(path: PathLike, meta: Mapping[str, Any], rows: Mapping[int, Cells]) -> str:
    """Replaces the file with a journal that holds these rows, by the numbers of their cases. Returns its first line."""
    heading = f"{_OPENING}{json.dumps(meta)}}}\n"
    write_text(path, heading + "".join(_line(number, row) for number, row in rows.items()))
    return heading


def append(path: PathLike, number: int, row: Cells) -> None:
    try:
        with as_path(path).open("ab") as file:
            with suppress(
                OSError
            ):  # ranks on a network's file system need the lock, but not every one has locks
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(_line(number, row).encode())
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror or error}.") from error


def is_journal(path: PathLike) -> bool:
    return starts_with(path, _OPENING)


def read(path: PathLike) -> tuple[list[Cells], Any]:
    """Returns the rows in the order of their cases, and the `meta` of the sweep that they make."""
    heading, *lines = read_bytes(path, store.MAX_BYTES).splitlines()
    rows = {}
    with store.damage_in(path):
        for line in lines:
            with suppress(ValueError):  # a row that was cut short counts as not finished
                number, row = json.loads(line)
                rows[number] = row
        meta = json.loads(heading)["meta"]
        meta["interrupted"] = len(rows) < meta["cases"]
        return [rows[number] for number in sorted(rows)], meta


def _line(number: int, row: Cells) -> str:
    return json.dumps([number, row]) + "\n"
