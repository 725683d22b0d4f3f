"""Gets dry runs from the disk cache, or else from a worker process. It imports neither torch nor Megatron."""

import json
import os
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from nbpkg.errors import Error
from nbpkg.planning.tracing.trace import LocalShape, Trace
from nbpkg.planning.workload import Workload
from nbpkg.results.progress import progress_bar
from nbpkg.runtime.cann import AUTOLOAD
from nbpkg.runtime.files import cache_folder
from nbpkg.runtime.processes import ChildProcess
from nbpkg.runtime.tensor_store import DiskCache

_OPTIONAL = ("transformer_engine", "apex", "mindspeed", "triton", "flash_attn")  # Megatron uses what it finds
_SUBJECTS = {"tracing": "Megatron's blocks cannot be run", "fsdp": "The model cannot be run on fake tensors"}
_WORKERS: dict[tuple[str, int], ChildProcess] = {}
_WORKER_LOCK = threading.Lock()


def get_traces(
    workload: Workload, shapes: Iterable[LocalShape], on_cpu: bool, progress: bool
) -> dict[LocalShape, Trace]:
    """Returns the trace of each shape, with a card's fused kernels or, if `on_cpu`, with the CPU's."""
    traces = {}
    with progress_bar(len(distinct := sorted(set(shapes))), "dry runs", "sharding", progress) as bar:
        for shape in distinct:
            traces[shape] = Trace.from_json(cached_dry_run("tracing", workload, on_cpu, shape))
            bar.update()
    return traces


def cached_dry_run(package: str, job: Any, *rest: Any) -> str:
    """Returns, as JSON, what the worker of one of planning's packages replies to a request."""
    disk = DiskCache(cache_folder("dry-runs"), ".trace")
    key = json.dumps([_environment_digest(), job, *rest], default=vars)
    if entry := disk.read(key):
        return entry[0]
    text = json.dumps(dry_run(package, job, *rest), default=vars)
    with suppress(Error):  # the cache need not be writable
        disk.write(key, text)
    return text


def dry_run(package: str, *request: Any) -> Any:
    """Returns the worker's reply."""
    with _WORKER_LOCK:
        if _worker(package, os.getpid()).wait(0) is not None:
            _stop_worker(package)
        worker, reply = _worker(package, os.getpid()), ""
        try:
            worker.send(request)
            reply = worker.receive()
        except EOFError as error:  # if a library cannot be imported, the traceback ends with the reason
            last_line = worker.stderr().strip().rpartition("\n")[2].removeprefix("nbpkg.Error: ")
            reply = f"{last_line} (the dry run's process: {error})".lstrip()
        finally:
            if isinstance(reply, str):  # also after an interrupt, which leaves a reply unread
                _stop_worker(package)
    if isinstance(reply, str):
        raise Error(f"{_SUBJECTS[package]}: {reply}")
    return reply


def _worker(package: str, parent_pid: int) -> ChildProcess:
    """Returns a worker. It lives as long as its parent, so that Megatron or transformers is imported once."""
    if (package, parent_pid) not in _WORKERS:
        program = f"from nbpkg.planning.{package}.worker import serve; serve(parent)"
        _WORKERS[package, parent_pid] = ChildProcess(program, env={AUTOLOAD: "0"}, path=_search_path())
    return _WORKERS[package, parent_pid]


def _stop_worker(package: str) -> None:
    _WORKERS.pop((package, os.getpid())).close()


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
    names = sorted(name for name in os.environ if name.startswith("TORCH_") and name != AUTOLOAD)
    variables = [(name, os.environ.get(name)) for name in names]
    optional = [_package_folders(package) for package in _OPTIONAL]
    return xxh3_128_hexdigest(ascii([sys.version, source, installed, variables, optional]).encode())
