"""`nbpkg.sweep_tests`."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from nbpkg.errors import require
from nbpkg.kernels.cases import Case, Grid, cases_of
from nbpkg.kernels.checking.isolation import Worker
from nbpkg.kernels.checking.row import Row
from nbpkg.kernels.columns import UNJUDGED, Code
from nbpkg.kernels.kernel import Function, Kernel
from nbpkg.kernels.replay import spelled
from nbpkg.kernels.request import SweepRequest
from nbpkg.kernels.result import Sweep
from nbpkg.kernels.sweep import meta_for
from nbpkg.results.grid import cell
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
    """Makes a pytest test of each case of a sweep. They are green only if the sweep's verdict would be a pass.

    An unsupported or inconclusive case is skipped with its reason, unless no chosen case of its direction passes.

    Args:
        kernel: A built-in's name, or a Kernel.
        implementation: A back end's name, or a function with the operator's signature.
        grid: Axes and their values, or a list of such grids. With no grid, the kernel's acceptance grid.
        device: By default `NBPKG_DEVICE`, else npu, cuda or cpu, whichever is present.
        seed: With the case, it alone decides the inputs.
        accumulate: "input" lets half types be summed in their own precision.
        deterministic: Fail a case whose two runs differ.
        isolate: Run in another process, so that a crash or a hang fails one test.
        timeout: With `isolate`, the seconds that one case may take.

    Returns:
        A parametrised test, to keep in a module under a name that begins with `test`. A case runs when its test does.

    Example:
        >>> test_group_points = nbpkg.sweep_tests("group_points", implementation="torch", grid={"C": [3, 8]})
    """
    pytest = require("pytest", "pytest")
    asked = SweepRequest.of(
        kernel,
        implementation,
        device,
        seed=seed,
        accumulate=accumulate,
        deterministic=deterministic,
        isolate=isolate,
        timeout=timeout,
    )
    cases = cases_of(asked.checker.kernel, grid)
    worker = Worker(asked.checker, timeout) if isolate else None  # it starts with the first case

    rows: dict[int, Row] = {}
    meta = meta_for(asked, cases)

    def row_of(case: Case) -> Row:
        if id(case) not in rows:
            with nullcontext(worker.check) if worker else asked.checking() as check:
                rows[id(case)] = check(case)
        return rows[id(case)]

    def verdict_on(case: Case, chosen: list[Case]) -> Verdict:
        """Returns that of a sweep of this case, and of as many like it as it takes to find one that passes."""
        alike = [each for each in chosen if each["direction"] == case["direction"] and each is not case]
        if row_of(case).status != "unsupported":
            alike = [each for each in alike if each["dtype"] == case["dtype"]]
        for other in [case, *alike]:
            if row_of(other).status == "pass" and Code.EMPTY not in row_of(other).codes:
                break
        shown = [case] if other is case or row_of(other).status != "pass" else [case, other]
        cells = [
            row_of(each).cells(meta["axes"]) | {axis: cell(each[axis]) for axis in each} for each in shown
        ]
        return Sweep._from_rows(cells, meta, None).verdict

    def test(case: Case, request: Any) -> None:
        if worker:
            request.node.parent.addfinalizer(worker.close)  # one process serves all of a module's cases
        rows.pop(id(case), None)
        request.node.user_properties.append(("device", str(asked.checker.device)))
        row = row_of(case)
        if row.status in ("fail", "error"):
            pytest.fail(_report(asked, case, row), pytrace=False)
        items = request.session.items if row.status != "pass" or row.codes else []
        chosen = [item.callspec.params["case"] for item in items if getattr(item, "function", None) is test]
        if (verdict := verdict_on(case, chosen or cases)).status != "pass":
            pytest.fail(str(verdict), pytrace=False)
        if row.status in UNJUDGED:
            pytest.skip(f"{row.status}: {row.message} (on {asked.checker.device})")

    return pytest.mark.parametrize("case", cases, ids=_ids(cases))(test)


def _ids(cases: list[Case]) -> list[str]:
    """Names each case by the axes that vary, in characters that `-k` takes, and alike in every process."""

    def word(value: Any) -> str:
        without_address = re.sub(r" at 0x\w+", "", str(cell(value)))
        return re.sub(r"[^\w.+-]+", "_", without_address).strip("_")

    axes = list(cases[0]) if cases else []
    varied = [axis for axis in axes if len({cell(case[axis]) for case in cases}) > 1] or ["dtype"]
    return ["-".join(f"{axis}:{word(case[axis])}" for axis in varied) for case in cases]


def _report(asked: SweepRequest, case: Case, row: Row) -> str:
    checker = asked.checker
    lines = [
        f"{row.status}: {row.message}",
        f"{checker.kernel.name} on {checker.device}, seed {checker.seed}, with {spelled(case)}",
    ]
    for each in row.worst[:3]:
        lines.append(f"{each.tensor} at {each.position} is {each.got:.8g}, not {each.expected:.8g}")
    return "\n".join(lines)
