"""What one block holds, computes and sends, as a run on tensors with no data has shown."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import NamedTuple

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
    forward: Pass
    backward: Pass
    params: int  # without the experts'
    expert_params: int  # of one expert


@dataclass
class ShardTrace:
    """`blocks` has "embedding", "head", and "dense" or "sparse" or both. The head has a weight of its own."""

    blocks: dict[str, TracedBlock]
    persistent: int  # bytes of scratch buffers, tables and the batch


def trace_all(workload: Workload, shards: list[Shard], on_cpu: bool) -> dict[Shard, ShardTrace]:
    answers = json.loads(_ask(json.dumps([asdict(workload), shards, on_cpu])))
    return {
        shard: ShardTrace(
            {name: TracedBlock(Pass(**f), Pass(**b), *rest) for name, (f, b, *rest) in blocks.items()},
            persistent,
        )
        for shard, (blocks, persistent) in zip(shards, answers, strict=True)
    }


@lru_cache(maxsize=16)
def _ask(question: str) -> str:
    """Another process does it, since it needs process groups of its own, and must not touch a card."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), AUTOLOAD: "0"}
    command = [sys.executable, "-m", "nbpkg.planning.tracing.dry_run"]
    done = subprocess.run(command, input=question, capture_output=True, text=True, env=environment)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1]
        raise Error(f"Megatron's blocks cannot be run: {cause.rpartition('nbpkg.Error: ')[2]}")
    return done.stdout.splitlines()[-1]
