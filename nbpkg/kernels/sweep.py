"""`nbpkg.sweep`."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from nbpkg.errors import Error, check_count, suggest
from nbpkg.kernels.cases import Case, Grid, axes_of, cases_of, identity
from nbpkg.kernels.checking.check import Checker, Row
from nbpkg.kernels.checking.isolation import Worker
from nbpkg.kernels.checking.other_rules import RULES
from nbpkg.kernels.golden.keys import code_digest
from nbpkg.kernels.record import Function, Kernel, default_backend
from nbpkg.kernels.result import Sweep
from nbpkg.results.grid import cell
from nbpkg.results.progress import progress_bar
from nbpkg.results.provenance import provenance
from nbpkg.runtime import ranks
from nbpkg.runtime.devices import choose_device
from nbpkg.runtime.files import PathLike
from nbpkg.runtime.randomness import save_random_state

BUILT_IN = {
    "group_points": "group_points.record",
    "three_interpolate": "three_interpolate",
    "scatter_max": "scatter_max",
}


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

    An interrupt returns the rows so far.
    """
    job = Job.of(kernel, implementation, device, seed, accumulate, rules, deterministic, isolate, timeout)
    earlier = resume if resume is None or isinstance(resume, Sweep) else Sweep._open(resume)
    return job.run(cases_of(job.checker.kernel, grid), earlier, progress)


def find_kernel(kernel: str | Kernel) -> Kernel:
    if isinstance(kernel, Kernel):
        return kernel
    if not isinstance(kernel, str) or kernel not in BUILT_IN:
        raise Error(f"{kernel!r} is neither a Kernel nor a built-in one. {suggest(kernel, BUILT_IN)}")
    return pkgutil.resolve_name(f"nbpkg.kernels.ops.{BUILT_IN[kernel]}:KERNEL")


@dataclass
class Job:
    """What `sweep` was asked. A Sweep keeps it, to replay a case."""

    checker: Checker
    backend: str | None
    timeout: float | None  # None unless isolated

    @classmethod
    def of(
        cls,
        kernel: str | Kernel,
        implementation: str | Function | None,
        device: str | torch.device | None,
        seed: int,
        accumulate: str,
        rules: Sequence[str],
        deterministic: bool,
        isolate: bool,
        timeout: float,
    ) -> "Job":
        kernel, device = find_kernel(kernel), choose_device(device)
        check_count("seed", seed, least=0)
        if accumulate not in ("float32", "input"):
            raise Error(f"`accumulate` cannot be {accumulate!r}. {suggest(accumulate, ['float32', 'input'])}")
        rules = [rules] if isinstance(rules, str) else list(rules)
        if unknown := [rule for rule in rules if rule not in RULES]:
            raise Error(f"There is no rule {unknown[0]!r}. {suggest(unknown[0], RULES)}")
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise Error(f"`timeout` must be a positive number of seconds. Got {timeout!r}.")
        backend = None
        if not callable(implementation):
            if not kernel.backends:
                raise Error(f"Kernel {kernel.name!r} has no back ends. Pass a function as `implementation`.")
            backend = (
                default_backend(kernel.backends, device) if implementation is None else str(implementation)
            )
            if backend not in kernel.backends:
                raise Error(f"{kernel.name} has no back end {backend!r}. {suggest(backend, kernel.backends)}")
            implementation = kernel.backends[backend]
        checker = Checker(kernel, implementation, device, int(seed), accumulate, rules, bool(deterministic))
        return cls(checker, backend, timeout if isolate else None)

    @contextmanager
    def checking(self) -> Iterator[Callable[[Case], Row]]:
        with ExitStack() as stack:
            stack.callback(save_random_state(self.checker.device))
            if self.timeout is None:
                yield self.checker.check
            else:
                stack.callback((worker := Worker(self.checker, self.timeout)).close)
                yield worker.check

    def settings(self) -> dict[str, Any]:
        """What must not change between a sweep and its resumption."""
        checker, function = self.checker, self.checker.implementation
        return {
            "kernel": checker.kernel.name,
            "implementation": self.backend or getattr(function, "__name__", type(function).__name__),
            "backend": self.backend,
            "code": code_digest([function, checker.kernel.reference, checker.kernel.inputs]),
            "device": str(checker.device),
            "seed": checker.seed,
            "accumulate": checker.accumulate,
            "rules": list(checker.rules),
            "deterministic": checker.deterministic,
            "axes": list(axes_of(checker.kernel)),
        }

    def run(self, cases: list[Case], earlier: Any, progress: bool) -> Sweep:
        settings = self.settings()
        done = {} if earlier is None else _rows_of(earlier, settings)
        mine = cases[ranks.index() :: ranks.count()]
        title = f"sweeping {settings['kernel']}"
        with suppress(KeyboardInterrupt), progress_bar(len(mine), title, "case", progress) as bar:  # noqa: SIM117
            with self.checking() as check:
                for case in mine:
                    if identity(case) not in done:
                        done[identity(case)] = check(case)
                    bar.update()
        done = {key: row for part in ranks.gather(done) for key, row in part.items()}
        finished = [case for case in cases if identity(case) in done]
        rows = [
            done[identity(case)] | {axis: cell(value) for axis, value in case.items()} for case in finished
        ]
        meta = provenance(self.checker.device, self.checker.seed) | settings
        meta |= {"cases": len(cases), "interrupted": len(rows) < len(cases), "timeout": self.timeout}
        return Sweep._from_rows(rows, meta, self)


def _rows_of(earlier: Any, settings: dict[str, Any]) -> dict[str, Row]:
    if not isinstance(earlier, Sweep):
        raise Error(f"`resume` needs a sweep, not a {type(earlier).__name__}.")
    if earlier.meta["device"].partition(":")[0] == settings["device"].partition(":")[0]:
        settings = settings | {"device": earlier.meta["device"]}  # any card of the kind will do
    if changed := [name for name, value in settings.items() if earlier.meta[name] != value]:
        raise Error(f"That sweep cannot be resumed, as its {changed[0]} was not this one's. Start afresh.")
    rows = earlier.table.to_dict("records")
    return {identity({axis: row[axis] for axis in settings["axes"]}): row for row in rows}
