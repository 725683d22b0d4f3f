"""The output file of a running sweep: one line of JSON for its `meta`, then one for each finished case.

Each row is appended at once, so no signal handler is needed, and the cost per case does not grow with the sweep.
Every rank that can see the file appends to it. The rows of any other rank arrive only at the end.
"""

import fcntl
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nbpkg.results import store
from nbpkg.results.sharing import redact, redact_label
from nbpkg.runtime.files import PathLike, as_path, cannot_write, read_bytes, starts_with, write_text

Cells = dict[str, Any]  # one row of a sweep's table, by column


def begin(path: PathLike, meta: Mapping[str, Any], rows: Mapping[int, Cells]) -> str:
    """Replaces the file with a journal that holds these rows, by case number. Returns its first line."""
    heading = f"{store.JOURNAL_OPENING}{json.dumps(redact(meta))}}}\n"
    write_text(path, heading + "".join(_line(number, row, meta["axes"]) for number, row in rows.items()))
    return heading


def append(path: PathLike, number: int, row: Cells, axes: list[str]) -> None:
    try:
        with as_path(path).open("ab") as file:
            # Ranks on a network file system need the lock, but not all file systems have locks.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            file.write(_line(number, row, axes).encode())
    except OSError as error:
        raise cannot_write(path, error) from error


def is_journal(path: PathLike) -> bool:
    return starts_with(path, store.JOURNAL_OPENING)


def read(path: PathLike) -> tuple[list[Cells], Any]:
    """Returns the rows in the order of their cases, and the `meta` of their sweep."""
    heading, *lines = read_bytes(path, store.MAX_BYTES).splitlines()
    rows = {}
    with store.damage_in(path):
        for line in lines:
            with suppress(ValueError):  # a truncated row counts as unfinished
                number, row = json.loads(line)
                rows[number] = row
        meta = json.loads(heading)["meta"]
        meta["interrupted"] = len(rows) < meta["cases"]
        return [rows[number] for number in sorted(rows)], meta


def _line(number: int, row: Cells, axes: list[str]) -> str:
    return json.dumps([number, redact(row | {axis: redact_label(row[axis]) for axis in axes})]) + "\n"
