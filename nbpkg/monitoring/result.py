"""`Run`, a watched training run: its table of steps, its faults and its verdict."""

import json
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.monitoring import faults
from nbpkg.monitoring.run_file import TORCH_IMPORTED
from nbpkg.monitoring.steps import JobReader, JobStep
from nbpkg.results import display, plots
from nbpkg.results.base import Result
from nbpkg.results.tables import columns_of, typed_table
from nbpkg.results.verdict import Finding, Verdict, listed, status_of
from nbpkg.runtime.files import PathLike, as_path
from nbpkg.runtime.tensor_store import TensorKey, TensorReader

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_UNKNOWN_ORIGIN: dict[str, Any] = {
    "device": "unknown",
    "device_name": "no step was seen",
    "seed": None,
    "versions": {},
}
_METRICS = ("loss", "grad_norm", "clipped_grad_norm", "lr", "step_ms", "peak_bytes")


class StepRow(TypedDict):
    step: int
    rank: int
    loss: float  # the sum of what this rank called backward on, without loss scaling
    grad_norm: float  # of all ranks' shards, before clipping
    clipped_grad_norm: float
    lr: float  # of the first parameter group
    step_ms: float  # since the last update
    peak_bytes: int  # the allocator's peak so far, or on a CPU the process's
    skipped: bool  # by a loss scaler


class FaultRow(TypedDict):
    code: str
    step: int
    rank: int
    stage: str
    name: str


class Run(Result):
    """A watched training run. `table` has a row for each step and rank, and `meta` has the job's settings.

    Attributes:
        results: What `at=` and `checks=` made, by step and check. For "record", it is the recording's path.
    """

    _kind = "run"
    _columns: ClassVar = {"table": columns_of(StepRow), "faults": columns_of(FaultRow)}
    _key_columns = ("step", "rank")
    _compared = ("loss", "grad_norm", "lr")
    _folder: Path | None = None  # None for one that `save` wrote, which has only the tables
    results: dict[int, dict[str, Any]]

    def __init__(self, tables: dict[str, pd.DataFrame], meta: Any) -> None:
        super().__init__(tables, meta)
        self.results = {}

    @classmethod
    def _from_folder(cls, folder: PathLike, load: Callable[[Path], Any]) -> "Run":
        reader, rows = JobReader(folder), []
        meta: dict[str, Any] = dict(_UNKNOWN_ORIGIN)
        finders: list[Any] = [
            faults.Updates(),
            faults.Replicas(),
            faults.OutlierRank(),
            faults.UnchangedParameters(),
        ]
        for step in reader:
            meta = meta if step.number else step.first.values["settings"]
            rows += _rows(step, reader.is_complete(step))
            if reader.is_complete(step) and not any(
                each and not each["skipped"] for each in step.values("nonfinite")
            ):
                for finder in finders:
                    finder.see(step)
        last = {rank: each.last for rank, each in reader.readers.items()}
        found = [*faults.nonfinite({rank: values.get("nonfinite") for rank, values in last.items()})]
        found += [fault for finder in finders for fault in finder.report()]
        found.sort(key=lambda fault: fault.step)
        places = [{**fault._asdict(), "code": fault.finding.code} for fault in found if fault.name]
        tables = {"table": rows, "faults": places}
        run = cls({name: typed_table(tables[name], columns) for name, columns in cls._columns.items()}, meta)
        run._folder = as_path(folder).absolute()
        run._add_findings(fault.finding for fault in found)
        run._add_findings(Finding(*each) for values in last.values() for each in values.get("findings", []))
        run._add_findings(_gaps(reader, run.table, meta, run._folder))
        for file in sorted(run._folder.glob("step[0-9]*/[!.]*")):
            result = load(file) if file.suffix == ".json" else file
            run.results.setdefault(int(file.parent.name.removeprefix("step")), {})[file.stem] = result
        return run

    @property
    def faults(self) -> pd.DataFrame:
        """Where each finding is: its `code`, `step`, `rank`, `stage`, and the `name` of a module or tensor."""
        return self._tables["faults"]

    def nan_batch(self, rank: int | None = None) -> list[dict[str, Any]]:
        """Returns the arguments of each model call in the step of the first NaN or inf, on the CPU.

        Nested ones have names such as "batch.images". By default they are those of the rank on which it arose.
        """
        first = self.faults[self.faults.code.isin(["nonfinite", "nonfinite_skipped"])]
        rank = next(iter(first["rank"]), None) if rank is None else rank
        files = JobReader(self._folder).files.get(rank, []) if self._folder and rank is not None else []
        if not files or not (path := files[0].with_suffix(".batch.safetensors")).exists():
            raise Error(
                "No batch was saved. One is, in the run's folder, at a NaN or inf in forward or backward."
            )
        with closing(TensorReader(path)) as reader:
            for name in reader.names:
                reader.verify(name)
            return [
                call["plain"] | {name: reader.get(TensorKey(*key)) for name, key in call["tensors"].items()}
                for call in json.loads(reader.metadata["calls"])
            ]

    def plot(self, ax: "Axes | None" = None, *, metric: str = "loss") -> "Axes":
        """Draws a column of the table by step, with a line for each rank, and marks the first fault."""
        if metric not in _METRICS:
            raise Error(f"Cannot plot {metric!r}. {suggest(metric, _METRICS)}")
        if self.table.empty:
            raise Error("This run has no steps to plot.")
        ax = plots.canvas(ax)
        ranks = self.table.dropna(subset=metric).groupby("rank")
        for number, (rank, rows) in enumerate(ranks):
            label = f"rank {rank}" if 1 < len(ranks) <= len(plots.PALETTE) else None
            ax.plot(
                rows.step,
                rows[metric].astype(float),
                color=plots.PALETTE[number % len(plots.PALETTE)],
                label=label,
            )
        for fault in (
            self.faults[self.faults.code.isin(["nonfinite", "wrong_update", "replicas_differ"])]
            .head(1)
            .itertuples()
        ):
            ax.axvline(fault.step, color=plots.RED, linestyle="--", label=f"first fault, step {fault.step}")
        ax.locator_params(axis="x", integer=True)
        return plots.finish(ax, f"{self.meta.get('model')}: {metric}", "step", metric, self.meta)

    def explore(self) -> "Explorer":
        """Returns a widget that pages through the steps of one rank."""
        from nbpkg.results.explorer import choice, table_explorer

        ranks = choice("Rank", sorted({*self.table["rank"].tolist()}) or [0])
        return table_explorer(
            "Explorer of a run",
            lambda rank: self.table[self.table["rank"] == rank],
            self.meta,
            "loss",
            rank=ranks,
        )

    def _judge(self, findings: list[Finding]) -> Verdict:
        status = status_of(findings)
        steps = display.plural(self.table.step.nunique(), "step")
        if failures := [each for each in findings if each.level == "fail" and each.code != "check"]:
            headline = failures[0].text
        elif status == "fail":
            headline = "A check that ran inside the job fails."
        elif self.table.empty:
            headline = "No training step was seen."
        elif status == "inconclusive":
            headline = f"No fault was found in {steps}, but not everything could be checked."
        else:
            headline = f"No fault was found in {steps}: the weights stay finite, and are updated as set."
        return Verdict(headline, findings)

    def _details(self) -> list[str]:
        shown = self.table.drop(columns="skipped").tail(3)
        return [display.note("The last steps:"), display.measured_table(shown)] if len(shown) else []


def _rows(step: JobStep, is_complete: bool) -> list[dict[str, Any]]:
    before, after = step.gradient_norms() if is_complete else (None, None)
    shared = {"step": step.number, "grad_norm": before, "clipped_grad_norm": after}
    return [
        {**each.values, **shared, "rank": rank, "lr": next(iter(each.values["lrs"]), None)}
        for rank, each in step.ranks.items()
    ]


def _gaps(reader: JobReader, table: pd.DataFrame, meta: dict[str, Any], folder: Path) -> list[Finding]:
    """Returns findings on what the record lacks."""
    found, steps = [], table.step.nunique()
    last = {rank: each.last for rank, each in reader.readers.items()}
    endings = {rank: values.get("ending") for rank, values in last.items()}

    def add(code: str, text: str, advice: str) -> None:
        found.append(Finding(code, "inconclusive", text, advice))

    if table.empty and not (folder / TORCH_IMPORTED).exists():
        advice = "Its Python needs nbpkg and PYTHONPATH, which `python -I`, ssh and containers drop."
        add("no_steps", "No process of the command has imported torch.", advice)
    elif table.empty and not reader.files:
        add(
            "no_steps",
            "No optimizer has stepped, and no model has been called with gradients enabled.",
            "Check that the job trains, and has started to.",
        )
    elif table.empty:
        add(
            "no_steps",
            "A model was called, but no optimizer has stepped.",
            "It must be torch's or Megatron's, and not be compiled.",
        )
    elif missing := [str(rank) for rank in range(meta["ranks"]) if rank not in set(table["rank"])]:
        add(
            "missing_ranks",
            f"No step was recorded on rank {listed(missing)}.",
            "Copy each node's files into one folder.",
        )
    if rank := next((str(rank) for rank, files in reader.files.items() if len(files) > 1), None):
        text = f"Several processes trained as rank {rank}, and only the longest record was read."
        add("several_records", text, "Watch one job at a time, or move the other `.steps` files away.")
    if ending := next((each for each in endings.values() if each not in ("finished", None)), None):
        add("unfinished", f"The record ends early: {ending.rstrip('.')}.", "See the job's own output.")
    elif None in endings.values() and steps:
        text = "The record has no end: the job is running or was killed, or the disk was full."
        add("unfinished", text, "If it is running, load it again later.")
    updated = table.step[~table.skipped].nunique()
    trailing = table[
        table.step > max(table.step[~table.skipped], default=-1)
    ]  # skipped since the last update
    has_no_loss = (
        trailing.step.nunique() >= 3 and not np.isfinite(trailing.loss).groupby(trailing.step).any().any()
    )
    if trailing.step.nunique() >= 20 or has_no_loss:  # a scaler has halved its scale to under 1 by then
        text = (
            f"From step {trailing.step.min()}, the loss scaler skips every step, so the model does not train."
        )
        found.append(
            Finding("all_skipped", "fail", text, "Look for a NaN in the data, or an overflow in float16.")
        )
    elif steps and updated < faults.MIN_STEPS:
        add(
            "too_short",
            "The run is too short to show parameters that never change.",
            f"Run at least {faults.MIN_STEPS} steps.",
        )
    if steps and not meta["micro_batches"]:
        add(
            "no_model_call",
            "No module call was seen, so batches and outputs are not recorded.",
            "Call the model outside compiled functions.",
        )
    if not_reached := [
        str(step) for values in last.values() for step in values.get("at", []) if step >= steps
    ]:
        add(
            "check_not_run",
            f"The checks at step {listed(not_reached)} have not run.",
            "Choose a step that the job reaches.",
        )
    return found
