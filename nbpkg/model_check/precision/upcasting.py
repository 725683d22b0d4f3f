"""Runs a model's operators in a wider dtype than its own, without a float64 copy of its weights."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbpkg.errors import Error
from nbpkg.model_check.precision.difference import DType, float_dtypes, rounding_error
from nbpkg.model_check.precision.hooks import Convert
from nbpkg.model_check.sweep.references import BUILT_IN
from nbpkg.runtime import private, tf32
from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dispatch import tensors_in, written_tensors
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.float64 import HALVES, Float64Mode, float64_dtype, perturb, to_float64
from nbpkg.runtime.private import TorchDispatchMode, tree_map_only

_PARTIAL_SUMS = 64  # a kernel splits a long sum into about this many


@dataclass
class Source:
    """The tensor that a `LazyFloat64` and its views are computed from."""

    tensor: Tensor
    convert: Convert


class LazyFloat64(Tensor):
    """A float64 tensor on the CPU that takes no memory: it is computed whenever an operator reads it."""

    _source: Source
    _view: Convert  # from the base tensor to this view of it
    __torch_function__ = private.no_torch_function  # type: ignore[assignment]

    def __new__(cls, source: Source, view: Convert = lambda base: base) -> "LazyFloat64":
        like = view(source.tensor)
        self = cls._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=torch.float64, device=CPU)
        self._source, self._view = source, view
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self._source, self._view = Source(value.detach().clone(), to_float64), lambda base: base

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def materialize(self) -> Tensor:
        with private.unobserved():
            return self._source.convert(self._view(self._source.tensor))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if func.is_view and func._opname != "view_as_complex":  # a lazy view keeps this tensor's dtype
            return first._views(lambda tensor: func(tensor, *args[1:], **kwargs))
        in_place = isinstance(first, cls) and any(first is x for x in written_tensors(func, args, kwargs))
        if in_place:  # from now on it has its own memory
            source = first._source
            source.tensor, source.convert = source.convert(source.tensor).clone(), to_float64
        args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs))
        result = func(*args, **kwargs)
        return first if in_place else result

    def _views(self, operator: Callable[[Tensor], Any]) -> Any:
        """Returns the lazy result of a view operator, which may give several tensors, as `split` does."""
        source, view = self._source, self._view
        result = operator(view(source.tensor))
        if isinstance(result, Tensor):
            return LazyFloat64(source, lambda base: operator(view(base)))

        def nth(index: int, base: Tensor) -> Tensor:
            return operator(view(base))[index]

        return [LazyFloat64(source, partial(nth, index)) for index in range(len(result))]


class ReferenceMode(Float64Mode):
    """Computes in float64 on the CPU, even where the model asks for another device.

    Args:
        dtype: Returns the dtype that the running module was recorded in.
        sign: If not 0, values that every correct kernel rounds internally are perturbed in this direction.
    """

    def __init__(self, dtype: Callable[[], DType], sign: int) -> None:
        super().__init__()
        self._dtype, self._sign = dtype, sign
        self.in_float32: set[str] = set()  # the operators that have no float64 kernel

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        if kwargs.get("generator") is not None:  # it may be on another device, and its outputs are replayed
            kwargs["generator"] = None
        if kwargs.get("dtype") is not None:
            kwargs["dtype"] = float64_dtype(kwargs["dtype"])
        if func._schema.is_mutable:  # its operands must keep matching the tensor that it writes to
            return func(*args, **kwargs)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def upcast(self, tensor: Tensor) -> Tensor:
        return tensor.materialize() if isinstance(tensor, LazyFloat64) else to_float64(tensor)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._run_perturbed(func, args, kwargs) if self._sign else func(*args, **kwargs)
        except RuntimeError:
            self.in_float32.add(func._opname)
            return _run_in_float32(func, args, kwargs, torch.float64)

    def _run_perturbed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator, perturbing the internal values whose rounding errors it can amplify."""
        name, dtype = func._opname, self._dtype()
        by, by_float32 = self._sign * rounding_error(dtype), rounding_error(torch.float32)
        if isinstance(dtype, str) and tf32.format_of(name, {"matmul": dtype, "convolution": dtype}):
            args = [perturb(x, by, seed) if isinstance(x, Tensor) else x for seed, x in enumerate(args)]
        if name in ("sin", "cos", "polar"):  # a large angle has few fractional digits, even in float32
            args = [*args[:-1], perturb(args[-1], by_float32)]
        result = func(*args, **kwargs)
        if name.endswith("softmax") and result.ndim:  # a long sum drops its smallest terms
            sum_error = torch.finfo(torch.float32).eps * (1 + result.shape[args[1]] / _PARTIAL_SUMS)
            total = perturb(torch.ones_like(result.sum(args[1], keepdim=True)), sum_error)
            if name == "_log_softmax":
                return result + total.log()
            return perturb((result * total).clamp(max=1), by)
        if name == "_ctc_loss":  # backward exponentiates differences of these large logarithms
            return tuple(perturb(each, by_float32) for each in result)
        if name == "sigmoid":  # near 0.5, the output's rounding error outweighs the input's
            return perturb(result, by)
        if name.endswith("attention_for_cpu"):  # backward subtracts the rounded output from similar values
            return perturb(result[0], by), *result[1:]
        return result


class Float64Functions(TorchFunctionMode):
    """Replaces a fused operator by its built-in reference, and keeps Python and NumPy numbers in float64.

    A dispatch mode could do neither: autograd is above it, and torch has rounded those numbers by then.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        factories = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
        if func in factories and kwargs.get("dtype") in HALVES:
            kwargs["dtype"] = torch.float64
        packet = torch.ops.aten._grouped_mm if getattr(func, "__name__", "") == "_grouped_mm" else func
        operator: Any = getattr(packet, "default", packet) if isinstance(packet, private.Operator) else None
        if operator and (operator.namespace == "npu" or packet is not func) and str(operator) in BUILT_IN:
            with suppress(Error):  # the reference lacks one of these options
                output, others = BUILT_IN[str(operator)](*args, **kwargs), len(operator._schema.returns) - 1
                return (output, *[output.new_empty(0)] * others) if others else output
        return func(*args, **kwargs)


class Float32Fallback(TorchDispatchMode):
    """Runs an operator in float32 if the device has no half-precision kernel for it.

    It does the same for a loss that rejects half-precision scores with float32 class weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fallbacks: set[tuple[str, str]] = set()  # each operator, and the dtype that it lacks

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            halves = float_dtypes(tensors_in((args, kwargs))) & set(HALVES)
            # Only torch's message tells a missing kernel from other errors.
            is_missing = "not implemented for" in str(error) or "loss" in func._opname
            if not halves or not is_missing or func._schema.is_mutable:
                raise
            half = halves.pop()
            name = func._opname.strip("_").removesuffix("_forward").removesuffix("_backward")
            self.fallbacks.add((name, dtype_name(half)))
            return _run_in_float32(func, args, kwargs, half)


def _run_in_float32(func: Any, args: Any, kwargs: dict[str, Any], result_dtype: torch.dtype) -> Any:
    def cast(value: Any, dtype: torch.dtype) -> Any:
        return tree_map_only(Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, value)

    return cast(func(*cast(args, torch.float32), **cast(kwargs, torch.float32)), result_dtype)
