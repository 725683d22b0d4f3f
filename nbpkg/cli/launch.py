"""`nbpkg.launch`."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import distributed

from nbpkg.errors import Error, check_count, suggest
from nbpkg.loading import AnyResult, load
from nbpkg.runtime.processes import LOOPBACK, end_process

_COMMANDS = ("profile", "sweep")
_RANK = (
    "import nbpkg.runtime.processes as p, nbpkg.cli; p.die_with_parent(); raise SystemExit(nbpkg.cli.main())"
)


def launch(command: str, *arguments: Any, processes: int, timeout: float = 3600) -> AnyResult:
    """Runs `nbpkg profile` or `nbpkg sweep` on several processes of this machine, and returns the result.

    Args:
        command: "profile" or "sweep".
        arguments: The rest of its command line, one word each.
        processes: One for each card, or on a CPU any number. They talk over loopback.
        timeout: In seconds. Past it, or if a rank dies, every process is ended and an error says why.
    """
    if command not in _COMMANDS:
        raise Error(f"Cannot launch {command!r}. {suggest(command, _COMMANDS)}")
    check_count("processes", processes)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        # torchrun's own store would listen on every interface. The ranks find this one as they would find that.
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = distributed.TCPStore(
            host, port, is_master=True, master_listen_fd=listener.detach(), use_libuv=False
        )
        shared = {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        shared |= {"WORLD_SIZE": str(processes), "PYTHONPATH": os.pathsep.join(sys.path), **LOOPBACK}
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes))}
        words, started = [command, *map(str, arguments), "-o", str(folder / "result.json")], []
        for rank in map(str, range(processes)):
            log = stack.enter_context((folder / rank).open("w"))
            environment = threads | dict(os.environ) | shared | {"RANK": rank, "LOCAL_RANK": rank}
            options: dict[str, Any] = {
                "stdin": subprocess.PIPE,
                "stdout": log,
                "stderr": log,
                "start_new_session": True,
            }
            started.append(
                subprocess.Popen([sys.executable, "-c", _RANK, *words], env=environment, **options)
            )
            stack.callback(end_process, started[-1])
        _wait(started, folder, timeout)
        return load(folder / "result.json")


def _wait(started: list[subprocess.Popen[bytes]], folder: Path, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while not any(codes := [process.poll() for process in started]) and None in codes:
        if time.monotonic() > deadline:
            raise Error(f"The ranks did not finish in {timeout:g} s, and were ended.")
        time.sleep(0.05)
    if not (folder / "result.json").exists():  # a sweep that is not ok exits with 1, but has a result
        code, rank = min((code, rank) for rank, code in enumerate(codes) if code is not None)
        last = (folder / str(rank)).read_text(errors="replace").strip().splitlines()[-1:]
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        raise Error(f"Rank {rank} {how}. {' '.join(last)}".strip())
