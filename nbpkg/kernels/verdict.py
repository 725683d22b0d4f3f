"""The verdict of an operator's sweep, with what its failing cases have in common."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from nbpkg.kernels.columns import FAILED, UNJUDGED, Code, SweepMeta
from nbpkg.results.display import plural
from nbpkg.results.provenance import reduced_precision_findings
from nbpkg.results.tables import has_code, varied
from nbpkg.results.verdict import Finding, Verdict, status_of

_ADVICE = {
    "inconclusive": "More elements, better-conditioned inputs or `.float()` in the reference often settle such a case.",
    "unsupported": "Leave those cases out of the grid, or try another backend.",
}
_TILES = (8, 16, 4, 32, 2, 64, 128, 256)  # when several fit, the likeliest comes first
_MIN_GAIN = 0.1  # a further condition must rule out this share of the passes that remain
_MAX_CHANCE = 0.01  # and, unless it rules out all of them, must be unlikely to fit by chance
_PRODUCT_PENALTY = 1.05  # a product of sizes must fit somewhat better than a single axis to be preferred


def verdict(table: pd.DataFrame, codes: pd.DataFrame, meta: SweepMeta, findings: list[Finding]) -> Verdict:
    findings = [*_failures(table, codes, meta), *findings, *coverage(table, codes, meta, by_dtype=True)]
    findings += _unjudged(table, codes)
    if meta["interrupted"]:
        text = f"The sweep was interrupted, with {plural(meta['cases'] - len(table), 'case')} to go."
        findings.append(Finding("interrupted", "inconclusive", text, "Pass it, or its file, as `resume=`."))
    if set(table.direction) == {"forward"}:
        advice = 'If it has one, add "direction": ["forward", "backward"] to the grid.'
        findings.append(Finding("forward_only", "note", "Backward was not checked.", advice))
    if meta["accumulate"] == "input":
        text = "Half-precision dtypes were allowed to accumulate in their own precision."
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


def _failures(table: pd.DataFrame, codes: pd.DataFrame, meta: SweepMeta) -> Iterator[Finding]:
    pattern = _failure_pattern(table, meta["axes"])
    for row in table.index[has_code(table, codes, Code.EARLIER_CALLS)][:1]:
        text = (
            f"Its result depends on earlier calls: at new sizes, case {row} passes if it runs first, "
            "and fails after another case of those sizes."
        )
        yield Finding(Code.EARLIER_CALLS, "fail", text, "Look for a value that is cached by shape.")
        pattern = ""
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
    no_room = has_code(table, codes, Code.NO_HUGE_STRIDE)
    if len(messages := table.message[no_room]):
        text = f"Offsets past 2³¹ were not tried in {plural(len(messages), 'case')}: {messages.iloc[0]}."
        yield Finding(Code.NO_HUGE_STRIDE, "note", text)
    others = table[~raised & ~no_room]
    for status, advice in _ADVICE.items():
        for reason, count in others.message[others.status == status].value_counts().head(3).items():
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


def _failure_pattern(table: pd.DataFrame, axes: list[str]) -> str:
    """Returns a sentence that is true of every failure, and of as few passes as three conditions allow."""
    ran = table[~table.status.isin(UNJUDGED)]
    failed = (ran.status != "pass").to_numpy()
    if not failed.any():
        return ""
    if failed.all():
        return "Every case that was judged fails."
    masks = {text: mask for text, mask in _conditions(ran, axes, failed) if mask[failed].all()}
    chosen: list[str] = []
    inside = np.ones(len(ran), bool)

    def matches(text: str) -> float:
        return (inside & masks[text]).sum() * (_PRODUCT_PENALTY if "×" in text else 1)

    while masks and len(chosen) < 3 and (passes := (inside & ~failed).sum()):
        text = min(masks, key=matches)
        passes_left = (inside & masks[text] & ~failed).sum()
        chance = ((inside & masks[text]).sum() / inside.sum()) ** failed.sum()
        gains_little = passes_left > (1 - _MIN_GAIN) * passes
        may_be_chance = chosen and passes_left and chance > _MAX_CHANCE
        if gains_little or may_be_chance:
            break
        chosen.append(text)
        inside &= masks[text]
    if not chosen:
        return "No one value or range of an axis is common to the failures."
    where = " and ".join(chosen)
    if failed[inside].all():
        return f"Fails only where {where} (every such case fails)."
    return f"Fails only where {where} ({failed.sum()} of {inside.sum()} such cases)."


def _conditions(ran: pd.DataFrame, axes: list[str], failed: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Yields candidate conditions, each as text and as a mask of the cases that meet it. Simpler ones come first."""
    axes = varied(ran, axes)
    sizes = [axis for axis in axes if pd.api.types.is_integer_dtype(ran[axis])]
    for axis in axes:
        column = ran[axis].to_numpy()
        failing = ran[axis][failed].unique()
        others = ran[axis][~ran[axis].isin(column[failed])].unique()
        if len(failing) == 1 or (axis not in sizes and len(failing) <= len(others) + 1):
            yield f"{axis} is {' or '.join(map(str, failing))}", np.isin(column, failing)
        elif axis not in sizes and len(others):
            yield f"{axis} is not {' or '.join(map(str, others))}", np.isin(column, failing)
        if axis in sizes:
            yield from _size_conditions(axis, column, failed)
    for group in [*itertools.combinations(sizes, 2), *itertools.combinations(sizes, 3)]:
        yield from _size_conditions(" × ".join(group), ran[list(group)].prod(axis=1).to_numpy(), failed)


def _size_conditions(name: str, column: np.ndarray, failed: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    low, high = column[failed].min(), column[failed].max()
    yield f"{name} is at least {low}", column >= low
    for tile in _TILES:
        yield f"{name} is not a multiple of {tile}", column % tile != 0
    yield f"{name} is at most {high}", column <= high
