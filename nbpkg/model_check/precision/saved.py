"""A recording as a file. docs/recordings.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, cast

import torch
import xxhash

from nbpkg.errors import Error, describe
from nbpkg.model_check.precision.fingerprints import Fingerprints
from nbpkg.model_check.precision.meta import Recorded
from nbpkg.model_check.precision.recording import Recording
from nbpkg.model_check.precision.shelf import Shelf, Shelved, Ticket, read_header
from nbpkg.model_check.precision.taps import Place
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import Finding, finding_in
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike, as_path

VERSION = 2
_MARK = "nbpkg.recording"  # the key of the metadata that holds the version


@dataclass
class Saved:
    """A step from another machine."""

    recording: Recording
    origin: Recorded
    fingerprints: Fingerprints
    strays: dict[Place, float]  # by how much a second run there differed


def on_shelf(paths: list[str], shelf: Shelf) -> Recording:
    """Returns an empty recording that keeps its tensors on disk."""
    return Recording(paths, values=Shelved(shelf), draws=Shelved(shelf), picks=Shelved(shelf))


def write(saved: Saved, shelf: Shelf, path: Path) -> None:
    recording = saved.recording
    step = {
        "origin": saved.origin,
        "fingerprints": saved.fingerprints,
        "paths": recording.paths,
        "values": [
            [place, ticket, recording.sketched.get(place), saved.strays.get(place, 0)]
            for place, ticket in cast(Shelved, recording.values).tickets.items()
        ],
        "draws": list(cast(Shelved, recording.draws).tickets.items()),
        "picks": list(cast(Shelved, recording.picks).tickets.items()),
        "drawn": sorted(recording.drawn, key=repr),
        "attached": sorted(recording.attached, key=repr),
        "dtypes": [[*row, dtype_name(dtype)] for row, dtype in recording.dtypes.items()],
        "stored": {name: dtype_name(dtype) for name, dtype in recording.stored.items()},
        "settings": recording.settings,
        "findings": redact(list(map(astuple, recording.findings))),
    }
    text = json.dumps(step, separators=(",", ":"))
    shelf.save(path, {_MARK: str(VERSION), "step": text, "checksum": _checksum(text)})


@contextmanager
def opened(path: PathLike) -> Iterator[Saved]:
    """Yields a recording once all of it has been found whole. Its tensors are read as they are needed."""
    with ExitStack() as stack:
        try:
            if as_path(path).exists() and not as_path(path).is_file():
                raise Error(f"{path} is a folder or a device, not a recording.")
            saved = _read(Shelf(stack.enter_context(as_path(path).open("rb"))), path)
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            why = error if type(error) is ValueError else f"its header cannot be read ({describe(error)})"
            raise Error(f"{path} is damaged: {why}. Copy it again, or record it again.") from error
        yield saved


def _read(shelf: Shelf, path: PathLike) -> Saved:
    header, start = read_header(shelf.file) or ({}, 0)
    metadata = header.get("__metadata__") or {}
    if _MARK not in metadata:
        what = "a safetensors file, but not" if start else "not"
        raise Error(f"{path} is {what} a recording. `nbpkg.record` makes one.")
    if not metadata[_MARK].isdecimal() or int(metadata[_MARK]) < 1:
        raise ValueError("it has no valid version")
    if int(metadata[_MARK]) > VERSION:
        raise Error(
            f"{path} is a recording in format {metadata[_MARK]}, and this nbpkg reads up to {VERSION}. "
            "Upgrade nbpkg here, or record with this version."
        )
    if _checksum(metadata["step"]) != metadata["checksum"]:
        raise ValueError("its description does not match its checksum")
    shelf.load(header, start)

    def ticket(listed: list[Any]) -> Ticket:
        if Ticket(*listed) not in shelf:
            raise ValueError("a tensor is missing")
        return Ticket(*listed)

    step = json.loads(metadata["step"])
    recording, strays = on_shelf(step["paths"], shelf), {}
    for listed, held, length, stray in step["values"]:
        place = Place(*_tuples(listed))
        cast(Shelved, recording.values).tickets[place], strays[place] = ticket(held), stray
        if length is not None:
            recording.sketched[place] = length
    for tape, name in [(recording.draws, "draws"), (recording.picks, "picks")]:
        for serial, held in step[name]:
            cast(Shelved, tape).tickets[_tuples(serial)] = [ticket(each) for each in held]
    recording.drawn, recording.attached = set(_tuples(step["drawn"])), set(_tuples(step["attached"]))
    recording.dtypes = {
        (module, direction): name if name in ("tf32", "hf32") else _dtype(name)
        for module, direction, name in step["dtypes"]
    }
    recording.stored = {name: _dtype(dtype) for name, dtype in step["stored"].items()}
    recording.settings = step["settings"]
    if int(metadata[_MARK]) == 1:
        recording.findings = list(map(finding_in, step["left_out"]))
    else:
        recording.findings = [Finding(*each) for each in step["findings"]]
    return Saved(recording, step["origin"], step["fingerprints"], strays)


def _checksum(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"The recording uses the dtype {name}, which this torch lacks.")
    return dtype
