"""The verdict of an operator's sweep."""

import pandas as pd

from nbpkg.kernels.columns import Code
from nbpkg.kernels.explain import common_ground
from nbpkg.kernels.meta import SweepMeta
from nbpkg.results.codes import having
from nbpkg.results.display import plural
from nbpkg.results.origin import reduced_precision_findings
from nbpkg.results.verdict import Finding, Verdict, status_of

_ADVICE = {
    "inconclusive": "More elements, tamer inputs or `.float()` in the reference often settle such a case.",
    "unsupported": "Leave those cases out of the grid, or try another backend.",
}


def verdict(table: pd.DataFrame, codes: pd.DataFrame, meta: SweepMeta, findings: list[Finding]) -> Verdict:
    findings = [*_failures(table, meta), *findings, *coverage(table, codes, meta), *_unjudged(table, codes)]
    if meta["interrupted"]:
        text = f"The sweep was interrupted, with {plural(meta['cases'] - len(table), 'case')} to go."
        findings.append(Finding("interrupted", "inconclusive", text, "Pass it, or its file, as `resume=`."))
    if meta["accumulate"] == "input":
        findings.append(
            Finding("half_sums", "note", "Half types were allowed to add up in their own precision.")
        )

    subject = meta["kernel"] if meta["backend"] else f"{meta['kernel']} ({meta['implementation']})"
    passes, wrong = (int(table.status.isin(each).sum()) for each in (["pass"], ["fail", "error"]))
    cases = f"{plural(len(table), 'case')} on {meta['device']}"
    headlines = {
        "fail": f"{subject} fails in {wrong:,} of {cases}.",
        "inconclusive": f"Cannot tell whether {subject} is right: it passes {passes:,} of {cases}.",
        "pass": f"{subject} is right in {cases}."
        if passes == len(table)
        else f"{subject} is right wherever it could be judged: {passes:,} of {cases}.",
    }
    return Verdict(headlines[status_of(findings)], findings)


def _failures(table: pd.DataFrame, meta: SweepMeta) -> list[Finding]:
    findings: list[Finding] = []
    for status, code in [("fail", "wrong_result"), ("error", "error")]:
        for row, message in table.message[table.status == status].head(1).items():
            pattern = "" if findings else common_ground(table, meta["axes"])
            text = (
                f"{pattern} In case {row}, {'it raises ' * (code == 'error')}{message.rstrip('.')}.".strip()
            )
            advice = f"`.replay({row})` runs it again and shrinks it, and `.export(folder, {row})` packs it to send on."
            findings.append(Finding(code, "fail", text, advice))
    return findings


def _unjudged(table: pd.DataFrame, codes: pd.DataFrame) -> list[Finding]:
    raised, findings = having(table, codes, Code.REFERENCE_FAILED), []
    if raised.any():
        text = f"{plural(int(raised.sum()), 'case')} could not be judged. {table.message[raised].iloc[0].rstrip('.')}."
        advice = "Fix the reference, or leave those cases out of the grid."
        findings.append(Finding(Code.REFERENCE_FAILED, "inconclusive", text, advice))
    table = table[~raised]
    return findings + [
        Finding(
            status,
            "warning",
            f"{status.capitalize()} in {plural(count, 'case')}: {reason.rstrip('.')}.",
            advice,
        )
        for status, advice in _ADVICE.items()
        for reason, count in table.message[table.status == status].value_counts().head(3).items()
    ]


def coverage(table: pd.DataFrame, codes: pd.DataFrame, meta: SweepMeta) -> list[Finding]:
    """Returns what holds for any sweep: where no case really passed, and by what standard the cases were judged."""
    findings = reduced_precision_findings(meta) if having(table, codes, Code.REDUCED).any() else []
    judged = table.status.isin(["pass", "fail", "error"]) & ~having(table, codes, Code.EMPTY)
    gaps = [] if len(table) or meta["interrupted"] else ["any direction"]
    for direction, rows in table.groupby("direction", sort=False):
        ran = rows[rows.status != "unsupported"]
        if not judged[rows.index].any():
            gaps.append(direction)
        elif "model" not in meta:  # whose verdict names each operator that was not judged
            by_dtype = judged[ran.index].groupby(ran["dtype"], sort=False).any()
            gaps += [f"{direction} in {dtype}" for dtype in by_dtype.index[~by_dtype]]
    if gaps:
        text = f"No case could be judged for {', '.join(gaps)}."
        findings.append(Finding("nothing_judged", "inconclusive", text, "The table's `message` says why."))
    if varying := int((~table.deterministic).sum()):
        findings.append(
            Finding("not_deterministic", "note", f"Not deterministic in {plural(varying, 'case')}.")
        )
    if count := int(having(table, codes, Code.PERTURBED_INPUTS).sum()):
        text = (
            f"In {plural(count, 'case')} the reference could not be followed in the case's dtype. The tolerance "
            "there comes from running it in float64 on rounded inputs."
        )
        findings.append(Finding(Code.PERTURBED_INPUTS, "note", text))
    return findings
