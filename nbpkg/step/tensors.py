"""Find a model's tensors, and the memory behind a tensor."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from nbpkg.runtime.devices import CPU
from nbpkg.runtime.dispatch import map_tensors


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns parameters, buffers and tensor attributes, each under its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in model.named_modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, value in holder.items():
                if isinstance(value, torch.Tensor):
                    found.setdefault(id(value), (f"{path}.{name}".lstrip("."), value))
    return dict(found.values())


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in weights_of(model)), CPU)


def weights_of(model: nn.Module) -> Iterator[torch.Tensor]:
    """Yields parameters, and then buffers. Megatron's DDP replaces `model.buffers` by a list of other things."""
    yield from model.parameters()
    yield from nn.Module.buffers(model)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor has no storage of its own, and holds its values in other tensors."""
    return hasattr(tensor, "__tensor_flatten__")


def clone_detached(value: Any) -> Any:
    """Returns `value` with each tensor replaced by a detached clone."""
    return map_tensors(lambda tensor: tensor.detach().clone(), value)


def memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Returns the identity and the size of the memory that a tensor keeps alive."""
    storage = storage_of(tensor)
    return storage._cdata, storage.nbytes()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    tensor = local(tensor)
    if tensor.is_sparse:
        return tensor._values().untyped_storage()
    return (tensor if tensor.layout == torch.strided else tensor.values()).untyped_storage()


class AddressRanges:
    """Counts each byte once. Distinct storages can share memory, as with MindSpeed's `--reuse-fp32-param`."""

    def __init__(self) -> None:
        self._bounds: dict[Any, list[int]] = {}  # sorted, alternating starts and ends

    def add(self, tensor: torch.Tensor, whole_storage: bool = False) -> int:
        """Returns how many bytes are new. A tensor with gaps counts as if it had none."""
        tensor, storage = local(tensor), storage_of(tensor)
        start, end = 0, storage.nbytes()
        if not whole_storage and tensor.layout == torch.strided:
            start = min(end, int(tensor.storage_offset()) * tensor.element_size())
            end = min(end, start + tensor.nbytes)
        address = 0
        with suppress(RuntimeError):  # a subclass that wraps other tensors has none
            address = storage.data_ptr()
        bounds = self._bounds.setdefault(tensor.device if address else storage._cdata, [])
        start, end = address + start, address + end
        low, high = bisect_left(bounds, start), bisect_right(bounds, end)
        old = [start] * (low % 2) + bounds[low:high] + [end] * (high % 2)
        bounds[low:high] = [start] * (1 - low % 2) + [end] * (1 - high % 2)
        return end - start - (sum(old[1::2]) - sum(old[::2]))


def is_freed(tensor: torch.Tensor) -> bool:
    """Returns whether a tensor has a shape and no memory, as FSDP's gathered weights have between uses."""
    return tensor.layout == torch.strided and tensor.numel() > 0 and memory_of(tensor)[1] == 0
