"""Sweeping the operator calls that a model makes."""
