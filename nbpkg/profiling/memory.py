"""Tracks the tensors of a step: what fills the peak, memory over time, and what autograd saves for backward."""

import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import graph
from torch.autograd.function import BackwardCFunction

from nbpkg.profiling.columns import KINDS, TensorRow, TimelineRow
from nbpkg.runtime.devices import backend
from nbpkg.runtime.dispatch import OperatorMode, is_higher_order, tensors_in
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.megatron.shims import global_buffers, is_megatron
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.private import FakeTensor
from nbpkg.step.fsdp import fsdp_states
from nbpkg.step.reachable import reachable
from nbpkg.step.step import UPDATE, WHOLE, Step
from nbpkg.step.tensors import (
    AddressRanges,
    is_freed,
    is_wrapper_subclass,
    local,
    memory_of,
    storage_of,
    weights_of,
)
from nbpkg.step.wrappers import torch_ddp

_BATCH = "the batch"


@dataclass
class Allocation:
    """A tensor's memory, named after its parameter or the operator that made it.

    Time is counted in operators. It is live from `start` until just before `stop`.
    """

    block: str
    kind: str
    name: str
    size: int
    shape: str = ""
    dtype: str = ""
    storage: "weakref.ref[torch.UntypedStorage] | None" = None
    start: int = 0
    stop: int = -1  # until the end

    def describe(self, tensor: Tensor) -> "Allocation":
        """Fills in the shape, dtype and storage from `tensor`."""
        self.shape, self.dtype = " × ".join(map(str, local(tensor).shape)), dtype_name(tensor.dtype)
        self.storage = weakref.ref(storage_of(tensor))
        return self


def resident_memory(step: Step, owners: dict[str, str]) -> list[Allocation]:
    """Returns what the device holds between steps. `owners` has the block of each parameter, by name."""

    def is_on_device(tensor: Tensor) -> bool:
        return local(tensor).device.type == step.device.type

    step.clear_gradients(by_optimizer=True)
    unused = dict(memory_of(tensor) for tensor in step.session.unused_tensors if is_on_device(tensor))
    ranges, counted, found = AddressRanges(), [], []
    for tensor, kind, name, parameter in _resident_tensors(step):
        tensor, identity = local(tensor), memory_of(tensor)[0]
        if parameter:  # the user's gradients may be views of a buffer that the step needs too
            unused.pop(identity, None)
        if is_on_device(tensor) and not is_wrapper_subclass(tensor) and identity not in unused:
            counted.append(tensor)
            block = owners.get(parameter, WHOLE)
            found.append(Allocation(block, kind, name, ranges.add(tensor)).describe(tensor))
    padding = sum(ranges.add(tensor, whole_storage=True) for tensor in counted)
    found.append(Allocation(WHOLE, "other", "padding", padding))
    for wrapper in torch_ddp(step.model):
        buckets = sum(each.nbytes for each in wrapper.parameters() if each.requires_grad)
        if wrapper.gradient_as_bucket_view:  # the session replaces them with its own buffers
            unused[id(wrapper)] = buckets
        else:
            found.append(Allocation(WHOLE, "gradient", "DDP's buckets", buckets))
    if step.device.type != "cpu":
        batch_copy = sum(each.size for each in found if each.name == _BATCH)  # left by the last step
        known = sum(each.size for each in found) + sum(unused.values()) + batch_copy
        rest = backend(step.device).memory_allocated(step.device) - known
        found.append(Allocation(WHOLE, "other", "all else on the device", rest))
    return [each for each in found if each.size > 0]


def _resident_tensors(step: Step) -> Iterator[tuple[Tensor, str, str, str]]:
    """Yields tensors with their kind, name and parameter. One that comes twice counts the first time."""
    parameters = dict(step.model.named_parameters())
    optimizer = reachable([step.session.optimizer])
    states = [each.state for each in optimizer.objects if isinstance(each, torch.optim.Optimizer)]
    for name, parameter in parameters.items():
        yield parameter, "weight", name, name
    for name, parameter in parameters.items():
        for gradient in tensors_in([getattr(parameter, "main_grad", None), parameter.grad]):
            yield gradient, "gradient", name, name
        master = getattr(parameter, "main_param", None)
        if master is not None:
            yield master, "optimizer state", f"{name}: float32 copy", name
        for state in states:
            entries = state.get(parameter if master is None else master, {})
            for key, value in entries.items() if isinstance(entries, dict) else [("state", entries)]:
                for tensor in tensors_in(value):
                    yield tensor, "optimizer state", f"{name}: {key}", name
    for tensor in step.batch.tensors().values():
        yield tensor, "other", _BATCH, ""
    roots = [root for root in step.session.roots if root is not step.session.optimizer]
    for tensor in reachable(roots).tensors:
        yield tensor, "other", "a buffer, or a weight outside the model", ""
    for tensor in tensors_in([leaf.grad for leaf in step.session.leaves]):
        yield tensor, "gradient", "outside the model", ""
    for tensor in global_buffers() if is_megatron(step.model) else []:
        yield tensor, "other", "Megatron's scratch space", ""
    for tensor in optimizer.tensors:
        yield tensor, "optimizer state", "the optimizer's own", ""


class MemoryTimeline(Meter, OperatorMode):
    """Tracks the tensors that operators return. Only the allocator sees an operator's own workspace."""

    def __init__(
        self, step: Step, blocks: dict[str, str], owners: dict[str, str], resident: list[Allocation]
    ) -> None:
        """`blocks` has the block of each label, and `owners` that of each parameter."""
        OperatorMode.__init__(self)
        self._step, self._blocks, self._owners = step, blocks | {UPDATE[0]: UPDATE[0]}, owners
        self._position = (WHOLE, "forward")  # the current block and phase
        self._positions: list[tuple[str, str]] = []  # of each operator so far
        self._allocations = resident
        self._live: dict[int, Allocation] = {}  # those that the step made, by storage
        # The step may free a resident tensor, such as a weight that a hook recomputes.
        self._finalizers: list[weakref.finalize[Any, Any]] = [
            weakref.finalize(storage, self._stop, each)
            for each in resident
            if each.storage and (storage := each.storage()) is not None
        ]
        # FSDP2 all-gathers weights into storages that it resizes without any operator.
        buffers = reachable(fsdp_states(step.model).values()).tensors
        self._resizable = {memory_of(tensor)[0] for tensor in buffers if is_freed(tensor)}
        self._gathered: dict[int, torch.UntypedStorage] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            for finalizer in self._finalizers:
                finalizer.detach()

    def mark(self, label: Hashable) -> None:
        if isinstance(label, tuple):
            self._position = (self._blocks[label[0]], label[1])
        elif self._position[1] == "forward":  # whatever outlives forward is an activation
            for each in self._live.values():
                each.kind = "activation" if each.kind == "temporary" else each.kind
        else:
            for name, tensor in self._step.trained.items():
                if tensor.grad is not None and (found := self._live.get(memory_of(tensor.grad)[0])):
                    found.block = self._owners.get(name, found.block)
                    found.kind, found.name = "gradient", name
                    found.describe(tensor.grad)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not is_higher_order(func) and func.is_view:
            return result
        for identity in [identity for identity, storage in self._gathered.items() if not storage.nbytes()]:
            del self._gathered[identity]
            self._free(identity)
        inputs = {memory_of(tensor)[0]: tensor for tensor in _real_tensors((args, kwargs))}
        for identity in self._resizable.intersection(inputs).difference(self._gathered):
            self._gathered[identity] = storage_of(inputs[identity])
            self._allocate(inputs[identity], "weight", "gathered by FSDP2")
        for tensor in _real_tensors(result):
            identity = memory_of(tensor)[0]
            is_new = identity not in inputs and identity not in self._live
            if is_new and tensor.device.type == self._step.device.type:
                self._allocate(tensor, "temporary", func.__name__.partition(".")[0])
                self._finalizers.append(weakref.finalize(storage_of(tensor), self._free, identity))
        self._positions.append(self._position)
        return result

    def _allocate(self, tensor: Tensor, kind: str, name: str) -> None:
        identity, size = memory_of(tensor)
        self._live[identity] = Allocation(self._position[0], kind, name, size, start=len(self._positions))
        self._allocations.append(self._live[identity].describe(tensor))

    def _free(self, identity: int) -> None:
        self._stop(self._live.pop(identity))

    def _stop(self, allocation: Allocation) -> None:
        allocation.stop = len(self._positions)

    def _lifetimes(self) -> list[range]:
        end = len(self._positions)
        return [range(each.start, end if each.stop < 0 else each.stop) for each in self._allocations]

    def _bytes_by_kind(self) -> dict[str, np.ndarray]:
        """Returns the live bytes after each operator."""
        changes = {kind: np.zeros(len(self._positions) + 1, np.int64) for kind in KINDS}
        for each in self._allocations:
            changes[each.kind][each.start] += each.size
            changes[each.kind][each.stop] -= each.size
        return {kind: np.cumsum(change) for kind, change in changes.items()}

    def rows(self) -> list[TimelineRow]:
        """Returns the bytes of each kind at every local maximum: the last allocation before each free."""
        levels, lifetimes = self._bytes_by_kind(), self._lifetimes()
        starts, stops = np.unique([each.start for each in lifetimes]), [each.stop for each in lifetimes]
        rows = []
        for at in map(int, starts[np.unique(np.searchsorted(starts, stops).clip(1) - 1)]):
            block, phase = self._positions[at]
            row = {"operators_run": at + 1, "block": block, "step_phase": phase}
            rows.append(cast(TimelineRow, row | {KINDS[kind]: levels[kind][at] for kind in KINDS}))
        return rows

    def peak_rows(self, peak: int) -> list[TensorRow]:
        """Returns what is live at the peak, with similar tensors in one row. `peak` is the allocator's."""
        at = int(np.argmax(np.sum(list(self._bytes_by_kind().values()), axis=0)))
        live = [each for each, span in zip(self._allocations, self._lifetimes(), strict=True) if at in span]
        live.append(Allocation(WHOLE, "other", "inside operators", peak - sum(each.size for each in live)))
        groups = defaultdict(list)
        for each in live:
            groups[each.block, each.kind, _name_pattern(each.name), each.shape, each.dtype].append(each.size)
        rows = [
            TensorRow(
                block=block,
                tensor_kind=kind,
                tensor_name=name,
                tensor_shape=shape,
                tensor_dtype=dtype,
                tensor_count=len(sizes),
                tensor_bytes=sum(sizes),
            )
            for (block, kind, name, shape, dtype), sizes in groups.items()
            if sum(sizes) > 0
        ]
        return sorted(rows, key=lambda row: -row["tensor_bytes"])


def _name_pattern(name: str) -> str:
    """Returns `layers.*.weight` for `module.layers.3.weight`."""
    return re.sub(r"\b\d+\b", "*", re.sub(r"^(module\.|_orig_mod\.)+", "", name))


def _real_tensors(value: Any) -> list[Tensor]:
    return [each for each in tensors_in(value) if not each.is_mkldnn and not isinstance(each, FakeTensor)]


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
