"""`nbpkg.golden_data_cache`."""

import functools
import os
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch

from nbpkg.errors import Error, check_count, describe
from nbpkg.kernels.golden import store
from nbpkg.kernels.golden.call import Call
from nbpkg.kernels.golden.keys import digest, own_code
from nbpkg.kernels.golden.libraries import versions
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
        return folder / (digest([self.name, versions(), own_code(), key]) + store.SUFFIX)

    def write(self, key: Any, value: Any) -> None:
        try:
            cap = self.cap or int(float(os.environ.get("NBPKG_CACHE_GIB") or _DEFAULT_GIB) * 2**30)
            store.write(self.path(key), value, self.largest, cap)
        except Exception as error:  # a full disk must not cost the result
            self.warn(error)

    def warn(self, error: Exception) -> None:
        if not self.quiet:
            warnings.warn(f"golden_data_cache leaves this call uncached: {describe(error)}", stacklevel=4)


def golden_data_cache(
    ut_name: PathLike,
    save_path: PathLike | None = None,
    refresh_data: bool = False,
    *,
    max_bytes: int | None = None,
) -> Callable[[F], F]:
    """Keeps a function's or a method's results on disk. Use it as `@golden_data_cache(__file__)`.

    A call is looked up by its code, its arguments, all that the code can reach, and the state of the generators
    that it draws from. A hit leaves those generators, and any array that the call writes to, as the call would
    have. A call that reads what no key can hold, such as a file or a clock, or that changes anything else, runs
    uncached, with a warning that names the cause.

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

        return cast(F, cached)

    return decorate


def cached_call(
    cache: Cache, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    try:
        call = Call(function, args, kwargs)
        generators = _global_generators() | dict(enumerate(map(_accessors, call.generators)))
        before = _states(generators)
    except Exception as error:  # whatever is wrong with the call itself, the function says best
        result = function(*args, **kwargs)
        cache.warn(error)
        return result

    def key(drawn: set[Any]) -> Any:
        return [call.key, {name: state for name, state in before.items() if name in drawn}]

    # Which global generators a function draws from shows only by running it. The others always count.
    notes = ["drawn by", call.name]
    drawn = (store.read(cache.path(notes)) or set()) | call.handled | set(range(len(call.generators)))
    if not cache.refresh and (entry := store.read(cache.path(key(drawn)))):
        for name, state in entry["states"].items():
            generators[name].set_state(state)
        call.write(entry["written"])
        return entry["result"]
    result = call.run()
    try:
        written = call.written()
    except Exception as error:
        cache.warn(error)
        return result
    if moved := {name for name, state in _states(generators).items() if state != before[name]} - drawn:
        drawn |= moved
        cache.write(notes, {name for name in drawn if isinstance(name, str)})
    states = {name: each.get_state() for name, each in generators.items() if name in drawn}
    cache.write(key(drawn), {"states": states, "written": written, "result": result})
    return result


def _states(generators: dict[str | int, _Generator]) -> dict[str | int, str]:
    return {name: digest(each.get_state()) for name, each in generators.items()}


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
