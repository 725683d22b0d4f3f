"""`nbpkg.group_points`: input checks, and registration with autograd and torch.compile."""

from typing import Any

import torch
from torch import Tensor

from nbpkg.errors import Error
from nbpkg.kernels.kernel import installed
from nbpkg.kernels.ops.common import check_backend, check_tensors, run_backend
from nbpkg.kernels.ops.group_points.backends import BACKENDS
from nbpkg.runtime import private

EMPTY_GRADIENT = "Error! Input Tensor can not be a empty Tensor.\n"  # mx_driving's tests compare this text
_FEATURES = ("B", "C", "N")
_GRADIENT = ("B", "C", "npoints", "nsample")
_TINY = 2**13  # elements: up to this many, torch is faster than setting up the cpu backend
_HAS_NUMBA = installed("numba")  # searching for a missing package at each call would be slow


def group_points(features: Tensor, indices: Tensor, *, backend: str | None = None) -> Tensor:
    """Gathers the features of each group's points: `out[b, c, p, s] = features[b, c, indices[b, p, s]]`.

    Args:
        features: (B, C, N), of any floating-point dtype and layout. Half-precision gradients sum in float32.
        indices: (B, npoints, nsample), int32 or int64, each in [0, N).
        backend: "torch", "cpu", "triton" or "mx_driving". By default, the one for the tensors' device.
            "cpu" needs numba: `pip install "nbpkg[cpu]"`.

    Returns:
        A contiguous tensor of shape (B, C, npoints, nsample).

    Example:
        >>> features = torch.tensor([[[10.0, 20.0, 30.0]]])
        >>> nbpkg.group_points(features, torch.tensor([[[2, 0], [1, 1]]]))
        tensor([[[[30., 10.],
                  [20., 20.]]]])
    """
    check_backend("group_points", BACKENDS, backend)
    _check("features", features, _FEATURES, indices)
    if torch.compiler.is_compiling() or _needs_dispatcher(features):
        return _forward_op(features, indices, backend)
    return _forward(features, indices, backend)  # the dispatcher would take longer than a small case does


def _needs_dispatcher(tensor: Tensor) -> bool:
    """Returns whether autograd, a subclass or a tracer needs the call to go through the dispatcher."""
    return (
        (tensor.requires_grad and torch.is_grad_enabled())
        or type(tensor) is not Tensor
        or tensor.is_meta
        or private.is_traced()
    )


def _check(name: str, values: Tensor, dimensions: tuple[str, ...], indices: Tensor) -> None:
    check_tensors(indices, {name: values})
    if values.ndim != len(dimensions):
        raise Error(f"{name} must have the shape ({', '.join(dimensions)}), not {tuple(values.shape)}.")
    if indices.ndim != 3:
        raise Error(f"indices must have the shape (B, npoints, nsample), not {tuple(indices.shape)}.")
    if values.shape[0] != indices.shape[0]:
        raise Error(
            f"{name} and indices must share a batch size, and have {values.shape[0]} and {indices.shape[0]}."
        )


def _launch(backend: str | None, values: Tensor, indices: Tensor, size: int, is_forward: bool) -> Tensor:
    if backend is None and values.is_cpu:
        shape = values.shape
        if shape[1] * max(indices.numel(), shape[0] * size) <= _TINY or not _HAS_NUMBA:
            backend = "torch"
    return run_backend(BACKENDS, backend, values, indices, size, is_forward)


def _forward(features: Tensor, indices: Tensor, backend: str | None = None) -> Tensor:
    return _launch(backend, features, indices, features.shape[2], is_forward=True)


def _backward(gradient: Tensor, indices: Tensor, size: int, backend: str | None = None) -> Tensor:
    if not gradient.numel():
        raise Error(EMPTY_GRADIENT)
    _check("the gradient", gradient, _GRADIENT, indices)
    if gradient.shape[2:] != indices.shape[1:]:
        raise Error(
            f"A gradient of shape {tuple(gradient.shape)} does not fit indices of {tuple(indices.shape)}."
        )
    return _launch(backend, gradient, indices, size, is_forward=False)


@torch.library.custom_op("nbpkg::group_points", mutates_args=())
def _forward_op(features: Tensor, indices: Tensor, backend: str | None = None) -> Tensor:
    _check("features", features, _FEATURES, indices)
    return _forward(features, indices, backend)


_backward_op = torch.library.custom_op("nbpkg::group_points_backward", _backward, mutates_args=())
_forward_op.register_fake(lambda values, indices, *_: values.new_empty(*values.shape[:2], *indices.shape[1:]))
_backward_op.register_fake(lambda values, indices, size, *_: values.new_empty(*values.shape[:2], size))


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.size, ctx.backend = inputs[0].shape[2], inputs[-1]


def _forward_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    (indices,) = ctx.saved_tensors
    return _gradient(gradient, indices, ctx.size, ctx.backend), None, None


def _backward_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    """Differentiates the backward operator with the forward one, since each is the other's transpose."""
    return _forward_op(gradient, *ctx.saved_tensors, ctx.backend), None, None, None


def _gradient(gradient: Tensor, indices: Tensor, size: int, backend: str | None = None) -> Tensor:
    if torch.compiler.is_compiling() or _needs_dispatcher(gradient):
        return _backward_op(gradient, indices, size, backend)
    return _backward(gradient, indices, size, backend)


_forward_op.register_autograd(_forward_gradient, setup_context=_save_context)
_backward_op.register_autograd(_backward_gradient, setup_context=_save_context)


class AdsGroupPoints(torch.autograd.Function):
    """`group_points` under mx_driving's name and with its contract, so that its tests run as they are."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, indices: Tensor) -> Tensor:
        """Returns `group_points(features, indices)`, and saves what backward needs."""
        output = group_points(features, indices)
        ctx.for_backwards = (indices, features.shape[2])
        return output

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        """Returns the gradient of the features, and None for the indices."""
        if not grad_out.numel():
            raise Error(EMPTY_GRADIENT)
        return _gradient(grad_out, *ctx.for_backwards), None
