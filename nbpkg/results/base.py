"""`Result`, the base class of everything that nbpkg measures: tables, metadata and a verdict."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import pandas as pd

from nbpkg.errors import Error
from nbpkg.results import display, store
from nbpkg.results.migrations import migrate
from nbpkg.results.provenance import Origin
from nbpkg.results.sharing import redact_label
from nbpkg.results.tables import Columns, columns_of, typed_table
from nbpkg.results.verdict import NPU_UNUSABLE, Finding, Verdict
from nbpkg.runtime.files import PathLike, as_path, check_output, read_prefix, write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

R = TypeVar("R", bound="Result")
_FINDING_COLUMNS = columns_of(Finding)


class NotOk(Error, AssertionError):
    """An assertion, so that test runners count it as a failure and not as an error."""


class Result(ABC):
    """Tables and metadata that can be judged, shown, saved and compared.

    A subclass declares the attributes below, and implements the abstract methods.
    """

    _kind: ClassVar[str]  # its name in a saved file
    _columns: ClassVar[dict[str, Columns]]  # of each table, besides a grid's axes
    _key_columns: ClassVar[tuple[str, ...]] = ()  # with a grid's axes, they identify a row of `table`
    _compared: ClassVar[tuple[str, ...]]  # the columns that `compare` puts side by side
    _headline_is_measured: ClassVar[bool] = False  # whether the headline's words vary between runs
    meta: Origin

    def __init__(self, tables: dict[str, pd.DataFrame], meta: Mapping[str, Any]) -> None:
        self._tables = {"findings": typed_table([], _FINDING_COLUMNS), **tables}
        self.meta = cast(Origin, meta)

    @classmethod
    def _open(cls: type[R], path: PathLike, saved: store.Saved | None = None) -> R:
        """Loads a result of this kind. `saved` is the file's content, if that has been read already."""
        saved = saved or store.read(path)
        if saved.kind != cls._kind:
            raise Error(f"This needs a {cls._kind}, and {path} holds a result of the kind {saved.kind!r}.")
        with store.damage_in(path):  # a missing part is better found now than at first use
            migrate(saved, cls._columns)
            result = cls(saved.tables, saved.meta)
            for name, columns in cls._columns.items():
                saved.tables[name][list(columns)]  # raises if a column is missing
            result._repr_html_()
        return result

    @property
    def table(self) -> pd.DataFrame:
        """The result's main table."""
        return self._tables["table"]

    @abstractmethod
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the result, on `ax` if one is given."""

    @abstractmethod
    def explore(self) -> "Explorer":
        """Returns a widget for browsing the result."""

    @abstractmethod
    def _judge(self, findings: list[Finding]) -> Verdict:
        """Returns the verdict, which includes these findings from the run itself."""

    @abstractmethod
    def _details(self) -> list[str]:
        """Returns the HTML that follows the verdict."""

    @property
    def verdict(self) -> Verdict:
        """The answer: its `status`, a `headline` and the `findings`."""
        findings = self._run_findings()
        if self.meta.get("npu_unusable"):
            findings.append(NPU_UNUSABLE)
        return self._judge(findings)

    @property
    def ok(self) -> bool:
        """Whether the verdict's status is "pass"."""
        return self.verdict.status == "pass"

    def assert_ok(self) -> None:
        """Raises an AssertionError with the verdict, unless that is a pass."""
        if not self.ok:
            raise NotOk(repr(self))

    def _keys(self) -> list[str]:
        return [*cast(list[str], self.meta.get("axes", [])), *self._key_columns]

    def _run_findings(self) -> list[Finding]:
        return [Finding(**row) for row in self._tables["findings"].to_dict("records")]

    def _add_findings(self, findings: Iterable[Finding]) -> None:
        """Stores findings that the tables cannot show, such as what the run skipped."""
        rows = [*self._tables["findings"].to_dict("records"), *map(asdict, findings)]
        self._tables["findings"] = typed_table(rows, _FINDING_COLUMNS).drop_duplicates(ignore_index=True)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes one JSON file, which `nbpkg.load` opens on any machine, and returns its path.

        Only `overwrite=True` replaces a file of another kind. An interrupted result goes beside a finished one.
        """
        store.check_target(path, self._kind, overwrite)
        if self.meta.get("interrupted") and (beside := store.unfinished_path(path)) != as_path(path):
            warnings.warn(f"{path} keeps its finished result. This one goes to {beside}.", stacklevel=2)
            return self.save(beside, overwrite=overwrite)
        if as_path(path).suffix.lower() in (".csv", ".tsv", ".xlsx"):
            warnings.warn(f"{path} will hold JSON. For a spreadsheet, use `.to_csv`.", stacklevel=2)
        return write_text(path, store.dumps(self._kind, self._tables, self.meta, self._keys()))

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the table for a spreadsheet. Text that would run as a formula gets a leading apostrophe.

        Only `overwrite=True` replaces a file that is not such a table of this kind of result.
        """

        def is_such_a_table(file: Path) -> bool:
            header = read_prefix(file, 2**16).decode("utf-8-sig", "replace").partition("\n")[0]
            return {*self._compared, "device"} <= set(header.strip().split(","))

        def escape_formula(value: Any) -> Any:
            risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
            return f"'{value}" if risky else value

        check_output(path, is_such_a_table, overwrite=overwrite)
        table = self.table if "device" in self.table else self.table.assign(device=self.meta["device"])
        table = (
            store.redacted(table, self._keys())
            .astype(object)
            .map(escape_formula)
            .rename(columns=escape_formula)
        )
        text = table.to_csv(index=False, lineterminator="\r\n")
        return write_text(path, "\ufeff" + text)  # without a BOM, Excel misreads Chinese

    def compare(self, other: "Result") -> pd.DataFrame:
        """Returns this result beside another, row by row. The other's columns end in `_other`."""
        if not isinstance(other, Result) or other._kind != self._kind:
            raise Error(f"A {self._kind.capitalize()} cannot be compared with a {type(other).__name__}.")
        keys = [key for key in self._keys() if key in other._keys()]
        sides = []
        for result in (self, other):
            if result.table.duplicated(keys).any():
                extra = ", ".join(key for key in result._keys() if key not in keys)
                raise Error(f"The rows cannot be paired: only one of the results varies {extra}.")
            sides.append(result.table[[*keys, *self._compared]].assign(device=result.meta["device"]))
        for key in keys:  # a loaded result has its paths redacted, and a fresh one does not
            values = [set(side[key]) for side in sides]
            if any(set(map(redact_label, a)) & (b - a) for a, b in (values, values[::-1])):
                sides = [side.assign(**{key: side[key].map(redact_label)}) for side in sides]
        mixed = {key: object for key in keys if sides[0][key].dtype != sides[1][key].dtype}
        left, right = (side.astype(mixed) for side in sides)
        order = pd.concat([left[keys], right[keys]]).drop_duplicates()
        both = order.merge(left, "left", keys).merge(right, "left", keys, suffixes=("", "_other"))
        return both[keys + [name + end for name in (*self._compared, "device") for end in ("", "_other")]]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Result) or type(other) is not type(self):
            return NotImplemented
        same_parts = self.meta == other.meta and self._tables.keys() == other._tables.keys()
        return same_parts and all(table.equals(other._tables[name]) for name, table in self._tables.items())

    def __repr__(self) -> str:
        return f"{self._kind.capitalize()} [{self.meta['device']}]: {self.verdict}"

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns what a notebook shows, and as metadata what a report lists in its summary."""
        verdict, origin = self.verdict, display.origin(self.meta)
        summary = {"headline": verdict.headline, "status": verdict.status, "origin": origin}
        return {"text/plain": str(verdict), "text/html": self._repr_html_()}, {"nbpkg": summary}

    def _repr_html_(self) -> str:
        origin = display.measured_note(display.origin(self.meta))
        return display.card(self.verdict, [*self._details(), origin], self._headline_is_measured)
