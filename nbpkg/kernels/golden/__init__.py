"""The disk cache for reference ("golden") results."""
