"""Moved."""

from nbpkg.runtime.rng import save_rng_state as save_random_state  # noqa: F401  # FORWARD: use nbpkg.runtime.rng.save_rng_state
from nbpkg.runtime.rng import (
    seed_everything as seed_everything,  # FORWARD: use nbpkg.runtime.rng.seed_everything
)
