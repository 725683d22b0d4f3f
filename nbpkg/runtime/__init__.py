"""Devices, ranks, processes, RNG state, timers, dispatch helpers and files."""
