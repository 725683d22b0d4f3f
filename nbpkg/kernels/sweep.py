"""`nbpkg.sweep`, which checks an operator on each case of a grid."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from nbpkg.errors import Error, function_name
from nbpkg.kernels import journal
from nbpkg.kernels.cases import Case, Grid, axes_of, case_cells, cases_of, identity
from nbpkg.kernels.checking.checker import Checker, make_checker
from nbpkg.kernels.checking.history import depends_on_earlier_calls
from nbpkg.kernels.checking.isolation import checking
from nbpkg.kernels.columns import CODES, Code, SweepMeta
from nbpkg.kernels.golden.keys import code_digest
from nbpkg.kernels.journal import Cells
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.kernels.result import Sweep
from nbpkg.results import store
from nbpkg.results.grid import cell
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact, redact_label
from nbpkg.runtime import ranks
from nbpkg.runtime.files import PathLike, as_path, starts_with

# The keys of `meta` that must be unchanged to resume a sweep.
_SETTINGS = (
    "kernel",
    "implementation",
    "backend",
    "code",
    "record",
    "device",
    "seed",
    "accumulate",
    "rules",
    "deterministic",
    "axes",
    "reduced_precision",
)
_GRID_FIELDS = ("axes", "backends", "corners", "directions")  # of a Kernel; they affect no case's outcome


def sweep(
    kernel: str | Kernel,
    *,
    implementation: str | Function | None = None,
    grid: Grid | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    accumulate: str = "float32",
    rules: Sequence[str] = (),
    deterministic: bool = False,
    isolate: bool = False,
    timeout: float = 300,
    resume: Sweep | PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Sweep:
    """Checks an operator against a float64 reference on the CPU, case by case.

    Args:
        kernel: A built-in's name, such as "group_points", or a Kernel.
        implementation: A backend's name, or any differentiable function with the operator's signature.
        grid: Axes and their values, or a list of such grids. An axis left out takes its default.
            With no grid, the kernel's acceptance grid.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        seed: The inputs depend only on this and on the case.
        accumulate: "input" allows half-precision dtypes to accumulate in their own precision.
        rules: "assertRtolEqual" and "msprobe" each add a column with that rule's verdict.
        deterministic: Fail a case whose two runs differ. Otherwise that is only reported.
        isolate: Run in another process, so that a crash or a hang is a row like any other.
        timeout: With `isolate`, the seconds that one case may take.
        resume: An earlier result of this same sweep, or its file. Its cases are not run again.
        out: A file to save the result in. Each row is written at once, so it survives if the process is killed.
            If the file holds a finished sweep, the rows go to `NAME.unfinished.json` until this one finishes.
        overwrite: Let `out` replace a file that is not a sweep.
        progress: Whether to show a progress bar.

    Returns:
        A Sweep, whose table has a row for each case. After an interrupt, it has the rows so far.

    Example:
        >>> result = nbpkg.sweep("group_points", implementation="torch", grid={"C": [3, 8]})
        >>> result.table[["C", "status"]]
           C status
        0  3   pass
        1  8   pass
    """
    checker = make_checker(
        kernel, implementation, device, seed, accumulate, rules, deterministic, isolate, timeout
    )
    cases = cases_of(checker.kernel, grid)
    meta = meta_for(checker, cases)
    done = {} if resume is None else _resumed(resume, meta, cases)
    out = None if out is None else as_path(out).absolute()  # a kernel may change the current folder
    target = None if out is None else _begin_journal(out, meta, done, overwrite)
    numbers = range(ranks.rank(), len(cases), ranks.world_size())
    ran = [number for number in numbers if number not in done]
    with (
        suppress(KeyboardInterrupt),
        progress_bar(len(numbers), f"sweeping {meta['kernel']}", "case", progress) as bar,
        checking(checker, checker.timeout) as check,
    ):
        for number in numbers:
            if number not in done:
                done[number] = check(cases[number]).cells(meta["axes"]) | case_cells(cases[number])
                if target:
                    journal.append(target, number, done[number], meta["axes"])
            bar.update()
        if failed := [number for number in ran if done[number]["status"] == "fail"]:
            first = failed[0]
            passed = [cases[number] for number in ran if number < first and done[number]["status"] == "pass"]
            if depends_on_earlier_calls(check, cases[first], passed, cases):
                done[first][CODES].append(Code.EARLIER_CALLS)
    done = {number: row for part in ranks.all_gather(done) for number, row in part.items()}
    meta.update(provenance(checker.device, checker.seed))  # a backend may have loaded packages
    meta["interrupted"] = len(done) < len(cases)
    result = Sweep._from_rows([done[number] for number in sorted(done)], meta, checker)
    if out and target and ranks.rank() == 0 and not result.save(out, overwrite=overwrite).samefile(target):
        target.unlink()
    return result


def _begin_journal(out: PathLike, meta: SweepMeta, done: dict[int, Cells], overwrite: bool) -> Path | None:
    """Starts the journal on rank 0. Returns its path, or None on a machine that cannot see it."""
    begun = None
    if ranks.rank() == 0:
        for path in (out, target := store.unfinished_path(out)):
            store.check_target(path, Sweep._kind, overwrite)
        begun = str(target), journal.begin(target, meta, done)
    path, heading = ranks.all_gather(begun)[0]
    return Path(path).resolve() if starts_with(path, heading) else None


def _resumed(resume: Sweep | PathLike, meta: SweepMeta, cases: list[Case]) -> dict[int, Cells]:
    if isinstance(resume, Sweep):
        return _finished_rows(resume, meta, cases)
    with suppress(Error):  # an interrupted later run may have left its rows beside a finished sweep
        return _finished_rows(Sweep._open(store.unfinished_path(resume)), meta, cases)
    return _finished_rows(Sweep._open(resume), meta, cases)


def meta_for(checker: Checker, cases: list[Case]) -> SweepMeta:
    """Returns the `meta` of a sweep that is about to start."""
    function = checker.implementation
    fields = {name: value for name, value in vars(checker.kernel).items() if name not in _GRID_FIELDS}
    return {
        **provenance(checker.device, checker.seed),
        "kernel": checker.kernel.name,
        "implementation": checker.backend or function_name(function),
        "backend": checker.backend,
        "code": code_digest([function, checker.kernel.reference, checker.kernel.inputs]),
        "record": code_digest(fields),
        "accumulate": checker.accumulate,
        "rules": list(checker.rules),
        "deterministic": checker.deterministic,
        "axes": list(axes_of(checker.kernel)),
        "cases": len(cases),
        "interrupted": False,
        "timeout": checker.timeout,
    }


def _finished_rows(earlier: Sweep, meta: SweepMeta, cases: list[Case]) -> dict[int, Cells]:
    """Returns an earlier sweep's rows by case number. Refuses a sweep with different settings."""
    before, now = _settings(earlier.meta), _settings(meta)
    if changed := [name for name in _SETTINGS if before.get(name) != now[name]]:
        what = "Kernel" if changed[0] == "record" else changed[0]
        raise Error(f"That sweep cannot be resumed, because its {what} differs. Start a new one.")

    def key_of(row: Mapping[str, object]) -> str:
        return identity({axis: redact_label(cell(row[axis])) for axis in meta["axes"]})

    rows = {key_of(row): row for row in earlier._rows()}
    return {
        number: rows[key] | case_cells(case)
        for number, case in enumerate(cases)
        if (key := key_of(case)) in rows
    }


def _settings(meta: SweepMeta) -> Mapping[str, object]:
    return {**redact(meta), "device": meta["device"].partition(":")[0]}  # any device of that type will do
