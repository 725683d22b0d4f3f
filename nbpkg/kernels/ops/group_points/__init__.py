"""group_points: `out[b, c, p, s] = features[b, c, indices[b, p, s]]`, and its gradient."""
