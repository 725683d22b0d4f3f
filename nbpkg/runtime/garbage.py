"""Control over Python's garbage collector, and over the C heap."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


@contextmanager
def collection_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class HeapTrimmer:
    """Returns freed memory to the system whenever the process has grown.

    Among many tensors of a few MiB, glibc would otherwise keep ten times what is in use, in fragments.
    """

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
        self._process = psutil.Process()
        self._resident = self._process.memory_info().rss

    def check(self) -> None:
        if self._trim and self._process.memory_info().rss > self._resident + 16 * 2**20:
            self._trim(0)
            self._resident = self._process.memory_info().rss
