"""Input checks, backend dispatch and vendor limits that the operators share."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Error, Unsupported, require, suggest
from nbpkg.kernels.kernel import default_backend
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name

HALF_OR_SINGLE = (torch.float16, torch.float32)
TRAINING_DTYPES = ("float32", "float16", "bfloat16")
_FLOATS, _INTEGERS = set(FLOAT_TYPES.values()), (torch.int32, torch.int64)
_VENDOR_DEVICE = "npu"  # tests change it, to call the vendor's backends on a CPU


def upcast(tensor: Tensor) -> Tensor:
    """Returns the tensor in float32, unless it is wider already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def check_tensors(indices: Tensor, floats: dict[str, Tensor]) -> None:
    """Requires integer indices and floating-point tensors of one dtype, all dense and on one device."""
    for name, tensor in (("indices", indices), *floats.items()):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise Error(f"{name} must be a dense tensor, not a {type(tensor).__name__}.")
    if indices.dtype not in _INTEGERS:
        raise Error(f"The dtype of indices must be int32 or int64, not {dtype_name(indices.dtype)}.")
    dtype = None
    for name, tensor in floats.items():
        dtype = dtype or tensor.dtype
        if tensor.dtype != dtype or dtype not in _FLOATS:
            given = " and ".join(dtype_name(each.dtype) for each in floats.values())
            raise Error(
                f"{' and '.join(floats)} need one floating-point dtype ({', '.join(FLOAT_TYPES)}), not {given}."
            )
        if tensor.device != indices.device:
            raise Error(
                f"{name} and indices must share a device, and are on {tensor.device} and {indices.device}."
            )


def check_range(indices: Tensor, size: int) -> None:
    """Requires indices in [0, size). This synchronizes the device, but prevents out-of-bounds reads."""
    if indices.numel():
        low, high = torch.aminmax(indices)
        if low.item() < 0 or high.item() >= size:
            values = indices.cpu().long()
            position = ((values < 0) | (values >= size)).nonzero()[0].tolist()
            raise Error(
                f"indices{position} is {values[tuple(position)].item()}, outside the range [0, {size})."
            )


def check_backend(operator: str, backends: Mapping[str, Any], backend: str | None) -> None:
    if backend is not None and backend not in backends:
        raise Error(f"{operator} has no backend {backend!r}. {suggest(backend, backends)}")


def run_backend(
    backends: Mapping[str, Callable[..., Any]], backend: str | None, values: Tensor, *others: Any
) -> Any:
    """Runs the named backend, or else the device's default, falling back to "torch" if that is unsupported."""
    try:
        return backends[backend or default_backend(backends, values.device)](values, *others)
    except Unsupported:
        if backend:
            raise
        return backends["torch"](values, *others)


def vendor_module(
    name: str,
    floats: Tensor,
    limits: dict[str, bool],
    dtypes: tuple[torch.dtype, ...] = (*HALF_OR_SINGLE, torch.bfloat16),
    indices: Tensor | None = None,
) -> ModuleType:
    """Returns torch_npu or mx_driving, or raises Unsupported with the first limit that does not hold.

    The vendor's kernels check few of their own limits.
    """
    limits = {
        "tensors on an NPU": floats.device.type == _VENDOR_DEVICE,
        " or ".join(map(dtype_name, dtypes)): floats.dtype in dtypes,
        "tensors that are not empty": floats.numel() > 0 and (indices is None or indices.numel() > 0),
        "int32 indices": indices is None or indices.dtype == torch.int32,
        **limits,
    }
    if broken := [limit for limit, holds in limits.items() if not holds]:
        raise Unsupported(f"{name} needs {broken[0]}.")
    return require(name, name.replace("_", "-"))  # late, since importing mx_driving redirects torch.cuda
