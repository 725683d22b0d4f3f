"""Checks cases in a child process, so that a crash or a hang costs only one row."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Protocol

import cloudpickle
import torch

from nbpkg.errors import Error, describe
from nbpkg.kernels.cases import Case
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.pages import reusing_pages
from nbpkg.runtime import private, tf32
from nbpkg.runtime.devices import choose_device
from nbpkg.runtime.processes import ChildProcess
from nbpkg.runtime.rng import save_rng_state

_STARTUP_S = 600  # importing torch_npu and initialising a device is slow, and must not count against a case


class CaseChecker(Protocol):
    """A Checker, or anything else that returns a row for a case."""

    device: torch.device

    def check(self, case: Case) -> Row: ...


@contextmanager
def checking(checker: CaseChecker, timeout: float | None) -> Iterator[Callable[[Case], Row]]:
    """Yields a function that checks a case, in a child process if there is a timeout. Restores the RNG state."""
    with ExitStack() as stack:
        stack.callback(save_rng_state(checker.device))
        stack.enter_context(reusing_pages())
        if timeout is not None:
            checker = stack.enter_context(closing(Worker(checker, timeout)))
        yield checker.check


class Worker:
    """Checks cases in a new interpreter, since a device does not survive a fork. It restarts after a crash."""

    def __init__(self, checker: CaseChecker, timeout: float) -> None:
        self.device, self._timeout = checker.device, timeout
        self._formats = tf32.allowed_formats(checker.device)
        self._child: ChildProcess | None = None
        try:
            self._pickled = cloudpickle.dumps(checker)  # by value, for functions defined in a notebook
        except Exception as error:
            raise Error(f"The kernel cannot be sent to another process ({describe(error)}).") from error

    def check(self, case: Case) -> Row:
        child = self._child or self._start()
        child.send(case)
        try:
            row: Row = child.receive(self._timeout)
        except (TimeoutError, EOFError) as error:
            self.close()
            return Row("error", f"{'Hung' if isinstance(error, TimeoutError) else 'Crashed'}: {error}.")
        if row.status == "error" and self.device.type != "cpu":
            self.close()  # after a device fault, every later call in that process fails
        return row

    def _start(self) -> ChildProcess:
        child = self._child = ChildProcess(f"from {__name__} import serve; serve(parent)", capture=False)
        child.send((str(self.device), torch.get_num_threads(), self._formats, self._pickled))
        try:
            failure = child.receive(_STARTUP_S)
        except (TimeoutError, EOFError) as error:
            failure = error
        if failure:
            self.close()
            raise Error(f"The isolated process cannot start: {failure}.")
        return child

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def serve(parent: Connection) -> None:
    """The child's main loop: adopts the parent's settings, and then answers each case with a row."""
    device, threads, formats, pickled = parent.recv()
    try:
        tf32.allow_formats(choose_device(device), formats)
        torch.set_num_threads(threads)
        checker = cloudpickle.loads(pickled)
        private.load_compiler()  # torch does this on first use, which would count against a case
    except Exception as error:
        parent.send(describe(error))
        return
    parent.send(None)
    with suppress(EOFError), reusing_pages():
        while True:
            parent.send(checker.check(parent.recv()))
