"""The rows of a Plan's tables, and its `meta`."""

from typing import NamedTuple, TypedDict

from nbpkg.results.origin import Provenance


class PlanMeta(Provenance):
    """What was planned, for which cards, and what the figures take for granted."""

    model: str  # the name of the file that was read
    params: int
    params_exact: bool
    devices: int
    memory_gib: float
    global_batch: int
    seq_length: int
    dtype: str
    mindspeed: bool  # whether the script is MindSpeed-LLM's, which spells some flags its own way
    unmodelled: list[str]
    assumptions: list[str]
    hardware: dict[str, float]
    profiled: bool
    devices_needed: int | None  # None if the model fits already, or if no number of cards would do


class StrategyRow(TypedDict):
    """A row of `Plan.table`, before it is held against the memory limit."""

    tp: int
    pp: int
    dp: int
    ep: int
    sp: bool
    micro_batch: int
    recompute: str
    distributed_optimizer: bool
    layers: str  # of each stage, as in "7,9,9,7"
    micro_batches: int
    peak_bytes: int
    step_ms: float
    tokens_per_s: float
    time_source: str


class StageMemory(NamedTuple):
    """What one card of a stage holds at its fullest. The parts add up to its peak."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    transient_bytes: int

    @property
    def peak_bytes(self) -> int:
        return sum(self)


class StageRow(NamedTuple):
    """One card of a pipeline stage. Times are those of one micro-batch."""

    stage: int
    layers: int
    memory: StageMemory
    forward_ms: float
    backward_ms: float


class Evaluation(NamedTuple):
    """What a strategy costs, as a whole and stage by stage."""

    row: StrategyRow
    stages: list[StageRow]
