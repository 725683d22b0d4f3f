"""Measures activation memory: the tensors that autograd saves for backward."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.autograd import graph
from torch.autograd.function import BackwardCFunction

from nbpkg.runtime.meters import Meter
from nbpkg.step.tensors import AddressRanges, memory_of, weights_of


class _Packed:
    """What the graph holds in place of a saved tensor. It is freed with the graph."""

    def __init__(self, tensor: torch.Tensor, label: Hashable) -> None:
        self.tensor = tensor if tensor.is_leaf else tensor.detach()  # an output would keep its own node alive
        self.label, self.is_leaf, self.attributes = label, tensor.is_leaf, vars(tensor)


class SavedBytes(Meter):
    """The bytes saved for backward and still held when forward ends, by label.

    Weights are left out. Tensors that share memory count once, under the first label.
    """

    def __init__(self, model: nn.Module) -> None:
        self.by_label: Counter[Hashable] = Counter()
        self._model = model
        self._saved: list[weakref.ref[_Packed]] = []
        self._unpacked: list[weakref.ref[_Packed]] = []

    def mark(self, label: Hashable) -> None:
        if label is None and isinstance(self.label, tuple) and self.label[1] == "forward":
            self._count()
        self.label = label

    def _count(self) -> None:
        seen = AddressRanges()
        for weight in weights_of(self._model):
            seen.add(weight, whole_storage=True)
        for saved in filter(None, (reference() for reference in self._saved)):
            self.by_label[saved.label] += seen.add(saved.tensor, whole_storage=True)

    def _pack(self, tensor: torch.Tensor) -> _Packed:
        saved = _Packed(tensor, self.label)
        self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: _Packed) -> torch.Tensor:
        self._unpacked.append(weakref.ref(saved))
        return saved.tensor

    def _saved_tensors(self, ctx: Any) -> tuple[torch.Tensor, ...]:
        """Restores `main_grad` and `grad` on a custom Function's saved tensors. torch drops them under hooks."""
        self._unpacked.clear()
        tensors = list(super(BackwardCFunction, ctx).saved_tensors)  # type: ignore[misc]
        ours = [saved for reference in self._unpacked if (saved := reference())]
        # Some may have been saved under other hooks, such as a checkpoint's.
        for index, tensor in enumerate(tensors):
            if ours and tensor is not None and memory_of(tensor) == memory_of(ours[0].tensor):
                saved = ours.pop(0)
                vars(tensor).update(saved.attributes)
                tensors[index] = saved.tensor if saved.is_leaf else tensor
        return tuple(tensors)

    @contextmanager
    def running(self) -> Iterator[None]:
        hooks = graph.saved_tensors_hooks(self._pack, self._unpack)
        disable = graph.disable_saved_tensors_hooks

        @contextmanager
        def suspend_hooks(message: str) -> Iterator[None]:
            """`torch.func.grad`, which MindSpeed-LLM's chunked loss calls, refuses to run under hooks."""
            hooks.__exit__()
            try:
                with mock.patch.object(graph, "disable_saved_tensors_hooks", disable), disable(message):
                    yield
            finally:
                hooks.__enter__()

        with (
            hooks,
            mock.patch.object(graph, "disable_saved_tensors_hooks", suspend_hooks),
            mock.patch.object(BackwardCFunction, "saved_tensors", property(self._saved_tensors)),
        ):
            yield
