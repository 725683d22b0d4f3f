"""Running megatron-core with no card."""
