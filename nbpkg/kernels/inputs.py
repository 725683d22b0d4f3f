"""Random inputs for kernels: values, indices and memory layouts."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nbpkg.errors import Unsupported
from nbpkg.kernels.pages import empty_on_huge_pages
from nbpkg.kernels.reproduce import HUGE_OFFSET, with_huge_strides

# The RNG is slower than most kernels, so a large tensor repeats this many values. It is prime, so that no stride
# lines up with it.
_PERIOD = 131_071
_ALIGNMENT = 512  # elements; no kernel requires more
_GUARD = 64  # elements after an offset tensor, to catch a kernel that writes past its end
HUGE_STRIDE = "huge_stride"  # a layout that needs too much memory to be one of `LAYOUTS`


class NoRoomForStride(Unsupported):
    """The device has too little memory for the layout `HUGE_STRIDE`."""


def _extreme(count: int, dtype: torch.dtype) -> Tensor:
    """Returns both signs and nearly every exponent, but no subnormals. Only float16 sums can overflow."""
    low, high = {torch.float16: (-14, 15.9), torch.float64: (-900, 900)}.get(dtype, (-100, 100))
    return torch.empty(count, dtype=torch.float64).uniform_(low, high).exp2() * torch.randn(count).sign()


def _nonfinite(count: int, dtype: torch.dtype) -> Tensor:
    values = torch.randn(count)
    special = torch.tensor([math.nan, math.inf, -math.inf]).repeat(1 + count // 1000)[:count]
    return values.index_put_((torch.randperm(count)[: len(special)],), special)


VALUES: dict[str, Callable[[int, torch.dtype], Tensor]] = {
    "normal": lambda count, dtype: torch.randn(count, dtype=torch.promote_types(dtype, torch.float32)),
    "positive": lambda count, dtype: torch.rand(count, dtype=torch.promote_types(dtype, torch.float32)),
    "extreme": _extreme,
    "nonfinite": _nonfinite,
}
PATTERNS = ["uniform", "same", "ball_query", "ends"]


def _on_meta_device() -> bool:
    return torch.empty(0).is_meta  # torch 2.7's `get_default_device` does not see `with torch.device("meta")`


def random_tensor(shape: Sequence[int], dtype: torch.dtype, values: str = "normal") -> Tensor:
    """Returns a tensor from one of the distributions in `VALUES`."""
    if _on_meta_device():
        return torch.empty(shape, dtype=dtype)
    return repeated(random_period(math.prod(shape), dtype, values), shape)


def random_period(count: int, dtype: torch.dtype, values: str) -> Tensor:
    """Returns the values that a random tensor of `count` elements repeats."""
    return VALUES[values](min(count, _PERIOD), dtype).to(dtype)


def repeated(period: Tensor, shape: Sequence[int]) -> Tensor:
    """Returns a new tensor that is filled with these values, over and over."""
    count, length = math.prod(shape), period.numel()
    if count == length:
        return period.reshape(shape).clone()
    flat, rest = empty_on_huge_pages([count], period.dtype), count % length
    flat[: count - rest].view(-1, length).copy_(period)
    flat[count - rest :] = period[:rest]
    return flat.view(shape)


def random_indices(shape: Sequence[int], size: int, pattern: str, dtype: str = "int32") -> Tensor:
    """Returns indices below `size`, in one of `PATTERNS`. The last dimension is one group of neighbours."""
    kind = getattr(torch, dtype)
    if _on_meta_device():
        return torch.empty(shape, dtype=kind)
    indices = torch.randint(max(size, 1), tuple(shape), dtype=kind)
    if pattern == "same" and indices.numel():
        indices.fill_(indices.flatten()[0].item())
    elif pattern == "ends":  # the first two and the last two
        indices = torch.randint(-2, 2, tuple(shape), dtype=kind) % max(size, 1)
    elif pattern == "ball_query" and indices.numel():  # a ball with too few points is padded with its first
        found = torch.randint(1, shape[-1] + 1, (*shape[:-1], 1))
        indices = indices.sort().values
        indices = torch.where(torch.arange(shape[-1]) < found, indices, indices[..., :1])
    return indices


def _innermost(tensor: Tensor, dim: int) -> Tensor:
    """Returns the same values, with `dim` innermost in memory."""
    return tensor.movedim(dim, -1).contiguous().movedim(-1, dim) if tensor.ndim > 1 else tensor


def _padding(tensor: Tensor) -> float:
    """Returns what to surround a tensor with. A kernel that reads out of bounds gets NaN, or a safe index."""
    return math.nan if tensor.is_floating_point() else 0


def _buffer_for(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.new_full(shape, _padding(tensor))


LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "contiguous": Tensor.contiguous,
    "transposed": lambda t: _innermost(t, -2),
    "channels_last": lambda t: _innermost(t, 1),
    "strided": lambda t: _buffer_for(t, *t.shape, 2)[..., 0].copy_(t),
    "padded": lambda t: _buffer_for(t, *t.shape[:-1], t.shape[-1] + 3)[..., :-3].copy_(t),
    "offset": lambda t: _buffer_for(t, t.numel() + 1 + _GUARD)[1:-_GUARD].view(t.shape).copy_(t),
}


def _with_huge_stride(tensor: Tensor) -> Tensor:
    """Returns floats with their rows so far apart that the last starts past `HUGE_OFFSET`."""
    rows = math.prod(tensor.shape[:-1])
    if rows < 2 or not tensor.is_floating_point():
        return tensor.contiguous()
    stride = math.ceil(max(HUGE_OFFSET / (rows - 1), tensor.shape[-1]) / _ALIGNMENT) * _ALIGNMENT
    strides = [stride * math.prod(tensor.shape[dim:-1]) for dim in range(1, tensor.ndim)]
    try:
        return with_huge_strides(tensor, [*strides, 1])
    except (OSError, RuntimeError) as error:
        raise NoRoomForStride(f"{tensor.device} has no room for a tensor with a huge stride") from error


def copy_with_strides(tensor: Tensor, like: Tensor, device: torch.device) -> Tensor:
    """Returns a copy on the device, with the strides and the alignment of `like`."""
    strides, offset = like.stride(), like.storage_offset()
    offset = offset and (offset % _ALIGNMENT or _ALIGNMENT)
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
    size = offset + (span if tensor.numel() else 0)
    buffer = torch.full([size], _padding(tensor), dtype=tensor.dtype, device=device)
    view = buffer.as_strided(tensor.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    view[distinct].copy_(tensor[distinct].to(device))
    return view


def with_layout(tensor: Tensor, layout: str, device: torch.device, like: Tensor | None = None) -> Tensor:
    """Moves a tensor to the device and applies the layout there, since a transfer would undo it.

    The layout "recorded" is that of `like`, which defaults to the tensor itself.
    """
    if layout == "recorded":
        return copy_with_strides(tensor, tensor if like is None else like, device)
    if not tensor.ndim or not tensor.numel():
        return tensor.to(device)
    if layout == "expanded":  # what `.sum().backward()` sends: one number, with strides of 0
        first = tensor[(slice(1),) * tensor.ndim]
        return first.clone().to(device).expand(tensor.shape)
    if layout == HUGE_STRIDE:
        return _with_huge_stride(tensor.to(device))
    return LAYOUTS[layout](tensor.to(device))
