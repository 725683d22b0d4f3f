"""What a strategy costs in memory and in time."""
