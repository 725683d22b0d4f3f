"""Cache entries on disk: safetensors files with a checksum. Nothing in one is ever unpickled or run."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import safe_open
from safetensors.numpy import save_file

from nbpkg.kernels.golden.keys import raw_bytes
from nbpkg.runtime.files import replacing

SUFFIX = ".golden"
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset}
_sizes: dict[Path, tuple[int, float]] = {}  # of each folder: its bytes, and when they were last counted


def _pack(value: Any, blobs: list[np.ndarray]) -> Any:
    """Returns a tree that JSON can hold, and appends the bytes of each array in it to `blobs`."""
    kind = type(value)

    def blob(array: Any) -> int:
        blobs.append(raw_bytes(array))
        return len(blobs) - 1

    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _CONTAINERS.values():
        return [kind.__name__, [_pack(item, blobs) for item in value]]
    if kind is dict:
        return ["dict", [_pack(item, blobs) for item in value.items()]]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is bytes:
        return ["bytes", blob(np.frombuffer(value, np.uint8))]
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
        return [
            "array" if kind is np.ndarray else "scalar",
            blob(np.asarray(value)),
            value.dtype.str,
            value.shape,
        ]
    if kind is torch.Tensor and value.layout == torch.strided and value.grad_fn is None:
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", blob(value), dtype, value.shape, str(value.device), value.requires_grad]
    raise TypeError(f"this {kind.__name__} cannot be stored without pickling")


def _unpack(node: Any, blobs: list[np.ndarray]) -> Any:
    match node:
        case ["dict", items]:
            return dict(_unpack(item, blobs) for item in items)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", index]:
            return blobs[index].tobytes()
        case ["array" | "scalar" as kind, index, dtype, shape]:
            array = blobs[index].view(dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case ["tensor", index, dtype, shape, device, requires_grad]:
            kind, data = getattr(torch, dtype), torch.from_numpy(blobs[index])
            tensor = data.view(kind).view(shape) if len(data) else torch.empty(shape, dtype=kind)
            return tensor.to(device).requires_grad_(requires_grad)
        case [kind, items]:
            return _CONTAINERS[kind](_unpack(item, blobs) for item in items)
    return node


def _checksum(name: str, tree: str, blobs: list[np.ndarray]) -> str:
    total = xxhash.xxh3_128((name + tree).encode())
    for each in blobs:
        total.update(each.data)
    return total.hexdigest()


def read(path: Path) -> Any:
    """Returns the stored value, or None if the entry is absent or damaged."""
    try:
        with safe_open(path, "numpy") as file:
            about = file.metadata()
            blobs = [file.get_tensor(str(index)) for index in range(len(file.keys()))]
        if about["checksum"] != _checksum(path.name, about["tree"], blobs):
            return None
        value = _unpack(json.loads(about["tree"]), blobs)
    except Exception:
        return None
    with suppress(OSError):
        os.utime(path)  # the least recently used go first
    return value


def write(path: Path, value: Any, largest: int, cap: int) -> None:
    """Stores `value` unless it is larger than `largest`, and keeps the folder within `cap` bytes."""
    blobs: list[np.ndarray] = []
    tree = json.dumps(_pack(value, blobs))
    if sum(each.nbytes for each in blobs) + len(tree) <= min(largest, cap):
        about = {"tree": tree, "checksum": _checksum(path.name, tree, blobs)}
        with replacing(path) as draft:
            save_file({str(index): each for index, each in enumerate(blobs)}, draft, about)
            added = draft.stat().st_size
        _trim(path.parent, added, cap)


def _trim(folder: Path, added: int, cap: int) -> None:
    """Removes the least recently used entries until the folder is within `cap` bytes.

    Listing the folder is slow, so it is done when our own count says so, and now and then for others' writes.
    """
    total, counted = _sizes.get(folder, (cap, 0.0))
    total += added
    if total > cap or time.time() > counted + 2:
        entries = []
        for path in folder.glob(f"*{SUFFIX}"):
            with suppress(OSError):  # another process got there first
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        total, counted = sum(size for _, size, _ in entries), time.time()
        for _, size, path in sorted(entries):
            if total > cap:
                path.unlink(missing_ok=True)
                total -= size
    _sizes[folder] = total, counted
