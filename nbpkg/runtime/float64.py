"""Float64 references: upcasting, the size of a rounding error, and perturbing values by one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nbpkg.runtime import tf32
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dispatch import is_view, written_tensors
from nbpkg.runtime.private import TorchDispatchMode

HALVES = (torch.float16, torch.bfloat16)
# The operators that select along a dimension, and which of their outputs holds the indices. A tie may go either
# way, so these indices can differ from the reference's and still be correct.
INDEX_OUTPUT = {
    "topk": 1,
    "sort": 1,
    "max": 1,
    "min": 1,
    "kthvalue": 1,
    "median": 1,
    "argmax": 0,
    "argmin": 0,
}


def selected_values(tensor: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    """Returns the values that the indices from one of `INDEX_OUTPUT` select, in the shape of the indices."""
    if dim is None or not tensor.ndim:
        return tensor.flatten()[indices]
    with_dim = indices if indices.ndim == tensor.ndim else indices.unsqueeze(dim)
    return tensor.gather(dim, with_dim).reshape(indices.shape)


def is_inexact(value: Tensor | torch.dtype) -> bool:
    """Returns whether a tensor or a dtype is floating-point or complex."""
    dtype = value if isinstance(value, torch.dtype) else value.dtype
    return dtype.is_floating_point or dtype.is_complex


def with_precision(dtype: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """Returns `precision` for a floating-point dtype, its complex form for a complex one, and others unchanged."""
    if dtype.is_complex:
        return torch.promote_types(precision, torch.complex64)
    return precision if dtype.is_floating_point else dtype


def float64_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns float64 or complex128, or an integer dtype unchanged."""
    return with_precision(dtype, torch.float64)


def to_cpu(tensor: Tensor) -> Tensor:
    """Like `tensor.cpu()`, but also works inside a dispatch mode."""
    return tensor if tensor.is_cpu else torch.ops.aten._to_copy(tensor, device=CPU)


def to_float64(tensor: Tensor) -> Tensor:
    """Returns the tensor on the CPU, in its `float64_dtype`. It is copied only if it has to be."""
    tensor, dtype = to_cpu(tensor), float64_dtype(tensor.dtype)
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def as_real(tensor: Tensor) -> Tensor:
    """Returns a complex tensor as pairs of real numbers, and any other unchanged."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def unit_roundoff(dtype: torch.dtype | str) -> float:
    """Returns the largest relative error of one rounding to a dtype, or to a format such as "tf32".

    For float64 it is doubled, since the reference then has the same error.
    """
    if isinstance(dtype, str):
        return tf32.ROUNDOFF[dtype]
    eps = torch.finfo(dtype).eps
    return eps if dtype == torch.float64 else eps / 2


def smallest_subnormal(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps


def perturb(tensor: Tensor, by: float, seed: int = 0) -> Tensor:
    """Adds independent noise to each element of a float64 tensor, with a relative size of up to `by`.

    With the same seed, `-by` moves each element in the opposite direction.
    """
    if not by or not is_inexact(tensor) or tensor.layout != torch.strided:
        return tensor
    generator = torch.Generator().manual_seed(seed)
    noise = torch.empty(tensor.shape, dtype=torch.float32).uniform_(-1, 1, generator=generator)
    perturbed = tensor * noise.double().mul_(by).add_(1)
    if tensor.is_floating_point() and tensor.numel() and tensor.min() >= 0 and tensor.max() <= 1:
        perturbed.clamp_(max=1)  # probabilities stay valid
    return perturbed


def round_scaled(tensor: Tensor, roundoff: float, scale: float) -> Tensor:
    """Rounds float32 or float64 values with a relative error of up to `roundoff`, on a grid scaled by `scale` < 1.

    Each scale gives different errors. Unlike `perturb`, and like real rounding, it keeps equal values equal.
    """
    if tensor.is_complex():
        return torch.view_as_complex(round_scaled(as_real(tensor), roundoff, scale))
    digits, bits = (24, torch.int32) if tensor.dtype == torch.float32 else (53, torch.int64)
    dropped = digits - max(2, round(-math.log2(roundoff)))
    if dropped < 1:
        return tensor
    # Negative values get a different grid, or the errors of x and −x would cancel in every sum.
    factors = tensor.sign().mul_(scale / 13).add_(scale * 12 / 13)
    scaled = tensor * factors
    scaled.view(bits).add_(1 << (dropped - 1)).bitwise_and_(-(1 << dropped))
    return scaled.div_(factors)


@contextmanager
def float64_by_default() -> Iterator[None]:
    """Makes float64 torch's default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class Float64Mode(TorchDispatchMode):
    """Runs every operator in float64, whatever dtype it asks for. Use it with `float64_by_default`."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(func):
            return func(*args, **kwargs)
        written = written_tensors(func, args, kwargs)

        def upcast(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [upcast(each) for each in value]
            if isinstance(value, torch.dtype):
                return float64_dtype(value)
            if isinstance(value, Tensor) and not any(value is each for each in written):
                return self.upcast(value)
            return value

        return self.run(func, upcast(args), {key: upcast(value) for key, value in kwargs.items()})

    def upcast(self, tensor: Tensor) -> Tensor:
        """Converts a tensor that an operator only reads."""
        return tensor.to(float64_dtype(tensor.dtype)) if is_inexact(tensor) else tensor

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls an operator on its upcast arguments."""
        return func(*args, **kwargs)
