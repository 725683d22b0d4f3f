"""One call of a cached function: its key, and what running it changed."""

import inspect
import random
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from nbpkg.kernels.golden.keys import Survey, contents, digest
from nbpkg.kernels.golden.libraries import Unkeyable
from nbpkg.runtime import private

# Attributes that lead to other variables, to other memory than an array's elements, or to a file.
_ESCAPES = {"__globals__", "__subclasses__", "f_back", "f_globals", "spawn", "tofile"}
_ESCAPES |= {"_base", "as_strided", "ctypes", "data_ptr", "storage", "untyped_storage"}
_LAYOUT = re.compile(r"strides?|storage_offset|.*contiguous.*|flags|flatten|ravel|reshape|view")
_HANDLES_STATE = re.compile(r"seed|state$|fork_rng")
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]


class _Reach(Survey):
    """A survey that lists arrays and generators, in place of digesting what they hold."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        super().__init__()
        self.arrays: list[Any] = []
        self.generators: list[Any] = []
        self.structure = self.whole([function, self._named(arguments)])
        if escapes := self.attributes & _ESCAPES:
            raise Unkeyable(f"it uses `{min(escapes)}`")
        has_history = any(getattr(array, "grad_fn", None) for array in self.arrays)
        if has_history and self.attributes & {"backward", "grad", "grad_fn"}:
            raise Unkeyable("it uses the autograd history of a tensor")

    def _elements(self, array: Any) -> str:
        if isinstance(array, np.generic):
            return contents(array)
        self.arrays.append(array)
        place = len(self.arrays)
        gradient = array.grad if isinstance(array, torch.Tensor) and array.is_leaf else None
        device = str(getattr(array, "device", ""))
        return self._all([place, type(array), device, gradient, getattr(array, "__dict__", None)])

    def _generator(self, generator: Any) -> str:
        if any(generator is each for each in _GLOBAL_GENERATORS):
            return self.digest(type(generator))
        self.generators.append(generator)
        own = {
            name: each for name, each in getattr(generator, "__dict__", {}).items() if name != "gauss_next"
        }
        return self._all([len(self.generators), type(generator), own])


class Call:
    """A call, as things stand just before it.

    Attributes:
        name: The function's name.
        key: All that the result depends on, but for the states of generators.
        generators: The generators that it can reach, other than the global ones.
        handled: The global generators that it may seed, or whose state it may read without drawing.
    """

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if private.is_traced() or torch.overrides.has_torch_function((torch.empty(0),)):
            raise Unkeyable("a mode or a transform of torch's is on")
        self._function, self._args, self._kwargs = function, args, kwargs
        self._arguments = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs).arguments
        self._reach = reach = _Reach(function, self._arguments)
        self._contents = list(map(contents, reach.arrays))
        self._settings = _settings()
        words = reach.attributes | {name.rpartition(".")[2] for name in reach.used}
        layouts = list(map(_strides, reach.arrays)) if any(map(_LAYOUT.fullmatch, words)) else None
        self.name = getattr(function, "__qualname__", "")
        self.key = digest([reach.structure, self._contents, self._settings, layouts, _overlaps(reach.arrays)])
        self.generators = reach.generators
        libraries = {name.partition(".")[0] for name in reach.used if _HANDLES_STATE.search(name)}
        self.handled: set[Any] = {"python" if name.endswith("random") else name for name in libraries}
        if "torch" in self.handled:
            self.handled |= {"npu", "cuda"}
        self._problem = ""

    def run(self) -> Any:
        """Calls the function, and watches for a generator that the operating system seeds."""
        may_seed = any(re.search("random|scipy|Generator", name) for name in self._reach.used)
        if not may_seed:
            return self._function(*self._args, **self._kwargs)
        outer: Any = sys.getprofile()
        if outer is not None and not isinstance(getattr(outer, "__self__", None), Call):
            self._problem = "it may seed a generator, which cannot be watched under a profiler"
            return self._function(*self._args, **self._kwargs)
        sys.setprofile(self._watch)
        try:
            return self._function(*self._args, **self._kwargs)
        finally:
            sys.setprofile(outer)
            if outer is not None and self._problem:  # a cached function within another
                outer.__self__._problem = self._problem

    def _watch(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "c_call" and called.__name__ in ("urandom", "seed"):
            is_torch = isinstance(called.__self__, torch.Generator)
            is_python = frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None
            if called.__name__ == "urandom" or is_torch or is_python:
                self._problem = "it makes a generator with no seed"

    def written(self) -> dict[int, Any]:
        """Returns the arrays that the run wrote to, and raises if it did what a hit could not repeat."""
        if self._problem:
            raise Unkeyable(self._problem)
        if changed := [name for name, value in _settings().items() if value != self._settings[name]]:
            raise Unkeyable(f"it changes the {changed[0]}")
        before, after = self._reach, _Reach(self._function, self._arguments)
        same_arrays = list(map(id, before.arrays)) == list(map(id, after.arrays))
        if after.structure != before.structure or not same_arrays:
            names = (name for name, value in before.variables.items() if after.variables.get(name) != value)
            name = next(names, None)
            what = f"`{name}`" if name else "a variable or an attribute"
            raise Unkeyable(f"it changes {what}, which a hit could not repeat")
        pairs = enumerate(zip(before.arrays, self._contents, strict=True))
        return {place: _plain(array) for place, (array, earlier) in pairs if contents(array) != earlier}

    def write(self, written: dict[int, Any]) -> None:
        """Repeats an earlier run's writes."""
        with torch.no_grad():
            for place, values in written.items():
                self._reach.arrays[place][...] = values


def _plain(array: Any) -> Any:
    return array.detach() if isinstance(array, torch.Tensor) else np.asarray(array)


def _settings() -> dict[str, Any]:
    """Returns the global settings that change what torch and NumPy give."""
    kinds = [kind for kind in ("cpu", "cuda", "npu") if hasattr(torch, kind)]
    return {
        "default dtype": torch.get_default_dtype(),
        "grad mode": [torch.is_grad_enabled(), torch.is_inference_mode_enabled()],
        "autocast": [torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)],
        "precision of products": torch.get_float32_matmul_precision(),
        "choice of algorithms": [torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled],
        "number of threads": torch.get_num_threads(),
        "flushing of denormals": sys.float_info.min / 2 == 0,
        "handling of NumPy's errors": np.geterr(),
        "print options": repr(np.get_printoptions()),
    }


def _strides(array: Any) -> list[int]:
    """Returns an array's strides in bytes."""
    if isinstance(array, torch.Tensor):
        return [stride * array.itemsize for stride in array.stride()]
    return list(array.strides)


def _overlaps(arrays: list[Any]) -> list[Any]:
    """Returns how arrays lie in each other's memory, where a write to one may show in another."""
    spans = []
    for place, array in enumerate(arrays):
        if 0 not in array.shape:
            start = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
            steps = [stride * (size - 1) for stride, size in zip(_strides(array), array.shape, strict=True)]
            low = start + sum(step for step in steps if step < 0)
            spans.append((low, low + sum(map(abs, steps)) + array.itemsize, place))
    found, end, first, origin = [], 0, 0, 0
    for low, high, place in sorted(spans):
        if low < end:
            found.append([first, place, low - origin, _strides(arrays[first]), _strides(arrays[place])])
        else:
            first, origin = place, low
        end = max(end, high)
    return sorted(found)
