"""The outcome of one case, as a row of a sweep's table."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpkg.kernels.columns import CODES, COLUMNS, Status, measure_columns


class WrongElement(NamedTuple):
    """An element of a result that is further from its exact value than is allowed."""

    tensor: str
    position: tuple[int, ...]
    got: float
    expected: float
    error: float
    allowed: float


@dataclass
class Row:
    """The outcome of one case. Anything that was not measured is None."""

    status: Status
    message: str
    max_abs_err: float | None = None
    time_ms: float | None = None
    deterministic: bool | None = None
    error: float | None = None  # of the result with the highest `ratio`
    allowed: float | None = None
    ratio: float | None = None
    worst: list[WrongElement] = field(default_factory=list)
    codes: list[str] = field(default_factory=list)
    verdicts: dict[str, str] = field(default_factory=dict)  # of the other rules, by name

    def cells(self, axes: list[str]) -> dict[str, Any]:
        """Returns the row's values by column."""
        measures = {column: getattr(self, name) for name, column in measure_columns(axes).items()}
        values = {column: getattr(self, column) for column in COLUMNS}
        return values | measures | self.verdicts | {CODES: self.codes}
