"""Read a notebook, set its parameters and execute it."""

import ast
import asyncio
import os
import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

from nbpkg.errors import Error, describe
from nbpkg.runtime.files import read_text

_MAX_BYTES = 256 * 2**20
_SECONDS_TO_STOP = 5
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def read_notebook(path: Path) -> NotebookNode:
    text = read_text(path, _MAX_BYTES)
    try:
        notebook = nbformat.convert(nbformat.reader.reads(text), 4)
        _, notebook = nbformat.validator.normalize(notebook)
        nbformat.validate(notebook, relax_add_props=True)
    except Exception as error:  # nbformat raises all kinds on malformed input
        raise Error(f"{path} is not a notebook: {describe(error).splitlines()[0][:200]}") from error
    return notebook


def _parameter_cell(notebook: NotebookNode) -> NotebookNode | None:
    return next((cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])), None)


def parameter_names(notebook: NotebookNode) -> list[str]:
    """Returns the names that the cell tagged `parameters` assigns, as with papermill."""
    cell = _parameter_cell(notebook)
    return re.findall(r"^(\w+)\s*(?::[^=\n]+)?=(?!=)", cell.source, re.MULTILINE) if cell else []


def set_parameters(notebook: NotebookNode, parameters: Mapping[str, Any]) -> None:
    """Adds a cell after the defaults, for those of `parameters` that this notebook has."""
    lines = [
        f"{name} = {_literal(name, parameters[name])}"
        for name in parameter_names(notebook)
        if name in parameters
    ]
    if lines:
        cell = nbformat.v4.new_code_cell("\n".join(["# Parameters of this run", *lines]))
        notebook.cells.insert(notebook.cells.index(_parameter_cell(notebook)) + 1, cell)


def _literal(name: str, value: Any) -> str:
    text = repr(os.fspath(value) if isinstance(value, os.PathLike) else value)
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise Error(f"The parameter {name!r} must be made of numbers, text, lists and dicts.") from None
    return text


class _OwnKernelManager(AsyncKernelManager):
    """Runs a notebook with this Python, whatever kernel it names."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))


def _refuse_cell(**_: Any) -> None:
    raise asyncio.CancelledError


async def _stop_kernel(client: NotebookClient, running: asyncio.Future) -> None:
    """Interrupts the cell, so that it can end its own processes. A kernel that does not stop is killed."""
    client.on_cell_start = _refuse_cell  # A cell may swallow the interrupt.
    kernel: Any = client.km
    await kernel.interrupt_kernel()
    await asyncio.wait([running], timeout=_SECONDS_TO_STOP)
    if kernel.has_kernel:
        await kernel.provisioner.kill()


def _run_interruptibly(client: NotebookClient, kernel_is_up: Callable[[], bool], **options: Any) -> None:
    """Runs the client in a thread, since in the main one it takes over Ctrl-C and reports a dead kernel."""
    stop = threading.Event()

    async def run() -> None:
        task = asyncio.ensure_future(client.async_execute(**options))
        while not task.done() and not (stop.is_set() and kernel_is_up()):
            await asyncio.wait([task], timeout=0.1)
        if not task.done():
            await _stop_kernel(client, task)
        await task

    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, run()).result()
        finally:
            stop.set()


def execute(notebook: NotebookNode, path: Path, device: str | None, timeout: int) -> None:
    """Runs a notebook in its own folder. `timeout` is for each cell."""
    started: list[int] = []
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        kernel_manager_class=_OwnKernelManager,
        timeout=timeout,
        record_timing=False,
        store_widget_state=False,
        extra_arguments=["--IPKernelApp.log_level=ERROR"],
        on_cell_execute=lambda cell_index, **_: started.append(cell_index),
    )
    # A backend that was chosen for scripts would keep the plots out of the page.
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    if device:
        environment["NBPKG_DEVICE"] = device
    try:
        _run_interruptibly(client, lambda: bool(started), cwd=str(path.parent), env=environment)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        if isinstance(error, CellExecutionError):
            cause = f"raised {error.ename}: {_COLOURS.sub('', error.evalue)}"
        elif isinstance(error, DeadKernelError):
            cause = "killed its kernel."
        else:
            cause = f"took over {timeout} s."
        index = started[-1] if started else 0
        raise Error(f"Cell {index + 1} of {path.name} {cause}\n\n{notebook.cells[index].source}") from error
