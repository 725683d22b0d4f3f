"""Megatron's blocks, run on the meta device."""
