"""Moved."""

from nbpkg.runtime.rng import (
    seed_everything as seed_everything,  # FORWARD: use nbpkg.runtime.rng.seed_everything
)
