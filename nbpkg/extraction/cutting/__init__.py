"""Blocks that adapters cut out of a model's source, on its syntax tree."""
