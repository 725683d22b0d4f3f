"""Autocast as training uses it: around forward and the loss, and never around backward."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from nbpkg.errors import Error
from nbpkg.runtime import devices
from nbpkg.runtime.dtypes import dtype_name


def choose_autocast(wanted: str | torch.dtype | None, device: torch.device) -> torch.dtype | None:
    """Returns the dtype that was asked for, else that of an autocast which is on already."""
    if wanted is None:
        return active_autocast(device)
    if dtype_name(wanted) not in ("bfloat16", "float16"):
        raise Error(f"`autocast` must be 'bfloat16' or 'float16', not {wanted!r}.")
    return devices.choose_dtype(wanted, device)


def active_autocast(device: torch.device) -> torch.dtype | None:
    """Returns the dtype of the autocast that is on for this device at this moment, if one is."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


@contextmanager
def autocasting(device: torch.device, dtype: torch.dtype | None) -> Iterator[None]:
    """Switches autocast on in `dtype`, or with None off, whatever surrounds it."""
    unchanged = dtype == active_autocast(device)
    torch.clear_autocast_cache()  # inside an outer autocast, cast weights would outlive their step
    try:
        with nullcontext() if unchanged else torch.autocast(device.type, dtype, enabled=dtype is not None):
            yield
    finally:
        torch.clear_autocast_cache()
