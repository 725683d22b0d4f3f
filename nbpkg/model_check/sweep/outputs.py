"""Which outputs of an operator the model uses. The rest are kept for backward, in any form that a device likes."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nbpkg.kernels.checking.operations import tensors_in
from nbpkg.model_check.sweep.call import Call
from nbpkg.runtime import private

_READS_WITHOUT_AN_OPERATOR = (
    Tensor.tolist,
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.data_ptr,
)


class OutputTracker(TorchFunctionMode):
    """Adds to a call's `used` each of its outputs that is read outside backward."""

    def __init__(self) -> None:
        super().__init__()
        self._origins = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[Call, int]]()
        self.running: tuple[Callable[..., Any], Any, Any] | None = (
            None  # the torch function that the model called
        )

        # The floating tensors that left torch, as for NumPy, each with its version and its values at the time.
        self.exported: list[tuple[Tensor, int, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READS_WITHOUT_AN_OPERATOR:
            self.note_read(args)
            if func is not Tensor.data_ptr and args[0].is_floating_point() and args[0].numel() > 1:
                with private.without_modes():
                    self.exported.append((args[0], args[0]._version, args[0].detach().clone()))
        self.running = func, args, kwargs or {}
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.running = None

    def changed_outside(self) -> bool:
        """Returns whether an exported tensor has been written to by something other than an operator."""
        return any(
            tensor._version == version and not torch.equal(tensor.nan_to_num(), before.nan_to_num())
            for tensor, version, before in self.exported
        )

    def note_made(self, call: Call, result: Any, arguments: Any) -> None:
        outputs = private.tree_leaves(result)
        if len(outputs) > len(call.used):
            # A read of memory that an argument or another output shares says nothing of this output.
            shared = storages_in([arguments, outputs[0]])
            for number, output in enumerate(outputs):
                for storage in storages_in(output):
                    if storage not in shared:
                        self._origins[storage] = call, number

    def note_copied(self, source: Tensor, copy: Tensor) -> None:
        """A copy is no use in itself: offloading makes one of all that is kept for backward."""
        for old, new in zip(storages_in(source), storages_in(copy), strict=False):
            if old in self._origins:
                self._origins[new] = self._origins[old]

    def note_read(self, values: Any) -> None:
        if self._origins and private.current_node() is None:
            for storage in storages_in(private.tree_leaves(values)):
                if storage in self._origins:
                    call, number = self._origins[storage]
                    call.used.add(number)


def storages_in(values: Any) -> list[torch.UntypedStorage]:
    with private.without_function_modes():
        return [each.untyped_storage() for each in tensors_in(values) if private.has_storage(each)]
