"""`Plan`, the result of `nbpkg.plan`."""

import inspect
import warnings
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import pandas as pd

from nbpkg.errors import Error
from nbpkg.planning import against_log, verdict, views
from nbpkg.planning.copies import Difference, check_script_target, difference, write_copy
from nbpkg.planning.fsdp import copies as fsdp_copies
from nbpkg.planning.inputs.flags import format_flags
from nbpkg.planning.inputs.script import Arguments, Environment, Script
from nbpkg.planning.records import Evaluation, PlanMeta, StageMemory, StrategyKey, StrategyRow
from nbpkg.planning.strategy import Strategy
from nbpkg.results import display
from nbpkg.results.base import Result
from nbpkg.results.tables import CODE_COLUMNS, codes_table, columns_of, has_code, typed_table
from nbpkg.results.verdict import Finding, Verdict
from nbpkg.runtime.files import PathLike, as_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from nbpkg.results.explorer import Explorer

_STAGE_COLUMNS = {
    **dict.fromkeys(["strategy", "stage", "layers", *StageMemory._fields], "int64"),
    **dict.fromkeys(["forward_ms", "backward_ms"], "float64"),
}


def _why_not(evaluation: Evaluation, limit: float, meta: PlanMeta) -> str:
    """Returns why a strategy is not known to fit, or "" if it is."""
    if evaluation.broken:
        return f"cannot start: {'; '.join(rule.rstrip('.') for rule in evaluation.broken)}"
    if (undecided := meta["undecided"]) and not verdict.settled_by_log(evaluation.row, meta):
        return f"cannot tell: {undecided[0]} is not modelled"
    if evaluation.row["peak_bytes"] <= limit:
        return ""
    stage, memory = max(enumerate(evaluation.memory), key=lambda each: each[1].peak_bytes)
    largest = max(views.PARTS, key=lambda part: getattr(memory, part))
    when = " from step 2 on" if evaluation.row["first_step_peak_bytes"] <= limit else ""
    return (
        f"stage {stage} is {display.size(evaluation.row['peak_bytes'] - limit)} over{when}, "
        f"with {display.size(getattr(memory, largest))} of {views.PARTS[largest]}"
    )


def _fill_old_columns(table: pd.DataFrame, meta: PlanMeta) -> pd.DataFrame:
    """Fills in the strategy columns that a plan of format version 1 or 2 lacks."""
    table = table.assign(cp=1, cp_algorithm="none", vpp=1, current=False, dropped="", warning="")
    table["recompute_layers"] = (table.recompute == "full").astype("int64")

    def flags(row: pd.Series) -> str:
        names = ["tp", "dp", "ep", "sp", "micro_batch", "micro_batches", "recompute", "recompute_layers"]
        layers = tuple(map(int, row.layers.split(",")))
        strategy = Strategy(layers, etp=row.tp, distributed_optimizer=row.distributed_optimizer, **row[names])
        length = {"seq-length": str(meta["seq_length"])}
        return " ".join(format_flags(strategy.flags(meta["mindspeed"]) | length))

    return table.assign(strategy_flags=table.apply(flags, axis=1))


class Plan(Result):
    """The ways to split a model over cards, with the memory and the time of each.

    `table` has a row for each strategy: those that fit by speed, and then the others by memory.
    """

    meta: PlanMeta
    _kind = "plan"
    _columns: ClassVar = {
        "table": columns_of(StrategyRow, nullable=False),
        "stages": _STAGE_COLUMNS,
        "codes": CODE_COLUMNS,  # "cannot_start", or a flag that the row drops, with its dashes
    }
    _key_columns = (*columns_of(StrategyKey), "shard")
    _compared = ("peak_bytes", "step_ms", "fits")
    _headline_is_measured = True
    _script: Script | None = None
    _inputs: Sequence[Path] = ()  # the script or the config, the log and the profile

    @classmethod
    def _from_evaluations(cls, found: list[Evaluation], meta: PlanMeta, script: Script | None) -> "Plan":
        limit = meta["memory_gib"] * 2**30
        distinct: dict[tuple[object, ...], Evaluation] = {}
        for each in found:  # the script's own comes first, and replaces any equal strategy
            distinct.setdefault(tuple(map(each.row.get, cls._key_columns)), each)

        def rank(each: Evaluation) -> tuple[float, ...]:
            row = each.row
            if each.broken or row["peak_bytes"] > limit:
                return 1, bool(each.broken), row["peak_bytes"], row["step_ms"]
            return 0, row["step_ms"], not row["current"], row["peak_bytes"]

        ranked = sorted(distinct.values(), key=rank)
        reasons = [_why_not(each, limit, meta) for each in ranked]
        rows = [
            {"shard": 1, **each.row, "fits": not reason, "reason": reason}
            for each, reason in zip(ranked, reasons, strict=True)
        ]
        stages = [
            (number, stage, each.layers[stage], *memory, *each.passes[stage])
            for number, each in enumerate(ranked)
            for stage, memory in enumerate(each.memory)
        ]
        codes = [["cannot_start"] * bool(each.broken) + each.dropped for each in ranked]
        tables = {
            "codes": codes_table(codes),
            "table": typed_table(rows, cls._columns["table"]),
            "stages": pd.DataFrame(stages, columns=list(_STAGE_COLUMNS)).astype(_STAGE_COLUMNS),
        }
        result = cls(tables, meta)
        result._script = script
        return result

    @property
    def _strategies(self) -> pd.DataFrame:
        """The table, with no missing values in the strategy columns, and with whether each row `starts`."""
        table = _fill_old_columns(self.table, self.meta) if self.table.cp.hasnans else self.table
        return table.assign(starts=~has_code(table, self._tables["codes"], "cannot_start"))

    @property
    def stages(self) -> pd.DataFrame:
        """A table with a row for one card of each pipeline stage of each strategy.

        `strategy` is an index of `table`, and times are those of one micro-batch.
        """
        return self._tables["stages"]

    @property
    def against_log(self) -> pd.DataFrame:
        """A table of the script's predicted memory and step time, beside those in its log. Without one it is empty.

        Memory is the highest among the stages whose ranks logged.
        """
        current = self.table[self.table.current.fillna(False)]
        stages = self.stages[self.stages.strategy.isin(current.index)]
        return against_log.compare(self.meta["log"], stages, current.step_ms.max(), self.meta["devices"])

    def _row(self, row: "int | pd.Series") -> pd.Series:
        index = row.name if isinstance(row, pd.Series) else row
        if not pd.api.types.is_integer(index) or index not in self.table.index:
            raise Error(f"There is no strategy {index!r}. The rows are numbered 0 to {len(self.table) - 1}.")
        return self._strategies.loc[index]

    def flags(self, row: "int | pd.Series" = 0) -> str:
        """Returns the backend's flags for a row of the table, or for its index. The default is the best row."""
        return str(self._row(row).strategy_flags)

    def _cautions(self, row: int) -> list[str]:
        return verdict.cautions(self._row(row), if_unfit=True)

    def diff(
        self,
        row: "int | pd.Series" = 0,
        *,
        script: PathLike | None = None,
        env: Environment | None = None,
        args: Arguments | None = None,
    ) -> Difference:
        """Shows what `write_script` would change in the launch script, and what it could not. It writes nothing."""
        return self._difference(self._original(script, env, args), row)

    def _difference(self, original: Script, row: "int | pd.Series", target: PathLike = "") -> Difference:
        chosen, codes = self._row(row), self._tables["codes"]
        if self.meta["backend"] == "fsdp2":
            as_yaml = str(target).lower().endswith((".yaml", ".yml"))
            return fsdp_copies.difference(original, chosen, self.meta, as_yaml)
        dropped = codes.code[(codes.row == chosen.name) & (codes.code != "cannot_start")].tolist()
        return difference(original, chosen, dropped, self.meta, was_planned=original == self._script)

    def write_script(
        self,
        path: PathLike,
        row: "int | pd.Series" = 0,
        *,
        script: PathLike | None = None,
        env: Environment | None = None,
        args: Arguments | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Writes a copy of the launch script with a row's strategy, and warns of what is left to do by hand.

        For FSDP2 it copies the YAML file, if that is what was planned or if `path` ends in .yaml.

        A loaded plan needs `script` again, with any `env` and `args`. Without `overwrite`, it refuses to replace
        the plan's inputs, a file that the script sources, or anything but a shell script. A file that it does
        replace is kept beside the copy, as `NAME.bak`.
        """
        original = self._original(script, env, args)
        check_script_target(path, original, inputs=self._inputs, overwrite=overwrite)
        found = self._difference(original, row, path)
        backup = write_copy(path, found.copy, like=original.path)
        for note in [*found.notes, *([f"The old file is kept as {backup.name}."] if backup else [])]:
            warnings.warn(f"{as_path(path).name}: {note}", stacklevel=2)
        return as_path(path)

    def _original(
        self, script: PathLike | None = None, env: Environment | None = None, args: Arguments | None = None
    ) -> Script:
        """Opens the script to copy, by default as it was planned."""
        if planned := self._script:
            script = script or planned.path
            env = planned.environment if env is None else env
            args = planned.arguments if args is None else args
        if not script:
            raise Error("This plan holds no launch script. Pass `script=`, or use `.flags()`.")
        return Script.open(script, env, args)

    def plot(
        self, ax: "Axes | None" = None, *, view: str = "strategies", row: "int | pd.Series" = 0
    ) -> "Axes":
        """Draws time against memory for all "strategies", or one row's "memory" by stage, or its "timeline"."""
        return views.plot(ax, view, self._strategies, self.stages, self._row(row), self.meta)

    def explore(self) -> "Explorer":
        """Returns a widget that ranks the strategies under any memory limit, and gives any row's flags."""
        caller = inspect.stack(0)[1].frame
        variables = {**caller.f_globals, **caller.f_locals}  # the call that it offers needs this plan's name
        name = next((key for key, value in variables.items() if value is self and key[0] != "_"), "your_plan")
        return views.explore(self._strategies, self.meta, name, has_script=self._script is not None)

    def compare(self, other: Result) -> pd.DataFrame:
        """Returns this plan beside another, strategy by strategy. The other's columns end in `_other`."""
        if isinstance(other, Plan):
            other = Plan({"table": other._strategies}, other.meta)
        return Result.compare(Plan({"table": self._strategies}, self.meta), other)

    def _judge(self, findings: list[Finding]) -> Verdict:
        return verdict.judge(self._strategies, self.meta, self.against_log, findings)

    def _details(self) -> list[str]:
        meta, table = self.meta, self._strategies
        setting = (
            f"In {escape(meta['dtype'])}, with a global batch of {meta['global_batch']:,} × "
            f"{meta['seq_length']:,} tokens. Memory counts tensors alone: leave room for CANN, HCCL and fragmentation."
        )
        log = views.log_table(self.against_log, table, meta)
        return [views.ranking(table), log, views.flags(table.iloc[0]), display.note(setting)]
