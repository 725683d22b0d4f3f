"""Compare two sweeps: whether their settings match, and how each case changed."""

import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbpkg.errors import Error

_OUTCOMES = {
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


def same_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """Returns whether two results had the same inputs and pass rule, and warns if not. Raises for two kernels."""
    if before["kernel"] != after["kernel"]:
        raise Error(f"These are results of different kernels: {before['kernel']!r} and {after['kernel']!r}.")
    differences = [
        f"`{name}` ({before.get(name)!r} and {after.get(name)!r})"
        for name in ("seed", "accumulate", "deterministic")
        if before.get(name) != after.get(name)
    ]
    # Digests of code are comparable only under the same Python. A timing has none.
    same_python = before["versions"].get("python") == after["versions"].get("python")
    if same_python and before.get("record") and after.get("record") and before["record"] != after["record"]:
        differences.append("the Kernel's inputs, reference or other fields")
    if differences:
        text = f"These results differ in {', and in '.join(differences)}, so they are not comparable."
        warnings.warn(text, stacklevel=3)
    return not differences


def change(before: Any, after: Any, comparable: bool) -> str:
    """Returns how a case changed, from its two statuses. One is missing if a sweep lacks the case."""
    if pd.isna(before) or pd.isna(after):
        return "unpaired"
    if not comparable and _OUTCOMES[before] != _OUTCOMES[after]:
        return "not comparable"
    return _CHANGES[_OUTCOMES[before], _OUTCOMES[after]]
