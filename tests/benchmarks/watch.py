"""What watching costs a job: time, disk, waits for the device, and memory over 10,000 steps."""

import ctypes
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pandas as pd
import psutil
import torch

import nbpkg
from nbpkg.monitoring.watcher import Watcher

MODELS = {
    "Llama, 4 layers of 512": ("llama", {"hidden_size": 512, "intermediate_size": 1376, "seq_length": 512}),
    "Llama, 32 layers of 128": (
        "llama",
        {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": 32, "seq_length": 512},
    ),
    "ViT": ("vit", {"micro_batch": 64}),
}


def trainer(model, inputs):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        output = model(**inputs)
        getattr(output, "loss", output).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return time.perf_counter() - start

    step.optimizer = optimizer
    return step


def transfers(step):
    """Counts the calls that would wait for a card. The optimizer's step counts stay on the host there too."""
    on_host, calls = {id(state["step"]) for state in step.optimizer.state.values()}, []

    def counted(original):
        return lambda tensor: (calls.append(id(tensor) not in on_host), original(tensor))[1]

    with ExitStack() as stack:
        for name in ["cpu", "item", "tolist", "__bool__", "__float__", "__int__"]:
            stack.enter_context(mock.patch.object(torch.Tensor, name, counted(getattr(torch.Tensor, name))))
        step()
    return sum(calls)


@contextmanager
def timed_hooks():
    """Yields a list that gains the seconds of each call of a hook."""
    seconds, guard = [], Watcher._guard

    def timed_guard(watcher, hook):
        guarded = guard(watcher, hook)

        def timed(*args):
            start = time.perf_counter()
            result = guarded(*args)
            seconds.append(time.perf_counter() - start)
            return result

        return timed

    with mock.patch.object(Watcher, "_guard", timed_guard):
        yield seconds


def cost(step, folder):
    """Alternates blocks of watched and unwatched steps. A block's first step, which finds the model, is left out."""
    seconds = {False: [], True: []}
    for is_watched in [False, True, True, False] * 3:
        with nbpkg.watch(folder) if is_watched else nullcontext():
            seconds[is_watched] += [step() for _ in range(4)][1:]
    plain, watched = (statistics.median(seconds[each]) for each in (False, True))
    with timed_hooks() as in_hooks, nbpkg.watch(folder):
        shares = []
        for _ in range(8):
            in_hooks.clear()
            total = step()
            shares.append(sum(in_hooks) / (total - sum(in_hooks)))
        size, waits = (folder / "rank0.steps").stat().st_size, transfers(step)
        size = (folder / "rank0.steps").stat().st_size - size
    return {
        "step s": plain,
        "watched ÷ plain": watched / plain,
        "hooks, % of the step": 100 * statistics.median(shares),
        "KiB a step": size / 1024,
        "added waits": waits - transfers(step),
    }


def keep_freed_memory():
    """Stops glibc from returning memory, since the page faults that follow vary by more than watching costs."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)


def growth(folder):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    step, resident = trainer(model, {"input": torch.randn(4, 8)}), []
    with nbpkg.watch(folder):
        for steps in (200, 10_000):
            for _ in range(steps):
                step()
            resident.append(psutil.Process().memory_info().rss)
    return (resident[1] - resident[0]) / 1024


if __name__ == "__main__":
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            title: cost(trainer(*nbpkg.example(name, **options)), Path(folder))
            for title, (name, options) in MODELS.items()
        }
        print(pd.DataFrame(rows).T.round(3).to_string())
        print(f"Resident memory grows by {growth(folder):.0f} KiB over 10,000 steps.")
