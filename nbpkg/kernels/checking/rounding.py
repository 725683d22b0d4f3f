"""Emulates a correct kernel: runs the reference in a case's dtypes, with randomised rounding.

A worst-case bound for attention is larger than its result, so the error is measured instead. Rounding the operands of
an operator over many elements means that fused attention, pooling, sampling and FFTs need no rule of their own.
"""

import math
import random
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.kernels.checking import operators
from nbpkg.kernels.checking.operators import ARITHMETIC, EXACT, FACTORIES, NORMALIZATIONS
from nbpkg.runtime import tf32
from nbpkg.runtime.dispatch import is_view, map_arguments, tensors_in, written_tensors
from nbpkg.runtime.float64 import is_inexact, round_scaled, unit_roundoff, with_precision
from nbpkg.runtime.private import TorchDispatchMode, decomposition_table, has_storage


def step_error(dtype: torch.dtype) -> float:
    """Returns the relative error of one arithmetic step. Device libraries guarantee float32 to 2 ulp."""
    return unit_roundoff(dtype) if torch.finfo(dtype).bits < 32 else 2 * torch.finfo(dtype).eps


def tf32_error(operator: str, formats: tf32.Formats) -> float:
    """Returns the relative error that TF32 or HF32 may add to an operator's operands. Hardware may truncate."""
    name = tf32.format_of(operator, formats)
    return 2 * unit_roundoff(name) if name else 0.0


def sum_error(length: float, accumulator: torch.dtype, equal_terms: bool = False) -> float:
    """Returns the relative error of a sequential sum.

    It grows with the square root of the length. It grows linearly if all terms are equal, and once the sum is so
    large that whole terms are lost.
    """
    roundoff = unit_roundoff(accumulator)
    worst = length * roundoff
    return worst / 4 if equal_terms else math.sqrt(length) * roundoff / 2 + worst**1.5 / 8


class RoundingMode(TorchDispatchMode):
    """Computes each operator in a wider dtype, and rounds its result to the dtype that it would have had.

    So it needs no half-precision kernels, and operands may have mixed dtypes. A `seed` of 0 rounds to nearest, as
    torch would. Any other randomises each rounding, and operators beyond basic arithmetic then round their operands
    too, to model their internal error. A result that overflows float16 stays in float32, as in a correct kernel.
    """

    def __init__(
        self, dtype: torch.dtype, accumulator: torch.dtype, formats: tf32.Formats, seed: int
    ) -> None:
        super().__init__()
        self._dtype, self._accumulator, self._formats = dtype, accumulator, formats
        self._intermediates = WeakIdKeyDictionary()  # the storages of computed values
        self._rng = random.Random(seed) if seed else None
        self._decomposes = seed % 2 == 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(func):
            return func(*args, **kwargs)
        name = operators.canonical_name(func, args, kwargs)
        if name in NORMALIZATIONS and self._decomposes:
            with self:
                return decomposition_table[func](*args, **kwargs)
        operands = list(filter(is_inexact, tensors_in((args, kwargs))))
        if _needs_emulation(name, operands, kwargs.get("dtype")):
            result = self._emulate(func, name, args, kwargs, operands)
        else:
            result = func(*args, **kwargs)
        if name not in EXACT or any(map(self._is_intermediate, operands)):
            for tensor in filter(has_storage, tensors_in(result)):
                self._intermediates[tensor.untyped_storage()] = True
        return result

    def _is_intermediate(self, tensor: Tensor) -> bool:
        return has_storage(tensor) and tensor.untyped_storage() in self._intermediates

    def _emulate(self, func: Any, name: str, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        requested = kwargs.get("dtype")
        pointwise = name in EXACT or operators.is_pointwise(func, name)
        dtype = requested.to_real() if requested else _result_dtype(operands, pointwise)
        is_half = all(torch.finfo(each).bits < 32 for each in [dtype, *(x.dtype for x in operands)])
        wide = torch.float32 if is_half else torch.float64
        internal = 0.0 if pointwise else self._internal_error(name, args, operands, dtype)
        written, shared_scale = written_tensors(func, args, kwargs), self._random_scale()
        copies: dict[int, Tensor] = {}

        def upcast(tensor: Tensor) -> Tensor:
            if not is_inexact(tensor):
                return tensor
            copy = tensor.to(with_precision(tensor.dtype, wide))
            scale = shared_scale if pointwise else self._random_scale()
            if scale and name not in EXACT and name not in ARITHMETIC:
                # A pointwise function is computed in float32 at least.
                precision = (
                    torch.promote_types(dtype, torch.float32) if pointwise else requested or tensor.dtype
                )
                error = max(step_error(precision), internal)
                if operators.may_take_half_inputs(name, operands) and self._is_intermediate(tensor):
                    error = max(error, step_error(self._dtype))
                if tensor.dtype == torch.float32:
                    error = max(error, tf32_error(name, self._formats))
                copy = round_scaled(copy, error, scale)
            return copies.setdefault(id(tensor), copy)

        upcast_call = map_arguments(Tensor, upcast, (args, kwargs))
        args, kwargs = map_arguments(torch.dtype, lambda each: with_precision(each, wide), upcast_call)
        result = func(*args, **kwargs)
        for tensor in filter(is_inexact, written):
            tensor.copy_(self._round(copies[id(tensor)], tensor.dtype.to_real(), internal))
        originals = {id(copies.get(id(tensor), tensor)): tensor for tensor in written}
        in_float32 = _saved_in_float32(func, result)

        def downcast(tensor: Tensor) -> Tensor:
            if id(tensor) in originals or not is_inexact(tensor):
                return originals.get(id(tensor), tensor)
            stored = torch.promote_types(dtype, torch.float32) if id(tensor) in in_float32 else dtype
            return self._round(tensor, stored, internal)

        return map_arguments(Tensor, downcast, result)

    def _random_scale(self) -> float | None:
        return None if self._rng is None else 2 ** -self._rng.random()

    def _internal_error(self, name: str, args: Any, operands: list[Tensor], dtype: torch.dtype) -> float:
        """Returns the relative error of the steps inside an operator."""
        # Where the reference computes in float32, so must its sums.
        accumulator = self._accumulator if torch.finfo(dtype).bits < 32 else dtype
        length = operators.reduction_length(name, args, operands)
        coordinate_roundoff = unit_roundoff(torch.promote_types(dtype, torch.float32))
        coordinate_error = operators.largest_coordinate(name, args) * coordinate_roundoff
        return sum_error(length, accumulator, all(map(_is_constant, operands))) + coordinate_error

    def _round(self, exact: Tensor, dtype: torch.dtype, internal: float) -> Tensor:
        nearest = exact.to(with_precision(exact.dtype, dtype))
        if nearest.dtype == torch.float16 and (nearest.isinf() & exact.isfinite()).any():
            nearest = exact.float()
        if scale := self._random_scale():
            other = round_scaled(exact, max(step_error(dtype), internal), scale).to(nearest.dtype)
            # Representable values stay exact. In float64 they cannot be identified.
            return other if internal or dtype == torch.float64 else nearest.where(nearest == exact, other)
        return nearest


def _needs_emulation(name: str, operands: list[Tensor], requested: torch.dtype | None) -> bool:
    """Returns whether an operator computes floats, or would fail on its mixed dtypes."""
    if not operands or name in FACTORIES or name in ("copy", "_to_copy"):
        return False
    if requested is not None and not is_inexact(requested):
        return False
    return name not in EXACT or len({each.dtype for each in operands}) > 1


def _is_constant(tensor: Tensor) -> bool:
    if not tensor.numel():
        return True
    first, last = tensor[(0,) * tensor.ndim], tensor[(-1,) * tensor.ndim]
    return bool(first == last) and bool((tensor == first).all())


def _result_dtype(operands: list[Tensor], pointwise: bool) -> torch.dtype:
    """Returns the promoted dtype for a pointwise operator, and the narrowest operand's for any other."""
    dtypes = [each.dtype.to_real() for each in [x for x in operands if x.ndim] or operands]
    return reduce(torch.promote_types, dtypes) if pointwise else max(dtypes, key=unit_roundoff)


def _saved_in_float32(func: Any, result: Any) -> set[int]:
    """Returns the ids of the outputs that a fused operator saves in float32 for its backward."""
    if not isinstance(result, tuple):
        return set()
    pairs = zip(func._schema.returns, result, strict=True)
    return {id(tensor) for declared, tensor in pairs if declared.name == "logsumexp"}
