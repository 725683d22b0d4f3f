"""Scripts and configs in, and scripts out."""
