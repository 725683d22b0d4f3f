"""What `nbpkg.audit` returns."""

from html import escape
from typing import TYPE_CHECKING, Any, TypedDict

import pandas as pd

from nbpkg.optimizer import views
from nbpkg.results import display
from nbpkg.results.base import Result, typed_table
from nbpkg.results.origin import Provenance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

# The gravest first.
FINDINGS = {
    "left out": "It is trainable but in no group, so it never changes. If it was unfrozen since, see `include_frozen`.",
    "not in the model": "The optimizer holds a tensor that the model does not. Was a module replaced later?",
    "duplicated": "It is listed twice, so each step updates it twice.",
    "frozen": "It has requires_grad=False.",
    "zero rate": "Its rate is 0, so it stands still unless a scheduler raises that later.",
    "raised by the scheduler": "The scheduler lifts it above its group's own rate: it trains at up to `lr`.",
    "late layer at the lowest rate": "It is near the output, and trains more slowly than layers before it.",
    "unapplied lr_scale": "Its group has an lr_scale, which torch's own schedulers ignore.",
    "below min_lr": "Even its peak rate is below min_lr.",
    "decayed norm": "Weight decay pulls this norm towards 0.",
}
_FAULTS = ["left out", "not in the model", "duplicated"]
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


class Audit(Result):
    """An optimizer's plan. `table` has a row for each parameter, those with findings first."""

    _kind, _columns = "audit", COLUMNS
    _compared = ("lr", "weight_decay", "status")
    meta: AuditMeta

    @classmethod
    def _from_rows(cls, rows: list[dict[str, Any]], rates: list[LayerRate], meta: AuditMeta) -> "Audit":
        schedule = typed_table(rates, [], COLUMNS["schedule"]).drop_duplicates(ignore_index=True)
        return cls({"table": typed_table(rows, [], COLUMNS["table"]), "schedule": schedule}, meta)

    @property
    def ok(self) -> bool:
        """Whether every trainable parameter is in exactly one group, and nothing else is. The rest is advice."""
        return not self.table.status.isin(_FAULTS).any()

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

    def _parameters_by_finding(self) -> dict[str, pd.Series]:
        names = {name: self.table.parameter[self.table.findings.str.contains(name)] for name in FINDINGS}
        return {name: found for name, found in names.items() if len(found)}

    def _verdict(self) -> tuple[str, bool]:
        holds = "holds" if self.ok else "does not hold"
        text = (
            f"{self.meta['optimizer']} {holds} each trainable parameter of {self.meta['model']} exactly once."
        )
        if counts := [f"{name} ({len(found)})" for name, found in self._parameters_by_finding().items()]:
            text += f" Findings: {', '.join(counts)}."
        if self.meta["guesses"]:
            text += " The depths are a guess."
        return text, self.ok

    def _details(self) -> list[str]:
        findings = []
        for name, found in self._parameters_by_finding().items():
            more = f" and {len(found) - 2} more" if len(found) > 2 else ""
            findings.append(f"{name.capitalize()}: {', '.join(found.head(2))}{more}. {FINDINGS[name]}")
        guesses = [
            display.note(escape(f"{guess} If that is wrong, pass `layers=`."))
            for guess in self.meta["guesses"]
        ]
        return [
            display.bullets(findings),
            *guesses,
            display.table(views.by_layer(self), bars=["lr"], limit=60),
        ]
