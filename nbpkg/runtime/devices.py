"""Choose a device, dtype and autocast, and query the device. One code path serves npu, cuda and cpu."""

import logging
import multiprocessing
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from nbpkg.errors import Error, describe, suggest
from nbpkg.runtime.cann import NO_CANN, torch_npu_is_hidden
from nbpkg.runtime.dtypes import dtype_name

# An NPU comes first: importing mx_driving makes `torch.cuda.is_available()` true on one.
KINDS = ("npu", "cuda", "cpu")
FLOAT_TYPES = {
    dtype_name(each): each for each in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
}
CPU = torch.device("cpu")
# Compared by identity, so that a result can say that the CPU was not asked for.
CPU_IN_PLACE_OF_NPU = torch.device("cpu")


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """Returns the device that nbpkg would use. One that is named but absent is an error, never a fallback.

    Args:
        wanted: "npu", "cuda" or "cpu", perhaps with a number, as in "npu:1". By default `NBPKG_DEVICE`, or
            else the first of those three that is present.

    Returns:
        The device. A card always has its number.

    Example:
        >>> nbpkg.choose_device("cpu")
        device(type='cpu')
    """
    if wanted is CPU_IN_PLACE_OF_NPU:
        return wanted
    name = str(wanted or os.environ.get("NBPKG_DEVICE", "")).strip().lower()
    kind, _, index = (name or _best_kind()).partition(":")
    asked = f"device {name!r}" if wanted else f"device {name!r} (from NBPKG_DEVICE)"
    if kind not in KINDS or (index and not index.isdecimal()):
        raise Error(f"There is no {asked}. {suggest(kind, KINDS)}")
    if reason := why_absent(kind):
        raise Error(f"The {asked} cannot be used: {reason}")
    if kind == "cpu":
        return CPU_IN_PLACE_OF_NPU if not name and _has_torch_npu() else CPU
    count = torch.get_device_module(kind).device_count()
    if index and int(index) >= count:
        raise Error(f"The {asked} cannot be used: this machine has {count}, numbered from 0.")
    return torch.device(kind, int(index) if index else torch.get_device_module(kind).current_device())


def _best_kind() -> str:
    kind = next(kind for kind in KINDS if not why_absent(kind))
    if kind != "npu" and _has_torch_npu():
        _warn_once(f"Running on {kind}: {why_absent('npu')}")
    return kind


def _has_torch_npu() -> bool:
    return torch_npu_is_hidden() or find_spec("torch_npu") is not None


@cache
def _warn_once(text: str) -> None:
    logging.getLogger("nbpkg").warning(text)


def why_absent(kind: str) -> str | None:
    """Returns why no device of this kind can be used, or None if one can."""
    if kind == "npu":
        if not hasattr(torch, "npu") and (reason := _load_torch_npu()):
            return reason
        if not torch.get_device_module("npu").is_available():
            return "torch_npu finds no card. Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES."
    if kind == "cuda" and not why_absent("npu"):
        return "this is an Ascend machine, where CUDA calls are only redirected. Ask for 'npu'."
    if kind == "cuda" and not torch.cuda.is_available():
        return f"torch {torch.__version__} finds no CUDA card."
    return None


@cache
def _load_torch_npu() -> str | None:
    if torch_npu_is_hidden():
        return NO_CANN
    if find_spec("torch_npu") is None:
        version = torch.__version__.partition("+")[0]
        return f"torch_npu is not installed. Run: pip install 'torch-npu=={version}.*'"
    try:
        import_module("torch_npu")
    except Exception as error:  # an import runs arbitrary code
        return f"torch_npu does not load ({describe(error)}). Install CANN, and source its set_env.sh."
    return None


def backend(device: torch.device) -> Any:
    """Returns `torch.npu`, `torch.cuda` or `torch.cpu`."""
    return torch.get_device_module(device.type)


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Makes a card the current one of its kind."""
    return nullcontext() if device.type == "cpu" else backend(device).device(device.index)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        backend(device).synchronize(device)


def release_memory(device: torch.device) -> None:
    if device.type != "cpu":
        backend(device).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    signs = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)


def device_name(device: torch.device) -> str:
    if device.type != "cpu":
        return str(backend(device).get_device_name(device.index))  # torch_npu names the argument differently
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return models[0] if models else platform.machine()


def choose_dtype(dtype: str | torch.dtype, device: torch.device = CPU) -> torch.dtype:
    """Returns a floating type, provided that the device really computes in it."""
    name = dtype_name(dtype)
    if name not in FLOAT_TYPES:
        raise Error(f"{str(dtype)!r} is not a floating type. {suggest(name, FLOAT_TYPES)}")
    if reason := why_unsupported(FLOAT_TYPES[name], device):
        raise Error(reason)
    return FLOAT_TYPES[name]


def choose_autocast(wanted: str | torch.dtype | None, device: torch.device) -> torch.dtype | None:
    """Returns the requested autocast dtype, or else that of the autocast which is already enabled."""
    if wanted is None:
        return active_autocast(device)
    if dtype_name(wanted) not in ("bfloat16", "float16"):
        raise Error(f"`autocast` must be 'bfloat16' or 'float16', not {wanted!r}.")
    return choose_dtype(wanted, device)


def active_autocast(device: torch.device) -> torch.dtype | None:
    """Returns the dtype of the autocast that is enabled for this device, if any."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def autocasting(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Enables autocast in `dtype`, or disables it for None, regardless of any outer autocast."""
    unchanged = dtype == active_autocast(device)
    torch.clear_autocast_cache()  # inside an outer autocast, cast weights would outlive their step
    try:
        with nullcontext() if unchanged else torch.autocast(device.type, dtype, enabled=dtype is not None):
            yield
    finally:
        torch.clear_autocast_cache()


def why_unsupported(dtype: torch.dtype, device: torch.device) -> str | None:
    if dtype == torch.float64 and device.type == "npu":
        return "An NPU has no float64: it would silently compute in float32."
    if dtype == torch.bfloat16 and device.type != "cpu" and not backend(device).is_bf16_supported():
        return f"{device_name(device)} has no bfloat16."
    return None


def free_bytes(device: torch.device) -> int:
    """Returns the memory that can still be allocated, within a container's limit if there is one."""
    if device.type != "cpu":
        card = backend(device)
        cached = card.memory_reserved(device) - card.memory_allocated(device)
        return int(card.mem_get_info(device.index)[0] + cached)
    free = psutil.virtual_memory().available
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", file).read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
    return int(free)


def original_profiler_activities() -> AbstractContextManager[Any]:
    """Temporarily undoes `transfer_to_npu`'s patch of `ProfilerActivity`, whose values torch's profiler rejects."""
    activities: Any = torch.autograd.ProfilerActivity
    return mock.patch.multiple(activities, **activities.__members__)


@contextmanager
def npu_profiler(folder: str) -> Iterator[None]:
    """Writes a kernel_details.csv under `folder` on exit. Shapes and core types need level 1."""
    profiler = import_module("torch_npu.profiler")
    start_method = multiprocessing.get_start_method(allow_none=True)  # its analysis forces "fork"
    try:
        with profiler.profile(
            activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
            record_shapes=True,
            on_trace_ready=profiler.tensorboard_trace_handler(folder),
            experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
        ):
            yield
    finally:
        multiprocessing.set_start_method(start_method, force=True)
