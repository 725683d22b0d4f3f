"""`nbpkg.golden_data_cache`, and the cache of the built-in operators' references."""

import functools
import json
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch

from nbpkg.errors import Error, check_count, describe
from nbpkg.kernels.golden.dependencies import versions
from nbpkg.kernels.golden.keys import UncacheableError, digest
from nbpkg.kernels.golden.snapshot import Snapshot, global_settings
from nbpkg.runtime.files import PathLike, as_path, cache_folder
from nbpkg.runtime.rng import get_state, set_state
from nbpkg.runtime.tensor_store import DiskCache, raw_bytes

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
_SUFFIX = ".golden"
_MAX_REFERENCE_BYTES = 64 * 2**20  # reading a larger one takes about as long as computing it
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list, "set": set, "frozenset": frozenset, "dict": dict}


def golden_data_cache(
    ut_name: PathLike,
    save_path: PathLike | None = None,
    refresh_data: bool = False,
    *,
    max_bytes: int | None = None,
) -> Callable[[F], F]:
    """Caches a function's or a method's results on disk. Use it as `@golden_data_cache(__file__)`.

    The key is the code, the arguments, every value that the code can reach, and the state of the RNGs that it
    uses. A hit leaves those RNGs, and any array that the call writes to, as the call would have. A call that
    reads a file, a clock or the like, or has any other side effect, runs uncached with a warning that says why.

    It is enough that the code can reach such a thing. They include `globals()`, `eval`, `torch.ops`, `logging`, a lock,
    a generator, an `lru_cache`, an RNG with no seed, the import of a module that is not loaded yet, an active torch
    mode, and a result that only pickle could store. A counter that the call never reads, as in `calls.append(x)`, is
    ignored. A hit prints nothing, and returns a copy.

    Args:
        ut_name: The test's file, which separates its entries from those of other files.
        save_path: The folder for entries. By default, `golden` under `NBPKG_CACHE`.
        refresh_data: Always compute, and overwrite the stored result.
        max_bytes: The folder's size limit. By default `NBPKG_CACHE_GIB` gibibytes, or 8.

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

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def cached(*args: Any, **kwargs: Any) -> Any:
            folder = cache_folder("golden") if save_path is None else as_path(save_path)
            cache = DiskCache(folder, _SUFFIX, max_bytes)
            return _call(cache, Path(ut_name).stem, refresh_data, function, args, kwargs)

        return cast(F, cached)

    return decorate


def cached_reference(key: Any, compute: Callable[[], T]) -> T:
    """Returns `compute()`, which must depend only on `key`, nbpkg's own code and torch's settings."""
    cache = DiskCache(cache_folder("golden"), _SUFFIX)
    try:
        full_key = digest(["reference", key, global_settings()])
    except (Error, RuntimeError):  # under a torch mode, or with TF32 settings that torch cannot report
        return compute()
    if (result := _read(cache, full_key)) is None:
        result = compute()
        with suppress(Error):  # a full disk only costs time
            _write(cache, full_key, result, _MAX_REFERENCE_BYTES)
    return result


def _call(
    cache: DiskCache, name: str, refresh: bool, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    try:
        before = Snapshot(function, args, kwargs)
    except Exception as error:  # hashing runs user code. With wrong arguments, the call itself raises
        result = function(*args, **kwargs)
        _warn(describe(error))
        return result

    def key(rngs: set[str]) -> str:
        return digest([name, before.key, {each: before.rng_states.get(each) for each in sorted(rngs)}])

    # Only a run shows which global RNGs a function uses, so their names are cached too.
    rngs_key = digest([name, "RNGs of", getattr(function, "__qualname__", "")])
    rngs = (_read(cache, rngs_key) or set()) | before.named_rngs()
    if not refresh and (entry := _read(cache, key(rngs))):
        for each, state in entry["rng_states"].items():
            set_state(before.rngs[each], state)
        with torch.no_grad():
            for index, values in entry["written"].items():
                before.arrays[index][...] = values
        return entry["result"]

    with before.watch() as reasons:
        result = function(*args, **kwargs)
    if reasons:
        _warn(reasons[0])
        return result
    try:
        after = Snapshot(function, args, kwargs)
        written = before.written_by(after)
        advanced = {each for each, state in after.rng_states.items() if state != before.rng_states[each]}
        if advanced - rngs:
            rngs |= advanced
            _write(cache, rngs_key, rngs)
        states = {each: get_state(before.rngs[each]) for each in advanced}
        _write(cache, key(rngs), {"rng_states": states, "written": written, "result": result})
    except Exception as error:  # hashing runs user code, and the result must not be lost
        _warn(describe(error))
    return result


def _warn(reason: str) -> None:
    warnings.warn(f"golden_data_cache leaves this call uncached: {reason}", stacklevel=4)


def _read(cache: DiskCache, key: str) -> Any:
    """Returns the stored value, or None on a miss."""
    if entry := cache.read(f"{versions()} {key}"):
        with suppress(RuntimeError, AssertionError):  # a tensor's device is missing or out of memory
            return _decode(json.loads(entry[0]), entry[1])
    return None


def _write(cache: DiskCache, key: str, value: Any, max_bytes: float = float("inf")) -> None:
    blobs: list[np.ndarray] = []
    text = json.dumps(_encode(value, blobs))
    if sum(map(len, blobs)) <= max_bytes:
        cache.write(f"{versions()} {key}", text, blobs)


def _encode(value: Any, blobs: list[np.ndarray]) -> Any:
    """Returns a value as JSON data, and appends the bytes of each array in it to `blobs`. Nothing is pickled."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in _CONTAINERS.values():
        return [kind.__name__, [_encode(item, blobs) for item in (value.items() if kind is dict else value)]]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is bytes:
        array, node = np.frombuffer(value, np.uint8), ["bytes"]
    elif (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
        array = np.asarray(value)
        node = ["array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape]
    elif kind is torch.Tensor and value.layout == torch.strided and value.grad_fn is None:
        dtype = str(value.dtype).removeprefix("torch.")
        array, node = value, ["tensor", dtype, value.shape, str(value.device), value.requires_grad]
    else:
        raise UncacheableError(f"this {kind.__name__} cannot be stored without pickling")
    blobs.append(raw_bytes(array))
    return [*node, len(blobs) - 1]


def _decode(node: Any, blobs: list[np.ndarray]) -> Any:
    match node:
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", index]:
            return blobs[index].tobytes()
        case ["array" | "scalar" as kind, dtype, shape, index]:
            array = blobs[index].view(dtype).reshape(shape)
            return array if kind == "array" else array[()]
        case ["tensor", name, shape, device, requires_grad, index]:
            dtype, data = getattr(torch, name), torch.from_numpy(blobs[index])
            tensor = data.view(dtype).view(shape) if len(data) else torch.empty(shape, dtype=dtype)
            return tensor.to(device).requires_grad_(requires_grad)
        case [kind, items]:
            return _CONTAINERS[kind](_decode(item, blobs) for item in items)
    return node
