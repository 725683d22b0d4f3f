"""Splits a model into blocks, by adapters or by discovery, and checks that they are equivalent to it."""
