"""What became of each case between two sweeps."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbpkg.errors import Error

_STANDING = {
    "pass": "right",
    "fail": "wrong",
    "error": "wrong",
    "unsupported": "unjudged",
    "inconclusive": "unjudged",
}
_CHANGES = {
    ("right", "right"): "still passing",
    ("right", "wrong"): "regressed",
    ("right", "unjudged"): "no longer judged",
    ("wrong", "right"): "fixed",
    ("wrong", "wrong"): "still failing",
    ("wrong", "unjudged"): "no longer judged",
    ("unjudged", "right"): "newly passing",
    ("unjudged", "wrong"): "newly failing",
    ("unjudged", "unjudged"): "still unjudged",
}


def same_question(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Returns whether two results had the same inputs and standard, and warns if not. Refuses two kernels."""
    if before["kernel"] != after["kernel"]:
        raise Error(f"These are results of different kernels: {before['kernel']!r} and {after['kernel']!r}.")
    differences = [
        f"`{name}` ({before.get(name)!r} and {after.get(name)!r})"
        for name in ("seed", "accumulate", "deterministic")
        if before.get(name) != after.get(name)
    ]
    # A digest of code can be held against another only under the same Python.
    same_python = before["versions"].get("python") == after["versions"].get("python")
    if same_python and "record" in before and "record" in after and before["record"] != after["record"]:
        differences.append("the Kernel's inputs, reference or other fields")
    if differences:
        warnings.warn(
            f"These results differ in {', and in '.join(differences)}, so they do not answer the same question.",
            stacklevel=3,
        )
    return not differences


def change(before: Any, after: Any, comparable: bool) -> str:
    """Returns what became of a case, from its two statuses. One is missing where a sweep lacks the case."""
    if pd.isna(before) or pd.isna(after):
        return "unpaired"
    if not comparable and _STANDING[before] != _STANDING[after]:
        return "not comparable"
    return _CHANGES[_STANDING[before], _STANDING[after]]
