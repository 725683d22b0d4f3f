"""What the public functions of operators with indices share."""

from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Error, Unsupported, suggest
from nbpkg.kernels.kernel import Kernel, default_backend
from nbpkg.runtime.devices import FLOAT_TYPES
from nbpkg.runtime.dtypes import dtype_name


def check_tensors(indices: Tensor, floats: dict[str, Tensor]) -> None:
    """Refuses all but integer indices and floating tensors of one dtype, dense and on one device."""
    for name, tensor in {"indices": indices, **floats}.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise Error(f"{name} must be a dense tensor, not a {type(tensor).__name__}.")
        if tensor.device != indices.device:
            raise Error(
                f"{name} and indices must share a device, and are on {tensor.device} and {indices.device}."
            )
    if indices.dtype not in (torch.int32, torch.int64):
        raise Error(f"The dtype of indices must be int32 or int64, not {dtype_name(indices.dtype)}.")
    dtypes = [dtype_name(tensor.dtype) for tensor in floats.values()]
    if len(set(dtypes)) > 1 or dtypes[0] not in FLOAT_TYPES:
        raise Error(f"{' and '.join(floats)} must be of one floating type, not {' and '.join(dtypes)}.")


def run_backend(kernel: Kernel, backend: str | None, values: Tensor, *others: Any) -> Any:
    """Runs the named back end. With no name it is the device's own, or the portable one where that cannot run."""
    if backend is not None and backend not in kernel.backends:
        raise Error(f"{kernel.name} has no back end {backend!r}. {suggest(backend, kernel.backends)}")
    try:
        return kernel.backends[backend or default_backend(kernel.backends, values.device)](values, *others)
    except Unsupported:
        if backend:
            raise
        return kernel.backends["torch"](values, *others)
