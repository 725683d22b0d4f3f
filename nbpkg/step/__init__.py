"""Prepare a model, run training steps on it, and restore it."""
