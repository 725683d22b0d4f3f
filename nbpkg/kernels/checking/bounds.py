"""The float64 run of a reference, with a strict bound on each result that is moved data or one sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nbpkg.errors import Error
from nbpkg.kernels.checking.arguments import is_inexact
from nbpkg.kernels.checking.operations import (
    CHOICES,
    FRESH,
    MOVES,
    SUMS,
    is_view,
    mapped,
    name_of,
    tensors_in,
    written_by,
)
from nbpkg.runtime.private import TorchDispatchMode, has_storage


def roundoff(dtype: torch.dtype) -> float:
    """Returns the largest relative error of one rounding. In float64 the reference adds as much again."""
    info = torch.finfo(dtype)
    return info.eps if info.bits == 64 else info.eps / 2


def spacing_at_zero(dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    return info.smallest_normal * info.eps


def bound_of_sum(total: Tensor, magnitude: Tensor, count: Tensor, accumulator: torch.dtype) -> Tensor:
    """Returns how far a sum of `count` numbers can be from `total` in any order, or inf if it can overflow.

    The worst case is that of Jeannerod and Rump (2013). A long sum comes near it only as far as its addends
    share a sign: the roundings of the rest grow with the root of its length (Higham and Mary, 2019).
    """
    worst = magnitude * (count - 1).clamp(min=0)
    likely = (magnitude * (2 * count.sqrt())).addcmul_(total.abs(), count)
    error = torch.fmin(worst, likely).mul_(roundoff(accumulator))
    return error.masked_fill_(magnitude + error > torch.finfo(accumulator).max, torch.inf)


class InFloat64(TorchDispatchMode):
    """While it is active, every operation is done in float64, whatever dtype is asked for."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(func):
            return func(*args, **kwargs)
        written = written_by(func, args, kwargs)

        def widened(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [widened(each) for each in value]
            if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
                return torch.complex128 if value.is_complex else torch.float64
            if isinstance(value, Tensor) and is_inexact(value) and not any(value is x for x in written):
                return value.to(widened(value.dtype))
            return value

        asked = kwargs.get("dtype")
        if asked is not None and asked.is_floating_point and asked.itemsize == 1:
            raise Error(
                f"a cast to {asked} is the operation itself, and no mere rounding, so it cannot be judged."
            )
        self.note_asked(asked)
        return self.run(func, widened(args), {key: widened(value) for key, value in kwargs.items()})

    def note_asked(self, dtype: torch.dtype | None) -> None:
        """Is told the dtype that the next operation was asked for."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class ExitWatch(TorchFunctionMode):
    """Notices when floating values leave torch, for NumPy or for lists, where no operation can be seen."""

    left = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("numpy", "__array__", "tolist") and is_inexact(args[0]):
            self.left = True
        return func(*args, **(kwargs or {}))


@dataclass
class _Shadow:
    """What is known of a storage that is not exact."""

    errors: Tensor | None  # a bound for each of its elements, or None if there is none
    summed: bool = False


class ErrorTracker(InFloat64):
    """Bounds the error of moved data, and of one sum of such data or of its products.

    Those are the computations that every sound kernel does alike, but for the order of the sum.
    """

    def __init__(self, dtype: torch.dtype, accumulator: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._accumulator = dtype, accumulator
        self._shadows = WeakIdKeyDictionary()  # one for each storage, so that views need no rule
        self._holds = torch.promote_types(dtype, torch.float32)
        self._narrows = False  # the operation at hand was asked for a dtype that cannot hold the case's
        self._lost = False  # a floating value has become a Python number, which can turn up anywhere
        self.work = 0  # the elements that all operations have made
        self.names: set[str] = set()  # of those operations

    def is_bounded(self, tensor: Tensor) -> bool:
        shadow = self._shadow(tensor)
        return not self._lost and (shadow is None or (shadow.errors is not None and not tensor.is_complex()))

    def error_of(self, tensor: Tensor) -> Tensor | None:
        """Returns the bound on each element of a bounded tensor, or None if it is exact."""
        shadow = self._shadow(tensor)
        if shadow is None or shadow.errors is None:
            return None
        return shadow.errors.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def note_asked(self, dtype: torch.dtype | None) -> None:
        self._narrows = False
        if dtype is not None and (dtype.is_floating_point or dtype.is_complex):
            self._narrows = dtype.to_real() not in (self._dtype, torch.float64, self._holds)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, operands = name_of(func, args, kwargs), tensors_in((args, kwargs))
        self.names.add(name)
        written = written_by(func, args, kwargs)
        shadows = [shadow for each in operands if (shadow := self._shadow(each))]
        if name == "_local_scalar_dense" and is_inexact(operands[0]):
            self._lost = True

        def rerun(change: Callable[[Tensor], Tensor]) -> Tensor:
            """Returns the operation's result on changed operands. That of `sub` is made a sum."""
            first, *rest = mapped(Tensor, lambda x: change(x) if is_inexact(x) else x, args)
            operation = torch.add if name == "sub" else func
            return operation(first.clone() if written else first, *rest, **kwargs)

        rounds = name not in MOVES and name not in CHOICES
        is_exact = name in FRESH or not (shadows or rounds or self._narrows)
        errors = None
        if not is_exact and self._can_bound(name, args, kwargs, shadows):
            errors = self._errors(name, rerun, bool(shadows))
        result = func(*args, **kwargs)
        for output in {id(each): each for each in tensors_in([written, result])}.values():
            self.work += output.numel()
            # Whole numbers are exact unless they were chosen by rounded values.
            if not is_exact and (shadows or is_inexact(output)):
                self._record(output, errors, name in SUMS or any(each.summed for each in shadows))
        return result

    def _shadow(self, tensor: Tensor) -> _Shadow | None:
        return self._shadows.get(tensor.untyped_storage()) if has_storage(tensor) else _Shadow(None)

    def _record(self, tensor: Tensor, errors: Tensor | None, summed: bool) -> None:
        if not has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        if errors is None or tensor.dtype != torch.float64:
            self._shadows[storage] = _Shadow(None)
            return
        if storage not in self._shadows:
            self._shadows[storage] = _Shadow(tensor.new_zeros(storage.nbytes() // tensor.element_size()))
        self._shadows[storage].summed |= summed
        if (place := self.error_of(tensor)) is not None:
            place.copy_(errors.nan_to_num(0, torch.inf))

    def _can_bound(self, name: str, args: Any, kwargs: dict[str, Any], shadows: list[_Shadow]) -> bool:
        floats = list(filter(is_inexact, tensors_in(args)))
        if not floats or any(each.is_complex() for each in floats) or "out" in kwargs or self._narrows:
            return False
        if any(shadow.errors is None for shadow in shadows):
            return False
        if name in MOVES:
            return kwargs.get("dtype", torch.float64) == torch.float64
        if name in ("add", "sub", "mul") and len(floats) < 2:  # a kernel may round a Python number first
            return False
        if name == "mul":
            fits = not shadows
        else:
            fits = name in SUMS and kwargs.get("alpha", 1) == 1 and not any(each.summed for each in shadows)
        return fits and all(self._shadow(each) or self._is_representable(each) for each in floats)

    def _is_representable(self, tensor: Tensor) -> bool:
        return bool(((tensor.to(self._dtype) == tensor) | tensor.isnan()).all())

    def _errors(self, name: str, rerun: Callable[..., Tensor], inherits: bool) -> Tensor:
        def error(operand: Tensor) -> Tensor:
            found = self.error_of(operand)
            return torch.zeros_like(operand) if found is None else found

        if name == "mul":
            size = rerun(torch.abs)
            own = size * roundoff(self._dtype) + spacing_at_zero(self._dtype)
            return own.masked_fill_(size > torch.finfo(self._dtype).max, torch.inf)
        if name in MOVES:  # what it fills in is no error
            return (rerun(error) - rerun(torch.zeros_like)).abs()
        total, magnitude = rerun(lambda x: x), rerun(torch.abs)
        own = bound_of_sum(total, magnitude, rerun(lambda x: (x != 0).to(x.dtype)), self._accumulator)
        return own + rerun(error) if inherits else own
