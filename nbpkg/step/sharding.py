"""Moved."""

from nbpkg.step.fsdp import fsdp_states as fsdp_states  # FORWARD: use nbpkg.step.fsdp.fsdp_states
