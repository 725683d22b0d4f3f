"""Dry runs: Megatron's blocks traced on the meta device, in a worker process."""
