"""Small training loops on the real wrappers, and the one test that each of them has to pass."""

import gc
import json
import multiprocessing
import os
import tempfile
import traceback
import warnings
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import pytest
import torch  # isort: split

from torch import distributed, nn

import nbpkg
from nbpkg.runtime.processes import LOOPBACK
from tests.benchmarks.peers import allocator_peak_from_nothing


@dataclass
class Training:
    """A model as it is trained. `step` takes one step, calls `pause` where it can, and returns the loss."""

    model: Any
    optimizer: Any
    inputs: Any
    step: Any
    options: dict = field(default_factory=dict)
    is_split: bool = False  # its layers are split over ranks, which `precision` refuses
    has_reference: bool = True  # False if it has operators that do not run in float64 on the CPU


def plain_loop(model, optimizer, inputs, loss_of, backward=torch.Tensor.backward, **options):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

    def step(pause):
        loss = loss_of()
        pause("after forward")
        backward(loss)
        pause("after backward")
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        return loss.item()

    return Training(model, optimizer, inputs, step, options)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(width), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).relu()))


def classifier(width=16, batch=8, block=Block):
    """Returns a model, which is the same on every rank, and a batch, which is not."""
    model = nn.Sequential(nn.Linear(6, width), block(width), block(width), nn.Linear(width, 3))
    torch.manual_seed(1 + distributed.get_rank() if distributed.is_initialized() else 1)
    return model, torch.randn(batch, 6), torch.randint(3, (batch,))


def classifying(model, x, y, optimizer=None, **options):
    criterion = nn.CrossEntropyLoss()
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-2)
    return plain_loop(model, optimizer, (x, y), lambda: criterion(model(x), y), loss=criterion, **options)


@contextmanager
def breaking(model, direction, error):
    """Has the model raise in the middle of its second step, on every rank alike."""
    module = model[0] if isinstance(model, list) else model
    leaves = [each for each in module.modules() if not each._modules and list(each.parameters())]
    calls = []

    def fail(*_):
        raise error

    def hook(module, args, output):
        calls.append(module)
        output = output[0] if isinstance(output, tuple) else output
        if len(calls) > 1:
            output.register_hook(fail) if direction == "backward" else fail()

    with leaves[len(leaves) // 2].register_forward_hook(hook):
        yield


def interfere(training):
    """Makes every kind of call, and returns the profile."""
    model, inputs, options = training.model, training.inputs, training.options
    loss = options.get("loss")
    profile = nbpkg.profile(model, inputs, optimizer=training.optimizer, repeats=1, **options)
    assert profile.totals.status.tolist() == ["ok"] and profile.table.backward_ms.sum() > 0
    outcome = nullcontext() if training.has_reference else suppress(nbpkg.Error)
    with pytest.raises(nbpkg.Error, match="split over ranks") if training.is_split else outcome:
        assert nbpkg.precision(model, inputs, **options).failures.empty
    assert len(nbpkg.extract(model, inputs, loss=loss)) > 1
    with breaking(model, "forward", KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        nbpkg.profile(model, inputs, optimizer=training.optimizer, **options)
    with breaking(model, "backward", ValueError("broken")), pytest.raises(nbpkg.Error, match="broken"):
        nbpkg.extract(model, inputs, loss=loss)
    with pytest.raises(nbpkg.Error, match=r"division|split over ranks"):
        nbpkg.precision(model, inputs, loss=(lambda out, y: 1 / 0) if loss else (lambda out: 1 / 0))
    return profile


def assert_unharmed(build):
    """Training gives the same losses, bit for bit, with calls before and during its steps. Returns a profile."""
    torch.manual_seed(0)
    training = build()
    expected = [training.step(lambda _: None) for _ in range(5)]
    assert len(set(expected)) == 5

    torch.manual_seed(0)
    training, losses = build(), []

    def pausing_at(moment):
        def pause(now):
            if now == moment:
                nbpkg.profile(
                    training.model,
                    training.inputs,
                    optimizer=training.optimizer,
                    repeats=1,
                    **training.options,
                )

        return pause

    interfere(training)
    losses.append(training.step(pausing_at("after forward")))
    losses.append(training.step(pausing_at("after backward")))
    profile = interfere(training)
    losses += [training.step(lambda _: None) for _ in range(3)]
    assert losses == expected
    return profile


def _peak_on_a_card(build, step):
    card = torch.get_device_module(nbpkg.choose_device())
    built = build()
    step(built)
    step(built)
    gc.collect()
    card.reset_peak_memory_stats()
    step(built)
    return built, card.max_memory_allocated()


def training_peak_ratio(build):
    """Returns the profile's training peak over the allocator's own, in a steady step of the real loop."""
    measure = allocator_peak_from_nothing if nbpkg.choose_device().type == "cpu" else _peak_on_a_card
    training, real = measure(build, lambda each: each.step(lambda _: None))
    profile = nbpkg.profile(
        training.model, training.inputs, optimizer=training.optimizer, repeats=1, **training.options
    )
    peak = profile.totals.training_peak_bytes[0]
    if not distributed.is_initialized() or distributed.get_world_size() == 1:
        assert profile.peak_tensors()["bytes"].sum() == pytest.approx(peak, rel=0.02)
    return float(peak / real)


def assert_peak_on_all_ranks(build):
    """Retries, because one of gloo's threads sometimes frees a tensor where the profiler cannot see it."""
    ratios = [None] * distributed.get_world_size()
    for _ in range(4):
        distributed.all_gather_object(ratios, training_peak_ratio(build))
        if ratios == pytest.approx([1] * len(ratios), abs=0.02):
            return ratios
    pytest.fail(f"The training peak is {ratios} of the allocator's")


def run_checks(checks):
    outcomes = {}
    for name, check in checks.items():
        try:
            check()
            outcomes[name] = "held"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            print(name, outcomes[name], flush=True)  # in case the other rank is left waiting
    return outcomes


def _rank(index, folder, checks):
    os.environ.update(LOOPBACK, NBPKG_DEVICE="cpu")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    store = f"file://{folder}/store"
    distributed.init_process_group("gloo", store, timedelta(seconds=90), world_size=2, rank=index)
    Path(folder, str(index)).write_text(json.dumps(run_checks(checks)))
    distributed.barrier()
    os._exit(0)  # gloo's threads can abort a Python that shuts down


def on_two_ranks(checks):
    """Returns the outcomes of `checks` on each rank of a job that is the user's, and not nbpkg's."""
    multiprocessing.set_forkserver_preload(["nbpkg", "tests.planning.training", __name__])
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(_rank, (folder, checks), nprocs=2, start_method="forkserver")
        return [json.loads(Path(folder, rank).read_text()) for rank in "01"]


def two_rank_test(group, checks):
    """Returns a test with a case for each check. One pair of processes runs them all, since starting it is slow."""

    @cache
    def outcomes():
        try:
            return on_two_ranks(checks)
        except Exception:  # every case reports it, without starting the job again
            return [dict.fromkeys(checks, traceback.format_exc())]

    @pytest.mark.xdist_group(group)
    @pytest.mark.parametrize("name", checks)
    @pytest.mark.slow
    def test(name):
        for outcome in outcomes():
            assert outcome[name] == "held", outcome[name]

    return test
