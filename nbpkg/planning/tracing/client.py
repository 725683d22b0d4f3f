"""Gets dry runs from the disk cache, or else from a worker process. It imports neither torch nor Megatron."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from nbpkg.errors import Error
from nbpkg.planning.tracing.trace import LocalShape, Trace
from nbpkg.planning.workload import Workload
from nbpkg.results.progress import progress_bar
from nbpkg.runtime.cann import AUTOLOAD
from nbpkg.runtime.files import cache_folder
from nbpkg.runtime.tensor_store import DiskCache

REPLY, FAILURE = (
    "trace: ",
    "failure: ",
)  # the prefixes of the worker's own lines, among whatever Megatron prints
# Python would put the current folder first, which may be a checkout with another Megatron.
_START = "import sys; sys.path[:] = sys.argv[1:]; from nbpkg.planning.tracing.worker import main; main()"
_OPTIONAL = ("transformer_engine", "apex", "mindspeed", "triton", "flash_attn")  # Megatron uses what it finds
_WORKER_LOCK = threading.Lock()


def get_traces(
    workload: Workload, shapes: Iterable[LocalShape], on_cpu: bool, progress: bool
) -> dict[LocalShape, Trace]:
    """Returns the trace of each shape, with a card's fused kernels or, if `on_cpu`, with the CPU's."""
    disk, fields = DiskCache(cache_folder("dry-runs"), ".trace"), asdict(workload)
    requests = {shape: json.dumps([fields, on_cpu, shape]) for shape in sorted(set(shapes))}
    keys = {shape: f"{_environment_digest()} {request}" for shape, request in requests.items()}
    replies = {shape: entry[0] for shape, key in keys.items() if (entry := disk.read(key))}
    missing = [shape for shape in requests if shape not in replies]
    # The bar opens even if none is missing, so that a cell's outputs, which nbval compares, do not depend on the cache.
    with progress_bar(len(missing), "dry runs", "sharding", progress) as bar:
        for shape in missing:
            replies[shape] = dry_run(requests[shape])
            with suppress(Error):  # the cache need not be writable
                disk.write(keys[shape], replies[shape])
            bar.update()
    return {shape: Trace.from_json(replies[shape]) for shape in requests}


def dry_run(request: str) -> str:
    """Returns the worker's reply to a request."""
    with _WORKER_LOCK:
        if _worker(os.getpid()).poll() is not None:
            _stop_worker()
        worker, cause = _worker(os.getpid()), "its process ended"
        assert worker.stdin and worker.stdout
        try:
            with suppress(BrokenPipeError):  # its output says why
                print(request, file=worker.stdin, flush=True)
            for line in worker.stdout:
                if line.startswith(REPLY):
                    return line.removeprefix(REPLY).strip()
                cause = line.removeprefix(FAILURE).removeprefix("nbpkg.Error: ").strip() or cause
                if line.startswith(FAILURE):
                    break
            raise Error(f"Megatron's blocks cannot be run: {cause}")
        except BaseException:  # after an interrupt, its reply would be taken for that of the next request
            _stop_worker()
            raise


@cache
def _worker(parent_pid: int) -> "subprocess.Popen[str]":
    """Returns the worker. It lives as long as its parent, so that Megatron is imported once."""
    return subprocess.Popen(
        [sys.executable, "-c", _START, *_search_path()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=os.environ | {AUTOLOAD: "0"},
        start_new_session=True,  # so that a notebook's interrupt of another cell does not reach it
    )


def _stop_worker() -> None:
    worker = _worker(os.getpid())
    _worker.cache_clear()
    with suppress(BrokenPipeError), worker:
        worker.kill()


@cache
def _search_path() -> list[str]:
    """Returns the worker's `sys.path`, which is that of this process at its first plan."""
    return [str(Path(each).absolute()) for each in sys.path]


def _package_folders(package: str) -> list[Path]:
    """Returns every folder from which the worker could import a package, including editable installs."""
    spec = find_spec(package)
    found = [Path(folder, package) for folder in _search_path()]
    found += [Path(each).absolute() for each in (spec and spec.submodule_search_locations) or ()]
    return [each for each in dict.fromkeys(found) if os.path.isdir(each)]  # noqa: PTH112, as Path's may raise


@cache
def _environment_digest() -> str:
    """Returns a digest of nbpkg's and Megatron's source, of what else is installed, and of torch's settings."""
    files = [folder / "version.py" for folder in _package_folders("torch")]
    for folder in [Path(__file__).parents[2], *(each / "core" for each in _package_folders("megatron"))]:
        files += sorted(folder.rglob("*.py"))
    source = [xxh3_128_hexdigest(file.read_bytes()) for file in files if file.is_file()]
    # setuptools adds its _vendor folder to the path when it is imported.
    folders = [folder for folder in map(Path, _search_path()) if folder.name != "_vendor"]
    installed = sorted({each.name for folder in folders for each in folder.glob("*.dist-info")})
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith("TORCH_") and item[0] != AUTOLOAD
    )
    optional = [_package_folders(package) for package in _OPTIONAL]
    return xxh3_128_hexdigest(ascii([sys.version, source, installed, variables, optional]).encode())
