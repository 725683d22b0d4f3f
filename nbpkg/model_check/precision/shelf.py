"""Tensors that go to disk one at a time, and come back one at a time, as one safetensors file.

The library's own writer wants every tensor at once. A tensor's name is its checksum, so equal ones are kept once.
"""

import json
import math
import os
from collections.abc import Hashable, Iterator, MutableMapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from nbpkg.errors import Error
from nbpkg.model_check.precision.sketch import real

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000  # the format's own limit


class TooLarge(Error):
    """A shelf has reached its limit."""


class Ticket(NamedTuple):
    """What it takes to get a tensor back, with its layout in memory."""

    name: str
    order: list[int]  # its dimensions as they are stored, from the outermost in
    is_complex: bool


class _Entry(NamedTuple):
    code: str
    shape: list[int]
    start: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.code].itemsize


class Shelf:
    """Tensors in an open file."""

    def __init__(self, file: IO[bytes], limit: float = math.inf) -> None:
        self.file, self.limit, self.size = file, limit, 0
        self._entries: dict[str, _Entry] = {}

    def put(self, tensor: Tensor) -> Ticket:
        dense = real(tensor).resolve_neg()
        if dense.dtype not in _CODES:
            raise Error(f"A tensor of the type {dense.dtype} cannot be recorded.")
        order = sorted(range(tensor.ndim), key=lambda dim: -dense.stride()[dim])
        order += range(tensor.ndim, dense.ndim)
        dense = dense.permute(order)
        entry = _Entry(_CODES[dense.dtype], list(dense.shape), self.size)
        flat = dense.contiguous().as_strided([dense.numel()], [1])
        content = flat.view(torch.uint8).numpy().data
        name = _checksum(entry, content)
        if name not in self._entries:
            if self.size + entry.size > self.limit:
                raise TooLarge("The recording is over its limit.")
            self.file.seek(self.size)
            self.file.write(content)
            self._entries[name], self.size = entry, self.size + entry.size
        return Ticket(name, order, tensor.is_complex())

    def get(self, ticket: Ticket) -> Tensor:
        entry = self._entries[ticket.name]
        dense = self._read(entry).view(_DTYPES[entry.code]).view(entry.shape)
        dense = dense.permute([ticket.order.index(dim) for dim in range(dense.ndim)])
        return torch.view_as_complex(dense) if ticket.is_complex else dense

    def save(self, path: Path, metadata: dict[str, str]) -> None:
        """Writes the header, which is known only now, and the tensors behind it: the widest first, to align."""
        entries = sorted(self._entries.items(), key=lambda each: -_DTYPES[each[1].code].itemsize)
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for name, entry in entries:
            header[name] = {
                "dtype": entry.code,
                "shape": entry.shape,
                "data_offsets": [end, end + entry.size],
            }
            end += entry.size
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > _LONGEST_HEADER or 8 + len(text) + end > self.limit:
            raise TooLarge("The recording is over its limit.")
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for _, entry in entries:
                file.write(self._read(entry).numpy().data)
            file.flush()
            os.fsync(file.fileno())

    def load(self, header: dict[str, Any], start: int) -> None:
        """Takes in the tensors that a header lists. Raises ValueError unless each is whole and unchanged."""
        for name, listed in header.items():
            if name != "__metadata__":
                self._entries[name] = _Entry(
                    listed["dtype"], listed["shape"], start + listed["data_offsets"][0]
                )
        self.size = start + sum(entry.size for entry in self._entries.values())
        found = os.fstat(self.file.fileno()).st_size
        if found != self.size:
            how = "it is cut short" if found < self.size else "it is too long"
            raise ValueError(f"{how}, with {found:,} bytes in place of {self.size:,}")
        for name, entry in self._entries.items():
            if not 0 <= entry.size <= found or _checksum(entry, self._read(entry).numpy().data) != name:
                raise ValueError("a tensor does not match its checksum")

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket.name in self._entries

    def _read(self, entry: _Entry) -> Tensor:
        content = torch.empty(entry.size, dtype=torch.uint8, device="cpu")
        self.file.seek(entry.start)
        if self.file.readinto(content.numpy().data) != entry.size:  # type: ignore[attr-defined]
            raise Error("The recording is cut short.")
        return content


def read_header(file: IO[bytes]) -> tuple[dict[str, Any], int] | None:
    """Returns a file's header and where its tensors start, or None if it does not begin as safetensors do."""
    length = int.from_bytes(file.read(8), "little")
    if length > _LONGEST_HEADER or file.read(1) != b"{":
        return None
    text = b"{" + file.read(max(length - 1, 0))
    if len(text) < length:
        raise ValueError("it is cut short, within its header")
    return json.loads(text), 8 + length


def _checksum(entry: _Entry, content: memoryview) -> str:
    digest = xxhash.xxh3_64(f"{entry.code}{entry.shape}".encode())
    digest.update(content)
    return digest.hexdigest()


class Shelved(MutableMapping[Any, Any]):
    """A dict of tensors, or of lists of them, that holds only their tickets."""

    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf
        self.tickets: dict[Any, Ticket | list[Ticket]] = {}

    def __getitem__(self, key: Hashable) -> Any:
        held = self.tickets[key]
        return self.shelf.get(held) if isinstance(held, Ticket) else [self.shelf.get(each) for each in held]

    def __setitem__(self, key: Hashable, value: Tensor | list[Tensor]) -> None:
        put = self.shelf.put
        self.tickets[key] = put(value) if isinstance(value, Tensor) else [put(each) for each in value]

    def __delitem__(self, key: Hashable) -> None:
        del self.tickets[key]

    def __contains__(self, key: object) -> bool:
        return key in self.tickets

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tickets)

    def __len__(self) -> int:
        return len(self.tickets)
