"""What a sweep's table holds beside its axes."""

from typing import Literal, get_args

Status = Literal["pass", "fail", "error", "unsupported", "inconclusive"]
STATUSES: tuple[Status, ...] = get_args(Status)
UNJUDGED = ("unsupported", "inconclusive")  # neither right nor wrong
COLUMNS = {
    "status": "str",
    "max_abs_err": "float64",
    "time_ms": "float64",
    "deterministic": "boolean",
    "message": "str",
}
CODES = "(codes)"  # the key of a row's codes among its cells, which no axis can have
# What the sweep of a model has in place of a kernel's axes, and those of them that tell its rows apart.
CALL_COLUMNS = ["operator", "module", "shapes", "dtype", "direction", "calls", "npu", "arguments"]
CALL_AXES = ["operator", "shapes", "dtype", "direction", "arguments"]
MEASURES = ("error", "allowed", "ratio")


class Code:
    """What else is known of a case than its status. Its message says the same in words."""

    EMPTY = "empty"  # the result has no elements, so a pass says nothing of any value
    REDUCED = "reduced_precision"  # TF32 or its like was allowed for
    PERTURBED_INPUTS = "perturbed_inputs"  # the tolerance comes from the reference in float64
    REFERENCE_FAILED = "reference_failed"
    LARGE_ERROR = "large_error"  # it is inconclusive, and the result is more than a few percent off
    # Only for a model's call:
    NOT_JUDGED = "not_judged"
    RANDOM = "random"  # not judged, since it draws random numbers
    COLLECTIVE = "collective"  # not judged, since it is one
    DROPOUT_OFF = "dropout_off"
    HALF_SUMS = "half_sums"
    RANDOM_VALUES = "random_values"  # they took the place of operands of zeros
    ALL_RANDOM_VALUES = "all_random_values"  # of all floating operands


def measure_columns(axes: list[str]) -> dict[str, str]:
    """Returns the column of each of `MEASURES`: its own name, or with a `_` after it if an axis has that."""
    return {name: f"{name}_" if name in axes else name for name in MEASURES}
