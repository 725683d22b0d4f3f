"""What `nbpkg.audit` returns."""

from typing import TYPE_CHECKING, Any, TypedDict

import pandas as pd

from nbpkg.optimizer import views
from nbpkg.results import display
from nbpkg.results.base import Result, typed_table
from nbpkg.results.codes import CODE_COLUMNS, codes_table, having
from nbpkg.results.origin import Provenance
from nbpkg.results.verdict import Finding, Level, Verdict, listed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

# By their names in the table, the gravest first.
FINDINGS: dict[str, tuple[Level, str, str]] = {
    "left out": (
        "fail",
        "Trainable but in no parameter group, so never updated",
        "Add them to the optimizer. If they were unfrozen later, see `include_frozen`.",
    ),
    "not in the model": (
        "fail",
        "In the optimizer but not in the model",
        "Create the optimizer after any module is replaced.",
    ),
    "duplicated": ("fail", "Listed twice, so updated twice in each step", "List each only once."),
    "frozen": ("note", "Frozen, with `requires_grad=False`", ""),
    "zero rate": ("warning", "Learning rate 0", "Set one, unless a scheduler raises it later."),
    "raised by the scheduler": (
        "warning",
        "Scheduled above the group's learning rate",
        "Check the scheduler's limits.",
    ),
    "late layer at the lowest rate": (
        "warning",
        "Near the output, but with a lower learning rate than earlier layers",
        "Check which parameter group they are in.",
    ),
    "unapplied lr_scale": ("warning", "torch's schedulers ignore the `lr_scale`", "Multiply `lr` by it."),
    "below min_lr": ("warning", "Even the peak learning rate is below `min_lr`", "Lower `min_lr`."),
    "decayed norm": ("warning", "Weight decay pulls norms towards 0", "Give them `weight_decay=0`."),
}
COLUMNS = {
    "table": {
        "parameter": "str",
        "lr": "float64",
        "weight_decay": "float64",
        "status": "str",
        "findings": "str",
        "layer": "str",
        "depth": "Int64",
        "group": "str",
        "size": "Int64",
    },
    "schedule": {"layer": "str", "depth": "Int64", "step": "Int64", "lr": "float64"},
    "codes": CODE_COLUMNS,
}


class CurveFields(TypedDict):
    """A `Curve`, as it is saved."""

    shape: str
    warmup: float
    total: float
    floor: float


class _LaterMeta(TypedDict, total=False):
    """What the earliest saved audits lack."""

    scheduler: str | None
    powers: dict[str, int]  # of the layer decay, by the name of a layer
    learning_rate: float | None  # this and the decay are known if the optimizer is ours
    layer_decay: float | None


class AuditMeta(Provenance, _LaterMeta):
    """What an Audit records beside its tables."""

    model: str
    optimizer: str
    layers: list[str]  # the name of each depth, from the stem to the head
    guesses: list[str]
    min_lr: float
    curve: CurveFields | None  # if the scheduler is ours


class LayerRate(TypedDict):
    """A row of `Audit.schedule`."""

    layer: str
    depth: int
    step: int
    lr: float


def _code(name: str) -> str:
    return name.replace(" ", "_")


class Audit(Result):
    """An optimizer's plan. `table` has a row for each parameter, those with findings first."""

    _kind, _columns = "audit", COLUMNS
    _compared = ("lr", "weight_decay", "status")
    meta: AuditMeta

    @classmethod
    def _from_rows(cls, rows: list[dict[str, Any]], rates: list[LayerRate], meta: AuditMeta) -> "Audit":
        schedule = typed_table(rates, [], COLUMNS["schedule"]).drop_duplicates(ignore_index=True)
        codes = codes_table(map(_code, row["found"]) for row in rows)
        return cls(
            {"table": typed_table(rows, [], COLUMNS["table"]), "schedule": schedule, "codes": codes}, meta
        )

    @property
    def schedule(self) -> pd.DataFrame:
        """Each layer's rate at about 200 steps. It is empty unless `audit` was given the scheduler."""
        return self._tables["schedule"]

    def plot(self, ax: "Axes | None" = None, *, by: str = "depth") -> "Axes":
        """Draws the learning rate by "depth", or for each layer by "step"."""
        return views.plot(self, ax, by)

    def explore(self) -> "Explorer":
        """Returns a widget that shows what another layer decay or warm-up would give."""
        from nbpkg.optimizer.explorer import explore

        return explore(self)

    def _keys(self) -> list[str]:
        return ["parameter"]

    def _judge(self, findings: list[Finding]) -> Verdict:
        codes, table, faulty = self._tables["codes"], self.table, set()
        for name, (level, text, advice) in FINDINGS.items():
            if len(rows := table[having(table, codes, _code(name))]):
                findings.append(Finding(_code(name), level, f"{text}: {listed(rows.parameter)}.", advice))
                faulty |= set(rows.index if level == "fail" else ())
        if len(bad := self.schedule[~(self.schedule.lr >= 0)]):
            text = f"The schedule's learning rate is negative or NaN from about step {bad.step.min():,}."
            findings.append(
                Finding("bad_learning_rate", "warning", text, "End the run before that, or clamp it.")
            )
        # With one learning rate, depths change nothing.
        level = "warning" if table.lr.nunique() > 1 else "note"
        for guess in self.meta["guesses"]:
            text = f"The order of the layers is a guess. {guess}"
            findings.append(Finding("layers_guessed", level, text, "If that is wrong, pass `layers=`."))
        optimizer, model = self.meta["optimizer"], self.meta["model"]
        if faulty:
            count = display.plural(len(faulty), "parameter")
            return Verdict(f"{optimizer} does not match {model}, in {count}.", findings)
        if (codes.code == "frozen").sum() == len(table):
            text, advice = (
                "No parameter has `requires_grad=True`.",
                "Unfreeze what should train, and audit again.",
            )
            findings.append(Finding("nothing_trainable", "inconclusive", text, advice))
            return Verdict(f"{model} has no trainable parameter to check.", findings)
        return Verdict(f"{optimizer} holds each trainable parameter of {model} exactly once.", findings)

    def _details(self) -> list[str]:
        return [display.table(views.by_layer(self), bars=["lr"], limit=60)]
