"""`RunComparison`, the result of `nbpkg.compare_runs`."""

from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np
import pandas as pd

from nbpkg.errors import Error, suggest
from nbpkg.monitoring.faults import readable
from nbpkg.results import display, plots
from nbpkg.results.base import Result
from nbpkg.results.tables import columns_of, typed_table
from nbpkg.results.verdict import Finding, Verdict, listed, status_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

STAGES = ["settings", "weights", "batch", "forward", "backward", "update", "buffers"]
_VIEWS = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate", "layers": "step"}
_ADVICE = {
    "settings": "Give both runs the same optimizer settings.",
    "weights": "Start both runs from one checkpoint, and look for code that writes to the weights.",
    "batch": "Check the data pipeline: its seed, its number of workers and its preprocessing.",
    "forward": "Watch a with `--at {step} --check record`, or b with `--at {step} --check sweep_model`.",
    "backward": "Watch b with `--at {step} --check sweep_model`, and check how the loss is scaled and reduced.",
    "update": "Compare the clipping, the scheduler and the optimizer of the two runs.",
    "buffers": "Compare that module's momentum and training mode in the two runs.",
}


class DifferenceRow(TypedDict):
    step: int
    stage: str
    name: str
    reason: str


class CurvesRow(TypedDict):
    step: int
    loss_a: float
    loss_b: float
    grad_norm_a: float
    grad_norm_b: float
    lr_a: float
    lr_b: float


class SettingRow(TypedDict):
    setting: str
    a: str
    b: str


class LayerRow(TypedDict):
    step: int
    layer: str
    error: float  # the largest relative difference of its parameters' gradients


class RunComparison(Result):
    """Two runs side by side. `table` has a row for each step that both took."""

    _kind = "comparison"
    _columns: ClassVar = {
        "table": columns_of(CurvesRow),
        "difference": columns_of(DifferenceRow),
        "settings": columns_of(SettingRow),
        "layers": columns_of(LayerRow),
    }
    _key_columns = ("step",)
    _compared = ("loss_a", "loss_b")

    @classmethod
    def _from_rows(
        cls,
        rows: list[dict[str, Any]],
        first: DifferenceRow | None,
        layers: list[dict[str, Any]],
        settings: list[dict[str, Any]],
        findings: list[Finding],
    ) -> "RunComparison":
        packages = [name for name in settings[0]["versions"] if name in settings[1]["versions"]]
        a, b = (
            each | {name: each["versions"][name] for name in packages} | {"versions": None}
            for each in settings
        )
        differing = [
            {"setting": key, "a": str(a.get(key)), "b": str(b.get(key))}
            for key in a | b
            if a.get(key) != b.get(key)
        ]
        tables: dict[str, Any] = {
            "table": rows,
            "difference": [first] * bool(first),
            "settings": differing,
            "layers": layers,
        }
        meta: dict[str, Any] = {
            key: " and ".join(dict.fromkeys(each[key] for each in settings))
            for key in ("device", "device_name", "model")
        }
        meta |= {"seed": None, "versions": settings[1]["versions"]}
        result = cls(
            {name: typed_table(tables[name], columns) for name, columns in cls._columns.items()}, meta
        )
        result._add_findings(findings)
        return result

    @property
    def first_difference(self) -> pd.Series | None:
        """Its `step`, `stage`, `name` and `reason`, or None if none was found."""
        table = self._tables["difference"]
        return table.set_axis(table["name"]).iloc[0] if len(table) else None  # so that `.name` is that too

    @property
    def settings(self) -> pd.DataFrame:
        """The settings that differ, such as versions, wrappers and dtypes. By themselves they are no fault."""
        return self._tables["settings"]

    @property
    def layers(self) -> pd.DataFrame:
        """The relative difference of each layer's gradients at each step."""
        return self._tables["layers"]

    def plot(self, ax: "Axes | None" = None, *, view: str = "loss") -> "Axes":
        """Draws both runs' "loss", "grad_norm" or "lr" by step, or with "layers" a heat map of layers by steps."""
        if view not in _VIEWS:
            raise Error(f"Cannot plot {view!r}. {suggest(view, _VIEWS)}")
        if view == "layers":
            ax, title, y = self._heat_map(ax), "how far the gradients differ", ""
        else:
            ax, title, y = plots.canvas(ax), f"{_VIEWS[view]} of both runs", _VIEWS[view]
            for side, color, style in (("a", plots.BLUE, "-"), ("b", plots.ORANGE, "--")):
                ax.plot(
                    self.table.step, self.table[f"{view}_{side}"], style, color=color, label=f"run {side}"
                )
        if (first := self.first_difference) is not None:
            label = None if view == "layers" else f"first difference,\nstep {first.step}"
            ax.axvline(first.step - 0.5 * (view == "layers"), color=plots.RED, linestyle=":", label=label)
        ax.locator_params(axis="x", integer=True)
        return plots.finish(ax, f"{self.meta.get('model')}: {title}", "step", y, self.meta)

    def _heat_map(self, ax: "Axes | None") -> "Axes":
        from matplotlib.colors import LogNorm

        if self.layers.empty:
            raise Error("These runs have no gradients in common to plot.")
        errors = self.layers.pivot_table("error", "layer", "step", sort=False).sort_index(axis=1)
        ax = plots.canvas(ax, max(2.8, 1.4 + 0.22 * len(errors)))
        steps, values = errors.columns.to_numpy(float), errors.to_numpy(float).clip(1e-7, 1)
        mesh = ax.pcolormesh(steps, np.arange(len(errors)), values, cmap="YlGnBu", norm=LogNorm(1e-7, 1))
        ax.figure.colorbar(mesh, ax=ax, label="relative difference", extend="both")
        every = 1 + len(errors) // 60
        ax.set_yticks(range(0, len(errors), every), map(plots.literal, errors.index[::every]), fontsize=8)
        ax.invert_yaxis()
        return ax

    def explore(self) -> "Explorer":
        """Returns a widget that lists the differences of the layers whose names have some text."""
        from nbpkg.results.explorer import search, table_explorer

        def rows(part: str) -> pd.DataFrame:
            return self.layers[self.layers.layer.str.contains(part, regex=False)]

        return table_explorer("Explorer of two runs", rows, self.meta, "error", part=search("Layer"))

    def _judge(self, findings: list[Finding]) -> Verdict:
        steps, first = display.plural(len(self.table), "step"), self.first_difference
        if len(self.settings):
            text = f"These settings differ: {listed(self.settings.setting, 6)}."
            findings.insert(
                0, Finding("settings_differ", "warning", text, "If that is not meant, see `.settings`.")
            )
        if first is not None:
            text = f"At step {first.step}, {readable(first['name'])}: {first.reason}."
            findings.append(
                Finding("runs_differ", "fail", text, _ADVICE[first.stage].format(step=first.step))
            )
            return Verdict(
                f"The runs first differ at step {first.step}, in {readable(first['name'])} ({first.stage}).",
                findings,
            )
        if status_of(findings) == "inconclusive":
            return Verdict(
                f"No difference was found in {steps}, but not everything could be compared.", findings
            )
        return Verdict(f"The runs agree over {steps}, as far as rounding lets them.", findings)

    def _details(self) -> list[str]:
        return (
            [display.note("Settings that differ:"), display.table(self.settings)]
            if len(self.settings)
            else []
        )
