"""The cost model: the memory and the step time of a strategy."""
