"""What a step saves for backward."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from nbpkg.runtime.meters import Meter
from nbpkg.stepping.tensors import memory_of, weights_of


class _Saved:
    """Stands for a tensor in the graph, and dies with it."""

    def __init__(self, tensor: torch.Tensor, label: Hashable) -> None:
        self.tensor, self.label = tensor.detach(), label


class SavedBytes(Meter):
    """The bytes saved for backward and still held when forward ends, by label.

    Weights are left out. Tensors that share memory count once, where the first of them was saved.
    """

    def __init__(self, model: nn.Module) -> None:
        self.by_label: Counter[Hashable] = Counter()
        self._model = model
        self._saved: list[weakref.ref[_Saved]] = []

    def mark(self, label: Hashable) -> None:
        if label is None and isinstance(self.label, tuple) and self.label[1] == "forward":
            self._tally()
        self.label = label

    def _tally(self) -> None:
        seen = {memory_of(tensor)[0] for tensor in weights_of(self._model)}
        for saved in filter(None, (reference() for reference in self._saved)):
            identity, size = memory_of(saved.tensor)
            if identity not in seen:
                self.by_label[saved.label] += size
                seen.add(identity)

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor, self.label)
        self._saved.append(weakref.ref(saved))
        return saved

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.tensor):
            yield
