"""What a device holds between two training steps: weights, gradient buffers, optimizer state and the batch."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nbpkg.runtime.devices import backend
from nbpkg.runtime.dtypes import dtype_name
from nbpkg.runtime.megatron.shims import is_megatron, scratch_space
from nbpkg.step.reach import is_composite, reach
from nbpkg.step.step import WHOLE, Step
from nbpkg.step.tensors import AddressRanges, local, memory_of, storage_of, tensors_in
from nbpkg.step.wrappers import torch_ddp


@dataclass
class Held:
    """A tensor's memory. Its name is that of its parameter, or of the operator that made it."""

    block: str
    kind: str
    name: str
    size: int
    shape: str = ""
    dtype: str = ""
    storage: "weakref.ref[torch.UntypedStorage] | None" = None

    @classmethod
    def of(cls, tensor: Tensor, block: str, kind: str, name: str, size: int) -> "Held":
        shape = " × ".join(map(str, tensor.shape))
        return cls(block, kind, name, size, shape, dtype_name(tensor.dtype), weakref.ref(storage_of(tensor)))


def resident(step: Step, owners: dict[str, str]) -> list[Held]:
    """Returns what is held as a step starts. `owners` has the block of each parameter, by name."""
    step.clear_gradients(by_optimizer=True)
    aside = dict(memory_of(tensor) for tensor in step.session.set_aside if _is_on(tensor, step.device))
    ranges, counted, held = AddressRanges(), [], []
    for tensor, kind, name, parameter in _tensors(step):
        tensor = local(tensor)
        identity = memory_of(tensor)[0]
        if parameter:  # the user's gradients may be views of a buffer that the step needs too
            aside.pop(identity, None)
        if _is_on(tensor, step.device) and not is_composite(tensor) and identity not in aside:
            counted.append(tensor)
            held.append(Held.of(tensor, owners.get(parameter, WHOLE), kind, name, ranges.add(tensor)))
    held.append(Held(WHOLE, "other", "padding", sum(ranges.add(t, whole_storage=True) for t in counted)))
    for wrapper in torch_ddp(step.model):
        buckets = sum(each.nbytes for each in wrapper.parameters() if each.requires_grad)
        if wrapper.gradient_as_bucket_view:  # the session has buffers of its own in their place
            aside[id(wrapper)] = buckets
        else:
            held.append(Held(WHOLE, "gradient", "DDP's buckets", buckets))
    if step.device.type != "cpu":
        batch = sum(each.size for each in held if each.name == "the batch")  # the last step's copy of it
        known = sum(each.size for each in held) + sum(aside.values()) + batch
        rest = backend(step.device).memory_allocated(step.device) - known
        held.append(Held(WHOLE, "other", "all else on the device", rest))
    return [each for each in held if each.size > 0]


def _is_on(tensor: Tensor, device: torch.device) -> bool:
    return local(tensor).device.type == device.type


def _tensors(step: Step) -> Iterator[tuple[Tensor, str, str, str]]:
    """Yields tensors with their kind, name and parameter. One that comes twice keeps its first description."""
    parameters = dict(step.model.named_parameters())
    optimizer = reach([step.session.optimizer])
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
        yield tensor, "other", "the batch", ""
    for tensor in reach([root for root in step.session.roots if root is not step.session.optimizer]).tensors:
        yield tensor, "other", "a buffer, or a weight outside the model", ""
    for tensor in tensors_in([leaf.grad for leaf in step.session.leaves]):
        yield tensor, "gradient", "outside the model", ""
    for tensor in scratch_space() if is_megatron(step.model) else []:
        yield tensor, "other", "Megatron's scratch space", ""
    for tensor in optimizer.tensors:
        yield tensor, "optimizer state", "the optimizer's own", ""
