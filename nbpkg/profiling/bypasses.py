"""Finds the kernels that torch's dispatcher never sees: C++ extensions, Triton and NumPy."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.function import BackwardCFunction

from nbpkg.runtime import private
from nbpkg.runtime.private import without_modes
from nbpkg.step.tensors import weights_of

_ZEROS = {"zeros", "zeros_like", "new_zeros"}


@contextmanager
def surrounding(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Has every call of a function or a method go to `around`, with the original as its first argument."""
    original = getattr(owner, name)
    with mock.patch.object(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs)):
        yield


@contextmanager
def extensions_surrounded(around: Callable[..., Any]) -> Iterator[None]:
    """Has the C++ extensions of Megatron and MindSpeed call `around(name, original, *args, **kwargs)`."""
    surrounded = set()

    def surround(module: Any, namespace: str) -> Any:
        if module not in surrounded:
            surrounded.add(module)
            for name, value in list(vars(module).items()):
                if callable(value) and not isinstance(value, type) and not name.startswith("_"):
                    stack.enter_context(surrounding(module, name, partial(around, f"{namespace}::{name}")))
        return module

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return surround(original(*args, **kwargs), "mindspeed")

    with ExitStack() as stack:
        if fused := sys.modules.get("fused_weight_gradient_mlp_cuda"):
            surround(fused, "fused_weight_gradient_mlp_cuda")
        if builders := sys.modules.get("mindspeed.op_builder.builder"):
            for module in builders.MindSpeedOpBuilder._loaded_ops.values():
                surround(module, "mindspeed")
            stack.enter_context(surrounding(builders.MindSpeedOpBuilder, "load", load))
        yield


def _floats(value: Any) -> list[Tensor]:
    """The plain floating tensors with some data, in a value or in lists and tuples of values."""
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _floats(each)]
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        return []
    has_data = value.is_floating_point() and value.numel() > 0 and private.has_storage(value)
    return [value] if has_data else []


def _storages(value: Any) -> list[UntypedStorage]:
    return [tensor.untyped_storage() for tensor in _floats(value)]


@cache
def _effect(operator: Any) -> str:
    """What an operator does to memory, as far as it matters for telling who wrote a tensor."""
    name = operator.overloadpacket.__name__
    if "empty" in name.split("_"):
        return "allocates"
    if name in _ZEROS:
        return "zeroes"
    if operator.namespace != "aten":  # the schemas of collectives do not say which arguments they write
        return "writes anything"
    if (
        operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or name in ("_unsafe_view", "record_stream")
    ):
        return "nothing"
    if name.endswith("_like") or name.startswith("new_"):
        return "ignores first"
    if name.endswith("_") and torch.Tag.pointwise not in operator.tags:
        return "writes first"
    return "writes anything" if operator._schema.is_mutable and not operator._schema.returns else "computes"


@dataclass
class _Running:
    """The forward or the backward of a custom autograd Function, with the memory that it has allocated."""

    name: str
    blank: weakref.WeakSet[UntypedStorage] = field(default_factory=weakref.WeakSet)
    zeroed: weakref.WeakSet[UntypedStorage] = field(default_factory=weakref.WeakSet)
    used_known_extension: bool = False


class Bypasses:
    """Calls `flag` with the name of each custom autograd Function that computes out of the dispatcher's sight.

    Such a Function launches Triton, hands a tensor to NumPy, or reads or returns values that no operator wrote.
    """

    def __init__(self, model: nn.Module, flag: Callable[[str], None]) -> None:
        self._model, self._flag = model, flag
        self._written = weakref.WeakSet[UntypedStorage]()
        self._threads: dict[int, list[_Running]] = {}

    @property
    def _running(self) -> list[_Running]:
        """The Functions that this thread is inside, outermost first."""
        return self._threads.setdefault(threading.get_ident(), [])

    def note_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        effect, running = _effect(operator), self._running
        if effect == "nothing":
            return
        if running and effect in ("allocates", "zeroes"):
            (running[-1].blank if effect == "allocates" else running[-1].zeroed).update(_storages(result))
            return
        if effect == "writes anything":
            self._written.update(_storages([args, list(kwargs.values())]))
        elif running and running[-1].blank:
            reads_first = effect == "computes" and kwargs.get("beta") != 0
            read = _storages(args if reads_first else args[1:])
            if any(storage in running[-1].blank and storage not in self._written for storage in read):
                self._flag(running[-1].name)
        self._written.update(_storages(result))

    def note_extension(self, args: Any, result: Any) -> None:
        """An extension that is counted or flagged by its own name accounts for all that it touches."""
        self._written.update(_storages([args, result]))
        if self._running:
            self._running[-1].used_known_extension = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        def forward(function: Any, *args: Any, **kwargs: Any) -> Any:
            return self._run(function, super(private.FunctionBase, function).apply, args, kwargs)  # type: ignore[misc]

        def backward(original: Callable[..., Any], node: Any, *args: Any) -> Any:
            return self._run(node._forward_cls, partial(original, node), args, {})

        with ExitStack() as stack:
            # Patching the base class also reaches an `apply` that was bound earlier, as in `op = Op.apply`.
            stack.enter_context(mock.patch.object(private.FunctionBase, "apply", classmethod(forward)))
            for name in {"apply", "apply_boxed"} & vars(BackwardCFunction).keys():
                stack.enter_context(surrounding(BackwardCFunction, name, backward))
            stack.enter_context(surrounding(Tensor, "numpy", self._to_numpy))
            if triton := sys.modules.get("triton.runtime.jit"):
                stack.enter_context(surrounding(triton.KernelInterface, "__getitem__", self._launch))
            yield

    def _run(self, function: type, apply: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function.__module__.startswith("torch.distributed."):  # these only move and wrap tensors
            return apply(*args, **kwargs)
        running, given = (
            _Running(function.__name__),
            weakref.WeakSet(_storages([args, list(kwargs.values())])),
        )
        self._running.append(running)
        try:
            result = apply(*args, **kwargs)
        finally:
            self._running.pop()
        for tensor in _floats(result):
            if tensor.untyped_storage() not in given and not self._is_explained(tensor, running):
                self._flag(running.name)
            self._written.add(tensor.untyped_storage())  # so that an outer Function is not blamed for it
        return result

    def _is_explained(self, tensor: Tensor, running: _Running) -> bool:
        storage = tensor.untyped_storage()
        if storage in self._written:
            return True
        if storage in running.zeroed:
            with without_modes():
                return tensor.is_meta or not tensor.count_nonzero()
        if (
            storage in running.blank
        ):  # Megatron returns a blank in place of a gradient that it has accumulated
            return running.used_known_extension
        return storage in set(_storages(list(weights_of(self._model))))

    def _to_numpy(self, original: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
        if self._running and tensor.is_floating_point() and tensor.numel() > 1:
            self._flag(self._running[-1].name)
        return original(tensor, **options)

    def _launch(self, original: Callable[..., Any], kernel: Any, grid: Any) -> Any:
        self._flag(self._running[-1].name if self._running else "a Triton kernel")
        return original(kernel, grid)
