"""Checks of a whole model: `sweep_model` judges its operator calls, and `precision` and `record` its modules."""
