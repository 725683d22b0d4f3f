"""Running a reference as it is written, in a case's dtypes, with the roundings of some sound kernel."""

import math
import random
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.kernels.checking.arguments import is_inexact
from nbpkg.kernels.checking.bounds import roundoff
from nbpkg.kernels.checking.operations import (
    ARITHMETIC,
    CHOICES,
    FRESH,
    MOVES,
    NORMALIZATIONS,
    furthest_position,
    is_pointwise,
    is_view,
    longest_sum,
    mapped,
    may_be_fed_halves,
    name_of,
    tensors_in,
    written_by,
)
from nbpkg.runtime import tf32
from nbpkg.runtime.private import TorchDispatchMode, decomposition_table, has_storage


def unit_of(dtype: torch.dtype) -> float:
    """Returns the relative error of one sound step. Libraries promise float32 to two units in the last place."""
    return roundoff(dtype) if torch.finfo(dtype).bits < 32 else 2 * torch.finfo(dtype).eps


def unit_of_operands(operator: str, formats: tf32.Formats) -> float:
    """Returns the relative error that TF32 or its like may give an operator's operands. Hardware may truncate."""
    name = tf32.format_of(operator, formats)
    return 2 * tf32.ROUNDOFF[name] if name else 0.0


def unit_of_sum(length: float, accumulator: torch.dtype, equal_addends: bool = False) -> float:
    """Returns the relative error of a sum made in serial order.

    Roundings grow with the root of its length. They add up in full if the addends are all the same, and as
    the sum grows so large that whole addends are lost.
    """
    worst = length * roundoff(accumulator)
    return worst / 4 if equal_addends else math.sqrt(length) * roundoff(accumulator) / 2 + worst**1.5 / 8


def shaken(tensor: Tensor, unit: float, stretch: float) -> Tensor:
    """Rounds float32 or float64 values by up to `unit`, on a grid that is stretched by a factor below 1.

    Each stretch gives other errors. As in any rounding, equal values stay equal, and none changes its sign.
    """
    if tensor.is_complex():
        return torch.view_as_complex(shaken(torch.view_as_real(tensor.resolve_conj()), unit, stretch))
    digits, bits = (24, torch.int32) if tensor.dtype == torch.float32 else (53, torch.int64)
    dropped = digits - max(2, round(-math.log2(unit)))
    if dropped < 1:
        return tensor
    # Negative values get another grid, or the errors of x and −x would cancel in every sum.
    factors = tensor.sign().mul_(stretch / 13).add_(stretch * 12 / 13)
    stretched = tensor * factors
    stretched.view(bits).add_(1 << (dropped - 1)).bitwise_and_(-(1 << dropped))
    return stretched.div_(factors)


class Rounding(TorchDispatchMode):
    """Computes each operation in a wider dtype, and rounds its result to the dtype that it would have had.

    So it needs no half-precision kernel, and operands may be of mixed dtypes. With a `seed`, every rounding
    falls otherwise, and an operation that is more than arithmetic rounds its operands too, which stands for
    whatever it rounds inside. A result too large for float16 stays in float32, as in a sound kernel.
    """

    def __init__(
        self, dtype: torch.dtype, accumulator: torch.dtype, formats: tf32.Formats, seed: int | None
    ) -> None:
        super().__init__()
        self._dtype, self._accumulator, self._formats = dtype, accumulator, formats
        self._computed = WeakIdKeyDictionary()  # the storages of results, as against inputs
        self._random = None if seed is None else random.Random(seed)
        self._takes_apart = seed is not None and seed % 2 == 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(func):
            return func(*args, **kwargs)
        name, operands = name_of(func, args, kwargs), list(filter(is_inexact, tensors_in((args, kwargs))))
        if name in NORMALIZATIONS and self._takes_apart:
            with self:
                return decomposition_table[func](*args, **kwargs)
        result = self._run(func, name, args, kwargs, operands)
        if _rounds(name) or any(map(self._is_computed, operands)):
            for tensor in filter(has_storage, tensors_in(result)):
                self._computed[tensor.untyped_storage()] = True
        return result

    def _is_computed(self, tensor: Tensor) -> bool:
        return has_storage(tensor) and tensor.untyped_storage() in self._computed

    def _run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        rounds = _rounds(name)
        asked = kwargs.get("dtype")
        if not operands or name in FRESH or name in ("copy", "_to_copy") or _is_whole(asked):
            return func(*args, **kwargs)
        if not rounds and len({each.dtype for each in operands}) == 1:
            return func(*args, **kwargs)

        pointwise = not rounds or is_pointwise(func, name)
        dtype = asked.to_real() if asked else _result_dtype(operands, pointwise)
        is_half = all(torch.finfo(each).bits < 32 for each in [dtype, *(x.dtype for x in operands)])
        wide = torch.float32 if is_half else torch.float64
        inner = 0.0 if pointwise else self._unit_inside(name, args, operands, dtype)
        written, shared = written_by(func, args, kwargs), self._stretch()
        copies: dict[int, Tensor] = {}

        def prepared(tensor: Tensor) -> Tensor:
            if not is_inexact(tensor):
                return tensor
            copy = tensor.to(_like(tensor.dtype, wide))
            stretch = shared if pointwise else self._stretch()
            if stretch and rounds and name not in ARITHMETIC:
                # A function of one element is computed in float32 at least.
                held = torch.promote_types(dtype, torch.float32) if pointwise else asked or tensor.dtype
                unit = max(unit_of(held), inner)
                if may_be_fed_halves(name, operands) and self._is_computed(tensor):
                    unit = max(unit, unit_of(self._dtype))
                if tensor.dtype == torch.float32:
                    unit = max(unit, unit_of_operands(name, self._formats))
                copy = shaken(copy, unit, stretch)
            return copies.setdefault(id(tensor), copy)

        wide_args, wide_kwargs = mapped(Tensor, prepared, (args, kwargs))
        wide_args, wide_kwargs = mapped(
            torch.dtype, lambda each: each if _is_whole(each) else _like(each, wide), (wide_args, wide_kwargs)
        )
        result = func(*wide_args, **wide_kwargs)
        for tensor in filter(is_inexact, written):
            tensor.copy_(self._stored(copies[id(tensor)], tensor.dtype.to_real(), inner))
        originals = {id(copies.get(id(tensor), tensor)): tensor for tensor in written}
        statistics = _statistics(func, result)

        def finished(tensor: Tensor) -> Tensor:
            if id(tensor) in originals or not is_inexact(tensor):
                return originals.get(id(tensor), tensor)
            kept = torch.promote_types(dtype, torch.float32) if id(tensor) in statistics else dtype
            return self._stored(tensor, kept, inner)

        return mapped(Tensor, finished, result)

    def _stretch(self) -> float | None:
        return None if self._random is None else 2 ** -self._random.random()

    def _unit_inside(self, name: str, args: Any, operands: list[Tensor], dtype: torch.dtype) -> float:
        """Returns the relative error that the steps inside an operation may have."""
        # Precision that the reference states holds for its sums too.
        accumulator = self._accumulator if torch.finfo(dtype).bits < 32 else dtype
        equal = all(map(_is_constant, operands))
        of_positions = furthest_position(name, args) * roundoff(torch.promote_types(dtype, torch.float32))
        return unit_of_sum(longest_sum(name, args, operands), accumulator, equal) + of_positions

    def _stored(self, exact: Tensor, dtype: torch.dtype, inner: float) -> Tensor:
        stored = exact.to(_like(exact.dtype, dtype))
        if stored.dtype == torch.float16 and (stored.isinf() & exact.isfinite()).any():
            stored = exact.float()
        if stretch := self._stretch():
            other = shaken(exact, max(unit_of(dtype), inner), stretch).to(stored.dtype)
            # What needs no rounding gets none. In float64 that cannot be told.
            return other if inner or dtype == torch.float64 else stored.where(stored == exact, other)
        return stored


def _rounds(name: str) -> bool:
    return name not in MOVES and name not in CHOICES


def _is_whole(dtype: torch.dtype | None) -> bool:
    return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)


def _is_constant(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    first, last = tensor[(0,) * tensor.ndim], tensor[(-1,) * tensor.ndim]
    return bool(first == last) and bool((tensor == first).all())


def _like(kind: torch.dtype, precision: torch.dtype) -> torch.dtype:
    """Returns the dtype of this precision that is complex if `kind` is."""
    return torch.promote_types(precision, torch.complex64) if kind.is_complex else precision


def _result_dtype(operands: list[Tensor], pointwise: bool) -> torch.dtype:
    """Returns what torch promotes pointwise operands to. Any other operation works in its narrowest."""
    dtypes = [each.dtype.to_real() for each in [x for x in operands if x.ndim] or operands]
    return reduce(torch.promote_types, dtypes) if pointwise else max(dtypes, key=roundoff)


def _statistics(func: Any, result: Any) -> set[int]:
    """Returns the ids of the results that a fused operation keeps in float32 for its backward."""
    if not isinstance(result, tuple):
        return set()
    pairs = zip(func._schema.returns, result, strict=True)
    return {id(tensor) for declared, tensor in pairs if declared.name == "logsumexp"}
