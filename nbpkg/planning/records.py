"""The row types of a Plan's tables, and its `meta`."""

from typing import NamedTuple, TypedDict

from nbpkg.planning.inputs.log import Log
from nbpkg.planning.strategy import Strategy
from nbpkg.results.provenance import Provenance

FROM_LOG = "log"  # the `memory_source` of a peak that was measured
IMBALANCE = 2.0  # the multiple of an even share of tokens with which the experts' memory is estimated again


class Reversed(TypedDict):
    """What a strategy would need if one assumption did not hold."""

    code: str  # of the assumption's finding
    who: str  # the strategy, as the subject of a sentence
    peak_bytes: int
    more_bytes: int


class PlanMeta(Provenance):
    """What was planned, for which cards, and what the figures assume."""

    backend: str  # "megatron" or "fsdp2"
    model: str  # the name of the file that was read
    params: int
    params_exact: bool
    devices: int
    memory_gib: float
    global_batch: int
    seq_length: int
    dtype: str
    mindspeed: bool  # whether the script is MindSpeed-LLM's, which spells some flags its own way
    unmodelled: list[str]  # the options whose cost is left out
    assumptions: list[str]
    hardware: dict[str, float]
    profiled: bool
    devices_needed: int | None  # None if the model fits already, or if no number of cards is enough
    card: str | None  # None if unknown
    searched: bool
    undecided: list[str]  # those of `unmodelled` that could change the answer a lot
    lengths_vary: bool  # whether sequences are as long as the data makes them, and `seq_length` only at most
    no_current: str  # why no row is the script's own
    log: Log | None
    shape: dict[str, int]  # the model's sizes, to detect a script for another model; empty if unknown
    unexplained_bytes: int  # by which a peak with context parallelism may be too low, on this release
    options: list[str]  # the script's switches that change the cost
    memory_error: float  # the fraction of the limit that a peak must leave free
    time_error: float | None  # None if no published run is like this one
    reversed: list[Reversed]


class StrategyKey(TypedDict):
    """The columns that identify a strategy."""

    tp: int
    pp: int
    dp: int
    ep: int
    sp: bool
    micro_batch: int
    recompute: str
    distributed_optimizer: bool
    layers: str  # of each stage, as in "7,9,9,7"
    cp: int
    cp_algorithm: str
    vpp: int
    recompute_layers: int


class StrategyRow(StrategyKey, total=False):
    """A row of `Plan.table`. The Plan itself fills in `fits` and `reason`."""

    shard: int  # under FSDP2, how many of the `dp` cards share one replica; otherwise 1
    current: bool
    micro_batches: int
    held_bytes: int
    first_step_peak_bytes: int
    peak_bytes: int
    step_ms: float
    tokens_per_s: float
    mfu: float
    fits: bool
    reason: str
    dropped: str  # the script's flags that cannot stay, each with its reason
    warning: str
    memory_source: str
    time_source: str
    strategy_flags: str


class StageMemory(NamedTuple):
    """What one card of a stage holds. The first five add up to its steady peak."""

    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    transient_bytes: int
    peak_bytes: int
    held_bytes: int
    first_step_peak_bytes: int


class Evaluation(NamedTuple):
    """What a strategy costs, as a whole and stage by stage."""

    strategy: Strategy
    row: StrategyRow
    layers: list[int]
    memory: list[StageMemory]
    passes: list[tuple[float, float]]  # the forward and backward time of one micro-batch
    broken: list[str]  # the start-up rules that it breaks
    dropped: list[str]  # the flags in its row's `dropped`, with their dashes
