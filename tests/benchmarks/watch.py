"""What watching costs a job: time, disk, waits for the device, and memory over 10,000 steps."""

import statistics
import tempfile
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

import pandas as pd
import psutil
import torch

import nbpkg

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


def cost(step, folder):
    """Alternates blocks of watched and unwatched steps. A block's first step, which finds the model, is left out."""
    seconds, waits = {False: [], True: []}, {}
    for is_watched in [False, True] * 4:
        with nbpkg.watch(folder) if is_watched else nullcontext():
            seconds[is_watched] += [step() for _ in range(4)][1:]
            before = sum(each.stat().st_size for each in folder.glob("*.steps"))
            waits[is_watched] = transfers(step)
            size = sum(each.stat().st_size for each in folder.glob("*.steps")) - before
    plain, watched = (statistics.median(seconds[each]) for each in (False, True))
    return {
        "step s": plain,
        "watched ÷ plain": watched / plain,
        "KiB a step": size / 1024,
        "added waits": waits[True] - waits[False],
    }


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
    with tempfile.TemporaryDirectory() as folder:
        rows = {
            title: cost(trainer(*nbpkg.example(name, **options)), Path(folder))
            for title, (name, options) in MODELS.items()
        }
        print(pd.DataFrame(rows).T.round(3).to_string())
        print(f"Resident memory grows by {growth(folder):.0f} KiB over 10,000 steps.")
