"""Save, restore and seed RNG state: Python's, NumPy's, torch's, the device's and Megatron's."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nbpkg.runtime.devices import backend
from nbpkg.runtime.private import megatron_rng_tracker

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def get_state(generator: Any) -> Any:
    """Returns a copy of the state of one of `GENERATORS`, or of the module `random` or `numpy.random`."""
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    """Restores what `get_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def save_rng_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that restores the global RNGs to their present state, as often as it is called."""
    host = [(generator, get_state(generator)) for generator in (random, np.random, torch.default_generator)]
    card = None if device.type == "cpu" else backend(device).get_rng_state(device)
    tracker = megatron_rng_tracker()
    tracked = tracker.get_states() if tracker else {}

    def restore() -> None:
        for generator, state in host:
            set_state(generator, state)
        if card is not None:
            backend(device).set_rng_state(card, device)
        if tracked:
            tracker.set_states(dict(tracked))

    return restore


def seed_everything(seed: int, device: torch.device) -> None:
    """Seeds the global RNGs, except Megatron's. Unlike `torch.manual_seed`, it leaves other cards alone."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        backend(device).manual_seed(seed)
