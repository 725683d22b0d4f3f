"""What checking one case finds."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpkg.kernels.columns import COLUMNS, Status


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
    """The outcome of one case. What was not measured is None."""

    status: Status
    message: str
    max_abs_err: float | None = None
    time_ms: float | None = None
    deterministic: bool | None = None
    worst: list[WrongElement] = field(default_factory=list)
    verdicts: dict[str, str] = field(default_factory=dict)  # of the other rules, by name

    def cells(self) -> dict[str, Any]:
        """Returns what goes into a sweep's table, by column."""
        return {column: getattr(self, column) for column in COLUMNS} | self.verdicts
