"""`Audit`, the result of `nbpkg.audit`, with its verdict and plots."""

from html import escape
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np
import pandas as pd

from nbpkg.errors import Error
from nbpkg.results import display, plots
from nbpkg.results.base import Result
from nbpkg.results.provenance import Provenance
from nbpkg.results.tables import CODE_COLUMNS, codes_table, columns_of, has_code, typed_table
from nbpkg.results.verdict import Finding, Level, Verdict, listed, status_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

# The level, text and advice of each finding, by its name in the table. The most severe is first.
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
    "bad learning rate": ("fail", "The learning rate is negative, NaN or complex", "Check what sets it."),
    "not scheduled": (
        "fail",
        "In a group that was added after the scheduler was made, so it cannot drive them",
        "Create the scheduler after the last `add_param_group`.",
    ),
    "lost updates": (
        "fail",
        "In half precision with no float32 copy, so most elements round back even at the highest learning rate to come",
        "Keep float32 weights and use autocast. If a wrapper adds float32 copies later, audit that wrapper.",
    ),
    "float16 moments": (
        "fail",
        "In float16 the second moment underflows, so a small gradient gives a huge step or NaN",
        "Keep float32 weights and use autocast.",
    ),
    "stale state": (
        "fail",
        "The optimizer's state has another shape or dtype, so its next step raises",
        "Create the optimizer after the model is resized or cast.",
    ),
    "layer decay lost": (
        "fail",
        "Created with a layer decay, but every layer now has the same learning rate",
        "Give the scheduler a learning rate for each group, as in OneCycleLR's `max_lr`.",
    ),
    "frozen with gradient": (
        "inconclusive",
        "Frozen, but still updated for as long as their `.grad` is not None",
        "Call `zero_grad(set_to_none=True)`.",
    ),
    "updates may be lost": (
        "inconclusive",
        "In half precision with no sign of a float32 copy, so updates may round away",
        "Keep float32 weights, unless this optimizer compensates for rounding.",
    ),
    "unmatched copy": (
        "inconclusive",
        "The optimizer may hold float32 copies of these, but they could not be matched",
        "Audit the wrapper that made the copies.",
    ),
    "frozen": ("note", "Frozen, with `requires_grad=False`", ""),
    "zero rate": ("warning", "Learning rate 0", "Set one, unless a scheduler raises it later."),
    "raised by the scheduler": (
        "warning",
        "Scheduled above the group's `lr`",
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
    "float32 copy": (
        "warning",
        "Updated only through a float32 tensor of equal values",
        "Copy it back each step.",
    ),
    "on another rank": ("note", "Updated by another rank, so their settings were not checked", ""),
}


class _ParameterRow(TypedDict):
    parameter: str
    lr: float
    weight_decay: float
    status: str
    findings: str
    layer: str
    depth: int
    group: str
    size: int
    settings: str


class AuditMeta(Provenance):
    """What an Audit records beside its tables."""

    model: str
    optimizer: str
    layers: list[str]  # the name of each depth, from the stem to the head
    guesses: list[str]
    scheduler: str | None
    powers: dict[str, int]  # of the layer decay, by the name of a layer
    learning_rate: float | None  # this and the decay are known if nbpkg created the optimizer
    layer_decay: float | None
    min_lr: float
    curve: dict[str, Any] | None  # the fields of a `Curve`, if nbpkg created the scheduler


class _ScheduleRow(TypedDict):
    layer: str
    depth: int
    step: int
    lr: float


def _code(name: str) -> str:
    return name.replace(" ", "_")


class Audit(Result):
    """An optimizer's settings. `table` has a row for each parameter, those with findings first."""

    _kind = "audit"
    _columns: ClassVar = {
        "table": columns_of(_ParameterRow),
        "schedule": columns_of(_ScheduleRow),
        "codes": CODE_COLUMNS,
    }
    _key_columns = ("parameter",)
    _compared = ("lr", "weight_decay", "settings", "status")
    meta: AuditMeta

    @classmethod
    def _from_rows(
        cls, rows: list[dict[str, Any]], lrs: list[dict[str, Any]], meta: AuditMeta, findings: list[Finding]
    ) -> "Audit":
        table = typed_table(rows, cls._columns["table"])
        schedule = typed_table(lrs, cls._columns["schedule"]).drop_duplicates(ignore_index=True)
        codes = codes_table(map(_code, row["found"]) for row in rows)
        result = cls({"table": table, "schedule": schedule, "codes": codes}, meta)
        result._add_findings(findings)
        return result

    @property
    def schedule(self) -> pd.DataFrame:
        """Each layer's learning rate at about 200 steps. It is empty unless `audit` was given the scheduler."""
        return self._tables["schedule"]

    def plot(self, ax: "Axes | None" = None, *, by: str = "depth") -> "Axes":
        """Draws the learning rate by "depth", or for each layer by "step"."""
        if by not in ("depth", "step"):
            raise Error(f"An audit plots by 'depth' or by 'step', not by {by!r}.")
        if by == "step" and self.schedule.step.nunique() < 2:
            why = " ".join(map(str, self._run_findings()))
            raise Error(why or "To plot by step, pass the scheduler: audit(model, optimizer, scheduler).")
        ax = plots.canvas(ax)
        if by == "depth":
            _draw_by_depth(ax, self.table, self.meta)
        else:
            _draw_by_step(ax, self.schedule, self.meta["layers"])
        ax.grid(alpha=0.3)
        title = f"{self.meta['model']}: learning rate by {by}"
        x = "depth" if by == "depth" else "optimizer step"
        return plots.finish(ax, title, x, "learning rate", self.meta, "on")

    def explore(self) -> "Explorer":
        """Returns a widget that shows what another layer decay or warm-up would give."""
        from nbpkg.optimizer.explorer import explore

        return explore(_trained(self.table), self.schedule, self.meta)

    def _judge(self, findings: list[Finding]) -> Verdict:
        codes, table = self._tables["codes"], self.table
        for name, (level, text, advice) in FINDINGS.items():
            if len(rows := table[has_code(table, codes, _code(name))]):
                findings.append(Finding(_code(name), level, f"{text}: {listed(rows.parameter)}.", advice))
        if len(bad := self.schedule[~(self.schedule.lr >= 0)]):
            text = f"The schedule's learning rate is negative, NaN or complex at step {bad.step.min():,}."
            findings.append(Finding("bad_learning_rate", "fail", text, "Stop before that, or clamp it."))
        if set(table.lr[table.status != "frozen"].fillna(1)) == {0}:
            is_followed = self.schedule.step.nunique() > 1
            text = "Every learning rate is 0, so nothing is trained."
            advice = "Set one. If a scheduler raises it later, pass that and `steps=`."
            findings.append(Finding("never_trains", "fail" if is_followed else "inconclusive", text, advice))
        # With one learning rate, depths change nothing.
        level = "warning" if table.lr.nunique() > 1 else "note"
        for guess in self.meta["guesses"]:
            text = f"The order of the layers is a guess. {guess}"
            findings.append(Finding("layers_guessed", level, text, "If that is wrong, pass `layers=`."))
        optimizer, model = self.meta["optimizer"], self.meta["model"]
        if faulty := codes.row[codes.code.isin(["left_out", "not_in_the_model", "duplicated"])].nunique():
            count = display.plural(faulty, "parameter")
            return Verdict(f"{optimizer} does not match {model}, in {count}.", findings)
        if (status := status_of(findings)) != "pass":
            start = (
                f"{optimizer} will not train"
                if status == "fail"
                else f"Cannot tell whether {optimizer} trains"
            )
            return Verdict(f"{start} {model} as intended.", findings)
        if (codes.code == "frozen").sum() == len(table):
            text, advice = "No parameter has `requires_grad=True`.", "Unfreeze what should train."
            findings.append(Finding("nothing_trainable", "inconclusive", text, advice))
            return Verdict(f"{model} has no trainable parameter to check.", findings)
        return Verdict(f"{optimizer} holds each trainable parameter of {model} exactly once.", findings)

    def _details(self) -> list[str]:
        groups = _trained(self.table).groupby(["depth", "layer", "lr"], as_index=False)
        sizes = {"tensors": ("size", "size"), "params": ("size", "sum")}
        rows = groups.agg(**sizes, weight_decay=("weight_decay", "max"))
        settings = listed(filter(None, self.table.settings.dropna()), between="; ")
        table = display.table(rows[["layer", *sizes, "weight_decay", "lr"]], bars=["lr"], limit=60)
        return [table, display.note(escape(settings))] if settings else [table]


def _trained(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.status != "frozen"].dropna(subset=["lr", "depth"])


def _draw_by_depth(ax: "Axes", table: pd.DataFrame, meta: AuditMeta) -> None:
    points = _trained(table)[["depth", "lr"]].astype(float).query("lr > 0").drop_duplicates()
    points = points.sort_values(["depth", "lr"])
    ax.plot(points.depth, points.lr, "o", color=plots.BLUE, label="peak learning rate")
    ax.set_yscale("log" if len(points) else "linear")
    if meta["min_lr"]:
        ax.axhline(meta["min_lr"], color=plots.GREY, linestyle="--", label="min_lr")
    on_axis: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False, "ms": 9, "zorder": 3}
    for status, marker, color in [("left out", "X", plots.RED), ("frozen", "s", plots.SKY)]:
        if depths := list(table.depth[table.status == status].dropna().unique()):
            ax.plot(depths, [0] * len(depths), marker, color=color, label=f"some {status}", **on_axis)
    head = len(meta["layers"]) - 1
    stride = 1 + head // 16
    ticks = [0, *range(stride, head - stride + 1, stride), head]
    ax.set_xticks(ticks, ["stem", *map(str, ticks[1:-1]), "head"])


def _draw_by_step(ax: "Axes", schedule: pd.DataFrame, layers: list[str]) -> None:
    from matplotlib import colormaps

    head = len(layers) - 1
    in_legend = {round(depth) for depth in np.linspace(0, head, 10)}
    for (depth, layer), rows in schedule.groupby(["depth", "layer"]):
        shares_its_depth = layers[depth] != layer
        name = layer if depth in (0, head) or shares_its_depth else f"layer {depth}"
        color = colormaps["viridis"](0.9 * depth / head)
        for rank, line in rows.groupby(rows.lr.groupby(rows.step).rank("first", ascending=False)):
            label = name if rank == 1 and depth in in_legend else None
            ax.plot(line.step.astype(int), line.lr, color=color, label=label)
