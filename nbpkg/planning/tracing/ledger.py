"""What stands in for a card's allocator during a dry run."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nbpkg.planning.tracing.traces import Pass
from nbpkg.profiling.flops import flops_of
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.private import TorchDispatchMode, tree_leaves

_COLLECTIVES = {"allreduce": "all_reduce", "allgather": "all_gather", "reduce_scatter": "reduce_scatter"}


def _meta_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_meta]


class Ledger(Meter, TorchDispatchMode):
    """Follows each tensor on the meta device from its making to its end, and counts the work on the way."""

    current: "Ledger"

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.passes: dict[Any, Pass] = defaultdict(Pass)
        self.held = 0
        self._seen = weakref.WeakSet[torch.UntypedStorage]()
        Ledger.current = self

    @contextmanager
    def running(self) -> Iterator[None]:
        self.passes.clear()
        with self:
            yield

    @property
    def current_pass(self) -> Pass:
        return self.passes[self.label]

    def _change(self, size: int) -> None:
        work = self.current_pass
        self.held += size
        work.net += size
        work.peak = max(work.peak, work.net)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        work, name = self.current_pass, func.__name__
        if func.is_view or name.startswith("_unsafe_view"):
            return result
        given, made = _meta_tensors(args), _meta_tensors(result)
        self._seen.update(tensor.untyped_storage() for tensor in given)
        for storage in (tensor.untyped_storage() for tensor in made):
            if storage not in self._seen:
                self._seen.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        if func.namespace == "c10d":
            kind = next(kind for word, kind in _COLLECTIVES.items() if word in name)
            work.collectives.append((kind, max(tensor.nbytes for tensor in given)))
        elif made and "empty" not in name:
            flops = flops_of(func, args, kwargs, result)
            work.operators += 1
            work.flops += flops
            if not flops:
                work.moved += _moved_bytes(name, given, made)
        return result


def _moved_bytes(name: str, given: list[Tensor], made: list[Tensor]) -> int:
    if name.startswith(("index.", "embedding.")):  # these read only the rows that they return
        return 2 * made[0].nbytes
    if name.startswith("index_put_"):
        return 2 * sum(tensor.nbytes for tensor in given[1:])
    return sum(tensor.nbytes for tensor in given + made)
