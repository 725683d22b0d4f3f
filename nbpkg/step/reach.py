"""Moved."""

from nbpkg.step.reachable import reachable as reach  # noqa: F401  # FORWARD: use nbpkg.step.reachable.reachable
from nbpkg.step.tensors import is_wrapper_subclass as is_composite  # noqa: F401  # FORWARD: use nbpkg.step.tensors.is_wrapper_subclass
