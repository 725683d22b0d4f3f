"""Read memory and step time from a Megatron or MindSpeed-LLM training log.

Ranks interleave their output and launchers add prefixes, so reports are matched anywhere, not line by line.
"""

import re
import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

from bs4 import UnicodeDammit

from nbpkg.errors import Error
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload
from nbpkg.runtime.files import PathLike, as_path, read_bytes

MAX_BYTES = 2**28
_DUMP_BYTES = 2**20  # the dump of arguments ends well within this
# The arguments that identify a run, each with the attribute of a Strategy or a Workload that must equal it.
_STRATEGY_ARGUMENTS = {
    "world-size": "devices",
    "tensor-model-parallel-size": "tp",
    "pipeline-model-parallel-size": "pp",
    "context-parallel-size": "cp",
    "expert-model-parallel-size": "ep",
    "micro-batch-size": "micro_batch",
    "global-batch-size": "global_batch",
}
_MODEL_ARGUMENTS = {"seq-length": "seq_length", "num-layers": "layers", "hidden-size": "hidden"}

_NUMBER = rb"(\d{1,12}(?:\.\d+)?)(?=[\s|])"  # the lookahead rejects a truncated number
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")
_DUMP = re.compile(rb"---- (?:[\w-]{1,30} )?[aA]rguments ----")
_ARGUMENT = re.compile(rb"(?<!\w)(\w{1,48}) \.{3,48} (\d{1,12})(?![\d.])")
_LOADED = re.compile(rb"successfully loaded checkpoint from [^\n]{0,1000}? at iteration (\d{1,12})")
_MEMORY = re.compile(
    rb"\[Rank (\d{1,9})\] \(after (\d{1,12}) iterations\) memory \(MB\) \| allocated: %b \| max allocated: %b"
    % (_NUMBER, _NUMBER)
)
_TIME = re.compile(
    rb"iteration +(\d{1,12})/ *\d+ \|[^\n]{0,400}? elapsed time per iteration \(ms\): %b" % _NUMBER
    + rb"(?:[^\n]{0,400}? global batch size: +(\d{1,12}) )?"
    + rb"(?:[^\n]{0,1000}? number of skipped iterations: +(\d{1,12}) )?"
)
_OUT_OF_MEMORY = (
    b"NPU out of memory",
    b"CUDA out of memory",
    b"CUDA error: out of memory",
    b"EL0004",
    b"CUBLAS_STATUS_ALLOC_FAILED",
)


class Log(TypedDict):
    """The last run in a training log. Each size is the largest over `ranks`."""

    name: str
    held_bytes: int | None  # between steps
    first_step_peak_bytes: int | None
    peak_bytes: int | None  # over several steps
    ranks: list[int]  # that reported their memory
    step_ms: float | None  # the median, without the warm-up
    steps: int  # how many reports of a step's time there are
    resumed: bool  # if so, the optimizer's state was probably there during the first step
    out_of_memory: bool
    arguments: dict[str, str]


class _Memory(NamedTuple):
    rank: int
    iteration: int
    held_bytes: int
    peak_bytes: int


class _Time(NamedTuple):
    iteration: int
    ms: float
    global_batch: int | None
    skipped: int  # updates that the loss scaler skipped since the last report


@dataclass
class _Reports:
    """The reports of one run."""

    start: int = 0  # where it begins in the text
    last_time_at: int = 0
    times: list[_Time] = field(default_factory=list)
    memory: dict[int, list[_Memory]] = field(default_factory=dict)  # by rank

    def series(self, report: _Memory | _Time) -> list[Any]:
        """Returns the list of reports that `report` would continue."""
        return self.times if isinstance(report, _Time) else self.memory.setdefault(report.rank, [])


def read_log(path: PathLike) -> Log:
    """Returns the memory, the step time and the main arguments of the last run in a training log."""
    name, text = as_path(path).name, _since_last_dump(path)
    run = _last_run(text)
    reports = [report for of_rank in run.memory.values() for report in of_rank]
    out_of_memory = any(text.find(words, max(run.start, run.last_time_at)) >= 0 for words in _OUT_OF_MEMORY)
    if not (reports or run.times or out_of_memory):
        raise Error(
            f"The last run in {name} has no report of memory, no `elapsed time per iteration` and no "
            "out-of-memory error. Give what Megatron or MindSpeed-LLM printed while training, as plain text."
        )
    text = text[run.start :]
    pairs = _ARGUMENT.findall(text, 0, _DUMP_BYTES)
    dump = {key.decode().replace("_", "-"): value.decode() for key, value in pairs}
    arguments = {key: dump[key] for key in _STRATEGY_ARGUMENTS | _MODEL_ARGUMENTS if key in dump}
    if run.times and run.times[-1].global_batch:
        arguments.setdefault("global-batch-size", str(run.times[-1].global_batch))
    loaded = int(found[1]) if (found := _LOADED.search(text)) else None
    first = _first_step(loaded, run.times, reports, int(dump.get("log-interval", 0)))
    first_peak = max((each.peak_bytes for each in reports if each.iteration == first), default=None)
    peak = max((each.peak_bytes for each in reports if each.iteration != first), default=None)
    # A step that overflowed created no optimizer state, so the memory held after it is too low.
    overflowed = first if any(time.iteration == first and time.skipped for time in run.times) else None
    # The Megatron version that reports memory twice also keeps its timer running over the first report.
    warm = run.times[2:] if first_peak and peak else run.times[1:]
    began = run.times[0].iteration if run.times and run.times[0].skipped else first
    return Log(
        name=name,
        held_bytes=max((each.held_bytes for each in reports if each.iteration != overflowed), default=None),
        first_step_peak_bytes=first_peak,
        peak_bytes=peak,
        ranks=sorted({report.rank for report in reports}),
        step_ms=statistics.median(time.ms for time in warm) if warm else None,
        steps=len(run.times),
        resumed=bool(loaded) or (began or 1) > 1,
        out_of_memory=out_of_memory,
        arguments=arguments,
    )


def check_same_run(log: Log, workload: Workload, strategy: Strategy) -> None:
    """Refuses a log whose sizes are not those of the planned run."""
    planned = {name: getattr(strategy, key) for name, key in _STRATEGY_ARGUMENTS.items()}
    planned |= {name: getattr(workload, key) for name, key in _MODEL_ARGUMENTS.items()}
    for name, logged in log["arguments"].items():
        counts_noop_layers = name == "num-layers" and logged == str(sum(strategy.layers))
        if logged != str(planned[name]) and not counts_noop_layers:
            raise Error(
                f"{log['name']} is of another run: its {name} is {logged}, and the plan's {planned[name]}."
            )


def _since_last_dump(path: PathLike) -> bytes:
    """Returns the log from its last argument dump on, as bytes: everything that is read is ASCII."""
    # Latin-1 keeps every byte, even of a character that another rank cut in two. A byte-order mark overrides it.
    whole = UnicodeDammit(read_bytes(path, MAX_BYTES), user_encodings=["latin-1"]).unicode_markup or ""
    text = whole.replace("\xc2\xa0", " ").replace("\xa0", " ").encode("ascii", "replace")
    text = _COLOUR.sub(b"", text).replace(b"\r", b"\n")
    return text[max((found.start() for found in _DUMP.finditer(text)), default=0) :]


def _last_run(text: bytes) -> _Reports:
    """Returns the reports since the iteration count last restarted. Only rank 0's node logs a dump."""
    reports: dict[int, _Memory | _Time] = {}
    for found in _MEMORY.finditer(text):
        held, peak = (round(float(mib) * 2**20) for mib in found.group(3, 4))
        reports[found.start()] = _Memory(int(found[1]), int(found[2]), held, peak)
    for found in _TIME.finditer(text):
        batch = int(found[3]) if found[3] else None
        reports[found.start()] = _Time(int(found[1]), float(found[2]), batch, int(found[4] or 0))
    run, previous = _Reports(), 0
    for position in sorted(reports):
        report = reports[position]
        before = run.series(report)
        if before and report.iteration <= before[-1].iteration:
            is_latest = not run.times or report.iteration >= run.times[-1].iteration
            if is_latest and report == before[-1]:  # printed twice
                continue
            run = _Reports(start=previous)
        run.series(report).append(report)
        previous = position
        if isinstance(report, _Time):
            run.last_time_at = position
    return run


def _first_step(loaded: int | None, times: list[_Time], reports: list[_Memory], interval: int) -> int | None:
    """Returns the iteration of the earliest report of memory, if no update came before that step.

    `loaded` is the iteration of the checkpoint that the run loaded, if any.
    """
    if not reports:
        return None
    earliest = min(report.iteration for report in reports)
    if earliest == (loaded or 0) + 1:
        return earliest
    interval = interval or max((b.iteration - a.iteration for a, b in pairwise(times)), default=0)
    if earlier := [time for time in times if time.iteration < earliest]:
        # Megatron 0.6 delays its report until a step does not overflow.
        is_first = interval == 1 and all(time.skipped for time in earlier)
    elif loaded is not None:
        is_first = False
    elif interval:
        is_first = interval == 1 or earliest % interval != 0
    else:
        is_first = earliest % 10 == 1  # checkpoints and reports both fall on round numbers
    return earliest if is_first else None
