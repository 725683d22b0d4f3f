"""What a Precision and a recording keep of how they were made."""

from typing import TypedDict

from nbpkg.results.origin import Provenance


class Recorded(Provenance):
    """Where and how a recording was made."""

    model: str
    dtype: str
    autocast: str | None
    loss: str
    modules: list[str] | None


class _Compared(TypedDict, total=False):
    recording: Recorded  # only if the reference was one


class PrecisionMeta(Provenance, _Compared):
    """A file from an earlier version has only the first three of these keys."""

    model: str
    reference: str
    dtype: str
    autocast: str | None
    loss: str
    modules: list[str] | None  # the part that was asked for
    never_called: list[str]
    unmatched: list[str]  # the modules that the reference lacks
    unsteady: str | None  # how the model fails to repeat itself
