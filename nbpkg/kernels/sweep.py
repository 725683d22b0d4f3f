"""`nbpkg.sweep`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from nbpkg.errors import Error
from nbpkg.kernels.cases import Case, Grid, axes_of, cases_of, identity
from nbpkg.kernels.golden.keys import code_digest
from nbpkg.kernels.record import Function, Kernel
from nbpkg.kernels.request import SweepRequest
from nbpkg.kernels.result import Sweep, SweepMeta
from nbpkg.results.grid import cell
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.runtime import ranks
from nbpkg.runtime.files import PathLike

# What must not change between a sweep and its resumption.
_SETTINGS = (
    "kernel",
    "implementation",
    "backend",
    "code",
    "device",
    "seed",
    "accumulate",
    "rules",
    "deterministic",
    "axes",
)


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
    progress: bool = True,
) -> Sweep:
    """Checks an operator against a float64 reference on the CPU, case by case.

    Args:
        kernel: "group_points", "three_interpolate", "scatter_max", or a Kernel.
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
    earlier = resume if resume is None or isinstance(resume, Sweep) else Sweep._open(resume)
    return _run(request, cases_of(request.checker.kernel, grid), earlier, progress)


def _run(request: SweepRequest, cases: list[Case], earlier: Sweep | None, progress: bool) -> Sweep:
    meta = _describe(request, cases)
    done = {} if earlier is None else _rows_to_keep(earlier, meta)
    mine = cases[ranks.index() :: ranks.count()]
    with (
        suppress(KeyboardInterrupt),
        progress_bar(len(mine), f"sweeping {meta['kernel']}", "case", progress) as bar,
        request.checking() as check,
    ):
        for case in mine:
            if identity(case) not in done:
                done[identity(case)] = check(case).cells(meta["axes"])
            bar.update()
    done = {key: row for part in ranks.gather(done) for key, row in part.items()}
    rows = []
    for case in cases:
        if identity(case) in done:
            rows.append(done[identity(case)] | {axis: cell(value) for axis, value in case.items()})
    meta.update(provenance(request.checker.device, request.checker.seed))  # a back end may have loaded more
    meta["interrupted"] = len(rows) < len(cases)
    return Sweep._from_rows(rows, meta, request)


def _describe(request: SweepRequest, cases: list[Case]) -> SweepMeta:
    """Returns the `meta` of a sweep that is about to start."""
    checker, function = request.checker, request.checker.implementation
    return {
        **provenance(checker.device, checker.seed),
        "kernel": checker.kernel.name,
        "implementation": request.backend or getattr(function, "__name__", type(function).__name__),
        "backend": request.backend,
        "code": code_digest([function, checker.kernel.reference, checker.kernel.inputs]),
        "accumulate": checker.accumulate,
        "rules": list(checker.rules),
        "deterministic": checker.deterministic,
        "axes": list(axes_of(checker.kernel)),
        "cases": len(cases),
        "interrupted": False,
        "timeout": request.timeout,
    }


def _rows_to_keep(earlier: Sweep, meta: SweepMeta) -> dict[str, dict[str, Any]]:
    """Returns an earlier sweep's rows by the identity of their cases, and refuses one with other settings."""
    before, now = _settings(earlier.meta), _settings(meta)
    if changed := [name for name in _SETTINGS if before[name] != now[name]]:
        raise Error(f"That sweep cannot be resumed, as its {changed[0]} was not this one's. Start afresh.")
    rows = earlier.table.to_dict("records")
    return {identity({axis: row[axis] for axis in meta["axes"]}): row for row in rows}


def _settings(meta: SweepMeta) -> Mapping[str, object]:
    return {**meta, "device": meta["device"].partition(":")[0]}  # any card of the kind will do
