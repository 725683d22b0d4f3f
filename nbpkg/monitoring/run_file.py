"""The files of a watched run: one for each rank, appended to at each step. docs/development.md has the format."""

import json
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nbpkg.errors import Error
from nbpkg.results.sharing import redact
from nbpkg.runtime.files import PathLike, as_path, check_output, damage_in, read_prefix, read_text, write_text

FORMAT, VERSION = "nbpkg-run", 1
MANIFEST = "run.json"
TORCH_IMPORTED = "torch-imported"  # an empty file, which helps to explain a run with no steps
HASH_MODULUS = 16_777_213  # of a batch of integers: the largest prime that float32 holds exactly
_OWN_FILE = re.compile(rf"rank\d+(-\d+)?\.(steps|batch\.safetensors)|step\d+|{TORCH_IMPORTED}")
_HEADER = struct.Struct("<III")  # the lengths of a frame's JSON and of its array, and their CRC-32


class Key(NamedTuple):
    """Identifies a tensor's statistics."""

    kind: str  # "forward", "backward", "weights", "unclipped", "gradient", "update" or "buffers"
    name: str
    offset: int  # of this rank's shard in the flattened tensor
    dtype: str


@dataclass
class Statistics:
    """The statistics of the tensors of one kind in one step, a row for each."""

    keys: list[Key]
    numel: np.ndarray  # for an update, the step count in the optimizer's state
    norm: np.ndarray  # for an update, its error as a multiple of the tolerance, or -1 if it was not checked
    samples: np.ndarray  # elements at positions that depend only on the tensor's size

    @property
    def names(self) -> list[str]:
        return [key.name for key in self.keys]

    def select(self, names: list[str]) -> "Statistics":
        index = {key.name: row for row, key in enumerate(self.keys)}
        rows = [index[name] for name in names]
        return Statistics(
            [self.keys[row] for row in rows], self.numel[rows], self.norm[rows], self.samples[rows]
        )


@dataclass
class RankStep:
    """One optimizer step of one rank."""

    values: dict[str, Any]
    statistics: dict[str, Statistics]
    width: int  # samples for each tensor

    def __getitem__(self, kind: str) -> Statistics:
        return self.statistics.get(kind) or Statistics(
            [], np.empty(0), np.empty(0), np.empty((0, self.width))
        )


def producer_of(module: str, norms: dict[str, float]) -> str:
    """Returns the module whose backward ran just before the gradient of this one's output was complete.

    `norms` has those of the outputs' gradients, in the order of backward. Nested modules that return one tensor have
    the same norm, and the innermost comes first.
    """
    earlier = list(norms)[: list(norms).index(module)]
    return next((name for name in earlier if norms[name] == norms[earlier[-1]]), "the loss")


def create_folder(path: PathLike, ranks: range | None = None) -> Path:
    """Prepares a folder for a run. The files of an earlier one, or of these of its ranks, move to `previous/`."""
    folder = as_path(path).absolute()
    check_output(folder / MANIFEST, lambda file: FORMAT.encode() in read_prefix(file, 100))
    if (folder / MANIFEST).exists():
        earlier = [file for file in folder.iterdir() if _OWN_FILE.fullmatch(file.name)]
        for file in (file for file in earlier if ranks is None or _rank_of(file) in ranks):
            _move_aside(file, folder / "previous")
    write_text(folder / MANIFEST, json.dumps({"format": FORMAT, "format_version": VERSION}) + "\n")
    return folder


def _move_aside(file: Path, archive: Path) -> None:
    """Moves a file into the first numbered folder of the archive that has none of its name."""
    target = next(
        archive / str(n) / file.name for n in count(1) if not (archive / str(n) / file.name).exists()
    )
    write_text(target.parent / MANIFEST, read_text(file.parent / MANIFEST, 2**16))
    try:
        file.rename(target)
    except FileNotFoundError:  # another node of the same job was faster
        return


def _rank_of(file: Path) -> int:
    return int(found[1]) if (found := re.match(r"rank(\d+)", file.name)) else 0


class Writer:
    """Appends frames to a rank's file. A frame repeats neither a key nor a value that the last one had."""

    def __init__(self, folder: Path, rank: int) -> None:
        names = (f"rank{rank}{f'-{n}' if n > 1 else ''}.steps" for n in count(1))  # a rank may be restarted
        self.path = next(folder / name for name in names if not (folder / name).exists())
        self.path.touch(exist_ok=False)
        self._numbers: dict[Key, int] = {}
        self._values: dict[str, Any] = {}

    def append(self, values: dict[str, Any], statistics: Iterable[Statistics] = ()) -> None:
        changed = {name: value for name, value in values.items() if self._values.get(name, ...) != value}
        self._values |= changed
        numbers, known = self._numbers, len(self._numbers)
        blocks = [
            np.column_stack(
                [[numbers.setdefault(key, len(numbers)) for key in x.keys], x.numel, x.norm, x.samples]
            )
            for x in statistics
        ]
        new = list(numbers)[known:]
        text = json.dumps({"keys": new, "values": redact(changed)}, separators=(",", ":")).encode()
        array = np.concatenate(blocks or [np.empty(0)]).astype("<f4")
        content = text + array.tobytes()
        with self.path.open("ab") as file:
            file.write(_HEADER.pack(len(text), array.nbytes, zlib.crc32(content)) + content)


def rank_files(path: PathLike) -> dict[int, list[Path]]:
    """Returns each rank's files, the largest first. Raises if the folder holds no run that this version can read."""
    folder = as_path(path)
    if not (folder / MANIFEST).is_file():
        raise Error(
            f"{path} is not a watched run: it has no {MANIFEST}. Make one with `nbpkg watch -o FOLDER`."
        )
    with damage_in(folder / MANIFEST):
        manifest = json.loads(read_text(folder / MANIFEST, 2**16))
        is_run, is_newer = manifest["format"] == FORMAT, manifest["format_version"] > VERSION
    if not is_run or is_newer:
        raise Error(f"{path} is not a run that this version of nbpkg can read. Upgrade nbpkg.")
    files = defaultdict(list)
    for file in sorted(folder.glob("rank[0-9]*.steps"), key=lambda file: -file.stat().st_size):
        files[_rank_of(file)].append(file)
    return dict(sorted(files.items()))


def _frames(path: Path) -> Iterator[RankStep]:
    """Yields the complete frames. A job that is running, or was killed, may have written a part of the last."""
    keys: list[Key] = []
    values: dict[str, Any] = {}
    offset = 0
    while True:
        with path.open(
            "rb"
        ) as file:  # not kept open, since a run may have more ranks than open files are allowed
            file.seek(offset)
            if len(header := file.read(_HEADER.size)) < _HEADER.size:
                return
            text_size, array_size, checksum = _HEADER.unpack(header)
            offset += _HEADER.size + text_size + array_size
            if offset > path.stat().st_size:
                return
            content = file.read(text_size + array_size)
        with damage_in(path):
            if zlib.crc32(content) != checksum:
                raise ValueError("a step does not match its checksum")
            frame = json.loads(content[:text_size])
            keys += [Key(*key) for key in frame["keys"]]
            values = values | frame["values"]
            array = np.frombuffer(content[text_size:], "<f4").reshape(-1, 3 + values["samples"]).astype(float)
            found = [keys[number] for number in array[:, 0].astype(int).tolist()]
        rows_of = defaultdict(list)
        for row, key in enumerate(found):
            rows_of[key.kind].append(row)
        statistics = {
            kind: Statistics([found[row] for row in rows], array[rows, 1], array[rows, 2], array[rows, 3:])
            for kind, rows in rows_of.items()
        }
        yield RankStep(values, statistics, values["samples"])


class Reader:
    """Iterates over a rank's steps. Afterwards, `last` has the values of the last frame, such as how the job ended."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last: dict[str, Any] = {}

    def __iter__(self) -> Iterator[RankStep]:
        step = None
        for frame in _frames(
            self.path
        ):  # a frame is written before its update, which comes with the next frame
            self.last = frame.values
            if step:
                step.statistics["update"] = frame["update"]
                yield step
            step = frame if frame.values["step"] is not None else None
            frame.statistics.pop("update", None)
        if step:
            yield step
