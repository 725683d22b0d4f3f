"""The base of every result."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import pandas as pd

from nbpkg.errors import Error
from nbpkg.results import display, store
from nbpkg.results.origin import Origin
from nbpkg.results.sharing import redact_label
from nbpkg.results.verdict import Finding, Verdict
from nbpkg.runtime.files import PathLike, as_path, check_output, opening, write_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

Kind = TypeVar("Kind", bound="Result")
FINDING_COLUMNS = {field.name: "str" for field in fields(Finding)}
NPU_UNUSABLE = Finding(
    "npu_unusable",
    "inconclusive",
    "This ran on the CPU, because torch_npu is installed but no NPU can be used.",
    'Run `nbpkg doctor` to see why. If you do mean the CPU, pass `device="cpu"` or set NBPKG_DEVICE=cpu.',
)


class NotOk(Error, AssertionError):
    """An assertion, so that test runners count it as a failure and not as an error."""


def typed_table(rows: Sequence[Mapping[str, Any]], axes: list[str], columns: dict[str, str]) -> pd.DataFrame:
    """Returns a table whose columns have the same types whatever is missing from it. Axes keep their own."""
    series = {axis: pd.Series([row[axis] for row in rows]) for axis in axes}
    for name, dtype in columns.items():
        series[name] = pd.Series([row.get(name, "" if dtype == "str" else None) for row in rows], dtype=dtype)
    return pd.DataFrame(series)


class Result(ABC):
    """A table, with what it takes to trust it, show it, save it and compare it."""

    _kind: ClassVar[str]  # its name in a saved file
    _columns: ClassVar[dict[str, dict[str, str]]]  # of each table, with their types, besides a grid's axes
    _compared: ClassVar[tuple[str, ...]]  # the columns that `compare` sets side by side
    _headline_is_measured: ClassVar[bool] = False  # whether its words too differ between runs
    meta: Origin

    def __init__(self, tables: dict[str, pd.DataFrame], meta: Mapping[str, Any]) -> None:
        self._tables = {"findings": typed_table([], [], FINDING_COLUMNS), **tables}
        self.meta = cast(Origin, meta)

    @classmethod
    def _open(cls: type[Kind], path: PathLike, saved: store.Saved | None = None) -> Kind:
        """Returns the result of this kind that a file holds. `saved` is its content, if that has been read."""
        saved = saved or store.read(path)
        if saved.kind != cls._kind:
            raise Error(f"This needs a {cls._kind}, and {path} holds a result of the kind {saved.kind!r}.")
        with store.damage_in(path):  # a missing part is better found now than at first use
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
        """Returns a widget to look through the result with."""

    @abstractmethod
    def _keys(self) -> list[str]:
        """Returns the columns that say what a row is about."""

    @abstractmethod
    def _judge(self, findings: list[Finding]) -> Verdict:
        """Returns the verdict, which includes these findings from the run itself."""

    @abstractmethod
    def _details(self) -> list[str]:
        """Returns the HTML that follows the verdict."""

    @property
    def verdict(self) -> Verdict:
        """The answer: its `status`, a `headline` and the `findings`."""
        findings = self._kept_findings()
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

    def _kept_findings(self) -> list[Finding]:
        return [Finding(**row) for row in self._tables["findings"].to_dict("records")]

    def _add_findings(self, findings: Iterable[Finding]) -> None:
        """Keeps what only the run itself could know, such as what it left out, with the result."""
        rows = [*self._tables["findings"].to_dict("records"), *map(asdict, findings)]
        self._tables["findings"] = typed_table(rows, [], FINDING_COLUMNS).drop_duplicates(ignore_index=True)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes one JSON file, which `nbpkg.load` opens on any machine, and returns its path.

        Only `overwrite=True` replaces a file of another kind. An interrupted result goes beside a finished one.
        """
        store.check_target(path, self._kind, overwrite)
        if self.meta.get("interrupted") and (beside := store.unfinished_path(path)) != as_path(path):
            warnings.warn(f"{path} keeps its finished result. This one goes to {beside}.", stacklevel=2)
            return self.save(beside, overwrite=overwrite)
        if as_path(path).suffix.lower() in (".csv", ".tsv", ".xlsx"):
            warnings.warn(
                f"{as_path(path).name} will hold JSON. For a spreadsheet, use `.to_csv`.", stacklevel=2
            )
        return write_text(path, store.dumps(self._kind, self._tables, self.meta, self._keys()))

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the table for a spreadsheet. Text that would run as a formula gets a leading apostrophe.

        Only `overwrite=True` replaces a file that is not such a table of this kind of result.
        """

        def is_such_a_table(file: Path) -> bool:
            header = opening(file, 2**16).decode("utf-8-sig", "replace").partition("\n")[0]
            return {*self._compared, "device"} <= set(header.strip().split(","))

        def inert(value: Any) -> Any:
            risky = isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n"))
            return f"'{value}" if risky else value

        check_output(path, is_such_a_table, overwrite=overwrite)
        table = self.table if "device" in self.table else self.table.assign(device=self.meta["device"])
        table = store.redacted(table, self._keys()).astype(object).map(inert).rename(columns=inert)
        text = table.to_csv(index=False, lineterminator="\r\n")
        return write_text(path, "\ufeff" + text)  # without the mark, Excel misreads Chinese

    def compare(self, other: "Result") -> pd.DataFrame:
        """Returns this result beside another, row by row. The other's columns end in `_other`."""
        if type(other) is not type(self):
            raise Error(f"A {type(self).__name__} cannot be compared with a {type(other).__name__}.")
        keys = [key for key in self._keys() if key in other._keys()]
        sides = []
        for result in (self, other):
            if result.table.duplicated(keys).any():
                extra = ", ".join(key for key in result._keys() if key not in keys)
                raise Error(f"The rows cannot be paired: only one of the results varies {extra}.")
            sides.append(result.table[[*keys, *self._compared]].assign(device=result.meta["device"]))
        for key in keys:  # a loaded result has its paths redacted, and a fresh one does not
            if any(
                set(map(redact_label, a[key])) & (set(b[key]) - set(a[key])) for a, b in (sides, sides[::-1])
            ):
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
        return f"{type(self).__name__} [{self.meta['device']}]: {self.verdict}"

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        """Returns what a notebook shows, and as metadata what a report lists in its summary."""
        verdict = self.verdict
        summary = {
            "headline": verdict.headline,
            "status": verdict.status,
            "origin": display.origin(self.meta),
        }
        return {"text/plain": str(verdict), "text/html": self._repr_html_()}, {"nbpkg": summary}

    def _repr_html_(self) -> str:
        origin = display.note(display.measured(display.origin(self.meta)))
        return display.card(self.verdict, [*self._details(), origin], self._headline_is_measured)
