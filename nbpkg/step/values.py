"""Keeping the values of tensors on the host, where they take no room from the step."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.runtime.devices import CPU
from nbpkg.step.operators import OperatorMode, is_higher_order
from nbpkg.step.reach import is_composite
from nbpkg.step.snapshot import Repair
from nbpkg.step.tensors import AddressRanges, is_freed, local, memory_of, tensors_in

_SMALL_BYTES = 2**20


class Values:
    """Where each tensor points, and what lies there. Memory that several tensors share is copied once.

    With `at_once=False`, weights and large tensors are copied only when `before_writing` is told of them.
    `earlier` lends its copies of whatever has not changed since.
    """

    def __init__(self, tensors: Iterable[Tensor], at_once: bool, earlier: "Values | None" = None) -> None:
        tensors = list(tensors)
        # In torch 2.7, FSDP2's first call gives an unevenly sharded parameter a new local tensor.
        self._parts = [
            (tensor, name, getattr(tensor, name))
            for tensor in filter(is_composite, tensors)
            for name in tensor.__tensor_flatten__()[0]  # type: ignore[attr-defined]
        ]
        dense = [t for t in tensors if not (is_composite(t) or t.is_meta or nn.parameter.is_lazy(t))]
        self._pointers = [(tensor, tensor.data) for tensor in dense]
        self._freed = [tensor.untyped_storage() for tensor in dense if is_freed(tensor)]
        self._waiting: dict[int, list[Tensor]] = {}
        self._copies: dict[Any, tuple[Tensor, Tensor]] = {}
        self._copied = AddressRanges()
        self._earlier = earlier._copies if earlier else {}
        for tensor, data in self._pointers:
            if not is_freed(tensor):
                self._waiting.setdefault(memory_of(tensor)[0], []).append(data)
        for tensor in dense:
            # Batch norm writes to its statistics without saying so, so small buffers cannot wait.
            if at_once or (not isinstance(tensor, nn.Parameter) and memory_of(tensor)[1] <= _SMALL_BYTES):
                self.before_writing(tensor)

    def before_writing(self, tensor: Tensor) -> None:
        identity, size = memory_of(tensor)
        views = self._waiting.pop(identity, [])
        whole = [v for v in views if v.layout == torch.strided and v.is_contiguous() and v.nbytes == size]
        for view in map(_without_repeats, whole[:1] or views):
            if view.layout == torch.strided and view.is_contiguous() and not self._copied.add(view):
                continue
            _, values = self._earlier.get(_place(view), (None, None))
            if values is None or not _holds(view, values):
                values = view.to(CPU, copy=True)
            self._copies[_place(view)] = view, values

    def repairs(self) -> Iterator[Repair]:
        for tensor, name, part in self._parts:
            if getattr(tensor, name) is not part:
                yield f"the {name} of a tensor", partial(setattr, tensor, name, part)
        for tensor, data in self._pointers:
            if _place(tensor) != _place(data):
                yield f"a tensor of shape {tuple(data.shape)}", partial(setattr, tensor, "data", data)
        for view, values in reversed(self._copies.values()):  # where two overlap, the older is right
            yield f"the values of a tensor of shape {tuple(view.shape)}", partial(_put_back, view, values)
        for storage in self._freed:  # FSDP's gathered weights, after a step that broke off
            yield "a freed tensor", partial(storage.resize_, 0)


def _place(tensor: Tensor) -> tuple[Any, ...]:
    layout = (tensor.storage_offset(), tensor.stride()) if tensor.layout == torch.strided else None
    return memory_of(tensor)[0], tensor.dtype, tensor.shape, layout


def _without_repeats(tensor: Tensor) -> Tensor:
    """Returns an expanded tensor as it was before, since nothing can be written to it as it is."""
    for dim in range(tensor.ndim if tensor.layout == torch.strided else 0):
        if tensor.stride(dim) == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor


def _holds(view: Tensor, values: Tensor) -> bool:
    return view.layout == torch.strided and torch.equal(view.cpu(), values)


def _put_back(view: Tensor, values: Tensor) -> None:
    if not _holds(view, values):
        with torch.inference_mode(view.is_inference()):
            view.copy_(values)


class CopyOnWrite(OperatorMode):
    """Tells each of `keepers` of a tensor just before an operator writes to it."""

    def __init__(self, keepers: list[Values]) -> None:
        super().__init__()
        self._keepers = keepers

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_higher_order(func) and func._schema.is_mutable:
            for index, argument in enumerate(func._schema.arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(argument.name)):
                        for keeper in self._keepers:
                            keeper.before_writing(local(tensor))
        return func(*args, **kwargs)
