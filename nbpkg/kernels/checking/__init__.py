"""One case: its inputs, its reference, and the pass rule."""
