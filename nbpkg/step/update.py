"""Moved."""

from nbpkg.step.optimizer import (
    as_optimizer as as_optimizer,  # FORWARD: use nbpkg.step.optimizer.as_optimizer
)
