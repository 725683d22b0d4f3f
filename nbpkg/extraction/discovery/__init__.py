"""Blocks found from one real call of a model."""
