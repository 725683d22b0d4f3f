"""Read memory and step time from a Megatron or MindSpeed-LLM training log.

Ranks interleave their output, launchers add prefixes and terminals wrap lines. So reports are matched anywhere, in
the text without its white space, by verbose patterns, whose own spaces do not count either.
"""

import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple, TypedDict

from nbpkg.errors import Error
from nbpkg.planning.inputs.flags import Flags, table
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
_MODEL_ARGUMENTS = {
    "seq-length": "seq_length",
    "num-layers": "layers",
    "hidden-size": "hidden",
    "num-attention-heads": "heads",
    "num-experts": "experts",
}
# Flags that must be as in the script, and those whose default depends on the release.
_SAME_FLAGS = (
    "bf16",
    "fp16",
    "swiglu",
    "use-flash-attn",
    "use-distributed-optimizer",
    "recompute-granularity",
)
DEFAULTED_FLAGS = ("transformer-impl", "attention-backend")

_NUMBER = rb"(\d{1,12}(?:\.\d+)?)\|"  # without its bar, a number may have been cut
_COLOUR = re.compile(rb"\x1b\[[0-9;]*[mK]")
_DUMP = re.compile(rb"---- (?:[\w-]{1,30} )?[aA]rguments ----|(?m: ModelArguments *$)")
_ARGUMENT = re.compile(rb"(?<!\w)(\w{1,48}) \.{3,48} (?:AttnBackend\.)?(\w{1,24})(?![\w.])")
_LOADED = re.compile(rb"successfully loaded checkpoint from [^\n]{0,1000}? at iteration (\d{1,12})")
_MEMORY = re.compile(
    rb"\[Rank (\d{1,9})\] \(after (\d{1,12}) iterations\) memory \(MB\) \| allocated: %b max allocated: %b"
    % (_NUMBER, _NUMBER),
    re.VERBOSE,
)
_FIELDS = rb"(?: (?![^|]{0,80}? iteration \d) [^|]{0,80} \| ){0,30}?"  # of one iteration's line
_FSDP_MEMORY = re.compile(  # the highest of all ranks, since the start
    rb"iteration (\d{1,12})/\d+ \| %b max_memory_allocated\(GB\): %b" % (_FIELDS, _NUMBER), re.VERBOSE
)
_FSDP_ARGUMENT = re.compile(  # of a path, only its last name
    rb"""(?m)\s((?:fsdp|[tce]p|ep_fsdp|chunk_loss|per_device_train_batch)_size | (?:param|reduce)_dtype | recompute
    | cutoff_len | gradient_accumulation_steps | reshard_after_forward | num_to_\w{7,8}_prefetch | stage | optimizer
    | data_manager_type | model_id | model_name_or_path | quant_recipe_name | fsdp_implementation)
    [ ]{2,40} (?:\S{0,999}/)? ([\w.-]{1,99}) /? [ ]*$""",
    re.VERBOSE,
)
_CONSUMED = re.compile(rb"consumedsamples:([1-9]\d{0,14})\|consumedtokens:(\d{1,18})\|")
_TIME = re.compile(
    rb"""iteration (\d{1,12})/\d+ \| %(fields)b elapsed time per iteration \(ms\): %(number)b
    (?: %(fields)b global batch size: (\d{1,12}) \| )?
    (?: %(fields)b number of skipped iterations: (\d{1,12}) \| )?"""
    % {b"number": _NUMBER, b"fields": _FIELDS},
    re.VERBOSE,
)
_OUT_OF_MEMORY = re.compile(
    rb"""(?:NPU|CUDA|CUDA error:) out of memory | (?:torch|cuda)\.OutOfMemoryError | _STATUS_ALLOC_FAILED
    | Cuda failure \d* 'out of memory' | Failed to CUDA [cm]alloc                     # NCCL
    | EL0004 | Failed to allocate (?:memory|resource\[\w*Memory) | rtMalloc fail      # CANN and HCCL
    | (?:code is|code[:=]|result =|ret[:=]) 207001 | RT_MEMORY_ALLOCATION | (?:halMemAlloc|alloc device memory) fail""",
    re.VERBOSE,
)
# By what each says of the run. The first that is found counts.
_ENDINGS = {
    "was killed, as when the host runs out of memory": (
        rb"SIGKILL | Killed | oom[-_]kill | Out Of Memory | cgroup out of memory | exit code :? (?:-9|137) | signal 9"
    ),
    "ends in an error": (
        rb"Traceback \(most recent | Error: | exit code :? -?[1-9] | SIG(?:SEGV|ABRT|BUS) | Segmentation fault"
        rb"| core dumped | terminate called | CANCELLED AT | (?:slurmstepd|srun): error"
    ),
}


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
    before_update: bool  # whether the loss scaler skipped every step before the reports of memory
    out_of_memory: bool
    error: str  # what else went wrong, as the end of a sentence about the run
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
    time_positions: list[int] = field(default_factory=list)
    times: list[_Time] = field(default_factory=list)
    memory: dict[int, list[_Memory]] = field(default_factory=dict)  # by rank

    def series(self, report: _Memory | _Time) -> list[Any]:
        """Returns the list of reports that `report` would continue."""
        return self.times if isinstance(report, _Time) else self.memory.setdefault(report.rank, [])

    def updates(self, iteration: int) -> int:
        """Returns at most how many steps up to this one changed the weights."""
        return iteration - sum(time.skipped for time in self.times if time.iteration <= iteration)


def read_log(path: PathLike) -> Log:
    """Returns the memory, the step time and the main arguments of the last run in a training log."""
    name, text = as_path(path).name, _since_last_dump(path)
    packed = text.translate(None, b" \t\n")
    run = _last_run(packed)
    reports = [report for of_rank in run.memory.values() for report in of_rank]
    out_of_memory, error = _ending(packed, run)
    if not (reports or run.times or out_of_memory or error):
        raise Error(
            f"The last run in {name} has no report of memory, no `elapsed time per iteration` and no "
            "out-of-memory error. Give what Megatron or MindSpeed-LLM printed while training, as plain text."
        )
    if not (reports or out_of_memory or error) and packed.find(b"|maxallocated:", run.start) >= 0:
        raise Error(
            f"The reports of memory in {name} are cut or mixed with other text. Give the original file."
        )
    pairs = [] if run.start else _ARGUMENT.findall(text, 0, _DUMP_BYTES)
    dump = {key.decode().replace("_", "-"): value.decode() for key, value in pairs}
    sizes = {key: value for key, value in dump.items() if value.isdigit()}
    arguments = {key: sizes[key] for key in _STRATEGY_ARGUMENTS | _MODEL_ARGUMENTS if key in sizes}
    arguments |= {key: dump[key] for key in _SAME_FLAGS + DEFAULTED_FLAGS if key in dump}
    if fsdp_pairs := _FSDP_ARGUMENT.findall(text, 0, _DUMP_BYTES * (not run.start)):
        arguments |= {key.decode(): value.decode() for key, value in fsdp_pairs}
    if fsdp_pairs or _FSDP_MEMORY.search(packed, run.start):
        arguments["backend"] = "fsdp2"
        if consumed := _CONSUMED.search(packed, run.start):
            arguments["tokens-per-sample"] = str(round(int(consumed[2]) / int(consumed[1])))
    if run.times and run.times[-1].global_batch:
        arguments.setdefault("global-batch-size", str(run.times[-1].global_batch))
    loaded = int(found[-1]) if (found := _LOADED.findall(text)) else None
    # Adam has no moments until a step does not overflow, so earlier reports count only if there are no others.
    skipped = sum(time.skipped for time in run.times)
    updated = [each for each in reports if each.iteration > skipped or run.updates(each.iteration)]
    before_update, reports = bool(reports and not updated), updated or reports
    earliest = min((each.iteration for each in reports), default=None)
    is_new = earliest is not None and run.updates(earliest) <= 1
    first = (
        earliest if is_new else _first_step(loaded, run.times, earliest, int(sizes.get("log-interval", 0)))
    )
    first_peak = max((each.peak_bytes for each in reports if each.iteration == first), default=None)
    peak = max((each.peak_bytes for each in reports if each.iteration != first), default=None)
    # The Megatron version that reports memory twice also keeps its timer running over the first report.
    warm = run.times[2:] if first_peak and peak else run.times[1:]
    return Log(
        name=name,
        held_bytes=max((each.held_bytes for each in reports), default=0) or None,
        first_step_peak_bytes=first_peak,
        peak_bytes=peak,
        ranks=sorted({report.rank for report in reports}),
        step_ms=statistics.median(time.ms for time in warm) if warm else None,
        steps=len(run.times),
        resumed=bool(loaded) or (first is not None and not is_new),
        before_update=before_update,
        out_of_memory=out_of_memory,
        error=error,
        arguments=arguments,
    )


def check_same_run(log: Log, workload: Workload, strategy: Strategy, flags: Flags) -> None:
    """Refuses a log whose arguments are not those of the planned run."""
    planned = {name: getattr(strategy, key) for name, key in _STRATEGY_ARGUMENTS.items()}
    planned |= {name: getattr(workload, key) for name, key in _MODEL_ARGUMENTS.items()}
    for name in _SAME_FLAGS + DEFAULTED_FLAGS:
        planned[name] = flags.on(name) if table()[name].takes == "switch" else flags.text(name)
    if flags.on("recompute-activations"):
        planned["recompute-granularity"] = "selective"
    # MindSpeed sets some flags itself before it prints them: under context parallelism, and for Muon and others.
    unknown = _SAME_FLAGS if flags.with_cost("large") else ["use-flash-attn"] * (strategy.cp > 1)
    if log["arguments"].get("num-layers") == str(sum(strategy.layers)):  # it counts no-op layers
        del planned["num-layers"]
    check_arguments(log, {"backend": "megatron"} | {k: v for k, v in planned.items() if k not in unknown})


def check_arguments(log: Log, planned: Mapping[str, object]) -> None:
    """Refuses a log that has another value for one of these arguments."""
    is_megatron = log["held_bytes"] or "hidden-size" in log["arguments"]
    arguments = ({"backend": "megatron"} if is_megatron else {}) | log["arguments"]
    for name, value in planned.items():
        if (logged := arguments.get(name.rpartition(".")[2], str(value))) != str(value):
            raise Error(f"{log['name']} is of another run: its {name} is {logged}, and the plan's {value}.")


def _ending(text: bytes, run: _Reports) -> tuple[bool, str]:
    """Returns whether the run ended for lack of device memory, or else what went wrong, if anything."""
    # Another rank may still report a step or two after an error.
    end = run.time_positions[-3] if len(run.times) >= 3 else run.start
    if _OUT_OF_MEMORY.search(text, end):
        return True, ""
    if _OUT_OF_MEMORY.search(text, run.start):
        return False, "has an out-of-memory error, and yet more steps after it"
    return False, next(
        (what for what, signs in _ENDINGS.items() if re.search(signs, text[end:], re.VERBOSE)), ""
    )


def _since_last_dump(path: PathLike) -> bytes:
    """Returns the log from its last argument dump on, as bytes: everything that is read is ASCII."""
    from bs4 import UnicodeDammit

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
    for found in _FSDP_MEMORY.finditer(text):
        reports[found.start(2)] = _Memory(0, int(found[1]), 0, round(float(found[2]) * 2**30))
    for found in _TIME.finditer(text):
        batch = int(found[3]) if found[3] else None
        reports[found.start()] = _Time(int(found[1]), float(found[2]), batch, int(found[4] or 0))
    run = _Reports()
    for position in sorted(reports):
        report = reports[position]
        before = run.series(report)
        if before and report.iteration <= before[-1].iteration:
            is_latest = not run.times or report.iteration >= run.times[-1].iteration
            if is_latest and report == before[-1]:  # printed twice
                continue
            run = _Reports(start=position)
        run.series(report).append(report)
        if isinstance(report, _Time):
            run.time_positions.append(position)
    return run


def _first_step(loaded: int | None, times: list[_Time], earliest: int | None, interval: int) -> int | None:
    """Returns `earliest`, the iteration of the first report of memory, if no update came before that step.

    `loaded` is the iteration of the checkpoint that the run loaded, if any.
    """
    if earliest is None or earliest == (loaded or 0) + 1:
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
