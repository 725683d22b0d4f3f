"""`Precision`, the result of `nbpkg.precision`, and its verdict."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import pandas as pd

from nbpkg.results import display, plots
from nbpkg.results.base import Result
from nbpkg.results.migrations import EARLIER_RELEASE
from nbpkg.results.provenance import Provenance
from nbpkg.results.tables import CODE_COLUMNS, codes_table, columns_of, typed_table
from nbpkg.results.verdict import NO_BACKWARD, Finding, Level, Verdict, listed, status_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_SEVERITY = {"pass": 0, "unchecked": 1, "inconclusive": 2, "fail": 3, "nan": 4}
_MIN_RATIO, _MAX_RATIO = 1e-4, 1e6  # in a plot
_BAD_INPUTS = ("bad_batch", "bad_weight")  # no module is to blame for these
# What to do about a row that does not pass, by its code or else its status.
_ADVICE = {
    "fail": "`nbpkg.sweep_model` narrows it down to an operator.",
    "nan": "Look for an overflow in that module. `nbpkg.sweep_model` narrows it down to an operator.",
    "nan_in_reference": "The reference does too, so look at that module's formula and its inputs.",
    "bad_batch": "Check the data pipeline.",
    "bad_weight": "Check how the model was initialized or loaded.",
    "dropout": "Compare that kernel with torch's dropout.",
    "other_dropout": "Give both sides the same dropout settings.",
    "recompute": "Preserve the RNG state in that checkpoint, and keep no state between a module's calls.",
    "buffer_update": "Check that module's momentum, and the code that updates its buffers.",
    "wrong_row": "Check it in float32, or with a shorter batch.",
    "stuck_buffer": "Keep that buffer in float32.",
    "scaled_part": "Check it in float32, or compare that part of the fused gradient with its plain counterpart.",
    "unshared": "Compare each part of the fused gradient with its plain counterpart.",
    "other_parameters": "Copy the same weights into both.",
    "inconclusive": "Check it in float32.",
    "unchecked": "Make sure that both sides take the same path through the model.",
    "given_nan": "Fix the first NaN, and check again.",
    "hidden_cast": "Look for a cast in that module's code.",
    "missing_gradient": "Look for a `detach` or a `no_grad` in that module.",
    "rounded_buffer": "Keep that buffer in float32, or pass the model as it was before its cast.",
    "rounded_integers": "Keep those values in float32.",
    "underflow": "Pass a scaled `loss=`, as training would.",
    "not_deterministic": "Seed the model's own generators, and try `torch.use_deterministic_algorithms(True)`.",
    "other_arguments": "Call it with the same arguments on both sides.",
    "differs_in_float64": "Compare that module's code and settings on the two sides.",
}


class _Row(TypedDict):
    module: str
    direction: str
    status: str
    error: float
    allowed: float
    ratio: float
    tensor: str
    dtype: str
    reason: str


class Recorded(Provenance):
    """Where and how a step ran."""

    model: str
    dtype: str
    autocast: str | None
    loss: str
    modules: list[str] | None  # the part that was requested


class _AgainstRecording(TypedDict, total=False):
    recording: Recorded  # only if the reference was a recording


class PrecisionMeta(Recorded, _AgainstRecording):
    """What was compared with what, and which modules were not covered."""

    reference: str
    never_called: list[str]
    unmatched: list[str]  # the modules that the reference lacks
    unsteady: str | None  # in what way the model is not deterministic


class Precision(Result):
    """Each module's error. `table` has a row for each module and direction, in order, with its worst tensor."""

    _kind = "precision"
    _columns: ClassVar = {"table": columns_of(_Row), "codes": CODE_COLUMNS}
    _key_columns = ("module", "direction")
    _compared = ("status", "error", "allowed")
    meta: PrecisionMeta

    @classmethod
    def _from_rows(cls, rows: list[dict[str, Any]], meta: PrecisionMeta) -> "Precision":
        """Keeps the worst of each module's tensors. A failing row is ordered by its first failure."""
        worst: dict[tuple[str, str], dict[str, Any]] = {}
        positions: dict[tuple[str, str], int] = {}
        for position, row in enumerate(rows):
            row["module"] = row["module"] or meta["model"]
            key = (row["module"], row["direction"])
            so_far = worst.setdefault(key, row)
            if so_far is row or _SEVERITY[so_far["status"]] < _SEVERITY["fail"]:
                positions[key] = position
            if (_SEVERITY[row["status"]], row["ratio"]) > (_SEVERITY[so_far["status"]], so_far["ratio"]):
                worst[key] = row
        ordered = [worst[key] for key in sorted(worst, key=positions.__getitem__)]
        codes = codes_table(filter(None, [row["code"]]) for row in ordered)
        return cls({"table": typed_table(ordered, cls._columns["table"]), "codes": codes}, meta)

    @property
    def failures(self) -> pd.DataFrame:
        """The rows that are known to be wrong."""
        return self.table[self.table.status.isin(["fail", "nan"])]

    @property
    def undecided(self) -> pd.DataFrame:
        """The rows that are known neither to be right nor to be wrong."""
        return self.table[self.table.status.isin(["inconclusive", "unchecked"])]

    @property
    def first_failure(self) -> "pd.Series | None":
        """The first row of `failures`, or None if there is none."""
        return None if self.failures.empty else self.failures.iloc[0]

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each module's error over what is allowed, in the order of the step."""
        ax, table = plots.canvas(ax), self.table
        ratios = table.ratio.clip(_MIN_RATIO, _MAX_RATIO).mask(table.status == "nan", _MAX_RATIO)
        ratios = ratios[(table.ratio > 0) | (table.status == "nan")]
        ratios = ratios.drop(self.undecided.index, errors="ignore")
        for direction, marker, color in [("forward", "o", plots.BLUE), ("backward", "^", plots.ORANGE)]:
            shown = ratios[table.direction == direction]
            ax.plot(shown.index, shown, marker, color=color, markersize=4, label=direction)
        if len(rows := self.undecided.index):
            ax.plot(rows, [1] * len(rows), "x", color=plots.GREY, label="cannot tell", zorder=3)
        ax.axhline(1, color=plots.RED, linestyle="--", label="allowed")
        if (first := self.first_failure) is not None:
            side = "right" if first.name > len(table) / 2 else "left"
            label = plots.literal(f"  {first.module}  ")
            ax.annotate(label, (first.name, ratios.get(first.name, 1)), ha=side, va="center")
        ax.set_yscale("log")
        ax.grid(axis="y", alpha=0.3)
        title = f"{self.meta['model']}: error of each module, in {_dtype(self.meta)}{_against(self.meta)}"
        return plots.finish(ax, title, "modules, in the order of the step", "error ÷ allowed", self.meta)

    def explore(self) -> "Explorer":
        """Returns a widget that lists the modules by error, with filters for direction and name."""
        from nbpkg.results.explorer import choice, search, table_explorer

        def rows(direction: str, name: str) -> pd.DataFrame:
            table = self.table if direction == "both" else self.table[self.table.direction == direction]
            table = table[table.module.str.contains(name.strip(), regex=False)]
            return table.sort_values("ratio", ascending=False)

        title = f"Explorer of {self.meta['model']}'s precision"
        direction = choice("Direction", ["both", "forward", "backward"])
        return table_explorer(title, rows, self.meta, "ratio", direction=direction, name=search("Module"))

    def _judge(self, findings: list[Finding]) -> Verdict:
        meta, is_old = self.meta, any(each.code == EARLIER_RELEASE.code for each in findings)
        scope = [] if is_old else _scope_findings(self.table, meta)
        findings = [*_row_findings(self.table, self._tables["codes"]), *scope, *findings]
        part = f"the checked part ({listed(meta['modules'])})" if meta["modules"] else meta["model"]
        claim = "agrees with the recording" if "recording" in meta else f"is accurate in {_dtype(meta)}"
        if cause := next((each for each in findings if each.code in _BAD_INPUTS), None):
            headline = cause.text
        elif (first := self.first_failure) is not None:
            codes = self._tables["codes"]
            headline = _failure_headline(first, set(codes.code[codes.row == first.name]), meta)
        elif status_of(findings) != "pass":
            headline = f"Cannot tell whether {part} {claim} on {meta['device']}."
        elif is_old:
            headline = f"On {meta['device']}, no module of {part} exceeded its tolerance in {_dtype(meta)}."
        else:
            subject = part if meta["modules"] else f"every module of {part} that ran"
            headline = f"On {meta['device']}, {subject} {claim}."
        return Verdict(headline, findings)

    def _details(self) -> list[str]:
        shown = pd.concat([self.failures, self.undecided])
        if shown.empty:
            closest = self.table.nlargest(3, "ratio").drop(columns="reason")
            return [display.note("Closest to their limits:"), display.measured_table(closest)]
        if self.undecided.empty:
            shown = shown.drop(columns="reason")
        return [display.table(shown, ["error", "allowed", "ratio", "tensor"], limit=8)]


def _dtype(meta: Recorded) -> str:
    return f"{meta['dtype']} under {meta['autocast']} autocast" if meta["autocast"] else meta["dtype"]


def _against(meta: PrecisionMeta) -> str:
    recorded = meta.get("recording")
    return f", against a recording from {recorded['device']} in {_dtype(recorded)}" if recorded else ""


def _failure_headline(row: pd.Series, codes: set[str], meta: PrecisionMeta) -> str:
    if codes & {"dropout", "other_dropout", "recompute", "buffer_update"}:
        return f"{row.module} is the first module that goes wrong: {row.reason}."
    if row.status == "nan":
        return f"{row.module} is the first module that gives NaN or inf ({row.direction})."
    how = "differs from the recording" if "recording" in meta else f"goes wrong in {_dtype(meta)}"
    error = f", {_percent(row.error)} error" if row.error < float("inf") else ""
    return f"{row.module} is the first module that {how} ({row.direction}{error})."


def _percent(fraction: float) -> str:
    return f"{100 * fraction:,.0f}%" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def _row_findings(table: pd.DataFrame, codes: pd.DataFrame) -> Iterator[Finding]:
    """Yields a finding for each kind of row that does not pass, about the first of that kind."""
    table = table.assign(code=codes.set_index("row").code)
    table["code"] = table.code.fillna(table.status)
    for (code, status), rows in table[table.status != "pass"].groupby(["code", "status"], sort=False):
        first = rows.iloc[0]
        if code in _BAD_INPUTS:
            yield Finding(code, "fail", f"The step gives NaN or inf because {first.reason}.", _ADVICE[code])
            continue
        reason = first.reason if isinstance(first.reason, str) else "it does not pass"
        if status == "fail" and 0 < first.allowed < first.error < float("inf"):
            reason += f" ({_percent(first.error)} error, and {_percent(first.allowed)} is allowed)"
        text = f"The {first.direction} of {first.module}: {reason}."
        if others := [name for name in rows.module if name != first.module]:
            text += f" Likewise {listed(others)}."
        level: Level = "fail" if status in ("fail", "nan") else "inconclusive"
        yield Finding(code, level, text, _ADVICE.get(code) or _ADVICE[status])


def _scope_findings(table: pd.DataFrame, meta: PrecisionMeta) -> Iterator[Finding]:
    """Yields what the check covered, and what it did not."""
    if how := meta["unsteady"]:
        text = f"The model is not deterministic, so a difference proves no fault: {how}."
        yield Finding("not_deterministic", "inconclusive", text, _ADVICE["not_deterministic"])
    if "backward" not in set(table.direction):
        in_part = Finding(NO_BACKWARD.code, "note", "No gradient reaches that part.")
        yield in_part if meta["modules"] else NO_BACKWARD
    count = display.plural(table.module.nunique(), "module")
    text = f"Checked {count} of {meta['model']} in {_dtype(meta)}, with dropout off{_against(meta)}."
    yield Finding("scope", "note", f"{text} The loss is {meta['loss']}.")
    if meta["modules"]:
        yield Finding("part", "note", f"Only {listed(meta['modules'])} was checked.")
    if names := meta["never_called"]:
        yield Finding("never_called", "note", f"Never called, and so not checked: {listed(names)}.")
    if meta["unmatched"]:
        text = (
            f"Not in the reference as such, so only their callers were compared: {listed(meta['unmatched'])}."
        )
        yield Finding("unmatched", "note", text)
