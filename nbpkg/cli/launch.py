"""`nbpkg.launch`, which runs a command on several local processes and returns its result."""

import os
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, cast, overload

from torch import distributed

from nbpkg.errors import Error, check_count, suggest
from nbpkg.kernels.journal import is_journal
from nbpkg.kernels.result import Sweep
from nbpkg.loading import load
from nbpkg.profiling.result import Profile
from nbpkg.runtime.processes import LOOPBACK, ChildProcess

_COMMANDS = ("profile", "sweep")
_RANK = "import nbpkg.cli; raise SystemExit(nbpkg.cli.main())"


@overload
def launch(
    command: Literal["profile"], *arguments: object, processes: int, timeout: float = ...
) -> Profile: ...
@overload
def launch(command: Literal["sweep"], *arguments: object, processes: int, timeout: float = ...) -> Sweep: ...
@overload
def launch(command: str, *arguments: object, processes: int, timeout: float = ...) -> Profile | Sweep: ...
def launch(command: str, *arguments: object, processes: int, timeout: float = 3600) -> Profile | Sweep:
    """Runs `nbpkg profile` or `nbpkg sweep` on several processes of this machine.

    Args:
        command: "profile" or "sweep".
        arguments: The rest of its command line, one word each.
        processes: One for each card, or on a CPU any number. They talk over loopback.
        timeout: In seconds. Past it, or if a rank dies, every process is ended and an error says why.

    Returns:
        One result for all the ranks: a Profile for "profile", and a Sweep for "sweep".
        After an interrupt, a sweep that had begun gives the rows so far.

    Example:
        >>> words = ["group_points", "--implementation", "torch", "--grid", "C=3,4", "--device", "cpu"]
        >>> result = nbpkg.launch("sweep", *words, processes=2)
        >>> result.ok, result.meta["ranks"]
        (True, 2)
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
        environment = _environment(host, store.port, processes)
        words = [command, *map(str, arguments), "-o", str(folder / "result.json")]
        started = [
            stack.enter_context(
                ChildProcess(_RANK, *words, env=environment | {"RANK": rank, "LOCAL_RANK": rank})
            )
            for rank in map(str, range(processes))
        ]
        try:
            _wait(started, folder, timeout)
        except KeyboardInterrupt:
            if not (folder / "result.json").exists():
                raise
        return cast(Profile | Sweep, load(folder / "result.json"))


def _environment(host: str, port: int, processes: int) -> dict[str, str]:
    """Returns the variables that all ranks share."""
    threads = max(1, (os.cpu_count() or 1) // processes)
    return {
        "OMP_NUM_THREADS": str(threads),  # unless the user has set it
        **os.environ,
        **LOOPBACK,
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(processes),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


def _wait(started: list[ChildProcess], folder: Path, timeout: float) -> None:
    """Waits until all ranks have ended or one has failed, and raises unless they left a result."""
    deadline = time.monotonic() + timeout
    while True:
        codes = [process.wait(0) for process in started]
        if any(codes) or None not in codes:
            break
        if time.monotonic() > deadline:
            raise Error(f"The ranks did not finish in {timeout:g} s, and were ended.")
        time.sleep(0.05)
    result = folder / "result.json"
    if not result.exists() or is_journal(result):  # a sweep that is not ok exits with 1, but has a result
        _, rank = min((code, rank) for rank, code in enumerate(codes) if code is not None)
        last = (started[rank].stderr() or started[rank].stdout()).strip().splitlines()[-1:]
        raise Error(f"Rank {rank} failed ({started[rank].exit_reason()}). {' '.join(last)}".strip())
