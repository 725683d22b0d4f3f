"""Tensors on disk: checksummed safetensors files, and a size-limited cache folder of them.

A tensor's name in a file is its checksum, so equal tensors are stored once. Nothing is ever unpickled.
torch is imported only when a tensor is stored or read, because `plan` uses the cache without it.
"""

import json
import math
import os
import tempfile
import time
from collections.abc import Hashable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from nbpkg.errors import Error
from nbpkg.runtime.files import PathLike, atomic_write

if TYPE_CHECKING:
    from torch import Tensor

_DTYPE_CODES = {
    "torch.float64": "F64",
    "torch.float32": "F32",
    "torch.float16": "F16",
    "torch.bfloat16": "BF16",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.int64": "I64",
    "torch.int32": "I32",
    "torch.int16": "I16",
    "torch.int8": "I8",
    "torch.uint64": "U64",
    "torch.uint32": "U32",
    "torch.uint16": "U16",
    "torch.uint8": "U8",
    "torch.bool": "BOOL",
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DEFAULT_CACHE_GIB = 8
_folder_sizes: dict[Path, tuple[int, float]] = {}  # each cache's bytes, and when it was last listed


class SizeLimitError(Error):
    """A file would exceed its size limit."""


class DamagedFileError(Error):
    """A file is truncated or corrupt. The message is a clause, such as "a tensor is missing"."""


def checksum(text: str, content: np.ndarray | None = None) -> str:
    """Returns the XXH3-64 of a text, followed by an array of bytes."""
    total = xxhash.xxh3_64(text.encode())
    if content is not None:
        total.update(content.data)
    return total.hexdigest()


def raw_bytes(array: "Tensor | np.ndarray") -> np.ndarray:
    """Returns the elements in row-major order, as a flat uint8 array that may share their memory."""
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    import torch

    dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()


class TensorKey(NamedTuple):
    """Identifies a stored tensor, and restores its memory layout."""

    name: str
    order: list[int]  # its dimensions as they are stored, outermost first
    is_complex: bool

    def restore(self, stored: "Tensor") -> "Tensor":
        import torch

        tensor = stored.permute([self.order.index(dim) for dim in range(stored.ndim)])
        return torch.view_as_complex(tensor) if self.is_complex else tensor


class _Entry(NamedTuple):
    dtype: Any
    code: str
    shape: list[int]
    offset: int
    size: int


class TensorWriter:
    """Streams tensors to a scratch file one at a time. The library's writer needs them all in memory."""

    def __init__(self, scratch: IO[bytes], limit: float = math.inf) -> None:
        self.metadata: dict[str, str] = {}
        self._scratch, self._limit, self._size = scratch, limit, 0
        self._entries: dict[str, _Entry] = {}

    def put(self, tensor: "Tensor") -> TensorKey:
        """Stores a tensor from any device. A sparse one becomes dense."""
        import torch

        dense = tensor.detach().to_dense()
        if dense.is_complex():
            dense = torch.view_as_real(dense.resolve_conj())
        if str(dense.dtype) not in _DTYPE_CODES:
            raise Error(f"A tensor of dtype {dense.dtype} cannot be stored.")
        order = sorted(range(tensor.ndim), key=lambda dim: -dense.stride()[dim])
        order += range(tensor.ndim, dense.ndim)
        dense = dense.permute(order)
        name = self._append(dense.dtype, _DTYPE_CODES[str(dense.dtype)], list(dense.shape), raw_bytes(dense))
        return TensorKey(name, order, tensor.is_complex())

    def put_bytes(self, content: np.ndarray) -> str:
        """Stores a flat uint8 array, and returns its name."""
        return self._append(content.dtype, "U8", [len(content)], content)

    def get(self, key: TensorKey) -> "Tensor":
        """Returns a new CPU tensor."""
        import torch

        entry = self._entries[key.name]
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        self._scratch.seek(entry.offset)
        self._scratch.readinto(raw_bytes(tensor).data)  # type: ignore[attr-defined]
        return key.restore(tensor)

    def save(self, file: IO[bytes]) -> None:
        """Writes the header and then the tensors, the widest dtypes first so that all are aligned."""
        entries = sorted(self._entries.items(), key=lambda item: -item[1].dtype.itemsize)
        header: dict[str, Any] = {"__metadata__": self.metadata}
        end = 0
        for name, entry in entries:
            offsets = [end, end + entry.size]
            header[name] = {"dtype": entry.code, "shape": entry.shape, "data_offsets": offsets}
            end += entry.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > _MAX_HEADER_BYTES or 8 + len(text) + end > self._limit:
            raise SizeLimitError("The file would exceed its size limit.")
        file.write(len(text).to_bytes(8, "little") + text)
        for _, entry in entries:
            self._scratch.seek(entry.offset)
            file.write(self._scratch.read(entry.size))

    def _append(self, dtype: Any, code: str, shape: list[int], content: np.ndarray) -> str:
        name = checksum(f"{code}{shape}", content)
        if name not in self._entries:
            if self._size + len(content) > self._limit:
                raise SizeLimitError("The file would exceed its size limit.")
            self._scratch.seek(self._size)
            self._scratch.write(content.data)
            self._entries[name] = _Entry(dtype, code, shape, self._size, len(content))
            self._size += len(content)
        return name


@contextmanager
def writing(path: PathLike, limit: float = math.inf, *, sync: bool = True) -> Iterator[TensorWriter]:
    """Yields a writer. If the block succeeds, its tensors and `metadata` replace `path` atomically."""
    with atomic_write(path) as temporary, tempfile.TemporaryFile(dir=temporary.parent) as scratch:
        writer = TensorWriter(scratch, limit)
        yield writer
        with temporary.open("wb") as file:
            writer.save(file)
            if sync:
                file.flush()
                os.fsync(file.fileno())


class TensorReader:
    """Reads tensors from a file as they are needed. Raises DamagedFileError if its header or length is wrong."""

    def __init__(self, path: Path, framework: str = "pt") -> None:
        try:
            self._file = safe_open(path, framework)
        except SafetensorError as error:
            raise DamagedFileError(f"it is cut short, too long or has a broken header ({error})") from error
        self.metadata: dict[str, str] = self._file.metadata() or {}
        self.names = set(self._file.keys())

    def close(self) -> None:
        self._file.__exit__(None, None, None)

    def get(self, key: TensorKey) -> "Tensor":
        """Returns a new CPU tensor. It does not check the checksum: call `verify` on `names` first."""
        return key.restore(self._file.get_tensor(key.name).clone())  # the library's is a view of the file

    def verify(self, name: str) -> Any:
        """Returns an array as it is stored, or raises DamagedFileError if it differs from what was written."""
        try:
            array, code = self._file.get_tensor(name), self._file.get_slice(name).get_dtype()
        except (SafetensorError, AttributeError, TypeError) as error:  # missing, or of an unknown dtype
            raise DamagedFileError(f"a tensor cannot be read ({error})") from error
        if checksum(f"{code}{list(array.shape)}", raw_bytes(array)) != name:
            raise DamagedFileError("a tensor does not match its checksum")
        return array


class StoredDict(MutableMapping[Any, Any]):
    """A dict of tensors, or of lists of tensors, that holds only their keys in memory."""

    def __init__(self, store: TensorWriter | TensorReader) -> None:
        self.store = store
        self.index: dict[Any, TensorKey | list[TensorKey]] = {}

    def __getitem__(self, name: Hashable) -> Any:
        keys = self.index[name]
        return list(map(self.store.get, keys)) if isinstance(keys, list) else self.store.get(keys)

    def __setitem__(self, name: Hashable, value: "Tensor | list[Tensor]") -> None:
        assert isinstance(self.store, TensorWriter)
        put = self.store.put
        self.index[name] = list(map(put, value)) if isinstance(value, list) else put(value)

    def __delitem__(self, name: Hashable) -> None:
        del self.index[name]

    def __contains__(self, name: object) -> bool:
        return name in self.index

    def __iter__(self) -> Iterator[Any]:
        return iter(self.index)

    def __len__(self) -> int:
        return len(self.index)


@dataclass
class DiskCache:
    """A folder of entries that processes can share. Each holds a text and any number of uint8 arrays.

    Attributes:
        suffix: Marks the entries. No other file in the folder is ever removed.
        max_bytes: Past this, the least recently used entries are evicted. By default `NBPKG_CACHE_GIB`.
    """

    folder: Path
    suffix: str
    max_bytes: int | None = None

    def read(self, key: str) -> tuple[str, list[np.ndarray]] | None:
        """Returns an entry's text and arrays, or None if it is missing or damaged."""
        path = self._path(key)
        try:
            reader = TensorReader(path, "numpy")
            names = reader.metadata.get("arrays", "")
            if reader.metadata.get("checksum") != checksum(key + names):
                return None
            text, *arrays = map(reader.verify, names.split())
        except (OSError, DamagedFileError):
            return None
        with suppress(OSError):
            os.utime(path)  # marks it as recently used
        return text.tobytes().decode(), arrays

    def write(self, key: str, text: str, arrays: Sequence[np.ndarray] = ()) -> None:
        """Stores an entry, unless it is larger than the whole cache. Raises Error if it cannot be written."""
        path, limit = self._path(key), self.max_bytes or _default_cache_bytes()
        with suppress(SizeLimitError):
            with writing(path, limit, sync=False) as writer:
                names = " ".join(map(writer.put_bytes, [np.frombuffer(text.encode(), np.uint8), *arrays]))
                writer.metadata = {"arrays": names, "checksum": checksum(key + names)}
            with suppress(OSError):  # another process evicted it first
                self._evict(path.stat().st_size, limit)

    def _path(self, key: str) -> Path:
        return self.folder / (xxhash.xxh3_128_hexdigest(key.encode()) + self.suffix)

    def _evict(self, added: int, limit: int) -> None:
        """Listing is slow, so it is done when our own count is over, and every 2 s for others' writes."""
        total, listed_at = _folder_sizes.get(self.folder, (limit, 0.0))
        total += added
        if total > limit or time.time() > listed_at + 2:
            entries = []
            for path in self.folder.glob(f"*{self.suffix}"):
                with suppress(OSError):
                    status = path.stat()
                    entries.append((status.st_mtime_ns, status.st_size, path))
            total, listed_at = sum(size for _, size, _ in entries), time.time()
            for _, size, path in sorted(entries):
                if total > limit:
                    path.unlink(missing_ok=True)
                    total -= size
        _folder_sizes[self.folder] = total, listed_at


def _default_cache_bytes() -> int:
    setting = os.environ.get("NBPKG_CACHE_GIB") or _DEFAULT_CACHE_GIB
    try:
        return int(float(setting) * 2**30)
    except (ValueError, OverflowError):
        raise Error(f"NBPKG_CACHE_GIB must be a number. Got {setting!r}.") from None
