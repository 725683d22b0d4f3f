"""Proxy tensors, which replace a model's own during a session.

Wrappers and optimizers act through hooks on parameters. A proxy shares its parameter's memory and has none of
those hooks, so a step on it reduces nothing, updates nothing, and leaves the user's gradients alone.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from nbpkg.errors import Error
from nbpkg.runtime import private
from nbpkg.step.reachable import items_of
from nbpkg.step.tensors import is_wrapper_subclass, tensors_of, weights_of

Proxies = dict[int, Tensor]  # by the id of the tensor that each replaces


def make_proxies(model: nn.Module, device: torch.device | None, dtype: torch.dtype | None) -> Proxies:
    """Returns a proxy for each tensor that requires a gradient, or must be moved or cast. It changes nothing."""
    registered = {id(tensor) for tensor in weights_of(model)}
    scripts = [module for module in model.modules() if isinstance(module, torch.jit.ScriptModule)]
    scripted = {id(tensor) for module in scripts for tensor in tensors_of(module).values()}
    proxies = {}
    for name, tensor in tensors_of(model).items():
        if nn.parameter.is_lazy(tensor):
            continue
        # As with `model.to(dtype)`, a tensor that is a plain attribute keeps its dtype.
        cast = tensor.is_floating_point() and (id(tensor) in registered or tensor.requires_grad)
        data = tensor.detach() if is_wrapper_subclass(tensor) else tensor.data
        moved = data.to(device, dtype if cast else None)
        if id(tensor) in scripted:
            if moved is not data:
                raise Error(
                    f"{name} is in a TorchScript module. Move or cast the model yourself, with `.to`."
                )
        elif moved is not data or tensor.requires_grad:
            proxies[id(tensor)] = proxy_for(tensor, moved)
    return proxies


def proxy_for(tensor: Tensor, data: Tensor) -> Tensor:
    """Returns `data` with the tensor's type and attributes, and the hooks that change its gradient."""
    if not isinstance(tensor, nn.Parameter):
        proxy = data.requires_grad_(tensor.requires_grad)
    elif type(data) is Tensor and not is_wrapper_subclass(tensor):
        proxy = private.subclass_of(type(tensor), data, tensor.requires_grad)
    else:
        proxy = nn.Parameter(data, tensor.requires_grad)
    if not is_wrapper_subclass(tensor):
        vars(proxy).update(vars(tensor) | vars(proxy))
    if getattr(proxy, "grad_added_to_main_grad", False):  # left over from the user's last step
        vars(proxy)["grad_added_to_main_grad"] = False
    if tensor.is_leaf and tensor.requires_grad:
        for hook in (tensor._backward_hooks or {}).values():
            proxy.register_hook(hook)
    return proxy


def install(proxies: Proxies, holders: Iterable[Any]) -> None:
    """Swaps the proxies in by setting attributes only. A container that holds a tensor is replaced by a copy."""
    done: dict[int, Any] = dict(proxies)

    def swapped(value: Any) -> Any:
        if id(value) not in done and isinstance(value, dict | list | set | tuple) and len(value):
            done[id(value)] = value  # for a container that holds itself
            old = items_of(value)
            new = [swapped(item) for item in old]
            if any(a is not b for a, b in zip(old, new, strict=True)):
                done[id(value)] = _rebuilt(value, new)
        return done.get(id(value), value)

    changes = [
        (vars(holder), name, new)
        for holder in holders
        for name, value in vars(holder).items()
        if (new := swapped(value)) is not value
    ]
    for attributes, name, new in changes:
        attributes[name] = new


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        rebuilt, half = copy.copy(container), len(items) // 2
        rebuilt.clear()
        rebuilt.update(zip(items[:half], items[half:], strict=True))
        return rebuilt
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def accumulate_main_grad(parameter: Any) -> None:
    """Adds a gradient to `main_grad` and frees it, as Megatron's DDP does, but without the all-reduce."""
    if parameter.grad is None:
        return
    already_added = getattr(parameter, "grad_added_to_main_grad", False)
    if not already_added or getattr(parameter, "zero_out_wgrad", False):
        parameter.main_grad.add_(parameter.grad)
    parameter.grad = None
