"""The card's clock, memory counters and RNG."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch

OPERATOR_MS, COMPILE_MS = 0.001, 600
card = SimpleNamespace(
    now=0.0, queued=0.0, held=0, peak=0, capacity=2**32, demotions=0, kernels=[], compiled=set()
)
generator, storages = torch.Generator().manual_seed(7), weakref.WeakSet()


def queue(ms):
    card.queued += ms


def synchronize(device=None):
    card.now, card.queued = card.now + card.queued / 1e3, 0.0


def release(size):
    card.held -= size


def allocate(storage):
    if storage not in storages:
        if card.held + storage.nbytes() > card.capacity:
            raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {storage.nbytes()} bytes")
        storages.add(storage)
        card.held += storage.nbytes()
        card.peak = max(card.peak, card.held)
        weakref.finalize(storage, release, storage.nbytes())


@contextmanager
def own_generator():
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(generator.get_state())
        yield
        generator.set_state(torch.get_rng_state())
