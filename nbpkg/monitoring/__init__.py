"""Watch an unchanged training job, find its faults, and compare two runs."""
