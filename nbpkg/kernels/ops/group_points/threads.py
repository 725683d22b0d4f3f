"""Running a numba kernel on torch's OpenMP threads.

A pool of numba's own would fight torch's spinning threads for the cores, and would not survive a fork.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numba
import torch
from numba import types
from numba.extending import intrinsic

from nbpkg.kernels.pages import empty_on_huge_pages
from nbpkg.runtime.files import cache_folder

_ARGUMENTS = 8
# Shares taken so far, shares, items, the scratch memory and each share's part of it, the kernel's arguments.
_Task = ctypes.c_int64 * (5 + _ARGUMENTS)


def _find_openmp() -> Any:
    """Returns GNU's entry point, which LLVM's and Intel's runtimes offer too. Without it, one thread works."""
    for library in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        if entry := getattr(ctypes.CDLL(str(library)), "GOMP_parallel", None):
            entry.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            entry.restype = None
            return entry
    return None


_parallel = _find_openmp()
_importing_process = os.getpid()  # a forked child has lost the threads


def run(kernel: Any, arguments: Sequence[int], items: int, worthwhile: int, scratch: int) -> None:
    """Splits `items` evenly over torch's threads, or over `worthwhile` if that is fewer.

    Each thread gets `scratch` bytes of its own.
    """
    team = torch.get_num_threads()
    has_threads = _parallel and os.getpid() == _importing_process
    shares = max(1, min(team, items, worthwhile)) if has_threads else 1
    scratch += -scratch % 64  # whole cache lines
    memory = empty_on_huge_pages([shares * scratch], torch.uint8) if scratch else None
    task = _Task(0, shares, items, 0 if memory is None else memory.data_ptr(), scratch, *arguments)
    if shares > 1:  # always the whole team, since OpenMP restarts threads when its size changes
        _parallel(kernel.address, task, team, 0)
    while task[0] < shares:  # OpenMP may have granted fewer threads
        kernel.ctypes(ctypes.addressof(task))


@intrinsic
def claim(typing_context: Any, task: Any) -> Any:
    """Gives a kernel the start and stop of this thread's items, its scratch memory, and the arguments."""
    arguments = types.UniTuple(types.int64, _ARGUMENTS)
    signature = types.Tuple([types.int64, types.int64, types.int64, arguments])(task)

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        word = given[0].type
        fields = builder.inttoptr(given[0], word.as_pointer())
        _, shares, items, memory, step, *rest = (
            builder.load(builder.gep(fields, [word(n)])) for n in range(5 + _ARGUMENTS)
        )
        mine = builder.atomic_rmw("add", fields, word(1), "monotonic")
        ends = [
            builder.select(builder.icmp_signed("<", n, shares), n, shares)
            for n in (mine, builder.add(mine, word(1)))
        ]
        bounds = [builder.sdiv(builder.mul(items, end), shares) for end in ends]
        own = [
            *bounds,
            builder.add(memory, builder.mul(mine, step)),
            context.make_tuple(builder, arguments, rest),
        ]
        return context.make_tuple(builder, signature.return_type, own)

    return signature, generate


def compile_kernel(kernel: Callable[[Any], None], name: str) -> Any:
    """Compiles on first use, and keeps the machine code in nbpkg's cache."""
    kernel.__qualname__ = name  # each variant gets its own cache index, so processes do not race for one
    with mock.patch.object(numba.config, "CACHE_DIR", numba.config.CACHE_DIR or str(cache_folder("numba"))):
        try:
            return numba.cfunc("void(int64)", cache=True, error_model="numpy")(kernel)
        except (OSError, RuntimeError, EOFError):  # nowhere to write, or a damaged cache
            return numba.cfunc("void(int64)", error_model="numpy")(kernel)
