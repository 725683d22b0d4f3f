"""Borrowing a model, running one step of it, and intercepting its calls."""
