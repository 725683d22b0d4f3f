"""`nbpkg.sweep_tests`, which turns each case of a sweep into a pytest test."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from nbpkg.errors import require
from nbpkg.kernels.cases import Case, Grid, case_cells, cases_of
from nbpkg.kernels.checking.checker import Checker, make_checker
from nbpkg.kernels.checking.isolation import Worker, checking
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.columns import FAILED, UNJUDGED, Code
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.kernels.result import Sweep
from nbpkg.kernels.sweep import meta_for
from nbpkg.results.grid import cell, point_name
from nbpkg.results.verdict import Verdict


def sweep_tests(
    kernel: str | Kernel,
    *,
    implementation: str | Function | None = None,
    grid: Grid | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
    accumulate: str = "float32",
    deterministic: bool = False,
    isolate: bool = False,
    timeout: float = 300,
) -> Callable[..., None]:
    """Makes a pytest test of each case of a sweep. The run succeeds only if the sweep would pass.

    An unsupported or inconclusive case is skipped with its reason, unless no selected case of its direction passes.

    Args:
        kernel: A built-in's name, or a Kernel.
        implementation: A backend's name, or a function with the operator's signature.
        grid: Axes and their values, or a list of such grids. With no grid, the kernel's acceptance grid.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        seed: The inputs depend only on this and on the case.
        accumulate: "input" allows half-precision dtypes to accumulate in their own precision.
        deterministic: Fail a case whose two runs differ.
        isolate: Run in another process, so that a crash or a hang fails one test.
        timeout: With `isolate`, the seconds that one case may take.

    Returns:
        A parametrised test, to assign to a module-level name that starts with `test`. A case runs when its test does.

    Example:
        >>> test_group_points = nbpkg.sweep_tests("group_points", implementation="torch", grid={"C": [3, 8]})
    """
    pytest = require("pytest", "pytest")
    checker = make_checker(
        kernel, implementation, device, seed, accumulate, (), deterministic, isolate, timeout
    )
    cases = cases_of(checker.kernel, grid)
    worker = Worker(checker, timeout) if isolate else None  # it starts with the first case
    rows: dict[int, Row] = {}
    meta = meta_for(checker, cases)

    def row_of(case: Case) -> Row:
        if id(case) not in rows:
            with nullcontext(worker.check) if worker else checking(checker, None) as check:
                rows[id(case)] = check(case)
        return rows[id(case)]

    def really_passes(case: Case) -> bool:
        return row_of(case).status == "pass" and Code.EMPTY not in row_of(case).codes

    def verdict_on(case: Case, selected: list[Case]) -> Verdict:
        """Returns the verdict of a sweep of this case, plus a similar one that passes if there is any."""
        similar = [each for each in selected if each["direction"] == case["direction"] and each is not case]
        if row_of(case).status != "unsupported":
            similar = [each for each in similar if each["dtype"] == case["dtype"]]
        other = next(filter(really_passes, [case, *similar]), case)
        shown = [case] if other is case else [case, other]
        cells = [row_of(each).cells(meta["axes"]) | case_cells(each) for each in shown]
        return Sweep._from_rows(cells, meta, None).verdict

    def test(case: Case, request: Any) -> None:
        if worker:
            request.node.parent.addfinalizer(worker.close)  # one process serves all of a module's cases
        rows.pop(id(case), None)
        request.node.user_properties.append(("device", str(checker.device)))
        row = row_of(case)
        if row.status in FAILED:
            pytest.fail(_report(checker, case, row), pytrace=False)
        items = request.session.items if row.status != "pass" or row.codes else []
        selected = [item.callspec.params["case"] for item in items if getattr(item, "function", None) is test]
        if (verdict := verdict_on(case, selected or cases)).status != "pass":
            pytest.fail(str(verdict), pytrace=False)
        if row.status in UNJUDGED:
            pytest.skip(f"{row.status}: {row.message} (on {checker.device})")

    return pytest.mark.parametrize("case", cases, ids=_ids(cases))(test)


def _ids(cases: list[Case]) -> list[str]:
    """Names each case by the axes that vary, in characters that `-k` takes, the same in every process."""

    def word(value: Any) -> str:
        without_address = re.sub(r" at 0x\w+", "", str(cell(value)))
        return re.sub(r"[^\w.+-]+", "_", without_address).strip("_")

    axes = list(cases[0]) if cases else []
    varied = [axis for axis in axes if len({cell(case[axis]) for case in cases}) > 1] or ["dtype"]
    return ["-".join(f"{axis}:{word(case[axis])}" for axis in varied) for case in cases]


def _report(checker: Checker, case: Case, row: Row) -> str:
    lines = [
        f"{row.status}: {row.message}",
        f"{checker.kernel.name} on {checker.device}, seed {checker.seed}, with {point_name(case)}",
    ]
    for each in row.worst[:3]:
        lines.append(f"{each.tensor} at {each.position} is {each.got:.8g}, not {each.expected:.8g}")
    return "\n".join(lines)
