"""The row types of a Profile's tables, and its `meta`.

A grid's axes are columns of these tables too, so a new column needs a name that nobody would give an axis.
"""

from dataclasses import dataclass, field
from typing import Any, TypedDict

from nbpkg.results.provenance import Origin, Provenance
from nbpkg.results.tables import columns_of

Point = dict[str, Any]  # a value for each axis of the grid, whose names are the user's


class BlockRow(TypedDict, total=False):
    block: str
    count: int
    params: int
    flops: int
    forward_flops: int
    forward_ms: float
    forward_spread_ms: float
    backward_ms: float
    backward_spread_ms: float
    cold_ms: float
    flops_per_s: float
    activation_bytes: int
    peak_bytes: int
    status: str
    recompute_flops: int
    uncounted: str
    computed_in: str


class LayerRow(BlockRow, total=False):
    layer: str


class TotalsRow(TypedDict, total=False):
    step_ms: float
    step_spread_ms: float
    cold_ms: float
    peak_bytes: int
    explained: float
    repeats: int
    proof: str
    status: str
    message: str
    update_ms: float
    update_spread_ms: float
    training_peak_bytes: int


class SampleRow(TypedDict):
    block: str
    repeat: int
    forward_ms: float
    backward_ms: float


class OperatorRow(TypedDict):
    block: str
    operator: str
    direction: str
    shapes: str
    core: str
    calls: int
    time_ms: float


class TensorRow(TypedDict):
    block: str
    tensor_kind: str
    tensor_name: str
    tensor_shape: str
    tensor_dtype: str
    tensor_count: int
    tensor_bytes: int


class TimelineRow(TypedDict):
    operators_run: int
    block: str
    step_phase: str
    weight_bytes: int
    optimizer_bytes: int
    other_bytes: int
    gradient_bytes: int
    activation_bytes: int
    temporary_bytes: int


class CollectiveRow(TypedDict):
    operation: str
    ranks: int
    spread: int
    bytes: int
    time_ms: float


@dataclass
class Measured:
    """The rows of one grid point, by table."""

    table: list[BlockRow]
    totals: list[TotalsRow]
    samples: list[SampleRow] = field(default_factory=list)
    layers: list[LayerRow] = field(default_factory=list)
    operators: list[OperatorRow] = field(default_factory=list)
    peak_tensors: list[TensorRow] = field(default_factory=list)
    timeline: list[TimelineRow] = field(default_factory=list)


class ProfileMeta(Provenance):
    """What was profiled, and how."""

    model: str
    weights: str
    dtype: str  # of the weights
    compile_disabled: bool
    optimizer: str  # its class name, or empty
    axes: list[str]
    interrupted: bool
    sources: dict[str, str]  # each block's code


class TraceTime(TypedDict, total=False):
    """Compute, communication and idle time add up to a trace's length, summed over its devices."""

    devices: int
    compute_ms: float
    communication_ms: float  # while nothing computes; all of it where the trace has no start times
    idle_ms: float  # absent without start times
    hidden_ms: float  # communication behind compute; absent without start times
    repeated_rows: int  # left out of the table: the tasks of collectives that have their own rows
    has_fused_communication: bool
    stalled: str  # a collective, one call of which is far longer than the others
    stalled_ms: float


class OperatorsMeta(Origin, total=False):
    subject: str  # a block, or a trace's file
    trace: TraceTime
    point: Point


# The tables that have rows for each grid point.
COLUMNS = {
    "table": columns_of(BlockRow),
    "totals": columns_of(TotalsRow),
    "samples": columns_of(SampleRow),
    "layers": {"layer": "str"} | columns_of(BlockRow),
    "operators": columns_of(OperatorRow),
    "peak_tensors": columns_of(TensorRow),
    "timeline": columns_of(TimelineRow),
}
OPERATOR_COLUMNS = {name: dtype for name, dtype in COLUMNS["operators"].items() if name != "block"}
COLLECTIVES = columns_of(CollectiveRow)

# The kinds of tensor, and their columns in the timeline.
KINDS = {
    "weight": "weight_bytes",
    "optimizer state": "optimizer_bytes",
    "other": "other_bytes",
    "gradient": "gradient_bytes",
    "activation": "activation_bytes",
    "temporary": "temporary_bytes",
}
