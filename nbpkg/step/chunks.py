"""Moved."""

from nbpkg.step.wrappers import PipelineChunks as Chunks  # noqa: F401  # FORWARD: use nbpkg.step.wrappers.PipelineChunks
