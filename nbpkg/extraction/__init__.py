"""Cut a model into blocks, and prove that the blocks reproduce it."""
