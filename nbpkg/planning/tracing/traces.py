"""What one block holds, computes and sends, as a run on tensors with no data has shown."""

import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.strategy import Strategy
from nbpkg.planning.workload import Workload
from nbpkg.runtime.cann import AUTOLOAD

ANSWER, FAILURE = "traces: ", "failure: "  # how the line with a dry run's result begins
_ONE_AT_A_TIME = threading.Lock()


class Shard(NamedTuple):
    """All that changes a block's shapes or its work."""

    tp: int
    etp: int
    sp: bool
    selective: bool  # whether attention's scores are recomputed
    micro_batch: int
    length: int  # one card's share of a sequence

    @classmethod
    def of(cls, workload: Workload, strategy: Strategy) -> "Shard":
        selective = strategy.recompute == "selective" and not workload.flash  # which keeps no scores
        length = math.ceil(workload.seq_length / strategy.cp)
        return cls(strategy.tp, strategy.etp, strategy.sp, selective, strategy.micro_batch, length)

    @classmethod
    def whole(cls, workload: Workload) -> "Shard":
        return cls.of(workload, Strategy((workload.layers,)))

    @property
    def tokens(self) -> int:
        return self.micro_batch * self.length

    @property
    def own_tokens(self) -> int:
        """Those that one card holds between layers."""
        return self.tokens // self.tp if self.sp else self.tokens


@dataclass
class Pass:
    """One direction of one block. Memory is counted from the start of the pass."""

    net: int = 0
    peak: int = 0
    flops: int = 0  # but for flash attention's
    attention_flops: int = 0  # of flash attention, were there no mask
    moved: int = 0  # bytes read and written by operators that are not matrix products
    operators: int = 0
    collectives: list[tuple[str, int]] = field(default_factory=list)


@dataclass
class TracedBlock:
    """One card's share of the embedding, of half a layer or of the head."""

    forward: Pass
    backward: Pass
    params: int = 0  # without the experts'
    expert_params: int = 0  # of one expert
    trained: int = 0  # those of `params` that are not frozen
    expert_trained: int = 0
    matrices: list[int] = field(default_factory=list)  # the size of each that is trained


@dataclass
class ShardTrace:
    """What a dry run of one shard has shown.

    `blocks` has "embedding", "attention", "dense" or "sparse" or both for the rest of a layer, and "head", which
    has a weight of its own.
    """

    blocks: dict[str, TracedBlock]
    persistent: int  # bytes of scratch buffers, tables and the batch


def trace_all(workload: Workload, shards: Iterable[Shard], on_cpu: bool) -> dict[Shard, ShardTrace]:
    """Returns the trace of each shard. With `on_cpu`, the kernels are the CPU's, and not a card's."""
    shards = sorted(set(shards))
    question = json.dumps({"workload": asdict(workload), "shards": shards, "on_cpu": on_cpu})
    answers = json.loads(_dry_run(question))
    return {shard: _from_json(answer) for shard, answer in zip(shards, answers, strict=True)}


def _from_json(trace: dict[str, Any]) -> ShardTrace:
    blocks = {
        kind: TracedBlock(**block | {way: Pass(**block[way]) for way in ("forward", "backward")})
        for kind, block in trace["blocks"].items()
    }
    return ShardTrace(blocks, trace["persistent"])


@cache
def _worker(owner: int) -> "subprocess.Popen[str]":
    """Returns the process for dry runs, which need their own process groups and must touch no card.

    It stays for the next question, since importing Megatron takes longer than most, and ends with its `owner`.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), AUTOLOAD: "0"}
    return subprocess.Popen(
        [sys.executable, "-m", "nbpkg.planning.tracing.dry_run"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=environment,
        start_new_session=True,  # so that a notebook's interrupt of another cell does not reach it
    )


def _end_worker() -> None:
    worker = _worker(os.getpid())
    _worker.cache_clear()
    with suppress(BrokenPipeError), worker:
        worker.kill()


@lru_cache(maxsize=64)
def _dry_run(question: str) -> str:
    with _ONE_AT_A_TIME:
        if _worker(os.getpid()).poll() is not None:
            _end_worker()
        worker, cause = _worker(os.getpid()), "its process ended"
        assert worker.stdin and worker.stdout
        try:
            with suppress(BrokenPipeError):  # what it printed says why
                print(question, file=worker.stdin, flush=True)
            for line in worker.stdout:
                if line.startswith(ANSWER):
                    return line.removeprefix(ANSWER)
                cause = line.removeprefix(FAILURE).removeprefix("nbpkg.Error: ").strip() or cause
                if line.startswith(FAILURE):
                    break
            raise Error(f"Megatron's blocks cannot be run: {cause}")
        except BaseException:
            _end_worker()
            raise
