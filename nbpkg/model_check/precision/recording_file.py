"""A recording as a safetensors file. docs/development.md describes the format.

Its JSON `step` has `origin` (device, versions, dtypes, TF32 and HF32 settings), `fingerprints`, and `values`, which
lists each site of the step in order, with its tensor's name and layout. The rest are RNG outputs (`draws`), near-tie
indices (`picks`), each module's dtype, `dropout` probabilities, gradient sketches that ignore how weights are arranged
(`by_value`), `findings`, and the same again for the `second_step`. A weight's gradient takes at most 20 KiB.

Version 2 lacks the second step, buffers and dropout, so those are not compared, and a weight matrix of zeros makes
the verdict inconclusive. Version 1 also has sentences in place of `findings`, and lacks the TF32 and HF32 settings,
so a card's float32 convolutions in such a file are judged in float32.
"""

import json
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

from nbpkg.errors import Error, describe
from nbpkg.model_check.precision.fingerprints import Fingerprints
from nbpkg.model_check.precision.hooks import Site
from nbpkg.model_check.precision.new_weights import NewWeights
from nbpkg.model_check.precision.recording import Recording
from nbpkg.model_check.precision.result import Recorded
from nbpkg.results.migrations import finding_in
from nbpkg.results.sharing import redact
from nbpkg.results.verdict import Finding
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.files import PathLike, as_path, read_prefix
from nbpkg.runtime.tensor_store import (
    DamagedFileError,
    StoredDict,
    TensorKey,
    TensorReader,
    TensorWriter,
    checksum,
)

VERSION = 3
_VERSION_KEY = "nbpkg.recording"  # the first key of the metadata
# What reading JSON of an unexpected shape can raise.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass
class RecordingFile:
    """A recording, with what another machine needs in order to compare with it."""

    recording: Recording
    origin: Recorded
    fingerprints: Fingerprints
    rerun_errors: dict[Site, float]  # by how much a second run on the same machine differed
    second_step: tuple[NewWeights, Recording] | None = None

    def metadata(self) -> dict[str, str]:
        """Returns the metadata of the file that holds the recording's tensors."""
        step = {
            "origin": redact(self.origin),
            "fingerprints": self.fingerprints,
            **self._describe(self.recording),
        }
        if self.second_step:
            weights, second = self.second_step
            step["second_step"] = {"random": weights.random, "gain": weights.gain, **self._describe(second)}
        text = json.dumps(step, separators=(",", ":"))
        return {_VERSION_KEY: str(VERSION), "step": text, "checksum": checksum(text)}

    def _describe(self, recording: Recording) -> dict[str, Any]:
        faults = [
            Finding(
                each.code,
                "warning",
                f"{each.site.module or 'The model'}: {each.reason}.",
                "Run `precision` there.",
            )
            for each in recording.faults[:3]
        ]
        return {
            "paths": recording.paths,
            "values": [
                [site, key, recording.gradient_sizes.get(site), self.rerun_errors.get(site, 0)]
                for site, key in _index(recording.values).items()
            ],
            "draws": list(_index(recording.rng_outputs).items()),
            "picks": list(_index(recording.tie_breaks).items()),
            "drawn": sorted(recording.rng_calls, key=repr),
            "attached": sorted(recording.differentiable, key=repr),
            "dtypes": [[*row, dtype_name(dtype)] for row, dtype in recording.dtypes.items()],
            "stored": {name: dtype_name(dtype) for name, dtype in recording.weight_dtypes.items()},
            "settings": recording.call_checksums,
            "findings": redact(list(map(astuple, recording.findings + faults))),
            "by_value": _index(recording.by_value),
            "dropout": recording.dropout,
        }


def on_disk(paths: list[str], store: TensorWriter | TensorReader) -> Recording:
    """Returns an empty recording that keeps its tensors in a file."""
    return Recording(
        paths, StoredDict(store), StoredDict(store), StoredDict(store), by_value=StoredDict(store)
    )


def is_recording(path: Path) -> bool:
    return f'"{_VERSION_KEY}"'.encode() in read_prefix(path, 64)


@contextmanager
def open_recording(path: PathLike) -> Iterator[RecordingFile]:
    """Verifies a recording and yields it. Its tensors are read as they are needed."""
    file, advice = as_path(path), "Copy it again, or record it again."
    with ExitStack() as stack:
        try:
            if file.exists() and not file.is_file():
                raise Error(f"{path} is a folder or a device, not a recording.")
            file.open("rb").close()  # safetensors reports every OSError as a missing file
            if read_prefix(file, 9)[8:] != b"{":
                raise Error(f"{path} is not a recording. `nbpkg.record` makes one.")
            reader = stack.enter_context(closing(TensorReader(file)))
            found = _read(reader, _verified_version(reader, path))
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror or error}.") from error
        except DamagedFileError as error:
            raise Error(f"{path} is damaged: {error}. {advice}") from error
        except _MALFORMED as error:
            raise Error(f"{path} is damaged: its header is invalid ({describe(error)}). {advice}") from error
        yield found


def _verified_version(reader: TensorReader, path: PathLike) -> int:
    """Returns the file's format version, after checking that and every checksum."""
    version = reader.metadata.get(_VERSION_KEY)
    if version is None:
        raise Error(f"{path} is a safetensors file, but not a recording. `nbpkg.record` makes one.")
    if not version.isdecimal() or int(version) < 1:
        raise DamagedFileError("it has no valid version")
    if int(version) > VERSION:
        raise Error(
            f"{path} is a recording in format {version}, and this nbpkg reads up to {VERSION}. "
            "Upgrade nbpkg here, or record with this version."
        )
    if checksum(reader.metadata["step"]) != reader.metadata["checksum"]:
        raise DamagedFileError("its description does not match its checksum")
    for name in reader.names:
        reader.verify(name)
    return int(version)


def _read(reader: TensorReader, version: int) -> RecordingFile:
    step = json.loads(reader.metadata["step"])
    recording, rerun_errors = _read_step(reader, step, version)
    file = RecordingFile(recording, step["origin"], step["fingerprints"], rerun_errors)
    if second := step.get("second_step"):
        file.second_step = (
            NewWeights(second["random"], second["gain"]),
            _read_step(reader, second, version)[0],
        )
    return file


def _read_step(reader: TensorReader, step: Any, version: int) -> tuple[Recording, dict[Site, float]]:
    def tensor_key(fields: list[Any]) -> TensorKey:
        if (key := TensorKey(*fields)).name not in reader.names:
            raise DamagedFileError("a tensor is missing")
        return key

    recording, rerun_errors = on_disk(step["paths"], reader), {}
    for fields, stored, size, error in step["values"]:
        site = Site(*_tuples(fields))
        _index(recording.values)[site], rerun_errors[site] = tensor_key(stored), error
        if size is not None:
            recording.gradient_sizes[site] = size
    for tensors, name in [(recording.rng_outputs, "draws"), (recording.tie_breaks, "picks")]:
        for key, stored in step[name]:
            _index(tensors)[_tuples(key)] = list(map(tensor_key, stored))
    recording.rng_calls = set(_tuples(step["drawn"]))
    recording.differentiable = set(_tuples(step["attached"]))
    recording.dtypes = {
        (module, direction): name if name in ("tf32", "hf32") else _dtype(name)
        for module, direction, name in step["dtypes"]
    }
    recording.weight_dtypes = {name: _dtype(dtype) for name, dtype in step["stored"].items()}
    recording.call_checksums = step["settings"]
    if version == 1:
        recording.findings = list(map(finding_in, step["left_out"]))
    else:
        recording.findings = [Finding(*each) for each in step["findings"]]
    if version >= 3:
        _index(recording.by_value).update({name: tensor_key(each) for name, each in step["by_value"].items()})
        recording.dropout = list(_tuples(step["dropout"]))
    return recording, rerun_errors


def _index(tensors: MutableMapping[Any, Any]) -> dict[Any, Any]:
    assert isinstance(tensors, StoredDict)
    return tensors.index


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Error(f"The recording uses the dtype {name}, which this torch lacks.")
    return dtype
