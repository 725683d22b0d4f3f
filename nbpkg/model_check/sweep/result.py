"""`ModelSweep`, the result of `nbpkg.sweep_model`, and its verdict."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypedDict

import pandas as pd

from nbpkg.errors import Error
from nbpkg.kernels.columns import UNJUDGED, Code, SweepMeta
from nbpkg.kernels.result import CaseLike, Sweep
from nbpkg.kernels.verdict import coverage, rerun_advice
from nbpkg.results import display
from nbpkg.results.display import plural
from nbpkg.results.grid import at
from nbpkg.results.tables import has_code
from nbpkg.results.verdict import NO_BACKWARD, Finding, Verdict, listed, status_of

if TYPE_CHECKING:
    import torch

    from nbpkg.kernels.checking.checker import Checker
    from nbpkg.kernels.kernel import Function, Kernel
    from nbpkg.model_check.sweep.checker import ModelChecker

CALL_AXES = ["operator", "shapes", "dtype", "direction", "arguments"]  # they identify a call
_ON_NPU = ("native", "decomposed")
_MOST_NAMED = 5
_NOTES = {
    Code.RANDOM: "Random numbers were not judged: {}.",
    Code.COLLECTIVE: "Collectives were not judged: {}.",
    Code.DROPOUT_OFF: "Judged with its dropout off: {}.",
    Code.HALF_SUMS: "Accumulated in half precision, as in torch's own kernels: {}.",
}


class ModelInfo(TypedDict):
    """`meta["model"]`, which only the sweep of a model has."""

    torch_npu: str | None  # what the `npu` column was read from
    stopped: str  # the error that stopped the step, if any
    finite: bool  # whether the loss was finite
    own_reference: list[str]  # custom operators that were compared only with their own code
    deviations: list[dict[str, Any]]  # each with `code`, `kind`, `operators`, `text` and `remedy`


class ModelSweepMeta(SweepMeta):
    model: ModelInfo


class ModelSweep(Sweep):
    """A model's operators, checked call by call. `table` has a row for each distinct call."""

    _case_columns = ("operator", "module", "shapes", "dtype", "direction", "calls", "npu", "arguments")
    _can_shrink = False
    _calls: "ModelChecker | None" = None  # None after loading
    meta: ModelSweepMeta

    def _rerun(
        self,
        case: CaseLike | None,
        implementation: "str | Function | None",
        kernel: "Kernel | None",
        device: "str | torch.device | None",
    ) -> "tuple[Checker, dict[str, Any]]":
        from nbpkg.runtime.devices import choose_device

        point = self._point(case)
        if self._calls is None:
            raise Error("A saved sweep of a model holds no tensors. Run `sweep_model` again to rerun a call.")
        if not len(rows := self.table.index[at(self.table, point)]):
            raise Error(f"No call has {point}.")
        if isinstance(implementation, str):
            raise Error("A model's call has no backends. Pass a function as `implementation`.")
        codes = self._tables["codes"]
        checker = self._calls.checker_for(rows[0], list(codes.code[codes.row == rows[0]]), implementation)
        checker.device, checker.timeout = choose_device(device or checker.device), self.meta["timeout"]
        return checker, {}

    def _ranked_axes(self) -> list[str]:
        return ["direction", "operator", "dtype", "shapes", "arguments"]

    def _filter_columns(self) -> list[str]:
        return ["operator", "dtype", "direction", "npu"]

    def _describe_cases(self, rows: pd.DataFrame) -> tuple[list[str], dict[str, Any]]:
        return ["operator", "module", "shapes", "dtype", "direction"], {}

    def _details(self) -> list[str]:
        """Adds the operators that an NPU may not run itself, or that were not judged."""
        table = self.table
        runs_on_npu = table.npu.isin(_ON_NPU) | (self.meta["model"]["torch_npu"] is None)
        rows = table[~runs_on_npu | (table["dtype"] == "float64") | table.status.isin(UNJUDGED)]
        shown = rows.drop_duplicates("operator")[["operator", "module", "dtype", "npu", "status", "message"]]
        html = display.measured_table(shown.reset_index(names="case"), limit=10) if len(shown) else ""
        return [*super()._details(), html]

    def _judge(self, findings: list[Finding]) -> Verdict:
        table, codes, meta = self.table, self._tables["codes"], self.meta
        findings = [
            *_failures(self.failures),
            *_unjudged(table, codes, meta["model"]),
            *_step_findings(table, meta),
            *_npu_findings(table, meta["model"]),
            *coverage(table, codes, meta, by_dtype=False),  # `_unjudged` names each operator
            *findings,
        ]
        subject, device = f"operators of {meta['kernel']}", meta["device"]
        if len(self.failures):
            first = self.failures.iloc[0]
            how = "gives a wrong result" if first.status == "fail" else "raises an error"
            place = f"{first.direction} of {first.module}"
            headline = f"{_short(first.operator)} is the first operator that {how} on {device} ({place})."
        elif status_of(findings) != "pass":
            headline = f"Cannot tell whether the {subject} are right on {device}, though none failed."
        elif table.npu.isin(_ON_NPU).all():
            headline = f"The {subject} are right on {device}, and by torch_npu's list an NPU has them all."
        else:
            passes = plural(int((table.status == "pass").sum()), "distinct call")
            headline = f"The {subject} are right on {device} ({passes} checked)."
        return Verdict(headline, findings)


def _short(operator: str) -> str:
    """Returns an operator's name without its namespace and overload, where those are the default."""
    return operator.split(".")[1] if operator.startswith("aten.") else operator.removesuffix(".default")


def _listed(operators: Iterable[str]) -> str:
    return listed(map(_short, operators), _MOST_NAMED)


def _reference_advice(operator: str) -> str:
    name = operator.removesuffix(".default")
    return f'Write it in plain torch, and pass `references={{"{name}": function}}`.'


def _failures(failures: pd.DataFrame) -> Iterator[Finding]:
    firsts = failures.drop_duplicates("operator")
    for row in firsts.head(_MOST_NAMED).itertuples():
        place = f"on {row.shapes or 'no tensor'}, in the {row.direction} of {row.module}"
        text = f"{_short(row.operator)} {place}: {row.message.rstrip('.')}."
        yield Finding(
            "wrong_result" if row.status == "fail" else "error", "fail", text, rerun_advice(row.Index)
        )
    if len(rest := firsts.operator[_MOST_NAMED:]):
        yield Finding("wrong_result", "fail", f"Also wrong: {_listed(rest)}.", "`.failures` lists them all.")


def _unjudged(table: pd.DataFrame, codes: pd.DataFrame, info: ModelInfo) -> Iterator[Finding]:
    is_custom = table.operator.isin(info["own_reference"])
    is_harmless = has_code(table, codes, Code.COLLECTIVE) | (has_code(table, codes, Code.RANDOM) & ~is_custom)
    is_skipped = (has_code(table, codes, Code.NOT_JUDGED) | (table.status == "unsupported")) & ~is_harmless
    for message, rows in table[is_skipped].groupby("message", sort=False):
        text = f"{_listed(rows.operator)} could not be judged: {message.removeprefix('not judged: ').rstrip('.')}."
        advice = _reference_advice(rows.operator.iloc[0])
        if not rows.shapes.iloc[0]:  # no operator, and so nothing to name
            advice = "Wrap that code in an autograd Function, and pass a torch version in `references=`."
        yield Finding(Code.NOT_JUDGED, "inconclusive", text, advice)
    own = table.operator[is_custom & ~is_skipped & ~is_harmless]
    if len(own):
        text = f"{_listed(own)}: compared only with its own code in float64, so a wrong formula would pass."
        yield Finding("no_reference", "inconclusive", text, _reference_advice(own.iloc[0]))

    is_undecided = table.status.isin(UNJUDGED) & ~is_skipped & ~is_harmless
    is_large = is_undecided & has_code(table, codes, Code.LARGE_ERROR)
    if is_large.any():
        text = f"{_listed(table.operator[is_large])}: the error is large, but rounding in this dtype could explain it."
        yield Finding(Code.LARGE_ERROR, "inconclusive", text, 'Sweep again with `dtype="float32"`.')
    if (is_small := is_undecided & ~is_large).any():
        text = f"{_listed(table.operator[is_small])}: an error of a few percent would have gone unnoticed."
        yield Finding("coarse_check", "note", text)
    for code, text in _NOTES.items():
        if (rows := has_code(table, codes, code)).any():
            yield Finding(code, "note", text.format(_listed(table.operator[rows])))


def _step_findings(table: pd.DataFrame, meta: ModelSweepMeta) -> Iterator[Finding]:
    if meta["model"]["stopped"]:
        text = "The step stopped at an error, so later calls were not seen."
        yield Finding("step_stopped", "inconclusive", text, "Fix that error, and sweep again.")
    elif not (table.direction == "backward").any() and not meta["interrupted"]:
        yield NO_BACKWARD
    if not meta["model"]["finite"]:
        text = "The loss is not finite, so calls may have been judged on NaN, which shows little."
        yield Finding("loss_not_finite", "inconclusive", text, "`nbpkg.precision` finds the first NaN.")
    if meta["interrupted"]:
        text = f"The sweep was interrupted, with {plural(meta['cases'] - len(table), 'call')} to go."
        yield Finding("interrupted", "inconclusive", text, "Run it again.")


def _npu_findings(table: pd.DataFrame, info: ModelInfo) -> Iterator[Finding]:
    for known in info["deviations"]:
        text = f"{_listed(known['operators'])}: {known['text']}"
        yield Finding(known["code"], "warning", text, known["remedy"])
        table = table[~table.operator.isin(known["operators"])]
    if len(in_float64 := table.operator[table["dtype"] == "float64"]):
        text = f"{_listed(in_float64)}: An NPU has no float64, and would compute in float32."
        yield Finding("float64", "warning", text, "Check that float32 is enough, or move this to the CPU.")
    if info["torch_npu"] is None:
        text = "The `npu` column, which says what would fall back to the CPU, needs torch_npu's wheel."
        advice = 'Pass one as `torch_npu=`, or `torch_npu="auto"` to download it.'
        yield Finding("no_wheel", "note", text, advice)
        return
    if len(fallbacks := table.operator[table.npu == "cpu fallback"]):
        text = f"On an NPU, {_listed(fallbacks)} would fall back to the CPU."
        yield Finding("cpu_fallback", "warning", text, "That is slow. If it matters, use other operators.")
    if len(unknown := table.operator[table.npu == "unknown"]):
        text = f"It is unknown where an NPU would run {_listed(unknown)}."
        yield Finding("placement_unknown", "note", text)
    yield Finding("wheel", "note", f"The `npu` column was read from {info['torch_npu']}, and not run.")
