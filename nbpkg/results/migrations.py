"""Bringing a file that an earlier release saved up to today's format."""

import re
from dataclasses import astuple
from typing import Any

from nbpkg.results.verdict import finding_in

_BLOCK_COLUMNS = {"recompute_flops": "Int64", "uncounted": "str", "computed_in": "str"}

# The columns that each version of the format added, by kind of result and table. A released entry never changes.
ADDED: dict[int, dict[str, dict[str, dict[str, str]]]] = {
    2: {
        "precision": {"table": {"dtype": "str", "reason": "str"}},
        "sweep": {"table": {"error": "float64", "allowed": "float64", "ratio": "float64"}},
        "profile": {
            "table": _BLOCK_COLUMNS,
            "layers": _BLOCK_COLUMNS,
            "totals": {"update_ms": "float64", "update_spread_ms": "float64", "training_peak_bytes": "Int64"},
            "peak_tensors": {
                "block": "str",
                "tensor_kind": "str",
                "tensor_name": "str",
                "tensor_shape": "str",
                "tensor_dtype": "str",
                "tensor_count": "Int64",
                "tensor_bytes": "Int64",
            },
            "timeline": {
                "operators_run": "Int64",
                "block": "str",
                "step_phase": "str",
                "weight_bytes": "Int64",
                "optimizer_bytes": "Int64",
                "other_bytes": "Int64",
                "gradient_bytes": "Int64",
                "activation_bytes": "Int64",
                "temporary_bytes": "Int64",
            },
        },
    },
    3: {
        "plan": {
            "table": {
                "cp": "Int64",
                "cp_algorithm": "str",
                "vpp": "Int64",
                "recompute_layers": "Int64",
                "current": "boolean",
                "held_bytes": "Int64",
                "first_step_peak_bytes": "Int64",
                "mfu": "float64",
                "dropped": "str",
                "warning": "str",
                "strategy_flags": "str",
            },
            "stages": {"held_bytes": "Int64", "first_step_peak_bytes": "Int64"},
        },
    },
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


def codes_in(message: str) -> list[str]:
    """Returns the codes of a sweep's row that was saved without them."""
    return [code for code, words in _CODES_IN_MESSAGES.items() if words in message]


def _table(rows: list[tuple[Any, ...]], **dtypes: str) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": dtype, "values": [row[place] for row in rows]}
        for place, (name, dtype) in enumerate(dtypes.items())
    ]


def _to_version_4(kind: str, meta: dict[str, Any], tables: dict[str, Any]) -> None:
    """Turns sentences into findings and codes, so that nothing later has to read them."""
    columns = {column["name"]: column["values"] for column in tables["table"]}
    sentences = meta.get("caveats") or meta.get("model" if kind == "sweep" else "", meta).get("left_out", [])
    findings = [astuple(finding_in(text)) for text in sentences]
    tables["findings"] = _table(findings, code="str", level="str", text="str", advice="str")
    found: list[list[str]] = []  # the codes of each row
    if kind == "sweep":
        found = [codes_in(message or "") for message in columns["message"]]
    elif kind == "audit":
        found = [
            re.findall(r"\w+", text.replace("; ", ";").replace(" ", "_")) for text in columns["findings"]
        ]
    elif kind == "plan":
        found = [
            ["cannot_start"] * reason.startswith("cannot start")
            + re.findall(r"(?:^|; )(--\S+)", dropped or "")
            for reason, dropped in zip(columns["reason"], columns["dropped"], strict=True)
        ]
    if kind in ("sweep", "audit", "plan"):
        codes = [(row, code) for row, each in enumerate(found) for code in each]
        tables["codes"] = _table(codes, row="int64", code="str")


def migrate(document: dict[str, Any]) -> None:
    """Adds what later versions added, as missing values: what was not measured then is not made up now."""
    for version, kinds in ADDED.items():
        if document["format_version"] < version:
            for name, added in kinds.get(document["kind"], {}).items():
                columns = document["tables"].setdefault(name, [])
                rows = len(columns[0]["values"]) if columns else 0
                present = {column["name"] for column in columns}  # a grid's axis may have taken the name
                for new, dtype in added.items():
                    if new not in present:
                        columns.append({"name": new, "dtype": dtype, "values": [None] * rows})
    if document["format_version"] < 4:
        _to_version_4(document["kind"], document["meta"], document["tables"])
