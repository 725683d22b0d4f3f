"""What a case should give: float64 values from the CPU, each with the error that it may have."""

from collections.abc import Sequence
from typing import Any

import torch

from nbpkg.errors import Error
from nbpkg.kernels.checking.bounds import Arithmetic, ErrorTracker
from nbpkg.kernels.golden.cache import Cache, cached_call
from nbpkg.kernels.golden.keys import Known, own_code
from nbpkg.kernels.record import Function
from nbpkg.runtime.devices import float64_by_default
from nbpkg.runtime.private import tree_leaves

Expected = tuple[torch.Tensor, torch.Tensor | None]  # the value, and its bound unless it is exact
_LARGEST_CACHED = 64 * 2**20  # reading a larger reference back takes about as long as computing it


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def outputs_of(result: Any) -> list[torch.Tensor]:
    outputs = tree_leaves(result)
    if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
        raise Error(f"An operator must return a tensor or a tuple of them, not a {type(result).__name__}.")
    return outputs


def gradients_of(
    outputs: list[torch.Tensor], leaves: list[torch.Tensor], incoming: list[torch.Tensor]
) -> list[Any]:
    """Returns the gradient of each leaf, or None for a leaf that gets none."""
    pairs = [
        (out, grad)
        for out, grad in zip(filter(is_float, outputs), incoming, strict=True)
        if out.requires_grad
    ]
    if not pairs:
        return [None] * len(leaves)
    results, grads = zip(*pairs, strict=True)
    return list(torch.autograd.grad(results, leaves, grads, retain_graph=True, allow_unused=True))


def expected_of(
    reference: Function,
    sums: Function | None,
    data: Known,
    wanted: Sequence[int] | None,
    arithmetic: Arithmetic,
) -> list[Expected]:
    """Returns the outputs, or with `wanted` the gradients of those arguments. `data` holds a Sample."""
    cache = Cache(f"sweep {own_code()}", largest=_LARGEST_CACHED, quiet=True)
    return cached_call(cache, _compute, (reference, sums, data, wanted, arithmetic), {})


def _compute(
    reference: Function,
    sums: Function | None,
    data: Known,
    wanted: Sequence[int] | None,
    arithmetic: Arithmetic,
) -> list[Expected]:
    arguments, incoming = data.value
    if wanted is not None and sums:
        total, magnitude, count = sums(*incoming, *arguments)
        return [(total, arithmetic.of_sum(magnitude, count - 1))]
    wide = [_widened(value) if isinstance(value, torch.Tensor) else value for value in arguments]
    leaves = [wide[position].requires_grad_() for position in wanted or ()]
    incoming = list(map(_widened, incoming))
    with float64_by_default(), ErrorTracker(arithmetic) as tracker:
        results = outputs_of(reference(*wide))
        if wanted is not None:
            found = gradients_of(results, leaves, incoming)
            results = [
                torch.zeros_like(leaf) if g is None else g for leaf, g in zip(leaves, found, strict=True)
            ]
    return [(result.detach(), tracker.error_of(result)) for result in results]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    kind = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(kind, copy=True, memory_format=torch.contiguous_format)
