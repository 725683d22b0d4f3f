"""`Sweep`, the result of `nbpkg.sweep`."""

import warnings
from collections.abc import Mapping
from html import escape
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias, TypeVar

import pandas as pd

from nbpkg.errors import Error
from nbpkg.kernels import heatmap, journal
from nbpkg.kernels.columns import (
    CODES,
    COLUMNS,
    FAILED,
    MEASURES,
    STATUSES,
    UNJUDGED,
    SweepMeta,
    measure_columns,
)
from nbpkg.kernels.verdict import verdict
from nbpkg.results import display, store
from nbpkg.results.base import Result
from nbpkg.results.grid import point_name
from nbpkg.results.tables import CODE_COLUMNS, codes_table, typed_table, varied
from nbpkg.results.verdict import Finding, Verdict
from nbpkg.runtime.files import PathLike

if TYPE_CHECKING:
    import torch
    from matplotlib.axes import Axes

    from nbpkg.kernels.checking.checker import Checker
    from nbpkg.kernels.kernel import Function, Kernel
    from nbpkg.kernels.replay import Replay
    from nbpkg.results.explorer import Explorer

S = TypeVar("S", bound="Sweep")
CaseLike: TypeAlias = int | Mapping[str, Any] | pd.Series
_OUTCOMES = {"pass": "passing"} | dict.fromkeys(FAILED, "failing") | dict.fromkeys(UNJUDGED, "unjudged")


class Sweep(Result):
    """An operator checked case by case. `table` has a row for each case."""

    _kind = "sweep"
    _columns: ClassVar = {"table": COLUMNS | dict.fromkeys(MEASURES, "float64"), "codes": CODE_COLUMNS}
    _compared = ("status", "max_abs_err", "time_ms")
    _case_columns: ClassVar[tuple[str, ...]] = ()  # those before `status`, if they are not just the axes
    _can_shrink: ClassVar[bool] = True
    _checker: "Checker | None" = None  # None after loading
    meta: SweepMeta

    @classmethod
    def _from_rows(cls: type[S], rows: list[dict[str, Any]], meta: SweepMeta, checker: "Checker | None") -> S:
        measures = dict.fromkeys(measure_columns(meta["axes"]).values(), "float64")
        columns = COLUMNS | measures | dict.fromkeys(meta["rules"], "str")
        table = typed_table(rows, columns, cls._case_columns or meta["axes"])
        result = cls({"table": table, "codes": codes_table(row[CODES] for row in rows)}, meta)
        result._checker = checker
        return result

    @classmethod
    def _open(cls: type[S], path: PathLike, saved: store.Saved | None = None) -> S:
        if saved is None and journal.is_journal(path):
            rows, meta = journal.read(path)
            with store.damage_in(path):
                version = store.VERSION if all(CODES in row for row in rows) else 3  # which had no codes
                tables = cls._from_rows([{CODES: [], **row} for row in rows], meta, None)._tables
                saved = store.Saved(cls._kind, version, tables, meta)
        return super()._open(path, saved)

    def _rows(self) -> list[dict[str, Any]]:
        """Returns the table's rows with their codes, as `_from_rows` takes them."""
        rows = self.table.astype(object).where(self.table.notna(), None).to_dict("records")
        codes = self._tables["codes"].groupby("row").code.agg(list)
        return [
            row | {CODES: codes.get(index, [])} for index, row in zip(self.table.index, rows, strict=True)
        ]

    @property
    def failures(self) -> pd.DataFrame:
        """The cases whose status is `fail` or `error`."""
        return self.table[self.table.status.isin(FAILED)]

    def replay(
        self,
        case: CaseLike | None = None,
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
            implementation: Another one to try. A loaded sweep needs it again, unless it was a backend.
            kernel: A loaded sweep needs it again, unless it is built in.
            device: Another one to try.

        Returns:
            The case's inputs, its worst elements, and the smallest case found that fails like it.
        """
        from nbpkg.kernels.replay import replay

        return replay(*self._rerun(case, implementation, kernel, device), shrink and self._can_shrink)

    def export(
        self,
        folder: PathLike,
        case: CaseLike | None = None,
        *,
        implementation: "str | Function | None" = None,
        kernel: "Kernel | None" = None,
        device: "str | torch.device | None" = None,
        overwrite: bool = False,
    ) -> Path:
        """Writes a failing case as its tensors and a script that reproduces it without nbpkg.

        Args:
            folder: A new or an empty folder.
            case: A row of the table, its index, or axis values, such as a replay's `smallest`.
                By default the first failure.
            implementation: A loaded sweep needs it again, unless it was a backend.
            kernel: A loaded sweep needs it again, unless it is built in.
            device: Another one to run the case on.
            overwrite: Whether to write into a folder that has other content.

        Returns:
            The folder, which holds `case.safetensors`, `case.json` and `reproduce.py`.
        """
        from nbpkg.kernels.export import export

        return export(*self._rerun(case, implementation, kernel, device), folder, overwrite)

    def compare(self, other: Result) -> pd.DataFrame:
        """Returns this sweep beside a later one, whose columns end in `_other`.

        `change` says how each case changed: "regressed", "fixed", "still passing", "still failing",
        "no longer judged", "newly passing", "newly failing", "still unjudged" or "unpaired". Sweeps of two kernels
        are refused. With other seeds or pass rules it warns, and a case that differs is "not comparable".
        """
        comparable = isinstance(other, Sweep) and same_settings(self.meta, other.meta)
        both = super().compare(other)
        pairs = zip(both.status, both.status_other, strict=True)
        column = "change_" if "change" in both else "change"  # an axis may have the name
        return both.assign(**{column: [_change(*pair, comparable) for pair in pairs]})

    def _rerun(
        self,
        case: CaseLike | None,
        implementation: "str | Function | None",
        kernel: "Kernel | None",
        device: "str | torch.device | None",
    ) -> "tuple[Checker, dict[str, Any]]":
        """Returns the checker and the grid point to run a case again with. Arguments override this sweep's own."""
        from nbpkg.kernels.replay import checker_for

        return checker_for(self.meta, self._checker, kernel, implementation, device), self._point(case)

    def _point(self, case: Any) -> dict[str, Any]:
        """Returns the axis values that the argument `case` selects."""
        if case is None:
            if self.failures.empty:
                raise Error("No case failed. Say which one you mean, by its index in the table.")
            case = self.failures.index[0]
        if isinstance(case, Integral) and case in self.table.index:
            case = self.table.loc[[case]].to_dict("records")[0]
        if hasattr(case, "_asdict"):  # from `itertuples`
            case = case._asdict()
        if not isinstance(case, Mapping | pd.Series):
            raise Error(f"{case!r} is neither axis values nor an index of the {len(self.table)} rows.")
        results = {"Index", *self.table.columns} - set(self.meta["axes"])
        return {axis: value for axis, value in case.items() if axis not in results}

    def plot(
        self, ax: "Axes | None" = None, *, x: str | None = None, y: str | None = None, metric: str = "status"
    ) -> "Axes":
        """Draws a heat map over two axes.

        Args:
            ax: Where to draw. By default, a new figure.
            x: The axis that runs across. By default, the one that best explains the failures.
            y: The axis that runs down. By default, the best of the others.
            metric: "status", "max_abs_err" or "time_ms".

        Returns:
            The Axes that it drew on.
        """
        return heatmap.plot(ax, self.table, self.meta, self._ranked_axes(), x, y, metric)

    def explore(
        self, *, implementation: "str | Function | None" = None, kernel: "Kernel | None" = None
    ) -> "Explorer":
        """Returns a widget that maps the failures over any two axes, lists the cases, and replays one.

        Args:
            implementation: What to replay. A loaded sweep needs it again, unless it was a backend.
            kernel: A loaded sweep needs it again to replay a case, unless it is built in.

        Returns:
            The widget.
        """
        from nbpkg.results.explorer import ANY, Explorer, Field, Pager, choice, filtered, filters

        axes, failing = self._ranked_axes(), "fail or error"
        status = choice("List", [ANY, failing, *STATUSES], value=failing if len(self.failures) else ANY)
        menus = filters(self.table, self._filter_columns())
        pager, case = Pager(status, *menus.values()), Field("Case", "")

        def view(x: str, y: str, status: str, page: str, **chosen: Any) -> list[str]:
            rows = filtered(self.table, chosen)
            shown, count = pager.page(rows if status == ANY else rows[rows.status.isin(status.split(" or "))])
            if case.value not in map(str, shown.index):
                case.value = next(iter(shown.index), "")
            cases = self._case_table(shown, ["status", "max_abs_err", "time_ms", "message"], len(shown))
            return [display.note("Failing cases, of those judged:"), heatmap.html(rows, x, y), cases, count]

        def replay() -> list[str]:
            index = case.integer(range(len(self.table)))
            return [self.replay(index, implementation=implementation, kernel=kernel)._repr_html_()]

        x, y = choice("Across", self._keys(), value=axes[0]), choice("Down", self._keys(), value=axes[1])
        title = f"Explorer of {self.meta['kernel']}'s sweep"
        explorer = Explorer(title, view, self.meta, x=x, y=y, status=status, **menus, page=pager)
        explorer.add_action("Replay", replay, case)
        return explorer

    def _ranked_axes(self) -> list[str]:
        """Returns the axes, starting with those that a heat map shows by default."""
        return heatmap.rank_axes(self.table, self.meta["axes"])

    def _filter_columns(self) -> list[str]:
        return varied(self.table, self.meta["axes"])

    def _describe_cases(self, rows: pd.DataFrame) -> tuple[list[str], dict[str, Any]]:
        """Returns the columns that distinguish these rows, and the values of other varied axes that they share."""
        distinct = varied(rows, self.meta["axes"])
        shared = [
            axis for axis in varied(self.table, self.meta["axes"]) if axis not in distinct and len(rows)
        ]
        return distinct, {axis: rows[axis].iloc[0] for axis in shared}

    def _case_table(self, rows: pd.DataFrame, results: list[str], limit: int = 5) -> str:
        """Returns the first rows as HTML. Shared values go above the table, to leave room for the message."""
        distinct, shared = self._describe_cases(rows.head(limit))
        varying = ["max_abs_err", "time_ms", "message", *measure_columns(self.meta["axes"]).values()]
        table = display.table(rows[distinct + results].reset_index(names="case"), varying, limit=limit)
        return display.note(escape(f"With {point_name(shared)}:")) + table if shared else table

    def _judge(self, findings: list[Finding]) -> Verdict:
        return verdict(self.table, self._tables["codes"], self.meta, findings)

    def _details(self) -> list[str]:
        parts, table, rules = [], self.table, self.meta["rules"]
        if len(self.failures):
            measures = measure_columns(self.meta["axes"]).values()
            parts.append(self._case_table(self.failures, ["status", *rules, *measures, "message"]))
        for rule in rules:
            missed = ((table.status == "fail") & table[rule].isin(["pass", "warning"])).sum()
            rejected = ((table.status == "pass") & (table[rule] == "fail")).sum()
            text = f"{rule} lets {missed} of the failures through, and rejects {rejected} of the passes."
            parts.append(display.paragraph(escape(text)))
        return parts


def same_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Returns whether two results had the same inputs and pass rule, and warns if not. Raises for two kernels."""
    if before["kernel"] != after["kernel"]:
        raise Error(f"These are results of different kernels: {before['kernel']!r} and {after['kernel']!r}.")
    differences = [
        f"`{name}` ({before.get(name)!r} and {after.get(name)!r})"
        for name in ("seed", "accumulate", "deterministic")
        if before.get(name) != after.get(name)
    ]
    # Digests of code are comparable only under the same Python. A timing has none.
    same_python = before["versions"].get("python") == after["versions"].get("python")
    if same_python and before.get("record") and after.get("record") and before["record"] != after["record"]:
        differences.append("the Kernel's inputs, reference or other fields")
    if differences:
        text = f"These results differ in {', and in '.join(differences)}, so they are not comparable."
        warnings.warn(text, stacklevel=3)
    return not differences


def _change(status: Any, other_status: Any, comparable: bool) -> str:
    """Returns how a case changed between two sweeps. A status is missing if that sweep lacks the case."""
    if pd.isna(status) or pd.isna(other_status):
        return "unpaired"
    before, after = _OUTCOMES[status], _OUTCOMES[other_status]
    if before == after:
        return f"still {after}"
    if not comparable:
        return "not comparable"
    if after == "unjudged":
        return "no longer judged"
    if before == "unjudged":
        return f"newly {after}"
    return "fixed" if after == "passing" else "regressed"
