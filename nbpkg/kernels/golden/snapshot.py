"""Everything that a call can read, captured before it for the cache key and after it to find side effects."""

import inspect
import random
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from nbpkg.kernels.golden.keys import Hasher, UncacheableError, digest, hash_elements
from nbpkg.runtime import private
from nbpkg.runtime.rng import get_state
from nbpkg.runtime.tf32 import allowed_formats

# Attributes that lead to other variables, to memory beyond an array's elements, or to a file.
_UNTRACKED = {"__globals__", "__subclasses__", "f_back", "f_globals", "spawn", "tofile"}
_UNTRACKED |= {"_base", "as_strided", "ctypes", "data_ptr", "storage", "storage_offset", "untyped_storage"}
_UNTRACKED |= {"__annotations__", "__dataclass_fields__", "__doc__"}  # which the hash leaves out
_GLOBAL_RNGS = {
    "random": random.random.__self__,  # type: ignore[attr-defined]
    "numpy": np.random.rand.__self__,  # type: ignore[attr-defined]
    "torch": torch.default_generator,
}
_MODULE_HOOKS = [
    each
    for name, each in vars(torch.nn.modules.module).items()
    if "global" in name and isinstance(each, dict)
]


class Snapshot(Hasher):
    """The state that a call can read. Raises UncacheableError if no key can capture it.

    Attributes:
        key: The hash of all of it, except the RNG states.
        arrays: The arrays and tensors that it can reach.
        rngs: The global RNGs by library or device type, and the others that it can reach by number.
        rng_states: The hash of each one's state.
    """

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.settings = global_settings()
        self.arrays: list[Any] = []
        self.rngs: dict[str, Any] = dict(_GLOBAL_RNGS)
        for device in ("npu", "cuda"):
            if (m := getattr(torch, device, None)) and m.is_initialized():
                self.rngs[device] = SimpleNamespace(get_state=m.get_rng_state, set_state=m.set_rng_state)
        arguments = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs).arguments
        self.structure = self.run([function, self.hash_named(arguments)])
        has_base = any(isinstance(array, np.ndarray) and array.base is not None for array in self.arrays)
        if untracked := self.attributes & (_UNTRACKED | {"base"} if has_base else _UNTRACKED):
            raise UncacheableError(f"it uses `{min(untracked)}`")
        if self._strings & {"now", "today"}:  # as in np.array("now", "datetime64")
            raise UncacheableError("it may read the clock")
        has_graph = any(getattr(array, "grad_fn", None) for array in self.arrays)
        if has_graph and self.attributes & {"backward", "grad", "grad_fn"}:
            raise UncacheableError("it uses the autograd graph of a tensor")
        self.elements = list(map(hash_elements, self.arrays))
        numbers: dict[int, int] = {}
        aliases = [numbers.setdefault(id(each), len(numbers)) for each in self.mutables]
        self.key = digest([self.structure, self.elements, self.settings, aliases, _overlaps(self.arrays)])
        self.rng_states = {name: digest(get_state(rng)) for name, rng in self.rngs.items()}

    def describe_elements(self, array: Any) -> str:
        """Describes all but the elements, which a call may overwrite and still be cached."""
        if isinstance(array, np.generic):
            return hash_elements(array)
        self.arrays.append(array)
        about = [len(self.arrays), type(array), str(getattr(array, "device", "")), _strides(array)]
        if isinstance(array, torch.Tensor):
            about += [array.grad if array.is_leaf else None, array._backward_hooks]
        else:
            about.append(array.flags.writeable)
        return self.hash_all([*about, getattr(array, "__dict__", None)])

    def describe_rng(self, rng: Any) -> str:
        """Describes all but the state, which a call may advance and still be cached."""
        name = next((name for name, each in self.rngs.items() if each is rng), str(len(self.rngs)))
        self.rngs[name] = rng
        own = {key: each for key, each in getattr(rng, "__dict__", {}).items() if key != "gauss_next"}
        return self.hash_all([name, type(rng), own])

    def named_rngs(self) -> set[str]:
        """Returns the RNGs that the code may seed or inspect, which need not show as a change of state."""
        names = [name for name in self.library_names if re.search(r"seed|state$|fork_rng", name)]
        found = {name.partition(".")[0].lstrip("_") for name in names}
        found |= {"npu", "cuda"} if "torch" in found else set()
        return {name for name in self.rngs if name in found or name.isdecimal()}

    def written_by(self, after: "Snapshot") -> dict[int, Any]:
        """Returns the arrays that the call wrote to. Raises if it had a side effect that a hit cannot repeat."""
        if changed := [name for name, value in self.settings.items() if value != after.settings[name]]:
            raise UncacheableError(f"it changes the {changed[0]}")
        if self.rngs.keys() != after.rngs.keys():
            raise UncacheableError("it initializes a device or adds an RNG")
        if self.structure != after.structure or list(map(id, self.arrays)) != list(map(id, after.arrays)):
            names = (
                f"`{name}`" for name, value in self.variables.items() if after.variables.get(name) != value
            )
            raise UncacheableError(f"it changes {next(names, 'a variable')}, which a hit could not repeat")
        return {
            index: array.detach() if isinstance(array, torch.Tensor) else np.asarray(array)
            for index, array in enumerate(self.arrays)
            if self.elements[index] != after.elements[index]
        }

    @contextmanager
    def watch(self) -> Iterator[list[str]]:
        """Yields a list that gains a reason not to cache if the block opens a file or makes an unseeded RNG."""
        reasons: list[str] = []
        outer: Any = sys.getprofile()

        def hook(frame: FrameType, event: str, called: Any) -> None:
            if event == "c_call" and called is open:
                reasons.append("it opens a file")
            elif event == "c_call" and called.__name__ in ("urandom", "seed"):
                is_python = frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None
                if called.__name__ == "urandom" or is_python or isinstance(called.__self__, torch.Generator):
                    reasons.append("it makes an RNG with no seed")
            if outer:  # a cached function that calls this one
                outer(frame, event, called)

        # The hook slows Python down, so it is set only for code that could do either without naming it.
        if not any(
            re.search("random|scipy|Generator|getattr|attrgetter", name) for name in self.library_names
        ):
            yield reasons
        elif outer is not None and getattr(outer, "__code__", None) is not hook.__code__:
            yield ["its use of RNGs and files cannot be checked under a profiler"]
        else:
            sys.setprofile(hook)
            try:
                yield reasons
            finally:
                sys.setprofile(outer)


def global_settings() -> dict[str, Any]:
    """Returns the settings that change torch's and NumPy's results. Raises UncacheableError under a mode."""
    if private.is_traced() or torch.overrides.has_torch_function((torch.empty(0),)):
        raise UncacheableError("a torch mode or transform is active")
    devices = [each for each in ("cpu", "cuda", "npu") if hasattr(torch, each)]
    initialized = [each for each in devices[1:] if getattr(torch, each).is_initialized()]
    cudnn = torch.backends.cudnn
    return {
        "default dtype": torch.get_default_dtype(),
        "grad mode": [torch.is_grad_enabled(), torch.is_inference_mode_enabled()],
        "autocast": [
            (each, torch.get_autocast_dtype(each)) for each in devices if torch.is_autocast_enabled(each)
        ],
        "matmul precision": torch.get_float32_matmul_precision(),
        "choice of algorithms": [torch.are_deterministic_algorithms_enabled(), torch.backends.mkldnn.enabled],
        "cuDNN settings": [cudnn.enabled, cudnn.deterministic, cudnn.benchmark],
        "TF32 settings": [allowed_formats(torch.device(each)) for each in initialized],
        "number of threads": torch.get_num_threads(),
        "flushing of denormals": sys.float_info.min / 2 == 0,
        "NumPy error handling": np.geterr(),
        "global module hooks": [list(each.values()) for each in _MODULE_HOOKS],
        "print options": repr([np.get_printoptions(), private.print_options()]),
    }


def _strides(array: Any) -> list[int]:
    """Returns an array's strides in bytes."""
    if isinstance(array, torch.Tensor):
        return [stride * array.itemsize for stride in array.stride()]
    return list(array.strides)


def _overlaps(arrays: list[Any]) -> list[tuple[int, int, int]]:
    """Returns which arrays share memory, and at what offset, since a write to one then shows in the other."""
    spans = []
    for index, array in enumerate(arrays):
        if 0 not in array.shape:
            start = array.data_ptr() if isinstance(array, torch.Tensor) else array.ctypes.data
            steps = [stride * (size - 1) for stride, size in zip(_strides(array), array.shape, strict=True)]
            low = start + sum(step for step in steps if step < 0)
            spans.append((low, low + sum(map(abs, steps)) + array.itemsize, index))
    found, end, first, origin = [], 0, 0, 0
    for low, high, index in sorted(spans):
        if low < end:
            found.append((first, index, low - origin))
        else:
            first, origin = index, low
        end = max(end, high)
    return sorted(found)
