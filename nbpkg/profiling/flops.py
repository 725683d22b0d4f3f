"""Counts the FLOPs of a step, and names whatever it cannot count."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from threading import get_ident
from types import SimpleNamespace as Call
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.profiling import formulas, npu_formulas
from nbpkg.profiling.bypasses import Bypasses, extensions_surrounded, surrounding
from nbpkg.profiling.formulas import Work, require
from nbpkg.profiling.suspects import may_do_products
from nbpkg.runtime import private
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.private import DispatchKey, FakeTensor
from nbpkg.step.operators import OperatorMode, is_higher_order

FORMULAS = formulas.FORMULAS | npu_formulas.FORMULAS
_NO_BACKWARD = -1  # the number of autograd's current task, while it has none


class FlopCounter(Meter):
    """The FLOPs of matrix products, convolutions and attention on this rank, by label.

    `recomputed` is the part of `flops` that repeats forward work during backward. `uncounted` names whatever may
    have done such work and is missing from `flops`. `dtypes` are those of the counted products' operands.
    """

    def __init__(self, model: nn.Module) -> None:
        self.flops: Counter[Hashable] = Counter()
        self.recomputed: Counter[Hashable] = Counter()
        self.uncounted: dict[Hashable, set[str]] = {}
        self.dtypes: dict[Hashable, set[torch.dtype]] = {}
        self._bypasses = Bypasses(model, self._flag)
        self._is_real = not any(_is_phantom(parameter) for parameter in model.parameters())
        self._counted_calls: Counter[int] = Counter()  # by thread
        self._grad_modes: dict[object, int] = {}  # each open `enable_grad`, and autograd's task as it began

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            torch.compiler.set_stance("force_eager"),  # compiled code hides its operators, or refuses to run
            surrounding(torch.enable_grad, "__enter__", self._enter_grad_mode),
            surrounding(torch.enable_grad, "__exit__", self._leave_grad_mode),
            extensions_surrounded(self._run_extension),
            self._bypasses.watching(),
            _Operators(self),
        ):
            yield

    def _enter_grad_mode(self, original: Callable[..., Any], mode: object) -> Any:
        """Every kind of checkpoint runs forward again under `enable_grad`, whatever it switches off inside.

        The backward of what it ran is either another task of autograd's, or comes after the block has ended.
        """
        self._grad_modes[mode] = private.backward_task()
        return original(mode)

    def _leave_grad_mode(self, original: Callable[..., Any], mode: object, *args: Any) -> Any:
        self._grad_modes.pop(mode, None)
        return original(mode, *args)

    def _run_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        before = self._counted_calls[get_ident()]
        result = operator(*args, **kwargs)
        self._bypasses.note_operator(operator, args, kwargs, result)
        # DTensor works out shapes by running an operator on tensors that have no data.
        if _is_suspect(operator) and not (self._is_real and _is_phantom(result)):
            self._count(_name(operator), partial(_work_of, operator, args, kwargs, result), before)
        return result

    def _run_extension(self, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = self._counted_calls[get_ident()]
        result = original(*args, **kwargs)
        self._bypasses.note_extension(args, result)
        if formula := npu_formulas.EXTENSION_FORMULAS.get(name.partition("::")[2]):
            self._count(name, partial(formula, *args, **kwargs), before)
        elif may_do_products(name):
            self._flag(name)
        return result

    def _count(self, name: str, formula: Callable[[], Work], calls_before: int) -> None:
        if self.label is None:
            return
        try:
            work = formula()
        except Exception:  # there is no formula, or it does not hold for these arguments
            self._flag(name)
            return
        if self._counted_calls[get_ident()] > calls_before:  # it handed its work on, and that was counted
            return
        self._counted_calls[get_ident()] += 1
        task = private.backward_task()
        is_recompute = task != _NO_BACKWARD and task in self._grad_modes.values()
        if repeated := work.flops if is_recompute else work.repeated:
            self.recomputed[self.label] += repeated
        if work.flops:
            self.flops[self.label] += work.flops
            self.dtypes.setdefault(self.label, set()).add(work.dtype)

    def _flag(self, name: str) -> None:
        if self.label is not None:
            self.uncounted.setdefault(self.label, set()).add(name)


class _Operators(OperatorMode):
    """Shows a counter each operator that runs on plain tensors."""

    def __init__(self, counter: FlopCounter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_higher_order(func):
            return _run_higher_order(func, self, *args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return (
                NotImplemented  # a wrapper such as DTensor goes first, and its local operators come back here
            )
        if _should_decompose(func):
            with self:
                return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return self.counter._run_operator(func, args, kwargs)


def _run_higher_order(operator: Any, mode: _Operators, /, *args: Any, **kwargs: Any) -> Any:
    mode.counter._flag(f"higher_order::{operator.name()}")
    result = operator(*args, **kwargs)
    mode.counter._bypasses.note_extension(args, result)
    return result


def _is_phantom(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_phantom, value))
    return isinstance(value, FakeTensor) or (isinstance(value, Tensor) and value.is_meta)


def _name(operator: Any) -> str:
    """The name that an operator shares with its in-place form."""
    return operator._schema.name.removesuffix("_")


@cache
def _is_suspect(operator: Any) -> bool:
    return _name(operator) in FORMULAS or may_do_products(_name(operator))


@cache
def _should_decompose(operator: Any) -> bool:
    """In inference mode, `einsum` and its like arrive whole. They are made of operators that have formulas."""
    if operator.namespace != "aten" or _name(operator) in FORMULAS or not _is_suspect(operator):
        return False
    has_kernel = partial(private.has_kernel, operator.name())
    return has_kernel("CompositeImplicitAutograd") and not any(
        map(has_kernel, ("CPU", "CUDA", "PrivateUse1"))
    )


@cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def _work_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Work:
    formula, defaults = FORMULAS[_name(operator)], _defaults(operator)
    for tensor in args:
        if isinstance(tensor, Tensor):
            require(tensor.layout == torch.strided and not tensor.is_nested, "dense tensors")
    named = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    work = formula(Call(**named, result=result))
    require(not work.dtype.is_complex and "float4" not in str(work.dtype), "one real number in each element")
    return work


def flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """The FLOPs of one call of an operator, or 0 if it has no formula. Only `FlopCounter` flags those."""
    return _work_of(operator, args, kwargs, result).flops if _name(operator) in FORMULAS else 0
