"""What every result shares: a table, a display, saving, comparing and exploring."""
