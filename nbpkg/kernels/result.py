"""What `nbpkg.sweep` returns."""

from collections.abc import Mapping
from html import escape
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import pandas as pd

from nbpkg.errors import Error
from nbpkg.kernels import changes, heat, journal, views
from nbpkg.kernels import verdict as of_a_kernel
from nbpkg.kernels.columns import CALL_COLUMNS, CODES, COLUMNS, MEASURES, measure_columns
from nbpkg.kernels.meta import SweepMeta
from nbpkg.model_check.sweep import verdict as of_a_model
from nbpkg.results import display, store
from nbpkg.results.base import Result, typed_table
from nbpkg.results.codes import CODE_COLUMNS, codes_table
from nbpkg.results.migrations import codes_in
from nbpkg.results.verdict import Finding, Verdict
from nbpkg.runtime.files import PathLike

if TYPE_CHECKING:
    import torch
    from matplotlib.axes import Axes

    from nbpkg.kernels.kernel import Function, Kernel
    from nbpkg.kernels.replay import Replay
    from nbpkg.kernels.request import SweepRequest
    from nbpkg.model_check.sweep.judging import Calls
    from nbpkg.results.explorer import Explorer


class Sweep(Result):
    """An operator's verdicts. `table` has a row for each case."""

    _kind = "sweep"
    _columns: ClassVar = {
        "table": COLUMNS | dict.fromkeys(MEASURES, "float64"),
        "codes": CODE_COLUMNS,
    }
    _compared = ("status", "max_abs_err", "time_ms")
    _request: "SweepRequest | None" = None  # None once it has been saved and loaded
    _calls: "Calls | None" = None  # in its place, for a model
    meta: SweepMeta

    @classmethod
    def _from_rows(
        cls, rows: list[dict[str, Any]], meta: SweepMeta, request: "SweepRequest | None"
    ) -> "Sweep":
        measures = dict.fromkeys(measure_columns(meta["axes"]).values(), "float64")
        columns = COLUMNS | measures | dict.fromkeys(meta["rules"], "str")
        table = typed_table(rows, CALL_COLUMNS if "model" in meta else meta["axes"], columns)
        result = cls({"table": table, "codes": codes_table([row[CODES] for row in rows])}, meta)
        result._request = request
        return result

    @classmethod
    def _open(cls, path: PathLike, saved: store.Saved | None = None) -> "Sweep":
        if saved is None and journal.is_journal(path):
            rows, meta = journal.read(path)
            with store.damage_in(path):
                rows = [row if CODES in row else row | {CODES: codes_in(row["message"])} for row in rows]
                saved = store.Saved(cls._kind, cls._from_rows(rows, meta, None)._tables, meta)
        return super()._open(path, saved)

    def _rows(self) -> list[dict[str, Any]]:
        """Returns what `_from_rows` takes."""
        rows = self.table.astype(object).where(self.table.notna(), None).to_dict("records")
        codes = self._tables["codes"].groupby("row").code.agg(list)
        return [
            row | {CODES: codes.get(number, [])} for number, row in zip(self.table.index, rows, strict=True)
        ]

    @property
    def failures(self) -> pd.DataFrame:
        """The cases whose status is `fail` or `error`."""
        return self.table[self.table.status.isin(["fail", "error"])]

    def replay(
        self,
        case: "int | Mapping[str, Any] | pd.Series | None" = None,
        *,
        shrink: bool = True,
        implementation: "str | Function | None" = None,
        kernel: "Kernel | None" = None,
        device: "str | torch.device | None" = None,
    ) -> "Replay":
        """Runs one case again, on the same inputs.

        Args:
            case: A row of the table, its index, or axis values. By default the first failure.
            shrink: Whether to look for a smaller case that fails too.
            implementation: Another one to try. A loaded sweep needs it again, unless it was a back end.
            kernel: A loaded sweep needs it again, unless it is built in.
            device: Another one to try.

        Returns:
            The case's inputs, its worst elements, and the smallest case found that fails like it.
        """
        from nbpkg.kernels.replay import replay

        if "model" in self.meta:
            return replay(self._of_a_call(case, implementation, device), {}, shrink=False)
        return replay(self._asked(implementation, kernel, device), self._point(case), shrink)

    def export(
        self,
        folder: PathLike,
        case: "int | Mapping[str, Any] | pd.Series | None" = None,
        *,
        implementation: "str | Function | None" = None,
        kernel: "Kernel | None" = None,
        device: "str | torch.device | None" = None,
        overwrite: bool = False,
    ) -> Path:
        """Writes a failing case for someone who has no nbpkg: its tensors, and a script that reproduces it.

        Args:
            folder: A new or an empty folder.
            case: A row of the table, its index, or axis values, such as a replay's `smallest`.
                By default the first failure.
            implementation: A loaded sweep needs it again, unless it was a back end.
            kernel: A loaded sweep needs it again, unless it is built in.
            device: Another one to run the case on.
            overwrite: Whether to write into a folder that has other content.

        Returns:
            The folder, which holds `case.safetensors`, `case.json` and `reproduce.py`.
        """
        from nbpkg.kernels.export import export

        if "model" in self.meta:
            return export(self._of_a_call(case, implementation, device), {}, folder, overwrite)
        return export(self._asked(implementation, kernel, device), self._point(case), folder, overwrite)

    def compare(self, other: Result) -> pd.DataFrame:
        """Returns this sweep beside a later one, whose columns end in `_other`.

        `change` says what became of each case: "regressed", "fixed", "still passing", "still failing",
        "no longer judged", "newly passing", "newly failing", "still unjudged" or "unpaired". Sweeps of two kernels
        are refused. With other seeds or standards it warns, and a case that differs is "not comparable".
        """
        comparable = isinstance(other, Sweep) and changes.same_question(self.meta, other.meta)
        both = super().compare(other)
        pairs = zip(both.status, both.status_other, strict=True)
        column = "change_" if "change" in both else "change"  # an axis may have the name
        return both.assign(**{column: [changes.change(*pair, comparable) for pair in pairs]})

    def _asked(
        self,
        implementation: "str | Function | None",
        kernel: "Kernel | None",
        device: "str | torch.device | None",
    ) -> "SweepRequest":
        """Returns what this sweep was asked, with whatever is given in place of its own."""
        from nbpkg.kernels.replay import request_from

        request = self._request
        if request is None or implementation or kernel or device:
            if request:
                kernel = kernel or request.checker.kernel
                implementation = implementation or request.backend or request.checker.implementation
            request = request_from(self.meta, kernel, implementation, device or self.meta["device"])
        return request

    def _of_a_call(
        self, case: Any, implementation: "str | Function | None", device: "str | torch.device | None"
    ) -> "SweepRequest":
        """Returns the request to check one of a model's calls again."""
        from nbpkg.kernels.request import SweepRequest
        from nbpkg.runtime.devices import choose_device

        point = self._point(case)
        rows = self.table.index[(self.table[list(point)] == pd.Series(point, dtype=object)).all(axis=1)]
        if self._calls is None:
            raise Error(
                "A saved sweep of a model holds no tensors. Run `sweep_model` again to replay or export a call."
            )
        if not len(rows) or rows[0] not in self._calls.calls:
            raise Error("This process holds no such call." if len(rows) else f"No call has {point}.")
        if skip := self._calls.calls[rows[0]].not_judged:
            raise Error(f"That call cannot be made again: {skip.why}.")
        if isinstance(implementation, str):
            raise Error("A model's call has no back ends. Pass a function as `implementation`.")
        checker = self._calls.checker(rows[0], implementation).as_for(self._rows()[rows[0]][CODES])
        checker.device = choose_device(device or checker.device)
        return SweepRequest(checker, None, self.meta["timeout"])

    def _point(self, case: Any) -> dict[str, Any]:
        """Returns the axis values that the argument of `replay` stands for."""
        if case is None:
            if self.failures.empty:
                raise Error("No case failed. Say which one you mean, by its index in the table.")
            case = self.failures.index[0]
        if isinstance(case, Integral) and case in self.table.index:
            case = self.table.loc[[case]].to_dict("records")[0]
        if hasattr(case, "_asdict"):  # from `itertuples`
            case = case._asdict()
        if not isinstance(case, Mapping | pd.Series):
            raise Error(
                f"{case!r} is neither axis values nor an index of the table's {len(self.table)} rows."
            )
        results = {"Index", *self.table.columns} - set(self.meta["axes"])
        return {axis: value for axis, value in case.items() if axis not in results}

    def plot(
        self, ax: "Axes | None" = None, *, x: str | None = None, y: str | None = None, metric: str = "status"
    ) -> "Axes":
        """Draws a heat map over two axes.

        Args:
            ax: Where to draw. By default, a new figure.
            x: The axis that runs across. By default, the one that tells most about the failures.
            y: The axis that runs down. By default, the most telling of the others.
            metric: "status", "max_abs_err" or "time_ms".

        Returns:
            The Axes that it drew on.
        """
        return heat.plot(self, ax, x, y, metric)

    def explore(
        self, *, implementation: "str | Function | None" = None, kernel: "Kernel | None" = None
    ) -> "Explorer":
        """Returns a widget that maps the failures over any two axes, lists the cases, and replays one.

        Args:
            implementation: What to replay. A loaded sweep needs it again, unless it was a back end.
            kernel: A loaded sweep needs it again to replay a case, unless it is built in.

        Returns:
            The widget.
        """
        return views.explore(self, implementation=implementation, kernel=kernel)

    def _keys(self) -> list[str]:
        return list(self.meta["axes"])

    def _judge(self, findings: list[Finding]) -> Verdict:
        judge = of_a_model.verdict if "model" in self.meta else of_a_kernel.verdict
        return judge(self.table, self._tables["codes"], self.meta, findings)

    def _details(self) -> list[str]:
        parts, failures, rules = [], self.failures, self.meta["rules"]
        if len(failures):
            measures = measure_columns(self.meta["axes"]).values()
            parts += [views.case_table(self, failures, ["status", *rules, *measures, "message"])]
        if "model" in self.meta:
            parts.append(views.calls_to_mind(self))
        for rule in rules:
            missed = ((self.table.status == "fail") & self.table[rule].isin(["pass", "warning"])).sum()
            alarms = ((self.table.status == "pass") & (self.table[rule] == "fail")).sum()
            told = f"{rule} lets {missed} of the failures through, and rejects {alarms} of the passes."
            parts += [display.paragraph(escape(told))]
        return parts
