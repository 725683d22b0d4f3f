"""Making inputs: their values, their indices and their layout in memory."""

import math
from collections.abc import Callable, Sequence

import torch

from nbpkg.kernels.pages import empty_on_huge_pages

# Drawing numbers costs more than most kernels do, so a large tensor repeats this many. It is a prime, so that
# no stride of a tensor falls in step with it.
_PERIOD = 131_071
_ALIGNMENT = 512  # elements; no kernel asks for more
_GUARD = 64  # elements after an offset tensor, for a kernel that runs over its end to spoil


def _extreme(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Draws both signs and nearly every exponent. Only float16's sums can overflow, and none is subnormal."""
    low, high = {torch.float16: (-14, 15.9), torch.float64: (-900, 900)}.get(dtype, (-100, 100))
    return torch.empty(count, dtype=torch.float64).uniform_(low, high).exp2() * torch.randn(count).sign()


def _nonfinite(count: int, dtype: torch.dtype) -> torch.Tensor:
    values = torch.randn(count)
    special = torch.tensor([math.nan, math.inf, -math.inf]).repeat(1 + count // 1000)[:count]
    return values.index_put_((torch.randperm(count)[: len(special)],), special)


VALUES: dict[str, Callable[[int, torch.dtype], torch.Tensor]] = {
    "normal": lambda count, dtype: torch.randn(count, dtype=torch.promote_types(dtype, torch.float32)),
    "positive": lambda count, dtype: torch.rand(count, dtype=torch.promote_types(dtype, torch.float32)),
    "extreme": _extreme,
    "nonfinite": _nonfinite,
}


def _sizing_up() -> bool:
    return torch.empty(0).is_meta  # torch 2.7's `get_default_device` does not see `with torch.device("meta")`


def draw(shape: Sequence[int], dtype: torch.dtype, values: str = "normal") -> torch.Tensor:
    if _sizing_up():
        return torch.empty(shape, dtype=dtype)
    count = math.prod(shape)
    pool = VALUES[values](min(count, _PERIOD), dtype).to(dtype)
    if count <= _PERIOD:
        return pool.view(shape)
    flat, rest = empty_on_huge_pages([count], dtype), count % _PERIOD
    flat[: count - rest].view(-1, _PERIOD).copy_(pool)
    flat[count - rest :] = pool[:rest]
    return flat.view(shape)


PATTERNS = ["uniform", "same", "ball_query", "ends"]


def draw_indices(shape: Sequence[int], size: int, pattern: str, dtype: str = "int32") -> torch.Tensor:
    """Draws indices into `size` things. The last dimension is one group of neighbours."""
    kind = getattr(torch, dtype)
    if _sizing_up():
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


def _stored_in_order(tensor: torch.Tensor, moved: int) -> torch.Tensor:
    """Returns the same tensor, with dimension `moved` innermost in memory."""
    return tensor.movedim(moved, -1).contiguous().movedim(-1, moved) if tensor.ndim > 1 else tensor


def _within(tensor: torch.Tensor, shape: Sequence[int], cut: Callable[..., torch.Tensor]) -> torch.Tensor:
    """Returns a copy inside a larger buffer. A kernel that reads the rest gets NaN, or a safe index."""
    filler = math.nan if tensor.is_floating_point() else 0
    return cut(tensor.new_full(tuple(shape), filler)).copy_(tensor)


LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "contiguous": torch.Tensor.contiguous,
    "transposed": lambda t: _stored_in_order(t, -2),
    "channels_last": lambda t: _stored_in_order(t, 1),
    "strided": lambda t: _within(t, (*t.shape, 2), lambda whole: whole[..., 0]),
    "padded": lambda t: _within(t, (*t.shape[:-1], t.shape[-1] + 3), lambda whole: whole[..., :-3]),
    "offset": lambda t: _within(t, (t.numel() + 1 + _GUARD,), lambda whole: whole[1:-_GUARD].view(t.shape)),
}


def laid_out_like(tensor: torch.Tensor, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a copy on the device, with another's strides and its alignment. Floating gaps hold NaN."""
    strides, offset = like.stride(), like.storage_offset()
    offset = offset and (offset % _ALIGNMENT or _ALIGNMENT)
    span = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, strides, strict=True))
    filler = math.nan if tensor.is_floating_point() else 0
    buffer = torch.full([offset + (span if tensor.numel() else 0)], filler, dtype=tensor.dtype, device=device)
    view = buffer.as_strided(tensor.shape, strides, offset)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    view[distinct].copy_(tensor[distinct].to(device))
    return view


def laid_out(
    tensor: torch.Tensor, layout: str, device: torch.device, like: torch.Tensor | None = None
) -> torch.Tensor:
    """Moves a tensor to the device and lays it out there, since a transfer would undo the layout.

    The layout "recorded" is the tensor's own, or that of the one that it is `like`.
    """
    if layout == "recorded":
        return laid_out_like(tensor, tensor if like is None else like, device)
    if not tensor.ndim or not tensor.numel():
        return tensor.to(device)
    if layout == "expanded":  # what `.sum().backward()` sends: one number, with strides of 0
        first = tensor[(slice(1),) * tensor.ndim]
        return first.clone().to(device).expand(tensor.shape)
    return LAYOUTS[layout](tensor.to(device))
