"""Asking the process that makes dry runs, which need their own process groups and must touch no card."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from nbpkg.errors import Error
from nbpkg.runtime.cann import AUTOLOAD

# How its lines begin: with one shard's trace, with the end of a question, or with what went wrong.
ANSWER, DONE, FAILURE = "trace: ", "traces done", "failure: "
# Python would put the current folder first, which may be a checkout with another Megatron.
_START = "import sys; sys.path[:] = sys.argv[1:]; from nbpkg.planning.tracing.dry_run import main; main()"
_ONE_AT_A_TIME = threading.Lock()


@cache
def search_path() -> list[str]:
    """Returns where the process imports from: where this one did at its first plan, and nowhere else."""
    return [str(Path(each).absolute()) for each in sys.path]


@cache
def _worker(owner: int) -> "subprocess.Popen[str]":
    """Returns the process, which stays for the next question, to import Megatron once, and ends with its `owner`."""
    return subprocess.Popen(
        [sys.executable, "-c", _START, *search_path()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=os.environ | {AUTOLOAD: "0"},
        start_new_session=True,  # so that a notebook's interrupt of another cell does not reach it
    )


def _end_worker() -> None:
    worker = _worker(os.getpid())
    _worker.cache_clear()
    with suppress(BrokenPipeError), worker:
        worker.kill()


def ask(question: str, take: Callable[[str], None]) -> None:
    """Gives `take` each answer to a question, as it comes."""
    with _ONE_AT_A_TIME:
        if _worker(os.getpid()).poll() is not None:
            _end_worker()
        worker, cause = _worker(os.getpid()), "its process ended"
        assert worker.stdin and worker.stdout
        try:
            with suppress(BrokenPipeError):  # what it printed says why
                print(question, file=worker.stdin, flush=True)
            for line in worker.stdout:
                if line.startswith(DONE):
                    return
                if line.startswith(ANSWER):
                    take(line.removeprefix(ANSWER).strip())
                    continue
                cause = line.removeprefix(FAILURE).removeprefix("nbpkg.Error: ").strip() or cause
                if line.startswith(FAILURE):
                    break
            raise Error(f"Megatron's blocks cannot be run: {cause}")
        except BaseException:
            _end_worker()
            raise
