"""Run a numba kernel on torch's OpenMP threads.

A pool of numba's own would fight torch's spinning threads for the cores, and would not survive a fork.
"""

import ctypes
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.extending import intrinsic

from nbpkg.kernels.pages import empty_on_huge_pages
from nbpkg.runtime.files import cache_folder

_ARGUMENTS = 9
_LINE = 64  # bytes of a cache line, which threads should not share
# A task holds: whether a thread aborted, the addresses of omp_get_thread_num and omp_get_num_threads (0 if one
# thread works), chunks, items, the scratch memory and each chunk's part of it, and the kernel's arguments.
_FIELDS = 7 + _ARGUMENTS
_Task = ctypes.c_int64 * _FIELDS
# numba's cache notices changes only to a kernel's own file, but these two write its code as well.
_REVISION = zlib.crc32(Path(__file__).read_bytes() + Path(__file__).with_name("simd.py").read_bytes())


def _find_openmp() -> tuple[Any, list[Any]]:
    """Returns GNU's entry point, which LLVM's and Intel's runtimes offer too, and the addresses that a task needs.

    Without it, one thread works.
    """
    for path in Path(torch.__file__).parent.glob("lib/libtorch_cpu.*"):
        library = ctypes.CDLL(str(path))
        if entry := getattr(library, "GOMP_parallel", None):
            entry.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            entry.restype = None
            functions = (library.omp_get_thread_num, library.omp_get_num_threads)
            return entry, [ctypes.cast(each, ctypes.c_void_p).value for each in functions]
    return None, []


_parallel, _omp_functions = _find_openmp()
_importing_process = os.getpid()  # a forked child has lost the threads


def max_threads() -> int:
    return torch.get_num_threads() if _parallel and os.getpid() == _importing_process else 1


class Job(NamedTuple):
    """A kernel whose items are split evenly over some of torch's threads.

    Thread n takes chunk n, as in torch's own operators, so that the next of those finds its part in its own cache.
    """

    kernel: Any
    items: int
    workers: int
    scratch: int = 0  # bytes that each thread gets for itself

    def run(self, arguments: Sequence[int]) -> bool:
        """Returns whether the work was done, with no thread aborting."""
        chunks = min(self.workers, self.items)
        scratch = self.scratch + -self.scratch % _LINE
        memory = empty_on_huge_pages([chunks * scratch], torch.uint8) if scratch else None
        work = (chunks, self.items, 0 if memory is None else memory.data_ptr(), scratch, *arguments)
        if chunks > 1:  # always the whole team, since OpenMP restarts threads when its size changes
            task = _Task(0, *_omp_functions, *work)
            _parallel(self.kernel.address, task, torch.get_num_threads(), 0)
        else:
            task = _Task(0, 0, 0, *work)
            self.kernel.ctypes(ctypes.addressof(task))
        return not task[0]


@intrinsic
def abort(typing_context: Any, task: Any) -> Any:
    """Tells `Job.run` that this thread did not finish its items."""

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        word = given[0].type
        return builder.atomic_rmw("or", builder.inttoptr(given[0], word.as_pointer()), word(1), "monotonic")

    return types.int64(task), generate


def _call_or(builder: Any, address: Any, otherwise: int) -> Any:
    """Calls the C function `int f(void)` at an address, or returns `otherwise` if that is null."""
    word = address.type
    answer = cgutils.alloca_once_value(builder, word(otherwise))
    with builder.if_then(builder.icmp_unsigned("!=", address, word(0))):
        function = builder.inttoptr(address, ir.FunctionType(ir.IntType(32), []).as_pointer())
        builder.store(builder.sext(builder.call(function, []), word), answer)
    return builder.load(answer)


def _minimum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.icmp_signed("<", first, second), first, second)


@intrinsic
def claim(typing_context: Any, task: Any) -> Any:
    """Returns the start and stop of this thread's items, its scratch memory, and the arguments.

    The whole team runs the kernel. A thread that gets no items has no scratch memory either.
    """
    arguments = types.UniTuple(types.int64, _ARGUMENTS)
    signature = types.Tuple([types.int64, types.int64, types.int64, arguments])(task)

    def generate(context: Any, builder: Any, _: Any, given: Any) -> Any:
        word = given[0].type
        fields = builder.inttoptr(given[0], word.as_pointer())
        thread_number, thread_count, chunks, items, memory, step, *rest = (
            builder.load(builder.gep(fields, [word(n)])) for n in range(1, _FIELDS)
        )
        thread = _call_or(builder, thread_number, 0)
        granted = _call_or(builder, thread_count, 1)  # OpenMP may have granted fewer threads
        chunks = _minimum(builder, chunks, granted)
        ends = [_minimum(builder, n, chunks) for n in (thread, builder.add(thread, word(1)))]
        bounds = [builder.sdiv(builder.mul(items, end), chunks) for end in ends]
        own = [
            *bounds,
            builder.add(memory, builder.mul(thread, step)),
            context.make_tuple(builder, arguments, rest),
        ]
        return context.make_tuple(builder, signature.return_type, own)

    return signature, generate


def compile_kernel(kernel: Callable[[Any], None], name: str) -> Any:
    """Compiles on first use, and caches the machine code."""
    # Each variant gets its own cache index, so processes do not race for one.
    kernel.__qualname__ = f"{name}_{_REVISION:08x}"
    configured = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = configured or str(cache_folder("numba"))
    try:
        folder, files = Path(FunctionCache(kernel).cache_path), f"*.{kernel.__qualname__}-*.nb[ic]"
        for file in folder.glob(files):  # numba checks nothing, and damaged machine code aborts the process
            if not _checksum_marker(file).exists():
                file.unlink()
        compiled = numba.cfunc("void(int64)", cache=True, error_model="numpy")(kernel)
        if not compiled.cache_hits:
            for file in folder.glob(files):
                _checksum_marker(file).touch()
        return compiled
    except (OSError, RuntimeError):  # the cache is not writable
        return numba.cfunc("void(int64)", error_model="numpy")(kernel)
    finally:
        numba.config.CACHE_DIR = configured


def _checksum_marker(file: Path) -> Path:
    """Returns the empty file whose name says that this content is what numba wrote."""
    return file.with_name(f"{file.name}.{zlib.crc32(file.read_bytes()):08x}")
