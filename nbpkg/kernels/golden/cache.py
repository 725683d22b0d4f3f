"""`nbpkg.golden_data_cache`."""

import functools
import inspect
import os
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from nbpkg.errors import Error, check_count, describe
from nbpkg.kernels.golden import store
from nbpkg.kernels.golden.keys import Survey, digest
from nbpkg.runtime.files import PathLike, as_path, cache_folder

F = TypeVar("F", bound=Callable[..., Any])
_DEFAULT_GIB = 8


class _Generator(NamedTuple):
    """A random generator of any library."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]


@dataclass
class Cache:
    """Where entries go, and the limits in bytes: `cap` for the folder, and `largest` for one entry."""

    name: str
    folder: PathLike | None = None
    refresh: bool = False
    cap: int | None = None
    largest: int = 2**62
    quiet: bool = False

    def path(self, key: Any) -> Path:
        folder = cache_folder("golden") if self.folder is None else as_path(self.folder)
        return folder / (digest([self.name, np.__version__, str(torch.__version__), key]) + store.SUFFIX)

    def write(self, key: Any, value: Any) -> None:
        try:
            cap = self.cap or int(float(os.environ.get("NBPKG_CACHE_GIB") or _DEFAULT_GIB) * 2**30)
            store.write(self.path(key), value, self.largest, cap)
        except Exception as error:  # a full disk must not cost the result
            self.warn(error)

    def warn(self, error: Exception) -> None:
        if not self.quiet:
            warnings.warn(f"golden_data_cache leaves this call uncached: {describe(error)}", stacklevel=5)


def golden_data_cache(
    ut_name: PathLike,
    save_path: PathLike | None = None,
    refresh_data: bool = False,
    *,
    max_bytes: int | None = None,
) -> Callable[[F], F]:
    """Keeps a function's or a method's results on disk. Use it as `@golden_data_cache(__file__)`.

    A call is looked up by its code, its arguments, the globals and attributes that it reads, and the state of
    the generators that it draws from. A hit leaves those generators, and any array that the call writes to,
    as the call would have.

    Args:
        ut_name: The test's file, which keeps its entries apart from those of others.
        save_path: The folder for entries. By default, `golden` under `NBPKG_CACHE`.
        refresh_data: Always compute, and store the result anew.
        max_bytes: The folder's cap. By default `NBPKG_CACHE_GIB` gibibytes, or 8.

    Returns:
        The decorator.

    Example:
        >>> @nbpkg.golden_data_cache("test_squares.py", save_path="golden")
        ... def squares(count):
        ...     print("computing")
        ...     return torch.arange(count) ** 2
        >>> squares(4)
        computing
        tensor([0, 1, 4, 9])
        >>> squares(4)
        tensor([0, 1, 4, 9])
    """
    if not isinstance(ut_name, str | os.PathLike):
        raise Error("golden_data_cache takes the test's file. Write @golden_data_cache(__file__).")
    if max_bytes is not None:
        check_count("max_bytes", max_bytes)
    cache = Cache(Path(ut_name).stem, save_path, refresh_data, max_bytes)

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def cached(*args: Any, **kwargs: Any) -> Any:
            return cached_call(cache, function, args, kwargs)

        cached._uncached = function  # type: ignore[attr-defined]
        return cast(F, cached)

    return decorate


def cached_call(
    cache: Cache, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    try:
        call = _Call(function, args, kwargs)
    except (TypeError, RecursionError) as error:
        result = function(*args, **kwargs)
        cache.warn(error)
        return result
    # Which generators a function draws from, and which outside values it writes to, shows only by running it.
    notes = ["changed by", call.code]
    changed = store.read(cache.path(notes)) or set()
    if not cache.refresh and (entry := store.read(cache.path(call.key(changed)))):
        call.redo(entry)
        return entry["result"]
    result = function(*args, **kwargs)
    if newly_changed := call.changed() - changed:
        changed |= newly_changed
        cache.write(notes, changed)
    cache.write(call.key(changed), call.effects(changed) | {"result": result})
    return result


class _Call:
    """A call, as things stand just before it."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = {
            name: sorted(value.items()) if signature.parameters[name].kind is Parameter.VAR_KEYWORD else value
            for name, value in bound.arguments.items()
        }
        owner = given.pop("self", None)  # it counts by the attributes that the code mentions
        survey = Survey()
        self._arguments = survey.digest([given, type(owner).__qualname__])
        self._arrays = list(survey.arrays)
        survey.lenient = True
        self.code = survey.function(function, owner)
        self._survey, self._values = survey, survey.context_digests()
        self._generators = _global_generators() | dict(enumerate(map(_accessors, survey.generators)))
        self._states = self._generator_digests()

    def _generator_digests(self) -> dict[str | int, str]:
        return {name: digest(each.get_state()) for name, each in self._generators.items()}

    def key(self, changed: set[Any]) -> Any:
        """Returns what identifies the call, given the names of the values and generators that it changes.

        A value that the function itself changes, such as a call counter, is no input. A generator is.
        """
        read = {name: value for name, value in self._values.items() if name not in changed}
        drawn = {name: state for name, state in self._states.items() if name in changed}
        return [self.code, self._arguments, read, drawn]

    def changed(self) -> set[Any]:
        """Returns the names of the outside values that the call wrote to, and the generators it drew from."""
        now = self._survey.context_digests()
        written = {name for name, value in self._values.items() if now.get(name) != value}
        drawn = {name for name, state in self._generator_digests().items() if state != self._states[name]}
        return written | drawn

    def effects(self, changed: set[Any]) -> dict[str, Any]:
        """Returns the states of the generators that the call drew from, and the arrays that it wrote to."""
        survey = Survey()
        survey.digest([array for array, _ in self._arrays])
        written = {}
        for index, ((array, before), (_, after)) in enumerate(zip(self._arrays, survey.arrays, strict=True)):
            if before != after:
                written[index] = array
        states = {name: each.get_state() for name, each in self._generators.items() if name in changed}
        return {"states": states, "written": written}

    def redo(self, entry: dict[str, Any]) -> None:
        """Repeats the effects that an entry holds."""
        for name, state in entry["states"].items():
            self._generators[name].set_state(state)
        for index, values in entry["written"].items():
            with torch.no_grad():
                self._arrays[index][0][...] = values


def _accessors(generator: Any) -> _Generator:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _Generator(lambda: bits.state, functools.partial(setattr, bits, "state"))
    if isinstance(generator, random.Random):
        return _Generator(generator.getstate, generator.setstate)
    return _Generator(generator.get_state, generator.set_state)


def _global_generators() -> dict[str | int, _Generator]:
    found: dict[str | int, _Generator] = {
        "python": _Generator(random.getstate, random.setstate),
        "numpy": _Generator(np.random.get_state, np.random.set_state),
        "torch": _Generator(torch.get_rng_state, torch.set_rng_state),
    }
    for kind in ("npu", "cuda"):
        m = getattr(torch, kind, None)
        if m is not None and m.is_initialized():
            found[kind] = _Generator(m.get_rng_state, m.set_rng_state)
    return found
