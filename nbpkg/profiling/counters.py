"""What a step computes and what it saves for backward: counted, not timed."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from nbpkg.runtime.meters import Meter


def attention_flops(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, backward: bool) -> int:
    """Two products in forward. Backward has four, and computes the scores again. Masks save nothing."""
    pairs, wide, narrow = math.prod(query.shape[:-1]) * key.shape[-2], query.shape[-1], value.shape[-1]
    return 2 * pairs * (3 * wide + 2 * narrow if backward else wide + narrow)


def _npu_attention(args: tuple[Any, ...], layout: str, backward: bool) -> int:
    query, key, value = args[:3]
    if "S" not in layout:  # packed sequences, whose lengths the shapes do not tell
        return 0
    scores = 2 * query.numel() * key.shape[layout.index("S")]
    mixing = scores * value.numel() // key.numel()
    return 3 * scores + 2 * mixing if backward else scores + mixing


def _grouped(a: torch.Tensor, b: torch.Tensor) -> int:
    return 2 * (a.shape[-2] * b.numel() if (a.ndim, b.ndim) == (3, 2) else a.numel() * b.shape[-1])


# Operators that torch's own table lacks.
_MORE_FLOPS: dict[str, Callable[..., int]] = {
    "_scaled_dot_product_flash_attention_for_cpu": lambda a: attention_flops(*a[:3], backward=False),  # type: ignore[misc]
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda a: attention_flops(*a[1:4], backward=True),  # type: ignore[misc]
    "npu_fusion_attention": lambda a: _npu_attention(a, a[4], backward=False),
    "npu_fusion_attention_grad": lambda a: _npu_attention(a, a[5], backward=True),
    "_grouped_mm": lambda a: _grouped(*a[:2]),
    "mv": lambda a: 2 * a[0].numel(),
    # An NPU runs these two whole, where other devices break them into `mm` and `bmm`.
    "matmul": lambda a: _product(a[0], a[1]),
    "matmul_backward": lambda a: _product(a[1], a[2]) * sum(a[3]),
}


def _product(a: torch.Tensor, b: torch.Tensor) -> int:
    batch = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return 2 * batch * math.prod(a.shape[-2:]) * (b.shape[-1] if b.ndim > 1 else 1)


class _Saved:
    """Stands for a tensor in the graph, and dies with it."""

    def __init__(self, tensor: torch.Tensor, label: Hashable) -> None:
        self.tensor, self.label = tensor.detach(), label


class Counters(Meter):
    """FLOPs of matrix products, convolutions and attention, and the bytes saved for backward, by label.

    Saved bytes are those still held when forward ends. Weights are left out. Tensors that share memory count
    once, where the first of them was saved.
    """

    def __init__(self, model: nn.Module) -> None:
        self.flops: Counter[Hashable] = Counter()
        self.saved_bytes: Counter[Hashable] = Counter()
        self._model = model
        self._saved: list[weakref.ref[_Saved]] = []

    def mark(self, label: Hashable) -> None:
        if label is None and self.label is not None and self.label[1] == "forward":  # type: ignore[index]
            self._tally()
        self.label = label

    def _tally(self) -> None:
        seen = {_memory(tensor)[0] for tensor in [*self._model.parameters(), *self._model.buffers()]}
        for saved in filter(None, (reference() for reference in self._saved)):
            identity, size = _memory(saved.tensor)
            self.saved_bytes[saved.label] += 0 if identity in seen else size
            seen.add(identity)

    def _pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor, self.label)
        self._saved.append(weakref.ref(saved))
        return saved

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            _CountFlops(self),
            torch.autograd.graph.saved_tensors_hooks(self._pack, lambda saved: saved.tensor),
        ):
            yield


def _memory(tensor: torch.Tensor) -> tuple[int, int]:
    """The identity and the size of the memory that a tensor keeps alive."""
    storage = (tensor if tensor.layout == torch.strided else tensor._values()).untyped_storage()
    return storage._cdata, storage.nbytes()


class _CountFlops(TorchDispatchMode):
    def __init__(self, counters: Counters) -> None:
        super().__init__()
        self._counters = counters

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self._counters.flops[self._counters.label] += flops_of(func, args, kwargs or {}, result)
        return result


def flops_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    if formula := flop_registry.get(func._overloadpacket):
        return formula(*args, **kwargs, out_val=result)
    return _MORE_FLOPS.get(func._overloadpacket.__name__, lambda _: 0)(args)
