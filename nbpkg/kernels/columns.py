"""What a sweep's table holds beside its axes."""

from typing import Literal, get_args

Status = Literal["pass", "fail", "error", "unsupported", "inconclusive"]
STATUSES: tuple[Status, ...] = get_args(Status)
UNJUDGED = ("unsupported", "inconclusive")  # neither right nor wrong
EMPTY = "the result has no elements"  # the message of a pass that says nothing of any value
COLUMNS = {
    "status": "str",
    "max_abs_err": "float64",
    "time_ms": "float64",
    "deterministic": "boolean",
    "message": "str",
}
NOT_JUDGED = "not judged: "  # how the message of a model's call begins, if nothing could judge it
ZEROS_FILLED = "with random values in place of an operand of zeros"
REDUCED = "judged at the reduced precision that the device's settings allow"
HALF_SUMS = "only as exact as a sum in half precision"
# What the sweep of a model has in place of a kernel's axes, and those of them that tell its rows apart.
CALL_COLUMNS = ["operator", "module", "shapes", "dtype", "direction", "calls", "npu", "arguments"]
CALL_AXES = ["operator", "shapes", "dtype", "direction", "arguments"]
MEASURES = ("error", "allowed", "ratio")


def measure_columns(axes: list[str]) -> dict[str, str]:
    """Returns the column of each of `MEASURES`: its own name, or with a `_` after it if an axis has that."""
    return {name: f"{name}_" if name in axes else name for name in MEASURES}
