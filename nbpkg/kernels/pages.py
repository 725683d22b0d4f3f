"""Allocates large CPU tensors on huge pages, which makes their first write faster."""

import ctypes
import mmap
from collections.abc import Sequence

import torch

_HUGE_PAGE = 2 * 2**20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_madvise = ctypes.CDLL(None).madvise if _ADVICE else None


def empty_on_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Returns an empty tensor whose page faults map 2 MiB, not 4 KiB. A fault costs more than filling a page."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if _madvise and tensor.nbytes >= 2 * _HUGE_PAGE:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise(
            ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped), _ADVICE
        )
    return tensor
