"""Strict error bounds for results that are copied data or a single sum, tracked during the float64 run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.errors import Error
from nbpkg.kernels.checking.operators import DATA_MOVEMENT, EXACT, FACTORIES, SUMS, canonical_name
from nbpkg.runtime.dispatch import map_arguments, tensors_in, written_tensors
from nbpkg.runtime.float64 import Float64Mode, is_inexact, smallest_subnormal, unit_roundoff
from nbpkg.runtime.private import has_storage


def sum_bound(total: Tensor, magnitude: Tensor, count: Tensor, accumulator: torch.dtype) -> Tensor:
    """Returns how far a sum of `count` terms can be from `total` in any order, or inf if it can overflow.

    The worst case is that of Jeannerod and Rump (2013). A long sum approaches it only to the extent that its
    terms share a sign; the rest of the error grows with the square root of its length (Higham and Mary, 2019).
    """
    worst = magnitude * (count - 1).clamp(min=0)
    likely = (magnitude * (2 * count.sqrt())).addcmul_(total.abs(), count)
    error = torch.fmin(worst, likely).mul_(unit_roundoff(accumulator))
    return error.masked_fill_(magnitude + error > torch.finfo(accumulator).max, torch.inf)


@dataclass
class _StorageError:
    """The error of a storage whose values are not exact."""

    bounds: Tensor | None  # for each element, or None if the error is unbounded
    summed: bool = False


class BoundTracker(Float64Mode):
    """Runs in float64, and bounds the error of copied data and of one sum of such data or of its products.

    Every correct kernel computes these in the same way, apart from the order of summation.
    """

    def __init__(self, dtype: torch.dtype, accumulator: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._accumulator = dtype, accumulator
        self._errors = WeakIdKeyDictionary()  # by storage, so that views need no handling
        self._lossless = (dtype, torch.promote_types(dtype, torch.float32), torch.float64)
        self._downcasts = False  # whether the current operator asked for a dtype that is not one of those
        self._saw_item = False  # whether a float became a Python number, which could be used anywhere
        self.elements = 0  # produced by all operators so far
        self.operators: set[str] = set()

    def is_bounded(self, tensor: Tensor) -> bool:
        error = self._error(tensor)
        if self._saw_item:
            return False
        return error is None or (error.bounds is not None and not tensor.is_complex())

    def bound(self, tensor: Tensor) -> Tensor | None:
        """Returns the bound on each element of a bounded tensor, or None if it is exact."""
        error = self._error(tensor)
        if error is None or error.bounds is None:
            return None
        return error.bounds.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtype = (kwargs or {}).get("dtype") or torch.float64
        if dtype.is_floating_point and dtype.itemsize == 1:
            raise Error(f"a cast to {dtype} is quantisation rather than rounding, so it cannot be judged.")
        self._downcasts = is_inexact(dtype) and dtype.to_real() not in self._lossless
        return super().__torch_dispatch__(func, types, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, operands = canonical_name(func, args, kwargs), tensors_in((args, kwargs))
        self.operators.add(name)
        written = written_tensors(func, args, kwargs)
        inherited = [error for each in operands if (error := self._error(each))]
        if name == "_local_scalar_dense" and is_inexact(operands[0]):
            self._saw_item = True

        def rerun(transform: Callable[[Tensor], Tensor]) -> Tensor:
            """Returns the operator's result on transformed operands, with `add` in place of `sub`."""
            first, *rest = map_arguments(Tensor, lambda x: transform(x) if is_inexact(x) else x, args)
            operator = torch.add if name == "sub" else func
            return operator(first.clone() if written else first, *rest, **kwargs)

        is_exact = name in FACTORIES or (name in EXACT and not inherited and not self._downcasts)
        bounds = None
        if not is_exact and self._can_bound(name, args, kwargs, inherited):
            bounds = self._propagate(name, rerun, bool(inherited))
        result = func(*args, **kwargs)
        for output in {id(each): each for each in tensors_in([written, result])}.values():
            self.elements += output.numel()
            # Integers are exact unless they were derived from rounded values.
            if not is_exact and (inherited or is_inexact(output)):
                self._record(output, bounds, name in SUMS or any(each.summed for each in inherited))
        return result

    def _error(self, tensor: Tensor) -> _StorageError | None:
        return self._errors.get(tensor.untyped_storage()) if has_storage(tensor) else _StorageError(None)

    def _record(self, tensor: Tensor, bounds: Tensor | None, summed: bool) -> None:
        if not has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        if bounds is None or tensor.dtype != torch.float64:
            self._errors[storage] = _StorageError(None)
            return
        if storage not in self._errors:
            self._errors[storage] = _StorageError(tensor.new_zeros(storage.nbytes() // tensor.element_size()))
        self._errors[storage].summed |= summed
        if (view := self.bound(tensor)) is not None:
            view.copy_(bounds.nan_to_num(0, torch.inf))

    def _can_bound(self, name: str, args: Any, kwargs: Any, inherited: list[_StorageError]) -> bool:
        floats = list(filter(is_inexact, tensors_in(args)))
        if not floats or any(each.is_complex() for each in floats) or "out" in kwargs or self._downcasts:
            return False
        if any(error.bounds is None for error in inherited):
            return False
        if name in DATA_MOVEMENT:
            return kwargs.get("dtype", torch.float64) == torch.float64
        if name in ("add", "sub", "mul") and len(floats) < 2:  # a kernel may round a Python scalar first
            return False
        if name == "mul":
            known = not inherited
        else:
            known = name in SUMS and kwargs.get("alpha", 1) == 1 and not any(e.summed for e in inherited)
        return known and all(self._error(each) or self._is_representable(each) for each in floats)

    def _is_representable(self, tensor: Tensor) -> bool:
        return bool(((tensor.to(self._dtype) == tensor) | tensor.isnan()).all())

    def _propagate(self, name: str, rerun: Callable[..., Tensor], inherits: bool) -> Tensor:
        """Returns the bounds on an operator's result."""

        def operand_bound(operand: Tensor) -> Tensor:
            bound = self.bound(operand)
            return torch.zeros_like(operand) if bound is None else bound

        if name == "mul":
            size = rerun(torch.abs)
            own = size * unit_roundoff(self._dtype) + smallest_subnormal(self._dtype)
            return own.masked_fill_(size > torch.finfo(self._dtype).max, torch.inf)
        if name in DATA_MOVEMENT:  # subtract any fill value, which is not an error
            return (rerun(operand_bound) - rerun(torch.zeros_like)).abs()
        total, magnitude = rerun(lambda x: x), rerun(torch.abs)
        own = sum_bound(total, magnitude, rerun(lambda x: (x != 0).to(x.dtype)), self._accumulator)
        return own + rerun(operand_bound) if inherits else own
