"""Every random generator that a model might draw from, as one thing to save, restore and seed."""

import random
from collections.abc import Callable

import numpy as np
import torch

from nbpkg.runtime.devices import backend


def save_random_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that puts the generators back, as often as it is called."""
    python, numpy, host = random.getstate(), np.random.get_state(), torch.get_rng_state()
    card = None if device.type == "cpu" else backend(device).get_rng_state(device)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if card is not None:
            backend(device).set_rng_state(card, device)

    return restore


def seed_everything(seed: int, device: torch.device) -> None:
    """Seeds every generator. Unlike `torch.manual_seed`, it leaves the other cards alone."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        backend(device).manual_seed(seed)
