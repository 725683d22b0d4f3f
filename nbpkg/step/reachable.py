"""Find all state that a step could change, by following references from a model, a loss or an optimizer."""

import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from nbpkg.runtime.rng import GENERATORS
from nbpkg.step.tensors import is_wrapper_subclass

Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]

_PLAIN = {str, int, float, bool, bytes, type(None)}
_MAX_HOPS = 2  # through objects of unknown kind, which may lead to a whole trainer with its data
_WRAPPERS = ("megatron.", "mindspeed", "torch.distributed.fsdp.")  # followed to any depth
_THREADING = (threading.Thread, threading.Condition, type(threading.Lock()), type(threading.RLock()))


@dataclass
class Reachable:
    """Reachable values by kind, each listed once."""

    objects: list[Any] = field(default_factory=list)
    containers: list[tuple[str, Container]] = field(default_factory=list)  # named; includes each `vars()`
    tensors: list[torch.Tensor] = field(default_factory=list)
    arrays: list[np.ndarray] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)


def reachable(roots: Iterable[Any]) -> Reachable:
    """Searches breadth first, through modules, optimizers and wrappers, and a little way into other objects."""
    found, seen = Reachable(), set[int]()
    pending = deque((root, type(root).__name__, 0) for root in roots)
    while pending:
        value, name, hops = pending.popleft()
        if type(value) in _PLAIN or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            found.tensors.append(value)
            pending += [(inner, name, hops) for inner in _inner_tensors(value)]
        elif isinstance(value, GENERATORS):
            found.generators.append(value)
        elif isinstance(value, np.ndarray):
            found.arrays.append(value)
        elif isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, tuple):
                found.containers.append((name, value))
            pending += [(item, name, hops) for item in items_of(value) if type(item) not in _PLAIN]
        elif isinstance(value, MethodType):
            pending += [(value.__self__, name, hops), (value.__func__, name, hops)]
        elif isinstance(value, partial):
            pending += [(item, name, hops) for item in _model_state([value.func, value.args, value.keywords])]
        elif isinstance(value, FunctionType):
            pending += [(item, name, hops) for item in _model_state(_referenced_by(value))]
        elif _is_always_followed(value) or (hops < _MAX_HOPS and _is_safe_to_follow(value)):
            hops = 0 if _is_always_followed(value) else hops + 1
            owner = type(value).__name__
            found.objects.append(value)
            found.containers.append((f"the attributes of {owner}", vars(value)))
            pending += [(item, f"{owner}.{key}", hops) for key, item in vars(value).items()]
            if isinstance(value, torch.jit.ScriptModule):  # these are stored in C++
                parts = [*value.children(), *value.parameters(False), *value.buffers(False)]
                pending += [(item, owner, hops) for item in parts]
            elif isinstance(value, nn.Module):
                pending.append((type(value).forward, owner, hops))
    return found


def items_of(container: Container | tuple[Any, ...]) -> list[Any]:
    """Returns a container's items, and for a dict its keys and then its values."""
    return [*container.keys(), *container.values()] if isinstance(container, dict) else list(container)


def _referenced_by(function: FunctionType) -> list[Any]:
    """Returns a function's closure variables, its defaults, and the globals that it names."""
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for value in map(function.__globals__.get, code.co_names):
            # Functions of other files would lead through whole libraries.
            if not isinstance(value, FunctionType) or value.__globals__ is function.__globals__:
                values.append(value)
    return values


def _model_state(values: list[Any]) -> list[Any]:
    """Returns modules, tensors, generators and code. Other values, such as a hook's log, are not restored."""
    code = (FunctionType, MethodType, partial)
    found = [value for value in values if isinstance(value, (nn.Module, torch.Tensor, *GENERATORS, *code))]
    for container in values:
        if isinstance(container, dict | list | tuple):
            found += [item for item in items_of(container) if isinstance(item, nn.Module | nn.Parameter)]
    return found


def _inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """Returns the inner tensors of a DTensor or a quantized tensor, and those that Megatron attaches."""
    names = tensor.__tensor_flatten__()[0] if is_wrapper_subclass(tensor) else []
    values = [getattr(tensor, name, None) for name in [*names, "main_grad", "main_param"]]
    return [value for value in values if isinstance(value, torch.Tensor)]


def _is_always_followed(value: Any) -> bool:
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return True
    # MindSpeed gives each config a subclass that it makes at run time.
    is_wrapper = any(str(cls.__module__).startswith(_WRAPPERS) for cls in type(value).__mro__)
    return is_wrapper and _has_attributes(value)


def _is_safe_to_follow(value: Any) -> bool:
    """Returns False for loggers, queues, data loaders and all else that another thread may be changing."""
    module = type(value).__module__
    package = module.partition(".")[0]
    if isinstance(value, torch.utils.data.Dataset) or not _has_attributes(value):
        return False
    if package == "torch":
        return module.startswith(("torch.optim.", "torch.amp.", "torch.distributed.algorithms."))
    if package in sys.stdlib_module_names and type(value).__name__ not in ("SimpleNamespace", "Namespace"):
        return False
    return not any(isinstance(each, _THREADING) for each in vars(value).values())


def _has_attributes(value: Any) -> bool:
    return type(value).__dictoffset__ != 0 and isinstance(vars(value), dict)
