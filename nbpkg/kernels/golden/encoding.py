"""Convert a result to JSON and byte arrays, and back, without pickle."""

from typing import Any

import numpy as np
import torch

from nbpkg.kernels.golden.keys import UncacheableError
from nbpkg.runtime.tensor_store import raw_bytes

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset, "dict": dict}


def encode(value: Any, blobs: list[np.ndarray]) -> Any:
    """Returns a tree that JSON can hold, and appends the bytes of each array in it to `blobs`."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _CONTAINERS.values():
        return [kind.__name__, [encode(item, blobs) for item in (value.items() if kind is dict else value)]]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is bytes:
        array, node = np.frombuffer(value, np.uint8), ["bytes"]
    elif (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
        array, node = (
            np.asarray(value),
            ["array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape],
        )
    elif kind is torch.Tensor and value.layout == torch.strided and value.grad_fn is None:
        dtype = str(value.dtype).removeprefix("torch.")
        array, node = value, ["tensor", dtype, value.shape, str(value.device), value.requires_grad]
    else:
        raise UncacheableError(f"this {kind.__name__} cannot be stored without pickling")
    blobs.append(raw_bytes(array))
    return [*node, len(blobs) - 1]


def decode(node: Any, blobs: list[np.ndarray]) -> Any:
    match node:
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", index]:
            return blobs[index].tobytes()
        case ["array" | "scalar" as kind, dtype, shape, index]:
            array = blobs[index].view(dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case ["tensor", name, shape, device, requires_grad, index]:
            dtype, data = getattr(torch, name), torch.from_numpy(blobs[index])
            tensor = data.view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)
            return tensor.to(device).requires_grad_(requires_grad)
        case [kind, items]:
            return _CONTAINERS[kind](decode(item, blobs) for item in items)
    return node
