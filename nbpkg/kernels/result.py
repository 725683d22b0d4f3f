"""What `nbpkg.sweep` returns."""

from collections.abc import Mapping
from html import escape
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pandas as pd

from nbpkg.errors import Error
from nbpkg.kernels import views
from nbpkg.kernels.explain import common_ground
from nbpkg.results import display
from nbpkg.results.base import Result, typed_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.kernels.record import Function, Kernel
    from nbpkg.kernels.replay import Replay
    from nbpkg.kernels.sweep import Job
    from nbpkg.results.explorer import Explorer

COLUMNS = {
    "status": "str",
    "max_abs_err": "float64",
    "time_ms": "float64",
    "deterministic": "boolean",
    "message": "str",
}


class NotOk(Error, AssertionError):
    """An assertion, so that test runners count it as a failure and not as an error."""


class Sweep(Result):
    """An operator's verdicts. `table` has a row for each case."""

    _kind, _columns = "sweep", {"table": COLUMNS}
    _compared = ("status", "max_abs_err", "time_ms")
    _job: "Job | None" = None

    @classmethod
    def _from_rows(cls, rows: list[dict[str, Any]], meta: dict[str, Any], job: "Job") -> "Sweep":
        columns = COLUMNS | dict.fromkeys(meta["rules"], "str")
        result = cls({"table": typed_table(rows, meta["axes"], columns)}, meta)
        result._job = job
        return result

    @property
    def failures(self) -> pd.DataFrame:
        """The cases whose status is `fail` or `error`."""
        return self.table[self.table.status.isin(["fail", "error"])]

    @property
    def ok(self) -> bool:
        """The sweep finished, something passed, and nothing failed."""
        return bool(
            (self.table.status == "pass").any() and self.failures.empty and not self.meta["interrupted"]
        )

    def assert_ok(self) -> None:
        if not self.ok:
            shown = self.failures if len(self.failures) else self.table[self.table.status != "pass"]
            rows = shown[[*views.varied(self), "status", "message"]].head(5)
            raise NotOk(f"{self!r}\n{rows.to_string()}" if len(rows) else repr(self))

    def replay(
        self,
        case: "int | Mapping[str, Any] | pd.Series | None" = None,
        *,
        shrink: bool = True,
        implementation: "str | Function | None" = None,
        kernel: "Kernel | None" = None,
        device: Any = None,
    ) -> "Replay":
        """Runs one case again, on the same inputs.

        Args:
            case: A row of the table, its index, or axis values. By default the first failure.
            shrink: Whether to look for a smaller case that fails too.
            implementation: Another one to try. A loaded sweep needs it again, unless it was a back end.
            kernel: A loaded sweep needs it again, unless it is built in.
            device: Another one to try.
        """
        from nbpkg.kernels.replay import job_from, replay

        job = self._job
        if job is None or implementation or kernel or device:
            if job:
                kernel = kernel or job.checker.kernel
                implementation = implementation or job.backend or job.checker.implementation
            job = job_from(self.meta, kernel, implementation, device or self.meta["device"])
        return replay(job, self._point(case), shrink)

    def _point(self, case: Any) -> dict[str, Any]:
        if case is None:
            if self.failures.empty:
                raise Error("No case failed. Say which one to replay, by its index in the table.")
            case = self.failures.index[0]
        if isinstance(case, Integral) and case in self.table.index:
            case = self.table.loc[[case]].to_dict("records")[0]
        case = case._asdict() if hasattr(case, "_asdict") else case  # from `itertuples`
        if not isinstance(case, Mapping | pd.Series):
            raise Error(
                f"{case!r} is neither axis values nor an index of the table's {len(self.table)} rows."
            )
        results = {"Index", *self.table.columns} - set(self.meta["axes"])
        return {axis: value for axis, value in case.items() if axis not in results}

    def plot(
        self, ax: "Axes | None" = None, *, x: str | None = None, y: str | None = None, metric: str = "status"
    ) -> "Axes":
        """A heat map of "status", "max_abs_err" or "time_ms" over two axes, by default the most telling."""
        return views.plot(self, ax, x, y, metric)

    def explore(self) -> "Explorer":
        return views.explore(self)

    def _keys(self) -> list[str]:
        return list(self.meta["axes"])

    def _verdict(self) -> tuple[str, bool]:
        counts = self.table.status.value_counts()
        told = ", ".join(f"{counts[status]:,} {status}" for status in views.STATUSES if status in counts)
        own = "" if self.meta["backend"] else f" ({self.meta['implementation']})"
        text = f"{self.meta['kernel']}{own} is {'right' if self.ok else 'not accepted'}"
        text += (
            f" in {display.plural(len(self.table), 'case')}"
            if counts.get("pass") == len(self.table)
            else f": {told or 'no cases'}"
        )
        text = text.replace("is right:", "is right wherever it ran:") + "."
        if self.meta["interrupted"]:
            text += (
                f" Interrupted, with {self.meta['cases'] - len(self.table):,} to go: pass it as `resume=`."
            )
        elif not counts.get("pass") and self.failures.empty:
            text += " Nothing ran."
        return f"{text} {common_ground(self.table, self.meta['axes'])}".strip(), self.ok

    def __repr__(self) -> str:
        return " ".join([super().__repr__(), *self._remarks()])

    def _remarks(self) -> list[str]:
        """What depends on the device even when all is well."""
        shaky = int((~self.table.deterministic).sum())
        reasons = self.table.message[self.table.status == "unsupported"].value_counts().head(3)
        remarks = [f"Not deterministic in {display.plural(shaky, 'case')}."] * bool(shaky)
        return remarks + [f"Unsupported in {display.plural(n, 'case')}: {why}" for why, n in reasons.items()]

    def _details(self) -> list[str]:
        parts, failures, rules = [], self.failures, self.meta["rules"]
        if len(failures):
            parts += [views.case_table(self, failures, ["status", *rules, "max_abs_err", "message"])]
        for rule in rules:
            missed = ((self.table.status == "fail") & self.table[rule].isin(["pass", "warning"])).sum()
            alarms = ((self.table.status == "pass") & (self.table[rule] == "fail")).sum()
            told = f"{rule} lets {missed} of the failures through, and rejects {alarms} of the passes."
            parts += [display.paragraph(escape(told))]
        about = "Implementation: {implementation}. Sums are held to {accumulate} accuracy.".format(
            **self.meta
        )
        return [*parts, display.note(display.measured(" ".join([about, *self._remarks()])))]
