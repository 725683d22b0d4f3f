"""The tree of module calls that one call of a model makes."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nbpkg.step.batch import Batch
from nbpkg.step.calls import intercepted
from nbpkg.step.step import Mark
from nbpkg.step.tensors import tensors_in


@dataclass(eq=False)
class Call:
    """One call of a module. Time is counted in ticks: one at each entry to a module, and one at each exit."""

    path: str
    module: nn.Module
    start: int
    stop: int = 0
    shapes: tuple[Any, ...] = ()  # of the first tensor in and the first out
    chained: bool = False  # it takes what the call before it gave
    merges: bool = False  # its own code joins two tensors, as a residual connection does
    children: list["Call"] = field(default_factory=list)

    def walk(self) -> Iterator["Call"]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass
class CallTree:
    """The calls of a model's modules, and what torch did between them."""

    root: Call
    # After each tick: the ids of the parameters that torch was given, or None if it was idle.
    work: list[set[int] | None]


class _Work(TorchFunctionMode):
    """Notes which parameters torch is given after each tick, and which calls join two tensors."""

    def __init__(self, open_calls: list[Call]) -> None:
        super().__init__()
        self._open_calls = open_calls
        self.by_tick: list[set[int] | None] = [None]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple | list) and len(result) else result
        if isinstance(first, torch.Tensor):
            given = [*args, *(kwargs or {}).values()]
            given += [each for group in given if isinstance(group, tuple | list) for each in group]
            matrices = [each for each in given if isinstance(each, torch.Tensor) and each.ndim > 1]
            if len(matrices) > 1:
                self._open_calls[-1].merges = True
            used = {id(each) for each in given if isinstance(each, nn.Parameter)}
            self.by_tick[-1] = used | (self.by_tick[-1] or set())
        return result


def record_calls(model: nn.Module, batch: Batch, mark: Mark) -> tuple[Any, CallTree]:
    """Calls the model, marking each tick by its number, and returns its output and its tree of calls."""
    modules, open_calls = dict(model.named_modules()), [Call("", model, 0)]
    work = _Work(open_calls)
    latest: list[weakref.ref[torch.Tensor]] = []

    def tick() -> int:
        work.by_tick.append(None)
        mark(str(len(work.by_tick) - 1))
        return len(work.by_tick) - 1

    def around(path: str, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        taken = tensors_in([args, kwargs])
        call = Call(path, modules[path], tick())
        call.chained = any(given() is tensor for given in latest for tensor in taken)
        open_calls[-1].children.append(call)
        open_calls.append(call)
        try:
            output = run(*args, **kwargs)
        finally:
            open_calls.pop().stop = tick()
        gave = tensors_in(output)
        call.shapes = tuple(tuple(each[0].shape) if each else None for each in (taken, gave))
        latest[:] = map(weakref.ref, gave)
        return output

    mark("0")
    with intercepted({path: module for path, module in modules.items() if path}, around), work:
        output = batch.give_to(model)
    open_calls[0].stop = len(work.by_tick)
    return output, CallTree(open_calls[0], work.by_tick)
