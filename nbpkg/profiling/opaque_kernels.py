"""Finds work that the FLOP counter's dispatch mode cannot see: C++ extensions, Triton and NumPy."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache, partial
from threading import get_ident
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.function import BackwardCFunction

from nbpkg.runtime import private
from nbpkg.runtime.dispatch import is_view
from nbpkg.step.opaque import WriteTracker, allocates_only, intercept_functions
from nbpkg.step.tensors import weights_of


def wrap_calls(owner: Any, name: str, hook: Callable[..., Any]) -> AbstractContextManager[Any]:
    """Routes every call of a function or a method to `hook(original, *args, **kwargs)`."""
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs))


@contextmanager
def wrap_extensions(hook: Callable[..., Any]) -> Iterator[None]:
    """Routes calls into the C++ extensions of Megatron and MindSpeed to `hook(name, original, *args, **kwargs)`."""
    wrapped = set()

    def wrap(module: Any, namespace: str = "mindspeed") -> Any:
        if module not in wrapped:
            wrapped.add(module)
            for name, value in list(vars(module).items()):
                if callable(value) and not isinstance(value, type) and not name.startswith("_"):
                    stack.enter_context(wrap_calls(module, name, partial(hook, f"{namespace}::{name}")))
        return module

    with ExitStack() as stack:
        if fused := sys.modules.get("fused_weight_gradient_mlp_cuda"):
            wrap(fused, "fused_weight_gradient_mlp_cuda")
        if builders := sys.modules.get("mindspeed.op_builder.builder"):
            builder = builders.MindSpeedOpBuilder
            for module in builder._loaded_ops.values():
                wrap(module)
            stack.enter_context(wrap_calls(builder, "load", lambda load, *a, **k: wrap(load(*a, **k))))
        yield


class _Effect(Enum):
    """What an operator does to memory."""

    NOTHING = auto()
    ALLOCATES = auto()
    ZEROES = auto()
    MAY_WRITE_ALL = auto()  # any of its arguments
    IGNORES_FIRST = auto()  # it writes its result without reading its first argument
    COMPUTES = auto()


@cache
def _effect(operator: Any) -> _Effect:
    name = operator.overloadpacket.__name__
    if allocates_only(name):
        return _Effect.ALLOCATES
    if name in ("zeros", "zeros_like", "new_zeros"):
        return _Effect.ZEROES
    if operator.namespace != "aten":  # the schemas of collectives do not say which arguments they write
        return _Effect.MAY_WRITE_ALL
    if is_view(operator) or name == "record_stream":
        return _Effect.NOTHING
    overwrites = name.endswith("_") and torch.Tag.pointwise not in operator.tags
    if overwrites or name.endswith("_like") or name.startswith("new_"):
        return _Effect.IGNORES_FIRST
    schema = operator._schema
    return _Effect.MAY_WRITE_ALL if schema.is_mutable and not schema.returns else _Effect.COMPUTES


@dataclass
class _FunctionCall:
    """A running forward or backward of a custom autograd Function."""

    name: str
    zeroed: weakref.WeakSet[UntypedStorage] = field(default_factory=weakref.WeakSet)
    used_known_extension: bool = False


class OpaqueKernelDetector:
    """Calls `flag` with the name of each custom autograd Function that computes outside the dispatcher.

    Such a Function launches Triton, passes a tensor to NumPy, or reads or returns values that no operator wrote.
    """

    def __init__(self, model: nn.Module, flag: Callable[[str], None]) -> None:
        self._model, self._flag, self._memory = model, flag, WriteTracker()
        self._stacks: dict[int, list[_FunctionCall]] = defaultdict(list)  # by thread

    @property
    def _current(self) -> _FunctionCall | None:
        return next(reversed(self._stacks[get_ident()]), None)

    @contextmanager
    def detecting(self) -> Iterator[None]:
        def backward(original: Callable[..., Any], node: Any, *args: Any) -> Any:
            return self._run_function(node._forward_cls, partial(original, node), args, {})

        with ExitStack() as stack:
            stack.enter_context(intercept_functions(self._run_function))
            for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
                stack.enter_context(wrap_calls(BackwardCFunction, name, backward))
            stack.enter_context(wrap_calls(Tensor, "numpy", self._to_numpy))
            if triton := sys.modules.get("triton.runtime.jit"):
                stack.enter_context(wrap_calls(triton.KernelInterface, "__getitem__", self._launch_triton))
            yield

    def note_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        effect, call = _effect(operator), self._current
        if call and effect is _Effect.ALLOCATES:
            self._memory.note_allocated(_storages(result), call)
        elif call and effect is _Effect.ZEROES:
            call.zeroed.update(_storages(result))
        elif effect is _Effect.MAY_WRITE_ALL:
            self._memory.written.update(_storages([args, list(kwargs.values()), result]))
        elif effect is not _Effect.NOTHING:
            reads_first = effect is _Effect.COMPUTES and kwargs.get("beta") != 0
            if call and self._memory.uninitialized(_storages(args if reads_first else args[1:]), call):
                self._flag(call.name)
            self._memory.written.update(_storages(result))

    def note_extension(self, args: Any, result: Any) -> None:
        """An extension that is counted or flagged under its own name accounts for all the memory it touches."""
        self._memory.written.update(_storages([args, result]))
        if self._current:
            self._current.used_known_extension = True

    def _run_function(
        self, function: Any, apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if function.__module__.startswith("torch.distributed."):  # these only move and wrap tensors
            return apply(*args, **kwargs)
        call, stack = _FunctionCall(function.__name__), self._stacks[get_ident()]
        inputs = weakref.WeakSet(_storages([args, list(kwargs.values())]))
        stack.append(call)
        try:
            result = apply(*args, **kwargs)
        finally:
            stack.pop()
        for tensor in _float_tensors(result):
            if tensor.untyped_storage() not in inputs and not self._is_explained(tensor, call):
                self._flag(call.name)
            self._memory.written.add(tensor.untyped_storage())  # so that an outer Function is not flagged too
        return result

    def _is_explained(self, output: Tensor, call: _FunctionCall) -> bool:
        storage = output.untyped_storage()
        if storage in self._memory.written:
            return True
        if storage in call.zeroed:
            with private.without_modes():
                return output.is_meta or not output.count_nonzero()
        # Megatron returns an empty tensor in place of a gradient that its extension has accumulated.
        if self._memory.uninitialized([storage], call):
            return call.used_known_extension
        return storage in set(_storages(list(weights_of(self._model))))

    def _to_numpy(self, original: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
        if self._current and tensor.is_floating_point() and tensor.numel() > 1:
            self._flag(self._current.name)
        return original(tensor, **options)

    def _launch_triton(self, original: Callable[..., Any], kernel: Any, grid: Any) -> Any:
        self._flag(self._current.name if self._current else "a Triton kernel")
        return original(kernel, grid)


def _float_tensors(value: Any) -> list[Tensor]:
    """Returns the plain, non-empty floating-point tensors in a value, or in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _float_tensors(each)]
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        return []
    return [value] if value.is_floating_point() and value.numel() > 0 and private.has_storage(value) else []


def _storages(value: Any) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _float_tensors(value)]
