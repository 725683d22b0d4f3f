"""Counts the allocations, FLOPs, memory traffic and collectives of tensors on the meta device."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nbpkg.planning.tracing.trace import PassTrace
from nbpkg.profiling.flops import flops_of
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.private import TorchDispatchMode, tree_leaves

_COLLECTIVES = {"allreduce": "all_reduce", "allgather": "all_gather", "reduce_scatter": "reduce_scatter"}


class MetaTensorTracker(Meter, TorchDispatchMode):
    """Follows each meta storage from its allocation until it is freed, and fills a PassTrace for each label."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.passes: dict[Any, PassTrace] = defaultdict(PassTrace)
        self.allocated = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()

    @contextmanager
    def running(self) -> Iterator[None]:
        self.passes.clear()
        with self:
            yield

    def count_kernel(self, *accessed: Tensor, attention_flops: int = 0) -> None:
        """Counts one fused kernel, which the dispatcher does not see, and the tensors that it reads or writes."""
        work = self.passes[self.label]
        work.operators += 1
        work.moved += sum(tensor.nbytes for tensor in accessed)
        work.attention_flops += attention_flops

    def _allocate(self, size: int) -> None:
        work = self.passes[self.label]
        self.allocated += size
        work.net += size
        work.peak = max(work.peak, work.net)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        work, name = self.passes[self.label], func.__name__
        if func.is_view or name.startswith("_unsafe_view"):
            return result
        inputs, outputs = _meta_tensors(args), _meta_tensors(result)
        self._seen.update(tensor.untyped_storage() for tensor in inputs)
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage not in self._seen:
                self._seen.add(storage)
                self._allocate(storage.nbytes())
                weakref.finalize(storage, self._allocate, -storage.nbytes())
        if func.namespace == "c10d":
            kind = next(kind for word, kind in _COLLECTIVES.items() if word in name)
            work.collectives.append((kind, max(tensor.nbytes for tensor in inputs)))
        elif outputs and "empty" not in name:
            flops = flops_of(func, args, kwargs, result)
            work.operators += 1
            work.flops += flops
            if not flops:
                work.moved += _moved_bytes(name, inputs, outputs)
        return result


def _meta_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


def _moved_bytes(name: str, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if name.startswith(("index.", "embedding.")):  # these read only the rows that they return
        return 2 * outputs[0].nbytes
    if name.startswith("index_put_"):
        return 2 * sum(tensor.nbytes for tensor in inputs[1:])
    return sum(tensor.nbytes for tensor in inputs + outputs)
