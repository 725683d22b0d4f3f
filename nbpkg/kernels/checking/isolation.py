"""Checking cases in a process of their own, so that a crash or a hang costs one row."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Protocol

import cloudpickle
import torch

from nbpkg.errors import Error, describe
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.row import Row
from nbpkg.runtime import private, tf32
from nbpkg.runtime.devices import choose_device
from nbpkg.runtime.processes import die_with_parent, end_process

_STARTUP_S = 600  # importing torch_npu and opening a card is slow, and is not the case's fault


class Checks(Protocol):
    """A Checker, or whatever else gives a row for a case."""

    device: torch.device

    def check(self, case: Case) -> Row: ...


class Worker:
    """Checks cases in a fresh interpreter, since a card does not survive a fork. It restarts after a crash."""

    def __init__(self, checker: Checks, timeout: float) -> None:
        self._timeout, self._device = timeout, str(checker.device)
        self._formats = tf32.allowed_formats(checker.device)
        self._process: subprocess.Popen[bytes] | None = None
        try:
            self._checker = cloudpickle.dumps(checker)  # by value, for functions defined in a notebook
        except Exception as error:
            raise Error(f"The kernel cannot be sent to another process ({describe(error)}).") from error

    def check(self, case: Case) -> Row:
        if self._process is None:
            self._start()
        try:
            self._pipe.send(case)
            if self._pipe.poll(self._timeout):
                row: Row = self._pipe.recv()
                if row.status == "error" and self._device != "cpu":
                    self.close()  # after a fault on a card, every later call in that process fails
                return row
            cause = f"Hung: timed out after {self._timeout:g} s."
        except (EOFError, OSError):
            cause = f"Crashed: {self._cause_of_death()}."
        self.close()
        return Row("error", cause)

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        theirs.close()
        try:
            self._pipe.send((self._device, torch.get_num_threads(), self._formats, self._checker))
            trouble = self._pipe.recv() if self._pipe.poll(_STARTUP_S) else "it does not answer"
        except (EOFError, OSError):
            trouble = self._cause_of_death()
        if trouble:
            raise Error(f"The isolated process cannot start: {trouble}.")

    def _cause_of_death(self) -> str:
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(10)
            return f"killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        return "it closed its pipe"

    def close(self) -> None:
        if self._process:
            end_process(self._process)
            self._pipe.close()
            self._process = None


def _serve(pipe: Connection) -> None:
    die_with_parent()
    device, threads, formats, pickled = pipe.recv()
    try:
        tf32.allow_formats(choose_device(device), formats)
        torch.set_num_threads(threads)
        checker = cloudpickle.loads(pickled)
        private.load_compiler()  # torch does this on first use, which would count against a case
    except Exception as error:
        pipe.send(describe(error))
        return
    pipe.send(None)
    with suppress(EOFError):
        while True:
            pipe.send(checker.check(pipe.recv()))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
