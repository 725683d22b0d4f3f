"""The columns, statuses, codes and `meta` of a sweep."""

from typing import Literal, get_args

from nbpkg.results.provenance import Provenance

Status = Literal["pass", "fail", "error", "unsupported", "inconclusive"]
STATUSES: tuple[Status, ...] = get_args(Status)
FAILED = ("fail", "error")
UNJUDGED = ("unsupported", "inconclusive")  # neither right nor wrong
COLUMNS = {
    "status": "str",
    "max_abs_err": "float64",
    "time_ms": "float64",
    "deterministic": "boolean",
    "message": "str",
}
MEASURES = ("error", "allowed", "ratio")  # more columns, which are renamed if an axis has their name
CODES = "(codes)"  # the key of a row's codes among its cells, which no axis can have


class Code:
    """What is known of a case besides its status. Its message says the same in words."""

    EMPTY = "empty"  # the result has no elements, so a pass checks no value
    REDUCED = "reduced_precision"  # the tolerance allows for TF32 or HF32
    PERTURBED_INPUTS = "perturbed_inputs"  # the tolerance comes from the reference in float64
    REFERENCE_FAILED = "reference_failed"
    LARGE_ERROR = "large_error"  # it is inconclusive, and the result is more than a few percent off
    NO_HUGE_STRIDE = "no_huge_stride"  # it is unsupported, for lack of memory
    EARLIER_CALLS = "earlier_calls"  # it fails, and at other sizes does so only after an earlier case
    # Only for a model's call:
    NOT_JUDGED = "not_judged"
    RANDOM = "random"  # not judged, since it uses the RNG
    COLLECTIVE = "collective"  # not judged, since it is a collective
    DROPOUT_OFF = "dropout_off"
    HALF_SUMS = "half_sums"
    RANDOM_VALUES = "random_values"  # random values replaced operands that were all zeros
    ALL_RANDOM_VALUES = "all_random_values"  # they replaced all floating-point operands


class SweepMeta(Provenance):
    """What a sweep checked, and how."""

    kernel: str
    implementation: str  # the name of the backend or of the function
    backend: str | None  # None for a function
    code: str  # a digest of the implementation, the reference and the input function
    record: str | None  # a digest of the Kernel's other fields, if that is known
    accumulate: str
    rules: list[str]
    deterministic: bool
    axes: list[str]
    cases: int  # as requested, whether or not they were reached
    interrupted: bool
    timeout: float | None  # None unless isolated


def measure_columns(axes: list[str]) -> dict[str, str]:
    """Returns the column of each of `MEASURES`: its own name, or with a `_` after it if an axis has that."""
    return {name: f"{name}_" if name in axes else name for name in MEASURES}
