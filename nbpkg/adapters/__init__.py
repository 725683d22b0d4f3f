"""Records that say where to cut a model into blocks, and the tables for Megatron. Data only."""
