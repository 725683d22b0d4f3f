"""Start, watch and end child Python processes. This file imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from typing import IO, Any

import psutil

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# Standard input is a pipe from the parent, so it closes however the parent dies.
_PRELUDE = """
import os, threading
from multiprocessing.connection import Connection
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
parent = Connection({descriptor})
"""


class ChildProcess:
    """A new Python interpreter that never outlives this one, and that a notebook's interrupt does not reach.

    Args:
        program: Source code to run. Its global `parent` is a `multiprocessing` connection to this object.
        arguments: Its `sys.argv[1:]`.
        env: Environment variables to add.
        path: Its `sys.path`, by default this process's. None leaves it to Python.
        capture: Whether to collect its output for `stdout` and `stderr`. Otherwise it shares this process's.
    """

    def __init__(
        self,
        program: str,
        *arguments: str,
        env: Mapping[str, str] | None = None,
        path: Sequence[str] | None = sys.path,
        capture: bool = True,
    ) -> None:
        self._connection, theirs = Pipe()
        self._stdout, self._stderr = (tempfile.TemporaryFile() if capture else None for _ in range(2))  # noqa: SIM115
        set_path = "" if path is None else f"import sys; sys.path[:] = {list(map(str, path))!r}"
        with theirs:
            source = set_path + _PRELUDE.format(descriptor=theirs.fileno()) + program
            self._process = subprocess.Popen(
                [sys.executable, "-c", source, *arguments],
                env={**os.environ, **(env or {})},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._stdout,
                stderr=self._stderr,
                start_new_session=True,
            )

    def send(self, message: Any) -> None:
        """Sends a picklable value. If the child has died, the next `receive` says so."""
        with suppress(ConnectionError):
            self._connection.send(message)

    def receive(self, timeout: float | None = None) -> Any:
        """Returns the child's next message. Raises TimeoutError, or EOFError with the `exit_reason`."""
        try:
            if self._connection.poll(timeout):
                return self._connection.recv()
        except (EOFError, OSError) as error:
            raise EOFError(self.exit_reason()) from error
        raise TimeoutError(f"timed out after {timeout:g} s")

    def wait(self, timeout: float | None = None) -> int | None:
        """Returns the exit code, or None if the child is still running after `timeout` seconds."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        return None

    def exit_reason(self) -> str:
        """Returns how the child ended, such as "killed by SIGSEGV" or "exited with code 3"."""
        code = self.wait(10)
        if code is None:
            return "it closed its pipe"
        names = {each.value: each.name for each in signal.Signals}
        return f"killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"exited with code {code}"

    def stdout(self) -> str:
        return _read(self._stdout)

    def stderr(self) -> str:
        return _read(self._stderr)

    def close(self) -> None:
        """Kills the child and its descendants, and discards its output."""
        if not self._connection.closed:
            end_process(self._process)
        for file in filter(None, [self._connection, self._stdout, self._stderr]):
            file.close()

    def __enter__(self) -> "ChildProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(file: IO[bytes] | None) -> str:
    if file is None:
        return ""
    # `pread` does not move the offset, which the child shares.
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")


def end_process(process: subprocess.Popen[bytes]) -> None:
    """Kills a process and its descendants."""
    if process.poll() is None:
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                child.kill()
    process.kill()
    process.communicate()
