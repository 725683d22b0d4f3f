"""When each tensor of a step is made and freed: what fills the peak, and how memory rises and falls."""

import re
import weakref
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbpkg.profiling.columns import KINDS, MomentRow, TensorRow
from nbpkg.profiling.resident import Held
from nbpkg.runtime.meters import Meter
from nbpkg.runtime.private import FakeTensor
from nbpkg.step.operators import OperatorMode, is_higher_order
from nbpkg.step.reach import reach
from nbpkg.step.sharding import fsdp_states
from nbpkg.step.step import UPDATE, WHOLE, Step
from nbpkg.step.tensors import is_freed, local, memory_of, storage_of


@dataclass
class _Life:
    """Time is counted in operators. A tensor is held from `born` until just before `died`."""

    held: Held
    born: int
    died: int | None = None

    def is_held_at(self, moment: int) -> bool:
        return self.born <= moment and (self.died is None or moment < self.died)


class Ledger(Meter, OperatorMode):
    """Sees the tensors that operators return. What an operator uses inside itself, only the allocator sees."""

    def __init__(
        self, step: Step, blocks: dict[str, str], owners: dict[str, str], resident: list[Held]
    ) -> None:
        """`blocks` has the block of each label, and `owners` that of each parameter."""
        OperatorMode.__init__(self)
        self._step, self._blocks, self._owners = step, blocks | {UPDATE[0]: UPDATE[0]}, owners
        self._place = (WHOLE, "forward")
        self._moments: list[tuple[str, str]] = []  # the block and the phase of each operator
        self._lives = [_Life(held, born=0) for held in resident]
        self._alive: dict[int, _Life] = {}
        self._watches: list[weakref.finalize] = []
        for life in self._lives:  # the step may free one, such as a weight that a hook computes anew
            if life.held.storage and (storage := life.held.storage()) is not None:
                self._watches.append(weakref.finalize(storage, self._end, life))
        # FSDP2 gathers weights into memory that it grows and shrinks behind the operators' backs.
        shards = reach(fsdp_states(step.model).values()).tensors
        self._elastic = {memory_of(tensor)[0] for tensor in shards if is_freed(tensor)}
        self._grown: dict[int, torch.UntypedStorage] = {}

    def mark(self, label: Hashable) -> None:
        if label is None and self._place[1] == "forward":
            for life in self._alive.values():
                if life.held.kind == "temporary":
                    life.held.kind = "activation"
        elif label is None:
            self._name_gradients()
        elif isinstance(label, tuple):
            self._place = (self._blocks[label[0]], label[1])

    def _name_gradients(self) -> None:
        for name, tensor in self._step.trained.items():
            if tensor.grad is not None and (life := self._alive.get(memory_of(tensor.grad)[0])):
                block = self._owners.get(name, life.held.block)
                life.held = Held.of(local(tensor.grad), block, "gradient", name, life.held.size)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self:
                yield
        finally:
            for watch in self._watches:
                watch.detach()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not is_higher_order(func) and func.is_view:
            return result
        for identity in [identity for identity, storage in self._grown.items() if not storage.nbytes()]:
            del self._grown[identity]
            self._free(identity)
        given = {memory_of(tensor)[0]: tensor for tensor in _flat([*args, *(kwargs or {}).values()])}
        for identity in self._elastic.intersection(given).difference(self._grown):
            self._grown[identity] = storage_of(given[identity])
            self._note(given[identity], "weight", "gathered by FSDP2")
        for tensor in _flat([result]):
            identity = memory_of(tensor)[0]
            if (
                identity not in given
                and identity not in self._alive
                and tensor.device.type == self._step.device.type
            ):
                self._note(tensor, "temporary", func.__name__.partition(".")[0])
                self._watches.append(weakref.finalize(storage_of(tensor), self._free, identity))
        self._moments.append(self._place)
        return result

    def _note(self, tensor: torch.Tensor, kind: str, name: str) -> None:
        identity, size = memory_of(tensor)
        life = _Life(Held.of(local(tensor), self._place[0], kind, name, size), len(self._moments))
        self._lives.append(life)
        self._alive[identity] = life

    def _free(self, identity: int) -> None:
        self._end(self._alive.pop(identity))

    def _end(self, life: _Life) -> None:
        life.died = len(self._moments)

    def timeline(self) -> list[MomentRow]:
        """Returns the bytes of each kind at every crest: the last allocation before something is freed."""
        levels, births = self._levels(), np.unique([life.born for life in self._lives])
        deaths = [len(self._moments) if life.died is None else life.died for life in self._lives]
        crests = births[np.unique(np.searchsorted(births, deaths).clip(1) - 1)]
        return [
            MomentRow(
                operators_run=at + 1,
                block=self._moments[at][0],
                step_phase=self._moments[at][1],
                weight_bytes=levels["weight"][at],
                optimizer_bytes=levels["optimizer state"][at],
                other_bytes=levels["other"][at],
                gradient_bytes=levels["gradient"][at],
                activation_bytes=levels["activation"][at],
                temporary_bytes=levels["temporary"][at],
            )
            for at in map(int, crests)
        ]

    def _levels(self) -> dict[str, np.ndarray]:
        changes = {kind: np.zeros(len(self._moments) + 1, np.int64) for kind in KINDS}
        for life in self._lives:
            changes[life.held.kind][life.born] += life.held.size
            changes[life.held.kind][-1 if life.died is None else life.died] -= life.held.size
        return {kind: np.cumsum(change) for kind, change in changes.items()}

    def at_peak(self, peak: int) -> list[TensorRow]:
        """Returns what is held at the fullest moment, alike tensors in one row. `peak` is the allocator's."""
        fullest = int(np.argmax(np.sum(list(self._levels().values()), axis=0)))
        lives = [each for each in self._lives if each.is_held_at(fullest)]
        held = [life.held for life in lives]
        held.append(Held(WHOLE, "other", "inside operators", peak - sum(each.size for each in held)))
        rows: dict[tuple[str, ...], TensorRow] = {}
        for each in held:
            row = TensorRow(
                block=each.block,
                tensor_kind=each.kind,
                tensor_name=_general(each.name),
                tensor_shape=each.shape,
                tensor_dtype=each.dtype,
                tensor_count=0,
                tensor_bytes=0,
            )
            row = rows.setdefault((each.block, each.kind, row["tensor_name"], each.shape, each.dtype), row)
            row["tensor_count"] += 1
            row["tensor_bytes"] += each.size
        return sorted(
            (row for row in rows.values() if row["tensor_bytes"] > 0), key=lambda row: -row["tensor_bytes"]
        )


def _general(name: str) -> str:
    """Returns `layers.*.weight` for `module.layers.3.weight`."""
    return re.sub(r"\b\d+\b", "*", re.sub(r"^(module\.|_orig_mod\.)+", "", name))


def _flat(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor) and not value.is_mkldnn and not isinstance(value, FakeTensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _flat(value)
