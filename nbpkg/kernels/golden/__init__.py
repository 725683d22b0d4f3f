"""A cache for reference results: what identifies a call, how a value is stored, and the decorator."""
