"""The tables of a Profile, with the type of each column.

A grid's axes are columns of these tables too, so a new column needs a name that nobody would give an axis.
"""

from typing import Any

Row = dict[str, Any]
Point = dict[str, Any]  # a value for each axis of the grid

# What memory is held for, and the column of the timeline that has it.
KINDS = {
    "weight": "weight_bytes",
    "optimizer state": "optimizer_bytes",
    "other": "other_bytes",
    "gradient": "gradient_bytes",
    "activation": "activation_bytes",
    "temporary": "temporary_bytes",
}
OPERATOR_COLUMNS = {
    "operator": "str",
    "direction": "str",
    "shapes": "str",
    "core": "str",
    "calls": "Int64",
    "time_ms": "float64",
}
_BLOCKS = {
    "block": "str",
    "count": "Int64",
    "params": "Int64",
    "flops": "Int64",
    "forward_flops": "Int64",
    "forward_ms": "float64",
    "forward_spread_ms": "float64",
    "backward_ms": "float64",
    "backward_spread_ms": "float64",
    "cold_ms": "float64",
    "flops_per_s": "float64",
    "activation_bytes": "Int64",
    "peak_bytes": "Int64",
    "status": "str",
    "recompute_flops": "Int64",
    "uncounted": "str",
    "computed_in": "str",
}
_TOTALS = {
    "step_ms": "float64",
    "step_spread_ms": "float64",
    "cold_ms": "float64",
    "peak_bytes": "Int64",
    "explained": "float64",
    "repeats": "Int64",
    "proof": "str",
    "status": "str",
    "message": "str",
    "update_ms": "float64",
    "update_spread_ms": "float64",
    "training_peak_bytes": "Int64",
}
_PEAK_TENSORS = {
    "block": "str",
    "tensor_kind": "str",
    "tensor_name": "str",
    "tensor_shape": "str",
    "tensor_dtype": "str",
    "tensor_count": "Int64",
    "tensor_bytes": "Int64",
}
_TIMELINE = {"operators_run": "Int64", "block": "str", "step_phase": "str"}

# The tables that have rows for each grid point.
COLUMNS = {
    "table": _BLOCKS,
    "totals": _TOTALS,
    "samples": {"block": "str", "repeat": "Int64", "forward_ms": "float64", "backward_ms": "float64"},
    "layers": {"layer": "str"} | _BLOCKS,
    "operators": {"block": "str"} | OPERATOR_COLUMNS,
    "peak_tensors": _PEAK_TENSORS,
    "timeline": _TIMELINE | dict.fromkeys(KINDS.values(), "Int64"),
}
COLLECTIVES = {
    "operation": "str",
    "ranks": "Int64",
    "spread": "Int64",
    "bytes": "Int64",
    "time_ms": "float64",
}
