"""`nbpkg.compare_runs`: the first difference between two runs that rounding does not explain."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from nbpkg.errors import Error
from nbpkg.monitoring import exact_rules, faults
from nbpkg.monitoring.comparison import STAGES, DifferenceRow, RunComparison
from nbpkg.monitoring.drift import Drift, Errors
from nbpkg.monitoring.result import Run
from nbpkg.monitoring.steps import JobReader, JobStep
from nbpkg.results.verdict import Finding, listed
from nbpkg.runtime.files import PathLike


def compare_runs(a: PathLike | Run, b: PathLike | Run) -> RunComparison:
    """Finds the first step, stage and tensor at which two watched runs differ by more than rounding explains.

    Args:
        a: The run that you trust: a folder that `watch` wrote, or what `load` returned for it.
        b: The other run. It may have another device, dtype, number of ranks or micro-batch size.

    Returns:
        A RunComparison, with the `first_difference`, the `settings` that differ, and both curves in its `table`.

    Example:
        >>> for name, momentum in [("a", 0.9), ("b", 0.8)]:
        ...     _ = torch.manual_seed(0)
        ...     model = torch.nn.Linear(4, 2)
        ...     optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
        ...     with nbpkg.watch(name):
        ...         model(torch.randn(8, 4)).square().mean().backward()
        ...         optimizer.step()
        >>> nbpkg.compare_runs("a", "b").verdict.headline
        'The runs first differ at step 0, in the momentum (settings).'
    """
    readers = [JobReader(_folder_of(run)) for run in (a, b)]
    comparer, rows = _Comparer(), []
    settings: list[dict[str, Any]] = []
    steps = [iter(reader) for reader in readers]
    with np.errstate(all="ignore"):
        for pair in zip(*steps, strict=False):
            settings = settings or [step.first.values["settings"] for step in pair]
            if not all(map(JobReader.is_complete, readers, pair)):
                break
            comparer.see(*pair)
            rows.append(_row(*pair))
    if not rows:
        raise Error(
            "These runs have no step in common that all their ranks recorded. `nbpkg.load` on each says why."
        )
    lengths = [len(rows) + sum(1 for _ in each) for each in steps]
    comparer.see_nans(len(rows), *map(_first_nan, readers))
    findings = comparer.findings
    if max(lengths) > len(rows):
        findings.append(
            Finding("lengths_differ", "note", f"Only the first {len(rows):,} steps are in both runs.")
        )
    return RunComparison._from_rows(rows, comparer.first, comparer.layers, settings, findings)


def _folder_of(run: PathLike | Run) -> PathLike:
    if isinstance(run, Run) and run._folder is None:
        raise Error("This Run was loaded from a saved table, which lacks its statistics. Pass its folder.")
    return run._folder or "" if isinstance(run, Run) else run


def _row(a: JobStep, b: JobStep) -> dict[str, Any]:
    row: dict[str, Any] = {"step": a.number}
    for side, step in (("a", a), ("b", b)):
        lr = next(iter(step.first.values["lrs"]), None)
        row |= {f"loss_{side}": step.loss, f"grad_norm_{side}": step.gradient_norms()[0], f"lr_{side}": lr}
    return row


def _first_nan(reader: JobReader) -> faults.Fault | None:
    found = faults.nonfinite({rank: each.last.get("nonfinite") for rank, each in reader.readers.items()})
    return next((fault for fault in found if fault.finding.level == "fail"), None)


class _Comparer:
    """Sees the steps of both runs in order, and keeps the first difference."""

    def __init__(self) -> None:
        self.first: DifferenceRow | None = None
        self.findings: list[Finding] = []
        self.layers: list[dict[str, Any]] = []
        self._drift, self._judges_values = Drift(), True
        self._previous: exact_rules.Pair | None = None

    def see(self, a: JobStep, b: JobStep) -> None:
        errors = self._drift.errors(a, b)
        if "unclipped" in errors:
            self._add_layers(a.number, errors["unclipped"])
        if self.first is None:
            self._check_comparable(a, b)
            found = list(exact_rules.differences(a, b, self._previous))
            jump, is_fault = self._drift.jump(a, b, errors) if self._judges_values else (None, False)
            if jump and is_fault:
                found.append((*jump[:2], f"{jump[2]}, more than rounding explains"))
            elif jump and not found and all(each.code != "possible_difference" for each in self.findings):
                text = f"At step {a.number}, {faults.readable(jump[1])}: {jump[2]}, which may be a fault."
                advice = "To tell, run both in float32, from a checkpoint just before that step."
                self.findings.append(Finding("possible_difference", "inconclusive", text, advice))
            if found:
                stage, name, reason = min(found, key=lambda each: STAGES.index(each[0]))
                self.first = {"step": a.number, "stage": stage, "name": name, "reason": reason}
        self._previous = a, b

    def see_nans(self, steps: int, a: faults.Fault | None, b: faults.Fault | None) -> None:
        """Takes a NaN that one run has first, also in a step that it broke off."""
        for side, one, other in (("a", a, b), ("b", b, a)):
            first = (self.first["step"], STAGES.index(self.first["stage"])) if self.first else (steps + 1, -1)
            if one is None or (one.step, STAGES.index(one.stage)) > first:
                continue
            if other is None or other.step > one.step:
                reason = f"only {side} has a NaN or inf"
                self.first = {"step": one.step, "stage": one.stage, "name": one.name, "reason": reason}
            elif other.step == one.step:
                text = f"Both runs have a NaN or inf from step {one.step}."
                self.findings.append(Finding("nonfinite", "inconclusive", text, "`nbpkg.load` says where."))

    def _check_comparable(self, a: JobStep, b: JobStep) -> None:
        if not a.number and (only := sorted(set(a["weights"].names) ^ set(b["weights"].names))):
            text = f"Only one run has {listed(only)}."
            advice = "Give both the same parameter names, and the same tensor and pipeline parallelism."
            self.findings.append(Finding("unmatched", "inconclusive", text, advice))
        states = [step.values("rng") for step in (a, b)]
        settings = [step.first.values["settings"] for step in (a, b)]
        kernels = [(each["device"].partition(":")[0], each["dtypes"], each["autocast"]) for each in settings]
        # A card's dropout mask also depends on the dtype.
        same_kernels = kernels[0] == kernels[1] or kernels[0][0] == kernels[1][0] == "cpu"
        same_values = states[0] == states[1] and same_kernels and exact_rules.same_order(a, b)
        if all(map(any, states)) and not same_values:
            text = f"From step {a.number}, the models use different random values, as dropout does."
            self._give_up("random_values_differ", text, "Set dropout to 0 in both runs.")
        if a.skipped != b.skipped:
            text = f"A loss scaler skipped step {a.number} in only one run."
            self._give_up("skips_differ", text, "Start both with a lower loss scale.")
        if self._drift.is_too_large:
            text = f"From step {a.number}, the runs have drifted too far apart to tell a fault from rounding."
            self._give_up("drift", text, "To look further, start both runs from a checkpoint near that step.")

    def _give_up(self, code: str, text: str, advice: str) -> None:
        if self._judges_values:
            text += " From there on, only batches, hyperparameters, clipping and NaNs were compared."
            self.findings.append(Finding(code, "inconclusive", text, advice))
        self._judges_values = False

    def _add_layers(self, step: int, errors: Errors) -> None:
        """Adds the error of each layer's gradients, for the heat map."""
        by_layer = defaultdict(list)
        for name, rms, norm in zip(errors.names[::-1], errors.rms[::-1], errors.norm[::-1], strict=True):
            numbered = re.match(r"(.*?\.)?\d+(?=\.)", name)
            by_layer[numbered[0] if numbered else name.rpartition(".")[0] or name].append(max(rms, norm))
        self.layers += [{"step": step, "layer": name, "error": max(each)} for name, each in by_layer.items()]
