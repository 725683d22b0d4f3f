"""Plans against real training on two CPU processes, and the cost of planning 70B on 512 cards."""

import json
import os
import resource
import statistics
import tempfile
from pathlib import Path

import pandas as pd

import nbpkg
from tests.benchmarks.peers import seconds
from tests.planning.files import LLAMA_70B, TINY
from tests.planning.training import train

CHOSEN = "micro_batch <= 2 and not distributed_optimizer and layers in ('4', '2,2')"
CHOSEN += " and (recompute == 'none' or recompute == 'full' and micro_batch == 2 and not sp)"


def cost():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        took = seconds(lambda: nbpkg.plan(folder, devices=512, memory_gib=56))
    peak = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"70B on 512 cards: {took:.1f} s, {peak * 1024 / 1e9:.2f} GB")


def one_round():
    """A prediction, and then the training. Rounds alternate the two, since a machine's speed drifts."""
    options = ["--grid", "micro_batch=1,2", "--device", "cpu", "--repeats", 7, "--no-operators"]
    profile = nbpkg.launch("profile", TINY, *options, processes=2)
    rows = nbpkg.plan(TINY, devices=2, memory_gib=8, profile=profile).table.query(CHOSEN)
    return rows.assign(real_ms=[1e3 * statistics.median(steps) for steps, _ in train(TINY, rows, steps=3)])


def proof():
    os.environ["PYTHONWARNINGS"] = "ignore"
    # As a card's allocator does, keep freed memory. Otherwise page faults decide the ranking.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**32), MALLOC_MMAP_MAX_="0")
    rounds = pd.concat([one_round() for _ in range(5)])
    strategy = ["tp", "sp", "pp", "dp", "micro_batch", "recompute", "layers", "micro_batches", "peak_bytes"]
    rows = rounds.groupby(strategy)[["step_ms", "real_ms"]].median().sort_values("step_ms").reset_index()
    noise = (rounds.real_ms / rounds.groupby(strategy).real_ms.transform("median") - 1).abs().mean()
    print(f"one round of real training differs from the median of five by {noise:.1%} on average")
    rows["real_bytes"] = list(map(max, train(TINY, rows)))
    rows = rows.assign(memory=rows.peak_bytes / rows.real_bytes - 1, time=rows.step_ms / rows.real_ms - 1)
    shown = ["tp", "sp", "pp", "dp", "micro_batch", "recompute", "real_bytes", "memory", "real_ms", "time"]
    print(rows[shown].to_string(formatters=dict.fromkeys(["memory", "time"], "{:+.1%}".format)))
    print(f"memory: {rows.memory.abs().max():.1%} at worst; time: {rows.time.abs().mean():.1%} on average")
    print(f"the first choice is {rows.real_ms.iloc[0] / rows.real_ms.min() - 1:.1%} slower than the fastest")


if __name__ == "__main__":
    cost()
    proof()
