"""Borrowing a model, and giving it back as it was."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from nbpkg.errors import Error
from nbpkg.runtime import megatron
from nbpkg.runtime.devices import CPU, selected
from nbpkg.runtime.randomness import save_random_state


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise Error(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, tensor in tensors_of(model).items():
        if nn.parameter.is_lazy(tensor):
            raise Error(f"{name} is lazy and has no shape yet. Call the model once first.")
        if tensor.is_meta:
            raise Error(f"{name} is on the meta device, and has no values. Load the model's weights first.")


def device_of(model: nn.Module) -> torch.device:
    return next((tensor.device for tensor in [*model.parameters(), *model.buffers()]), CPU)


def is_compiled(model: nn.Module) -> bool:
    return any("_orig_mod" in each._modules or each._compiled_call_impl for each in model.modules())


def tensors_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, buffers, and tensors kept as plain attributes (a pipeline stage's input), each once."""
    found = {
        id(value): (f"{path}.{name}".lstrip("."), value)
        for path, module in reversed(list(model.named_modules()))
        for holder in _holders(module)
        for name, value in holder.items()
        if isinstance(value, torch.Tensor)
    }
    return dict(reversed(found.values()))


def _holders(module: nn.Module) -> list[dict[str, Any]]:
    return [vars(module), module._buffers, module._parameters]


@contextmanager
def running_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """What a call of the model needs around it."""
    with ExitStack() as stack:
        stack.enter_context(selected(device))
        if megatron.is_megatron(model):
            stack.enter_context(megatron.standing_in_for_cuda(device))
        if is_compiled(model):  # a compiled graph has no edges between its blocks
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def borrowed(
    model: nn.Module, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> Iterator[Callable[[], None]]:
    """Lends the model for training steps, on `device` and in `dtype` if these are given.

    Yields a function that rewinds it to the start of the loan. At the end, whatever happened, the model has
    the weights, buffers, gradients, mode, hooks and attributes it came with, and the generators their state.
    """
    if torch.is_inference_mode_enabled():
        raise Error("A training step cannot run under torch.inference_mode().")
    home = device or device_of(model)
    with ExitStack() as stack:
        stack.enter_context(running_on(model, home))
        stack.enter_context(torch.enable_grad())
        stack.callback(save_random_state(home))
        stack.callback(megatron.save_tracker_state())
        stack.callback(_save_gradients(model))
        stack.callback(restore_values := _save_values(model))
        stack.callback(_save_attributes(model))
        if megatron.is_megatron(model):
            stack.enter_context(megatron.own_scratch_space(model))
        if _swap_in_copies(model, device, dtype):
            restore_values = _save_values(model)
        if not model.training:
            model.train()
        restore_attributes = _save_attributes(model)

        def rewind() -> None:
            restore_attributes()
            restore_values()

        yield rewind


def _save_attributes(model: nn.Module) -> Callable[[], None]:
    """Covers the mode, hooks, patched methods, counters, and which tensor goes by which name."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [
        value for holder in holders for value in holder.values() if isinstance(value, dict | list | set)
    ]
    saved = [(holder, copy.copy(holder)) for holder in holders]

    def restore() -> None:
        for holder, content in saved:
            if holder or content:
                holder.clear()
                holder.extend(content) if isinstance(holder, list) else holder.update(content)

    return restore


def _save_values(model: nn.Module) -> Callable[[], None]:
    """The copies lie in host memory, where they take no room from the step."""
    tensors = list(tensors_of(model).values())
    tensors += [tensor.main_grad for tensor in tensors if hasattr(tensor, "main_grad")]  # Megatron's own
    saved = [(tensor, tensor.data, tensor.detach().to(CPU, copy=True)) for tensor in tensors]

    def restore() -> None:
        for tensor, storage, values in saved:
            if (tensor.device, tensor.dtype, tensor.shape) != (storage.device, storage.dtype, storage.shape):
                tensor.data = storage
            if tensor.is_sparse or not torch.equal(tensor.detach().cpu(), values):
                tensor.data.copy_(values)

    return restore


def _save_gradients(model: nn.Module) -> Callable[[], None]:
    saved = [(tensor, tensor.grad) for tensor in tensors_of(model).values() if tensor.is_leaf]

    def restore() -> None:
        for tensor, gradient in saved:
            tensor.grad = gradient

    return restore


def _swap_in_copies(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> bool:
    """Replaces tensors that lie elsewhere by copies, so ties survive and the originals are never touched."""
    parameters = {id(parameter) for parameter in model.parameters()}
    copies: dict[int, torch.Tensor] = {}
    registered = parameters | {id(buffer) for buffer in model.buffers()}
    for tensor in tensors_of(model).values():
        # As with `model.to(dtype)`, a table kept as a plain attribute keeps its precision.
        cast = tensor.is_floating_point() and (id(tensor) in registered or tensor.requires_grad)
        moved = tensor.detach().to(device, dtype if cast else None)
        if (moved.device, moved.dtype) != (tensor.device, tensor.dtype) or not tensor.is_leaf:
            moved = nn.Parameter(moved, False) if id(tensor) in parameters else moved
            vars(moved).update({key: value for key, value in vars(tensor).items() if key not in vars(moved)})
            copies[id(tensor)] = moved.requires_grad_(tensor.requires_grad)
    for module in model.modules():
        for holder in _holders(module):
            holder.update({name: copies[id(value)] for name, value in holder.items() if id(value) in copies})
    return bool(copies)
