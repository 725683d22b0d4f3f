"""Time, memory and arithmetic, block by block."""
