"""Layer-wise learning rate decay, learning rate schedules, and an audit of any optimizer."""
