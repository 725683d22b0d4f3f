"""Checks one case of a sweep: its inputs, its float64 reference, and the pass rule."""
