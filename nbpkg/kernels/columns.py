"""What a sweep's table holds beside its axes."""

from typing import Literal, get_args

Status = Literal["pass", "fail", "error", "unsupported"]
STATUSES: tuple[Status, ...] = get_args(Status)
COLUMNS = {
    "status": "str",
    "max_abs_err": "float64",
    "time_ms": "float64",
    "deterministic": "boolean",
    "message": "str",
}
