"""Plans against real training on two CPU processes, and the cost of planning 70B on 512 cards."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pandas as pd
from torch import distributed

import nbpkg
from nbpkg.planning.layer_profile import profile_layers
from nbpkg.profiling.collectives import measure_collectives
from nbpkg.runtime.devices import CPU
from tests.benchmarks.peers import seconds
from tests.planning.files import LLAMA_7B, LLAMA_70B, TINY
from tests.planning.training import on_two_ranks, real_peaks, trainer

CHOSEN = "micro_batch <= 2 and not distributed_optimizer and layers in ('4', '2,2') and vpp == 1"
CHOSEN += " and (recompute == 'none' or recompute == 'full' and micro_batch == 2 and not sp)"
STRATEGY = ["tp", "sp", "pp", "dp", "micro_batch", "recompute", "layers"]
ROUNDS = 9


def in_a_new_process(program):
    return seconds(lambda: subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True))


def costs():
    """Whole processes, with their imports. The cache is empty before the first plan."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, NBPKG_CACHE=folder):
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        importing = in_a_new_process("import megatron.core.models.gpt")
        first, second = (
            in_a_new_process(f"import nbpkg; nbpkg.plan({folder!r}, {question})")
            for question in ("devices=512", "devices=256, memory_gib=48")
        )
        script = f"import nbpkg; nbpkg.plan({str(LLAMA_7B)!r}"
        small_first = in_a_new_process(f"{script})")
        small_second = in_a_new_process(f"{script}, devices=16)")
    return {
        "import s": importing,
        "70B s": first,
        "70B/import": first / importing,
        "70B again/first": second / first,
        "7B s": small_first,
        "7B again/first": small_second / small_first,
    }


def cost():
    print(pd.DataFrame([costs() for _ in range(5)]).median().round(2).to_string())
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, NBPKG_CACHE=folder):
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        rows = len(nbpkg.plan(folder, devices=512).table)
    # The largest child is a process for dry runs. This one holds torch too, which a plan does not need.
    peak = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"70B on 512 cards: {rows:,} rows, in at most {peak * 1024 / 1e9:.2f} GB")


def profile_and_train(script, row):
    """Trains and profiles one straight after the other, since a shared machine's speed drifts within seconds."""
    step, grid = trainer(script, row), {"tp": [row["tp"]], "micro_batch": [row["micro_batch"]]}
    real = [seconds(lambda: (step(), distributed.barrier())) for _ in range(3)][1:]
    profile = profile_layers(script, grid, None, device="cpu", repeats=7, progress=False)
    return profile, 1e3 * statistics.mean(real)


def collectives(*_):
    return measure_collectives(CPU)


def one_round(rows):
    (transfers,) = on_two_ranks(collectives, TINY, rows.head(1))
    for index, (profile, real_ms) in zip(
        rows.index, on_two_ranks(profile_and_train, TINY, rows), strict=True
    ):
        profile._add_collectives(transfers)
        table = nbpkg.plan(TINY, devices=2, memory_gib=8, profile=profile).table.query(CHOSEN)
        yield table.merge(rows.loc[[index], STRATEGY]).assign(real_ms=real_ms)


def proof():
    os.environ["PYTHONWARNINGS"] = "ignore"
    # As a card's allocator does, keep freed memory. Otherwise page faults decide the ranking.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**32), MALLOC_MMAP_MAX_="0")
    chosen = nbpkg.plan(TINY, devices=2, memory_gib=8).table.query(CHOSEN)
    rounds = pd.concat([row for _ in range(ROUNDS) for row in one_round(chosen)], ignore_index=True)
    assert set(rounds.time_source) == {"measured parts"}
    rounds["time"] = rounds.step_ms / rounds.real_ms - 1
    noise = (rounds.real_ms / rounds.groupby(STRATEGY).real_ms.transform("median") - 1).abs().mean()
    print(f"one round of real training differs from the median of {ROUNDS} by {noise:.1%} on average")
    rows = rounds.groupby([*STRATEGY, "micro_batches", "peak_bytes"])[["step_ms", "real_ms", "time"]].median()
    rows = rows.sort_values("step_ms").reset_index()
    rows["real_bytes"] = real_peaks(TINY, rows)
    rows["memory"] = rows.peak_bytes / rows.real_bytes - 1
    shown = [*STRATEGY[:-1], "real_bytes", "memory", "real_ms", "time"]
    print(rows[shown].to_string(formatters=dict.fromkeys(["memory", "time"], "{:+.1%}".format)))
    print(f"memory: {rows.memory.abs().max():.1%} at worst; time: {rows.time.abs().mean():.1%} on average")
    print(f"the first choice is {rows.real_ms.iloc[0] / rows.real_ms.min() - 1:.1%} slower than the fastest")


if __name__ == "__main__":
    cost()
    proof()
