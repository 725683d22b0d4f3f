"""`sweep_model`: checks each operator call that a model makes."""
