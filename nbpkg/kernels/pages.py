"""Allocates large CPU tensors on huge pages, which makes their first write faster, and reuses them in a sweep."""

import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np
import torch

_HUGE_PAGE = 2 * 2**20
_LARGE = 2**25  # bytes. Smaller tensors have their own mappings, so that none of them occupies the largest
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_madvise = ctypes.CDLL(None).madvise if _ADVICE else None
_kept: ContextVar[tuple[list[mmap.mmap], ...]] = ContextVar("kept")


def empty_on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns an empty tensor whose page faults map 2 MiB, not 4 KiB. A fault costs more than filling a page."""
    if _kept.get(None) and math.prod(shape) * dtype.itemsize >= _HUGE_PAGE:
        return empty_on_kept_pages(shape, dtype)
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if _madvise and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(
            ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped), _ADVICE
        )
    return tensor


@contextmanager
def reusing_pages() -> Iterator[None]:
    """Makes `empty_on_huge_pages` keep the memory of a large tensor that is freed, and use it for the next."""
    token = _kept.set(([], []) if _ADVICE else ())
    try:
        yield
    finally:
        _kept.reset(token)


def empty_on_kept_pages(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    mapping = _unused_mapping(_kept.get()[size > _LARGE], size + -size % _HUGE_PAGE)
    storage = torch.from_numpy(np.frombuffer(mapping, np.uint8, size)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).resize_(shape)


def _unused_mapping(kept: list[mmap.mmap], size: int) -> mmap.mmap:
    for mapping in kept:
        with suppress(BufferError):  # a tensor still uses it
            mapping.resize(max(size, len(mapping)))
            return mapping
    kept.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
    with suppress(OSError):  # the system has no huge pages
        kept[-1].madvise(mmap.MADV_HUGEPAGE)
    return kept[-1]
