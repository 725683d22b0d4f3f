"""Noting what objects hold, and later putting back only what differs."""

import copy
import operator
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from nbpkg.errors import Error, describe
from nbpkg.results.display import size
from nbpkg.runtime.devices import CPU, free_bytes
from nbpkg.step.reach import Container, Reach, items_of

Repair = tuple[str, Callable[[], Any]]  # what has changed, and the call that puts it back


def carry_out(repairs: Iterable[Repair]) -> None:
    """Makes every repair, whichever of them fail or are interrupted, and only then raises."""
    failures, interrupt = [], None
    for name, repair in repairs:
        try:
            try:
                repair()
            except KeyboardInterrupt as error:
                interrupt = error
                repair()
        except Exception as error:
            failures.append(f"{name} ({describe(error)})")
    if failures:
        raise Error(f"Could not put back {'; '.join(failures[:3])}. All else is as it was.")
    if interrupt:
        raise interrupt


class Snapshot:
    """The items of containers and arrays, and so the attributes, hooks and modes of objects."""

    def __init__(self, found: Reach) -> None:
        self._containers = [(name, container, items_of(container)) for name, container in found.containers]
        arrays = [np.asarray(array) for array in found.arrays if array.flags.writeable]
        needed = sum(array.nbytes for array in arrays)
        if needed > 2**26 and 3 * needed > free_bytes(CPU):  # a copy, and two more while comparing
            raise Error(
                f"The model or its loss holds {size(needed)} of NumPy arrays, too much to copy and put back. "
                "Set `array.flags.writeable = False` on those that a step does not change."
            )
        self._arrays = [(array, array.copy()) for array in arrays]
        self._scripted = [  # these keep their attributes in C++
            (module, name, getattr(module, name))
            for module in found.objects
            if isinstance(module, torch.jit.ScriptModule)
            for name in ["training", *module._buffers.keys()]
            if hasattr(module, name)
        ]

    def repairs(self) -> Iterator[Repair]:
        for name, container, items in self._containers:
            if (items or len(container)) and not _same(items_of(container), items):
                yield name, partial(_refill, container, items)
        for array, values in self._arrays:
            if array.tobytes() != values.tobytes():
                yield "an array", partial(np.copyto, array, values)
        for module, name, value in self._scripted:
            yield name, partial(setattr, module, name, value)


def _same(some: list[Any], others: list[Any]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def _refill(container: Container, items: list[Any]) -> None:
    """Gives a container its old items. What it had all along stays in it, even if this fails half way."""
    if isinstance(container, dict):
        half = len(items) // 2
        _refill_dict(container, dict(zip(items[:half], items[half:], strict=True)))
    elif isinstance(container, set):
        container.update(items)
        container.intersection_update(items)
    elif isinstance(container, deque):
        container.extend(items)
        while len(container) > len(items):
            container.popleft()
    else:
        container[:] = items


def _refill_dict(now: dict[Any, Any], old: dict[Any, Any]) -> None:
    for key, value in old.items():
        if key not in now or now[key] is not value:
            now[key] = value
    for key in [key for key in now if key not in old]:
        del now[key]
    if not _same(list(now), list(old)):  # hooks run in the order of their dict
        for key in old:
            now[key] = now.pop(key)


def generator_repair(generator: Any) -> Repair:
    """Returns what puts one of torch's, Python's or NumPy's generators back to where it is now."""
    if isinstance(generator, random.SystemRandom):
        return "a generator", lambda: None
    if isinstance(generator, random.Random):
        return "a generator", partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return "a generator", partial(setattr, bits, "state", copy.deepcopy(bits.state))
    return "a generator", partial(generator.set_state, generator.get_state())
