"""Keeps a step's tensors on disk, so that host memory does not grow with a model's depth."""

import tempfile
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from nbpkg.runtime.garbage import HeapTrimmer
from nbpkg.runtime.private import unobserved
from nbpkg.runtime.tensor_store import TensorWriter
from nbpkg.step.tensors import memory_of, tensors_of

IN_MEMORY = 8 * 2**20  # bytes of each store


class ScratchStore(TensorWriter):
    """Holds its first few tensors as they are, and writes the rest to a temporary file."""

    def __init__(self) -> None:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        super().__init__(file)
        self._room, self._heap = IN_MEMORY, HeapTrimmer()

    def put(self, tensor: Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        if tensor.nbytes <= self._room:
            self._room -= tensor.nbytes
            return tensor
        with unobserved():
            return super().put(tensor)

    def get(self, key: Any) -> Tensor:
        if isinstance(key, Tensor):
            return key
        self._heap.check()
        with unobserved():
            return super().get(key)


def saved_tensors(
    model: nn.Module, pack: Callable[[Tensor], Callable[[], Tensor]]
) -> AbstractContextManager[Any]:
    """Gives `pack` each activation that autograd saves. What it returns is called in backward, to get that back."""
    weights = {
        memory_of(each)[0] for each in tensors_of(model).values() if type(each) in (Tensor, nn.Parameter)
    }

    def pack_activation(tensor: Tensor) -> Callable[[], Tensor]:
        with unobserved():
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
            detached = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
            if is_plain and tensor.is_floating_point() and memory_of(tensor)[0] not in weights:
                return pack(detached)
            return lambda: detached

    return saved_tensors_hooks(pack_activation, lambda unpack: unpack())


def dropped(tensor: Tensor) -> Callable[[], Tensor]:
    """Packs a tensor whose values backward need not get right."""
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    return unobserved()(lambda: torch.zeros(shape, dtype=dtype, device=device))


def offloading(model: nn.Module, is_needed: Callable[[], bool]) -> AbstractContextManager[Any]:
    """Moves the activations that autograd saves on the CPU to disk, or drops them while they are not needed."""
    store, latest = ScratchStore(), deque[list[Any]]()

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if not is_needed():
            return dropped(tensor)
        slot = [tensor]
        latest.extend([slot] * tensor.is_cpu)
        if len(latest) > 2:  # not sooner, since an operator such as rrelu saves a tensor before it fills it
            oldest = latest.popleft()
            oldest[0] = store.put(oldest[0])
        return lambda: store.get(slot[0])

    return saved_tensors(model, pack)
