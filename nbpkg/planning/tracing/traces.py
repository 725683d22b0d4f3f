"""What one block holds, computes and sends, as a run on tensors with no data has shown."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from nbpkg.errors import Error
from nbpkg.planning.workload import Workload
from nbpkg.runtime.cann import AUTOLOAD


class Shard(NamedTuple):
    """All that changes a block's shapes or its work."""

    tp: int
    sp: bool
    micro_batch: int
    recompute: str


@dataclass
class Pass:
    """One direction of one block. Memory is counted from the start of the pass."""

    net: int = 0
    peak: int = 0
    flops: int = 0
    masked_flops: int = 0  # those of `flops` that a causal flash kernel skips
    moved: int = 0  # bytes read and written by operators that are not matrix products
    operators: int = 0
    collectives: list[tuple[str, int]] = field(default_factory=list)


@dataclass
class TracedBlock:
    """One card's share of the embedding, of a layer or of the head."""

    forward: Pass
    backward: Pass
    params: int  # without the experts'
    expert_params: int  # of one expert


@dataclass
class ShardTrace:
    """What a dry run of one shard has shown.

    `blocks` has "embedding", "head", and "dense" or "sparse" or both. The head has a weight of its own.
    """

    blocks: dict[str, TracedBlock]
    persistent: int  # bytes of scratch buffers, tables and the batch


def trace_all(workload: Workload, shards: list[Shard], on_cpu: bool) -> dict[Shard, ShardTrace]:
    """Returns the trace of each shard. With `on_cpu`, dropout and norms are the CPU's, and not a card's."""
    question = json.dumps({"workload": asdict(workload), "shards": shards, "on_cpu": on_cpu})
    answers = json.loads(_dry_run(question))
    return {shard: _from_json(answer) for shard, answer in zip(shards, answers, strict=True)}


def _from_json(trace: dict[str, Any]) -> ShardTrace:
    blocks = {
        kind: TracedBlock(
            Pass(**block["forward"]), Pass(**block["backward"]), block["params"], block["expert_params"]
        )
        for kind, block in trace["blocks"].items()
    }
    return ShardTrace(blocks, trace["persistent"])


@lru_cache(maxsize=16)
def _dry_run(question: str) -> str:
    """Returns the answer of another process, since a dry run needs its own process groups and must touch no card."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), AUTOLOAD: "0"}
    command = [sys.executable, "-m", "nbpkg.planning.tracing.dry_run"]
    done = subprocess.run(command, input=question, capture_output=True, text=True, env=environment)
    if done.returncode:
        lines = done.stderr.strip().splitlines()
        cause = lines[-1] if lines else f"exit code {done.returncode}"
        raise Error(f"Megatron's blocks cannot be run: {cause.rpartition('nbpkg.Error: ')[2]}")
    return done.stdout.splitlines()[-1]
