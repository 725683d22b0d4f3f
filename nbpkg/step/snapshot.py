"""Save the state of objects and tensors, and later restore only what differs."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nbpkg.errors import Error, describe
from nbpkg.results.display import size
from nbpkg.runtime import private, rng
from nbpkg.runtime.devices import CPU, free_bytes
from nbpkg.runtime.dispatch import OperatorMode, is_higher_order, written_tensors
from nbpkg.step.reachable import Container, Reachable, items_of
from nbpkg.step.tensors import AddressRanges, is_freed, is_wrapper_subclass, local, memory_of

Restorer = tuple[str, Callable[[], Any]]  # a name for error messages, and an idempotent call that restores it
_SMALL_BYTES = 2**20


class Snapshot:
    """The contents of containers, arrays and tensors, and so the attributes, hooks and modes of objects.

    Tensors are backed up on the host, where they take no memory from the step. Shared memory is copied once.

    Args:
        found: What to save.
        copy_on_write: Back up weights and large tensors only when `before_write` is called for them.
        earlier: A snapshot whose backups are reused for tensors that have not changed since.
    """

    def __init__(self, found: Reachable, copy_on_write: bool, earlier: "Snapshot | None" = None) -> None:
        self._restorers = [*_save_objects(found), *_save_arrays(found.arrays)]
        self._freed: list[Restorer] = []
        self._pending: dict[int, list[Tensor]] = {}  # views that have no backup yet, by storage
        self._backups: dict[Any, tuple[Tensor, Tensor]] = {}  # a view and its values, by `_view_key`
        self._covered = AddressRanges()
        self._earlier = earlier._backups if earlier else {}
        dense = [
            t for t in found.tensors if not (is_wrapper_subclass(t) or t.is_meta or nn.parameter.is_lazy(t))
        ]
        for tensor in dense:
            data = tensor.data
            self._restorers.append((_name(data), partial(_restore_data, tensor, data)))
            if is_freed(tensor):  # FSDP's gathered weights stay allocated after a step that fails
                self._freed.append(("a freed tensor", partial(tensor.untyped_storage().resize_, 0)))
            else:
                self._pending.setdefault(memory_of(tensor)[0], []).append(data)
        for tensor in dense:
            # Batch norm does not declare that it writes its statistics, so small buffers cannot wait.
            is_small_buffer = not isinstance(tensor, nn.Parameter) and memory_of(tensor)[1] <= _SMALL_BYTES
            if is_small_buffer or not copy_on_write:
                self.before_write(tensor)

    def before_write(self, tensor: Tensor) -> None:
        """Backs up every saved view of this tensor's storage, unless that has been done."""
        identity, nbytes = memory_of(tensor)
        views = self._pending.pop(identity, [])
        whole = [view for view in views if _is_contiguous(view) and view.nbytes == nbytes]
        for view in map(_unexpanded, whole[:1] or views):
            if _is_contiguous(view) and not self._covered.add(view):
                continue
            _, values = self._earlier.get(_view_key(view), (None, None))
            if values is None or not _equal(view, values):
                values = view.to(CPU, copy=True)
            self._backups[_view_key(view)] = view, values

    def restore(self, also: Iterable[Restorer] = ()) -> None:
        """Restores everything, even if some items fail or are interrupted, and only then raises."""
        backups = reversed(self._backups.values())  # where two overlap, the older is right
        values: list[Restorer] = [
            (f"the values of {_name(view)}", partial(_restore_values, view, old)) for view, old in backups
        ]
        failures, interrupt = [], None
        for name, restore in [*self._restorers, *values, *self._freed, *also]:
            try:
                try:
                    restore()
                except KeyboardInterrupt as error:
                    interrupt = error
                    restore()
            except Exception as error:  # a user's container or tensor subclass may raise anything
                failures.append(f"{name} ({describe(error)})")
        if failures:
            raise Error(f"Could not restore {'; '.join(failures[:3])}. Everything else was restored.")
        if interrupt:
            raise interrupt


class CopyOnWrite(OperatorMode):
    """Has each snapshot back up a tensor just before an operator writes to it."""

    def __init__(self, snapshots: list[Snapshot]) -> None:
        super().__init__()
        self._snapshots = snapshots

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_higher_order(func) and func._schema.is_mutable:
            for tensor in written_tensors(func, args, kwargs):
                for snapshot in self._snapshots:
                    snapshot.before_write(local(tensor))
        return func(*args, **kwargs)


def save_autograd_and_rng(found: Reachable, device: torch.device) -> list[Restorer]:
    """Saves what is restored only when a session ends: RNG state, gradients and version counters."""
    restorers: list[Restorer] = [
        ("a generator", partial(rng.set_state, each, rng.get_state(each))) for each in found.generators
    ]
    restorers.append(("the RNG state", rng.save_rng_state(device)))
    for tensor in found.tensors:
        if tensor.is_leaf:
            restore = partial(_restore_grad, tensor, tensor.grad, tensor.requires_grad)
            restorers.append(("a gradient", restore))
        if not tensor.is_inference() and not nn.parameter.is_lazy(tensor):
            restorers.append(("a tensor's version", private.save_version_counter(tensor)))
    return restorers


def _save_objects(found: Reachable) -> Iterator[Restorer]:
    for name, container in found.containers:
        yield name, partial(_restore_items, container, items_of(container))
    for module in found.objects:
        if isinstance(module, torch.jit.ScriptModule):  # its attributes are in C++
            for name in filter(partial(hasattr, module), ["training", *module._buffers.keys()]):
                yield name, partial(setattr, module, name, getattr(module, name))
    # In torch 2.7, FSDP2's first call gives an unevenly sharded parameter a new local tensor.
    for tensor in filter(is_wrapper_subclass, found.tensors):
        for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            yield f"the {name} of a tensor", partial(_restore_attribute, tensor, name, getattr(tensor, name))


def _save_arrays(arrays: list[np.ndarray]) -> list[Restorer]:
    arrays = [np.asarray(array) for array in arrays if array.flags.writeable]
    needed = sum(array.nbytes for array in arrays)
    if needed > 2**26 and 3 * needed > free_bytes(CPU):  # a copy, and two more while comparing
        raise Error(
            f"The model or its loss holds {size(needed)} of NumPy arrays, too much to back up. "
            "Set `array.flags.writeable = False` on those that a step does not change."
        )
    return [("an array", partial(_restore_array, array, array.copy())) for array in arrays]


def _restore_items(container: Container, items: list[Any]) -> None:
    """Restores a container in place. Items that it had all along stay in it, even if this fails halfway."""
    if not (items or len(container)) or _identical(items_of(container), items):
        return
    if isinstance(container, dict):
        half = len(items) // 2
        _restore_dict(container, dict(zip(items[:half], items[half:], strict=True)))
    elif isinstance(container, set):
        container.update(items)
        container.intersection_update(items)
    elif isinstance(container, deque):
        container.extend(items)
        while len(container) > len(items):
            container.popleft()
    else:
        container[:] = items


def _restore_dict(now: dict[Any, Any], old: dict[Any, Any]) -> None:
    for key, value in old.items():
        if key not in now or now[key] is not value:
            now[key] = value
    for key in [key for key in now if key not in old]:
        del now[key]
    if not _identical(list(now), list(old)):  # hooks run in the order of their dict
        for key in old:
            now[key] = now.pop(key)


def _restore_attribute(owner: Any, name: str, value: Any) -> None:
    if getattr(owner, name) is not value:
        setattr(owner, name, value)


def _restore_array(array: np.ndarray, values: np.ndarray) -> None:
    if array.tobytes() != values.tobytes():
        np.copyto(array, values)


def _restore_data(tensor: Tensor, data: Tensor) -> None:
    if _view_key(tensor) != _view_key(data):
        tensor.data = data


def _restore_values(view: Tensor, values: Tensor) -> None:
    if not _equal(view, values):
        with torch.inference_mode(view.is_inference()):
            view.copy_(values)


def _restore_grad(tensor: Tensor, gradient: Tensor | None, requires_grad: bool) -> None:
    if tensor.requires_grad != requires_grad:
        (tensor if tensor.is_leaf else tensor.detach_()).requires_grad_(requires_grad)
    if tensor.grad is not gradient:
        tensor.grad = gradient


def _name(tensor: Tensor) -> str:
    return f"a tensor of shape {tuple(tensor.shape)}"


def _identical(some: list[Any], others: list[Any]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _equal(view: Tensor, values: Tensor) -> bool:
    return view.layout == torch.strided and torch.equal(view.cpu(), values)


def _is_contiguous(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_contiguous()


def _view_key(tensor: Tensor) -> tuple[Any, ...]:
    layout = (tensor.storage_offset(), tensor.stride()) if tensor.layout == torch.strided else None
    return memory_of(tensor)[0], tensor.dtype, tensor.shape, layout


def _unexpanded(tensor: Tensor) -> Tensor:
    """Undoes `expand`, since an expanded tensor cannot be written to."""
    for dim in range(tensor.ndim if tensor.layout == torch.strided else 0):
        if tensor.stride(dim) == 0 and tensor.shape[dim] > 1:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
