"""A recording as a file. docs/recordings.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, cast

import torch

from nbpkg.errors import Error, describe
from nbpkg.model_check.precision.fingerprints import Fingerprints
from nbpkg.model_check.precision.meta import Recorded
from nbpkg.model_check.precision.recording import Recording
from nbpkg.model_check.precision.taps import Place
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import Finding, finding_in
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike, as_path, opening
from nbpkg.runtime.tensor_store import (
    DamagedFileError,
    StoredDict,
    TensorKey,
    TensorReader,
    TensorWriter,
    checksum,
)

VERSION = 2
_MARK = "nbpkg.recording"  # the key of the metadata that holds the version


@dataclass
class Saved:
    """A step from another machine."""

    recording: Recording
    origin: Recorded
    fingerprints: Fingerprints
    strays: dict[Place, float]  # by how much a second run there differed


def on_disk(paths: list[str], store: TensorWriter | TensorReader) -> Recording:
    """Returns an empty recording that keeps its tensors on disk."""
    return Recording(paths, values=StoredDict(store), draws=StoredDict(store), picks=StoredDict(store))


on_shelf = on_disk  # FORWARD: use on_disk


def write(saved: Saved, writer: TensorWriter, path: Path | None = None) -> None:
    """Describes the step in the metadata of the writer that holds its tensors."""
    recording = saved.recording
    step = {
        "origin": saved.origin,
        "fingerprints": saved.fingerprints,
        "paths": recording.paths,
        "values": [
            [place, key, recording.sketched.get(place), saved.strays.get(place, 0)]
            for place, key in cast(StoredDict, recording.values).index.items()
        ],
        "draws": list(cast(StoredDict, recording.draws).index.items()),
        "picks": list(cast(StoredDict, recording.picks).index.items()),
        "drawn": sorted(recording.drawn, key=repr),
        "attached": sorted(recording.attached, key=repr),
        "dtypes": [[*row, dtype_name(dtype)] for row, dtype in recording.dtypes.items()],
        "stored": {name: dtype_name(dtype) for name, dtype in recording.stored.items()},
        "settings": recording.settings,
        "findings": redact(list(map(astuple, recording.findings))),
    }
    text = json.dumps(step, separators=(",", ":"))
    writer.metadata = {_MARK: str(VERSION), "step": text, "checksum": checksum(text)}
    if path:  # FORWARD: use tensor_store.writing, and pass no path
        with path.open("wb") as file:
            writer.save(file)


@contextmanager
def opened(path: PathLike) -> Iterator[Saved]:
    """Verifies a recording and yields it. Its tensors are read as they are needed."""
    file = as_path(path)
    with ExitStack() as stack:
        try:
            if file.exists() and not file.is_file():
                raise Error(f"{path} is a folder or a device, not a recording.")
            file.open("rb").close()  # safetensors reports every OSError as a missing file
            if opening(file, 9)[8:] != b"{":
                raise Error(f"{path} is not a recording. `nbpkg.record` makes one.")
            saved = _read(stack.enter_context(closing(TensorReader(file))), path)
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
        except (
            DamagedFileError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
        ) as error:
            why = (
                error if isinstance(error, DamagedFileError) else f"its header is invalid ({describe(error)})"
            )
            raise Error(f"{path} is damaged: {why}. Copy it again, or record it again.") from error
        yield saved


def _read(reader: TensorReader, path: PathLike) -> Saved:
    metadata = reader.metadata
    if _MARK not in metadata:
        raise Error(f"{path} is a safetensors file, but not a recording. `nbpkg.record` makes one.")
    if not metadata[_MARK].isdecimal() or int(metadata[_MARK]) < 1:
        raise DamagedFileError("it has no valid version")
    if int(metadata[_MARK]) > VERSION:
        raise Error(
            f"{path} is a recording in format {metadata[_MARK]}, and this nbpkg reads up to {VERSION}. "
            "Upgrade nbpkg here, or record with this version."
        )
    if checksum(metadata["step"]) != metadata["checksum"]:
        raise DamagedFileError("its description does not match its checksum")
    for name in reader.names:
        reader.verify(name)

    def key(listed: list[Any]) -> TensorKey:
        if TensorKey(*listed).name not in reader.names:
            raise DamagedFileError("a tensor is missing")
        return TensorKey(*listed)

    step = json.loads(metadata["step"])
    recording, strays = on_disk(step["paths"], reader), {}
    for listed, held, length, stray in step["values"]:
        place = Place(*_tuples(listed))
        cast(StoredDict, recording.values).index[place], strays[place] = key(held), stray
        if length is not None:
            recording.sketched[place] = length
    for tape, name in [(recording.draws, "draws"), (recording.picks, "picks")]:
        for serial, held in step[name]:
            cast(StoredDict, tape).index[_tuples(serial)] = [key(each) for each in held]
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


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"The recording uses the dtype {name}, which this torch lacks.")
    return dtype
