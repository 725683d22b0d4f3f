"""The verdict of an operator's sweep."""

from collections.abc import Iterator

import pandas as pd

from nbpkg.kernels.columns import FAILED, Code, SweepMeta
from nbpkg.kernels.explain import failure_pattern
from nbpkg.results.display import plural
from nbpkg.results.provenance import reduced_precision_findings
from nbpkg.results.tables import has_code
from nbpkg.results.verdict import Finding, Verdict, status_of

_ADVICE = {
    "inconclusive": "More elements, better-conditioned inputs or `.float()` in the reference often settle such a case.",
    "unsupported": "Leave those cases out of the grid, or try another backend.",
}


def verdict(table: pd.DataFrame, codes: pd.DataFrame, meta: SweepMeta, findings: list[Finding]) -> Verdict:
    findings = [*_failures(table, meta), *findings, *coverage(table, codes, meta, by_dtype=True)]
    findings += _unjudged(table, codes)
    if meta["interrupted"]:
        text = f"The sweep was interrupted, with {plural(meta['cases'] - len(table), 'case')} to go."
        findings.append(Finding("interrupted", "inconclusive", text, "Pass it, or its file, as `resume=`."))
    if meta["accumulate"] == "input":
        text = "Half types were allowed to accumulate in their own precision."
        findings.append(Finding(Code.HALF_SUMS, "note", text))

    subject = meta["kernel"] if meta["backend"] else f"{meta['kernel']} ({meta['implementation']})"
    passes, wrong = (int(table.status.isin(each).sum()) for each in (["pass"], FAILED))
    cases = f"{plural(len(table), 'case')} on {meta['device']}"
    headlines = {
        "fail": f"{subject} fails in {wrong:,} of {cases}.",
        "inconclusive": f"Cannot tell whether {subject} is right: it passes {passes:,} of {cases}.",
        "pass": f"{subject} is right in {cases}."
        if passes == len(table)
        else f"{subject} is right wherever it could be judged: {passes:,} of {cases}.",
    }
    return Verdict(headlines[status_of(findings)], findings)


def rerun_advice(row: object) -> str:
    return f"`.replay({row})` runs it again, and `.export(folder, {row})` writes a standalone reproducer."


def _failures(table: pd.DataFrame, meta: SweepMeta) -> Iterator[Finding]:
    pattern = failure_pattern(table, meta["axes"])
    for status, code, verb in [("fail", "wrong_result", ""), ("error", "error", "it raises ")]:
        for row, message in table.message[table.status == status].head(1).items():
            text = f"{pattern} In case {row}, {verb}{message.rstrip('.')}.".strip()
            yield Finding(code, "fail", text, rerun_advice(row))
            pattern = ""


def _unjudged(table: pd.DataFrame, codes: pd.DataFrame) -> Iterator[Finding]:
    raised = has_code(table, codes, Code.REFERENCE_FAILED)
    if len(messages := table.message[raised]):
        text = f"{plural(len(messages), 'case')} could not be judged. {messages.iloc[0].rstrip('.')}."
        advice = "Fix the reference, or leave those cases out of the grid."
        yield Finding(Code.REFERENCE_FAILED, "inconclusive", text, advice)
    for status, advice in _ADVICE.items():
        for reason, count in table.message[~raised & (table.status == status)].value_counts().head(3).items():
            text = f"{status.capitalize()} in {plural(count, 'case')}: {reason.rstrip('.')}."
            yield Finding(status, "warning", text, advice)


def coverage(table: pd.DataFrame, codes: pd.DataFrame, meta: SweepMeta, by_dtype: bool) -> Iterator[Finding]:
    """Yields the directions, and optionally dtypes, in which no case was judged, and how the rest were judged."""
    if has_code(table, codes, Code.REDUCED).any():
        yield from reduced_precision_findings(meta)
    judged = table.status.isin(["pass", *FAILED]) & ~has_code(table, codes, Code.EMPTY)
    gaps = [] if len(table) or meta["interrupted"] else ["any direction"]
    for direction, rows in table.groupby("direction", sort=False):
        if not judged[rows.index].any():
            gaps.append(direction)
        elif by_dtype:
            ran = rows[rows.status != "unsupported"]
            covered = judged[ran.index].groupby(ran["dtype"], sort=False).any()
            gaps += [f"{direction} in {dtype}" for dtype in covered.index[~covered]]
    if gaps:
        text = f"No case could be judged for {', '.join(gaps)}."
        yield Finding("nothing_judged", "inconclusive", text, "The table's `message` says why.")
    if count := int((~table.deterministic).sum()):
        yield Finding("not_deterministic", "note", f"Not deterministic in {plural(count, 'case')}.")
    if count := int(has_code(table, codes, Code.PERTURBED_INPUTS).sum()):
        text = (
            f"In {plural(count, 'case')} the reference could not be traced in the case's dtype. The tolerance "
            "there comes from running it in float64 on rounded inputs."
        )
        yield Finding(Code.PERTURBED_INPUTS, "note", text)
