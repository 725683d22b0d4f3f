"""Running operators in a wider dtype than the model's, with no wide copy of its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbpkg.model_check.precision.dtypes import HALVES, DType, dtypes_of, is_inexact, unit
from nbpkg.model_check.precision.taps import unobserved
from nbpkg.model_check.precision.twins import Convert
from nbpkg.runtime import private, tf32
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.private import TorchDispatchMode, tree_map_only
from nbpkg.step.tensors import tensors_in

_LANES = 64  # into about so many partial sums does a kernel split a long one


def wide(tensor: Tensor) -> Tensor:
    """Returns a tensor on the CPU, in float64 or complex128 unless it holds whole numbers."""
    tensor = on_the_host(tensor)
    return tensor if tensor.dtype == _widest(tensor.dtype) else tensor.to(_widest(tensor.dtype))


def on_the_host(tensor: Tensor) -> Tensor:
    """Returns `tensor.cpu()`, by a way that also works from inside a dispatch mode."""
    return tensor if tensor.is_cpu else torch.ops.aten._to_copy(tensor, device=CPU)


def _widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def shaken(tensor: Tensor, by: float, seed: int = 0) -> Tensor:
    """Returns a wide tensor with each element moved at random, by up to the share `by` of itself.

    With the same seed, `-by` moves each the other way.
    """
    if not by or not is_inexact(tensor) or tensor.layout != torch.strided:
        return tensor
    random = torch.Generator().manual_seed(seed)
    noise = torch.empty(tensor.shape, dtype=torch.float32).uniform_(-1, 1, generator=random)
    moved = tensor * noise.double().mul_(by).add_(1)
    if tensor.is_floating_point() and tensor.numel() and tensor.min() >= 0 and tensor.max() <= 1:
        moved.clamp_(max=1)  # a probability stays one
    return moved


@dataclass
class Underlying:
    """The tensor that a `Widened` one and its views are made from."""

    tensor: Tensor
    widen: Convert


class Widened(Tensor):
    """A float64 tensor on the CPU that takes no memory: it is made anew whenever an operator reads it."""

    source: Underlying
    part: Convert  # from the source's tensor to this view of it
    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    def __new__(cls, source: Underlying, part: Convert = lambda tensor: tensor) -> "Widened":
        like = part(source.tensor)
        self = cls._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=torch.float64, device=CPU)
        self.source, self.part = source, part
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.source, self.part = Underlying(value.detach().clone(), wide), lambda tensor: tensor

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func.is_view and func._opname != "view_as_complex":  # a view keeps this tensor's dtype
            return first._views(lambda tensor: func(tensor, *args[1:], **kwargs))
        written = isinstance(first, cls) and _writes_first(func)
        if written:  # from now on it has memory of its own
            first.source.tensor, first.source.widen = first.source.widen(first.source.tensor).clone(), wide
        args, kwargs = tree_map_only(cls, cls.made, (args, kwargs))
        result = func(*args, **kwargs)
        return first if written else result

    def made(self) -> Tensor:
        with unobserved():
            return self.source.widen(self.part(self.source.tensor))

    def _views(self, view: Callable[[Tensor], Any]) -> Any:
        part = self.part
        found = view(part(self.source.tensor))
        if isinstance(found, Tensor):
            return Widened(self.source, lambda tensor: view(part(tensor)))
        return [Widened(self.source, partial(_nth, view, part, n)) for n in range(len(found))]


def _nth(views: Callable[[Tensor], Any], part: Convert, index: int, tensor: Tensor) -> Tensor:
    return views(part(tensor))[index]


def _plain_and_wide(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Widened):
        return tensor.made()
    return wide(tensor)


def _writes_first(func: Any) -> bool:
    alias = func._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


class InFloat64(TorchDispatchMode):
    """Computes on the CPU in float64, even where the model asks for another device or floating type.

    With a `sign`, it also rounds where every correct kernel does in the running module's `dtype`.
    """

    def __init__(self, dtype: Callable[[], DType], sign: int) -> None:
        super().__init__()
        self.dtype, self.sign = dtype, sign
        self.in_float32: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = _widest(kwargs["dtype"])
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if kwargs.get("generator") is not None:  # it may be a card's, and what it drew there is on tape
            kwargs["generator"] = None
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, _plain_and_wide, (args, kwargs))
        run = partial(_as_a_sound_kernel, func, self.dtype(), self.sign) if self.sign else func
        try:
            return run(*args, **kwargs)
        except RuntimeError:  # it has no float64 form
            self.in_float32.add(func._opname)
            return _in_float32(func, args, kwargs, torch.float64)


class ExactConstants(TorchFunctionMode):
    """Widens what is made from Python's or NumPy's numbers, which are rounded before any operator sees them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        makers = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
        if func in makers and kwargs.get("dtype") in HALVES:
            kwargs["dtype"] = torch.float64
        return func(*args, **kwargs)


def _as_a_sound_kernel(func: Any, dtype: DType, sign: int, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an operator, and shakes those values inside it whose rounding can cost more than one rounding."""
    name, rounding = func._opname, sign * unit(dtype)
    if isinstance(dtype, str) and tf32.format_of(name, {"matmul": dtype, "convolution": dtype}):
        args = tuple(
            shaken(each, rounding, seed) if isinstance(each, Tensor) else each
            for seed, each in enumerate(args)
        )
    if name in ("sin", "cos", "polar"):  # a large angle has few digits after its point, even in float32
        args = (*args[:-1], shaken(args[-1], unit(torch.float32)))
    result = func(*args, **kwargs)
    if name.endswith("softmax") and result.ndim:  # a long sum drops its smallest terms
        by = torch.finfo(torch.float32).eps * (1 + result.shape[args[1]] / _LANES)
        total = shaken(torch.ones_like(result.sum(args[1], keepdim=True)), by)
        return (
            result + total.log()
            if name == "_log_softmax"
            else shaken((result * total).clamp(max=1), rounding)
        )
    if name == "_ctc_loss":  # backward exponentiates differences of these large logarithms
        return tuple(shaken(each, unit(torch.float32)) for each in result)
    if name == "sigmoid":  # near a half, its rounding outweighs that of its argument
        return shaken(result, rounding)
    if name.endswith("attention_for_cpu"):  # backward subtracts the rounded output from its near equals
        return shaken(result[0], rounding), *result[1:]
    return result


class FillingGaps(TorchDispatchMode):
    """Runs an operator in float32 where the device has no half form of it, and notes which did.

    The same goes for a loss that refuses half scores beside float32 class weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.gaps: set[tuple[str, str]] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            halves = dtypes_of(tensors_in((args, kwargs))) & set(HALVES)
            is_gap = "not implemented for" in str(error) or "loss" in func._opname
            if not halves or not is_gap or func._schema.is_mutable:
                raise
            half = halves.pop()
            self.gaps.add(
                (func._opname.strip("_").removesuffix("_forward").removesuffix("_backward"), dtype_name(half))
            )
            return _in_float32(func, args, kwargs or {}, half)


def _in_float32(func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    def cast(value: Any, to: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda each: each.to(to) if each.is_floating_point() else each, value)

    return cast(func(*cast(args, torch.float32), **cast(kwargs, torch.float32)), dtype)
