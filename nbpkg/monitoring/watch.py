"""`nbpkg.watch`, and the start-up of `nbpkg watch -- COMMAND`."""

import atexit
import json
import os
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from nbpkg.errors import Error, check_count, suggest
from nbpkg.monitoring.run_file import TORCH_IMPORTED, create_folder
from nbpkg.runtime.files import PathLike

CHECKS = ("profile", "sweep_model", "precision", "record", "audit")
_VARIABLE = "NBPKG_WATCH"
_watchers: list[object] = []


@contextmanager
def watch(folder: PathLike, at: int | Iterable[int] = (), checks: str | Iterable[str] = ()) -> Iterator[None]:
    """Records small statistics of every optimizer step that runs inside it. It finds the models by itself.

    The training is not changed. If watching fails, it says so and stops, and the training goes on.

    Args:
        folder: Where to write, for `nbpkg.load` and `nbpkg.compare_runs`. An earlier run there moves to `previous/`.
        at: The optimizer steps, counted from 0, at which to run `checks`.
        checks: Any of "profile", "sweep_model", "precision", "record" and "audit". They run on the call that the
            training makes, and their results are saved with the run.

    Returns:
        A context manager.

    Example:
        >>> model = torch.nn.Linear(4, 2)
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> with nbpkg.watch("run"):
        ...     for _ in range(3):
        ...         optimizer.zero_grad()
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         optimizer.step()
        >>> run = nbpkg.load("run")
        >>> run.ok, run.table.step.tolist()
        (True, [0, 1, 2])
    """
    from nbpkg.monitoring.watcher import Watcher
    from nbpkg.runtime.ranks import is_distributed, rank_and_size

    steps, names = _validated(at, checks)
    if _watchers:
        raise Error(
            "This process is being watched already. Use either `nbpkg watch` or one `with nbpkg.watch`."
        )
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if is_distributed():
        rank, size = rank_and_size()
    path = create_folder(folder, range(rank, sys.maxsize, size))  # another rank may have started already
    (path / TORCH_IMPORTED).touch()
    _watchers.append(watcher := Watcher(path, steps, names))
    try:
        yield
    except BaseException as error:
        watcher.close(error)
        raise
    else:
        watcher.close()
    finally:
        _watchers.clear()


def _validated(at: int | Iterable[int], checks: str | Iterable[str]) -> tuple[list[int], list[str]]:
    steps = list(at) if isinstance(at, Iterable) else [at]
    names = [checks] if isinstance(checks, str) else list(checks)
    for step in steps:
        check_count("at", step, least=0)
    if unknown := [name for name in names if name not in CHECKS]:
        raise Error(f"There is no check {unknown[0]!r}. {suggest(unknown[0], CHECKS)}")
    if bool(steps) != bool(names):
        raise Error("Give both the steps (`at`, --at) and the checks to run at them (`checks`, --check).")
    return [int(step) for step in steps], list(dict.fromkeys(names))


def exec_watched(
    command: Sequence[str], folder: PathLike, at: Iterable[int], checks: Iterable[str]
) -> NoReturn:
    """Replaces this process by the command, so that its output, signals and exit code are its own."""
    steps, names = _validated(at, checks)
    if not shutil.which(command[0]):
        raise Error(
            f"Cannot run {command[0]!r}: there is no such program. For a script, put `python` or `bash` first."
        )
    search_path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = json.dumps([str(create_folder(folder)), steps, names])
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execvpe(
            command[0],
            list(command),
            os.environ | {"PYTHONPATH": os.pathsep.join(search_path), _VARIABLE: settings},
        )
    except OSError as error:
        raise Error(f"Cannot run {command[0]!r}: {error.strerror}.") from error


def watch_this_process() -> None:
    """Starts watching a process of the command, until it exits."""
    from nbpkg.monitoring.watcher import Watcher

    folder, steps, names = json.loads(os.environ[_VARIABLE])
    Path(folder, TORCH_IMPORTED).touch()
    _watchers.append(watcher := Watcher(Path(folder), steps, names))
    atexit.register(lambda: watcher.close(getattr(sys, "last_value", None)))
