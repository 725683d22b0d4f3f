"""The verdict of the sweep of a model."""

from collections.abc import Iterable, Iterator

import pandas as pd

from nbpkg.kernels.columns import UNJUDGED, Code
from nbpkg.kernels.meta import AboutAModel, SweepMeta
from nbpkg.kernels.verdict import coverage
from nbpkg.results.codes import having
from nbpkg.results.display import plural
from nbpkg.results.verdict import NO_BACKWARD, Finding, Verdict, listed, status_of

_MOST_NAMED = 5
_NOTES = {
    Code.RANDOM: "Random numbers were not judged: {}.",
    Code.COLLECTIVE: "Collectives were not judged: {}.",
    Code.DROPOUT_OFF: "Judged with its dropout off: {}.",
    Code.HALF_SUMS: "Only as exact as a sum in half precision, as torch's own kernels are: {}.",
}


def short(operator: str) -> str:
    """Returns an operator's name as people say it."""
    return operator.split(".")[1] if operator.startswith("aten.") else operator.removesuffix(".default")


def _listed(operators: Iterable[str]) -> str:
    return listed(map(short, operators), _MOST_NAMED)


def _give_a_reference(operator: str) -> str:
    return (
        f'Write it in plain torch, and pass `references={{"{operator.removesuffix(".default")}": function}}`.'
    )


def verdict(table: pd.DataFrame, codes: pd.DataFrame, meta: SweepMeta, findings: list[Finding]) -> Verdict:
    failures = table[table.status.isin(["fail", "error"])]
    findings = [
        *_failures(failures),
        *_unjudged(table, codes, meta["model"]),
        *_about_the_step(table, meta),
        *_on_an_npu(table, meta["model"]),
        *coverage(table, codes, meta),
        *findings,
    ]
    model, device, status = meta["kernel"], meta["device"], status_of(findings)
    if len(failures):
        first = failures.iloc[0]
        how = "gives a wrong result" if first.status == "fail" else "raises an error"
        place = f"{first.direction} of {first.module}"
        headline = f"{short(first.operator)} is the first operator that {how} on {device} ({place})."
    elif status == "pass" and table.npu.isin(["native", "decomposed"]).all():
        headline = (
            f"The operators of {model} are right on {device}, and by torch_npu's list an NPU has them all."
        )
    elif status == "pass":
        passes = plural(int((table.status == "pass").sum()), "distinct call")
        headline = f"The operators of {model} are right on {device} ({passes} checked)."
    else:
        headline = f"Cannot tell whether the operators of {model} are right on {device}, though none failed."
    return Verdict(headline, findings)


def _failures(failures: pd.DataFrame) -> Iterator[Finding]:
    firsts = failures.drop_duplicates("operator")
    for row in firsts.head(_MOST_NAMED).itertuples():
        place = (
            f"{short(row.operator)} on {row.shapes or 'no tensor'}, in the {row.direction} of {row.module}"
        )
        advice = (
            f"`.replay({row.Index})` runs it again, and `.export(folder, {row.Index})` packs it to send on."
        )
        code = "wrong_result" if row.status == "fail" else "error"
        yield Finding(code, "fail", f"{place}: {row.message.rstrip('.')}.", advice)
    if len(rest := firsts.operator[_MOST_NAMED:]):
        yield Finding(
            "wrong_result", "fail", f"Also wrong: {_listed(rest)}.", "`.failures` lists every call."
        )


def _unjudged(table: pd.DataFrame, codes: pd.DataFrame, about: AboutAModel) -> Iterator[Finding]:
    is_custom = table.operator.isin(about["own_reference"])
    is_harmless = having(table, codes, Code.COLLECTIVE) | (having(table, codes, Code.RANDOM) & ~is_custom)
    is_skipped = (having(table, codes, Code.NOT_JUDGED) | (table.status == "unsupported")) & ~is_harmless
    for message, rows in table[is_skipped].groupby("message", sort=False):
        text = f"{_listed(rows.operator)} could not be judged: {message.removeprefix('not judged: ').rstrip('.')}."
        advice = _give_a_reference(rows.operator.iloc[0])
        if not rows.shapes.iloc[0]:  # no operator, and so nothing to name
            advice = (
                "Wrap that code in an autograd Function, and pass a plain torch version in `references=`."
            )
        yield Finding(Code.NOT_JUDGED, "inconclusive", text, advice)
    own = table.operator[is_custom & ~is_skipped & ~is_harmless]
    if len(own):
        text = f"{_listed(own)}: compared only with its own code in float64, so a wrong formula would pass."
        yield Finding("no_reference", "inconclusive", text, _give_a_reference(own.iloc[0]))

    is_unsure = table.status.isin(UNJUDGED) & ~is_skipped & ~is_harmless
    is_far = is_unsure & having(table, codes, Code.LARGE_ERROR)
    if is_far.any():
        text = f"{_listed(table.operator[is_far])}: the error is large, but rounding in this dtype could explain it."
        yield Finding(Code.LARGE_ERROR, "inconclusive", text, 'Sweep again with `dtype="float32"`.')
    if (is_near := is_unsure & ~is_far).any():
        text = (
            f"{_listed(table.operator[is_near])}: no error showed, but one of a few percent would not have."
        )
        yield Finding("coarse_check", "note", text)
    for code, text in _NOTES.items():
        if (rows := having(table, codes, code)).any():
            yield Finding(code, "note", text.format(_listed(table.operator[rows])))


def _about_the_step(table: pd.DataFrame, meta: SweepMeta) -> Iterator[Finding]:
    if meta["model"]["stopped"]:
        text = "The step stopped at an error, so later calls were not seen."
        yield Finding("step_stopped", "inconclusive", text, "Fix that error, and sweep again.")
    elif not (table.direction == "backward").any() and not meta["interrupted"]:
        yield NO_BACKWARD
    if not meta["model"]["finite"]:
        text = "The loss is not finite, so calls may have been judged on NaN, which shows little."
        yield Finding(
            "loss_not_finite", "inconclusive", text, "`nbpkg.precision` finds where NaN first appears."
        )
    if meta["interrupted"]:
        text = f"The sweep was interrupted, with {plural(meta['cases'] - len(table), 'call')} to go."
        yield Finding("interrupted", "inconclusive", text, "Run it again.")
    yield Finding(
        "first_values", "note", "Calls that differ only in their values were judged once, on the first."
    )


def _on_an_npu(table: pd.DataFrame, about: AboutAModel) -> Iterator[Finding]:
    known = about.get("deviations", [])
    for each in known:
        yield Finding(
            each["code"], "warning", f"{_listed(each['operators'])}: {each['text']}", each["remedy"]
        )
    table = table[~table.operator.isin([operator for each in known for operator in each["operators"]])]
    if len(wide := table.operator[table["dtype"] == "float64"]):  # as an earlier release saved it
        text = f"{_listed(wide)}: An NPU has no float64, and would compute in float32."
        yield Finding(
            "float64", "warning", text, "Check that float32 is enough, or move this part to the CPU."
        )
    if about["torch_npu"] is None:
        text = (
            "The `npu` column, which says what would fall back to the CPU on an NPU, needs torch_npu's wheel."
        )
        yield Finding(
            "no_wheel",
            "note",
            text,
            "Get it with `pip download --no-deps torch-npu`, and pass it as `torch_npu=`.",
        )
        return
    fallbacks, unknown = (table.operator[table.npu == place] for place in ("cpu fallback", "unknown"))
    if len(fallbacks):
        text = f"On an NPU, {_listed(fallbacks)} would fall back to the CPU."
        yield Finding(
            "cpu_fallback", "warning", text, "That is slow. Rewrite it with other operators, if it matters."
        )
    if len(unknown):
        yield Finding(
            "placement_unknown", "note", f"It is unknown where an NPU would run {_listed(unknown)}."
        )
    yield Finding("wheel", "note", f"The `npu` column was read from {about['torch_npu']}, and not run.")
