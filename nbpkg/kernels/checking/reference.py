"""What a case should give: float64 values from the CPU, each with the error that it may have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from nbpkg.kernels.checking.arguments import is_inexact
from nbpkg.kernels.checking.bounds import Arithmetic, ErrorTracker
from nbpkg.kernels.golden.cache import Cache, cached_call
from nbpkg.kernels.golden.keys import Known, own_code
from nbpkg.runtime.devices import float64_by_default

T = TypeVar("T")
_LARGEST_CACHED = 64 * 2**20  # reading a larger reference back takes about as long as computing it


@dataclass(frozen=True)
class Question:
    """What the reference is asked in one case. All its tensors lie on the CPU."""

    function: Callable[..., list[Tensor]]  # the reference, from flat tensors to flat tensors
    tensors: list[Tensor]  # in the dtypes that the kernel gets them in
    wanted: list[int] | None  # in a backward case, the tensors whose gradients are the results
    incoming: list[Tensor]  # in a backward case, a gradient for each inexact output
    dtype: torch.dtype
    accumulator: torch.dtype  # the least precision that a sum may be made in
    result_dtypes: list[torch.dtype]
    sums: Callable[[], tuple[Tensor, Tensor, Tensor]] | None  # the Kernel's `backward_sums`, on this case


class Expected(NamedTuple):
    value: Tensor
    bound: Tensor | None  # None if the value is exact


def exactly(function: Callable[..., T], tensors: list[Tensor]) -> T:
    """Returns what a function gives on float64 copies of the tensors."""
    with float64_by_default():
        return function(*map(_widened, tensors))


def gradients_of(outputs: list[Tensor], leaves: list[Tensor], incoming: list[Tensor]) -> list[Any]:
    """Returns the gradient of each leaf, or None for a leaf that gets none."""
    pairs = zip(filter(is_inexact, outputs), incoming, strict=True)
    used = [(output, gradient) for output, gradient in pairs if output.requires_grad]
    if not used:
        return [None] * len(leaves)
    results, gradients = zip(*used, strict=True)
    return list(torch.autograd.grad(results, leaves, gradients, allow_unused=True))


def expected_of(question: Question, key: str | None) -> list[Expected]:
    """Returns what is expected of each result. With a `key` for its function and data, that is cached."""
    if key is None:
        return [Expected(*each) for each in _compute(Known(None, question))]
    settings = [key, question.wanted, question.dtype, question.accumulator, question.result_dtypes]
    cache = Cache(f"sweep {own_code()}", largest=_LARGEST_CACHED, quiet=True)
    return [Expected(*each) for each in cached_call(cache, _compute, (Known(settings, question),), {})]


def _compute(known: Known) -> list[tuple[Tensor, Tensor | None]]:
    question: Question = known.value
    arithmetic = Arithmetic(question.dtype, question.accumulator)
    if question.wanted is not None and question.sums:
        total, magnitude, count = question.sums()
        return [(total, arithmetic.of_sum(magnitude, count - 1))]
    wide = list(map(_widened, question.tensors))
    leaves = [wide[place].requires_grad_() for place in question.wanted or ()]
    incoming = list(map(_widened, question.incoming))
    with float64_by_default(), ErrorTracker(arithmetic) as tracker:
        results = question.function(*wide)
        if question.wanted is not None:
            found = gradients_of(results, leaves, incoming)
            results = [
                torch.zeros_like(leaf) if g is None else g for leaf, g in zip(leaves, found, strict=True)
            ]
    return [(result.detach(), tracker.error_of(result)) for result in results]


def _widened(tensor: Tensor) -> Tensor:
    kind = torch.promote_types(tensor.dtype, torch.float64) if is_inexact(tensor) else tensor.dtype
    return tensor.detach().to(kind, copy=True, memory_format=torch.contiguous_format)
