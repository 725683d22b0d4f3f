"""What a sweep keeps beside its table."""

from typing import Any, TypedDict

from nbpkg.results.origin import Provenance


class _Deviations(TypedDict, total=False):  # older files have none
    deviations: list[dict[str, Any]]  # each with `code`, `kind`, `operators`, `text` and `remedy`


class AboutAModel(_Deviations):
    """What only the sweep of a model has."""

    torch_npu: str | None  # what the `npu` column was read from
    stopped: str  # the error at which the step stopped, if it did
    finite: bool  # whether its loss was
    own_reference: list[str]  # custom operators that nothing judges but their own code


class _OfAModel(TypedDict, total=False):
    model: AboutAModel


class SweepMeta(Provenance, _OfAModel):
    """What a sweep checked, and how."""

    kernel: str
    implementation: str  # the name of the backend or of the function
    backend: str | None  # None for a function
    code: str  # a digest of the implementation, the reference and the maker of inputs
    record: str  # a digest of what the Kernel states about a case; older files have none
    accumulate: str
    rules: list[str]
    deterministic: bool
    axes: list[str]
    cases: int  # as asked for, whether or not they were reached
    interrupted: bool
    timeout: float | None  # None unless isolated
