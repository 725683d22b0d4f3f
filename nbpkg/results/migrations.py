"""Upgrade a result that an earlier release saved. No other code needs to know what old files lack."""

import re
from dataclasses import asdict
from typing import Any

import pandas as pd

from nbpkg.results.store import Saved
from nbpkg.results.tables import NULLABLE, Columns, codes_table, columns_of, typed_table
from nbpkg.results.verdict import COMPILED, Finding

_BLOCK_COLUMNS = ["recompute_flops", "uncounted", "computed_in"]
_STRATEGY_COLUMNS = ["cp", "cp_algorithm", "vpp", "recompute_layers", "current"]
_MEMORY_COLUMNS = ["held_bytes", "first_step_peak_bytes"]
# The columns that each format version added, by kind and table. None stands for a whole new table.
_ADDED: dict[tuple[int, str, str], list[str] | None] = {
    (2, "precision", "table"): ["dtype", "reason"],
    (2, "sweep", "table"): ["error", "allowed", "ratio"],
    (2, "profile", "table"): _BLOCK_COLUMNS,
    (2, "profile", "layers"): _BLOCK_COLUMNS,
    (2, "profile", "totals"): ["update_ms", "update_spread_ms", "training_peak_bytes"],
    (2, "profile", "peak_tensors"): None,
    (2, "profile", "timeline"): None,
    (3, "plan", "table"): [
        *_STRATEGY_COLUMNS,
        *_MEMORY_COLUMNS,
        "mfu",
        "dropped",
        "warning",
        "strategy_flags",
    ],
    (3, "plan", "stages"): _MEMORY_COLUMNS,
}
# Before version 4, only the message of a sweep's row said what kind of case it was.
_CODES_IN_MESSAGES = {
    "empty": "the result has no elements",
    "random": "not judged: it is random",
    "collective": "not judged: it is a collective",
    "not_judged": "not judged: ",
    "reference_failed": "The reference fails: ",
    "half_sums": "only as exact as a sum in half precision",
    "random_values": "with random values in place of",
}
_COMPILED_REMARK = "Compiled code was not run: its eager form was checked in its place."
EARLIER_RELEASE = Finding(
    "earlier_release",
    "warning",
    "An earlier release made this check, in eval mode and with no limit on its tolerances.",
    "Run `precision` again.",
)


def migrate(saved: Saved, columns: dict[str, Columns]) -> None:
    """Gives `saved` the current tables and meta keys, in place. What it did not measure becomes missing values."""
    kind, version, tables, meta = saved
    for (added_in, of_kind, name), added in _ADDED.items():
        if of_kind == kind and version < added_in:
            table = tables.setdefault(name, pd.DataFrame())
            for column in added or columns[name]:
                if column not in table:  # a grid's axis may have taken the name
                    dtype = columns[name][column]
                    table[column] = pd.Series(index=table.index, dtype=NULLABLE.get(dtype, dtype))

    findings = []
    if version < 4:
        about = meta.get("model", meta) if kind == "sweep" else meta
        remarks = meta.get("caveats") or about.get("left_out", [])
        findings = [finding_in(remark) for remark in remarks]
        if "codes" in columns:
            tables["codes"] = codes_table(_codes_in(kind, tables["table"]))
    if kind == "plan" and "shard" not in tables["table"]:
        tables["table"]["shard"] = 1
    if kind == "audit" and "settings" not in tables["table"]:
        tables["table"]["settings"] = pd.Series(dtype="str")
    if kind == "precision":
        tables.setdefault("codes", codes_table([]))
        findings += [] if "never_called" in meta else [EARLIER_RELEASE]
    if findings:
        tables["findings"] = typed_table([asdict(finding) for finding in findings], columns_of(Finding))

    meta |= {key: value for key, value in _default_meta(kind, meta).items() if key not in meta}
    if kind == "sweep" and "model" in meta:
        meta["model"].setdefault("deviations", [])


def finding_in(remark: str) -> Finding:
    """Returns the finding for a remark that an earlier release saved as text."""
    return COMPILED if remark == _COMPILED_REMARK else Finding("saved_remark", "note", remark)


def _codes_in(kind: str, table: pd.DataFrame) -> list[list[str]]:
    """Returns the codes of each row, read from its text."""
    if kind == "sweep":
        messages = table.message.fillna("")
        return [[code for code, words in _CODES_IN_MESSAGES.items() if words in text] for text in messages]
    if kind == "audit":
        return [re.findall(r"\w+", text.replace("; ", ";").replace(" ", "_")) for text in table.findings]
    if kind == "plan":
        return [
            ["cannot_start"] * reason.startswith("cannot start") + re.findall(r"(?:^|; )(--\S+)", dropped)
            for reason, dropped in zip(table.reason, table.dropped.fillna(""), strict=True)
        ]
    return []


def _default_meta(kind: str, meta: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that some release lacked, with the values that their absence means."""
    if kind in ("operators", "run", "comparison"):
        return {}
    if kind == "plan":
        return {
            "backend": "megatron",
            "card": None,
            "searched": True,
            "undecided": meta["unmodelled"],  # large and small costs were not told apart
            "lengths_vary": False,
            "no_current": "",
            "log": None,
            "shape": {},
            "options": [],
            "unexplained_bytes": 0,
            "memory_error": 0.05,
            "time_error": None,
            "reversed": [],
        }
    defaults: dict[str, Any] = {"npu_unusable": False, "reduced_precision": []}
    if kind == "sweep":
        defaults.update(record=None)
    elif kind == "profile":
        defaults.update(optimizer="")
    elif kind == "precision":
        defaults.update(autocast=None, loss="", modules=None, never_called=[], unmatched=[], unsteady=None)
    elif kind == "audit":
        powers = {layer: power for power, layer in enumerate(reversed(meta["layers"]))}
        defaults.update(scheduler=None, powers=powers, learning_rate=None, layer_decay=None)
    return defaults
