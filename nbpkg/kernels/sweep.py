"""`nbpkg.sweep`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from nbpkg.errors import Error
from nbpkg.kernels import journal
from nbpkg.kernels.cases import Case, Grid, axes_of, cases_of, identity
from nbpkg.kernels.golden.keys import code_digest
from nbpkg.kernels.journal import Cells
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.kernels.meta import SweepMeta
from nbpkg.kernels.request import SweepRequest
from nbpkg.kernels.result import Sweep
from nbpkg.results import store
from nbpkg.results.grid import cell
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.results.sharing import redact, redact_label
from nbpkg.runtime import ranks
from nbpkg.runtime.files import PathLike, as_path, starts_with

# What must not change between a sweep and its resumption.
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
_NO_PART_OF_A_CASE = ("axes", "backends", "corners", "directions")  # of a Kernel's fields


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
        implementation: A back end's name, or any differentiable function with the operator's signature.
        grid: Axes and their values, or a list of such grids. An axis left out takes its plain default.
            With no grid, the kernel's acceptance grid.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        seed: With the case, it alone decides the inputs.
        accumulate: "input" lets half types be summed in their own precision.
        rules: "assertRtolEqual" and "msprobe" each add a column with that rule's verdict.
        deterministic: Fail a case whose two runs differ. Otherwise that is only reported.
        isolate: Run in another process, so that a crash or a hang is a row like any other.
        timeout: With `isolate`, the seconds that one case may take.
        resume: An earlier result of this same sweep, or its file. Its rows are kept and not run again.
        out: A file to save the result in. It gets each row at once, and so keeps them if the process is killed.
            While it holds a finished sweep, the rows go beside it, to `NAME.unfinished.json`.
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
    request = SweepRequest.of(
        kernel,
        implementation,
        device,
        seed=seed,
        accumulate=accumulate,
        rules=rules,
        deterministic=deterministic,
        isolate=isolate,
        timeout=timeout,
    )
    cases = cases_of(request.checker.kernel, grid)
    meta = meta_for(request, cases)
    done = {} if resume is None else _resumed(resume, meta, cases)
    out = None if out is None else as_path(out).absolute()  # a kernel may change the current folder
    target = None if out is None else _begin_journal(out, meta, done, overwrite)
    mine = range(ranks.index(), len(cases), ranks.count())
    with (
        suppress(KeyboardInterrupt),
        progress_bar(len(mine), f"sweeping {meta['kernel']}", "case", progress) as bar,
        request.checking() as check,
    ):
        for number in mine:
            if number not in done:
                done[number] = check(cases[number]).cells(meta["axes"]) | _cells(cases[number])
                if target:
                    journal.append(target, number, done[number], meta["axes"])
            bar.update()
    done = {number: row for part in ranks.gather(done) for number, row in part.items()}
    meta.update(provenance(request.checker.device, request.checker.seed))  # a back end may have loaded more
    meta["interrupted"] = len(done) < len(cases)
    result = Sweep._from_rows([done[number] for number in sorted(done)], meta, request)
    if out and target and ranks.index() == 0 and not result.save(out, overwrite=overwrite).samefile(target):
        target.unlink()
    return result


def _cells(case: Case) -> Cells:
    return {axis: cell(value) for axis, value in case.items()}


def _begin_journal(out: PathLike, meta: SweepMeta, done: dict[int, Cells], overwrite: bool) -> Path | None:
    """Has the first rank begin the journal. Returns its path, or None on a machine that cannot see it."""
    begun = None
    if ranks.index() == 0:
        for path in (out, target := store.unfinished_path(out)):
            store.check_target(path, Sweep._kind, overwrite)
        begun = str(target), journal.begin(target, meta, done)
    path, heading = ranks.gather(begun)[0]
    return Path(path).resolve() if starts_with(path, heading) else None


def _resumed(resume: Sweep | PathLike, meta: SweepMeta, cases: list[Case]) -> dict[int, Cells]:
    if isinstance(resume, Sweep):
        return _rows_to_keep(resume, meta, cases)
    with suppress(Error):  # a later run that was ended early left its rows beside a finished sweep
        return _rows_to_keep(Sweep._open(store.unfinished_path(resume)), meta, cases)
    return _rows_to_keep(Sweep._open(resume), meta, cases)


def name_of(function: Function) -> str:
    return getattr(function, "__name__", type(function).__name__)


def meta_for(request: SweepRequest, cases: list[Case]) -> SweepMeta:
    """Returns the `meta` of a sweep that is about to start."""
    checker, function = request.checker, request.checker.implementation
    stated = {name: value for name, value in vars(checker.kernel).items() if name not in _NO_PART_OF_A_CASE}
    return {
        **provenance(checker.device, checker.seed),
        "kernel": checker.kernel.name,
        "implementation": request.backend or name_of(function),
        "backend": request.backend,
        "code": code_digest([function, checker.kernel.reference, checker.kernel.inputs]),
        "record": code_digest(stated),
        "accumulate": checker.accumulate,
        "rules": list(checker.rules),
        "deterministic": checker.deterministic,
        "axes": list(axes_of(checker.kernel)),
        "cases": len(cases),
        "interrupted": False,
        "timeout": request.timeout,
    }


def _rows_to_keep(earlier: Sweep, meta: SweepMeta, cases: list[Case]) -> dict[int, Cells]:
    """Returns an earlier sweep's rows by the numbers of their cases, and refuses one with other settings."""
    before, now = _settings(earlier.meta), _settings(meta)
    if changed := [name for name in _SETTINGS if before.get(name) != now[name]]:
        what = "Kernel" if changed[0] == "record" else changed[0]
        raise Error(f"That sweep cannot be resumed, as its {what} was not this one's. Start afresh.")

    def key_of(row: Mapping[str, object]) -> str:
        return identity({axis: redact_label(cell(row[axis])) for axis in meta["axes"]})

    rows = {key_of(row): row for row in earlier._rows()}
    return {
        number: rows[key] | _cells(case) for number, case in enumerate(cases) if (key := key_of(case)) in rows
    }


def _settings(meta: SweepMeta) -> Mapping[str, object]:
    kind = meta["device"].partition(":")[0]  # any card of the kind will do
    return {"reduced_precision": [], **redact(meta), "device": kind}
