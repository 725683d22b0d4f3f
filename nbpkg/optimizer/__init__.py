"""Layer-wise decay, its schedule, and an audit of any optimizer."""
