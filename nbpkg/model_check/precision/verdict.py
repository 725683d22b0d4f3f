"""The verdict of `nbpkg.precision`."""

from collections.abc import Iterator

import pandas as pd

from nbpkg.model_check.precision.meta import PrecisionMeta, Recorded
from nbpkg.results.display import plural
from nbpkg.results.verdict import NO_BACKWARD, Finding, Verdict, listed, status_of

_IN_FLOAT32 = "Check it in float32."
# What to do about a row that does not pass, by its code. A file from an earlier release has only statuses.
_ADVICE = {
    "fail": "`nbpkg.sweep_model` narrows it down to an operator.",
    "nan": "Look at that module's inputs and weights, and try it in float32.",
    "inconclusive": _IN_FLOAT32,
    "unchecked": "Make sure that both sides run the same code, with the same attention.",
    "given_nan": "Fix the first NaN, and check again.",
    "hidden_cast": "Look for a cast in that module's code.",
    "missing_gradient": "Look for a `detach` or a `no_grad` in that module.",
    "rounded_buffer": "Keep that buffer in float32, or pass the model as it was before its cast.",
    "rounded_integers": "Keep those values in float32.",
    "underflow": "Pass a scaled `loss=`, as training would.",
    "not_deterministic": "Seed the model's own generators, and try `torch.use_deterministic_algorithms(True)`.",
    "other_arguments": "Call it with the same arguments on both sides.",
    "differs_in_float64": "Compare that module's code on the two machines, and run `precision` there alone.",
}


def verdict(
    table: pd.DataFrame, codes: pd.DataFrame, meta: PrecisionMeta, findings: list[Finding]
) -> Verdict:
    table = table.assign(code=codes.set_index("row").code)
    table["code"] = table.code.fillna(table.status)
    failures = table[table.status.isin(["fail", "nan"])]
    findings = [*_rows(table), *_scope(table, meta), *findings]
    part = f"the checked part ({listed(modules)})" if (modules := meta.get("modules")) else meta["model"]
    claim = "agrees with the recording" if "recording" in meta else f"is accurate in {worded(meta)}"
    if len(failures):
        headline = _first_failure(failures.iloc[0], meta)
    elif status_of(findings) == "pass":
        subject = part if modules else f"every module of {part} that ran"
        headline = f"On {meta['device']}, {subject} {claim}."
        if "never_called" not in meta:
            headline = f"On {meta['device']}, no module of {part} exceeded its tolerance in {worded(meta)}."
    else:
        headline = f"Cannot tell whether {part} {claim} on {meta['device']}."
    return Verdict(headline, findings)


def worded(meta: PrecisionMeta | Recorded) -> str:
    autocast = meta.get("autocast")
    return f"{meta['dtype']} under {autocast} autocast" if autocast else meta["dtype"]


def _first_failure(row: pd.Series, meta: PrecisionMeta) -> str:
    if row.status == "nan":
        return f"{row.module} is the first module that gives NaN or inf ({row.direction})."
    how = "differs from the recording" if "recording" in meta else f"goes wrong in {worded(meta)}"
    error = f", {_percent(row.error)} error" if row.error < float("inf") else ""
    return f"{row.module} is the first module that {how} ({row.direction}{error})."


def _percent(share: float) -> str:
    return f"{100 * share:,.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def _rows(table: pd.DataFrame) -> Iterator[Finding]:
    """Yields a finding for each kind of row that does not pass, about the first of that kind."""
    for (code, status), rows in table[table.status != "pass"].groupby(["code", "status"], sort=False):
        first = rows.iloc[0]
        reason = first.reason if isinstance(first.reason, str) else "it does not pass"
        if status == "fail" and 0 < first.allowed < first.error < float("inf"):
            reason += f" ({_percent(first.error)} error, and {_percent(first.allowed)} is allowed)"
        text = f"The {first.direction} of {first.module}: {reason}."
        if others := [name for name in rows.module if name != first.module]:
            text += f" Likewise {listed(others)}."
        level = "fail" if status in ("fail", "nan") else "inconclusive"
        yield Finding(code, level, text, _ADVICE.get(code) or _ADVICE[status])  # type: ignore[arg-type]


def _scope(table: pd.DataFrame, meta: PrecisionMeta) -> Iterator[Finding]:
    """Yields what the check was made of, and what it did not cover."""
    if "never_called" not in meta:
        text = "An earlier release made this check, in eval mode and with no limit on its tolerances."
        yield Finding("earlier_release", "warning", text, "Run `precision` again.")
        return
    if how := meta["unsteady"]:
        text = f"The model is not deterministic, so a difference proves no fault: {how}."
        yield Finding("not_deterministic", "inconclusive", text, _ADVICE["not_deterministic"])
    if "backward" not in set(table.direction):
        yield (
            Finding(NO_BACKWARD.code, "note", "No gradient reaches that part.")
            if meta["modules"]
            else NO_BACKWARD
        )
    text = f"Checked {plural(table.module.nunique(), 'module')} of {meta['model']} in {worded(meta)}, with dropout off"
    if there := meta.get("recording"):
        text += f", against a recording from {there['device']} in {worded(there)}"
    yield Finding("scope", "note", f"{text}. The loss is {meta['loss']}.")
    if meta["modules"]:
        yield Finding("part", "note", f"Only {listed(meta['modules'])} was checked.")
    if meta["never_called"]:
        yield Finding(
            "never_called", "note", f"Never called, and so not checked: {listed(meta['never_called'])}."
        )
    if meta["unmatched"]:
        text = f"Not in the reference, and so checked only as part of their callers: {listed(meta['unmatched'])}."
        yield Finding("unmatched", "note", text)
