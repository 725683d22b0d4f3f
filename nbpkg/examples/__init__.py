"""Small real models for the notebooks."""
